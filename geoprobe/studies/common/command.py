"""The steps of `geoprobe STUDY` that a study may override, and the flags that load a model."""

import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from geoprobe.core.errors import InputError
from geoprobe.models.checkpoint import IN_MEMORY
from geoprobe.models.loading import load_model
from geoprobe.models.model import Model
from geoprobe.results.record import Record
from geoprobe.studies.common.option_types import BOOLEAN, STRING
from geoprobe.studies.common.options import Flags, FlagValues, NotRepeatableError, Option, flag


def _repeat_model(result: Record, name: str) -> FlagValues:
    identity = result.model_identity
    if identity["name"].endswith(IN_MEMORY):
        raise NotRepeatableError
    template_options = identity.get("template_options")
    return {
        "model": identity["name"],
        "revision": identity["revision"],
        "dtype": identity["dtype"],
        "opening": identity["opening"],
        "template_options": json.dumps(template_options) if template_options else None,
    }


def create_model_flags(default_model: str | None) -> dict[str, Option]:
    """Returns the flags that `open_model` and `reopen_model` read."""
    return {
        "model": flag(default_model, STRING, "A hub name or a directory.", repeat=_repeat_model),
        "revision": flag(None, STRING, "The model's commit, tag or branch on the hub."),
        "dtype": flag(None, STRING, "The weights' type: float32 or bfloat16."),
        "opening": flag(None, STRING, "The text that starts every context; by default the BOS."),
        "shard": flag(None, BOOLEAN, "Split the weights over the devices."),
        "template_options": flag(None, STRING, "The chat template's variables, as a JSON object."),
    }


def _parse_template_options(flags: Flags) -> dict[str, Any]:
    try:
        return {**json.loads(flags.template_options or "{}")}
    except (TypeError, ValueError, RecursionError):
        raise InputError(
            "--template-options takes a JSON object, such as '{\"enable_thinking\": true}', "
            f"not {flags.template_options!r:.60}."
        ) from None


def open_model(flags: Flags, name: str) -> Model:
    """Loads the model `name`, with the other model flags' values."""
    return load_model(
        name,
        revision=flags.revision,
        dtype=flags.dtype or "float32",
        opening=flags.opening,
        shard=flags.shard,
        template_options=_parse_template_options(flags),
    )


def reopen_model(flags: Flags, result: Record) -> Model:
    """Loads the model that a saved `result` records. A model flag that was given overrides that."""
    identity = result.model_identity
    name = flags.model if "model" in flags.given else None
    if not name and identity["name"].endswith(IN_MEMORY):
        raise InputError(
            f"The {result.FORMAT.name}'s model was in memory; save it with its tokenizer, and pass "
            "--model."
        )
    return load_model(
        name or identity["name"],
        revision=flags.revision or (None if name else identity["revision"]),
        dtype=flags.dtype or identity["dtype"],
        opening=identity["opening"] if flags.opening is None else flags.opening,
        shard=flags.shard,
        template_options=identity.get("template_options", {}) | _parse_template_options(flags),
    )


class Command:
    """What a study's command does beyond its options. `cli/study.py` calls the methods in order.

    The docstring of a subclass is the command's `--help`.

    Attributes:
        FLAGS: The flags that are no argument of the study's Python function.
    """

    DEFAULT_MODEL = "openai-community/gpt2"
    FLAGS: ClassVar[Mapping[str, Option]] = {}

    def __init__(self, flags: Flags) -> None:
        self.flags = flags

    def load_saved(self) -> tuple[Any, Model] | None:
        """Returns a saved result and its model, if the flags ask only to export that."""
        return None

    def check(self, options: Any) -> None:
        """Refuses flags that would fail after the work. The model is not loaded yet."""

    def load_model(self) -> Model:
        """Loads the model to study."""
        return open_model(self.flags, self.flags.model)

    def run(self, execute: Callable[[Model, Any], Any], model: Model, options: Any) -> Any:
        """Returns the study's result, which `execute(model, options)` computes."""
        return execute(model, options)

    def format_result(self, result: Any) -> str:
        """Returns the text to print."""
        return str(result)

    def export(self, result: Any, model: Model) -> None:
        """Writes what the flags ask for beside the saved result."""
