"""Converts detectors of earlier formats."""

from geoprobe.results.migrations import Migrations
from geoprobe.results.storage.format import Fields


def _add_input_settings(content: Fields) -> None:
    """Format 1 had no folds, and recorded a text column only if the user named it."""
    settings = content["settings"]
    text_column = settings["columns"].get("text")
    settings["text_columns"] = {"text": text_column} if text_column else {}
    settings |= {"chat_form": None, "template_fingerprint": None, "fold_count": None}


MIGRATIONS: Migrations = {1: _add_input_settings}
