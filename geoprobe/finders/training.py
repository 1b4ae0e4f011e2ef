"""What a finder is given."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core.checks import ArrayLike
from geoprobe.core.errors import InputError
from geoprobe.core.head import Head
from geoprobe.core.site import Site
from geoprobe.core.subspace import Subspace
from geoprobe.finders.causal import SPILLOVER_WEIGHT
from geoprobe.finders.fit import Fit
from geoprobe.finders.linear import compute_weighted_mean
from geoprobe.finders.signs import orient_subspace
from geoprobe.scores.interchange import Pairs

EQUAL_STATES = "Each base has the same state as its source, so no swap does anything."


def have_equal_states(bases: jax.Array, sources: jax.Array, pair_mask: jax.Array) -> jax.Array:
    """Returns whether `bases` and `sources` (pairs, d) are equal in the pairs of `pair_mask`."""
    return jnp.isclose(bases, sources, 1e-5, 1e-5).all(where=pair_mask[:, None])


@jax.jit
def _compare_pairs(
    states: jax.Array, bases: jax.Array, sources: jax.Array, pair_mask: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the sources' states less the bases', and the result of `have_equal_states`."""
    bases, sources = states[bases], states[sources]
    return sources - bases, have_equal_states(bases, sources, pair_mask)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Training:
    """A finder's input: the n training contexts at one site.

    Attributes:
        states: (n, d).
        labels: (n,): each context's value, from 0.
        weights: (n,); 0 for a context that must not count.
        head: The softmax layer, where the logits are an affine map of the states.
        gradients: Computes (n, values − 1, d): the gradient at the state of each later value's
            log odds against the first. None for pairs with answers of their own.
        pair_gradients: Computes (pairs, d): the gradient of each pair's log odds at its base.
        site: The network above the states, if it can be run.
        pairs: Bases and sources whose answers differ.
        pair_mask: (pairs,): the pairs to fit on, whose contexts have a weight above 0; all if None.
            A mask keeps the arrays' shapes, so that subsets share a compilation.
    """

    seed: int
    states: ArrayLike
    labels: np.ndarray
    weights: np.ndarray
    rank: int
    gradients: Callable[[], ArrayLike] | None = None
    pair_gradients: Callable[[], ArrayLike] | None = None
    head: Head | None = None
    site: Site | None = None
    pairs: Pairs | None = None
    pair_mask: np.ndarray | None = None
    spillover_weight: float = SPILLOVER_WEIGHT

    @property
    def key(self) -> jax.Array:
        """The random key of `seed`."""
        return jax.random.key(self.seed)

    def get_pair_mask(self) -> np.ndarray:
        """Returns `pair_mask` as an array."""
        assert self.pairs, "the table of finders says what each one needs"
        return np.ones(len(self.pairs.bases), bool) if self.pair_mask is None else self.pair_mask

    @functools.cached_property
    def deltas(self) -> jax.Array:
        """(pairs, d): each source's state less its base's. Raises `InputError` if none differs."""
        assert self.pairs, "the table of finders says what each one needs"
        deltas, is_equal = _compare_pairs(self.states, *self.pairs[:2], self.get_pair_mask())
        if is_equal:
            raise InputError(EQUAL_STATES)
        return deltas

    @property
    def memberships(self) -> np.ndarray:
        """(n, values): the labels, one-hot."""
        return (self.labels[:, None] == np.unique(self.labels)).astype(np.float32)

    def interchanges(self) -> tuple[Site, Pairs]:
        """The site and the unmasked pairs, for a finder that runs the network after the site."""
        assert self.site and self.pairs, "the table of finders says what each one needs"
        _ = self.deltas  # raises if no swap has an effect
        return self.site, self.pairs.take(self.get_pair_mask())

    def orient(self, fit: Fit) -> Fit:
        """The fit with its directions flipped so that the last value has the higher coordinates.

        That is, its contexts' mean lies above the mean of all. The projection stays the same.
        """
        subspace = orient_subspace(fit.subspace, self.states, self.memberships, self.weights)
        return dataclasses.replace(fit, subspace=subspace)

    def draw_pairs(self, steps: int, size: int) -> np.ndarray:
        """Draws (steps, size) pair indices in proportion to their bases' weights, shuffled."""
        weights = self.weights[self.interchanges()[1].bases].astype(float)
        random = np.random.default_rng(np.asarray(jax.random.key_data(self.key)))
        marks = (np.arange(steps * size) + random.random()) / (steps * size)
        drawn = np.searchsorted(np.cumsum(weights) / weights.sum(), marks)
        return random.permutation(drawn).reshape(steps, size)


@jax.jit
def _select_center(center: jax.Array, states: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.where(center.any(), center, compute_weighted_mean(states, weights))


def adopt(subspace: Subspace, states: ArrayLike, weights: np.ndarray) -> Fit:
    """Wraps a subspace from elsewhere as a `Fit`. A center of 0 is replaced by the states' mean."""
    center = _select_center(subspace.center, states, weights)
    return Fit(subspace=dataclasses.replace(subspace, center=center))
