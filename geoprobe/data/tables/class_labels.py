"""Replaces the integer ids in the `ClassLabel` columns of Hugging Face datasets by their names."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

ClassNames = Mapping[str, Sequence[str]]
"""Maps each `ClassLabel` column to the names of its classes, in the order of their ids."""


def get_class_names(table: Any) -> ClassNames:
    """Returns the class names of a dataset, or of an Arrow table that `datasets` wrote."""
    if isinstance(features := getattr(table, "features", None), Mapping):
        names = {column: getattr(feature, "names", None) for column, feature in features.items()}
    else:
        metadata = getattr(getattr(table, "schema", None), "metadata", None) or {}
        try:
            features = json.loads(metadata[b"huggingface"])["info"]["features"].items()
        except (KeyError, TypeError, ValueError, AttributeError):
            return {}
        names = {key: item.get("names") for key, item in features if isinstance(item, dict)}
    return {column: classes for column, classes in names.items() if isinstance(classes, list)}


def decode_class_labels(rows: list[Any], class_names: ClassNames) -> list[Any]:
    """Replaces ids by names in `rows`, in place. The id -1, of an unlabelled row, becomes None."""
    for column, names in class_names.items():
        names_by_id = {-1: None, **dict(enumerate(names))}
        for row in rows:
            if isinstance(row.get(column), int):
                row[column] = names_by_id.get(row[column], row[column])
    return rows
