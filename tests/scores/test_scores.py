import functools

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import geoprobe as gp
from geoprobe.scores.affine import nodes, tiles
from tests import reference

SEEDS = st.integers(0, 10**6)


@pytest.mark.quick
@pytest.mark.parametrize("na", ["exclude", "value"])
@pytest.mark.parametrize(("rank", "values"), [(1, 2), (3, 3)])
@given(seed=SEEDS, scale=st.sampled_from([0.1, 1, 15, 100]), oblique=st.booleans())
def test_scores_equal_the_sum_over_the_joint_table(na, rank, values, seed, scale, oblique):
    subspace, states, head, weights = reference.problem(
        seed, rank=rank, values=values, scale=scale, oblique=oblique
    )
    found = gp.evaluate(subspace, states, head, weights=weights, na=na)
    reference.assert_scores(found, reference.scores(subspace, states, head, weights, na))
    assert min(jax.tree.leaves(found)) >= 0


@pytest.mark.quick
@given(seed=SEEDS, scale=st.sampled_from([0.1, 1, 15, 100]))
def test_spillover_equals_the_sum_over_the_joint_table(seed, scale):
    subspace, states, head, weights = reference.problem(seed, rank=2, scale=scale)
    found = gp.spillover(subspace, states, head, weights=weights)
    assert found == pytest.approx(reference.spillover(subspace, states, head, weights), abs=1e-3)


@pytest.mark.parametrize("outlier", [False, True])
@pytest.mark.parametrize("scale", [0.01, 0.5, 1.5, 3, 8, 60])
@pytest.mark.usefixtures("xla_optimizations")
def test_rank_one_path_keeps_its_bound_at_any_range_of_logits(scale, outlier):
    seed = int(100 * scale) + outlier
    subspace, states, head, weights = reference.problem(seed, n=440, scale=scale, oblique=True)
    states[0] *= 1 + 3 * outlier
    found = gp.evaluate(subspace, states, head, weights=weights, na="value")
    reference.assert_scores(found, reference.scores(subspace, states, head, weights, "value"))
    spilled = gp.spillover(subspace, states, head, weights=weights)
    assert spilled == pytest.approx(reference.spillover(subspace, states, head, weights), abs=1e-3)


def test_more_nodes_are_chosen_as_logits_widen_and_then_the_exact_sum():
    chosen = []
    for scale in (0.5, 3, 8, 60):
        subspace, states, head, _ = reference.problem(0, n=440, scale=scale)
        chosen.append(nodes.with_enough_nodes(lambda count: count, subspace, states, head))
    assert chosen == [*nodes.NODE_COUNTS, None]


@pytest.mark.parametrize("scale", [1, 60])
def test_many_ragged_tiles_give_the_same_scores_and_gradients(monkeypatch, scale):
    monkeypatch.setattr(tiles, "MOST_ROWS", 5)
    subspace, states, head, weights = reference.problem(1, n=13, rank=2, scale=scale)
    found = gp.evaluate(subspace, states, head, weights=weights, na="value")
    reference.assert_scores(found, reference.scores(subspace, states, head, weights, "value"))

    gradient = jax.grad(lambda w: gp.evaluate(subspace, states, head, weights=w).stability)(weights)
    step = np.eye(13)[3] * 1e-5
    ends = [reference.scores(subspace, states, head, weights + s, "exclude") for s in (step, -step)]
    assert gradient[3] == pytest.approx(
        (ends[0]["stability"] - ends[1]["stability"]) / 2e-5, abs=2e-4
    )


@pytest.mark.parametrize(("n", "scale"), [(12, 1), (12, 40), (100, 0.7)])
def test_gradient_by_the_subspace_equals_finite_differences(n, scale):
    subspace, states, head, weights = reference.problem(2, n=n, scale=scale)

    def loss(subspace):
        scores = gp.evaluate(subspace, states, head, weights=weights)
        return scores.erasure + scores.containment + gp.spillover(subspace, states, head)

    def expected(step):
        moved = gp.Subspace(subspace.read + step, subspace.write - step, subspace.center)
        scores = reference.scores(moved, states, head, weights, "exclude")
        spilled = reference.spillover(moved, states, head, np.ones(n))
        return scores["erasure"] + scores["containment"] + spilled

    gradient, step = jax.jit(jax.grad(loss))(subspace), np.random.default_rng(0).normal(size=(5, 1))
    slope = (expected(1e-6 * step) - expected(-1e-6 * step)) / 2e-6
    assert np.sum((gradient.read - gradient.write) * step) == pytest.approx(
        slope, rel=0.01, abs=1e-3
    )


class TestTransforms(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_vmap_over_subspaces_that_need_different_paths(self):
        gentle, states, head, weights = reference.problem(3, n=100, scale=0.5)
        across = np.linalg.svd(gentle.write)[0][:, 1:2]
        steep = gp.Subspace(gentle.read + 150 * across, gentle.write, gentle.center)
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), gentle, steep)
        evaluate = functools.partial(gp.evaluate, states=states, head=head, weights=weights)
        found = self.variant(jax.vmap(evaluate))(stacked)
        for index, subspace in enumerate((gentle, steep)):
            member = jax.tree.map(lambda leaf, index=index: leaf[index], found)
            expected = reference.scores(subspace, states, head, weights, "exclude")
            reference.assert_scores(member, expected)


def test_new_values_of_the_same_shape_compile_nothing():
    from geoprobe.scores.affine.sums import score_sums

    gp.evaluate(*reference.problem(0)[:3])
    compiled = score_sums._cache_size()
    for seed in range(1, 4):
        gp.evaluate(*reference.problem(seed)[:3])
    assert score_sums._cache_size() == compiled


def test_no_table_of_states_by_words_or_by_states_is_whole():
    from geoprobe.scores.affine.sums import score_sums

    subspace, _, head, _ = reference.problem(0, words=30_000, rank=2)
    n = 60_000
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((n, 5), (n,))]
    compiled = score_sums.lower(subspace, shapes[0], head, shapes[1], None).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * n * 30_000 / 3


def test_word_information_and_correlational_erasure_on_distinct_states():
    subspace, states, head, weights = reference.problem(4)
    words = np.einsum("iix->ix", reference.pair_probabilities(subspace, states, head, states))
    expected = reference.information(weights[:, None] / weights.sum() * words)
    assert gp.word_information(states, head, weights=weights) == pytest.approx(expected, abs=1e-4)
    total = gp.evaluate(subspace, states, head, weights=weights).total
    found = gp.correlational_erasure(subspace, states, head, weights=weights)
    assert found == pytest.approx(float(total), abs=1e-4)
