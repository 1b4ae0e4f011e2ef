"""The balanced `pattern` against its definition, and the choice of a rank."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from geoprobe.finders.balanced import RANKS, choose_rank
from tests.finders.factors import balance

pytestmark = pytest.mark.quick


@hypothesis.given(st.integers(0, 99), st.sampled_from([3, 30]), st.sampled_from([1, 3]))
def test_it_is_the_truncated_svd_of_all_effects_with_fewer_or_more_pairs_than_d(seed, pairs, rank):
    gradients, changes = np.random.default_rng(seed).normal(size=(2, pairs, 8))
    read, write = map(np.asarray, balance(gradients, changes, rank))
    left, singular, right = np.linalg.svd(gradients @ changes.T)
    best = left[:, :rank] * singular[None, :rank] @ right[:rank]
    np.testing.assert_allclose(
        gradients @ write @ read.T @ changes.T, best, atol=1e-4 * singular[0]
    )
    np.testing.assert_allclose(read.T @ write, np.eye(rank), atol=1e-5)
    np.testing.assert_allclose(abs(balance(gradients, changes, 1)[1]), abs(write[:, :1]), atol=1e-4)


def planted(rank, pairs=400, width=100):
    """The network reads `rank` coordinates, and the others vary ten times as much."""
    random = np.random.default_rng(0)
    changes = random.normal(size=(pairs, width)) * np.where(np.arange(width) < rank, 1, 10)[None]
    folds = (np.arange(pairs) % 5)[:, None].repeat(2, 1)
    return changes * (np.arange(width) < rank)[None], changes, folds


def test_it_reads_what_the_network_reads_and_not_what_varies_most():
    gradients, changes, _ = planted(3)
    read, _ = balance(gradients, changes, 64)
    assert read.shape[1] == 3 and np.abs(read[3:]).max() < 1e-9
    assert balance(0 * gradients, changes, 4)[0].shape == (100, 0)


@pytest.mark.parametrize("rank", [1, 4, 8])
def test_the_chosen_rank_is_the_planted_one(rank):
    assert choose_rank(*planted(rank)) == (rank, pytest.approx(1, abs=1e-5))


def test_a_concept_wider_than_the_cap_promises_too_little_and_no_effect_nothing():
    gradients, changes, folds = planted(100)
    rank, promised = choose_rank(gradients, changes, folds)
    assert rank == RANKS[-1] and 0.4 < promised < 0.7
    assert choose_rank(gradients / 1e4, changes, folds) == (1, None)


def test_pairs_that_are_only_remembered_promise_little():
    changes = np.eye(60)
    assert choose_rank(changes, changes, (np.arange(60) % 5)[:, None].repeat(2, 1)).promised < 0.01
