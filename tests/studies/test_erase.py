"""Erasing number from the toy language, checked with transformers on the exported model."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest
import scipy.special
import torch
import transformers

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.finders.whitened import build_dual_subspace, factor_second_moment
from geoprobe.studies.erase.fitting import EditFitter
from geoprobe.studies.erase.reference_text import split_ordinary_text
from geoprobe.studies.erase.splitting import split_by_telling_words
from geoprobe.studies.erase.study import STUDY, EraseCommand
from tests import hooked, tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

ORDINARY_TEXT = [f"The {adjective} {noun}" for adjective in tiny.ADJECTIVES for noun in tiny.NOUNS]
"""Ordinary text in which number decides little, so that erasing it is cheap."""
CLOSED_FORMS = ["pattern", "whitened", "mean-difference", "random"]


@pytest.fixture(scope="module")
def task():
    return gp.load_task(hooked.NUMBER)


@pytest.fixture(scope="module")
def erasure(tiny_model, task):
    return gp.erase(tiny_model, task, ordinary_text=ORDINARY_TEXT, budget=0.5, methods=CLOSED_FORMS)


@pytest.fixture(scope="module")
def exported(erasure, tmp_path_factory):
    erasure.export(directory := tmp_path_factory.mktemp("export") / "model")
    return transformers.AutoModelForCausalLM.from_pretrained(directory)


def compute_log_probabilities(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].double().log_softmax(-1).numpy()


def compute_logit_differences(torch_model, tokenizer, pairs):
    def odds(sentence, answers):
        last = compute_log_probabilities(torch_model, [0, *tokenizer.encode(sentence.text)])[-1]
        return np.subtract(*(last[tokenizer.encode(answer)[0]] for answer in answers))

    return np.array([odds(p.base, p.answers) - odds(p.source, p.answers) for p in pairs])


def test_the_concept_goes_and_a_random_edit_of_the_same_cost_leaves_it(erasure):
    chosen, random = erasure.row_of(), erasure.row_of("random")
    assert chosen["method"] in ("pattern", "whitened") and chosen["left"] < 0.25
    assert random["left"] > 2 * chosen["left"]
    cost = {point["method"]: point["side_effect"] for point in erasure.curve if point["best"]}
    assert cost["random"] == pytest.approx(cost[chosen["method"]], rel=0.5)
    assert erasure.audit["before"]["accuracy"] == 1 and erasure.audit["after"]["accuracy"] < 0.8
    assert [row["chosen"] for row in erasure.to_rows()].count(True) == 1


def test_the_audit_is_that_of_the_exported_model(erasure, exported, tiny_model, tiny_folder, task):
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    tokenizer, row = transformers.AutoTokenizer.from_pretrained(tiny_folder), erasure.row_of()
    splits = split_by_telling_words(task, None, 1000, 0, tiny_model.tokenizer.decode)
    for prefix, split in (("", splits.test), ("seen_", splits.train)):
        before, after = (
            compute_logit_differences(model, tokenizer, split.pairs) for model in (plain, exported)
        )
        assert row[f"{prefix}left"] == pytest.approx(
            abs(after).mean() / abs(before).mean(), abs=1e-3
        )
        assert row[f"{prefix}signed"] == pytest.approx(after.mean() / before.mean(), abs=1e-3)
    bits, nats = [], []
    for string in split_ordinary_text(tiny_model, ORDINARY_TEXT, 3456, 0, False)[2].tokens:
        before, after = (
            compute_log_probabilities(model, [0, *string[:-1]]) for model in (plain, exported)
        )
        bits += list(scipy.special.rel_entr(np.exp(before), np.exp(after)).sum(1) / np.log(2))
        nats += list(-after[np.arange(len(string)), string])
    assert row["side_effect"] == pytest.approx(np.mean(bits), rel=1e-2, abs=1e-5)
    assert erasure.audit["after"]["perplexity"] == pytest.approx(np.exp(np.mean(nats)), rel=1e-3)


def test_each_method_has_the_edit_that_leaves_least_within_the_budget(erasure):
    for method in ("pattern", "whitened", "mean-difference"):
        tried = [point for point in erasure.curve if point["method"] == method]
        (best,) = [point for point in tried if point["best"]]
        assert best["side_effect"] <= 0.5
        assert best["left"] <= min(p["left"] for p in tried if p["side_effect"] <= 0.4) + 0.0101


def test_a_tight_budget_lowers_the_dose(tiny_model, task):
    tight = gp.erase(tiny_model, task, budget=0.002, methods=["pattern"], tokens=1000)
    (best,) = [point for point in tight.curve if point["best"]]
    assert 0 < best["dose"] < 1 and best["side_effect"] <= 0.002
    assert tight.verdict.checks["erased"].passed is False


def test_a_task_cannot_be_separated_from_itself(tiny_model, task):
    plural = gp.load_task(hooked.NUMBER | {"labels": {"sg": ["was"], "pl": ["were"]}})
    both = gp.erase(
        tiny_model, task, keep=plural, ordinary_text=ORDINARY_TEXT, budget=5, methods=["pattern"]
    )
    (best,) = [point for point in both.curve if point["best"]]
    assert best["kept"] >= 0.9 and both.row_of()["kept"] == both.kept[0]["kept"]
    assert both.verdict.outcome == "not supported"


def test_each_matrix_is_fitted_after_the_edits_below_it(tiny_model, task):
    train = split_by_telling_words(task, None, 1000, 0, tiny_model.tokenizer.decode).train
    fitter = EditFitter(tiny_model, train, None, None)
    *lower, (top, subspace) = fitter.fit_sequentially(
        "pattern", fitter.ranking, 1.0
    ).subspaces.items()

    def erasing(place, below):
        bias = tiny_model.network.output_bias(place)[None, None]
        return lambda output: below.erase(output - bias) + bias

    edits, deltas = {place: erasing(place, below) for place, below in lower}, []
    for pair in train.pairs:
        batch = tiny_model.tokenize([sentence.text for sentence in pair.sentences])
        outputs = np.asarray(gp.forward(tiny_model, batch, edits, [top], None)[top])
        after_cue = len(tiny_model.tokenizer.plain([pair.base.spans[-1]])[0])
        for back in (0, after_cue):
            deltas.append(np.subtract(*outputs[[0, 1], batch.last - back]))
    deltas = np.array(deltas)
    expected = deltas.T @ (deltas @ subspace.read)
    np.testing.assert_allclose(subspace.write, expected / np.linalg.norm(expected), atol=2e-3)


@pytest.mark.quick
@pytest.mark.parametrize("count", [5, 40])
def test_the_whitened_reader_is_the_closed_form(count):
    random = np.random.default_rng(count)
    rows, write = random.normal(size=(count, 12)), random.normal(size=(12, 2))
    inverse = np.linalg.inv(rows.T @ rows + 0.3 * np.eye(12))
    expected = write @ np.linalg.inv(write.T @ inverse @ write) @ write.T @ inverse
    erasure = build_dual_subspace(factor_second_moment(rows, 0.3).solve(write), write)
    np.testing.assert_allclose(erasure.write @ erasure.read.T, expected, atol=1e-4)


def test_a_repeated_line_of_ordinary_text_is_in_one_part(tiny_model):
    splits = split_ordinary_text(tiny_model, ORDINARY_TEXT * 3, 10_000, 0, False)
    assert sum(len(split.tokens) for split in splits) == len(ORDINARY_TEXT)


def test_attach_and_steer_act_as_the_exported_weights(erasure, exported, tiny_model, tiny_folder):
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    tokens = tiny_model.tokenize("The old cats near the door").tokens[0].tolist()
    before = compute_log_probabilities(plain, tokens)
    with gp.attach(plain, erasure):
        attached = compute_log_probabilities(plain, tokens)
    np.testing.assert_allclose(attached, compute_log_probabilities(exported, tokens), atol=2e-3)
    assert (
        abs(attached - before).max() > 1
        and (compute_log_probabilities(plain, tokens) == before).all()
    )

    prompts, key = ["The old cats near the door"] * 8, jax.random.key(0)
    drawn = gp.load_model(exported.name_or_path).generate(key, prompts, 3, 1.0)
    texts = gp.steer(tiny_model, erasure, None, prompts, max_tokens=3, top_p=1)
    assert [t.text for t in texts] == tiny_model.tokenizer.decode_after_word(
        [s.tokens for s in drawn]
    )
    surprisals = -compute_log_probabilities(plain, tokens + drawn[0].tokens)[len(tokens) - 1 : -1]
    assert texts[0].nats == pytest.approx(surprisals[range(3), drawn[0].tokens].mean(), abs=1e-3)
    assert gp.steer(tiny_model, erasure, None, prompts, max_tokens=3, top_p=1, erase=False) != texts
    with pytest.raises(gp.InputError, match="acts at every token"):
        gp.attach(plain, erasure, positions=-1)


def test_it_saves_loads_and_compares_and_text_stays_text(erasure, tmp_path):
    task = erasure.settings["task"] | {"name": "<b>$x$|[a](b)"}
    named = dataclasses.replace(erasure, settings=erasure.settings | {"task": task})
    named.save(tmp_path / "saved")
    loaded = gp.load_erasure(tmp_path / "saved")
    assert repr(loaded) == repr(named) and loaded.to_rows() == erasure.to_rows()
    assert "<b>$x" not in (tmp_path / "saved/report.html").read_text()
    loaded.export(tmp_path / "model")
    card = (tmp_path / "model/README.md").read_text()
    assert r"\<b\>\$x\$\|\[a\](b)" in card and erasure.settings["model"]["name"] not in card
    assert f"{erasure.row_of()['left']:.1%}" in card
    comparison = gp.compare(erasure, loaded, names=["a", "b"])
    assert comparison.to_rows()[1]["paired"] and comparison.to_rows()[1]["left_difference"] == 0
    assert comparison.figures() and comparison.angles
    assert all(row["overlap"] > 0.99 for row in comparison.angles)


def test_the_command_takes_a_trace_and_exports(tiny_folder, tmp_path, capsys):
    (tmp_path / "task.json").write_text(json.dumps(hooked.NUMBER))
    trace, out = tmp_path / "trace", tmp_path / "erased"
    first = ["trace", f"--model={tiny_folder}", f"--task={tmp_path}/task.json", "--layers=0"]
    assert main([*first, "--noinformation", "--methods=whole", f"--out={trace}"]) == 0
    erase = ["erase", f"--trace={trace}", "--methods=pattern", "--tokens=1000", f"--out={out}"]
    assert main([*erase, f"--export={tiny_folder}/inside"]) == 2 and not out.exists()
    assert main([*erase, f"--export={tmp_path}/model"]) == 0
    assert main(["erase", f"--saved={out}", f"--export={tmp_path}/lora", "--adapter"]) == 0
    assert (tmp_path / "model/model.safetensors").exists()
    assert (tmp_path / "lora/adapter_config.json").exists()
    assert "geoprobe erase --model=" in (out / "report.html").read_text()
    capsys.readouterr()
    assert main(["steer", f"--run={out}", "--prompt=The cats", "--max-tokens=3"]) == 0
    assert "Erased by pattern" in capsys.readouterr().out


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ["occupations", "stated-gender"]),
        (["--keep="], ["occupations"]),
        (["--task=number"], ["number"]),
        (["--keep=number"], ["occupations", "number"]),
    ],
)
def test_only_the_bare_command_keeps_stated_gender(monkeypatch, flags, expected):
    task_names = []

    def record_tasks(command, options):
        task_names.extend(task.name for task in (options.task, *(options.keep or [])))
        raise gp.InputError("Stopped before loading the model.")

    monkeypatch.setattr(EraseCommand, "check", record_tasks)
    assert main(["erase", "--nocache", *flags]) == 2 and task_names == expected


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kept_flags", "expected"),
    [
        ({}, "--keep=k.csv"),
        ({"pairs": 7}, None),
        ({"name": "second"}, None),
        ({"columns": "base=first"}, None),
    ],
)
def test_repeat_command_exists_only_if_the_flags_load_the_kept_task(kept_flags, expected):
    stored = gp.load_erasure(tiny.TRAINED.parent / "results/erasure-format-1")
    described, flags = stored.settings["task"], gp.load_task("number").flags
    tasks = {
        "task": described | {"flags": dict(flags)},
        "keep": [described | {"flags": {**flags, "task": "k.csv", **kept_flags}}],
    }
    command = STUDY.format_command(dataclasses.replace(stored, settings=stored.settings | tasks))
    assert expected in command.split() if expected else command is None


def test_columns_names_the_ordinary_text(tiny_folder, tmp_path, capsys):
    (tmp_path / "task.json").write_text(json.dumps(hooked.NUMBER))
    rows = [{"title": "The cat " * (1 + n), "body": line} for n, line in enumerate(ORDINARY_TEXT)]
    (tmp_path / "text.json").write_text(json.dumps(rows))
    (tmp_path / "text.txt").write_text("\n".join(ORDINARY_TEXT))
    erase = ["erase", f"--model={tiny_folder}", f"--task={tmp_path}/task.json", "--methods=pattern"]
    table = f"--ordinary-text={tmp_path}/text.json"
    assert main([*erase, table]) == 2 and "--columns text=NAME" in capsys.readouterr().err
    assert main([*erase, table, "--columns=text=body"]) == 0
    table_output = capsys.readouterr().out
    assert main([*erase, f"--ordinary-text={tmp_path}/text.txt"]) == 0
    unused_note = re.compile(r"- \S+\s+ignored\s+the\s+column\(s\)\s+title,[^.]+\.\n")
    assert unused_note.subn("", table_output) == (capsys.readouterr().out, 1)


def test_examples_and_a_higher_rank(tiny_model, number, inputs):
    examples = gp.load_task(inputs / "examples.tsv", concept=number)
    options = {
        "ordinary_text": ORDINARY_TEXT,
        "budget": 5,
        "methods": ["whitened"],
        "max_examples": 80,
    }
    erased = gp.erase(tiny_model, examples, rank=2, **options)
    assert erased.settings["holds_out"] == "sentences" and erased.row_of()["rank"] == 2
    assert abs(erased.row_of()["signed"]) < 0.25
    assert erased.audit["after"]["probe_at_cue"] is None
    assert (
        "cue words of examples are not known; give pairs or a template"
        in erased.create_report().format_answer()
    )
    for subspace in erased.get_edit().subspaces.values():
        np.testing.assert_allclose(
            subspace.read.T @ subspace.write, np.eye(subspace.rank), atol=1e-3
        )
