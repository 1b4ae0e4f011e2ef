"""Writes and reads what all saved results share: version, verdict, pairing, files and checksum."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from geoprobe.core.errors import InputError
from geoprobe.results.migrations import Migrations, migrate
from geoprobe.results.pairing import Pairing
from geoprobe.results.record import Record
from geoprobe.results.storage.directories import write_files
from geoprobe.results.storage.format import Fields, compute_checksum
from geoprobe.results.storage.ownership import list_relative_paths
from geoprobe.results.verdict import Verdict
from geoprobe.storage.tensors import check_format


def _write_json(directory: Path, name: str, content: Any) -> None:
    text = json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False)
    # A file name that is not UTF-8 has lone surrogates, whose escapes JSON reads back.
    write_files(directory, {name: text.encode(errors="backslashreplace")})


def _read_json(path: Path, kind: str) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(
            f"{path.parent} is no whole saved {kind}: it has no {path.name}."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}); make the {kind} again.") from error


def _compute_checksum(content: Fields, side_files: Fields) -> str:
    return compute_checksum([content, *side_files.values()] if side_files else content)


def write_record(record: Record, directory: Path, views: Mapping[str, bytes]) -> None:
    """Fills a new `directory` with `record` and its `views`, files that are never read back."""
    result_format = record.FORMAT
    write_files(directory, views)
    fields = vars(record) | {"verdict": record.verdict.encode()} | record.encode(directory)
    side_files = {key: fields[key] for key in result_format.apart}
    for key, value in side_files.items():
        _write_json(directory, f"{key}.json", value)
    content = {"format": result_format.version} | {key: fields[key] for key in result_format.keys}
    content["pairing"] = record.pairing.write(directory)
    content["files"] = sorted(list_relative_paths(directory))
    _write_json(
        directory, result_format.file, content | {"sha256": _compute_checksum(content, side_files)}
    )


def read_fields(record_type: type[Record], directory: Path, migrations: Migrations) -> Fields:
    """Reads, checks and decodes the fields that `write_record` stored, in any release."""
    result_format = record_type.FORMAT
    content = _read_json(directory / result_format.file, result_format.name)
    version = content.get("format") if isinstance(content, dict) else False
    check_format(directory / result_format.file, version, result_format.version)
    side_files = {
        key: _read_json(directory / f"{key}.json", result_format.name)
        for key in result_format.apart
    }
    if content.pop("sha256", None) != _compute_checksum(content, side_files):
        names = " or ".join(
            [str(directory / result_format.file), *(f"{key}.json" for key in side_files)]
        )
        raise InputError(f"{names} is damaged or was edited; make the {result_format.name} again.")
    content |= side_files
    migrate(content, result_format, migrations)
    fields = content | {"pairing": Pairing.read(directory, content["pairing"])}
    if "verdict" in result_format.keys:
        fields["verdict"] = Verdict.decode(content["verdict"])
    return fields | record_type.decode(directory, content)
