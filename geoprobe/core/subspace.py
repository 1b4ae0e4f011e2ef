"""The concept subspace, kept as thin factors (section 3.1)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from geoprobe.core.arrays import matmul, orthonormalise
from geoprobe.core.checks import ArrayLike, as_floats, float_type, is_traced
from geoprobe.core.errors import InputError
from geoprobe.core.origin import Origin, parse_site

ARRAYS = ("read", "write", "center")
"""A subspace's arrays. Stored files have these names, so they never change."""


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=list(ARRAYS),
    meta_fields=[],
    drop_fields=["origin"],  # so that subspaces of different sites stack, and share compiled code
)
@dataclasses.dataclass(frozen=True, eq=False)
class Subspace:
    """Splits a state h into a concept part h∥ and the rest h⊥.

    The paper's subspaces are orthogonal, `read == write`; LEACE's are oblique. The arrays are read
    once, so make a new subspace and do not change them in place.

    Attributes:
        read: (d, rank). Maps a state to its coordinates.
        write: (d, rank). Maps coordinates back; `read.T @ write` is the identity.
        center: (d,). The state whose coordinates are 0. Only plain erasure depends on it.
        origin: Its layer and model, from a study or `with_site`. JAX's transformations drop this.

    >>> Subspace.from_basis([0.0, 2.0]).erase([[3.0, 4.0]]).tolist()
    [[3.0, 0.0]]
    """

    read: Array
    write: Array
    center: Array
    origin: Origin | None = dataclasses.field(default=None, kw_only=True)

    @classmethod
    def from_basis(cls, vectors: ArrayLike) -> "Subspace":
        """The orthogonal subspace spanned by a vector (d,) or by columns (d, rank)."""
        vectors = as_floats(vectors, "The basis")
        vectors = vectors[:, None] if vectors.ndim == 1 else vectors
        if vectors.ndim != 2 or not 0 <= vectors.shape[1] <= vectors.shape[0] > 0:
            raise InputError(
                f"A basis has shape (d,) or (d, rank) with rank at most d, not {vectors.shape}; "
                "if its vectors are rows, transpose it."
            )
        if vectors.shape[1] and not is_traced(vectors):
            vectors = vectors / np.maximum(np.abs(vectors).max(0), np.finfo(np.float32).tiny)
            singular = np.linalg.svd(vectors, compute_uv=False)
            if singular[-1] <= 1e-6 * singular[0]:
                raise InputError("The basis has a zero or linearly dependent vector; remove it.")
        basis = orthonormalise(jnp.asarray(vectors))
        return cls(basis, basis, jnp.zeros(len(basis), jnp.float32))

    @property
    def rank(self) -> int:
        """The subspace's dimension, the paper's d − k."""
        return np.shape(self.read)[-1]

    def with_site(self, layer: int | str, model: Any = None) -> "Subspace":
        """A copy of the subspace with an `origin`, which `attach` follows and its file records.

        Args:
            layer: The block whose output it splits, from 0, or "final".
            model: The `load_model` whose states it was fitted on. With it, `attach` knows the
                opening's length and refuses another architecture.

        >>> Subspace.from_basis([0.0, 2.0]).with_site(3).origin.site
        'layer 3'
        """
        site = parse_site(layer)
        if model is None:
            origin = dataclasses.replace(self.origin or Origin(layer=site), layer=site)
        elif hasattr(model, "identity"):
            origin = Origin.from_identity(model.identity(), model.check_layer(site))
        else:
            raise InputError(f"Expected a model, not {model!r:.40}; use load_model.")
        return dataclasses.replace(self, origin=origin)

    def arrays(self) -> dict[str, Array]:
        """The arrays `read`, `write` and `center` by name, for storing."""
        return {name: getattr(self, name) for name in ARRAYS}

    @functools.cached_property
    def _on_device(self) -> "Subspace":
        with jax.ensure_compile_time_eval():
            return jax.tree.map(jnp.asarray, as_subspace(self))

    def _apply(self, function: Callable[["Subspace", Array], Array], states: ArrayLike) -> Array:
        """Calls `function(subspace, states)` on checked input, in the states' floating type.

        The subspace is checked only once. States in a JAX array stay on their device, and their
        values are not checked.
        """
        dtype = float_type(states)
        if not (isinstance(states, jax.Array) and states.dtype == dtype):
            states = as_floats(states, "states")
        subspace = as_subspace(self) if is_traced(self) else self._on_device
        _check_width(subspace.read, states.shape[-1] if states.ndim else 0)
        return _in_own_type(function, subspace, states, dtype)

    def coordinates(self, states: ArrayLike) -> Array:
        """`(states - center) @ read`, for states of shape (..., d), in their floating type."""
        return self._apply(_coordinates, states)

    def concept_part(self, states: ArrayLike) -> Array:
        """The paper's h∥: the part of `states - center` that lies in the subspace."""
        return self._apply(_concept_part, states)

    def erase(self, states: ArrayLike) -> Array:
        """The paper's h⊥: the states with their coordinates set to the center's."""
        return self._apply(_erase, states)

    def matrix(self) -> Array:
        """The paper's P_k, of shape (d, d): `erase(h) = center + (h - center) @ matrix().T`."""
        subspace = as_subspace(self)
        return jnp.eye(len(subspace.read), dtype="f4") - matmul(subspace.write, subspace.read.T)


def _coordinates(subspace: Subspace, states: Array) -> Array:
    return coordinates_from(subspace, states, jnp.broadcast_to(subspace.center, states.shape))


def _concept_part(subspace: Subspace, states: Array) -> Array:
    return matmul(_coordinates(subspace, states), subspace.write.T)


def _erase(subspace: Subspace, states: Array) -> Array:
    return states - _concept_part(subspace, states)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _in_own_type(
    function: Callable[[Subspace, Array], Array], subspace: Subspace, states: Array, dtype: Any
) -> Array:
    """Computes `function(subspace, states)` in float32 or wider, and rounds once to `dtype`."""
    wide = jnp.promote_types(dtype, jnp.float32)
    return function(*jax.tree.map(lambda a: a.astype(wide), (subspace, states))).astype(dtype)


def _check_width(read: Array, width: int | None) -> None:
    if width is not None and len(read) != width:
        raise InputError(
            f"The subspace has width {len(read)} but the states have width {width}; "
            "take both from the same model."
        )


def coordinates_from(subspace: Subspace, states: ArrayLike, origin: ArrayLike) -> Array:
    """`(states - origin) @ read`: coordinates measured from the state `origin`, not the center.

    The arrays are not checked.
    """
    return matmul(states - origin, subspace.read)


def project(subspace: Subspace, change: Any, product: Callable[[Any, Any], Any] = matmul) -> Any:
    """Projects each row of `change` on the subspace: `change @ read @ write.T`, with no centring.

    `product` may be any library's matmul.
    """
    return product(product(change, subspace.read), subspace.write.T)


def swap(subspace: Subspace, states: ArrayLike, sources: ArrayLike) -> Array:
    """h⊥ of `states` plus h∥ of `sources`, row by row: the paper's intervention (Eq. 17)."""
    return states + project(subspace, sources - states)


def span_angle(first: ArrayLike, second: ArrayLike) -> float:
    """The largest principal angle between the spans of two sets of columns, in degrees."""
    one, other = (np.linalg.qr(np.asarray(columns, float))[0] for columns in (first, second))
    return float(np.degrees(np.arccos(min(np.linalg.svd(one.T @ other)[1].min(), 1))))


def angle(first: Subspace, second: Subspace) -> float:
    """The largest principal angle between the spans that two subspaces write to, in degrees."""
    return span_angle(first.write, second.write)


def overlap(first: Subspace, second: Subspace) -> float:
    """The share of a change within the smaller subspace that erasing the other one removes.

    It is trace(P₁ P₂) divided by the lower rank, for the two projections P = write · readᵀ. That is
    1 if one subspace reads or writes all that the other does, and the mean squared cosine if both
    are orthogonal. For oblique subspaces it may lie outside 0 to 1.
    """
    there = np.asarray(first.read, float).T @ np.asarray(second.write, float)
    back = np.asarray(second.read, float).T @ np.asarray(first.write, float)
    return float(np.trace(there @ back)) / min(first.rank, second.rank)


def truncate_subspace(subspace: Subspace, rank: int) -> Subspace:
    """Returns the subspace of the first `rank` directions.

    The factors are sliced on the host, since a slice on the device compiles once for each rank.
    """
    if rank >= subspace.rank:
        return subspace
    read, write = jax.device_get((subspace.read, subspace.write))
    return Subspace(*jax.device_put((read[:, :rank], write[:, :rank], subspace.center)))


def no_subspace(width: int) -> Subspace:
    """The subspace of rank 0, whose swaps change nothing."""
    empty, center = jax.device_put((np.zeros((width, 0), "f4"), np.zeros(width, "f4")))
    return Subspace(empty, empty, center)


def as_subspace(subspace: object, width: int | None = None) -> Subspace:
    """Checks that the subspace projects states of this width, and returns it in float32."""
    if not isinstance(subspace, Subspace):
        raise InputError(
            f"Expected a Subspace, not a {type(subspace).__name__}; pass `fit.subspace` "
            "or `Subspace.from_basis(vectors)`."
        )
    read, write, center = (
        as_floats(getattr(subspace, name), f"The subspace's {name}") for name in ARRAYS
    )
    if read.ndim != 2 or read.shape != write.shape or center.shape != read.shape[:1]:
        raise InputError(
            "A subspace's read, write and center have shapes (d, rank), (d, rank) and (d,), not "
            f"{read.shape}, {write.shape} and {center.shape}; for stacked subspaces use jax.vmap."
        )
    _check_width(read, width)
    if not is_traced((read, write)) and not np.allclose(
        np.einsum("dr,ds->rs", read, write), np.eye(read.shape[1]), atol=1e-2
    ):
        raise InputError(
            "The subspace's read.T @ write is not the identity, so it is no projection; "
            "build it with Subspace.from_basis."
        )
    return Subspace(read, write, center, origin=subspace.origin)
