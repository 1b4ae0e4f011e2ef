"""The jitted float32 fits against float64 forms in NumPy."""

import numpy as np
import pytest

from geoprobe.core.errors import InputError
from geoprobe.finders.directions import fit_direction
from geoprobe.finders.pattern import fit_pattern
from tests.finders.factors import balance

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_balance_resolves_a_decaying_spectrum_at_any_scale(scale):
    rng = np.random.default_rng(0)
    gradients, deltas = rng.normal(size=(2, 20, 40))
    gradients *= np.logspace(0, -6, 20)[:, None]
    left, _, right = np.linalg.svd(gradients @ deltas.T)
    read, write = gradients.T @ left[:, :8], deltas.T @ right[:8].T
    expected = write @ np.linalg.inv(read.T @ write) @ read.T
    read, write = map(np.asarray, balance(gradients * scale, deltas * scale, 8))
    np.testing.assert_allclose(write @ read.T, expected, atol=2e-3 * np.abs(expected).max())
    np.testing.assert_allclose(read.T @ write, np.eye(8), atol=1e-3)


@pytest.mark.parametrize("mean_rank", [1, 2])
def test_pattern_reads_the_mean_gradients_and_then_their_variation(mean_rank):
    rng = np.random.default_rng(0)
    states, gradients = rng.normal(size=(50, 6)) + 5, rng.normal(size=(50, 2, 6)) + 1
    if mean_rank == 1:
        gradients[:, 1] = 2 * gradients[:, 0]
    weights = rng.dirichlet(np.ones(50))
    read = np.linalg.svd(np.einsum("n,nvd->dv", weights, gradients))[0][:, :mean_rank]
    scaled = (gradients * np.sqrt(weights)[:, None, None]).reshape(-1, 6).T
    extra = np.linalg.svd(scaled - read @ read.T @ scaled)[0][:, : 3 - mean_rank]
    read = np.hstack([read, extra])
    write = np.cov(states.T, aweights=weights) @ read
    expected = write @ np.linalg.inv(read.T @ write) @ read.T
    subspace = fit_pattern(states, gradients, 3 * weights, 3).subspace
    np.testing.assert_allclose(np.asarray(subspace.write) @ subspace.read.T, expected, atol=1e-4)
    assert fit_pattern(states, np.ones_like(gradients), weights, 3).subspace.rank == 1
    with pytest.raises(InputError, match="do not depend"):
        fit_pattern(states, 0 * gradients, weights, 3)


@pytest.mark.parametrize("count", [5, 20])
def test_directions_with_fewer_or_more_contrasts_than_coordinates(count):
    states, gradients, noise = np.random.default_rng(0).normal(size=(3, count, 3, 8))
    differences = [array[:, 1] - array[:, ::2].mean(1) for array in (states, gradients, noise)]
    mean, gradient, random = (array.mean(0) for array in differences)
    component = np.linalg.svd(differences[0])[2][0]
    vectors = {"mean-difference": mean, "gradient": gradient, "random": random}
    for method, vector in (vectors | {"pca": component * np.sign(component @ mean)}).items():
        expected = vector * np.linalg.norm(mean) / np.linalg.norm(vector)
        actual = fit_direction(method, states, gradients, 1, noise).vector
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    actual = fit_direction("do", states, gradients, 1, noise).vector
    np.testing.assert_allclose(actual, states[:, 1].mean(0) - states.mean((0, 1)), atol=1e-6)
