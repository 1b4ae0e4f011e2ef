"""A coordinate's sign follows the values, in every finder and study."""

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import geoprobe as gp
from geoprobe.finders.signs import orient_subspace
from tests import reference

LABELLED = {
    "leace": lambda key, *data: gp.fit_leace(*data),
    "mean-difference": lambda key, *data: gp.fit_mean_difference(*data),
    "inlp": lambda key, *data: gp.fit_inlp(*data),
    "rlace": lambda key, *data: gp.fit_rlace(key, *data, steps=50),
}


def last_value_is_positive(subspace, states, labels):
    return (np.asarray(subspace.coordinates(states))[labels == labels.max()].mean(0) > 0).all()


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("finder", LABELLED)
@hypothesis.settings(max_examples=8)
@hypothesis.given(seed=st.integers(0, 999))
def test_the_last_class_is_positive_whatever_row_comes_first(finder, classes, seed):
    states, labels = reference.labelled(seed, classes=classes)
    for spelled in (labels, -labels, np.array(["c", "a", "b"])[labels]):
        subspace = LABELLED[finder](jax.random.key(seed), states, spelled).subspace
        order = np.unique(spelled, return_inverse=True)[1]
        assert last_value_is_positive(subspace, states, order)


@hypothesis.settings(max_examples=6)
@hypothesis.given(seed=st.integers(0, 999))
def test_without_labels_the_states_that_predict_the_second_value_are_positive(seed):
    _, states, head, _ = reference.problem(seed, n=200)
    chances = np.exp(states @ np.asarray(head.embeddings).T + np.asarray(head.bias))
    first, second = (chances[:, np.asarray(head.values) == value].sum(1) for value in (0, 1))
    causal = gp.fit_causal(jax.random.key(seed), states, head, steps=20)
    for fit in (causal, gp.fit_unembedding(states, head)):
        coordinates = np.asarray(fit.subspace.coordinates(states))[:, 0]
        assert np.corrcoef(coordinates, second / (first + second))[0, 1] > 0


@pytest.mark.quick
@pytest.mark.parametrize("flips", [[1, 1, 1], [-1, -1, -1], [1, -1, 1]])
def test_an_earlier_value_and_then_the_largest_entry_break_a_tie(flips):
    """The last value decides the first axis, the middle one the second, and none the third."""
    states = np.array([[1, 1, 0], [1, -1, 0], [-2, 0, 0]], "f4")
    basis = np.diag(flips).astype("f4")
    found = orient_subspace(gp.Subspace(basis, basis, np.zeros(3)), states, np.eye(3), np.ones(3))
    assert np.diag(found.read).tolist() == np.diag(found.write).tolist() == [-1, -1, 1]


def test_in_a_run_the_concepts_second_value_is_positive(tiny_run):
    for method in tiny_run.methods.values():
        assert last_value_is_positive(method.subspace, tiny_run.pool.states, tiny_run.pool.values)


@pytest.mark.filterwarnings("ignore::geoprobe.Notice")
def test_in_a_trace_the_tasks_second_value_is_positive(tiny_model, inputs):
    task, methods = gp.load_task(inputs / "pairs.json"), ["pattern", "das", "linear-das", "leace"]
    options = {"layers": [0], "rank": 1, "compare": [], "information": False}
    trace = gp.trace(tiny_model, task, methods=methods, **options)
    states = tiny_model.encode([pair.base.text for pair in task.pairs], layer=0)
    labels = np.array([task.values.index(pair.base.value) for pair in task.pairs])
    for method in methods:
        assert last_value_is_positive(trace.subspace(0, task.regions[-1], method), states, labels)


@pytest.mark.quick
def test_a_templates_values_keep_their_order_under_every_seed():
    for seed in range(6):
        assert gp.load_task("number", pairs=20, seed=seed).values == ("singular", "plural")
