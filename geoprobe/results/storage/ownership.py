"""Detects the kind of result in a directory, and which of its files geoprobe wrote."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from geoprobe.results.storage.format import Format
from geoprobe.storage.file_kinds import our_tensors
from geoprobe.studies import registry

MANIFEST = ".geoprobe.json"
"""The file that lists the SHA-256 of every other file that geoprobe wrote into a directory."""

COMPARISON, CHECKPOINT, ADAPTER = "comparison", "exported model", "exported adapter"
"""The kinds of directory that are written and never read back."""
CARD_FILE = "README.md"

# What file managers and notebooks create, and geoprobe's own bookkeeping.
_IGNORED_NAMES = re.compile(
    r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|\.ipynb_checkpoints"
    r"|\.geoprobe\.json|replaced-\d+|\..*\.partial"
)


def list_formats() -> list[Format]:
    """Returns all studies' formats. If a directory matches several, the last one wins.

    One whose main file is results.json comes first, since a user may have a file of that name.
    """
    formats = [study.result_type.FORMAT for study in registry.get_studies()]
    return sorted(formats, key=lambda each: each.file != "results.json")


def is_empty(directory: Path) -> bool:
    """Whether `directory` holds neither a result's files nor a user's."""
    return all(map(_IGNORED_NAMES.fullmatch, os.listdir(directory)))


def list_relative_paths(directory: Path) -> set[str]:
    """Returns the relative POSIX paths of all files below `directory`."""
    return {
        path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()
    }


def hash_file(path: Path) -> str:
    """Returns the file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(directory: Path, retained_hashes: Mapping[str, str]) -> None:
    """Writes the `MANIFEST` of `directory`, with the hash of each of its files.

    `retained_hashes` adds those of an earlier save's files that remain, by path.
    """
    hashes = {**retained_hashes} | {
        name: hash_file(directory / name) for name in list_relative_paths(directory)
    }
    text = json.dumps({"geoprobe_sha256": hashes}, indent=1, sort_keys=True)
    (directory / MANIFEST).write_bytes(text.encode())


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def read_manifest(directory: Path) -> dict[str, str]:
    """Returns the hashes in the `MANIFEST`, by path; empty if it is missing or damaged."""
    hashes = _read_json_object(directory / MANIFEST).get("geoprobe_sha256")
    return hashes if isinstance(hashes, dict) else {}


def _is_main_file(content: Mapping[str, Any]) -> bool:
    return {"format", "settings", "sha256"} <= content.keys()


def detect_kind(directory: Path) -> str | None:
    """Returns the name of the kind of result in `directory`; None if it holds none.

    One intact file of the result suffices. A file name does not: users have a `results.json` too.
    """
    recorded = read_manifest(directory)
    for result_format in reversed(list_formats()):
        if result_format.file in recorded or _is_main_file(
            _read_json_object(directory / result_format.file)
        ):
            return result_format.name
        arrays = (
            directory / name for name in result_format.files if os.path.isfile(directory / name)
        )
        if os.path.exists(directory / result_format.file) and any(map(our_tensors, arrays)):
            return result_format.name
    if CARD_FILE in recorded:
        return ADAPTER if "adapter_config.json" in recorded else CHECKPOINT
    return COMPARISON if f"figures/{COMPARISON}.svg" in recorded else None


def list_result_files(directory: Path) -> set[str]:
    """Returns the existing files that the result in the resolved `directory` lists as its own.

    The list is untrusted, so a path that leaves `directory`, also through a link, is dropped.
    """
    names = set(read_manifest(directory))
    for result_format in list_formats():
        content = _read_json_object(directory / result_format.file)
        # The directory may have no manifest: a copy often lacks hidden files.
        if _is_main_file(content) and isinstance(content.get("files"), list):
            names |= {result_format.file, *map(str, content["files"])}
    present = {name: directory / name for name in names if os.path.isfile(directory / name)}
    return {
        name
        for name, path in present.items()
        if directory in path.parents and path == path.resolve()
    }
