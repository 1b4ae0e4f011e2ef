"""The model card of an export: the edit and its audit, in Markdown."""

import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from geoprobe.core.display import visible
from geoprobe.results.rendering.tables import ReportTable, attach_legends
from geoprobe.studies.erase.result import TRAINED, Erasure
from geoprobe.studies.erase.rows import BestEditRow


def _escape_markdown(text: str) -> str:
    """Puts `text` on one line, and escapes every character that is Markdown or HTML syntax."""
    return re.sub(r"[\\`*_\[\]<>|&$~#@]|:(?=//)", r"\\\g<0>", " ".join(visible(text).split()))


def _render_table(table: ReportTable, legend: list[tuple[str, str]]) -> str:
    grid = [["", *(column.label for column in table.columns)]]
    grid += [[name, *map(" ".join, cells)] for name, cells in table.rows]
    lines = [f"| {' | '.join(map(_escape_markdown, row))} |" for row in grid]
    lines.insert(1, "|---" + "|--:" * len(table.columns) + "|")
    meanings = " ".join(f"*{labels}*: {meaning}." for labels, meaning in legend)
    return "\n".join([f"### {table.title}", "", *lines, "", meanings]).strip()


def _describe_change(row: BestEditRow) -> str:
    if row["method"] == TRAINED:
        return f"gains a trained update of rank {row['rank']}, scaled by {row['dose']:g}"
    return (
        f"becomes (I − {row['dose']:g} · write readᵀ) W, which takes a subspace of rank "
        f"{row['rank']} out of its output"
    )


def render_card(erasure: Erasure, is_adapter: bool, license_lines: Sequence[str] = ()) -> str:
    """Returns an export's model card as Markdown, with `license_lines` in its YAML front matter.

    The card has none of the user's sentences, and of a local model's path only the last name.
    """
    model, row = erasure.settings["model"], erasure.row_of()
    name = model["name"] if model["revision"] else Path(model["name"]).name or "the source model"
    public_settings = erasure.settings | {"model": model | {"name": name}}
    report: Any = dataclasses.replace(erasure, settings=public_settings).create_report()
    front_matter = [f"library_name: {'peft' if is_adapter else 'transformers'}", *license_lines]
    if model["revision"]:
        front_matter.append(f"base_model: {json.dumps(name)}")
    front_matter.append("tags: [geoprobe, concept-erasure]")
    kind = "A LoRA adapter for" if is_adapter else "An edited copy of"
    revision = f" at revision {model['revision']}" if model["revision"] else ""
    paragraphs = [
        "\n".join(["---", *front_matter, "---"]),
        f"# {_escape_markdown(name)}, edited against {_escape_markdown(erasure.concept_name)}",
        f"{kind} {_escape_markdown(name)}{revision}, made with geoprobe "
        f"{erasure.settings['versions']['geoprobe']}. The licence of that model applies.",
        "## The edit",
        f"{erasure.describe_edit()} Each of these matrices W {_describe_change(row)}. All other "
        "weights are unchanged.",
        "## The audit",
        f"**Verdict: {erasure.verdict.headline}.** {_escape_markdown(report.format_answer())}",
        "\n".join(f"- {_escape_markdown(check.text)}" for check in erasure.verdict.checks.values()),
        f"{_escape_markdown(report.format_heading())} Intervals are 95%.",
        *(_render_table(table, legend) for table, legend in attach_legends(report.build_tables())),
        "## Limits",
        "The audit covers this task's pairs and a small sample of text. It measures whether the "
        "model acts on the concept, not whether it represents it. The concept may act in "
        "other wordings. "
        + (report.describe_relearning() or "Fine-tuning may restore its effect."),
    ]
    return "\n\n".join(paragraphs) + "\n"
