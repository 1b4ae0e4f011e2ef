import jax
import numpy as np
import pytest

import geoprobe as gp
from tests import reference

KEY = jax.random.key(0)


def planted(values):
    """Words are value + lemma, so one subspace is perfect, though the states correlate the two.

    The lexemes are paired wrongly, which misleads the closed form that the fit starts from.
    """
    random = np.random.default_rng(0)
    rotation = np.linalg.qr(random.normal(size=(10, 10)))[0]
    codes, lemmas = np.eye(values) - 1 / values, random.normal(size=(5, 10 - values))
    words = [[*2 * code, *lemma] for code in codes for lemma in lemmas]
    others = np.hstack([np.zeros((6, values)), random.normal(size=(6, 10 - values))])
    head = gp.Head.from_arrays(
        np.vstack([words, others]) @ rotation,
        [*np.repeat(np.arange(values), 5), *[-1] * 6],
        [*[4, 0, 0, 0, 0] * values, *[0] * 6],
        lexemes=[*((k + value) % 5 for value in range(values) for k in range(5)), *[-1] * 6],
    )
    states = random.normal(size=(500, 10))
    states[:, values] += states[:, 0]
    return states @ rotation, head, rotation[:values].T @ codes[:, 1:]


def loss(subspace, states, head):
    scores = gp.evaluate(subspace, states, head)
    return float(scores.erasure + scores.encapsulation + scores.containment + scores.stability)


@pytest.mark.parametrize("values", [2, 3])
def test_it_improves_on_the_closed_form_and_reaches_the_planted_subspace(values):
    states, head, truth = planted(values)
    fit = gp.fit_causal(KEY, states, head)
    closed, found = gp.fit_unembedding(states, head).subspace, fit.subspace
    assert fit.converged and found.rank == values - 1
    assert loss(found, states, head) < 0.2 * loss(closed, states, head)
    assert loss(found, states, head) < loss(gp.Subspace.from_basis(truth), states, head) + 0.01
    assert (
        np.trace(reference.projector(truth) @ reference.projector(found.write)) > 0.95 * found.rank
    )
    np.testing.assert_array_equal(found.read, found.write)


def test_oblique_is_a_projection_and_does_no_worse():
    states, head, _ = planted(2)
    free, tied = (gp.fit_causal(KEY, states, head, oblique=o) for o in (True, False))
    np.testing.assert_allclose(free.subspace.read.T @ free.subspace.write, 1, atol=1e-5)
    assert not np.allclose(free.subspace.read, free.subspace.write, atol=1e-3)
    assert free.history[-1] < tied.history[-1] + 2e-3


def test_a_higher_weight_lowers_spillover():
    _, states, head, _ = reference.problem(0, n=500, d=10, words=15)
    fits = [gp.fit_causal(KEY, states, head, spillover_weight=weight) for weight in (0, 5)]
    free, held = (gp.spillover(fit.subspace, states, head) for fit in fits)
    assert held < 0.8 * free


def test_too_few_steps_are_reported():
    states, head, _ = planted(2)
    assert not gp.fit_causal(KEY, states, head, steps=3).converged
