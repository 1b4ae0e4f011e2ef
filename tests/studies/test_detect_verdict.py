"""Each check of a detector's verdict fails on a counterexample, and its advice resolves it.

The counterexamples of `null`, `words` and `transfer` are in test_detect.py.
"""

import copy
import itertools
import re

import numpy as np
import pytest
import torch
import transformers

import geoprobe as gp
from geoprobe.scores.classification import auroc
from geoprobe.scores.intervals import mean
from geoprobe.studies.detect import checks as verdict
from geoprobe.studies.detect.selection import select_classifier
from geoprobe.studies.detect.shift_effect import MAX_SHIFTED_TEXTS, Question, ShiftEffect
from tests import tiny
from tests.studies.test_detect import make_subject_rows
from tests.studies.test_detect_selection import LAYERS, ROW_COUNT, draw_states, make_split

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

SIZE = verdict.SampleSize(30, 30)


def make_estimate(value, deviation, count=30):
    return mean(value + deviation * np.resize([-1.0, 1.0], count), np.ones(count), np.arange(count))


def make_effect(turned):
    count = len(turned.influence)
    question = Question("{text}", ["is", "are"])
    return ShiftEffect(
        question, count, make_estimate(2, 1, count), turned, make_estimate(0, 0, count)
    )


def parse_advised_factor(check, noun):
    (factor,) = re.findall(rf"use (?:about )?(\w+) times as many {noun}", check.text)
    return 10 if factor == "ten" else int(factor)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("run_check", "passing", "failing", "undecided"),
    [
        (
            lambda a: verdict.check_controls(
                a, {"b": make_estimate(0.7, 0, len(a.influence))}, "c", SIZE
            ),
            (0.9, 0.1),
            (0.7, 0),
            (0.77, 0.3),
        ),
        (lambda a: verdict.check_transfer("b", a, SIZE), (0.8, 0.1), (0.5, 0.1), (0.6, 0.4)),
        (
            lambda a: verdict.check_use(make_effect(a), SIZE, True),
            (0.4, 0.1),
            (0, 0.1),
            (0.17, 0.3),
        ),
    ],
)
def test_more_texts_decide_an_undecided_check(run_check, passing, failing, undecided):
    checks = [run_check(make_estimate(*case)) for case in (passing, failing, undecided)]
    assert [check.passed for check in checks] == [True, False, None]
    count = 30 * parse_advised_factor(checks[-1], "texts")
    assert run_check(make_estimate(*undecided, count)).passed


def check_grouped_scores(group_count, group_size):
    """Runs two checks on scores that separate the labels well in one group of two."""
    group_ids = np.repeat(np.arange(group_count), group_size)
    labels = np.resize([0, 1], len(group_ids))
    noise = np.resize(np.repeat([-1.0, 1.0], 2), len(labels))
    scores = np.outer(noise + labels * np.where(group_ids % 2, 9, 0.5), [0, 1])
    detector, control = (auroc(each, labels, group_ids) for each in (scores, 0 * scores))
    size = verdict.measure_sample(group_ids)
    return (
        verdict.check_controls(detector, {"the length": control}, "a text's length", size),
        verdict.check_transfer("other", detector, size),
    )


@pytest.mark.quick
@pytest.mark.parametrize("index", [0, 1])
def test_few_groups_need_more_groups_and_not_more_texts(index):
    check = check_grouped_scores(2, 20)[index]
    low, high = map(float, re.findall(r"\((\S+) to (\S+)\)", check.text)[0])
    assert check.passed is None and -1 <= low < high <= 1
    assert "40 scored texts are in 2 groups" in check.text
    assert check_grouped_scores(2, 200)[index].passed is None
    assert check_grouped_scores(2 * parse_advised_factor(check, "groups"), 20)[index].passed


def test_too_few_test_groups_leave_the_null_undecided():
    def check_null(test_group_count):
        group_ids = np.arange(ROW_COUNT)
        group_ids[120:] = 120 + np.arange(30) * test_group_count // 30
        labels = group_ids % 2
        split = make_split(labels, group_ids)
        states = draw_states(labels, {(1, "mean"): 9})
        first_rows = np.searchsorted(group_ids, group_ids)  # a group's texts are copies
        states = {key: array[first_rows] for key, array in states.items()}
        selection = select_classifier(states, LAYERS, LAYERS, split, 0)
        size = verdict.measure_sample(group_ids[120:])
        return verdict.check_null(selection.null_aurocs, selection.test_labelling_count, size)

    check = check_null(2)
    assert check.passed is None and "only 2 permutations" in check.text
    assert check_null(2 * parse_advised_factor(check, "groups")).passed


@pytest.mark.quick
def test_a_transfer_set_needs_a_second_value():
    scores, group_ids = np.repeat(np.eye(2), 20, 0), np.arange(40)
    one_value = auroc(scores[:20], np.zeros(20, int), group_ids[:20])
    assert "add texts of another" in verdict.check_transfer("b", one_value, SIZE).text
    assert verdict.check_transfer("b", auroc(scores, group_ids // 20, group_ids), SIZE).passed


@pytest.mark.quick
def test_the_use_check_gives_no_advice_that_cannot_be_followed():
    use = make_effect(make_estimate(0.17, 0.3))
    assert "--layers" in verdict.check_use(use, SIZE, True).text
    assert "--layers" not in verdict.check_use(use, SIZE, False).text
    at_the_limit = verdict.SampleSize(MAX_SHIFTED_TEXTS, MAX_SHIFTED_TEXTS)
    assert "as many" not in verdict.check_use(use, at_the_limit, True).text


def test_a_label_that_the_length_determines_fails_the_length_check(tiny_model):
    rows = [
        {"text": row["text"] + " and the end" * (index // 3 % 2), "label": index // 3 % 2}
        for index, row in enumerate(make_subject_rows())
    ]
    checks = gp.detect(tiny_model, rows).verdict.checks
    assert checks["null"].passed and checks["length"].passed is False


def test_a_direction_that_the_answer_ignores_fails_the_use_check(tiny_model):
    """The detector reads the adjective. The verb follows the number, which agrees only in test."""

    def make_rows(nouns, is_confounded):
        cases = itertools.product(enumerate(["old", "small"]), nouns, (0, 1), tiny.PLACES)
        return [
            {"text": f"The {adjective} {noun}{'s' * is_plural} {place}", "label": label}
            for (label, adjective), noun, is_plural, place in cases
            if is_plural == label or not is_confounded
        ]

    rows, test_rows = make_rows(tiny.NOUNS[:4], False), make_rows(tiny.NOUNS[4:], True)

    def check_use(answers):
        detector = gp.detect(
            tiny_model, rows, test_rows=test_rows, question="{text}", answers=answers
        )
        assert detector.verdict.checks["null"].passed
        return detector.verdict.checks["use"]

    assert "reword the question or its answers" in check_use(["are", "is"]).text
    assert check_use(["is", "are"]).passed is False


def test_an_earlier_layer_passes_the_use_check_as_advised(tiny_folder, tmp_path):
    """The toy model gains an identity block at each end, so that a question has several layers.

    The last of those, layer 2, is followed by no attention, so its shift cannot reach the answer.
    """
    trained = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    identity = copy.deepcopy(trained.transformer.h[0])
    for projection in (identity.attn.c_proj, identity.mlp.c_proj):
        for parameter in projection.parameters():
            torch.nn.init.zeros_(parameter)
    blocks = [identity, *trained.transformer.h, copy.deepcopy(identity)]
    trained.transformer.h, trained.config.n_layer = torch.nn.ModuleList(blocks), len(blocks)
    trained.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tiny_folder).save_pretrained(tmp_path)
    model = gp.load_model(tmp_path)
    rows = [row | {"text": row["text"].strip()} for row in make_subject_rows(places=[""])]
    question = {"question": "{text} near the door", "answers": ["is", "are"]}
    late, early = (gp.detect(model, rows, layers=layer, **question) for layer in (2, 0))
    assert late.verdict.checks["use"].passed is False
    assert "An earlier layer may be used more" in late.verdict.checks["use"].text
    assert late.use["turned"] == pytest.approx(0, abs=1e-4)
    assert early.verdict.checks["use"].passed
