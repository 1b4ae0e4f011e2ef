"""Fills the decoder from a Hugging Face checkpoint."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from geoprobe.core import devices
from geoprobe.core.errors import InputError
from geoprobe.core.place import Place
from geoprobe.core.weight_edit import StoredMatrix
from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.decoder.blocks import writer_name
from geoprobe.models.flax_backend.decoder.embedding import Decoder
from geoprobe.models.flax_backend.families.family import Family
from geoprobe.models.weight_files import Tensors

_OF_EXPERTS = {
    "expert_gate": ("gate_proj", "gate_up_proj"),
    "expert_up": ("up_proj", "gate_up_proj"),
    "expert_down": ("down_proj", "down_proj"),
}
"""The stored names of experts' matrices: if each expert has its own, and if they are stacked."""
_NAMED = 5  # the most faults or tensors that one message names


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _StoredArray:
    """The stored `parts` of one of the decoder's arrays, and how to convert them.

    Attributes:
        name: The array's path in the decoder, with 0 for its layer so that all layers share one
            compilation.
    """

    parts: list[jax.Array]
    name: str = dataclasses.field(metadata={"static": True})
    dtype: Any = dataclasses.field(metadata={"static": True})
    is_transposed: bool = dataclasses.field(metadata={"static": True})
    is_sharded: bool = dataclasses.field(metadata={"static": True})


class _Request(NamedTuple):
    """One array to load: its `path` in the decoder, its tensors' `names`, its shape and type."""

    path: tuple[Any, ...]
    names: list[str]
    expected: Any


@functools.partial(jax.jit, static_argnames=("convert", "architecture"))
def _convert_arrays(
    group: list[_StoredArray], convert: Callable[..., Any] | None, architecture: Architecture
) -> tuple[list[jax.Array], jax.Array]:
    """Returns the arrays of `group` in the decoder's layout and type, and which ones are finite."""
    arrays = []
    for stored in group:
        parts = [part.mT if stored.is_transposed else part for part in stored.parts]
        array = jnp.concatenate(parts, axis=-1)
        if convert:
            array = convert(architecture, stored.name, array)
        constrain = devices.keep_sharded if stored.is_sharded else devices.gather
        arrays.append(constrain(array.astype(stored.dtype)))
    arrays = jax.lax.optimization_barrier(arrays)  # so that the check sees the rounded values
    return arrays, devices.gather(jnp.stack([jnp.isfinite(array).all() for array in arrays]))


def _group_requests(requests: list[_Request], max_entries: int) -> Iterator[list[_Request]]:
    """Yields groups of one block's requests, each of at most `max_entries` or of one array."""
    for _, members in itertools.groupby(requests, lambda request: request.path[:2]):
        group, entry_count = list[_Request](), 0
        for request in members:
            if group and entry_count + request.expected.size > max_entries:
                yield group
                group, entry_count = [], 0
            group.append(request)
            entry_count += request.expected.size
        yield group


class Weights:
    """A checkpoint's tensors under the decoder's names. Each is read when it is asked for."""

    def __init__(
        self, family: Family, architecture: Architecture, tensors: Tensors, source: str
    ) -> None:
        self._family = family
        self._architecture = architecture
        self._source = source
        self._tensors = {family.bare_name(key): read for key, read in tensors.items()}
        self._keys = {family.bare_name(key): key for key in tensors}
        # As in transformers, a stored matrix is used, and tying only stands in for a missing one.
        inputs = f"{family.outside['embedding.tokens']}.weight"
        heads = [f"{name}.weight" for name in family.heads]
        head = next((name for name in heads if name in self._tensors), heads[0])
        self._inputs = head if architecture.tied and inputs not in self._tensors else inputs
        self._head = self._inputs if architecture.tied and head not in self._tensors else head

    def _stored_names(self, path: tuple[Any, ...]) -> list[str]:
        """The names of the stored tensors that make up the decoder's array at `path`.

        For a bare array in a block, one with no module around it, the family lists the whole name.
        """
        ending = ".bias" if path[-1] == "bias" else ".weight"
        family = self._family
        if path[0] != "blocks":
            return [family.outside[".".join(path[:-1])] + ending]
        _, layer, member, *leaf = path
        shape = self._architecture.shapes[path[1]]
        names = [f"{family.block.format(layer)}.{name}" for name in family.names_in(shape, member)]
        if not (shape.experts and member in _OF_EXPERTS):
            return [name + ending for name in names] if leaf else names
        one_each, together = _OF_EXPERTS[member]
        if f"{names[0]}.{together}" in self._tensors:
            return [f"{names[0]}.{together}"]
        return [f"{names[0]}.{expert}.{one_each}.weight" for expert in range(shape.experts.count)]

    def stored_matrix(self, place: Place) -> StoredMatrix:
        """Where and how the checkpoint stores the matrix whose output is this place."""
        family = self._family
        shape = self._architecture.shapes[place.layer]
        member = writer_name(shape, place.kind)
        names = self._stored_names(("blocks", place.layer, member, "kernel"))
        block = (family.module_prefix or "".join(family.prefixes)) + family.block
        return StoredMatrix(
            tensors=[self._keys[name] for name in names],
            dtype=self._tensors[names[0]]().dtype.name,
            outputs_first=family.transposed,
            block=block.format(place.layer),
            module=family.names_in(shape, member)[0],
            in_experts=member in _OF_EXPERTS,
        )

    def _parts(self, path: tuple[Any, ...], stored: list[np.ndarray]) -> list[np.ndarray]:
        """Cuts out of `stored` what the array at `path` needs, and stacks experts' matrices."""
        if len(path) < 3 or path[2] not in _OF_EXPERTS:
            cut = self._family.cut
            name = ".".join(map(str, path))
            return [cut(name, np.atleast_1d(array)) for array in stored] if cut else stored
        if stored[0].ndim == 3:  # the gate's rows come first in a stack that holds both
            halves = np.array_split(stored[0], 2, axis=1)
            return stored if path[2] == "expert_down" else [halves[path[2] == "expert_up"]]
        return [np.stack(stored)] if len({array.shape for array in stored}) == 1 else stored

    def _upload(self, request: _Request, shard: bool) -> _StoredArray | str:
        """Starts copying an array's tensors to the devices, or returns what is wrong with them."""
        path, names, expected = request
        if missing := [name for name in names if name not in self._tensors]:
            return f"{missing[0]} is missing"
        stored = [self._tensors[name]() for name in names]
        parts = self._parts(path, stored)
        transposed = path[-1] == "kernel" and self._family.transposed
        shapes = [(part.mT if transposed and part.ndim > 1 else part).shape for part in parts]
        fits = all(shape and shape[:-1] == expected.shape[:-1] for shape in shapes)
        if not fits or sum(shape[-1] for shape in shapes) != expected.shape[-1]:
            pairs = zip(names[:_NAMED], stored, strict=False)
            return ", ".join(f"{name} has shape {array.shape}" for name, array in pairs)
        if not all(jnp.issubdtype(part.dtype, jnp.floating) for part in parts):
            return f"{names[0]} holds {parts[0].dtype}, not floating-point numbers"
        shard = shard and len(expected.shape) > 1
        placed = list(map(devices.shard if shard else devices.replicate, parts))
        name = ".".join("0" if isinstance(key, int) else key for key in path)
        return _StoredArray(placed, name, expected.dtype, transposed, shard)

    def _load_arrays(self, requests: list[_Request], shard: bool = False) -> list[jax.Array]:
        """Loads arrays onto the devices, or raises one error for all the faults among them.

        The devices transpose, round and check one group of arrays while the host reads the next.
        So at most two groups are held in their stored form, and the host keeps no copy.
        """
        architecture = self._architecture
        max_entries = architecture.vocabulary * architecture.block.width // 2
        arrays, faults = list[jax.Array](), list[str]()
        finite_flags = list[jax.Array]()
        checked = list[_Request]()
        for group in _group_requests(requests, max_entries):
            uploads = [self._upload(request, shard) for request in group]
            faults += [upload for upload in uploads if isinstance(upload, str)]
            checked += [r for r, u in zip(group, uploads, strict=True) if not isinstance(u, str)]
            uploads = [upload for upload in uploads if not isinstance(upload, str)]
            jax.block_until_ready(finite_flags[-1:])
            if uploads:
                converted, is_finite = _convert_arrays(uploads, self._family.convert, architecture)
                arrays += converted
                finite_flags.append(is_finite)
            del uploads
        flags = itertools.chain.from_iterable(jax.device_get(finite_flags))
        faults += [
            f"{' or '.join(request.names[:_NAMED])} holds NaN or infinity"
            for request, flag in zip(checked, flags, strict=True)
            if not flag
        ]
        if faults:
            more = f", and {len(faults) - _NAMED} more" if len(faults) > _NAMED else ""
            raise InputError(
                f"The weights of {self._source} are damaged or do not fit its config.json: "
                f"{'; '.join(faults[:_NAMED])}{more}."
            )
        return arrays

    def _embeddings(self, name: str, shard: bool = False) -> jax.Array:
        shape = self._architecture.vocabulary, self._architecture.block.width
        expected = jax.ShapeDtypeStruct(shape, jnp.float32)
        return self._load_arrays([_Request(("embedding",), [name], expected)], shard)[0]

    @functools.cached_property
    def output_embeddings(self) -> jax.Array:
        """The output embeddings (V, d). A run with cached states needs only these and the bias."""
        return self._embeddings(self._head)

    def output_bias(self) -> jax.Array:
        """The bias of the logits (V,), which is zero in most families."""
        zeros = np.zeros(self._architecture.vocabulary, np.float32)
        if not self._architecture.output_bias:
            return devices.replicate(zeros)
        return self._load_arrays([_Request(("bias",), [f"{self._family.heads[0]}.bias"], zeros)])[0]

    def _fit_one_device(self, dtype: Any) -> bool:
        architecture = self._architecture
        memory = devices.memory()
        numbers = (
            s.parameters + architecture.vocabulary * s.layer_input for s in architecture.shapes
        )
        blocks = sum(numbers) * np.dtype(dtype).itemsize
        tables = (
            len({self._inputs, self._head}) * 4 * architecture.vocabulary * architecture.block.width
        )
        return not memory or blocks + tables < memory * (1 - 2 * devices.WORKSPACE)

    def decoder(self, dtype: Any, shard: bool | None = None) -> Decoder:
        """Builds the decoder without values, and fills it from the checkpoint.

        With `shard`, each device holds a part of every matrix. None shards the weights only if they
        do not fit on one device.
        """
        shard = not self._fit_one_device(dtype) if shard is None else shard
        architecture = self._architecture
        shared = self._inputs == self._head
        decoder = nnx.eval_shape(lambda: Decoder(architecture, dtype, nnx.Rngs(0)))
        graph, state = nnx.split(decoder)
        variables = dict(nnx.to_flat_state(state))
        tokens = variables.pop(("embedding", "tokens", "embedding"))
        tokens.set_value(
            self.output_embeddings if shared else self._embeddings(self._inputs, shard)
        )
        for layer, options in enumerate(architecture.layers):
            for name, array in options.arrays().items():
                variables.pop(("blocks", layer, name)).set_value(devices.replicate(array))
        requests = [
            _Request(path, self._stored_names(path), variable.get_value())
            for path, variable in variables.items()
        ]
        arrays = self._load_arrays(requests, shard)
        for variable, loaded in zip(variables.values(), arrays, strict=True):
            variable.set_value(loaded)
        return nnx.merge(graph, state)
