"""The tokenizer decides what opens a context and what ends a string."""

import json

import jax
import numpy as np
import pytest
import tokenizers
import transformers

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.studies.common.text import sequences as strings
from geoprobe.studies.probe.contexts.running_text import find_concept_contexts
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")
ORDINARY = 7  # a token that is no marker


def open_model(folder, template=None, generation=None, opening=None, **special):
    """The configuration names an ordinary token, as a class's default does in a new vocabulary."""
    core = tiny.save_tokenizer(folder).backend_tokenizer
    core.add_special_tokens(["<s>", "<end>"])
    if template:
        ids = [(template, core.token_to_id(template))]
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{template} $A", special_tokens=ids
        )
    special = {"bos_token": tiny.EOS, "eos_token": tiny.EOS} | special
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)
    tokenizer.save_pretrained(folder)
    ids = {"bos_token_id": ORDINARY, "eos_token_id": ORDINARY}
    tiny.random_model(len(tokenizer), "Llama", **ids).save_pretrained(folder)
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return gp.load_model(folder, opening=opening)


@pytest.mark.parametrize(
    ("options", "opening"),
    [
        ({}, tiny.EOS),
        ({"bos_token": None}, ""),
        ({"bos_token": "<s>", "template": "<s>"}, "<s>"),
        ({"bos_token": "<s>", "template": "<end>"}, "<end>"),
        ({"template": "<s>", "opening": ""}, ""),
        ({"template": "<s>", "opening": "<end>The"}, "<end>The"),
    ],
)
def test_a_context_has_one_opening(tmp_path, options, opening):
    model = open_model(tmp_path, **options)
    written = opening.removesuffix("The") + "The cat"
    plain, again = model.tokenizer.contexts(["The cat", written])[0]
    assert model.opening == opening
    assert model.tokenizer.decode(plain) == opening + "The cat" and again == plain


def test_a_bos_that_the_model_has_no_embedding_for_is_none(tmp_path):
    size = len(tiny.save_tokenizer(tmp_path))
    tiny.save_tokenizer(tmp_path, bos_token="<new>")
    tiny.gpt2(size).save_pretrained(tmp_path)
    assert gp.load_model(tmp_path).opening == ""


def test_strings_end_at_the_tokenizers_eos_and_at_those_listed_for_generation(tmp_path):
    assert open_model(tmp_path / "a").tokenizer.eos == [0]
    listed = list(range(1, 200))
    model = open_model(tmp_path / "b", generation={"eos_token_id": listed})
    samples = model.generate(jax.random.key(0), ["The"] * 8, 30, 1.0)
    assert all(min(sample.tokens) >= 200 and len(sample.tokens) < 30 for sample in samples)


@pytest.mark.parametrize("source", ["sampled", "text"])
def test_running_text_without_a_bos_has_the_states_of_its_contexts(tmp_path, source):
    model = open_model(tmp_path, bos_token=None)
    with pytest.warns(gp.Notice, match="serves as context only"):
        if source == "sampled":
            text = strings.sample_strings(model, 96, 1.0, 0, False)
        else:
            text = strings.encode_lines(model, tiny.texts(3, 0), 96, 0, False)
    prefixes = [string[:at] for string in text.tokens for at in range(1, len(string))]
    expected = model.states_at(prefixes, [[len(prefix) - 1] for prefix in prefixes])
    short = gp.load_concept(tiny.VERBS, values=["sg", "pl"])
    found, _ = find_concept_contexts(model, short, model.partition(short), text, 0, False)
    np.testing.assert_allclose(found.states, expected, atol=1e-4)
    assert [e.context for e in found.examples] == list(map(model.tokenizer.decode, prefixes))


def test_a_model_with_neither_bos_nor_eos_needs_a_prompt(tmp_path):
    with pytest.raises(gp.InputError, match="no BOS"):
        open_model(tmp_path, bos_token=None, eos_token=None).sample(jax.random.key(0), 1)


def test_a_run_records_its_opening_and_steers_with_it(
    tiny_folder, tiny_model, inputs, tmp_path, capsys
):
    flags = [f"--model={tiny_folder}", f"--concept={inputs}/number.tsv", "--methods=leace"]
    flags += [f"--examples={inputs}/examples.tsv", "--opening=", f"--out={tmp_path}/run"]
    assert main(["probe", *flags]) == 0
    run = gp.load_run(tmp_path / "run")
    assert run.settings["model"]["opening"] == ""
    assert "--opening= " in (tmp_path / "run/report.html").read_text()
    assert (
        main(["steer", f"--run={tmp_path}/run", "--value=pl", "--prompt=The", "--max-tokens=1"])
        == 0
    )
    assert "open with" not in capsys.readouterr().err
    with pytest.warns(gp.Notice, match="open with ''"):
        gp.steer(tiny_model, run, "pl", ["The"] * 3, max_tokens=1)
