"""What an edit costs on running text: the perplexities, and the KL divergence per token."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.scores.intervals import NON_NEGATIVE, Estimate, mean, stored_interval
from geoprobe.studies.common.text.intervals import adjust_for_running_text

ROW_BATCH_SIZE = 8
"""How many rows of logits are processed at once: few enough to stay in a CPU's cache."""
_MAX_NATS = 700  # whose exponential is still a float


def compute_divergence(before: Any, after: Any, token: Any) -> jax.Array:
    """Returns the token's surprisal in nats before and after an edit, and the KL in bits.

    `before` and `after` are the logits at one position.
    """
    max_logit = before.max()
    weights = jnp.exp(before - max_logit)
    normaliser_before = max_logit + jnp.log(weights.sum())
    normaliser_after = jax.nn.logsumexp(after)
    log_ratios = before - after - (normaliser_before - normaliser_after)
    nats = (weights * log_ratios).sum() / weights.sum()
    surprisal_before = normaliser_before - before[token]
    surprisal_after = normaliser_after - after[token]
    return jnp.stack([surprisal_before, surprisal_after, nats.clip(0) / np.log(2)])


@jax.jit
def compute_divergences(before: Any, after: Any, tokens: Any) -> jax.Array:
    """(3, rows): each token's surprisal before and after an edit, and the KL divergence in bits."""
    return jax.lax.map(
        lambda row: compute_divergence(*row), (before, after, tokens), batch_size=ROW_BATCH_SIZE
    ).T


def estimate_token_mean(values: np.ndarray, string_ids: np.ndarray) -> Estimate:
    """Estimates the mean of `values`, a non-negative surprisal or KL divergence per token.

    `string_ids` has the index of each token's string.
    """
    return adjust_for_running_text(
        mean(values, np.ones(len(values)), string_ids).with_bounds(NON_NEGATIVE)
    )


def compute_perplexity(surprisal: Estimate) -> list[Any]:
    """Returns the perplexity and its interval's ends, from the mean `surprisal` in nats."""
    return [
        None if nats is None else float(np.exp(np.clip(nats, 0, _MAX_NATS)))
        for nats in (surprisal.value, *stored_interval(surprisal))
    ]
