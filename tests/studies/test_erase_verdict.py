"""Each check fails on a planted counterexample, captions match the numbers, and advice works."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.models.checkpoint import IN_MEMORY
from geoprobe.scores.intervals import NON_NEGATIVE, mean
from geoprobe.studies.common.text.cost import estimate_token_mean
from geoprobe.studies.erase import card
from geoprobe.studies.erase import checks as verdict
from geoprobe.studies.erase.audit import EditAuditor
from geoprobe.studies.erase.options import EraseOptions
from geoprobe.studies.erase.reference_text import load_related_text
from geoprobe.studies.erase.splitting import split_by_telling_words
from geoprobe.studies.erase.task_scores import collect_estimates
from tests import hooked, tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

NOUN_PHRASES = [f"The {adjective} {noun}" for adjective in tiny.ADJECTIVES for noun in tiny.NOUNS]
SENTENCES = list(dict.fromkeys(tiny.texts(120, 4)))[:90]
"""Each has a verb that agrees in number, so erasing number is costly on them."""
PAST_TENSE = hooked.NUMBER | {"labels": {"sg": ["was"], "pl": ["were"]}}
NO_EFFECT = hooked.NUMBER | {"labels": {"sg": ["here"], "pl": ["now"]}}
NO_EFFECT["templates"] = ["The {adjective} {noun} {place} is"]
OPTIONS = {"ordinary_text": NOUN_PHRASES, "budget": 0.5, "methods": ["pattern"], "tokens": 600}


@pytest.fixture(scope="module")
def task():
    return gp.load_task(hooked.NUMBER)


@pytest.fixture(scope="module")
def erasure(tiny_model, task):
    return gp.erase(tiny_model, task, **OPTIONS | {"methods": ["pattern", "random"]})


def audit_edit(model, edit, template=hooked.NUMBER, kept_templates=(), lines=NOUN_PHRASES):
    """Returns the first three arguments of `compute_verdict`."""
    splits, *kept_splits = (
        split_by_telling_words(gp.load_task(each), None, 1000, 0, model.tokenizer.decode)
        for each in (template, *kept_templates)
    )
    options = EraseOptions(task=splits.test, tokens=10_000, cache=False)
    text = load_related_text(model, lines, splits.test, options)
    auditor = EditAuditor(model, splits, kept_splits, text, text)
    return auditor.audit_edit("pattern", edit), splits, kept_splits


def get_failed_checks(audit, splits, kept_splits, budget=5):
    result = verdict.compute_verdict(audit, splits, kept_splits, [], budget)
    failed = {name for name, check in result.checks.items() if check.passed is False}
    assert (result.outcome == "not supported") == bool(failed)
    return failed


def test_no_check_fails_without_a_counterexample(tiny_model, erasure):
    assert not get_failed_checks(*audit_edit(tiny_model, erasure.get_edit()))


def test_effect_fails_for_answers_that_ignore_the_cue(tiny_model, erasure):
    assert get_failed_checks(*audit_edit(tiny_model, erasure.get_edit(), NO_EFFECT)) == {"effect"}


def test_erased_fails_for_an_edit_of_strength_zero(tiny_model, erasure):
    assert "erased" in get_failed_checks(*audit_edit(tiny_model, erasure.get_edit(strength=0)))


@pytest.mark.parametrize(
    ("factors", "expected"),
    [([0.4, 0.6], "erased"), ([-0.4, -0.6], "erased"), ([1, -1], "not_reversed")],
)
def test_planted_log_odds_fail_exactly_one_check(tiny_model, erasure, factors, expected):
    """They are about halved, about halved and reversed, or reversed in every second pair."""
    audit, splits, _ = audit_edit(tiny_model, erasure.get_edit())
    baseline_log_odds = audit.scores.baseline_log_odds
    log_odds = baseline_log_odds * np.resize(factors, len(baseline_log_odds))[:, None]
    planted = collect_estimates(dataclasses.replace(audit.scores, log_odds=log_odds), [])
    audit = dataclasses.replace(audit, estimates=audit.estimates | planted)
    assert get_failed_checks(audit, splits, []) == {expected}


def test_side_effect_fails_on_costly_text_once_there_is_enough_of_it(tiny_model, erasure):
    arguments = audit_edit(tiny_model, erasure.get_edit(), lines=SENTENCES[:5])
    check = verdict.compute_verdict(*arguments, [], 0.01).checks["side_effect"]
    assert check.passed is None and "raise --tokens and extend any --ordinary-text" in check.text
    arguments = audit_edit(tiny_model, erasure.get_edit(), lines=SENTENCES)
    assert get_failed_checks(*arguments, 0.01) == {"side_effect"}


def test_kept_fails_for_a_task_that_needs_the_concept(tiny_model, erasure):
    """The first task is one that the model cannot do; the second follows the resulting advice."""
    arguments = audit_edit(tiny_model, erasure.get_edit(), kept_templates=[NO_EFFECT, PAST_TENSE])
    assert get_failed_checks(*arguments) == {"kept_1"}
    check = verdict.compute_verdict(*arguments, [], 5).checks["kept_0"]
    assert check.passed is None and "choose a task to keep that it does" in check.text


def build_estimate(value, spread, word_count=30):
    scores = value + spread * np.resize([-1.0, 1.0], word_count)
    return mean(scores, np.ones(word_count), np.arange(word_count))


def check_kept_task(kept, holds_out):
    return verdict.check_kept("x", build_estimate(3, 1), kept, holds_out)


def check_budget(side_effect, _):
    return verdict.check_side_effect(side_effect, build_estimate(9, 1), 0.05)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("check", "cases"),
    [
        (verdict.check_effect, [(2, 1), (0.1, 0.1), (0.3, 2)]),
        (verdict.check_erased, [(0.1, 0.1), (0.5, 0.1), (0.1, 1)]),
        (verdict.check_erased, [(-0.1, 0.1), (-0.5, 0.1), (-0.1, 1)]),
        (verdict.check_not_reversed, [(0.4, 0.1), (1, 0.1), (0.7, 1)]),
        (check_budget, [(0.04, 0.1), (0.1, 0.01), (0.06, 0.1)]),
        (check_kept_task, [(0.95, 0.1), (0.5, 0.1), (0.88, 0.3)]),
    ],
)
def test_each_check_has_three_outcomes(check, cases):
    assert [check(build_estimate(*case), "words").passed for case in cases] == [True, False, None]


@pytest.mark.quick
def test_small_fraction_near_its_threshold_is_undecided_and_keeps_its_sign():
    assert verdict.check_erased(build_estimate(0.2, 0.2), "words").passed is None
    assert "2% (-6% to 10%)" in verdict.check_erased(build_estimate(0.02, 0.2), "words").text


@pytest.mark.quick
def test_non_negative_scores_keep_their_bounds_and_outcomes():
    left = build_estimate(0.1, 0.5).with_bounds(NON_NEGATIVE)
    check = verdict.check_not_reversed(left, "words")
    assert check.passed and "10% (0% to" in check.text
    assert estimate_token_mean(np.r_[np.zeros(29), 3.0], np.arange(30)).interval()[0] == 0


@pytest.mark.quick
@pytest.mark.parametrize(
    ("check", "value", "spread", "expected"),
    [
        (verdict.check_effect, 0.4, 2, True),
        (verdict.check_effect, 0.15, 0.7, False),
        (verdict.check_erased, 0.1, 0.8, True),
        (verdict.check_erased, -0.1, 0.8, True),
        (verdict.check_not_reversed, 0.6, 0.8, True),
        (check_kept_task, 0.8, 0.6, False),
    ],
)
def test_advised_word_count_decides_the_check(check, value, spread, expected):
    passed, text = check(build_estimate(value, spread), "words and frames")
    factor = int(re.search(r"use about (\d+) times as many cue words", text)[1])
    assert passed is None
    assert check(build_estimate(value, spread, 30 * factor), "words").passed is expected
    assert check(build_estimate(value, spread), "subjects").text.endswith("as many subjects.")


def test_captions_report_an_edit_that_exceeds_its_budget_on_the_test_text(tiny_model, task):
    """The lines are ordered so that only the test split of the ordinary text has verbs."""
    shuffled_lines = NOUN_PHRASES + SENTENCES[:24]
    order = np.random.default_rng(0).permutation(len(shuffled_lines))
    lines = [shuffled_lines[index] for index in np.argsort(order)]
    options = OPTIONS | {"ordinary_text": lines, "budget": 0.02, "tokens": 2000}
    over = gp.erase(tiny_model, task, **options)
    assert over.row_of()["side_effect"] > 0.02 and not over.verdict.supported
    assert "over the budget of 0.02" in over.create_report().format_answer()
    assert "on the test text is exceeded by pattern" in over.create_report().format_heading()
    assert "within" not in repr(over) and " edited against " in card.render_card(over, False)


@pytest.mark.parametrize(
    ("control_cost", "expected"),
    [(0.01, "much less than"), (0.12, "about as much as"), (0.9, "much more than")],
)
def test_heading_compares_the_control_with_the_chosen_edit(erasure, control_cost, expected):
    rows = [row | {"side_effect": 0.1 if row["chosen"] else control_cost} for row in erasure.rows]
    heading = dataclasses.replace(erasure, rows=rows).create_report().format_heading()
    assert f"The random control costs {expected} the chosen" in heading
    assert "on the test text is met" in heading


@pytest.mark.parametrize(
    ("invalid", "message", "corrected"),
    [
        ({"budget": 0}, "positive number of bits", {}),
        ({"methods": ["leace"]}, "no method 'leace'; choose from trained, pattern", {}),
        ({"methods": ["random"]}, "only a control; name another method, such as pattern", {}),
        ({"keep": "number"}, "use load_task", {"keep": gp.load_task(PAST_TENSE, pairs=30)}),
        ({"rank": 32}, "under the model's width, 32", {"rank": 31}),
        ({"ordinary_text": ["One."]}, "6 or more passages", {"ordinary_text": NOUN_PHRASES[:6]}),
        ({"related_text": [" "]}, "holds no text", {"related_text": SENTENCES[:1]}),
    ],
)
def test_invalid_option_is_named_and_its_advice_works(
    tiny_model, task, erasure, invalid, message, corrected
):
    with pytest.raises(gp.InputError, match=message):
        gp.erase(tiny_model, task, **OPTIONS | invalid)
    result = gp.erase(tiny_model, task, **OPTIONS | corrected) if corrected else erasure
    assert result.row_of("pattern")["left"] < 1.01


def test_model_without_a_start_token_runs_with_ordinary_text(tiny_folder, task, tmp_path):
    model_directory = shutil.copytree(tiny_folder, tmp_path / "model")
    no_ids = {"bos_token_id": None, "eos_token_id": None}
    no_tokens = {"bos_token": None, "eos_token": None}
    for path in model_directory.glob("*config.json"):
        overrides = no_tokens if path.name.startswith("tokenizer") else no_ids
        path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    model = gp.load_model(model_directory)
    with pytest.raises(gp.InputError, match="give it --ordinary-text"):
        gp.erase(model, task, **OPTIONS | {"ordinary_text": None})
    assert gp.erase(model, task, **OPTIONS).row_of()["related_side_effect"] > 0


def write_pairs_table(path, header):
    rows = [
        f"The {adjective} {noun} {place},The {adjective} {noun}s {place},was,were"
        for adjective, place in zip(tiny.ADJECTIVES, tiny.PLACES, strict=True)
        for noun in tiny.NOUNS
    ]
    Path(path).write_text("\n".join([header, *rows]))


def test_command_applies_columns_to_kept_tasks_and_repeats_itself(
    tiny_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("task.json").write_text(json.dumps(hooked.NUMBER))
    Path("related.txt").write_text("\n".join(SENTENCES[:5]))
    write_pairs_table("k.csv", "first,second,base_answer,source_answer")
    command = ["erase", f"--model={tiny_folder}", "--task=task.json", "--keep=k.csv"]
    command += ["--methods=pattern", "--tokens=600", "--related-text=related.txt"]
    assert main([*command, "--columns=base=first,source=second", "--out=saved"]) == 0
    saved = gp.load_erasure("saved")
    assert saved.kept[0]["task"] == "k" and saved.kept[0]["accuracy_before"] == 1
    assert saved.settings["related_text"]["file"] == "related.txt"
    report = Path("saved/report.html").read_text()
    for flag in ("--keep=k.csv", "--columns=base=first,source=second", "--related-text=related"):
        assert flag in report
    capsys.readouterr()
    assert main([*command, "--columns=base=nosuch"]) == 2 and "nosuch" in capsys.readouterr().err


def test_kept_table_with_standard_names_is_read_beside_a_mapped_task(
    tiny_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    write_pairs_table("task.csv", "first,second,base_answer,source_answer")
    write_pairs_table("k.csv", "base,source,base_answer,source_answer")
    command = ["erase", f"--model={tiny_folder}", "--task=task.csv", "--keep=k.csv"]
    command += ["--methods=pattern", "--tokens=600", "--columns=base=first,source=second"]
    assert main(command) == 0
    output = capsys.readouterr()
    assert "k.csv lacks a column" in output.err and "Of “k”" in " ".join(output.out.split())


@pytest.mark.parametrize(
    ("invalid", "message"),
    [
        (["--saved=saved"], "with --export"),
        (["--saved=saved", "--export=model", "--task=number"], "leave out --out, --task"),
        (["--out=model/saved", "--export=model"], "of their own"),
    ],
)
def test_export_flags_are_checked_and_their_advice_works(
    erasure, tmp_path, monkeypatch, capsys, invalid, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(type(erasure), "figures", lambda _: {})
    erasure.save("saved")
    assert main(["erase", *invalid]) == 2 and message in " ".join(capsys.readouterr().err.split())
    assert main(["erase", "--saved=saved", "--export=model"]) == 0
    assert Path("model/model.safetensors").exists()


@pytest.mark.parametrize("is_in_memory", [True, False])
def test_export_without_its_source_works_once_the_model_is_passed(
    erasure, tiny_model, tmp_path, is_in_memory
):
    other_directory = tiny.save_trained(tmp_path / "other", "copying")
    name = f"gpt2{IN_MEMORY}" if is_in_memory else str(other_directory)
    settings = erasure.settings | {"model": erasure.settings["model"] | {"name": name}}
    moved = dataclasses.replace(erasure, settings=settings, source=None)
    with pytest.raises(gp.InputError, match=r"pass (model=|the model that it was fitted on)"):
        moved.export(tmp_path / "model")
    moved.export(tmp_path / "model", model=tiny_model)
    assert (tmp_path / "model/model.safetensors").exists()
