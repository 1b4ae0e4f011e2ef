"""The declaration of a result's stored format."""

import json
from typing import Any, NamedTuple

import numpy as np

from geoprobe.storage.tensors import digest

Fields = dict[str, Any]


class Format(NamedTuple):
    """How one kind of result is stored in a directory.

    Fields are named one by one, so that a new field of a class does not change the format.

    Attributes:
        name: The kind's name in messages.
        version: The format that is written. Earlier ones are read too.
        file: The main JSON file, by which a directory's kind is known.
        keys: That file's keys between `format` and `pairing`. A key holds the result's field of
            that name, unless the result's `encode` gives another value for it.
        apart: Fields that get a file FIELD.json, which the main file's checksum covers.
        files: The other files that the kind may write, beside its report, tables and figures.
    """

    name: str
    version: int
    file: str
    keys: tuple[str, ...]
    files: tuple[str, ...] = ()
    apart: tuple[str, ...] = ()


def compute_checksum(content: Any) -> str:
    """Returns a hash of JSON data, independent of key order and whitespace."""
    return digest({"": np.frombuffer(json.dumps(content, sort_keys=True).encode(), np.uint8)})
