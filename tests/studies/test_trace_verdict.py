"""A trace's verdict: its cues, its null and its new words, on arrays and on the toy language."""

import copy
import dataclasses
import itertools
import re

import numpy as np
import pytest
import transformers

import geoprobe as gp
from geoprobe.data.tasks.task import Sentence, paired_task
from geoprobe.results.verdict import format_percent, format_percent_interval
from geoprobe.scores.intervals import mean
from geoprobe.studies.common import checks
from geoprobe.studies.common.pairs.cue_words import find_cues, list_labellings
from geoprobe.studies.common.pairs.selection import PairSelection
from geoprobe.studies.trace import held_out_words, shuffled_null
from geoprobe.studies.trace.answer import format_answer
from geoprobe.studies.trace.linearisation import Linearisation, linearise
from geoprobe.studies.trace.swaps import SwapRequest
from tests import hooked, tiny
from tests.grids import build_uncached_grid

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")


def task_of(cues, values=("sg", "pl"), answers=lambda index: ("is", "are"), start="The old"):
    """Each two cues in every place and in both directions. `values` may be a function too."""
    rows = []
    for (index, two), place in itertools.product(enumerate(cues), tiny.PLACES):
        two_values = values(index) if callable(values) else values
        base, source = (
            Sentence((start, f" {cue}", f" {place}"), value, f" {answer}")
            for cue, value, answer in zip(two, two_values, answers(index), strict=True)
        )
        rows += [("", base, source), ("", source, base)]
    return paired_task("toy", rows)


def cues_of(task):
    return find_cues(task.pairs, list_labellings(task.pairs, str)[0])


def nouns(count=6):
    return [(noun, f"{noun}s") for noun in tiny.NOUNS[:count]]


def judged(model, task, **options):
    options = {"layers": [0], "compare": [], "information": False} | options
    return gp.trace(model, task, **options).verdict


def results(verdict):
    return {name: check.passed for name, check in verdict.checks.items() if not check.passed}


@pytest.mark.quick
def test_partners_and_forms_stay_together_in_any_order_of_rows():
    task = task_of([("person", "people"), ("person", "persons"), ("man", "men"), *nouns()])
    cues = cues_of(task)
    assert len(set(cues.units[:20].flat)) == 1 and len(set(cues.units.flat)) == 8
    order = np.random.default_rng(0).permutation(len(task.pairs))
    again = cues_of(dataclasses.replace(task, pairs=tuple(task.pairs[row] for row in order)))
    assert (
        held_out_words.assign_word_folds(again) == held_out_words.assign_word_folds(cues)[order]
    ).all()
    assert np.array_equal(shuffled_null.shuffle_values(again), shuffled_null.shuffle_values(cues))

    crossed = cues_of(task_of([(a, b) for a, _ in nouns() for _, b in nouns()]))
    same = crossed.units[::10, 0] == crossed.units[::10, 1]
    assert (same.reshape(6, 6) == np.eye(6)).all()


@pytest.mark.quick
@pytest.mark.parametrize("others", [["old", "tall", "kind", "calm"], ["big", "red", "new", "hot"]])
def test_an_adjective_beside_the_cue_is_no_new_word(others):
    adjectives = itertools.product(["old", "tall", "kind", "calm"], others)
    cues = cues_of(task_of([(f"{a} cat", f"{b} dog") for a, b in adjectives]))
    assert cues.count_lexemes_by_value() == {"sg": 1, "pl": 1}


@pytest.mark.quick
def test_a_choice_between_two_names_has_their_order_as_its_value():
    pairs = gp.load_task("names", pairs=5).pairs
    orders, answers = list_labellings(pairs, str)
    for pair, order, two_answers in zip(pairs, orders, answers, strict=True):
        assert (order[0] == "the earlier word") == pair.base.text.startswith(
            f"When {two_answers[0]} "
        )


@pytest.mark.quick
def test_six_lexemes_have_31_shuffles_and_each_keeps_both_values():
    cues = cues_of(task_of(nouns()))
    shuffles = shuffled_null.shuffle_values(cues)
    assert len(shuffles) == 31 and all((s[cues.words].sum(1) == 1).all() for s in shuffles)


def planted(shared, seed, count=12, width=200):
    """Each word has a vector of its own and `shared` times its value's. The network reads both."""
    cues = cues_of(task_of([(f"{i}0", f"{i}1") for i in range(count)]))
    random, signs = np.random.default_rng(seed), 2.0 * cues.index_by_word(cues.values)[:, None] - 1
    vectors = random.normal(size=(2 * count, width)) + shared * signs * random.normal(
        size=(1, width)
    )
    states = vectors[cues.words][None] / width**0.5
    gradients = states[:, :, 1] - states[:, :, 0]
    return Linearisation(np.arange(len(cues.words)), [(0, 0)], gradients, states), cues


@pytest.mark.quick
def test_the_stand_ins_effect_equals_a_loop_over_the_pairs():
    linear, cues = planted(1.0, 0, count=6)
    states, effects = linear.states[0], []
    for gradient, units, values in zip(linear.gradients[0], cues.units, cues.values, strict=True):
        others = ~np.isin(cues.units, units)
        base, source = (states[others & (cues.values == value)].mean(0) for value in values)
        effects.append(gradient @ (source - base))
    assert shuffled_null.predict_substitution_effects(linear, cues)[0] == pytest.approx(
        np.mean(effects), rel=1e-4
    )


@pytest.mark.quick
def test_the_null_rejects_copied_words_however_large_their_effect():
    def passes(shared, seed):
        linear, cues = planted(shared, seed, count=7)
        assert linear.whole_effects.min() > 1
        return checks.check_permutation_test(
            *shuffled_null.predict_substitution_effects(linear, cues), "nats"
        ).passed

    # At a true rate of 5%, more than 5 of 40 pass once in 70 times.
    assert sum(passes(0.0, seed) for seed in range(40)) <= 5
    assert all(passes(0.5, seed) for seed in range(5))


@pytest.mark.parametrize("method", ["pattern", "mean-difference"])
def test_each_pair_is_swapped_with_a_fit_that_lacks_its_words(tiny_model, method):
    train, test = PairSelection().split(tiny_model, task_of(nouns()))
    grid, pairs = build_uncached_grid(tiny_model, train, test, layers=[0]), train.pairs + test.pairs
    cues, rows = find_cues(pairs, list_labellings(pairs, str)[0]), np.arange(len(train.pairs))
    fitted = linearise(grid, rows, (0, 2))
    effects = held_out_words.measure_held_out_effects(grid, (0, 2), rows, fitted, cues, method)
    folds = held_out_words.assign_word_folds(cues.take(rows))[:, 0]
    held = np.isin(folds, (0, 1) if method == "pattern" else (1, 3))
    (real,) = grid.train.measure_effects(
        0, [SwapRequest(2, grid.fitter.create_lookup(method, ~held))]
    )
    np.testing.assert_allclose(effects[held], real[held], atol=1e-3)
    (seen,) = grid.train.measure_effects(0, [SwapRequest(2, grid.fitter.create_lookup(method))])
    assert not np.isnan(effects).any() and abs(effects - seen)[held].max() > 1e-2


def test_a_model_that_follows_the_cue_does_the_task_though_it_prefers_one_answer(tiny_folder):
    network = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder)
    singular, plural = network.lm_head.weight[tokenizer(" is are").input_ids]
    network.transformer.ln_f.bias += 30 * (singular - plural) / (singular - plural).square().sum()
    options = {"layers": [0], "compare": [], "information": False}
    trace = gp.trace(gp.load_model(network, tokenizer), task_of(nouns()), **options)
    assert trace.accuracy["value"] == pytest.approx(0.5) and trace.verdict.supported
    assert "follows the cue" in trace.verdict.checks["task"].text
    assert "says little" not in repr(trace)


def test_six_nouns_are_supported_at_every_seed_and_four_at_none(tiny_model):
    assert all(judged(tiny_model, task_of(nouns()), seed=seed) for seed in range(3))
    for seed in range(3):
        verdict = judged(tiny_model, task_of(nouns(4)), seed=seed)
        assert verdict.outcome == "not enough data" and verdict.supported is False
        assert "only 7 ways" in verdict.checks["null"].text


def other_frames(cues):
    return task_of(cues, start="The kind")


def test_a_test_tasks_own_words_decide_whether_there_are_enough(tiny_model):
    verdict = judged(tiny_model, task_of(nouns()[:5]), test_task=task_of(nouns()[5:]))
    assert verdict.outcome == "not supported"
    assert verdict.reasons[0].startswith("In the test task: Each value has one word")
    assert judged(tiny_model, task_of(nouns(2)), test_task=other_frames(nouns())).supported


def test_with_a_reversed_test_task_no_check_passes_on_the_training_pairs(tiny_model):
    def exchanged(cues):
        return [(plural, singular) for singular, plural in cues]

    options = {"layers": [0], "compare": [], "information": False}
    trace = gp.trace(
        tiny_model, task_of(nouns()), test_task=other_frames(exchanged(nouns())), **options
    )
    passed = {name: check.passed for name, check in trace.verdict.checks.items()}
    assert passed == {"task": False, "information": False, "null": False, "new_words": None}
    assert (trace.accuracy["value"], trace.accuracy["pairs"]) == (0, 60)
    text = " ".join(repr(trace).split())
    assert set(re.findall(r"(?:answers?|word) in (\d+% \(.*?\))", text)) == {
        format_percent_interval(0, 0, trace.accuracy["high"])
    }
    assert "The effect is reversed at the last word" in text and " is at " not in text


def test_without_a_test_task_the_one_accuracy_is_of_all_pairs(tiny_model):
    task = task_of([("cats", "cat"), *nouns()[1:]])
    for seed in range(2):
        trace = gp.trace(tiny_model, task, layers=[0], compare=[], information=False, seed=seed)
        assert (trace.accuracy["value"], trace.accuracy["pairs"]) == (pytest.approx(5 / 6), 60)
        shown = format_percent_interval(*(trace.accuracy[key] for key in ("value", "low", "high")))
        assert (
            shown in trace.verdict.checks["task"].text
            and shown in trace.create_report().format_heading()
        )


def test_a_given_direction_is_the_one_judged_at_its_own_site(tiny_model):
    options = {"compare": [], "information": False}
    found = gp.trace(tiny_model, task_of(nouns()), **options)
    random = gp.Subspace.from_basis(np.random.default_rng(0).normal(size=32))
    trace = gp.trace(tiny_model, task_of(nouns()), layers=[0], subspace=random, **options)
    assert trace.verdict.outcome == "not supported" and "The given" in trace.verdict.reasons[0]
    assert "The given direction carries" in format_answer(trace)
    assert "pattern" not in format_answer(trace) and trace.main_method == "given"

    fitted = found.subspace(0, 2, "pattern")
    trace = gp.trace(tiny_model, task_of(nouns()), subspace=fitted, **options)
    assert found.sites.judged == (1, 2) and trace.sites.judged == (0, 2) and trace.verdict.supported


def test_one_word_a_value_is_not_supported_and_a_few_ask_for_more(tiny_model):
    one = judged(tiny_model, task_of([(f"{a} cat", f"{a} cats") for a in tiny.ADJECTIVES]))
    assert one.outcome == "not supported" and "Each value has one word" in one.reasons[0]
    cues = [(noun, plural) for noun in ("cat", "dog") for _, plural in nouns()]
    few = judged(tiny_model, task_of(nouns()), test_task=other_frames(cues))
    assert (
        few.outcome == "not enough data" and "add at least 2 for 'sg'." in few.checks["null"].text
    )


def test_the_advice_for_three_lexemes_leads_to_the_six_that_suffice(tiny_model):
    assert "3 for 'sg'" in judged(tiny_model, task_of(nouns(3))).checks["null"].text


def test_two_answers_at_the_last_layer_cannot_tell_and_many_can(tiny_model, inputs, number):
    assert results(judged(tiny_model, task_of(nouns()), layers=[1])) == {"null": None}
    examples = gp.load_task(inputs / "examples.tsv", concept=number)
    assert judged(tiny_model, examples, layers=[1], max_examples=150).supported


def test_values_that_the_model_does_not_have_fail_the_null_alone(tiny_model):
    """Each noun has a verb of its own, and all answers are right."""
    task = task_of(nouns(), lambda index: ("zib", "zob")[:: (-1) ** index], tiny.VERBS.__getitem__)
    assert results(judged(tiny_model, task)) == {"null": False}


def test_wrong_answers_fail_the_task_and_a_site_before_the_cue_has_no_information(tiny_model):
    wrong = judged(tiny_model, task_of(nouns(), answers=lambda _: ("are", "is")))
    assert wrong.checks["task"].passed is False
    assert results(judged(tiny_model, task_of(nouns()), regions=[0])) == {"information": False}


def test_only_correct_does_not_pass_a_task_with_most_answers_reversed(tiny_model):
    task = task_of(nouns())
    assert judged(tiny_model, task, only_correct=True).supported
    pairs = task.pairs
    for adjective in ("kind", "tall", "calm"):
        pairs += task_of(nouns(), answers=lambda _: ("are", "is"), start=f"The {adjective}").pairs
    mixed_task = dataclasses.replace(task, pairs=pairs)
    verdict = judged(tiny_model, mixed_task, only_correct=True)
    assert results(verdict) == {"task": False} and " 25% (" in verdict.reasons[0]


def test_a_subspace_that_overshoots_fails_the_information_check(tiny_folder):
    """It reads the fitted direction, and also writes along the answers' embedding difference."""
    network = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder).requires_grad_(False)
    network.transformer.ln_f.weight *= 4  # the final norm limits the overshoot, so amplify it
    model = gp.load_model(network, transformers.AutoTokenizer.from_pretrained(tiny_folder))
    task, options = task_of(nouns()), {"layers": [1], "compare": [], "information": False}
    fitted = gp.trace(model, task, methods=["leace"], **options).subspace(1, 2, "leace")
    token_ids = np.ravel(model.tokenizer.words(["is", "are"]))
    answer_difference = np.diff(model.network.output_layer[0][token_ids], axis=0).T
    read_direction = fitted.read / np.linalg.norm(fitted.read)
    offset = answer_difference - read_direction * (read_direction.T @ answer_difference)
    sign = np.sign(np.sum(fitted.write * answer_difference))  # so that both terms act alike
    given = gp.Subspace(fitted.read, fitted.write + sign * offset, fitted.center)
    check = judged(model, task, layers=[1], methods=[], subspace=given).checks["information"]
    assert check.passed is False and "overshoots" in check.text


def test_a_random_direction_fails_on_new_words_alone(tiny_model):
    assert results(judged(tiny_model, task_of(nouns()), methods=["random"])) == {"new_words": False}


@pytest.mark.parametrize(
    "options", [{"methods": ["mean-difference"]}, {"regions": [[1, 2]]}, {"window": 2}, {}]
)
def test_other_methods_and_swaps_are_judged(tiny_model, options):
    if not options:
        trace = gp.trace(tiny_model, task_of(nouns()), layers=[0], compare=[], information=False)
        options = {"methods": [], "subspace": trace.subspace(0, 2, "pattern")}
    assert results(judged(tiny_model, task_of(nouns()), **options)) == {}


def test_open_answers_are_held_out_too(tiny_model):
    cues = [(f"{a} {b}", f"{a} {c}") for a in tiny.ADJECTIVES for b, c in nouns()]
    task = task_of(cues, ("", ""), lambda index: tiny.VERBS[(index + index // 6) % 6])
    verdict = judged(tiny_model, task)
    assert (
        verdict.supported and "On answers that its fit has not" in verdict.checks["new_words"].text
    )


def test_a_negative_share_lies_in_its_printed_interval():
    share = mean(np.linspace(-0.5, -0.1, 20), np.ones(20), np.arange(20))
    assert format_percent(share) == "-30% (-36% to -24%)"


def test_an_effect_before_the_regions_last_token_cannot_be_judged(tiny_folder, tmp_path):
    """A first layer that does nothing leaves number at the noun, and not at the word after it."""
    network = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    idle = copy.deepcopy(network.transformer.h[0]).requires_grad_(False)
    for weights in (*idle.attn.c_proj.parameters(), *idle.mlp.c_proj.parameters()):
        weights.zero_()
    network.transformer.h.insert(0, idle)
    network.config.n_layer += 1
    model = gp.load_model(network, transformers.AutoTokenizer.from_pretrained(tiny_folder))
    rows = hooked.write_pairs(tmp_path / "pairs.json", 80, 0)
    for spans in (row[side] for row in rows for side in ("base", "src")):
        first, rest = spans[2].split(maxsplit=1)
        spans[1:] = f"{spans[1]} {first}", f" {rest}"
    options = {"layers": [0], "regions": [1], "methods": ["pattern"], "information": False}
    verdict = gp.trace(model, gp.load_task(rows), tokens="all", **options).verdict
    assert verdict.outcome == "not enough data" and "end the region" in verdict.reasons[0]
