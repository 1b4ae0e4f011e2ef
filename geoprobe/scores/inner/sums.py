"""The scores from the logits of every context at a few points of the subspace. Pure and jitted."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from geoprobe.core.arrays import MASKED, entropy, matmul
from geoprobe.scores.affine import tiles
from geoprobe.scores.definitions import Scores, from_entropies


def among_concept(logits: Array, concept: Bool[Array, "values words"]) -> Array:
    """The softmax on the last axis over the words that the mask `concept` marks; others get 0."""
    return jax.nn.softmax(jnp.where(jnp.broadcast_to(concept.any(0), logits.shape), logits, MASKED))


@jax.jit
def score_table(
    table: Float[Array, "n nodes words"],
    real: Float[Array, "n words"],
    concept: Bool[Array, "values words"],
    to_points: Float[Array, "points nodes"],
    to_pool: Float[Array, "n points"],
    weights: Float[Array, " n"],
) -> Scores:
    """The scores over all pairs of a context's h⊥ and a point of the subspace (Eq. 17).

    Args:
        table: The words' logits when each context's h∥ is set to each node.
        real: The words' logits on the contexts' own states.
        concept: Each value's words.
        to_points: Interpolates the logits from the nodes to the points.
        to_pool: Shares out each context's weight among the points, which stand in for the pool.
        weights: The contexts' weights, with a sum of 1.
    """
    shares = matmul(weights, to_pool)
    member = concept.T.astype(jnp.float32)
    shares = shares / shares.sum()

    def entropies(words: Array) -> dict[str, Array]:
        return {"words": entropy(words), "values": entropy(matmul(words, member))}

    def averaged(given: dict[str, Array], by: Array) -> dict[str, Array]:
        return {key: matmul(by, array) for key, array in given.items()}

    def one_tile(tile: Array, tile_weights: Array) -> tuple[Array, dict, dict]:
        words = among_concept(matmul(to_points[None], tile), concept)
        both = {key: matmul(array, shares) for key, array in entropies(words).items()}
        by_point = (tile_weights[:, None, None] * words).sum(0)
        given_rest = entropies(matmul(shares, words))
        return by_point, averaged(given_rest, tile_weights), averaged(both, tile_weights)

    size = len(to_points) * table.shape[2]
    cut = (
        tiles.cut(table, size, tiles.state_tile()),
        tiles.cut(weights, size, tiles.state_tile(), pad="constant"),
    )
    by_point, rest, both = jax.tree.map(lambda leaf: leaf.sum(0), tiles.map_tiles(one_tile, *cut))
    values = matmul(among_concept(real, concept), member)
    total = entropy(matmul(weights, values)) - matmul(weights, entropy(values))
    part = averaged(entropies(by_point), shares)
    return from_entropies(total, entropies(matmul(shares, by_point)), rest, part, both)
