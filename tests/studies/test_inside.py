"""The main job and steering at a layer, and on capped logits, against hooks in transformers."""

import jax
import numpy as np
import pytest
import safetensors

import geoprobe as gp
from geoprobe.core.place import Place
from geoprobe.models.network import unembed
from geoprobe.models.sampling import Steering
from tests import hooked, tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")
WORDS = {f" {word}": value for pair in tiny.VERBS for value, word in enumerate(pair)}


@pytest.fixture(scope="module")
def examples(number, inputs):
    long = gp.Example(context="The calm kids", fact="walkz", foil="walkzs", value=1)
    rows = list({e.context: e for e in gp.read_examples(inputs / "examples.tsv", number)}.values())
    return rows[20:], [*rows[:19], long]


@pytest.fixture(scope="module")
def inner_run(tiny_model, number, examples):
    options = {"methods": ["pattern", "causal", "random"], "layer": 0}
    return gp.probe(tiny_model, number, examples[0], test_examples=examples[1], **options)


def assert_equals_hooks(folder, run, method, layer):
    result, texts = run.methods[method], [tiny.EOS + row["context"] for row in run.examples]
    theirs = hooked.Hooked(folder, layer, texts, texts)
    expected = theirs.information(result.subspace, WORDS, [1] * 19 + [0])
    # The one long word pairs with itself alone, and so adds no bits; spillover leaves it out.
    expected = {k: v * (1 if k == "spillover" else 19 / 20) for k, v in expected.items()}
    assert {key: result.scores[key] for key in expected} == pytest.approx(expected, abs=2e-3)
    for i, row in enumerate(run.examples[:-1]):
        forms = [f" {word}" for word in row["forms"].split(" / ")]
        states = theirs.swapped(result.subspace, i, run.pool.states[run.pool.values == 1])
        singular, plural = (np.exp(theirs.word(i, states, word)).mean() for word in forms)
        assert row[f"{method}_do_pl"] == pytest.approx(plural / (singular + plural), abs=5e-3)
        erased = np.asarray(result.subspace.erase(theirs.states[i : i + 1]))
        singular, plural = (theirs.word(i, erased, word)[0] for word in forms)
        assert row[f"{method}_erased_correct"] == ((plural > singular) == (row["value"] == "pl"))
    assert 0 <= run.examples[-1][f"{method}_do_pl"] <= 1


def test_the_study_at_a_layer(inner_run, tiny_folder):
    assert_equals_hooks(tiny_folder, inner_run, "pattern", 0)
    for method in ("pattern", "causal"):
        result = inner_run.methods[method]
        assert result.scores["subspace_info_share"] > 0.8 and result.control["do_opposite_pl"] > 0.9
        assert result.held_out["scores"]["subspace_info_share"] > 0.5
        assert set(result.words["pl"]["raises"]) & {" are", " were", " have"}
    assert inner_run.methods["random"].scores["subspace_info_share"] < 0.3
    assert "layer 0" in repr(inner_run)


def test_a_saved_run_steers_at_its_layer(inner_run, tiny_model, tmp_path):
    inner_run.save(tmp_path / "run")
    with safetensors.safe_open(tmp_path / "run/subspaces/causal.safetensors", "numpy") as file:
        assert file.metadata()["site"] == "layer 0"
    run, prompts = gp.load_run(tmp_path / "run"), ["The old cat near the door"] * 20
    for value, plural in ((None, 0), ("pl", 20)):
        texts = gp.steer(tiny_model, run, value, prompts, max_tokens=1)
        assert sum(text.words[0][1] == "pl" for text in texts) == pytest.approx(plural, abs=2)


@pytest.mark.slow
def test_capped_logits_are_scored_and_steered_at_the_final_state(tmp_path, number, examples):
    model = gp.load_model(tiny.save_random(tmp_path, "Gemma2", **tiny.FAMILIES["Gemma2"]))
    run = gp.probe(model, number, examples[0], test_examples=examples[1], methods=["pattern"])
    assert_equals_hooks(tmp_path, run, "pattern", None)
    assert run.methods["pattern"].subspace.origin.site == "final"
    assert gp.steer(model, run, "pl", "The cat", max_tokens=2)[0].tokens


@pytest.mark.parametrize("kind", ["GPT2", "Gemma3Text"])
def test_an_edit_in_the_cache_acts_on_the_next_choice_only(tmp_path, kind):
    folder = tiny.save_random(tmp_path, kind, **tiny.FAMILIES[kind])
    random = np.random.default_rng(0)
    model, source = gp.load_model(folder), random.normal(size=(1, 32)).astype("f4") * 20
    subspace = gp.Subspace.from_basis(random.normal(size=(32, 16)))
    steering = Steering(Place(0), subspace, source, np.ones(1, "f4"))
    move = np.asarray(subspace.read) @ np.asarray(subspace.write).T
    prompts = ["The old cat near the door", "The dog"]
    samples = model.generate(jax.random.key(0), prompts, 4, 1e-6, steering)
    for prompt, sample in zip(prompts, samples, strict=True):
        theirs = hooked.Hooked(folder, 0, [tiny.EOS + prompt], [tiny.EOS + prompt])
        for token, state in zip(sample.tokens, sample.states, strict=True):
            base, plain = theirs.run(0)
            assert token == 1 + theirs.run(0, base + (source - base) @ move)[1][0, 0, 1:].argmax()
            found = unembed(model.network.output_layer, None, state[None])
            np.testing.assert_allclose(jax.nn.log_softmax(found), plain[0], atol=2e-3)
            theirs.contexts[0].append(token)
            theirs.positions[0] += 1


def test_a_subspace_of_another_site_is_scored_with_a_warning(inner_run, tiny_model, number, inputs):
    given = inner_run.methods["pattern"].subspace
    run = gp.probe(tiny_model, number, inputs / "examples.tsv", methods=[], subspace=given)
    assert any("site 'layer 0', and is scored at the final state" in note for note in run.notes)
    assert run.methods["given"].subspace.origin.layer == 0
