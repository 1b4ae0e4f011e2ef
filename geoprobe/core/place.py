"""The places in a model at which an activation can be read or edited."""

import dataclasses
import enum
import functools
import numbers
from typing import Any

from geoprobe.core.errors import InputError


class Kind(enum.StrEnum):
    """The kinds of activation. Within a block, no kind depends on one that is listed after it."""

    KEY = "key"  # of each group of heads; normed if the family does that, and not rotated
    VALUE = "value"
    QUERY = "query"  # of each head, likewise
    GATE = "gate"  # on each head's output, in families that have one; before its squashing
    ATTENTION = "attention"  # the weights, after the softmax
    HEAD = "head"  # each head's output, before the output projection
    ATTENTION_OUT = "attention_out"  # that projection's output, before any norm
    ROUTER = "router"  # a token's weights on the experts, which are 0 for all but its chosen ones
    NEURONS = "neurons"  # the input of the MLP's last matrix
    MLP_OUT = "mlp_out"  # that matrix's output, before any norm
    MLP = "mlp"  # all that the MLP adds to the stream
    STREAM = "stream"  # the block's output, never normed
    FINAL = "final"  # the normed state that the output embedding multiplies


_ORDER = {kind: index for index, kind in enumerate(Kind)}
_AFTER_ALL_LAYERS = 2**31 - 1


@functools.total_ordering
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Place:
    """One kind of activation in one block, counted from 0. Places sort as the model runs them.

    `Place(3)` is the stream after block 3, `Place(-1)` the embedding, and `Place("final")` the
    normed last state. docs/forward.md lists the kinds and their shapes.

    >>> sorted([Place("final"), Place(3), Place(3, "head")])
    [Place(3, 'head'), Place(3), Place('final')]
    """

    layer: int
    kind: Kind

    def __init__(self, layer: int | str, kind: str = Kind.STREAM) -> None:
        if isinstance(layer, str) and (layer, kind) == (Kind.FINAL, Kind.STREAM):
            layer, kind = _AFTER_ALL_LAYERS, Kind.FINAL
        elif not isinstance(kind, str) or kind not in _ORDER or kind == Kind.FINAL:
            kinds = ", ".join(list(Kind)[:-1])
            raise InputError(f"There is no place of the kind {kind!r:.40}; choose from {kinds}.")
        elif not _is_layer(layer, lowest=-1 if kind == Kind.STREAM else 0):
            raise InputError(
                f"Place({layer!r:.40}, {str(kind)!r}) names no layer; give a block from 0, or "
                'for the stream also -1 or "final".'
            )
        vars(self).update(layer=int(layer), kind=Kind(kind))

    @classmethod
    def of(cls, layer: int | None) -> "Place":
        """The place that the public argument `layer` names, where None is the final state."""
        return FINAL if layer is None else cls(layer)

    @property
    def is_stream(self) -> bool:
        """Whether the place lies between blocks, so that the model can be run again from it."""
        return self.kind in (Kind.STREAM, Kind.FINAL)

    @property
    def stream_before(self) -> "Place":
        """The place itself if it lies between blocks, and otherwise the input of its block.

        That is the latest place from which the model can be run again to this one.
        """
        return self if self.is_stream else Place(self.layer - 1)

    def __lt__(self, other: "Place") -> bool:
        return (self.layer, _ORDER[self.kind]) < (other.layer, _ORDER[other.kind])

    def __repr__(self) -> str:
        if self.is_stream:
            return "Place('final')" if self == FINAL else f"Place({self.layer})"
        return f"Place({self.layer}, {self.kind.value!r})"

    def __str__(self) -> str:
        if self in (EMBEDDING, FINAL):
            return "the final state" if self == FINAL else "the embedding"
        return f"layer {self.layer}" if self.is_stream else repr(self)


def _is_layer(layer: Any, lowest: int) -> bool:
    is_integer = isinstance(layer, int | numbers.Integral) and not isinstance(layer, bool)
    return is_integer and layer >= lowest


EMBEDDING = Place(-1)
"""The stream before the first block."""
FINAL = Place("final")
"""The final state, which comes after the last block of any model."""
