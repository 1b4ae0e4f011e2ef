"""Where a subspace or a vector was found, and so where it may act."""

import dataclasses
from typing import Any, NotRequired, TypedDict

from geoprobe.core.checks import as_count


def count_unedited_tokens(opening_length: int | None) -> int:
    """Returns the number of leading tokens that an edit skips: the opening's, and at least 1.

    The opening is the prefix of every context. The first token is skipped because it is the
    attention sink, and its state is far larger than any that a fit has seen.
    """
    return max(opening_length or 0, 1)


def parse_site(layer: Any) -> int | None:
    """Validates `layer`, and returns the block's index, or None for "final"."""
    return None if isinstance(layer, str) and layer == "final" else as_count(layer, "layer", 0)


class ModelIdentity(TypedDict):
    """A result's `settings["model"]`. What was not recorded is None."""

    name: str
    revision: str | None
    fingerprint: str
    dtype: str
    model_type: str | None
    layers: int | None
    opening: str | None
    opening_length: int | None
    template_options: NotRequired[dict[str, Any]]  # absent if there are none


@dataclasses.dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a subspace was found. What is not known of the model is None.

    Attributes:
        layer: The block whose output it splits; None for the final state.
        region: The name of a trace's region; None for the last token of a `probe`.
        model: The model's name.
        fingerprint: The hash of that model's files.
        model_type: transformers' name for its architecture, such as "llama".
        model_layers: The number of its blocks.
        opening_length: The number of tokens that started every context.
    """

    layer: int | None
    region: str | None = None
    model: str | None = None
    fingerprint: str | None = None
    model_type: str | None = None
    model_layers: int | None = None
    opening_length: int | None = None

    @classmethod
    def from_identity(
        cls, identity: ModelIdentity, layer: int | None, region: str | None = None
    ) -> "Origin":
        """Returns the origin at `layer` and `region` of the model `identity`."""
        return cls(
            layer=layer,
            region=region,
            model=identity["name"],
            fingerprint=identity["fingerprint"],
            model_type=identity["model_type"],
            model_layers=identity["layers"],
            opening_length=identity["opening_length"],
        )

    @property
    def site(self) -> str:
        """The layer as text, such as "layer 3" or "final"."""
        return "final" if self.layer is None else f"layer {self.layer}"
