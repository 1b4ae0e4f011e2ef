"""Intervals of a run where a few strings decide a score: they are wide enough, or absent."""

import json

import numpy as np
import pytest
import scipy.stats

import geoprobe as gp
from geoprobe.scores.intervals import mean, proportion
from geoprobe.studies.common.text.intervals import (
    NO_INTERVAL_NOTE,
    adjust_for_running_text,
    adjust_for_test_split,
)
from interval_coverage import _summary

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")


def mean_of(numbers):
    return mean(numbers, np.ones(len(numbers)), np.arange(len(numbers)))


def student_margin(numbers):
    squares = (numbers - numbers.mean()) ** 2
    freedom = min(squares.sum() ** 2 / (squares**2).sum(), len(numbers) - 1)
    return scipy.stats.t.ppf(0.975, freedom) * scipy.stats.sem(numbers)


def test_each_side_reaches_as_far_as_three_more_of_its_extreme_string():
    numbers = np.random.default_rng(0).exponential(size=50)
    ends = numbers.mean() + np.array([-1, 1]) * student_margin(numbers)
    ends += 3 * (np.array([numbers.min(), numbers.max()]) - numbers.mean()) / 50
    estimate = adjust_for_running_text(mean_of(numbers))
    np.testing.assert_allclose(estimate.interval(), ends)
    np.testing.assert_allclose((-estimate).interval(), -ends[::-1])


def test_a_rare_string_that_moves_one_method_alone_is_covered_in_their_difference():
    """Both methods vary alike on ordinary strings. One string in 200 moves the first alone."""
    random = np.random.default_rng(0)
    common = random.exponential(size=200)
    first, second = common + random.normal(size=(2, 200)) / 3
    first[0] += 20
    truth, covered = (first - second).mean(), []
    for rows in random.integers(200, size=(400, 100)):
        one, other = mean_of(first[rows]), mean_of(second[rows])
        both = (
            (one - other).interval(),
            (adjust_for_running_text(one) - adjust_for_running_text(other)).interval(),
        )
        covered.append([low <= truth <= high for low, high in both])
    plain, widened = np.mean(covered, 0)
    assert plain < 0.75 and widened > 0.88


def test_like_methods_stay_paired():
    random = np.random.default_rng(0)
    numbers = random.exponential(size=100)
    one, other = (
        adjust_for_running_text(mean_of(numbers + random.normal(size=100) / 1000)) for _ in range(2)
    )
    assert np.ptp((one - other).interval()) < 0.01 * np.ptp(one.interval())
    assert (one - one).interval() == (0, 0)


@pytest.mark.parametrize(
    ("source", "fewest", "is_wider"),
    [
        ({"kind": "sampled"}, 20, True),
        ({"kind": "text"}, 20, True),
        ({"kind": "examples"}, 10, False),
        ({"kind": "sampled", "test_files": []}, 10, False),
    ],
)
def test_the_rule_follows_the_test_split_and_leaves_proportions_alone(source, fewest, is_wider):
    numbers = np.linspace(0, 1, fewest)
    enough = mean_of(numbers)
    assert not adjust_for_test_split(mean_of(numbers[1:]), source).has_interval
    assert adjust_for_test_split(enough, source).has_interval
    assert (adjust_for_test_split(enough, source).interval()[1] > enough.interval()[1]) == is_wider
    rate = proportion(np.arange(5) < 4, np.ones(5), np.arange(5))
    assert adjust_for_test_split(rate, source).interval() == rate.interval()


def test_coverage_counts_only_the_trials_that_have_an_interval():
    found = _summary(1.0, [(0, 2), (2, 6)], trials=8)
    assert found == {"truth": 1, "absent": 0.75, "coverage": 0.5, "width": 3}
    assert _summary(1.0, [], trials=8)["coverage"] is None


@pytest.mark.slow
def test_a_run_on_sampled_text_has_those_intervals_and_so_has_its_comparison(tiny_model, number):
    runs = [
        gp.probe(tiny_model, number, tokens=4800, methods=methods)
        for methods in (["leace", "unembedding"], ["unembedding"])
    ]
    run, field = runs[0], "subspace_info_share"
    stored = run.pairing.get_estimate(f"leace/{field}", run.methods["leace"].scores[field])
    assert run.verdict.supported
    expected = adjust_for_running_text(stored).interval()
    assert run.methods["leace"].intervals[field] == pytest.approx(expected, abs=1e-5)
    alone = gp.Run(**vars(run) | {"methods": {"leace": run.methods["leace"]}})
    row = gp.compare(alone, runs[1], names=["a", "b"]).to_rows()[1]
    ends = [row[f"{field}_difference{end}"] for end in ("", "_low", "_high")]
    assert ends == pytest.approx(run.methods["unembedding"].differences["leace"][field], abs=1e-5)


def test_with_few_strings_every_view_does_without_intervals_and_says_why(
    tiny_model, number, tmp_path
):
    options = {"methods": ["leace", "random"], "ordinary_text": ["The old cat is here."]}
    run = gp.probe(tiny_model, number, tokens=1900, **options)
    row = run.to_rows()[0]
    assert row["subspace_info_share_low"] is None and row["erased_perplexity_high"] is None
    assert row["accuracy_low"] < row["accuracy"]
    assert run.methods["leace"].differences["random"]["erasure"][1:] == [None, None]
    assert run.verdict.outcome == "not enough data"
    assert "Too few sentences or strings" in run.verdict.checks["information"].text

    run.save(tmp_path / "run")
    again = gp.load_run(tmp_path / "run")
    stored = json.loads((tmp_path / "run/results.json").read_text())
    assert stored["methods"]["leace"]["intervals"]["total"] == [None, None]
    assert again.to_rows() == run.to_rows()
    for text in (again.details(), (tmp_path / "run/report.html").read_text()):
        assert NO_INTERVAL_NOTE in " ".join(text.split()) and "(no interval)" in text
    assert "(no interval)" in again.to_latex() and not {"inf", "nan"} & set(repr(again).split())
    both = gp.compare(run, again, names=["a", "b"])
    assert both.to_rows()[1]["total_difference_low"] is None and both.figures() and repr(both)
