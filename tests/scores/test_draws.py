"""Intervals over pairs, against a loop over their words and frames, and by their coverage."""

import itertools

import numpy as np
import pytest

from geoprobe.results.pairing import Pairing
from geoprobe.scores.draws import FIXED, Draws
from geoprobe.scores.interchange import as_divergence, for_these_words
from geoprobe.scores.intervals import mean, proportion

pytestmark = pytest.mark.quick


def crossed(random, words=6, frames=10):
    """Each word of the first value meets one of the second in each frame, in both directions."""
    rows = [
        (word, words + partner, frame)
        for frame in range(frames)
        for word, partner in enumerate(random.permutation(words))
    ]
    first, second, frame = np.transpose(rows)
    cues = np.column_stack([first, second, second, first]).reshape(-1, 2)
    return Draws.of(np.arange(len(rows)).repeat(4).reshape(-1, 2), cues, frame.repeat(2))


def holds(estimate, truth):
    low, high = estimate.interval()
    return low <= truth <= high


@pytest.mark.parametrize("seed", range(3))
def test_the_shared_influences_equal_a_loop_over_words_and_frames(seed):
    random = np.random.default_rng(seed)
    draws = crossed(random, 4, 5).take(random.random(40) < 0.7)
    numbers, expected = random.normal(size=len(draws.parts)), np.zeros(13)
    for part in np.unique(draws.parts):
        has = (draws.parts == part).any(1)
        factor = (1 - 1 / len(set(draws.groups[has, 0]))) / (1 - has.mean())
        expected[part] = factor**0.5 * (numbers[has] - numbers.mean()).sum() / len(numbers)
    np.testing.assert_allclose(draws.average(numbers).shared, expected, atol=1e-12)


def test_words_and_frames_that_no_two_groups_share_change_nothing():
    groups, numbers = np.arange(20), np.random.default_rng(0).normal(size=20)
    draws = Draws.of(np.column_stack([groups] * 2), np.arange(40).reshape(20, 2), groups)
    found = draws.average(numbers)
    assert not found.shared.any()
    assert found.interval() == pytest.approx(mean(numbers, np.ones(20), groups).interval())


@pytest.mark.parametrize("sizes", [(1, 0), (0, 1), (1, 1)], ids=["words", "frames", "both"])
def test_a_mean_is_covered_when_words_and_frames_are_redrawn_and_not_by_sentences_alone(sizes):
    random, found = np.random.default_rng(0), []
    for _ in range(200):
        draws = crossed(random)
        effects = random.normal(size=22) * np.repeat(sizes, (12, 10))
        estimate = draws.average(effects[draws.parts].sum(1) + random.normal(size=120) / 3)
        found.append([holds(estimate, 0), holds(for_these_words(estimate), 0)])
    covered, by_sentences = np.mean(found, 0)
    assert covered >= 0.92 and by_sentences < 0.8


def test_a_divergence_is_covered_although_a_low_value_comes_with_a_low_error():
    random, found = np.random.default_rng(0), []
    for _ in range(300):
        draws = crossed(random)
        estimate = draws.average((random.normal(size=12) ** 2)[draws.parts[:, 0]])
        found.append([holds(as_divergence(estimate), 1), holds(estimate, 1)])
    covered, as_a_mean = np.mean(found, 0)
    assert covered >= 0.93 and covered > as_a_mean + 0.02


@pytest.mark.parametrize("failing", [0.03, 0.08, 0.2])
def test_a_proportion_is_covered_when_some_words_fail_in_every_frame(failing):
    random, covered = np.random.default_rng(0), []
    for _ in range(200):
        draws = crossed(random)
        hits = (random.random(12) > failing)[draws.parts[:, 0]]
        covered.append(holds(draws.average(hits, proportion), 1 - failing))
    assert np.mean(covered) >= 0.9


def test_a_mean_is_covered_when_pairs_share_their_sources():
    """Each pair's effect is the sum of its two subjects' own, so a source counts like a base."""
    random, covered = np.random.default_rng(0), []
    for _ in range(300):
        bases = np.arange(20).repeat(3)
        subjects = np.column_stack([bases, (bases + random.integers(1, 20, 60)) % 20])
        draws = Draws.of(subjects, subjects, np.full(60, FIXED))
        covered.append(holds(draws.average(random.normal(size=20)[subjects].sum(1)), 0))
    # 90% is the promise, and 300 trials err by 1.3 points. Counting bases alone covers about 75%.
    assert np.mean(covered) >= 0.9


def test_an_estimate_by_groups_is_widened_as_one_by_pairs():
    random = np.random.default_rng(0)
    draws, numbers = crossed(random), random.normal(size=120)
    by_groups = mean(numbers, np.ones(120), draws.groups[:, 0])
    np.testing.assert_allclose(draws.widened(by_groups).shared, draws.average(numbers).shared)


def test_a_saved_estimate_keeps_its_interval():
    random = np.random.default_rng(0)
    draws = crossed(random)
    estimate = draws.average(random.normal(size=22)[draws.parts].sum(1))
    texts = [list(text) for text in itertools.product("abcdefghijkl", "0123456789")]
    pairing = Pairing.from_estimates(texts, draws.groups[:, 0], {"x": estimate})
    assert pairing.get_estimate("x", estimate.value).interval() == pytest.approx(
        estimate.interval(), abs=1e-6
    )
    alone = Pairing.from_estimates(texts, draws.groups[:, 0], {"x": for_these_words(estimate)})
    assert alone.rows != pairing.rows
