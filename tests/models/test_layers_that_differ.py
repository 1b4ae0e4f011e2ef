"""Mixtures, recurrences and text models inside larger ones."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import transformers

import geoprobe as gp
from geoprobe.models.flax_backend.decoder import pieces
from geoprobe.models.flax_backend.decoder.architecture import Experts
from geoprobe.models.flax_backend.decoder.experts import mixture, route
from tests import hooked, tiny
from tests.models.test_exporting import erasure_of, our_logits, torch_logits
from tests.models.test_families import TEXTS, assert_same_everywhere, open_pair

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")


def opened(folder, kind, **options):
    return open_pair(folder, kind, tiny.FAMILIES[kind] | options)


@pytest.mark.quick
@pytest.mark.parametrize(("tokens", "favoured"), [(3, 0), (200, 0), (200, 30)])
def test_a_mixture_equals_running_every_expert(tokens, favoured):
    """With one expert `favoured`, every token takes it, and so it fills many tiles."""
    random, experts = np.random.default_rng(0), Experts(8, 2, 5, normalised=False)
    kernels = [random.normal(size=(8, *shape)).astype("f4") for shape in ((6, 5), (6, 5), (5, 6))]
    inputs = random.normal(size=(tokens, 6)).astype("f4")
    routed = route(random.normal(size=(tokens, 8)) + favoured * np.eye(8)[3], experts)
    hidden = np.tanh(np.einsum("td,edf->tef", inputs, kernels[0]))
    hidden *= np.einsum("td,edf->tef", inputs, kernels[1])
    expected = np.einsum("te,tef,efd->td", routed, hidden, kernels[2])
    found = mixture(jnp.asarray(inputs), routed, jax.device_put(kernels), experts, jnp.tanh)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_experts_that_are_stored_as_one_stack(tmp_path):
    size = len(tiny.save_tokenizer(source := tmp_path / "source"))
    theirs = tiny.random_model(size, "Mixtral", **tiny.FAMILIES["Mixtral"])
    theirs.save_pretrained(source, save_original_format=False)
    assert_same_everywhere(model := gp.load_model(source), theirs, TEXTS, 5e-5)
    (erasure := erasure_of(model)).export(tmp_path / "erased")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "erased")
    np.testing.assert_allclose(torch_logits(exported, model), our_logits(model, erasure), atol=2e-3)


def test_a_long_text_goes_through_a_recurrence_in_chunks(tmp_path):
    ours, theirs = opened(tmp_path, "Qwen3_5Text", max_position_embeddings=512)
    text = " ".join(tiny.texts(20, 0))
    assert len(ours.tokenize(text).tokens[0]) > 2 * 64
    assert_same_everywhere(ours, theirs, [text], 1e-4)


@pytest.mark.parametrize(
    ("kind", "place", "cause"),
    [
        ("Qwen3_5Text", gp.Place(0, "key"), "layer 0 is a recurrent layer"),
        ("Qwen3_5Text", gp.Place(0, "attention"), "layer 0 is a recurrent layer"),
        ("Qwen3Moe", gp.Place(1, "neurons"), "layer 1 is a mixture"),
        ("Qwen3Moe", gp.Place(0, "router"), "layer 0 has no experts"),
        ("Qwen3Moe", gp.Place(1, "router"), "gives a token 4 experts, and the layer runs 2"),
    ],
)
def test_what_a_layer_lacks_is_refused_by_name(tmp_path, kind, place, cause):
    model = opened(tmp_path, kind)[0]
    with pytest.raises(gp.InputError, match=f"{re.escape(repr(place))}.* {cause}"):
        gp.forward(model, model.tokenize("The cat"), {place: lambda h: h + 1})


def test_compilations_follow_the_kinds_of_layer_and_not_the_depth(tmp_path):
    counts = []
    for repeats in (1, 3):
        kinds = ["linear_attention", "full_attention"] * repeats
        sizes = {"num_hidden_layers": len(kinds), "intermediate_size": 44}
        model = opened(tmp_path / str(repeats), "Qwen3_5Text", layer_types=kinds, **sizes)[0]
        gp.forward(model, model.tokenize("The old cat"))
        counts.append(pieces.run_piece._plain._cache_size())
    assert counts[0] == counts[1]


_VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
OUTER = {
    "Ministral3": ("Mistral3", _VISION | {"num_attention_heads": 1, "head_dim": 16}),
    "Qwen3_5Text": ("Qwen3_5", {"hidden_size": 16, "depth": 1, "num_heads": 1}),
    "Gemma4Text": ("Gemma4", None),
}


@pytest.mark.parametrize("kind", OUTER)
def test_the_text_model_inside_a_larger_one_and_its_export(tmp_path, kind):
    size, (outer, vision) = len(tiny.save_tokenizer(source := tmp_path / "source")), OUTER[kind]
    text = tiny.config_of(size, kind, **tiny.FAMILIES[kind] | {"pad_token_id": 1})
    config = getattr(transformers, f"{outer}Config")(text_config=text, vision_config=vision)
    whole = transformers.AutoModelForImageTextToText
    (theirs := tiny.randomised(config, whole)).save_pretrained(source)
    assert_same_everywhere(model := gp.load_model(source), theirs, TEXTS[1:], 5e-5)
    erasure, for_text = (
        erasure_of(model),
        whole if outer == "Mistral3" else transformers.AutoModelForCausalLM,
    )
    erasure.export(tmp_path / "erased")
    erasure.export(tmp_path / "adapter", adapter=True)
    expected, exports = our_logits(model, erasure), [whole.from_pretrained(tmp_path / "erased")]
    for model_class in {whole, for_text}:
        base = model_class.from_pretrained(source)
        exports.append(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))
        exports.append(model_class.from_pretrained(tmp_path / "adapter"))
    for exported in exports:
        np.testing.assert_allclose(torch_logits(exported, model), expected, atol=2e-3)
    with gp.attach(theirs, erasure):
        np.testing.assert_allclose(torch_logits(theirs, model), expected, atol=2e-3)


# Each further kind of layer would be compiled anew for every study.
FEW_KINDS = {
    "Qwen3Moe": {"mlp_only_layers": []},
    "Qwen3_5Text": {},
    "Gemma4Text": {"layer_types": ["full_attention"] * 2}
    | {"num_hidden_layers": 2, "num_kv_shared_layers": 1},
}


@pytest.mark.parametrize("kind", tiny.mark_slow_except(FEW_KINDS, "Qwen3_5Text"))
def test_erase_detect_contrast_and_probe_run(tmp_path, kind, number, inputs):
    """A trace and a circuit are checked against torch with the other families."""
    model, theirs = opened(tmp_path / "model", kind, **FEW_KINDS[kind])
    options = {"methods": ["pattern"], "budget": 99, "ordinary_text": tiny.texts(12, 0)}
    erased = gp.erase(model, gp.load_task(hooked.NUMBER, pairs=30), **options)
    assert erased.row_of()["seen_left"] < 1
    rows = [(context, len(context) % 2) for context, *_ in tiny.sentences(80, 0)]
    detector = gp.detect(model, rows, layers=[0], question="{text}", answers=["is", "are"])
    assert detector.use["turned_low"] is not None
    rows = [
        {"prompt": c, "right": fact, "wrong": foil} for c, fact, foil, _ in tiny.sentences(40, 0)
    ]
    options = {"layers": [0], "methods": ["gradient"], "samples": 0, "curve": False}
    contrast = gp.contrast(model, rows, unrelated=tiny.texts(8, 1), **options)
    (steered,) = gp.steer(model, contrast, "right", "The cat", max_tokens=4, top_p=1e-6)
    with gp.attach(theirs, contrast, value="right"):
        tokens = torch.tensor(model.tokenize("The cat").tokens).long()
        greedy = theirs.generate(tokens, max_new_tokens=4, do_sample=False)[0, tokens.shape[1] :]
    assert model.tokenizer.decode_after_word([greedy.tolist()])[0].startswith(steered.text)
    options = {"layer": 0, "methods": ["pattern"], "max_examples": 60}
    run = gp.probe(
        model, number, inputs / "examples.tsv", ordinary_text=tiny.texts(9, 0), **options
    )
    assert gp.steer(model, run, "pl", "The cat", max_tokens=3)[0].tokens


def test_bfloat16_gradients_multiply_in_bfloat16_when_lowered_for_a_gpu(tmp_path):
    model = gp.load_model(tiny.save_random(tmp_path, "Llama"), dtype="bfloat16")
    batch = model.tokenize("The old cat")

    def last_state(scale, model):
        out = gp.forward(model, batch, {gp.Place(-1): lambda h: scale * h}, [gp.Place(1)], None)
        return (out[gp.Place(1)] ** 2).sum()

    text = (
        jax.jit(jax.grad(last_state))
        .trace(1.0, model)
        .lower(lowering_platforms=("cuda",))
        .as_text()
    )
    operands = re.findall(r"dot_general .*: \((tensor<\S+>, tensor<\S+>)\)", text)
    assert len(operands) > 12 and all(pair.count("bf16") == 2 for pair in operands)
    exact = float(jax.grad(last_state)(1.0, gp.load_model(tmp_path)))
    assert float(jax.grad(last_state)(1.0, model)) == pytest.approx(exact, rel=0.2)
