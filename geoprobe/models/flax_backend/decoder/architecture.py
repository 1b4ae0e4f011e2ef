"""The decoder's own description of a model. A family makes one from a foreign configuration."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import numpy as np

from geoprobe.core.place import Kind

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


class Experts(NamedTuple):
    """A mixture of `count` gated MLPs, each `inner` wide, of which a token takes `active` ones.

    Attributes:
        normalised: Whether the weights of a token's experts are scaled to add up to 1.
        beside_dense: Whether the block also has a plain MLP, as in Gemma 4. The outputs of the
            MLP and of the mixture are then normed separately.
    """

    count: int  # type: ignore[assignment]
    active: int
    inner: int
    normalised: bool
    beside_dense: bool = False


class Recurrence(NamedTuple):
    """The sizes of a recurrent layer, which has the gated delta rule in place of attention.

    Attributes:
        key_size: The size of a query and of a key. The block has `groups` of each.
        taps: How many tokens the convolution before the recurrence spans.
    """

    key_size: int
    taps: int


class SharedKeys(NamedTuple):
    """Marks a block that `gives` its keys and values to later blocks, or takes an earlier one's.

    The shared keys and values travel beside the residual stream, in an array called the luggage
    (see `Architecture.luggage`). They fill its columns from `column` on.
    """

    gives: bool
    column: int


class Units(NamedTuple):
    """An activation that is `number` vectors of one `size`, side by side."""

    number: int
    size: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockShape:
    """What a block's compiled code depends on. Blocks of one shape share that code.

    Attributes:
        inner: The width of the MLP's hidden layer.
        gated: Whether the MLP multiplies its activation by a second projection.
        parallel: Whether the MLP reads the block's input, beside attention and not after it.
        input_norms: Whether attention's and the MLP's inputs are normed.
        output_norms: Whether attention's and the MLP's outputs are normed.
        head_norms: Whether queries and keys are normed head by head, or over all heads together.
        interleaved: Whether rotary positions turn neighbouring coordinates together.
        attention_cap: Attention's scores are squashed to within this by a tanh.
        gated_heads: Whether a projection of the block's input gates each head's output.
        value_norm: Whether the values are normed head by head, with no scale.
        values_from_keys: Whether one projection gives both the keys and the values.
        layer_input: The width of the extra token embedding that this block takes; 0 for none.
        scaled_output: Whether the block ends by multiplying the stream by a number.
    """

    width: int
    heads: int
    groups: int
    head_size: int
    inner: int
    activation: str
    norm: Literal["layer", "rms"]
    epsilon: float
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    gated: bool = False
    parallel: bool = False
    input_norms: bool = True
    output_norms: bool = False
    head_norms: Literal["each", "together", None] = None
    interleaved: bool = False
    attention_cap: float | None = None
    gated_heads: bool = False
    value_norm: bool = False
    values_from_keys: bool = False
    layer_input: int = 0
    scaled_output: bool = False
    experts: Experts | None = None
    recurrence: Recurrence | None = None
    shared: SharedKeys | None = None

    @property
    def has_dense_mlp(self) -> bool:
        """Whether the block has a plain MLP, alone or beside experts."""
        return not self.experts or self.experts.beside_dense

    @property
    def takes_keys(self) -> bool:
        """Whether the block reuses an earlier block's keys and values."""
        return self.shared is not None and not self.shared.gives

    @property
    def head_inputs(self) -> dict[Kind, Units]:
        """The number and size of a token's queries, keys and values, and of its gates if any.

        In a recurrent layer these come before the convolution, and each value ends in two more
        numbers: how strongly it is written, and how fast the memory fades.
        """
        heads = Units(self.heads, self.head_size)
        groups = Units(self.groups, self.head_size)
        inputs = {Kind.QUERY: heads, Kind.KEY: groups, Kind.VALUE: groups}
        if self.recurrence:
            keys = Units(self.groups, self.recurrence.key_size)
            inputs = {
                Kind.QUERY: keys,
                Kind.KEY: keys,
                Kind.VALUE: Units(self.heads, heads.size + 2),
            }
        if self.gated_heads:
            inputs[Kind.GATE] = heads
        return inputs

    @property
    def projected(self) -> int:
        """The output width of `qkv`, the one matrix that gives all the heads' inputs."""
        widths = {kind: units.number * units.size for kind, units in self.head_inputs.items()}
        # Shared keys and values need no columns, nor do values that come from the keys.
        unprojected = 2 if self.takes_keys else int(self.values_from_keys)
        return sum(widths.values()) - unprojected * widths[Kind.KEY]

    @property
    def convolved(self) -> int:
        """The width of a recurrence's queries, keys and values together."""
        assert self.recurrence
        return 2 * self.groups * self.recurrence.key_size + self.heads * self.head_size

    def cache_bytes(self, itemsize: int) -> int:
        """The bytes that one token takes in this block's cache.

        Attention keeps its keys and values, at `itemsize` bytes a number. A recurrent layer keeps a
        record in float32, which `recurrence.py` describes.
        """
        if self.recurrence:
            keys = self.groups * self.recurrence.key_size
            return 4 * (self.convolved + keys + self.heads * (self.head_size + 1))
        return 2 * itemsize * self.groups * self.head_size

    @property
    def parameters(self) -> int:
        """The number of entries in one block's matrices."""
        attention = self.projected + self.heads * self.head_size
        mlp_matrices = 3 if self.gated else 2
        dense = mlp_matrices * self.inner if self.has_dense_mlp else 0
        experts = 3 * self.experts.count * self.experts.inner if self.experts else 0
        return self.width * (attention + dense + experts + 2 * self.layer_input)

    def token_bytes(self, slots: int) -> int:
        """Estimates the bytes of one token's activations in this block, if it sees `slots` tokens.

        A backward pass keeps about as much.
        """
        mlp = 4 * self.inner if self.has_dense_mlp else 0
        experts = 6 * self.experts.active * self.width if self.experts else 0
        tables = 8 if self.recurrence else 2
        return 4 * (12 * self.width + mlp + experts + tables * self.heads * slots)

    def lacks(self, kind: Kind) -> str | None:
        """Why the block has no place of this kind, as words to follow "layer 3"; None if it has."""
        if self.recurrence and kind in (Kind.QUERY, Kind.KEY, Kind.VALUE, Kind.ATTENTION):
            return 'is a recurrent layer, without attention; its "head" and "gate" are places'
        if kind == Kind.NEURONS and not self.has_dense_mlp:
            return 'is a mixture, whose neurons differ by token; its "router" and "mlp" are places'
        if kind == Kind.ROUTER and not self.experts:
            return "has no experts"
        if kind == Kind.GATE and not self.gated_heads:
            return "has no gate on its heads"
        return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerOptions:
    """The settings that may differ from block to block.

    All but `shape` are passed as arrays, so other values need no new compilation.

    Attributes:
        scale: Multiplies attention's scores.
        frequencies: Radians a position, for each rotated pair of a head's coordinates.
        gain: Multiplies the rotated coordinates of queries and keys.
        reach: How many positions attention sees, its own included; None for all.
        query_growth: With (β, n), a query at position p is scaled by 1 + β log(1 + ⌊p / n⌋).
        shape: This block's shape, if it differs from the architecture's `block`.
    """

    scale: float
    frequencies: tuple[float, ...] = ()
    gain: float = 1.0
    reach: int | None = None
    query_growth: tuple[float, int] = (0.0, 1)
    shape: BlockShape | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        """The options as the arrays that a `Block` holds."""
        return {
            "scales": np.array([self.scale, self.gain, *self.query_growth], np.float32),
            "frequencies": np.array(self.frequencies, np.float32),
            "reach": np.array(self.reach or np.iinfo(np.int32).max, np.int32),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """The description of a whole model: its blocks, embeddings and output layer.

    Attributes:
        block: The shape of every layer that has none of its own.
        window: The most tokens in a sequence.
        tied: Whether a checkpoint may store one matrix for the input and the output embedding.
        output_bias: Whether the logits have a bias.
        logit_cap: The logits are squashed to within this by a tanh, so they are not affine.
    """

    block: BlockShape
    layers: tuple[LayerOptions, ...]
    vocabulary: int
    window: int
    tied: bool
    learned_positions: bool = False
    embedding_scale: float = 1.0
    output_bias: bool = False
    logit_cap: float | None = None

    @functools.cached_property
    def shapes(self) -> tuple[BlockShape, ...]:
        """The `BlockShape` of each layer."""
        return tuple(layer.shape or self.block for layer in self.layers)

    @functools.cached_property
    def luggage(self) -> int:
        """The width of the luggage, an array that travels beside the residual stream.

        Its first column has each token's id, for blocks that take an embedding of their own. The
        others have the keys and values that blocks share. The width is 0 if no block needs either.
        """
        ends = [s.shared.column + 2 * s.groups * s.head_size for s in self.shapes if s.shared]
        return max(ends, default=int(self.block.layer_input > 0))

    def with_shapes(self, shapes: list[BlockShape]) -> "Architecture":
        """A copy of the architecture in which layer i has the shape `shapes[i]`."""
        pairs = zip(self.layers, shapes, strict=True)
        layers = tuple(dataclasses.replace(layer, shape=shape) for layer, shape in pairs)
        return dataclasses.replace(self, layers=layers)
