"""Read new texts with a saved detector: each text's value and probability, and its tokens' scores.

The table goes to standard output, unless --out names a file.

Examples:
  geoprobe score --detector runs/detector --texts new.txt --out scores.csv
  geoprobe score --detector runs/detector --texts new.csv --page scores.html
  geoprobe score --detector runs/detector --text "What a film."
"""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from absl import flags as absl_flags

from geoprobe.cli import common_flags, compilations
from geoprobe.core.display import visible
from geoprobe.core.errors import InputError, notify
from geoprobe.core.progress import Delayed, print_message
from geoprobe.data.labelled.loading import Content, last_turn
from geoprobe.data.tables.columns import Columns, as_columns
from geoprobe.data.tables.contents import stream_contents
from geoprobe.results.rendering.spreadsheet import write_rows
from geoprobe.storage.destination import check_file, writing
from geoprobe.storage.file_kinds import FileKind, first_bytes
from geoprobe.studies.common.command import reopen_model
from geoprobe.studies.common.option_types import BOOLEAN, COLUMNS, STRING, parse_columns
from geoprobe.studies.common.options import Flags, Option, flag
from geoprobe.studies.detect.result import load_detector
from geoprobe.studies.detect.scoring import MAX_SHOWN_TEXTS, ScoredTexts

_TABLE = FileKind(
    "table of scores",
    (".csv",),
    lambda file: first_bytes(file).startswith(
        "\ufeffrow,id,text,value,probability,score,".encode()
    ),
)
_PAGE = FileKind(
    "page of scores", (".html",), lambda file: b"<title>Scored texts<" in first_bytes(file, 1024)
)
_FLAGS = {
    "detector": flag(None, STRING, "The directory of a saved detector."),
    "texts": flag(None, STRING, "A file with one text a line, or a table of texts."),
    "text": flag(None, Option("multi_string"), "Or a text itself; the flag may be repeated."),
    "columns": flag(None, COLUMNS, "Your columns' names for ours, as in text=review."),
    "out": flag(None, STRING, "Write the table to this .csv file."),
    "page": flag(None, STRING, f"Show the first {MAX_SHOWN_TEXTS} in this .html file."),
    "overwrite": flag(False, BOOLEAN, "Replace an earlier table or page of scores."),
}


def define_flags(values: absl_flags.FlagValues) -> None:
    """Defines the flags of `geoprobe score`."""
    common_flags.define_flags(values, _FLAGS)
    common_flags.define_model_flags(values, None, "Where the detector's model is, if it has moved.")


def read_texts(flags: Flags, fitted_columns: Columns) -> Iterator[tuple[dict[str, Any], Content]]:
    """Yields `({"row": ..., "id": ...}, content)` for each text or chat of `--texts` or `--text`.

    `fitted_columns` are the detector's own, and apply unless `--columns` names others. Rows count
    from 1. Blank ones are skipped with a notice, and it is an error if all are blank.
    """
    columns = as_columns(parse_columns(flags.columns))
    if flags.texts:
        rows = stream_contents(flags.texts, columns, fitted_columns)
    else:
        rows = stream_contents([{"text": text} for text in flags.text], columns)
    row_count = blank_count = 0
    for row_count, (row, content) in enumerate(rows, 1):
        if last_turn(content).strip():
            yield {"row": row_count, "id": str(row.cell("id"))}, content
        else:
            blank_count += 1
    if blank_count == row_count:
        raise InputError(f"{flags.texts or '--text'} holds no text.")
    if blank_count:
        notify(f"Left out {blank_count:,} of {row_count:,} rows, which have no text.")


@contextlib.contextmanager
def _open_table(flags: Flags) -> Iterator[TextIO]:
    """Opens the stream for the table of scores: the file `--out`, or else standard output.

    The file appears only once it is complete.
    """
    if flags.out is None:
        yield sys.stdout
        return
    with (
        writing(flags.out, _TABLE, flags.overwrite) as temporary_path,
        temporary_path.open(
            "w", encoding="utf-8-sig", errors="backslashreplace", newline=""
        ) as file,
    ):
        yield file


def _escape_control_characters(rows: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for row in rows:
        yield {visible(k): visible(v) if isinstance(v, str) else v for k, v in row.items()}


def main(flags: Flags) -> None:
    """Scores the texts as they are read."""
    if not flags.detector or bool(flags.texts) == bool(flags.text):
        raise InputError("score needs --detector, and either --texts or --text; see --help.")
    for path, kind in ((flags.out, _TABLE), (flags.page, _PAGE)):
        if path is not None:
            check_file(path, kind, flags.overwrite)
    detector = load_detector(flags.detector)
    texts = read_texts(flags, detector.settings["text_columns"])
    identifiers, contents = itertools.tee(itertools.chain([next(texts)], texts))
    compilations.enable_cache()
    model = reopen_model(flags, detector)
    scored = detector.stream(model, (content for _, content in contents))
    shown = ScoredTexts()

    def generate_rows() -> Iterator[dict[str, Any]]:
        with_progress = Delayed(scored, "Scored", bar_format="{desc}: {n:,} texts in {elapsed}")
        for scored_text, (cells, _) in zip(with_progress, identifiers, strict=True):
            if len(shown) < MAX_SHOWN_TEXTS:
                shown.append(scored_text)
            yield cells | scored_text.to_row()

    with _open_table(flags) as file:
        rows = generate_rows()
        write_rows(file, _escape_control_characters(rows) if file.isatty() else rows)
    if flags.page is not None:
        with writing(flags.page, _PAGE, flags.overwrite) as temporary_path:
            temporary_path.write_bytes(shown.to_html().encode(errors="backslashreplace"))
    if written := [path for path in (flags.out, flags.page) if path]:
        print_message(f"Wrote {' and '.join(written)}.")
