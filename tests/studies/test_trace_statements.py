"""A trace says no more than it knows: with few groups, moving variables and reversed effects."""

import dataclasses
import json
import re

import numpy as np
import pytest

import geoprobe as gp
from geoprobe.data.tasks.splitting import split
from geoprobe.results.rendering.columns import to_interval_fields
from geoprobe.results.verdict import Check, Verdict
from geoprobe.scores.draws import FIXED, Draws
from geoprobe.scores.interchange import FEWEST_GROUPS, needing_groups, overshoots
from geoprobe.scores.intervals import as_columns
from geoprobe.studies.common.pairs.contexts import build_paired_contexts
from geoprobe.studies.common.text.formatting import format_task
from geoprobe.studies.trace.answer import describe_doubt, format_answer
from geoprobe.studies.trace.heatmaps import build_effect_maps
from tests import hooked
from tests.hooked import NOUNS, NUMBER

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")
QUICK = {"compare": [], "information": False}
MOVING = NUMBER | {
    "templates": ["The {adjective} {noun} {place}", "The {adjective} {place} {noun}"]
}


def estimate(numbers):
    groups = np.arange(len(numbers)).repeat(2).reshape(-1, 2)
    draws = Draws.of(groups, np.full(groups.shape, FIXED), np.full(len(groups), FIXED))
    return needing_groups(draws.average(np.array(numbers, float)))


@pytest.mark.parametrize(
    ("numbers", "has_one"),
    [
        ([10.67], False),
        (range(1, FEWEST_GROUPS), False),
        ([10.67] * 30, False),
        ([10.67, np.nextafter(np.float32(10.67), 11)] * 15, False),
        (np.arange(FEWEST_GROUPS) ** 2, True),
    ],
)
def test_an_interval_has_a_width_or_there_is_none(numbers, has_one):
    found = as_columns({"x": estimate(list(numbers))})
    assert (
        found["x_low"] < found["x_high"] if has_one else found["x_low"] is found["x_high"] is None
    )


def test_a_faint_effect_of_rare_pairs_is_covered_by_a_test_set_that_lacks_them():
    population = np.r_[np.linspace(0, 1e-4, 19), 0.04]
    assert estimate(population[:-1]).interval()[1] > population.mean()


def test_a_swap_that_changes_nothing_stays_exactly_zero():
    assert estimate([0, 0]).interval() == (0, 0)
    assert estimate([1e-9, 1e-9]).interval() == pytest.approx((0, 0), abs=1e-8)


def test_a_drawn_source_is_in_its_subjects_group(tiny_model):
    samples = dict(zip(NOUNS["sg"] + NOUNS["pl"], ["is"] * 6 + ["are"] * 6, strict=True))
    task = gp.load_task({"templates": ["The {noun}", "The old {noun}"], "samples": samples})
    task = split(task, None, 1000, 1)[0]
    side = build_paired_contexts(tiny_model, task, {}, [])
    groups = side.groups[side.pairs.bases]
    by_subject = {pair.base.subject: group for pair, group in zip(task.pairs, groups, strict=True)}
    assert list(side.draws.groups[:, 1]) == [by_subject[pair.source.subject] for pair in task.pairs]


def test_a_tiny_task_has_a_map_and_a_sentence_and_no_intervals(tiny_model, tmp_path):
    hooked.write_pairs(tmp_path / "number.json", 10, 0)
    found = gp.trace(tiny_model, gp.load_task(tmp_path / "number.json"), compare=[])
    moved = [cell for cell in found.cells if cell["log_odds"]]
    assert moved and all(cell["log_odds_low"] is cell["log_odds_high"] is None for cell in moved)
    assert all(cell["total_low"] is None for cell in moved if "total" in cell)
    assert " is at " in format_answer(found) and "only 2 sets" in " ".join(found.notes)
    found.save(tmp_path / "trace")
    json.loads((tmp_path / "trace/trace.json").read_text(), parse_constant=pytest.fail)
    both = gp.compare(found, tmp_path / "trace")
    both.save(tmp_path / "both")
    assert both.to_rows()[1]["overall_difference_low"] is None
    assert both.to_rows()[1]["accuracy_difference_low"] < 0
    for text in (repr(found), found._repr_html_(), repr(both)):
        assert "(no interval)" in text and "inf%" not in text


def test_a_region_has_its_variables_tokens_in_every_frame(tiny_model):
    task = gp.load_task(MOVING, pairs=20)
    side = build_paired_contexts(tiny_model, format_task(tiny_model, task, False, None), {}, [])
    assert len({pair.base.order for pair in task.pairs}) == 2
    for pair, row in zip(task.pairs, side.pairs.bases, strict=True):
        tokens = side.identity[0][row]
        for region, span in list(enumerate(pair.base.spans))[1:]:
            region_tokens = tokens[side.starts[row, region] : side.positions[row, region] + 1]
            assert [list(region_tokens)] == list(map(list, tiny_model.tokenizer.plain([span])))


def test_the_sentence_names_the_variable_and_not_its_place(tiny_model):
    found = gp.trace(tiny_model, gp.load_task(MOVING, pairs=40), layers=[0], **QUICK)
    assert found.regions == ["The", "adjective", "noun", "place"]
    assert not any(map(found.is_last_word, range(4)))
    assert found.describe_region(2) == "the noun" and found.describe_region(3) == "the place"
    shown = found.create_report().format_example()[0].replace(" | ", " ").split(" → ")[0]
    assert shown in {pair.base.text for pair in gp.load_task(MOVING, pairs=40).pairs}


@pytest.mark.parametrize(
    ("effect", "whole", "expected"),
    [(0, -1.03, False), (-1, -1.03, False), (-2, -1.03, True), (1, -1.03, True), (-2, 0.1, False)],
)
def test_an_effect_between_nothing_and_the_whole_states_does_not_overshoot(effect, whole, expected):
    noise = np.random.default_rng(0).normal(0, 0.1, (2, 40))
    assert overshoots(estimate(effect + noise[0]), estimate(whole + noise[1])) == expected


@pytest.fixture(scope="module")
def backwards(tiny_model):
    """With the answers exchanged, each swap moves the choice away from the source's."""
    task = gp.load_task(NUMBER | {"labels": {"sg": ["are"], "pl": ["is"]}}, pairs=60)
    return gp.trace(tiny_model, task, methods=["pattern", "random"], **QUICK)


def test_a_reversed_effect_is_shown_as_reversed(backwards):
    assert "The effect is reversed at the last word" in format_answer(backwards)
    assert not any(cell["overshoots"] for cell in backwards.cells if cell["method"] == "random")
    for text in (repr(backwards), backwards._repr_html_()):
        assert "Below 0 the effect is reversed" in text
    assert "reversed" in backwards.figures()["map-whole"].get_suptitle()
    whole = [cell for cell in backwards.cells if cell["method"] == "whole"]
    lowest = [min(c["log_odds"] for c in whole if c["layer"] == layer) for layer in (0, 1)]
    assert build_effect_maps(backwards)[0].scale == -min(lowest)
    row = gp.compare(backwards, backwards).to_rows()[0]
    assert row["overall_whole"] == pytest.approx(np.mean(lowest)) and row["reversed"] == 2
    assert row["overall_share"] == pytest.approx(row["overall"] / row["overall_whole"])


def test_no_share_is_taken_of_an_effect_that_is_sure_but_near_zero(backwards):
    def shrunk(cell):
        ends = sorted(cell[f"log_odds_{end}"] / -500 for end in ("low", "high"))
        return cell | to_interval_fields("log_odds", [cell["log_odds"] / -500, *ends])

    influences = {
        name: influence / -500 for name, influence in backwards.pairing.influences.items()
    }
    faint = dataclasses.replace(
        backwards,
        cells=list(map(shrunk, backwards.cells)),
        pairing=dataclasses.replace(backwards.pairing, influences=influences),
    )
    row = gp.compare(faint, faint).to_rows()[0]
    assert row["overall_whole_low"] > 0 and "overall_share" not in row
    assert "whole state's effect" not in format_answer(faint)


def test_a_chat_keeps_each_variable_in_its_region():
    class Chat:
        def prompt(self, messages):
            return f"User: {messages[-1][1]}\nBot:", True, "\nBot:"

    task = gp.load_task(MOVING, pairs=20)
    for plain, pair in zip(task.pairs, format_task(Chat(), task, True, None).pairs, strict=True):
        assert pair.base.text == f"User: {plain.base.text}\nBot:"
        assert pair.base.spans[1:] == (*plain.base.spans[1:], "\nBot:")


def test_the_test_pairs_have_no_say_in_the_sites(tiny_model):
    """The test task's regions stand in another order, so that its third is the sentence's end."""
    task, pairs = gp.load_task(NUMBER), []
    for pair in task.pairs[:60]:
        base, source = (
            sentence._replace(
                spans=tuple(sentence.spans[region] for region in (0, 1, 3, 2)), order=(0, 1, 3, 2)
            )
            for sentence in pair.sentences
        )
        pairs.append(pair._replace(base=base, source=source))
    test_task = dataclasses.replace(task, pairs=tuple(pairs))
    found = gp.trace(tiny_model, task, test_task=test_task, layers=[1], **QUICK)
    whole = [cell["log_odds"] for cell in found.cells if cell["method"] == "whole"]
    assert whole[2] > 5 and whole[3] == 0
    assert found.sites.best == [(1, 3)] and found.sites.judged == (1, 3)
    assert "which the test pairs do not confirm" in format_answer(found)
    assert found.verdict.checks["information"].passed is False


def test_the_headlines_share_is_one_sites_and_has_its_interval(tiny_model):
    found = gp.trace(tiny_model, gp.load_task(NUMBER), methods=["random"], **QUICK)
    (site,) = found.sites.best
    whole, part = (c["log_odds"] for c in found.cells if (c["layer"], c["region"]) == site)
    sentence = r"carries (\S+)% \((\S+)% to (\S+)%\) of the whole state's effect at .* layer (\d)"
    share, low, high, layer = map(int, re.search(sentence, format_answer(found)).groups())
    assert (share, layer) == (round(100 * part / whole), site[0]) and low <= share <= high > low
    assert format_answer(found).startswith("The difference between “")
    header = next(line for line in found.to_latex().splitlines() if "&" in line)
    assert re.findall(r"[A-Za-z]+", header) == found.regions


@pytest.mark.quick
@pytest.mark.parametrize(
    ("numbers", "words"),
    [
        ((0.83, 0.48, 0.96), "too few words or sentences to rule out chance"),
        ((0.55, 0.40, 0.70), "near or below chance"),
    ],
)
def test_a_high_accuracy_with_a_wide_interval_is_not_called_chance(numbers, words):
    accuracy = dict(zip(("value", "low", "high"), numbers, strict=True))
    assert describe_doubt(accuracy, Verdict({"task": Check(None, "")})).endswith(words)
    assert not describe_doubt(accuracy, Verdict({"task": Check(True, "")}))


def test_a_value_with_one_word_and_a_single_frame_are_named(tiny_model):
    one = NUMBER | {"variables": NUMBER["variables"] | {"noun": NOUNS | {"sg": ["cat"]}}}
    notes = " ".join(gp.trace(tiny_model, gp.load_task(one), layers=[0], **QUICK).notes)
    assert "the value 'sg' has one cue only ('cat')" in notes
    assert "'pl' has one" not in notes and "one frame" not in notes
    test = gp.load_task(NUMBER | {"templates": ["The kind old {noun}"]})
    train = gp.load_task(NUMBER | {"templates": ["The {noun}"]})
    assert "one frame" in " ".join(gp.trace(tiny_model, train, test_task=test, **QUICK).notes)


def test_more_sentences_of_the_same_words_do_not_narrow_a_cells_interval(tiny_model):
    """One noun has its answers exchanged, so the words differ far more than the sentences do."""
    nouns = {"sg": ["cats", *NOUNS["sg"][1:]], "pl": ["cat", *NOUNS["pl"][1:]]}
    variables = NUMBER["variables"] | {"noun.form": nouns}
    entry = NUMBER | {"label": "noun.form", "variables": variables}
    train = gp.load_task(entry | {"templates": ["The old {adjective} {noun.form} {place}"]})
    test = gp.load_task(entry | {"templates": ["The {adjective} {noun.form} {place}"]})
    options = {"layers": [1], "regions": [3], "methods": ["whole"]}
    (cell,) = gp.trace(tiny_model, train, test_task=test, **options, **QUICK).cells
    # The effects are five times x and once -x, so their mean is as large as twice its error.
    assert len(test.pairs) > 250 and cell["log_odds_low"] < 0.1 * cell["log_odds"]
