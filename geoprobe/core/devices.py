"""Splitting rows and weights over all devices, on one host or several, with JAX's own sharding."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from geoprobe.core import gpu_defaults

gpu_defaults.apply()

WORKSPACE = 1 / 8
"""The share of a device's memory that one batch may take. The weights must leave twice that."""


def _sharding(*axes: str | None) -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec(*axes))


def _constrain[Tree](tree: Tree, *axes: str | None) -> Tree:
    if jax.device_count() == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, _sharding(*axes))


def split_rows[Tree](tree: Tree) -> Tree:
    """Under `jit`, gives each device an equal part of every array's first axis.

    An array whose row count the device count does not divide is left to XLA, since JAX cannot
    return it, or keep it for a backward pass, with that sharding.
    """
    return jax.tree.map(
        lambda array: array if len(array) % jax.device_count() else _constrain(array, "rows"), tree
    )


def gather[Tree](tree: Tree) -> Tree:
    """Under `jit`, gives every device the whole of each array, so that any host can read it."""
    return _constrain(tree)


_gathered = jax.jit(gather)


def fetch(array: jax.Array) -> np.ndarray:
    """The whole array on the host, though other hosts' devices may hold parts of it."""
    return np.asarray(array if array.is_fully_addressable else _gathered(array))


def padded(rows: np.ndarray) -> np.ndarray:
    """Repeats the indices `rows` until their count is a power of four, at least 64.

    That leaves few shapes to compile.
    """
    return np.resize(rows, 4 ** math.ceil(math.log2(max(len(rows), 64)) / 2))


def round_up_rows(row_count: int) -> int:
    """Returns the capacity of a table for `row_count` rows: 1,024, or a power of two from 4,096."""
    return 1024 if row_count <= 1024 else max(4096, 1 << (row_count - 1).bit_length())


@jax.jit
def take_rows(array: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns `array[rows]` on every device. An index out of range, such as −1, gives zeros."""
    return gather(array.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False))


def fetch_rows(array: jax.Array, rows: np.ndarray) -> np.ndarray:
    """Copies `array[rows]` to the host, in one transfer of a padded shape."""
    indices = np.resize(rows, round_up_rows(len(rows))).astype(np.int32)
    return fetch(take_rows(array, indices))[: len(rows)].copy()


def is_true_on_all_hosts(condition: bool) -> bool:
    """Returns whether every host passed True, so that all hosts take the same branch."""
    if jax.process_count() == 1:
        return condition
    return bool(multihost_utils.process_allgather(np.array(condition)).all())


def _place(array: Any, *axes: str | None) -> jax.Array:
    if jax.device_count() == 1:
        return jax.device_put(array)
    array = np.asarray(array)
    return jax.make_array_from_callback(array.shape, _sharding(*axes), lambda index: array[index])


def replicate(array: Any) -> jax.Array:
    """Copies an array that every host has to every device, once."""
    return _place(array)


def resident[Tree](tree: Tree) -> Tree:
    """Copies a tree of host arrays that many calls will read to the only device.

    With several devices it returns the tree as it is.
    """
    return jax.device_put(tree) if jax.device_count() == 1 else tree


def _split_axes(shape: tuple[int, ...]) -> list[str | None]:
    """The partition spec that splits an array of this shape over the devices.

    A stack of experts is split by expert. Otherwise the longest axis that the number of devices
    divides is split, if there is one.
    """
    even = [axis for axis, size in enumerate(shape) if size % jax.device_count() == 0]
    split = 0 if len(shape) == 3 and 0 in even else max(even, key=shape.__getitem__, default=None)
    return ["rows" if axis == split else None for axis in range(len(shape))]


def shard(array: np.ndarray) -> jax.Array:
    """Gives each device a part of an array that every host has."""
    return _place(array, *_split_axes(array.shape))


def keep_sharded(array: jax.Array) -> jax.Array:
    """Under `jit`, splits an array as `shard` does."""
    return _constrain(array, *_split_axes(array.shape))


def sum_over_parts(work: Callable[[Any, Any, Any], jax.Array], stacks: Any, rest: Any) -> jax.Array:
    """Under `jit`, adds up `work(first, part, rest)` over the devices.

    Each device gets its `part` of the first axis of `stacks`, the index `first` at which that part
    starts, and all of `rest`. If the axis does not split evenly, there is one part.
    """
    size, uneven = divmod(len(jax.tree.leaves(stacks)[0]), jax.device_count())
    if uneven or jax.device_count() == 1:
        return work(0, stacks, rest)

    def on_device(part: Any, rest: Any) -> jax.Array:
        return jax.lax.psum(work(size * jax.lax.axis_index("rows"), part, rest), "rows")

    layout: Any = {
        "in_specs": (PartitionSpec("rows"), PartitionSpec()),
        "out_specs": PartitionSpec(),
    }
    return jax.shard_map(on_device, mesh=_sharding().mesh, check_vma=False, **layout)(stacks, rest)


@functools.cache
def memory() -> int | None:
    """The bytes that one device may use; None on a CPU, whose devices share the host's."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def get_used_bytes() -> int:
    """Returns the bytes that are allocated on one device; 0 on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_in_use", 0)


def batch(on_cpu: int, item_bytes: int, most: int) -> int:
    """How many items a device takes at a time: the largest power of two that fits its `WORKSPACE`.

    The result is at most `most`. It is `on_cpu`, a count that suits a CPU's caches, on a CPU and
    for items that take no room on the device.
    """
    available = memory()
    if not available or not item_bytes:
        return on_cpu
    return min(most, 2 ** int(np.log2(max(1, available * WORKSPACE / item_bytes))))


def round_to_devices(rows: int) -> int:
    """Rounds `rows` up to a multiple of the number of devices."""
    return -(-rows // jax.device_count()) * jax.device_count()
