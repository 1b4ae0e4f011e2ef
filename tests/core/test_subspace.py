import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import geoprobe as gp
from tests import reference


@given(seed=st.integers(0, 10**6), rank=st.integers(1, 5), oblique=st.booleans())
def test_parts_add_up_and_erasure_is_the_papers_projection(seed, rank, oblique):
    subspace, states, _, _ = reference.problem(seed, rank=rank, oblique=oblique)
    erased, matrix = subspace.erase(states), np.asarray(subspace.matrix())
    chex.assert_shape(subspace.coordinates(states), (len(states), rank))
    chex.assert_trees_all_close(erased + subspace.concept_part(states), states, atol=1e-5)
    chex.assert_trees_all_close(subspace.erase(erased), erased, atol=1e-4)
    expected = subspace.center + (states - subspace.center) @ matrix.T
    chex.assert_trees_all_close(erased, expected, atol=1e-4)
    assert np.linalg.matrix_rank(matrix, tol=1e-4) == 5 - rank


def test_from_basis_keeps_the_span_and_the_orientation_at_any_scale():
    vectors = np.random.default_rng(0).normal(size=(6, 2)) * [1e-25, 1e12]
    subspace = gp.Subspace.from_basis(vectors)
    np.testing.assert_allclose(
        subspace.matrix(), np.eye(6) - reference.projector(vectors), atol=1e-5
    )
    assert np.asarray(subspace.write)[:, 0] @ vectors[:, 0] > 0


def test_scores_ignore_the_center():
    subspace, states, head, _ = reference.problem(0)
    moved = gp.Subspace(subspace.read, subspace.write, subspace.center + 100)
    chex.assert_trees_all_equal(
        gp.evaluate(moved, states, head), gp.evaluate(subspace, states, head)
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_erasure_keeps_the_type_and_reads_no_array_on_the_host(dtype, monkeypatch):
    subspace, states, _, _ = reference.problem(0)
    expected, on_device = jax.jit(subspace.erase)(states), jnp.asarray(states, dtype)
    monkeypatch.setattr("geoprobe.core.checks.to_numpy", None)
    with jax.transfer_guard("disallow"):
        erased = subspace.erase(on_device)
    assert erased.dtype == dtype
    chex.assert_trees_all_close(erased.astype("f4"), expected, atol=0.03)
