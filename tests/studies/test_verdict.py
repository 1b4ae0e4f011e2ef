"""The verdict, and what a paper needs beside it: conditions, seeds and the cost of erasure."""

import dataclasses
import json

import numpy as np
import pytest
import torch
import transformers

import geoprobe as gp
from geoprobe.results.verdict import Check, Verdict
from geoprobe.scores.intervals import Estimate, proportion
from geoprobe.studies.common import checks
from tests import hooked, tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")


def failed(result):
    """Returns the names of the failed checks, and asserts that no check is undecided."""
    outcomes = {name: check.passed for name, check in result.verdict.checks.items()}
    assert None not in outcomes.values(), result.verdict
    return {name for name, passed in outcomes.items() if not passed}


def probe_list(model, folder, pairs, facts):
    (folder / "list.csv").write_text("\n".join(map(",".join, [("a", "b"), *pairs])))
    concept = gp.load_concept(folder / "list.csv")
    examples = [
        gp.Example(context=context, fact=(word := facts(fact)), value=concept.words[word])
        for context, fact, *_ in tiny.sentences(400, 1)
    ]
    return gp.probe(model, concept, examples, methods=["unembedding"])


def test_number_is_supported_and_the_verdict_leads(tiny_run, saved_run):
    assert tiny_run.verdict.supported is True and len(tiny_run.verdict.reasons) == 4
    assert repr(tiny_run).startswith("Verdict: supported. The causal direction holds")
    assert (
        repr(tiny_run).count("\ncausal-oblique") == 1 < tiny_run.details().count("\ncausal-oblique")
    )
    assert gp.load_run(saved_run).verdict == tiny_run.verdict
    assert json.loads((saved_run / "results.json").read_text())["verdict"]["supported"] is True


def test_two_words_with_coin_flip_facts_show_nothing(tiny_model, tmp_path):
    random = np.random.default_rng(0)
    run = probe_list(
        tiny_model, tmp_path, [("is", "are")], lambda _: str(random.choice(["is", "are"]))
    )
    assert run.methods["unembedding"].scores["subspace_info_share"] > 0.9
    assert run.verdict.outcome == "not supported" and failed(run) == {"task", "null", "new_words"}
    text = " ".join(repr(run).split())
    assert "by construction" in text and "geoprobe trace" in text and "direction holds" not in text


def test_a_list_with_some_pairs_reversed_does_not_beat_its_null(tiny_model, tmp_path):
    pairs = [pair[::-1] if index < 2 else pair for index, pair in enumerate(tiny.VERBS)]
    run = probe_list(tiny_model, tmp_path, pairs, str)
    assert "null" in failed(run) and "task" not in failed(run)


def test_contexts_of_one_number_fail_the_information_check(tiny_model, number):
    """The facts have both values, but every subject is singular, so no state predicts them."""
    singular_rows = [row for row in tiny.sentences(400, 1) if number.words[row[1]] == 0]
    examples = [
        gp.Example(context=context, fact=forms[index % 2], value=number.words[forms[index % 2]])
        for index, (context, *forms, _) in enumerate(singular_rows)
    ]
    verdict = gp.probe(tiny_model, number, examples, methods=["unembedding"]).verdict
    assert verdict.checks["information"].passed is False and verdict.outcome == "not supported"


def test_a_fitted_random_direction_fails_only_on_new_words(tiny_model, number, inputs):
    run = gp.probe(tiny_model, number, inputs / "examples.tsv", methods=["random"])
    assert failed(run) == {"new_words"}


def test_a_direction_that_holds_nothing_is_not_supported(tiny_run, tiny_model, number, inputs):
    for method, expected in (("random", {"new_words"}), ("causal", set())):
        given = tiny_run.methods[method].subspace
        run = gp.probe(tiny_model, number, inputs / "examples.tsv", methods=[], subspace=given)
        assert failed(run) == expected


def test_a_given_direction_is_judged_even_beside_fitted_ones(tiny_run, tiny_model, number, inputs):
    given = tiny_run.methods["random"].subspace
    run = gp.probe(tiny_model, number, inputs / "examples.tsv", methods=["causal"], subspace=given)
    assert run.main_method == "given" and failed(run) == {"new_words"}
    assert "does not show that the given direction" in " ".join(repr(run).split())
    assert run.verdict.reasons[0].startswith("The given subspace does not carry")


def test_a_given_direction_that_holds_nothing_fails_on_a_short_list(tiny_run, tiny_model):
    concept = gp.load_concept({"sg": ["is", "was", "has"], "pl": ["are", "were", "have"]})
    examples = [
        gp.Example(context=context, fact=fact, value=concept.words[fact])
        for context, fact, *_ in tiny.sentences(400, 1)
        if fact in concept.words
    ]
    for method, outcome in (("random", "not supported"), ("causal", "not enough data")):
        given = tiny_run.methods[method].subspace
        run = gp.probe(tiny_model, concept, examples, methods=[], subspace=given)
        assert run.verdict.outcome == outcome


def test_the_headline_gives_each_share_with_its_interval_and_says_what_was_turned(tiny_run):
    row, text = tiny_run.to_rows()[0], " ".join(repr(tiny_run).split())
    held = [row[f"subspace_info_share{end}"] for end in ("", "_low", "_high")]
    assert row["method"] == "causal" and "holds {:.0%} ({:.0%} to {:.0%})".format(*held) in text
    assert f"leaves {row['erasure_share']:.0%} (" in text
    assert f"another value, setting it turns the choice to sg in {row['do_turned_sg']:.0%}" in text


@pytest.mark.quick
def test_the_permutation_test_is_at_five_percent():
    outcomes = [
        checks.check_permutation_test(score, range(39), "bits").passed for score in (39, 38, 37)
    ]
    assert outcomes == [True, True, False]
    assert checks.check_permutation_test(38, range(39), "bits", tries=2).passed is False


@pytest.mark.quick
def test_too_few_shuffles_decide_nothing_and_rounding_breaks_no_tie():
    few = checks.check_permutation_test(99, range(7), "bits")
    assert few.passed is None and "cannot fall below 0.12; add 2 or more" in few.text
    assert [checks.check_permutation_test(99, range(n), "bits").passed for n in (18, 19)] == [
        None,
        True,
    ]
    assert checks.check_permutation_test(10.670001, [10.67] * 39, "nats").passed is False


@pytest.mark.quick
def test_a_wide_interval_asks_for_data_and_a_narrow_one_decides():
    def at(right, count):
        hits = np.arange(count) < right * count
        return checks.check_above_chance(proportion(hits, np.ones(count), np.arange(count)), 0.5)

    assert [at(*case).passed for case in ((0.7, 20), (0.7, 80), (0.5, 400))] == [None, True, False]
    assert "use about 2 times as many sentences" in at(0.7, 20).text


@pytest.mark.quick
@pytest.mark.parametrize(
    ("results", "outcome", "supported", "reasons"),
    [
        ((True, True), "supported", True, ["0", "1"]),
        ((True, None), "not enough data", False, ["1"]),
        ((False, None), "not supported", False, ["0"]),
    ],
)
def test_the_three_outcomes_are_stored(results, outcome, supported, reasons):
    made = Verdict({str(i): Check(passed, str(i)) for i, passed in enumerate(results)})
    verdict = Verdict.decode(json.loads(json.dumps(made.encode())))
    assert (verdict.outcome, verdict.reasons) == (outcome, reasons)
    assert verdict.supported is supported and bool(verdict) is supported


def test_a_list_of_three_lexemes_is_not_enough_data(tiny_model, tmp_path):
    pairs = tiny.VERBS[:3]
    run = probe_list(
        tiny_model, tmp_path, pairs, lambda w: pairs[0][w in dict(tiny.VERBS).values()]
    )
    assert run.verdict.outcome == "not enough data" and "add 3 or more" in run.verdict.reasons[0]
    assert repr(run).startswith("Verdict: not enough data to tell. This run cannot tell whether")


def test_a_trace_is_supported_unless_its_answers_are_coin_flips(tiny_model, tmp_path):
    rows = hooked.write_pairs(tmp_path / "real.json", 150, 0)
    options = {"compare": [], "information": False}
    real = gp.trace(tiny_model, gp.load_task(tmp_path / "real.json"), **options)
    assert real.verdict.supported
    assert repr(real).startswith("Verdict: supported. The difference between “pl” and “sg” is at")
    whole = gp.trace(tiny_model, gp.load_task(tmp_path / "real.json"), methods=["whole"], **options)
    assert whole.verdict.supported is False and "add a method" in whole.verdict.reasons[0]

    flips = np.random.default_rng(0).random(len(rows) // 2).repeat(2) < 0.5
    for row in np.array(rows)[flips]:
        row["base"], row["src"] = row["src"], row["base"]
    (tmp_path / "flips.json").write_text(json.dumps(rows))
    verdict = gp.trace(tiny_model, gp.load_task(tmp_path / "flips.json"), **options).verdict
    assert verdict.outcome == "not supported" and not verdict.checks["task"].passed


@pytest.fixture(scope="module")
def paper_run(tiny_model, number, inputs):
    """Every third fact is wrong, and is marked so."""
    examples = [
        dataclasses.replace(e, fact=e.foil, foil=e.fact, value=1 - e.value, extra={"Wrong": "10"})
        if index % 3 == 0
        else dataclasses.replace(e, extra={"Wrong": "2"})
        for index, e in enumerate(gp.read_examples(inputs / "examples.tsv", number))
    ]
    options = {"by": "wrong", "seeds": 2, "ordinary_text": tiny.texts(9, 7)}
    return gp.probe(tiny_model, number, examples, methods=["unembedding", "random"], **options)


def test_only_right_choices_count_as_turned(paper_run):
    control = paper_run.methods["random"].control
    assert control["do_opposite_pl"] > 0.2 and control["do_turned_pl"] == 0


def test_each_condition_is_scored_on_its_own_contexts(paper_run, tiny_model, number, tmp_path):
    right, wrong, *_ = paper_run.to_rows(by_condition=True)
    assert [(row["condition"], row["accuracy"]) for row in (right, wrong)] == [("2", 1), ("10", 0)]
    assert "do_turned_pl" not in wrong and right["do_turned_pl_low"] < right["do_turned_pl"]
    texts = [row["context"] for row in paper_run.examples if row["Wrong"] == "10"]
    subspace = paper_run.methods["unembedding"].subspace
    expected = gp.evaluate(subspace, tiny_model.encode(texts), tiny_model.head(number))
    assert wrong["contexts"] == len(texts)
    assert wrong["subspace_info"] == pytest.approx(float(expected.subspace_info), abs=1e-3)
    paper_run.save(tmp_path / "run")
    assert "By wrong" in (tmp_path / "run/report.html").read_text()
    assert len((tmp_path / "run/conditions.csv").read_text().splitlines()) == 5


def test_seeds_give_the_spread_and_the_angles(paper_run):
    found, random = (paper_run.methods[name] for name in ("unembedding", "random"))
    first, second = found.variation["scores"]["subspace_info"]
    assert first == found.scores["subspace_info"] != second
    assert 0 < found.variation["angles"][0][1] < 5 and random.variation["angles"][0][1] > 45
    assert "Over 2 splits" in repr(paper_run)


@pytest.mark.parametrize(
    ("layer", "opening"), [(None, None), (0, None), (None, ""), (0, f"{tiny.EOS}The old")]
)
def test_the_cost_of_erasure_is_that_of_attach(tiny_folder, number, inputs, layer, opening):
    model = gp.load_model(tiny_folder, opening=opening)
    lines, examples = tiny.texts(9, 7), inputs / "examples.tsv"
    given = gp.Subspace.from_basis(np.random.default_rng(0).normal(size=(32, 1)))
    given = gp.Subspace(given.read, given.write, 30 * given.read[:, 0])  # erasure pushes far out
    options = {"methods": [], "subspace": given, "ordinary_text": lines, "max_examples": 60}
    run = gp.probe(model, number, examples, layer=layer, **options)
    network = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    tokens = torch.tensor(model.tokenizer.prompts(lines))
    start = max(len(model.tokenizer.opening), 1)
    with torch.no_grad():
        first = network(tokens).logits[:, start - 1 : -1].log_softmax(-1)
        with gp.attach(network, run.methods["given"].subspace):
            second = network(tokens).logits[:, start - 1 : -1].log_softmax(-1)
    expected = {
        name: (-scores.gather(2, tokens[:, start:, None]).mean()).exp()
        for name, scores in (("perplexity", first), ("erased_perplexity", second))
    }
    expected["erased_kl"] = (first.exp() * (first - second)).sum(-1).mean() / np.log(2)
    found = run.methods["given"].cost["scores"]
    assert found == pytest.approx({key: float(n) for key, n in expected.items()}, rel=1e-3)
    assert "erasure harms the model" in " ".join(run.notes)


def test_a_text_whose_verbs_are_coin_flips_fails_though_markers_keep_the_likely_ones(
    tiny_model, tmp_path
):
    rows = ["# markers: is are was were", "sg,pl", *map(",".join, tiny.VERBS)]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    random = np.random.default_rng(0)
    lines = [
        f"{c} {random.choice([fact, foil])}{rest}" for c, fact, foil, rest in tiny.sentences(300, 2)
    ]
    run = gp.probe(
        tiny_model, gp.load_concept(tmp_path / "list.csv"), text=lines, methods=["leace"]
    )
    assert run.methods["leace"].control["accuracy"] > 0.9 and failed(run) == {"task"}


def test_a_share_without_an_interval_asks_for_no_amount_that_it_cannot_know():
    share = Estimate(0.99, np.array([0.01, -0.01, 0.02, -0.02]), fewest=5)
    check = checks.check_generalization(share, "It", "the effect", "words")
    assert check.passed is None and check.text.endswith("; use more varied words.")
