"""A null for the concept: the same words and contexts, with the words' values shuffled.

The concept and each shuffle get a direction of their own from the output embeddings, which is
quick enough for dozens, and are compared by the bits that it holds. A made-up concept is just one
more shuffle, so it comes out on top no more often than any other.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core.arrays import matmul
from geoprobe.core.errors import InputError
from geoprobe.core.head import Head, narrow
from geoprobe.finders.unembedding import fit_mean_gradient, fit_unembedding
from geoprobe.models.readouts.forks import Forks
from geoprobe.scores.affine.nodes import NODE_COUNTS
from geoprobe.scores.affine.sums import score_sums
from geoprobe.scores.inner.sums import score_table
from geoprobe.studies.common.checks import compute_labelling_key
from geoprobe.studies.common.text.weighted_contexts import WeightedContexts
from geoprobe.studies.probe.pipeline import ProbePipeline
from geoprobe.studies.probe.verdict.held_out import Lexemes

SHUFFLES = 39
_MAX_ATTEMPTS = 20 * SHUFFLES
_MIN_CHANGE = 0.1  # of the words' probability; a shuffle that moves less is the concept itself
_NEGLIGIBLE = 0.01  # shuffles that differ in only this share of the probability count as one
_MAX_CONTEXTS = 512

ShuffleScorer = Callable[[np.ndarray], float]
"""Maps a permutation of the words, or of each lexeme's forms, to the bits its direction holds."""


def _create_token_scorer(
    train: WeightedContexts, test: WeightedContexts, head: Head
) -> ShuffleScorer:
    words = narrow(head)
    weights = (test.weights / test.weights.sum()).astype(np.float32)
    ids = np.unique(np.concatenate([words.lexemes, [-1]]), return_inverse=True)[1][:-1] - 1
    words = dataclasses.replace(words, lexemes=jnp.asarray(ids))  # below the narrow size
    states = jnp.asarray(test.states)

    def score(order: np.ndarray) -> float:
        shuffled = dataclasses.replace(
            words, embeddings=words.embeddings[order], bias=words.bias[order]
        )
        try:
            subspace = fit_unembedding(train.states, shuffled, weights=train.weights).subspace
        except InputError:  # the values' mean embeddings are the same
            return 0.0
        nodes = NODE_COUNTS[1] if subspace.rank == 1 else None
        return float(score_sums(subspace, states, shuffled, weights, nodes).subspace_info)

    return score


@jax.jit
def _compute_shuffled_differences(gradients: jax.Array, orders: jax.Array) -> jax.Array:
    """Reorders each context's forms in `gradients` (n, forms, d), and subtracts the first."""
    shuffled = jnp.take_along_axis(gradients, orders[..., None], 1)
    return shuffled[:, 1:] - shuffled[:, :1]


@jax.jit
def _predict_logit_changes(basis: jax.Array, states: jax.Array, gradients: jax.Array) -> jax.Array:
    """Returns (n, n, forms): the change in context i's logits with the coordinates of context j."""
    points = matmul(states - states[:1], basis)
    return matmul(points[None] - points[:, None], matmul(gradients, basis[None]).mT)


def _create_fork_scorer(
    train: WeightedContexts, test: WeightedContexts, lexemes: Lexemes
) -> ShuffleScorer:
    def read_forks(contexts: WeightedContexts) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        assert contexts.long and isinstance(contexts.long.readout, Forks)
        gradients = contexts.long.readout.slopes[contexts.long.contexts]
        return lexemes.get_group_ids(contexts), gradients, contexts.long.unchanged.words

    group_ids, gradients, _ = read_forks(train)
    test_ids, test_gradients, logits = read_forks(test)
    identity = np.eye(len(test), dtype="f4")
    weights = (test.weights / test.weights.sum()).astype("f4")

    def score(order: np.ndarray) -> float:
        order = order.reshape(-1, logits.shape[1]) % logits.shape[1]
        differences = _compute_shuffled_differences(gradients, order[group_ids])
        basis = fit_mean_gradient(train.states, differences, train.weights).subspace.read
        deltas = np.asarray(_predict_logit_changes(basis, test.states, test_gradients))
        table = np.take_along_axis(logits[:, None] + deltas, order[test_ids][:, None], 2)
        masks = np.eye(order.shape[1], dtype=bool)
        return float(
            score_table(table, table[:, 0], masks, identity, identity, weights).subspace_info
        )

    return score


def _compute_changed_mass(values: np.ndarray, order: np.ndarray, mass: np.ndarray) -> float:
    """Returns the fraction of the words' `mass` whose value the permutation `order` changes.

    The values are first renamed to match best, so merely exchanging their names gives 0.
    """
    table = np.zeros((values.max() + 1,) * 2)
    np.add.at(table, (values[order], values), mass[order])
    return 1 - table.max(1).sum() / table.sum()


def score_shuffles(pipeline: ProbePipeline) -> tuple[float, list[float]]:
    """Returns the bits that the concept's direction holds, and those of each shuffle's.

    Values are shuffled within each lexeme or, for an unpaired list, over all words.
    """
    splits, head, partition = pipeline.final_splits, pipeline.head, pipeline.partition
    lexemes, long, seed = pipeline.lexemes, pipeline.trainer.uses_long_words, pipeline.options.seed
    train, test = (
        split.take(split.is_long == long).subsample(_MAX_CONTEXTS, seed)
        for split in (splits.train, splits.test)
    )
    if not len(test):
        return 0.0, []
    value_count = len(head.token_counts)
    if long:
        ids, values = np.divmod(np.arange(value_count * len(lexemes.mass)), value_count)
        score = _create_fork_scorer(train, test, lexemes)
    else:
        group_of = {
            token: lexemes.group_ids[word.lower()] for word, token in partition.tokens.items()
        }
        tokens = jax.device_get(head.concept_tokens)
        ids = np.array([group_of[token] for token in tokens])
        values = partition.values[tokens]
        score = _create_token_scorer(train, test, head)
    mass = lexemes.mass[ids] / np.bincount(ids)[ids]
    strata = np.where(lexemes.values[ids] < 0, ids, -1)
    ranked = np.sort(mass)
    is_relevant = mass >= ranked[np.searchsorted(ranked.cumsum(), _NEGLIGIBLE)]
    rng = np.random.default_rng(seed)
    orders = dict[bytes, np.ndarray]()
    for _ in range(_MAX_ATTEMPTS):
        order = np.empty_like(ids)
        order[np.argsort(strata, kind="stable")] = np.lexsort((rng.random(len(ids)), strata))
        if len(orders) < SHUFFLES and _compute_changed_mass(values, order, mass) >= _MIN_CHANGE:
            orders.setdefault(compute_labelling_key(values[np.argsort(order)][is_relevant]), order)
    return score(np.arange(len(ids))), list(map(score, orders.values()))
