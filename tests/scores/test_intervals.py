import dataclasses

import numpy as np
import pytest
import scipy.stats
from jax.tree_util import Partial

from geoprobe import Head, Subspace
from geoprobe.core.head import logits
from geoprobe.scores.affine import streamed
from geoprobe.scores.affine.estimates import estimate_scores, estimate_spillover
from geoprobe.scores.affine.tiles import logit_tiles
from geoprobe.scores.classification import auroc
from geoprobe.scores.intervals import NON_NEGATIVE, mean, proportion, stratified, weighted_sum
from tests import reference


def test_influence_is_the_derivative_by_a_groups_weight():
    subspace, states, head, weights = reference.problem(0)
    groups = np.arange(12) // 3
    found = estimate_scores(subspace, states, head, weights, groups)
    found["share"] = found["subspace_info"].share_of(found["total"])
    found["spillover"] = estimate_spillover(subspace, states, head, weights, groups)

    def expected(step):
        moved = weights * (1 + step * (groups == 2))
        scores = reference.scores(subspace, states, head, moved, "exclude")
        scores["share"] = scores["subspace_info"] / scores["total"]
        return scores | {"spillover": reference.spillover(subspace, states, head, moved)}

    above, below = expected(1e-4), expected(-1e-4)
    for field, estimate in found.items():
        slope = (above[field] - below[field]) / 2e-4
        assert estimate.influence[2] == pytest.approx(slope, abs=1e-4), field


def test_copies_within_a_string_do_not_narrow_an_interval():
    subspace, states, head, _ = reference.problem(1, n=4)
    once = estimate_scores(subspace, states, head, np.ones(4), np.arange(4))["total"]
    copies = np.tile(states, (3, 1)), head, np.ones(12)
    grouped = estimate_scores(subspace, *copies, np.arange(12) % 4)["total"]
    ungrouped = estimate_scores(subspace, *copies, np.arange(12))["total"]
    np.testing.assert_allclose(grouped.interval(), once.interval(), atol=1e-4)
    assert np.ptp(ungrouped.interval()) < 0.6 * np.ptp(once.interval())


@pytest.mark.parametrize("hits", [0, 700, 2000])
def test_a_proportion_of_independent_rows_has_wilsons_interval(hits):
    found = proportion(np.arange(2000) < hits, np.ones(2000), np.arange(2000))
    expected = scipy.stats.binomtest(hits, 2000).proportion_ci(method="wilson")
    np.testing.assert_allclose(found.interval(), expected, atol=1e-4)


def test_a_paired_difference_cancels_shared_noise():
    hits = np.random.default_rng(0).random(400) < 0.5
    first = proportion(hits, np.ones(400), np.arange(400))
    second = proportion(hits & (np.arange(400) >= 20), np.ones(400), np.arange(400))
    low, high = (first - second).interval()
    assert low > 0 and high - low < 0.5 * np.ptp(first.interval())


def test_differences_and_means_of_proportions_and_aurocs_stay_in_range():
    labels, group_ids = np.arange(8) % 2, np.arange(8) // 4
    is_correct = group_ids == 0
    scores = np.eye(2)[np.where(is_correct, labels, 1 - labels)]
    accuracies = [proportion(row, np.ones(8), group_ids) for row in (np.ones(8), is_correct)]
    aurocs = [auroc(table, labels, group_ids) for table in (np.eye(2)[labels], scores)]
    for first, second in (accuracies, aurocs):
        low, high = (first - second).compute_unclipped_interval()
        assert low < -1 and high > 1
        assert (first - second).interval() == (-1, 1)
        assert (first - second).times(-100).interval() == (-100, 100)
        assert weighted_sum([first, second], [0.5, 0.5]).interval() == (0, 1)


def test_a_ratio_keeps_the_sign_of_its_operands_and_may_overshoot():
    weights, group_ids = np.ones(3), np.arange(3)
    part, whole = (mean(np.array(row), weights, group_ids) for row in ([0, 0, 3.0], [1, 1, 1.5]))
    low, high = part.share_of(whole).interval()
    assert low < 0 and high > 1
    part, whole = part.with_bounds(NON_NEGATIVE), whole.with_bounds(NON_NEGATIVE)
    assert part.share_of(whole).interval() == (0, high)
    assert stratified([(np.ones(3, bool), part)], weights, group_ids).interval()[0] == 0


def test_bounds_leave_an_interval_inside_them_or_a_missing_one_unchanged():
    estimate = mean(np.arange(100.0), np.ones(100), np.arange(100))
    assert estimate.with_bounds((0, 99)).interval() == estimate.interval()
    undersampled = dataclasses.replace(estimate, fewest=101).with_bounds((0, 99))
    assert undersampled.interval() == (-np.inf, np.inf)


@pytest.mark.parametrize("wins", range(1, 10))
def test_a_few_rows_won_are_significant_where_mcnemars_exact_test_says_so(wins):
    first, second = (
        proportion(np.arange(400) < hits, np.ones(400), np.arange(400))
        for hits in (200 + wins, 200)
    )
    low, _ = (first - second).interval()
    assert (low > 0) == (scipy.stats.binomtest(wins, wins).pvalue < 0.05)


def test_bias_is_how_far_two_halves_of_the_strings_lie_from_the_whole():
    subspace, states, head, weights = reference.problem(3)
    groups = np.arange(12) // 3
    found = estimate_scores(subspace, states, head, weights, groups)
    halves = [groups % 2 == 0, groups % 2 == 1]
    apart = [reference.scores(subspace, states[h], head, weights[h], "exclude") for h in halves]
    for field, whole in reference.scores(subspace, states, head, weights, "exclude").items():
        mean = np.average([s[field] for s in apart], weights=[weights[h].sum() for h in halves])
        assert found[field].bias == pytest.approx(mean - whole, abs=1e-4), field


def test_word_info_is_covered_when_most_words_are_rare():
    """Each context picks one of 40 words for certain, so the truth is log2(20) bits."""
    head = Head.from_arrays(30 * np.eye(40), np.arange(40) % 2)
    subspace, covered = Subspace.from_basis(np.ones(40)), []
    for words in np.random.default_rng(0).integers(40, size=(60, 200)):
        found = estimate_scores(subspace, np.eye(40)[words], head, np.ones(200), np.arange(200))
        low, high = found["word_info"].interval()
        covered.append(low <= np.log2(20) <= high)
    assert np.mean(covered) >= 0.9


def test_one_string_has_a_finite_interval():
    subspace, states, head, weights = reference.problem(0)
    found = estimate_scores(subspace, states, head, weights, np.zeros(12))["containment"]
    assert found.interval() == pytest.approx((found.value, found.value), abs=1e-4)


@pytest.mark.slow
def test_intervals_cover_the_population_value_with_correlated_strings():
    from geoprobe.studies.common.text.weighted_contexts import WeightedContexts
    from interval_coverage import coverage

    subspace, centres, head, _ = reference.problem(2, n=300, scale=0.7)
    states = np.repeat(centres, 3, 0) + np.random.default_rng(0).normal(size=(900, 5)) / 3
    population = WeightedContexts(
        states=states.astype("f4"), weights=np.ones(900), groups=np.arange(900) // 3
    )

    made = []

    def measure(rows, weights, groups):
        made.append(estimate_scores(subspace, population.states[rows], head, weights, groups))
        return made[-1]

    found = coverage(measure, population, groups=100, trials=200, seed=0)
    covered = [row["coverage"] for row in found.values()]
    # At a true 95%, 200 trials err by 1.5 points: 90% is three errors below, 98.5% two above.
    assert min(covered) >= 0.9 and np.median(covered) <= 0.985, found
    # A few misses cannot tell 98% from 100%, so a score over the bound must not be needlessly wide.
    # The exact interval is 3.92 root mean squared errors wide. Student's quantile and the
    # widening against skew may add half, which for a normal estimate would cover 99.7%.
    for field, row in found.items():
        width = np.mean([np.ptp(sample[field].interval()) for sample in made[1:]])
        error = np.mean([(sample[field].value - row["truth"]) ** 2 for sample in made[1:]]) ** 0.5
        assert row["coverage"] <= 0.985 or width < 1.5 * 3.92 * error, field


@pytest.mark.parametrize(
    ("far", "scale", "streams"),
    [
        (1, 1, True),
        (1, 300, True),
        (1, 3000, True),
        (60, 15, True),
        (60, 30, False),
        (60, 3000, False),
    ],
)
@pytest.mark.usefixtures("xla_optimizations")
def test_known_logits_give_the_same_spillover_and_influences(far, scale, streams):
    """A single far state takes one more band; sixty that lie far apart need too many.

    The value may be off by 1e-4 bits, a tenth of the last digit that is shown. An influence is a
    gradient times a weight of about 2/150, so the same error there comes to 2e-6.
    """
    subspace, states, head, weights = reference.problem(3, n=150, words=30, oblique=True)
    states[:far] *= scale
    known, groups = list(logit_tiles(Partial(logits, head), states)), np.arange(150) // 2
    shares = weights / weights.sum()
    assert bool(streamed.spillover(subspace, states, head, shares, known)) == streams
    plain, fast = (
        estimate_spillover(subspace, states, head, weights, groups, k) for k in (None, known)
    )
    assert fast.value == pytest.approx(
        reference.spillover(subspace, states, head, weights), abs=1e-4
    )
    np.testing.assert_allclose(fast.influence, plain.influence, atol=2e-6)
