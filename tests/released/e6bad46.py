"""A user's program for release e6bad46, where it ran and gave these numbers. Never adapt it."""

import jax
import numpy as np
import pytest

import geoprobe as gp

AS_RELEASED = [0.2908, 0.2188, 0.0572, 0.0914, 0.0883, 0.1623, 1.6185, 0.2908, 0.1174, 0.0451]


def on_arrays():
    random = np.random.RandomState(0)
    states, embeddings = random.randn(40, 6), random.randn(9, 6)
    head = gp.Head.from_arrays(embeddings, [0, 0, 1, 1] + [-1] * 5, lexemes=[0, 1, 0, 1] + [-1] * 5)
    labels = np.asarray(gp.condition(states, head, 1, tokens=[2]))[:, 0] > 0.5
    fit = gp.fit_unembedding(states, head)
    subspace = gp.Subspace.from_basis(fit.subspace.write)
    scores = gp.evaluate(subspace, states, head, na="exclude")
    assert scores.is_eraser(1.0) and not scores.is_encapsulator(0.0) and fit.converged
    gp.save_subspace("number.safetensors", subspace)
    assert gp.load_subspace("number.safetensors").rank == 1
    erased = gp.fit_leace(states, labels).subspace.erase(states)
    np.testing.assert_allclose(erased[labels].mean(0), erased[~labels].mean(0), atol=1e-4)
    found = [
        *(scores.total, scores.subspace_info, scores.erasure, scores.containment, scores.stability),
        gp.spillover(subspace, states, head),
        gp.word_information(states, head),
        gp.correlational_erasure(subspace, states, head),
        gp.intervene(subspace, states, head, states[labels], tokens=[2])[0, 0],
        gp.fit_mean_difference(states, labels).subspace.matrix()[0, 1],
    ]
    assert list(map(float, found)) == pytest.approx(AS_RELEASED, abs=1e-3)


def run(folder, inputs, command):
    on_arrays()
    model, concept = gp.load_model(folder, dtype="float32"), gp.load_concept(inputs / "number.tsv")
    example = gp.read_examples(inputs / "examples.tsv", concept)[0]
    assert concept.words[example.fact] == example.value and example.extra["source"] == "=page0"
    head, states = model.head(concept), model.encode([example.context], batch_size=4)
    likeliest = np.argmax(states[0] @ head.embeddings.T + head.bias)
    assert head.values[likeliest] == example.value and not model.masked
    assert len(model.sample(jax.random.key(0), 3, max_tokens=6)) == 3

    gp.probe(model, concept, inputs / "examples.tsv", methods=["leace"], seed=0).save("first")
    found = gp.load_run("first")
    method = found.methods[found.main_method]
    low, high = method.intervals["subspace_info_share"]
    assert 0.5 < low <= method.scores["subspace_info_share"] <= high
    assert found.to_rows()[0]["do_opposite_pl"] == method.control["do_opposite_pl"] > 0.9
    assert found.examples[0]["correct"] and found.settings["contexts"]["test"] > 100
    (text,) = gp.steer(model, found, "pl", ["The old cat near the door"], max_tokens=6)
    assert text.marked.split()[0].endswith(":pl]") and 0 < text.tokens <= 6 and text.nats > 0

    flags = f"--model {folder} --concept {inputs}/number.tsv --examples {inputs}/examples.tsv"
    assert command(f"probe {flags} --methods leace --out first --overwrite".split()) == 0
    assert gp.load_run("first").to_rows() == found.to_rows()
    assert (
        command(["steer", "--run", "first", "--value", "sg", "--count", "3", "--max-tokens", "6"])
        == 0
    )
    with pytest.raises(gp.InputError):
        found.save("first")
