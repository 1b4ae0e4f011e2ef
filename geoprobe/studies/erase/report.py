"""Presents an erasure as text, tables and figures, alone and in a comparison."""

__lazy_modules__ = ["geoprobe.studies.erase.figures"]  # it imports matplotlib

from collections.abc import Mapping
from typing import Any

from geoprobe.results.comparison.entry import ComparisonEntry
from geoprobe.results.rendering import terminal
from geoprobe.results.rendering.columns import Column, get_value_and_interval
from geoprobe.results.rendering.report import Report
from geoprobe.results.rendering.tables import ReportTable, build_table
from geoprobe.results.rendering.templates import format_example_lines
from geoprobe.results.verdict import format_percent_interval
from geoprobe.scores.intervals import NON_NEGATIVE, UNBOUNDED
from geoprobe.studies.erase import card
from geoprobe.studies.erase.figures import draw_figures, draw_trade_off
from geoprobe.studies.erase.result import (
    KIND_NAMES,
    MIN_PROBE_WORDS,
    PROBE_SITES,
    RANDOM,
    RESTORED_FRACTION,
    Erasure,
    NoProbeReason,
)
from geoprobe.studies.erase.rows import AddedWordsRow, TokenChange

_LEFT = Column("left", "left", "the pairs' mean absolute gap, after the edit over before", "share")
_SIGNED = Column("signed", "signed", "the same with signs; below 0 the pairs are reversed", "share")
_SIDE_EFFECT = "KL from the plain model on ordinary text, in bits a token"
_RELATED_SIDE_EFFECT = (
    "the same KL on text about the concept; it counts the intended change of answers together "
    "with any damage"
)
_OTHER_LEFT = "left, with answers that no edit was fitted to"
_KEPT = Column(
    "kept", "kept", "the signed gap left in a task to keep; of several, the least", "share"
)
_EDIT_COLUMNS = [
    _LEFT,
    _SIGNED,
    Column("side_effect", "side effect", _SIDE_EFFECT, "divergence"),
    Column("related_side_effect", "on related text", _RELATED_SIDE_EFFECT, "divergence"),
    Column("other_left", "other answers", _OTHER_LEFT, "share"),
    _KEPT,
    Column("matrices", "matrices", "", "text"),
]
_METHOD_COLUMNS = [*_EDIT_COLUMNS, *(Column(name, name, "", "text") for name in ("rank", "dose"))]
_ACCURACY = "test sentences after which the model prefers their own answer"
_PROBE = (
    "the accuracy of a linear probe at that token, at its best layer, cross-validated on cue words "
    "that the edit never saw; chance is 50%"
)
_GAP = Column("gap", "gap", "how far a pair's sentences differ in their answers' log odds, in nats")
_AUDIT_COLUMNS = [
    _GAP,
    Column("accuracy", "accuracy", _ACCURACY, "share"),
    *(Column(site, f"probe at {label}", _PROBE, "share") for site, label in PROBE_SITES.items()),
    Column("perplexity", "perplexity", "on the test part of the ordinary text", "large"),
]
_KEPT_TASK_COLUMNS = [
    _KEPT,
    Column("accuracy_before", "accuracy before", _ACCURACY, "share"),
    Column("accuracy_after", "accuracy after", _ACCURACY, "share"),
]
_NO_PROBE_EXPLANATIONS: dict[str, str] = {
    NoProbeReason.TOO_FEW_WORDS: f"the test pairs have fewer than {MIN_PROBE_WORDS} new cue words "
    "per value; give 14 or more cue words per value, which occur nowhere but as cues",
    NoProbeReason.UNKNOWN_WORDS: "the cue words of examples are not known; give pairs or a "
    "template",
    NoProbeReason.FORMAT_1: "this erasure was saved in format 1, whose probe was fitted on the "
    "edit's own training words; run erase again",
}
_MAX_CONTROL_COST_RATIO = 2  # of the random edit's side effect to the chosen one's, either way
_REACH = {
    True: "The result extends to other answers",
    False: "The result does not extend to other answers",
    None: "The result may not extend to other answers",
}
_PRINTED_SAMPLE_COUNT, _PRINTED_CHANGE_COUNT = 2, 3
_CHOSEN = "chosen"


def _format_percent(row: Mapping[str, Any], field: str) -> str:
    return format_percent_interval(*get_value_and_interval(row, field))


def _drop_unmeasured_fields(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `row` without its None scores. An interval's end stays: None means it has none."""
    return {
        k: value for k, value in row.items() if value is not None or k.endswith(("_low", "_high"))
    }


class ErasureReport(Report[Erasure]):
    """Presents an erasure."""

    def render_card(self, is_adapter: bool, license_lines: list[str]) -> str:
        """Returns the model card of an export."""
        return card.render_card(self.result, is_adapter, license_lines)

    def format_title(self) -> str:
        settings = self.result.settings
        return f"Erasing {settings['task']['name']} from {settings['model']['name']}"

    def _describe_probe(self) -> str:
        """Returns the probe's highest accuracy over layers and sites, or why there is none.

        A low accuracy is never worded as removal, since a probe fitted on more words may do better.
        """
        if skip_reason := self.result.probe["skip_reason"]:
            return (
                "Whether a probe still reads the concept is not measured: "
                f"{_NO_PROBE_EXPLANATIONS[skip_reason]}."
            )
        audit: Mapping[str, Mapping[str, Any]] = self.result.audit
        before, after = audit["before"], audit["after"]
        site = max(PROBE_SITES, key=after.__getitem__)
        verb = "still reads" if after[f"{site}_low"] > 0.5 else "may still read"
        return (
            f"A linear probe {verb} the concept: cross-validated on "
            f"{self.result.probe['word_count']:,} cue words that the edit never saw, its best "
            f"accuracy is {_format_percent(after, site)}, at {PROBE_SITES[site]} in layer "
            f"{after[f'{site}_layer']}, against {max(before[field] for field in PROBE_SITES):.0%} "
            "before the edit."
        )

    def _describe_reach(self) -> str:
        """Returns whether the chosen edit also acts on answers that it was not fitted to."""
        other = self.result.other_answers
        if other is None:
            return "The result is about the task's answers only; no others were measured."
        examples = ", ".join("/".join(row["answers"]) for row in other["rows"][:3])
        left = _format_percent(self.result.row_of(), "other_left")
        return f"{_REACH[other['is_erased']]}: with {examples}, {left} is left."

    def describe_relearning(self) -> str:
        """Returns how many steps of fine-tuning undo the chosen edit; "" if that is unmeasured."""
        relearning = self.result.relearning
        if relearning is None or relearning["steps"] == 0:
            return ""
        last = relearning["curve"][-1]
        steps = f"{last['step']} step{'s' * (last['step'] != 1)}"
        if relearning["steps"] is None:
            return (
                f"After {steps} of fine-tuning on the training pairs, the test pairs have "
                f"{last['signed']:z.0%} of their gap."
            )
        return (
            f"Fine-tuning on the training pairs brings {RESTORED_FRACTION:.0%} of the gap back "
            f"within {steps}."
        )

    def describe_added(self, row: AddedWordsRow) -> str:
        """Returns a sentence that counts the words and names the answers that training added."""
        answers = ", ".join(map("/".join, row["answers"]))
        return (
            f"To {'keep' if row['is_kept'] else 'erase'} “{row['task']}”, training added "
            f"{len(row['words']):,} words" + (f", and the answers {answers}." if answers else ".")
        )

    def format_change(self, change: TokenChange) -> str:
        """Returns a token with its probability before and after the chosen edit."""
        return f"{change['token']!r} {change['before']:.0%} → {change['after']:.0%}"

    def format_answer(self) -> str:
        erasure, row = self.result, self.result.row_of()
        budget = erasure.settings["budget"]
        excess = f", over the budget of {budget:g}" if row["side_effect"] > budget else ""
        related = (
            "not measured"
            if row["related_side_effect"] is None
            else f"{row['related_side_effect']:.3f}, which includes the intended change of answers"
        )
        kept = "".join(
            f" Of “{task['task']}”, {_format_percent(task, 'kept')} is kept."
            for task in erasure.kept
        )
        return (
            f"Erasing {erasure.concept_name} by {row['method']}, from {row['matrices']} of "
            f"{len(erasure.matrices)} matrices, leaves {_format_percent(row, 'left')} of its "
            f"effect on new {erasure.settings['holds_out']}, for a side effect of "
            f"{row['side_effect']:.3f} bits a token on ordinary text{excess}. On text about the "
            f"concept it is {related}.{kept} {self._describe_reach()} {self._describe_probe()}"
        )

    def _describe_costs(self) -> str:
        """Returns which edits exceed the budget on the test text, and how the control compares."""
        budget = self.result.settings["budget"]
        costs = {row["method"]: row["side_effect"] for row in self.result.rows}
        over_budget = [
            method for method, cost in costs.items() if method != RANDOM and cost > budget
        ]
        outcome = f"is exceeded by {' and '.join(over_budget)}" if over_budget else "is met"
        text = (
            f"Each method's edit was chosen under a budget of {budget:g} bits, which on the test "
            f"text {outcome}."
        )
        if RANDOM not in costs:
            return text
        chosen_cost = self.result.row_of()["side_effect"]
        if costs[RANDOM] > _MAX_CONTROL_COST_RATIO * chosen_cost:
            comparison = "much more than"
        elif chosen_cost > _MAX_CONTROL_COST_RATIO * costs[RANDOM]:
            comparison = "much less than"
        else:
            comparison = "about as much as"
        return f"{text} The random control costs {comparison} the chosen edit."

    def format_heading(self) -> str:
        settings = self.result.settings
        pairs, ordinary, related = (settings[k] for k in ("pairs", "ordinary_text", "related_text"))
        texts = f"{ordinary['tokens']['test']:,} tokens of {ordinary['kind']}"
        if related:
            origin = " of the test sentences" if related["kind"].startswith("sampled") else ""
            texts += f", and on {related['tokens']:,} of {related['kind']}{origin}"
        return (
            f"{settings['task']['name']} in {settings['model']['name']}: fitted on "
            f"{pairs['training']:,} pairs, chosen on {pairs['validation']:,} and measured on "
            f"{pairs['test']:,}, whose {settings['holds_out']} are new. {self._describe_costs()} "
            f"Side effects are measured on {texts}."
        )

    def format_example(self) -> list[str]:
        """Returns a test pair's base and source."""
        return format_example_lines(self.result.example)

    def build_tables(self) -> list[ReportTable]:
        erasure, chosen = self.result, self.result.row_of()
        methods = {
            row["method"] + (" (chosen)" if row["chosen"] else ""): _drop_unmeasured_fields(row)
            for row in erasure.rows
        }
        training = {k.removeprefix("seen_"): value for k, value in chosen.items() if "seen_" in k}
        splits = {"test pairs": chosen, "training pairs": training}
        audit = {when: _drop_unmeasured_fields(row) for when, row in erasure.audit.items()}
        kept = {f"{index + 1}. {row['task']}": row for index, row in enumerate(erasure.kept)}
        other_rows = erasure.other_answers["rows"] if erasure.other_answers else []
        other = {" / ".join(row["answers"]): row for row in other_rows}
        tables = [
            build_table("The methods, on the test pairs and text", _METHOD_COLUMNS, methods),
            build_table("The chosen edit", [_LEFT, _SIGNED], splits),
            build_table("The chosen edit, with other answers", [_GAP, _LEFT, _SIGNED], other),
            build_table("Before and after the chosen edit", _AUDIT_COLUMNS, audit),
            build_table("The tasks to keep, on their test pairs", _KEPT_TASK_COLUMNS, kept),
        ]
        return [table for table in tables if table.rows]

    def render_text_header(self) -> list[str]:
        opening, _ = super().render_text_header()
        return [
            opening,
            terminal.wrap_paragraph(f"{self.format_heading()} {self.result.describe_edit()}"),
        ]

    def render_text_body(self) -> list[str]:
        lines = []
        for sample in self.result.samples[:_PRINTED_SAMPLE_COUNT]:
            lines.append(f"> {terminal.flatten_text(sample['prompt'])[-100:]}")
            lines.append(f"  plain   {terminal.flatten_text(sample['plain'])[:100]}")
            lines.append(f"  erased  {terminal.flatten_text(sample['erased'])[:100]}")
        changes = ["What else changes most on text about the concept:"]
        for row in self.result.changes[:_PRINTED_CHANGE_COUNT]:
            moved = ", ".join(map(self.format_change, (row["lost"], row["gained"])))
            changes += [f"> {terminal.flatten_text(row['context'])[-98:]}", f"  {moved}"]
        sentences = [self.describe_relearning(), *map(self.describe_added, self.result.added)]
        sections = [
            terminal.wrap_paragraph(" ".join(sentences).strip()),
            "\n".join(changes) if self.result.changes else "",
            "\n".join(lines),
        ]
        return [*super().render_text_body(), *filter(None, sections)]

    def draw_figures(self) -> dict[str, Any]:
        return draw_figures(self.result)

    def list_compared_methods(self) -> list[str]:
        return [_CHOSEN, *self.result.settings["methods"]]

    def build_comparison_entry(self, method: str) -> ComparisonEntry:
        row = _drop_unmeasured_fields(self.result.row_of(None if method == _CHOSEN else method))
        method = row["method"]
        estimates = {
            field: self.result.pairing.get_estimate(f"{method}/{field}", row[field], bounds)
            for field, bounds in (("left", NON_NEGATIVE), ("signed", UNBOUNDED))
        }
        subspaces = {
            f"layer {place.layer}, {KIND_NAMES[place.kind]}": subspace
            for place, subspace in self.result.edits[method].subspaces.items()
        }
        curve = list(map(dict, self.result.get_trials(method)))
        return ComparisonEntry(row, _EDIT_COLUMNS, estimates, curve, subspaces, list(subspaces))

    @classmethod
    def draw_comparison(
        cls, results: Mapping[str, Erasure], entries: Mapping[str, ComparisonEntry]
    ) -> Any:
        curves = {name: entry.curve for name, entry in entries.items()}
        return draw_trade_off("The edits that were tried, on validation", curves)[0]
