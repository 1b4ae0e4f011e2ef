"""Warns when the words are scored in a spelling that the model does not expect."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from geoprobe.core import devices
from geoprobe.core.errors import notify
from geoprobe.data.tasks.answers import members_of
from geoprobe.models.model import Model

_MAX_CONTEXTS = 128
_LOW_PROBABILITY, _MIN_RATIO, _MIN_ALTERNATIVE_PROBABILITY = 0.02, 10, 0.01


@jax.jit
def _average_softmax(
    unembed: Callable[[jax.Array], jax.Array], states: jax.Array, weights: jax.Array
) -> jax.Array:
    return (jax.nn.softmax(unembed(states)) * weights[:, None]).sum(0)


def check_spelling(model: Model, states: np.ndarray, answers: Sequence[str]) -> None:
    """Warns if the model finds the `answers` unlikely, and much likelier in another spelling.

    The answers include any leading space, and other cases and spacings are tried. A word's
    probability is that of its first token after the final `states`. Token ids have no other
    spelling, and are skipped.
    """
    answers = list(
        {m: None for answer in answers for m in members_of(answer) if isinstance(m, str)}
    )
    if not answers:
        return
    states = states[:: -(-len(states) // _MAX_CONTEXTS)]
    weights = ((np.arange(_MAX_CONTEXTS) < len(states)) / len(states)).astype(np.float32)
    padded = states[np.arange(_MAX_CONTEXTS) % len(states)]
    token_probabilities = devices.fetch(_average_softmax(model.unembed, padded, weights))
    words = [a.strip() for a in answers]
    has_space = answers[0].startswith(" ")

    def compute_probability(texts: Sequence[str], space: bool) -> float:
        tokenized = model.tokenizer.words(texts, space)
        first_tokens = {ts[0] for ts in tokenized if model.tokenizer.is_one_token(ts[:1])}
        return float(token_probabilities[sorted(first_tokens)].sum())

    current = compute_probability(words, has_space)
    if current >= _LOW_PROBABILITY:
        return
    cases = [words, [w[:1].upper() + w[1:] for w in words], [w.lower() for w in words]]
    spellings = [(case, space) for case in cases for space in (has_space, not has_space)]
    probabilities = [compute_probability(*spelling) for spelling in spellings]
    best, space = spellings[int(np.argmax(probabilities))]
    if max(probabilities) > max(_MIN_RATIO * current, _MIN_ALTERNATIVE_PROBABILITY):
        remedies = []
        if best != words:
            remedies.append("respell the words")
        if space != has_space:
            flag = "--space" if space else "--nospace"
            remedies.append(f"pass {flag} (space={space})")
        example = f" {best[0]}" if space else best[0]
        notify(
            f"Warning: the concept's words, such as {answers[0]!r}, have a probability of only "
            f"{current:.2g} in these contexts. Spelled like {example!r} they have "
            f"{max(probabilities):.2g}; {' and '.join(remedies)}."
        )
