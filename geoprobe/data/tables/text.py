"""The one place where a file's bytes become lines of text, within stated limits."""

import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from geoprobe.core.errors import InputError, notify

MAX_BYTES = 4 * 2**30
MAX_LINES = 10_000_000
MAX_LINE_LENGTH = 1_000_000

NO_BREAK_SPACES = re.compile("[\u00a0\u2007\u202f]")
_UNREAD = {
    "a spreadsheet": ".xlsx .xls .xlsm .ods .numbers",
    "a Parquet or Arrow file": ".parquet .arrow .feather",
    "a file of Python objects or arrays": ".pkl .pickle .npy .npz .pt .h5 .safetensors",
    "a document": ".pdf .doc .docx .odt",
    "an archive": ".zip .tar .tgz .bz2 .xz .zst .7z",
    "a database or statistics file": ".db .sqlite .rds .rdata .sav .dta",
}


def filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each non-empty line, stripped, with its number from 1."""
    for number, line in enumerate(read_lines(path), 1):
        if line := line.strip():
            yield number, line


def with_plain_spaces(lines: Iterable[str], path: object) -> Iterator[str]:
    """Replaces the lines' no-break spaces by plain ones, with a notice.

    Text from web pages often has them, and models read them as other tokens.
    """
    replaced = 0
    for line in lines:
        if NO_BREAK_SPACES.search(line):  # those around a cell are trimmed, so are not counted
            inner = "".join(cell.strip() for cell in re.split("[\t,;]", line))
            replaced += len(NO_BREAK_SPACES.findall(inner))
            line = NO_BREAK_SPACES.sub(" ", line)
        yield line
    if replaced:
        notify(
            f"{path}: read {replaced:,} no-break spaces as plain spaces. To keep one, use JSON and "
            "write it as \\u00a0."
        )


def read_lines(path: Path, *, measure: bool = True, longest: int | None = None) -> Iterator[str]:
    """Streams a UTF-8 file, gzipped or not, as NFC lines that keep their line feed.

    `measure=False` skips the check of the file's size, for a second reading. A line of over
    `longest` characters is refused; None stands for `MAX_LINE_LENGTH`.
    """
    longest = longest or MAX_LINE_LENGTH
    try:
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "a pipe or a device"
            raise InputError(f"{path} is {kind}; give the path of a file.")
        for kind, suffixes in _UNREAD.items():
            if format_suffix(path) in suffixes.split():
                raise InputError(
                    f"{path} is {kind} ({format_suffix(path)}), which geoprobe does not read here; "
                    "give a table as CSV, TSV, JSON, JSON Lines, .parquet or .xlsx."
                )
        if measure:
            _refuse_oversized(path)
        with io.TextIOWrapper(_open(path), encoding="utf-8-sig") as text:
            for number, line in enumerate(iter(lambda: text.readline(longest + 1), ""), 1):
                if "\0" in line:
                    raise UnicodeError
                if len(line) > longest:
                    raise InputError(
                        f"{path}, line {number}: longer than the limit of {longest:,} "
                        "characters; break it into several lines."
                    )
                # Joined files keep their byte-order marks.
                yield unicodedata.normalize("NFC", line.removeprefix("\ufeff"))
    except UnicodeError:
        raise InputError(
            f"{path} is not UTF-8 text; save it again as UTF-8 (in a spreadsheet, as CSV UTF-8)."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is a damaged gzip file; download or compress it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}; check the path.") from None


def format_suffix(path: Path) -> str:
    """The suffix that names the file's format: `.conllu` for `dev.CoNLLU.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def stem(path: str | Path) -> str:
    """The file's name without its suffixes: `dev` for `data/dev.conllu.gz`."""
    return Path(str(path).removesuffix(".gz").removesuffix(".gzip")).stem


def _open(path: Path) -> gzip.GzipFile | io.BufferedReader:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _refuse_oversized(path: Path) -> None:
    """Refuses a file with too many bytes or lines.

    It counts raw bytes and line ends, which takes seconds where parsing would take minutes.
    """
    size = lines = 0
    on_disk = path.stat().st_size
    with _open(path) as stream:
        while chunk := stream.read(2**20):
            size += len(chunk)
            lines += chunk.count(b"\n") or chunk.count(b"\r")
            if max(size, on_disk) > MAX_BYTES or lines > MAX_LINES:
                raise InputError(
                    f"{path} is over the limit of {MAX_LINES:,} lines or "
                    f"{MAX_BYTES / 2**30:g} GiB of text; give a part of it."
                )
