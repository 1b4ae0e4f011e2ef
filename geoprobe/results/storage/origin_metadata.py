"""Converts an `Origin` to and from the metadata of a subspace's or a vector's file."""

import re
from collections.abc import Mapping
from typing import Any

from geoprobe.core.errors import InputError
from geoprobe.core.origin import Origin

_KEYS = {
    "region": "region",
    "model": "model",
    "fingerprint": "model_fingerprint",
    "model_type": "model_type",
    "model_layers": "model_layers",
    "opening_length": "opening_length",
}
_INTEGER_FIELDS = ("model_layers", "opening_length")


def encode_origin(origin: Origin) -> dict[str, str]:
    """Returns the site of `origin` and its other known fields, as file metadata."""
    fields = {key: getattr(origin, field) for field, key in _KEYS.items()} | {"site": origin.site}
    return {key: str(value) for key, value in fields.items() if value is not None}


def decode_origin(metadata: Mapping[str, str]) -> Origin | None:
    """Returns the origin that `metadata` records; None if it names no site."""
    if "site" not in metadata:
        return None
    site = re.fullmatch(r"final|layer (\d+)", metadata["site"])
    if not site:
        raise InputError(f"Its site {metadata['site']!r} is neither 'final' nor 'layer N'.")
    fields: dict[str, Any] = {field: metadata.get(key) for field, key in _KEYS.items()}
    for field in _INTEGER_FIELDS:
        if fields[field] is None:
            continue
        if not fields[field].isdecimal():
            raise InputError(f"Its {field} {fields[field]!r:.40} is not a whole number.")
        fields[field] = int(fields[field])
    return Origin(layer=int(site[1]) if site[1] else None, **fields)
