"""Each study's headline finding in a small published model, on few sentences."""

import statistics

import pytest

import geoprobe as gp

pytestmark = [
    pytest.mark.filterwarnings("ignore::geoprobe.Notice"),
    pytest.mark.usefixtures("xla_optimizations"),
]


@pytest.fixture(scope="module")
def model():
    return gp.load_model("EleutherAI/pythia-70m")


@pytest.fixture(scope="module")
def number():
    return gp.load_task("number", pairs=40)


def test_one_direction_moves_number_from_the_subject_to_the_last_word(model, number):
    asked = {"layers": [0, 5], "regions": ["subject", "distractor"], "information": False}
    found = gp.trace(model, number, methods=["whole", "pattern"], compare=[], **asked)
    odds = {(r["layer"], r["region_name"], r["method"]): r["log_odds"] for r in found.to_rows()}
    for layer, region, other in ((0, "subject", "distractor"), (5, "distractor", "subject")):
        whole = odds[layer, region, "whole"]
        assert whole > 2 and odds[layer, other, "whole"] < whole / 5
        assert odds[layer, region, "pattern"] > 0.75 * whole


def test_a_few_heads_carry_number(model, number):
    found = gp.circuit(model, number, exact=10, curve=False, heads=0)
    heads = [row["log_odds"] for row in found.to_rows() if row["exact"] and row["head"] is not None]
    assert sum(sorted(heads)[-4:]) > 0.5 * found.overall["full"] > 1


@pytest.mark.slow
def test_one_direction_holds_most_of_verbal_number(model, number):
    rows = [
        {"context": pair.base.text, "fact": pair.answers[0].strip()}
        for pair in gp.load_task("number", pairs=60).pairs
    ]
    text = [row["context"] for row in rows[:10]]
    concept = gp.load_concept([("sg", "pl"), ("is", "are"), ("was", "were"), ("has", "have")])
    run = gp.probe(model, concept, rows, methods=["unembedding"], ordinary_text=text)
    scores = run.methods["unembedding"].scores
    assert scores["subspace_info"] > 0.8 * scores["total"] > 0.2
    assert scores["erasure"] < 0.1 * scores["total"]


@pytest.mark.slow
def test_a_gradient_steers_the_tone_and_a_random_direction_does_not(model):
    asked = {"layers": [3], "samples": 0, "curve": False, "max_examples": 40}
    unrelated = [f"{start} is" for start in ("Water", "Paris", "A year", "Iron", "Chess", "Rain")]
    found = gp.contrast(
        model, "sentiment", methods=["gradient", "random"], unrelated=unrelated, **asked
    )
    shift = found.row_of("negative")["shift"]
    assert shift > 0.5 and shift > 3 * found.row_of("negative", "random")["shift"]


@pytest.mark.slow
def test_number_is_erased_from_new_words_at_little_cost(model, number):
    found = gp.erase(model, number, methods=["pattern"], tokens=576, budget=0.1)
    assert found.row_of()["left"] < 0.25 and found.row_of()["side_effect"] < 0.15
    assert found.audit["before"]["accuracy"] > 0.85 and found.audit["after"]["accuracy"] < 0.7


def test_a_reviews_sentiment_is_read_where_its_words_tell_nothing(model):
    """One split has 56 test texts, on which the AUROC's interval is 0.25 wide, so five are run."""
    detectors = [gp.detect(model, "reviews", layers=[3, 4], seed=seed) for seed in range(5)]
    assert detectors[0].verdict.supported
    assert statistics.mean(detector.chosen["auroc"] for detector in detectors) > 0.75
    assert max(row["auroc"] for detector in detectors for row in detector.controls) < 0.6
