"""A trace's verdict, on the main method at the site where the concept stays longest."""

from collections.abc import Mapping, Sequence

import numpy as np

from geoprobe.core.errors import without_notices
from geoprobe.finders.table import GIVEN
from geoprobe.results.verdict import Check, Verdict, format_percent
from geoprobe.scores.draws import Draws
from geoprobe.scores.interchange import LEAST_EFFECT, is_clear
from geoprobe.scores.intervals import Estimate
from geoprobe.storage.cache import Arrays, from_json, to_json
from geoprobe.studies.common import checks
from geoprobe.studies.common.pairs import cue_words
from geoprobe.studies.common.pairs.cue_words import Cues
from geoprobe.studies.trace.evidence import Evidence
from geoprobe.studies.trace.grid import FEW_VALUES
from geoprobe.studies.trace.held_out_words import estimate_held_out_share, measure_held_out_effects
from geoprobe.studies.trace.linearisation import Linearisation, linearise
from geoprobe.studies.trace.rank_curves import hold_out_answers
from geoprobe.studies.trace.rows import Cell
from geoprobe.studies.trace.shuffled_null import predict_substitution_effects
from geoprobe.studies.trace.sites import WHOLE, SiteIndex, get_site
from geoprobe.studies.trace.stages import Stages
from geoprobe.studies.trace.swaps import SwapRequest

_MAX_PAIRS = 256


def _format_nats(effect: Estimate) -> str:
    low, high = effect.interval()
    interval = f"{low:z.1f} to {high:z.1f}" if effect.has_interval else "no interval"
    return f"{effect.value:z.1f} ({interval})"


def _check_task(evidence: Evidence) -> Check:
    """Checks that the model does the task, or at least follows its cue.

    It includes the pairs that `only_correct` dropped, since any model is right on the remainder.
    """
    accuracy = evidence.estimate_unfiltered_accuracy()
    check = checks.check_above_chance(accuracy, 0.5, "words and sentences")
    if not check.passed:
        effect = evidence.estimate_cue_effect()
        if checks.decide_threshold(effect, 0, min_value=LEAST_EFFECT):
            check = Check(
                True,
                "Unaided, the model picks the right word in only "
                f"{format_percent(accuracy)}, but it "
                "follows the cue: that raises the right word's log odds by "
                f"{_format_nats(effect)}.",
            )
    if evidence.grid.options.only_correct:
        return check._replace(text=f"{check.text} That counts the pairs that were left out too.")
    return check


def _check_word_counts(cues: Cues) -> Check | None:
    """Returns a check that does not pass if the values have too few words, and otherwise None."""
    counts = cues.count_lexemes_by_value()
    if max(counts.values()) == 1:
        return Check(
            False,
            "Each value has one word, so a subspace that tells the values apart may only tell "
            "these words apart. To show more, give each value "
            f"{checks.MIN_WORD_COUNT} words or more.",
        )
    if len(counts) > FEW_VALUES:
        missing = checks.MIN_WORD_COUNT - sum(n > 1 for n in counts.values())
        if missing <= 0:
            return None
        return Check(None, f"Nearly each value has one word; give {missing} more of them a second.")
    if min(counts.values()) >= checks.MIN_WORD_COUNT:
        return None
    is_paired_off = (
        np.bincount(cue_words.label_components(cues.words)).max() == 2
    )  # so fewer shuffles
    needed = checks.MIN_LEXEME_COUNT if is_paired_off else checks.MIN_WORD_COUNT
    lacking = ", ".join(f"{needed - n} for {value!r}" for value, n in counts.items() if n < needed)
    return Check(None, f"Too few different words show each value; add at least {lacking}.")


def _check_effect(cell: Cell, whole: Estimate, beats_null: bool = False) -> Check:
    """Checks that the `whole` state has an effect at the site, and `cell` does not overshoot.

    If the site `beats_null`, the effect is not chance, even if its interval reaches 0.
    """
    site = f"layer {cell['layer']}, region {cell['region_name']!r}"
    if cell["overshoots"]:
        text = f"The {cell['method']} subspace overshoots at {site}"
        return Check(False, f"{text}: it does what no real state does there.")
    passed = checks.decide_threshold(whole, 0, fail_below=LEAST_EFFECT, min_value=LEAST_EFFECT)
    if beats_null and whole.value > LEAST_EFFECT:
        passed = True
    elif not whole.has_interval and whole.value <= LEAST_EFFECT:
        passed = False
    endings = {
        True: ".",
        False: f", and needs {LEAST_EFFECT}.",
        None: ", which may be too little; use twice as many words and pairs.",
    }
    text = f"Over the task's words, a swap of the whole state at {site} gives log odds of "
    return Check(passed, text + _format_nats(whole) + endings[passed])


def _check_null(linearisation: Linearisation, labellings: Sequence[Cues]) -> Check:
    unit, results = "nats by other words of the same value", []
    for cues in labellings:
        effects = predict_substitution_effects(linearisation, cues.take(linearisation.rows))
        results.append(checks.check_permutation_test(*effects, unit, len(labellings)))
    return next((check for check in results if check.passed), results[0])


def _check_new_words(share: Estimate | None, method: str) -> Check:
    if share is None:
        return Check(
            None, "No effect is left in pairs of new words alone; use twice as many words."
        )
    # A given subspace is not fitted here, so nothing tells which words are new to it.
    words = "the task's words" if method == GIVEN else "new words"
    subject = f"The {method} subspace"
    return checks.check_generalization(share, subject, "the whole state's effect", "words", words)


def _describe_unseen_answers(stages: Stages, site: SiteIndex, method: str) -> str:
    """Returns a sentence on the subspace's share on answers that its fit has not seen, or "".

    It decides nothing, since a subspace of countries need not hold a new country.
    """
    grid, (layer, region) = stages.grid, site
    with without_notices():
        masks = hold_out_answers(grid.train_task, grid.test_task, grid.options.seed)
    if method == GIVEN or not masks or not (grid.test.get_swappable_mask(region) & masks[1]).any():
        return ""
    train_mask, test_mask = masks
    whole = grid.test.average(stages.effects[WHOLE][site], region, mask=test_mask)
    if not is_clear(whole):
        return ""
    request = SwapRequest(region, grid.fitter.create_lookup(method, train_mask))
    effects = grid.test.measure_effects(layer, [request])[0]
    share = format_percent(grid.test.average(effects, region, mask=test_mask).share_of(whole))
    return f" On answers that its fit has not seen, the {method} subspace has {share}."


def _check_site(
    evidence: Evidence, cells: Mapping[str, Cell], method: str | None
) -> dict[str, Check]:
    """Returns the checks of the site at which `cells` has each method's cell."""
    grid, pairs = evidence.grid, evidence.all_pairs
    layer, region = site = get_site(cells[WHOLE])
    labellings = [
        cue_words.find_cues(pairs, values, from_examples=bool(grid.train_task.concept))
        for values in cue_words.list_labellings(pairs, grid.model.tokenizer.decode)
    ]
    cues = labellings[0]
    is_swappable = np.concatenate([s.get_swappable_mask(region) for s in (grid.train, grid.test)])
    is_counted = np.arange(len(pairs)) >= evidence.start
    rows = cue_words.subsample_by_cue(pairs, cues.words, is_swappable & is_counted, _MAX_PAIRS)
    draws = evidence.draws.take(rows - evidence.start)
    whole_effects = grid.measure_effects(rows, layer, SwapRequest(region))
    whole = draws.average(whole_effects)
    if method is None or method not in cells:
        text = "Only whole states were swapped, which says nothing of a subspace; add a method."
        return {"information": _check_effect(cells[WHOLE], whole), "null": Check(None, text)}

    unseen_answers = _describe_unseen_answers(evidence.stages, site, method)
    if too_few := _check_word_counts(cues.take(is_counted)):
        prefix = "In the test task: " if evidence.has_test_task else ""
        too_few = too_few._replace(text=prefix + too_few.text + unseen_answers)
        information = _check_effect(cells[method], whole)
        return {"information": information, "null": too_few, "new_words": too_few}

    counted = training = linearise(grid, rows, site)
    if evidence.has_test_task:
        train_rows = cue_words.subsample_by_cue(
            pairs, cues.words, is_swappable & ~is_counted, _MAX_PAIRS
        )
        training = linearise(grid, train_rows, site)
    held_out = measure_held_out_effects(grid, site, rows, training, cues, method)
    word_draws = Draws.of(draws.groups, cues.units[rows], draws.parts[:, 2])  # for examples too
    share = estimate_held_out_share(held_out, whole_effects, word_draws)
    new_words, null = _check_new_words(share, method), _check_null(counted, labellings)
    information = _check_effect(cells[method], whole, bool(null.passed))
    is_elsewhere = counted.whole_effects.mean() < whole.value / 2
    if grid.test.extent.all_tokens and is_elsewhere and not (null.passed and new_words.passed):
        text = "Most of the effect is not at the region's last token, where the subspace is judged"
        null = new_words = Check(None, f"{text}; end the region at the word that shows the value.")
    has_two_answers = len({frozenset(pair.answers) for pair in pairs[evidence.start :]}) == 1
    if null.passed and has_two_answers and layer == grid.model.layers - 1:
        text = "The last layer holds any two answers by construction; trace earlier layers too."
        null = Check(None, text)
    new_words = new_words._replace(text=new_words.text + unseen_answers)
    return {"information": information, "null": null, "new_words": new_words}


def judge_trace(
    evidence: Evidence, site: SiteIndex | None, cells: Sequence[Cell], method: str | None
) -> Verdict:
    """Judges the main `method` of a trace at `site`.

    `site` is None if no site has a clear effect, and `method` if only whole states were swapped.
    The verdict is cached, so a trace that is run again takes no gradients.
    """
    site_cells = {cell["method"]: cell for cell in cells if get_site(cell) == site}

    def compute_verdict() -> Arrays:
        results = {"task": _check_task(evidence)}
        if site:
            results |= _check_site(evidence, site_cells, method)
        else:
            text = "No single state at these sites clearly carries the concept to the answer"
            results["information"] = Check(False, f"{text} in the training pairs.")
        return {"verdict": to_json(Verdict(results).encode())}

    pairs = [*evidence.all_pairs, *evidence.unfiltered_task.pairs]
    texts = to_json([[*pair.sentences, pair.answers] for pair in pairs])
    key = [
        "verdict",
        site,
        evidence.grid.region_names,
        method,
        method in site_cells,
        evidence.start,
    ]
    key.append(evidence.grid.options.only_correct)
    arrays = evidence.stages.cached(key, compute_verdict, {"texts": texts})
    return Verdict.decode(from_json(arrays["verdict"]))
