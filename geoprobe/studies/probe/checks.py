"""The verdict of `probe`, from checks of the task, the information, a null and new words."""

from collections.abc import Mapping

from geoprobe.finders.table import GIVEN
from geoprobe.results.verdict import MIN_TOTAL_BITS, Check, Verdict
from geoprobe.scores.intervals import Estimate
from geoprobe.studies.common import checks
from geoprobe.studies.probe.contexts.running_text import measure_text_accuracy
from geoprobe.studies.probe.pipeline import ProbePipeline
from geoprobe.studies.probe.scoring.assessment import Assessment, Assessor
from geoprobe.studies.probe.verdict.held_out import Lexemes
from geoprobe.studies.probe.verdict.null import score_shuffles

_MIN_MASS = 1e-5
_MEASURE_AND_DATA = "the information", "contexts"
_BY_CONSTRUCTION = (
    "The final state holds any two words by construction, so a high score shows nothing; "
    "add words, or ask `geoprobe trace` where the concept comes from."
)


def _check_task(pipeline: ProbePipeline, accuracy: tuple[Estimate, float] | None) -> Check:
    corpus, partition = pipeline.corpus, pipeline.partition
    model_text = None if corpus.test_contexts else corpus.text  # the model chose the test words
    if model_text and corpus.source["kind"] == "text" and partition.tokens:
        accuracy = measure_text_accuracy(pipeline.model, pipeline.concept, partition, model_text)
        model_text = None
    if not accuracy:
        text = "The test data have too few of the words to try the model's choice"
        return Check(None, f"{text}; add contexts in which each value follows.")
    check = checks.check_above_chance(*accuracy)
    caveat = " These are its own words, though." if model_text else ""
    return check._replace(text=f"{check.text} Each value weighs alike in that.{caveat}")


def _check_information(total: Estimate) -> Check:
    if not total.has_interval:
        text = f"Too few sentences or strings decide the states' {total.value:.3f} bits"
        return Check(None, f"{text} for an interval; use more contexts.")
    low, high = total.interval()
    amount = f"{total.value:.3f} bits ({low:z.3f} to {high:.3f})"
    if checks.decide_threshold(total, MIN_TOTAL_BITS):
        return Check(True, f"The states have {amount} about the concept.")
    if total.value > MIN_TOTAL_BITS:
        advice = (
            f"use {checks.format_required_data(total, MIN_TOTAL_BITS, MIN_TOTAL_BITS / 2)} contexts"
        )
        return Check(None, f"The states may say nothing about the concept: {amount}; {advice}.")
    return Check(False, f"The states say almost nothing about the concept: {amount}.")


def _check_lexeme_count(lexemes: Lexemes) -> Check | None:
    """Returns a failed or undecided check if too few lexemes are in use, and else None."""
    in_use = lexemes.mass > _MIN_MASS
    counts = [int(in_use[lexemes.values == value].sum()) for value in set(lexemes.values)]
    if min(counts) >= checks.MIN_WORD_COUNT:
        return None
    if max(counts) <= 1:
        return Check(False, f"Each value has one word in use. {_BY_CONSTRUCTION}")
    required_count, unit = checks.MIN_WORD_COUNT, "words of some value"
    if (lexemes.values < 0).all():
        required_count, unit = checks.MIN_LEXEME_COUNT, "lexemes"
    return Check(
        None,
        f"Only {min(counts)} {unit} are in use, too few to shuffle the values or to try new words; "
        f"add {required_count - min(counts)} or more.",
    )


def _check_null(pipeline: ProbePipeline) -> Check:
    concept_bits, shuffle_bits = score_shuffles(pipeline)
    if shuffle_bits:
        return checks.check_permutation_test(concept_bits, shuffle_bits, "bits held")
    text = "One lexeme has nearly all of the probability, so too few count to shuffle the values."
    return Check(None, f"{text} {_BY_CONSTRUCTION}")


def _check_new_words(method: str, held_out: Mapping[str, Estimate]) -> Check:
    if not held_out or held_out["total"].value < MIN_TOTAL_BITS:
        text = "The contexts say too little about new words to try those"
        return Check(None, f"{text}; add contexts for at least {checks.MIN_WORD_COUNT} lexemes.")
    fraction = held_out["subspace_info_share"]
    words = "half of the listed words" if method == GIVEN else "new words"  # it may have seen all
    return checks.check_generalization(
        fraction, f"The {method} subspace", *_MEASURE_AND_DATA, words
    )


def _check_given_subspace(method: str, scores: Mapping[str, Estimate]) -> Check | None:
    """Returns a failed check if a given subspace has too little information on all words.

    No words are held out for this check, so it works with a short word list too.
    """
    if method != GIVEN or scores["total"].value < MIN_TOTAL_BITS:
        return None
    fraction, subject = scores["subspace_info_share"], "The given subspace"
    check = checks.check_generalization(fraction, subject, *_MEASURE_AND_DATA, "the test contexts")
    return check if check.passed is False else None


def decide_verdict(
    pipeline: ProbePipeline, assessor: Assessor, method: str, assessment: Assessment
) -> Verdict:
    """Returns the verdict on the main `method`, given its `assessment`."""
    held_out = assessment.held_out
    if method == GIVEN and pipeline.held_out:  # it cannot be refitted, so all words count as new
        held_out = assessor.estimate_scores(assessment.result.subspace, pipeline.held_out)
    too_few_lexemes = _check_lexeme_count(pipeline.lexemes)
    return Verdict(
        {
            "task": _check_task(pipeline, assessor.forced_choice.estimate_balanced_accuracy()),
            "information": _check_information(assessment.estimates["total"]),
            "null": too_few_lexemes or _check_null(pipeline),
            "new_words": _check_given_subspace(method, assessment.estimates)
            or too_few_lexemes
            or _check_new_words(method, held_out),
        }
    )
