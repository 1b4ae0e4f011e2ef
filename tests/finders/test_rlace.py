import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import geoprobe as gp
from geoprobe.finders import fantope, rlace
from geoprobe.finders.classifier import fit_classifier
from geoprobe.finders.labelled import as_labelled
from tests import reference

KEY = jax.random.key(0)


@given(st.lists(st.floats(-5, 5, width=32), min_size=6, max_size=6), st.integers(1, 6))
def test_capped_simplex_projection_equals_bisection(values, total):
    values = np.array(values)
    shift = scipy.optimize.bisect(lambda s: np.clip(values - s, 0, 1).sum() - total + 1e-9, -9, 9)
    found = fantope.project_capped_simplex(jnp.asarray(values, jnp.float32), total)
    np.testing.assert_allclose(found, np.clip(values - shift, 0, 1), atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_two_classes_at_rank_one_give_the_difference_of_the_weighted_means(seed):
    states, labels = reference.labelled(seed)
    weights = np.random.default_rng(seed).random(len(states)) ** 4
    means = [np.average(states[labels == c], 0, weights[labels == c]) for c in (0, 1)]
    fit = gp.fit_rlace(jax.random.key(seed), states, labels, weights=weights)
    assert fit.converged and fit.history[0] > 0.7  # it did start at random
    difference = (means[1] - means[0]) / np.linalg.norm(means[1] - means[0])
    assert abs(difference @ np.asarray(fit.subspace.write)[:, 0]) > 0.9999


@pytest.mark.parametrize(("classes", "rank"), [(3, None), (2, 5), (4, 20)])
def test_a_probe_succeeds_before_erasure_and_fails_after(classes, rank):
    states, labels = reference.labelled(1, classes=classes)
    fit = gp.fit_rlace(KEY, states, labels, rank=rank)
    assert fit.converged and fit.subspace.rank == (rank or classes - 1)

    def accuracy(states):
        directions, bias, _ = fit_classifier(states, np.eye(classes)[labels], np.full(600, 1 / 600))
        return np.mean((np.asarray(states @ directions) + np.asarray(bias)).argmax(1) == labels)

    assert accuracy(states) > 0.9
    assert accuracy(fit.subspace.erase(states)) < np.bincount(labels).max() / 600 + 0.05


def test_below_classes_minus_one_it_settles_among_the_mean_differences():
    states, labels = reference.labelled(2, classes=4)
    fit = gp.fit_rlace(KEY, states, labels, rank=1)
    inside = gp.fit_mean_difference(states, labels).subspace.write.T @ fit.subspace.write
    assert fit.converged and np.linalg.norm(inside) > 0.98


def test_thin_and_dense_iterates_agree_along_the_way():
    data = as_labelled(*reference.labelled(3, classes=3), None)
    for steps in (4, 12, 60):
        matrices = []
        for dense in (False, True):
            players = rlace.init(KEY, data, 2, dense)
            matrices.append(
                rlace.play(KEY, data, players, 2, dense, steps).erased.times(jnp.eye(24))
            )
        np.testing.assert_allclose(*matrices, atol=0.02)


def test_too_few_steps_are_reported():
    assert not gp.fit_rlace(KEY, *reference.labelled(0), steps=2).converged
