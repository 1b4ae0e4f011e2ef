import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.special

import geoprobe as gp
from geoprobe.finders.classifier import fit_classifier
from tests import reference


def erase_in_float64(states, labels):
    """Eq. 1 of Belrose et al. (2023), with dense matrices and a shrunk covariance.

    The shrinkage is that of Bodnar et al. (2014), toward a multiple of the identity.
    """
    centered = np.float64(states) - np.float64(states).mean(0)
    row_count, width = centered.shape
    sample = centered.T @ centered / row_count
    target = np.eye(width) * np.trace(sample) / width
    shrinkage = np.trace(sample) ** 2 / row_count / np.sum((sample - target) ** 2)
    square_root = scipy.linalg.sqrtm((1 - shrinkage) * sample + shrinkage * target)
    whitening = np.linalg.inv(square_root)
    basis = scipy.linalg.orth(whitening @ centered.T @ np.eye(labels.max() + 1)[labels], 1e-8)
    return states - centered @ (square_root @ basis @ basis.T @ whitening).T


@pytest.mark.parametrize(("n", "classes"), [(600, 2), (600, 3), (20, 2)])
def test_leace_equals_its_closed_form_in_float64(n, classes):
    states, labels = reference.labelled(0, n=n, classes=classes)
    expected = erase_in_float64(states, labels)
    np.testing.assert_allclose(
        gp.fit_leace(states, labels).subspace.erase(states), expected, atol=2e-3
    )


@pytest.mark.parametrize("fit", [gp.fit_leace, gp.fit_mean_difference])
def test_erasure_equalises_class_means_on_singular_states(fit):
    states, labels = reference.labelled(1, n=20_000, classes=3)
    states = np.hstack([states, states[:, :4], 1e3 * states[:, :1], np.ones((len(states), 1))])
    erased = np.asarray(fit(states, labels).subspace.erase(states), float)
    before, after = (
        np.ptp([x[labels == c].mean(0) for c in range(3)], 0) for x in (states, erased)
    )
    assert after.max() < 1e-4 * before.max()


@pytest.mark.parametrize("fit", [gp.fit_leace, gp.fit_mean_difference, gp.fit_inlp])
def test_rows_without_weight_change_nothing(fit):
    states, labels = reference.labelled(2)
    weighted = fit(states, labels, weights=np.arange(600) < 400).subspace
    expected = fit(states[:400], labels[:400]).subspace
    np.testing.assert_allclose(weighted.erase(states), expected.erase(states), atol=0.02)
    np.testing.assert_allclose(weighted.center, states[:400].mean(0), atol=1e-3)


def test_the_classifier_reaches_the_penalised_optimum():
    states, labels = reference.labelled(3, n=300, d=4)
    penalty, signs = 10 * np.median(states.var(0)) / 300, 2 * labels - 1

    def loss(p):  # the two classes' directions are ±p/2
        margins = signs * (states @ p[1:] + p[0])
        return -scipy.special.log_expit(margins).mean() + penalty * p[1:] @ p[1:] / 4

    best = scipy.optimize.minimize(
        loss, np.zeros(5), method="Nelder-Mead", options={"maxiter": 5000}
    )
    directions, bias, _ = fit_classifier(states, np.eye(2)[labels], np.full(300, 1 / 300))
    assert loss(np.diff(np.vstack([bias, directions]))[:, 0]) < best.fun + 1e-4


def test_inlp_erases_orthogonal_directions_round_by_round():
    states, labels = reference.labelled(4)
    first, third = (gp.fit_inlp(states, labels, rank=rank) for rank in (1, 3))
    basis = np.asarray(third.subspace.write)
    assert third.converged and len(third.history) == 3
    np.testing.assert_allclose(basis.T @ basis, np.eye(3), atol=1e-5)
    np.testing.assert_allclose(basis[:, :1], first.subspace.write, atol=1e-5)


def test_unembedding_weights_each_lexeme_by_its_probability():
    embeddings = np.array([[1, 0, 4], [-1, 0, 4], [0, 1, -4], [0, -1, -4]])
    bias = np.log([0.9, 0.5, 0.1, 0.5])  # the lexemes have 0.7 and 0.3 on average
    head = gp.Head.from_arrays(embeddings, [0, 1, 0, 1], bias, lexemes=[0, 0, 2, 2])
    found = gp.fit_unembedding(np.zeros((1, 3)), head).subspace
    np.testing.assert_allclose(
        reference.projector(found.write), reference.projector([7, 3, 0]), atol=1e-5
    )
