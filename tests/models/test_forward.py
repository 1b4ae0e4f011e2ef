"""`forward` against hooks in transformers, under JAX's transformations, and its refusals."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import geoprobe as gp
from geoprobe.core.place import Kind
from tests import tiny, torch_places

TEXTS = ["The old cats near the door", "The kid"]
PLACES = [gp.Place(-1), *(gp.Place(n, kind) for n in range(4) for kind in list(Kind)[:-1])]
PLACES.append(gp.Place("final"))
HEAD = gp.Place(0, "head")


def of_row(array, place, row, length):
    """One text's part of a batch's array, laid out as the torch hooks have it."""
    if place.kind == "attention":
        return np.asarray(array)[row : row + 1, :, :length, :length]
    return np.asarray(array)[row, :length].reshape(length, -1)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_place_equals_torch_hooks_in_value_and_gradient(tmp_path, family):
    """Each number at each place is scaled by a factor of its own, so no slip in a layout hides."""
    tiny.save_random(tmp_path, family, **tiny.FAMILIES[family])
    model, random = gp.load_model(tmp_path), np.random.default_rng(0)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager"
    )
    present = [p for p in PLACES if p.layer < model.layers or p == PLACES[-1]]
    places = torch_places.hookable(model, present)
    batch = model.tokenize(TEXTS)
    shapes = jax.eval_shape(lambda m: gp.forward(m, batch, read=places).activations, model)
    factors = {
        place: random.uniform(0.7, 1.3, shapes[place].shape).astype("f4") for place in places
    }

    def metric(factors):
        edits = {place: factor.__mul__ for place, factor in factors.items()}
        out = gp.forward(model, batch, edits, places)
        return (out.logits[:, 7] - out.logits[:, 11]).sum(), out

    slopes, out = jax.grad(metric, has_aux=True)(jax.device_put(factors))
    for row, length in enumerate(batch.last + 1):
        scales = {
            p: torch.tensor(of_row(factors[p], p, row, length)).requires_grad_() for p in places
        }
        seen = {}

        def scaling(place, scales=scales, seen=seen):
            return lambda activations: seen.setdefault(place, activations * scales[place])

        with contextlib.ExitStack() as hooks:
            for place in places:
                hooks.enter_context(torch_places.editing(theirs, place, scaling(place)))
            logits = theirs(torch.tensor(batch.tokens[row : row + 1, :length])).logits[0, -1]
        (logits[7] - logits[11]).backward()
        np.testing.assert_allclose(out.logits[row], logits.detach(), atol=2e-3)
        for place in places:
            for ours, wanted in ((out[place], seen[place]), (slopes[place], scales[place].grad)):
                largest = float(wanted.detach().abs().max())
                assert largest > 1e-5, place
                found, within = of_row(ours, place, row, length), 2e-3 * min(largest, 1)
                np.testing.assert_allclose(found, wanted.detach(), atol=within, err_msg=repr(place))


@pytest.fixture(scope="module")
def batch(tiny_model):
    return tiny_model.tokenize(TEXTS)


def test_a_batch_has_the_opening_and_agrees_with_encode(tiny_model, batch):
    assert tiny_model.token_texts(batch.tokens[1, :3]) == [tiny.EOS, "The", " kid"]
    assert batch.last.tolist() == [6, 2] and batch.after_opening[1].tolist()[:4] == [0, 1, 1, 0]
    out = gp.forward(tiny_model, batch, read=gp.Place(1), logits="all")
    states = out[gp.Place(1)][np.arange(2), batch.last]
    chex.assert_trees_all_close(states, tiny_model.encode(TEXTS, layer=1), atol=1e-4)
    last = gp.forward(tiny_model, batch).logits
    chex.assert_trees_all_close(out.logits[np.arange(2), batch.last], last, atol=1e-4)
    chex.assert_trees_all_close(gp.logit_lens(tiny_model, states), last, atol=1e-4)
    is_, are = map(tiny_model.token_id, (" is", " are"))
    assert last[0, are] > last[0, is_] + 2


def test_a_chat_is_in_the_models_template(tiny_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder)
    tokenizer.chat_template = "{% for m in messages %}The {{ m.content }}. {% endfor %}"
    network = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    model = gp.load_model(network, tokenizer=tokenizer)
    for texts, chat in ((["cat"], True), ([[{"role": "user", "content": "cat"}]], False)):
        tokens = model.tokenize(texts, chat=chat).tokens
        assert "".join(model.token_texts(tokens)) == "The cat. The"  # up to the reply's first word


def test_it_works_under_jit_and_vmap_with_no_weight_as_a_constant(tiny_folder, tiny_model, batch):
    def odds(model, batch, kept):
        logits = gp.forward(model, batch, {HEAD: lambda h: h * kept[None, None, :, None]}).logits
        return logits[:, 7] - logits[:, 11]

    masks = 1 - np.eye(tiny_model.network.shapes[0].heads, dtype="f4")
    expected = np.stack([odds(tiny_model, batch, mask) for mask in masks])
    assert np.ptp(expected, axis=0).max() > 0.01
    mapped = jax.vmap(odds, (None, None, 0))
    chex.assert_trees_all_close(jax.jit(mapped)(tiny_model, batch, masks), expected, atol=1e-4)
    assert sum(map(np.size, jax.make_jaxpr(mapped)(tiny_model, batch, masks).consts)) == 0
    fresh = gp.load_model(tiny_folder)  # its weights are read under the trace, and must outlive it
    jax.eval_shape(lambda mask: odds(fresh, batch, mask), masks[0])
    chex.assert_trees_all_close(odds(fresh, batch, masks[0]), expected[0], atol=1e-4)


def test_without_logits_it_stops_at_the_last_place_read(tiny_model, batch):
    edits = {gp.Place(0, "neurons"): lambda _: 1 / 0}
    out = gp.forward(tiny_model, batch, edits, [HEAD], logits=None)
    assert out.logits is None
    chex.assert_trees_all_close(out[HEAD], gp.forward(tiny_model, batch, read=[HEAD])[HEAD])
    with pytest.raises(ZeroDivisionError) as error:
        gp.forward(tiny_model, batch, edits)
    assert "Place(0, 'neurons')" in error.value.__notes__[0]


def test_another_edit_of_a_place_compiles_no_block(tiny_model, batch):
    compiled = []

    def count(event, _seconds, fun_name="", **_):
        compiled.extend([fun_name] * event.endswith("jaxpr_to_mlir_module_duration"))

    gp.forward(tiny_model, batch, {gp.Place(0, "attention"): jnp.sqrt})
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        gp.forward(tiny_model, batch, {gp.Place(1, "attention"): jnp.arcsinh})
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert len(compiled) == 1 and "sinh" in compiled[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"edits": {HEAD: lambda h: h[:, -1]}}, r"Place\(0, 'head'\) gave the shape .*must give"),
        ({"edits": {HEAD: lambda h: None}}, r"Place\(0, 'head'\) gave a NoneType"),
        ({"edits": {HEAD: lambda h: h / 0}}, r"Place\(0, 'head'\) gave NaN"),
        ({"edits": {HEAD: 0}}, r"Place\(0, 'head'\) must be a function"),
        ({"edits": {gp.Place(2, "mlp"): abs}}, r"no Place\(2, 'mlp'\); its last layer is 1"),
        ({"read": [3]}, "Expected a place"),
        ({"logits": None}, "None if some place is read"),
        ({"batch": TEXTS}, "use model.tokenize"),
    ],
)
def test_a_mistake_names_its_place(tiny_model, batch, options, cause):
    with pytest.raises(gp.InputError, match=cause):
        gp.forward(tiny_model, **{"batch": batch} | options)


def test_mistakes_in_places_tokens_and_results(tiny_model, batch):
    for arguments in [(0, "heads"), (-1, "head"), (-2,), (1.5,), ("last",), (3, "final"), (True,)]:
        with pytest.raises(gp.InputError, match="no place of the kind|names no layer"):
            gp.Place(*arguments)
    with pytest.raises(gp.InputError, match="was not read"):
        gp.forward(tiny_model, batch)[HEAD]
    with pytest.raises(gp.InputError, match="token"):
        gp.forward(tiny_model, batch._replace(tokens=batch.tokens + 10_000))
    with pytest.raises(gp.InputError, match=r"' walkzs' is \d tokens"):
        tiny_model.token_id(" walkzs")
