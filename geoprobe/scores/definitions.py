"""The paper's scores (section 3), as differences of the next word's entropies."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array

from geoprobe.scores.intervals import NON_NEGATIVE, Bounds, Estimate

Entropies = Mapping[str, Array]
"""Entropies in nats: the next word's under "words", and its concept value's under "values"."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Scores:
    """Information in bits between the next word X, its concept value C and the state's parts.

    Attributes:
        total: I(C; H) on the real states (Eq. 9).
        counterfactual_total: I_q(C; H), with h⊥ and h∥ drawn apart (Eq. 17).
        erasure: I_q(C; H⊥), what is left outside the subspace (Eq. 18).
        subspace_info: I_q(C; H∥), what the subspace holds.
        encapsulation: I_q(C; H) − I_q(C; H∥).
        reconstructed: I_q(C; H∥) + I_q(C; H⊥).
        word_info: I_q(X; H | C).
        containment: I_q(X; H∥ | C), what the subspace holds besides the concept.
        stability: I_q(X; H | C) − I_q(X; H⊥ | C), what erasing it loses besides the concept.
    """

    total: Array
    counterfactual_total: Array
    erasure: Array
    subspace_info: Array
    encapsulation: Array
    reconstructed: Array
    word_info: Array
    containment: Array
    stability: Array

    def is_eraser(self, epsilon: float) -> Array:
        """Whether under `epsilon` bits of the concept are left in h⊥ (Definition 3.1)."""
        return self.erasure < epsilon

    def is_encapsulator(self, epsilon: float) -> Array:
        """Whether h∥ lacks under `epsilon` bits of the state's concept (Definition 3.2)."""
        return self.encapsulation < epsilon

    def is_contained(self, epsilon: float) -> Array:
        """Whether h∥ holds under `epsilon` bits besides the concept (Definition 3.4)."""
        return self.containment < epsilon

    def is_stabilizer(self, epsilon: float) -> Array:
        """Whether erasure loses under `epsilon` bits besides the concept (Definition 3.5)."""
        return self.stability < epsilon


def get_score_bounds(field: str, value_count: int) -> Bounds:
    """Returns the range in bits of a `field` of `Scores`, for a concept of `value_count` values.

    Information about the concept cannot exceed its maximum entropy.
    """
    is_about_words = field in ("word_info", "containment", "stability")
    return NON_NEGATIVE if is_about_words else (0.0, math.log2(value_count))


def bound_scores(estimates: Mapping[str, Estimate], value_count: int) -> dict[str, Estimate]:
    """Returns `estimates`, which are keyed by the fields of `Scores`, with their bounds set."""
    return {
        field: estimate.with_bounds(get_score_bounds(field, value_count))
        for field, estimate in estimates.items()
    }


def to_bits(nats: Array) -> Array:
    """Converts information from nats to bits, and clips the negative values of rounding to 0."""
    return jnp.maximum(nats, 0) / math.log(2)


def from_entropies(
    total: Array, neither: Entropies, rest: Entropies, part: Entropies, both: Entropies
) -> Scores:
    """Computes the scores from `total`, which is I(C; H) in nats, and four sets of entropies.

    These are under the counterfactual distribution q: given nothing (`neither`), given h⊥ (`rest`),
    given h∥ (`part`), and given `both`.
    """

    def concept_info(given: Entropies) -> Array:
        return neither["values"] - given["values"]

    def word_info(given: Entropies) -> Array:  # C is a function of X
        return neither["words"] - given["words"] - concept_info(given)

    nats = Scores(
        total=total,
        counterfactual_total=concept_info(both),
        erasure=concept_info(rest),
        subspace_info=concept_info(part),
        encapsulation=concept_info(both) - concept_info(part),
        reconstructed=concept_info(part) + concept_info(rest),
        word_info=word_info(both),
        containment=word_info(part),
        stability=word_info(both) - word_info(rest),
    )
    return jax.tree.map(to_bits, nats)
