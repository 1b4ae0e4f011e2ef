"""Patches at every kind of place against hooks in transformers, and what they compile."""

import contextlib

import jax
import numpy as np
import pytest
import torch
import transformers

import geoprobe as gp
from geoprobe.core import devices
from geoprobe.core.patch import Edit, Patch
from geoprobe.core.place import EMBEDDING, FINAL, Kind, Place
from geoprobe.core.site import Odds
from geoprobe.models.readouts import batches, runner
from geoprobe.models.readouts.remainder import Remainder
from geoprobe.models.readouts.runner import Runner
from geoprobe.storage import scratch
from tests import tiny, torch_places

RANDOM = np.random.default_rng(0)
CONTEXTS = [[0, *RANDOM.integers(1, 200, length).tolist()] for length in (9, 6, 8)]
WORDS = [(7,), (11,), (11, 5, 3), (11, 6)]
IN_BLOCK = ["key", "value", "query", "head", "mlp", "stream"]  # test_forward.py has all kinds
PLACES = [EMBEDDING, FINAL, *(Place(layer, kind) for layer in (0, 1) for kind in IN_BLOCK)]
FIRST_TWO = Odds(*np.eye(4, dtype=bool)[:2, None].repeat(len(CONTEXTS), 1))


def open_both(folder, kind):
    tiny.save_random(folder, kind, **tiny.FAMILIES[kind])
    model = gp.load_model(folder)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return Remainder(model, CONTEXTS, [WORDS] * len(CONTEXTS), PLACES), model, theirs


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return open_both(tmp_path_factory.mktemp("llama"), "Llama")


def random_patch(remainder, model, place, random, rank=None):
    """Some units of three tokens in each run, the last token among them."""
    runs = np.arange(len(CONTEXTS)).repeat(3)
    positions = np.ravel([[*1 + random.choice(n - 1, 2, False), n] for n in remainder.last])
    plain = remainder.states(place, runs, positions)
    shape = model.network.shapes[0 if place.is_stream else place.layer]
    units = {Kind.KEY: shape.groups, Kind.VALUE: shape.groups}
    units |= {Kind.QUERY: shape.heads, Kind.HEAD: shape.heads}
    mask = random.choice([0, 0.5, 1, 1], (len(runs), units.get(place.kind, 1)))
    values = random.normal(size=plain.shape) * plain.std()
    subspace = rank and gp.Subspace.from_basis(random.normal(size=(plain.shape[1], rank)))
    return Patch(place, runs, positions, Edit(values.astype("f4"), mask.astype("f4"), subspace))


def log_probabilities(theirs, run, patches, word, masks=None):
    """The word's after context `run`. `masks` are tensors that stand in for the patches' own."""

    def editor(patch, mask):
        rows = np.flatnonzero(patch.runs == run)
        values, at = torch.tensor(patch.edit.values[rows]), patch.positions[rows]

        def edit(activations):
            change = values - activations[at]
            if subspace := patch.edit.subspace:
                change = change @ torch.tensor(np.asarray(subspace.read @ subspace.write.T))
            change = change.reshape(len(at), mask.shape[1], -1) * mask[rows][..., None]
            return activations.index_add(0, torch.tensor(at), change.flatten(1))

        return edit

    masks = masks or [torch.tensor(patch.edit.mask) for patch in patches]
    with contextlib.ExitStack() as hooks:
        for patch, mask in zip(patches, masks, strict=True):
            hooks.enter_context(torch_places.editing(theirs, patch.place, editor(patch, mask)))
        logits = theirs(torch.tensor([[*CONTEXTS[run], *word[:-1]]])).logits[0, -len(word) :]
    return logits.log_softmax(-1)[range(len(word)), word].sum()


def assert_equals_hooks(remainder, theirs, patches, words=WORDS):
    found = remainder.run(np.arange(len(CONTEXTS)), patches).words[:, : len(words)]
    with torch.no_grad():
        expected = np.array(
            [[log_probabilities(theirs, run, patches, w) for w in words] for run in range(3)]
        )
    odds, plain = (
        table[:, 1 : len(words)] - table[:, :1] for table in (found, remainder.unchanged.words)
    )
    np.testing.assert_allclose(odds, expected[:, 1:] - expected[:, :1], atol=2e-3)
    assert np.abs(odds - plain).max() > 4e-3, "the patch must matter"


@pytest.mark.parametrize("kind", tiny.UNLIKE)
def test_every_kind_of_place_in_unlike_families(tmp_path, kind):
    """Together in one run, with the gradient by each mask, which tells the places apart."""
    (remainder, model, theirs), random = open_both(tmp_path, kind), np.random.default_rng(1)
    places = torch_places.hookable(model, PLACES[2:])
    patches = [random_patch(remainder, model, place, random) for place in places]
    patches = [p._replace(edit=p.edit._replace(mask=p.edit.mask / 2)) for p in patches]
    assert_equals_hooks(remainder, theirs, patches)
    masks = [torch.tensor(patch.edit.mask, requires_grad=True) for patch in patches]
    for run in range(len(CONTEXTS)):
        wanted, against = (log_probabilities(theirs, run, patches, w, masks) for w in WORDS[:2])
        (wanted - against).backward()
    found = remainder.gradients(np.arange(len(CONTEXTS)), patches, FIRST_TWO)
    for patch, ours, mask in zip(patches, found, masks, strict=True):
        largest = float(mask.grad.abs().max())
        assert largest > 1e-4, patch.place
        np.testing.assert_allclose(
            ours.mask, mask.grad, atol=5e-3 * largest, err_msg=str(patch.place)
        )


@pytest.mark.parametrize("place", PLACES, ids=str)
def test_each_place_alone_in_a_subspace(llama, place):
    remainder, model, theirs = llama
    patch = random_patch(remainder, model, place, np.random.default_rng(2), rank=12)
    assert_equals_hooks(remainder, theirs, [patch])


def test_two_patches_of_one_place_act_in_turn(llama):
    (remainder, model, theirs), random = llama, np.random.default_rng(3)
    patches = [random_patch(remainder, model, Place(0), random, rank=12) for _ in range(2)]
    assert_equals_hooks(remainder, theirs, patches)


def test_the_gradient_by_a_shift_is_that_by_the_activation(llama):
    remainder, model, _ = llama
    patch, runs = random_patch(remainder, model, Place(0), np.random.default_rng(4)), np.arange(3)
    plain = remainder.states(patch.place, patch.runs, patch.positions)
    edit = Edit(patch.edit.values, np.zeros((len(plain), 1), "f4"), shift=np.zeros_like(plain))
    (found,) = remainder.gradients(runs, [patch._replace(edit=edit)], FIRST_TWO)
    along = (found.shift * (edit.values - plain)).sum(1, keepdims=True)
    assert np.abs(along).max() > 0.01
    np.testing.assert_allclose(found.mask, along, atol=1e-4)


@pytest.mark.parametrize("where", ["on disk", "on an accelerator"])
def test_where_the_activations_are_kept_changes_nothing(llama, monkeypatch, where):
    remainder, model, theirs = llama
    patch, runs = random_patch(remainder, model, Place(0), RANDOM), np.arange(len(CONTEXTS))
    (expected,) = remainder.gradients(runs, [patch], FIRST_TWO)
    if where == "on disk":
        monkeypatch.setattr(scratch, "ROOM_ON_A_CPU", 0)
    else:  # where no file may be made, and only some rows travel
        monkeypatch.setattr(devices, "memory", lambda: 3e7)
        monkeypatch.setattr(scratch, "ScratchArray", None)
    other = Remainder(model, CONTEXTS, [WORDS] * len(CONTEXTS), PLACES)
    assert_equals_hooks(other, theirs, [patch])
    np.testing.assert_allclose(
        other.gradients(runs, [patch], FIRST_TWO)[0].mask, expected.mask, atol=1e-4
    )


def test_all_sets_of_heads_tokens_and_layers_share_their_compilations(llama):
    (remainder, model, _), random, compiled = llama, np.random.default_rng(5), []

    def run(layers):
        places = [Place(layer, Kind.VALUE) for layer in layers]
        patches = [random_patch(remainder, model, place, random) for place in places]
        for patch in patches:  # from the same token on, so that the batches have one shape
            patch.positions[0], patch.edit.mask[0] = 0, 1
        remainder.run(np.arange(len(CONTEXTS)), patches)

    def count(event, _seconds, fun_name="", **_):
        compiled.extend([fun_name] * event.endswith("jaxpr_to_mlir_module_duration"))

    assert remainder.unchanged.words.shape == (len(CONTEXTS), len(WORDS))
    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        run([0])
        first = len(compiled)
        for layers in ([0], [1], [0, 1], [1], [0]):
            run(layers)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    # Attention with and without an edit, the MLP on all tokens and on the reads, and small steps.
    assert 0 < first == len(compiled), compiled
    gather_count = compiled.count("jit(take_rows)")
    assert len(compiled) - gather_count <= 9 and gather_count <= 7, compiled


def test_computing_all_tokens_in_the_last_block_equals_hooks(llama, monkeypatch):
    remainder, model, theirs = llama
    patch = random_patch(remainder, model, Place(0), np.random.default_rng(7))
    runs = np.arange(len(CONTEXTS))
    (expected,) = remainder.gradients(runs, [patch], FIRST_TWO)
    monkeypatch.setattr(runner, "_SHALLOW_LAYERS", 0)
    assert_equals_hooks(remainder, theirs, [patch])
    (gradients,) = remainder.gradients(runs, [patch], FIRST_TWO)
    np.testing.assert_allclose(gradients.mask, expected.mask, atol=1e-4)


def test_a_patch_of_recorded_rows_takes_one_transfer(llama, monkeypatch):
    remainder, runs, positions = llama[0], np.arange(3), np.array([3, 3, 3])
    sources = remainder.locate_states(Place(0), np.array([1, 2, 2]), positions)
    expected = remainder.run(runs, [Patch(Place(0), runs, positions, Edit(np.asarray(sources)))])
    fetched, fetch = [], devices.fetch
    monkeypatch.setattr(devices, "fetch", lambda array: fetched.append(array) or fetch(array))
    outputs = remainder.run_on_device(runs, [Patch(Place(0), runs, positions, Edit(sources))])
    assert [array.shape[1] for array in fetched] == [len(WORDS)]
    assert outputs.is_computed.tolist() == [True, True, False]  # run 2 gets its own state
    np.testing.assert_allclose(outputs.words, expected.words, atol=1e-5)
    np.testing.assert_allclose(outputs.final, expected.final, atol=1e-5)


def test_the_memory_budget_follows_the_free_device_memory(monkeypatch):
    monkeypatch.setattr(devices, "memory", lambda: 76e9)
    monkeypatch.setattr(devices, "get_used_bytes", lambda: 16e9)
    budget = scratch.Room()
    assert budget.reserve(20e9) and not budget.reserve(20e9)
    monkeypatch.setattr(devices, "get_used_bytes", lambda: 70e9)
    assert not scratch.Room().reserve(1)


@pytest.mark.parametrize("number", [np.nan, np.inf, 1e38])
def test_a_swap_that_is_not_finite_names_its_site(llama, number):
    remainder, model, _ = llama
    patch = random_patch(remainder, model, Place(0, Kind.HEAD), np.random.default_rng(6))
    patch.edit.values[3:6], patch.edit.mask[:] = number, 1
    text = model.tokenizer.decode(CONTEXTS[1][: patch.positions[3] + 1])
    with pytest.raises(gp.InputError, match=r"Place\(0, 'head'\), at the end of") as error:
        remainder.run(np.arange(len(CONTEXTS)), [patch])
    assert repr(text[-40:]) in str(error.value)
    with pytest.raises(gp.InputError, match=r"A gradient at Place\(0, 'head'\)"):
        remainder.gradients(np.arange(len(CONTEXTS)), [patch], FIRST_TWO)


def test_a_common_prefix_takes_its_room_once(tiny_model):
    contexts = [[0, *range(1, 70), last, 9] for last in range(70, 86)]
    trees = Runner(tiny_model, contexts, [Place(0)]).recording.trees
    (batch,) = batches.in_batches(
        batches.Runs(trees, np.arange(16), np.full(16, 71)), lambda _: 256
    )
    assert batch.past_slots.shape[1] == 128 and len(np.unique(batch.past_slots)) == 70 + 16
