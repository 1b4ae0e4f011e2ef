"""A null for a trace's concept: the same words with their own effects, and their values shuffled.

If the model keeps a value, other words of that value can substitute for a pair's own. So each pair
is moved by the mean state of the other words of its source's value, less that of its base's. If
the model only copies or memorises each word, substitutes do no better than under shuffled values,
however large the pair's own effect is. The test is of the task at this site, and takes no method.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from geoprobe.core.arrays import matmul
from geoprobe.studies.common.checks import compute_labelling_key
from geoprobe.studies.common.pairs.cue_words import Cues, label_components
from geoprobe.studies.trace.linearisation import Linearisation

_SHUFFLE_COUNT = 199
_MAX_ATTEMPTS = 3 * _SHUFFLE_COUNT


def _encode_one_hot(labels: np.ndarray) -> scipy.sparse.csr_array:
    """Returns (labels, items): 1 where the item has the label."""
    return scipy.sparse.csr_array((np.ones(len(labels), "f4"), (labels, np.arange(len(labels)))))


def shuffle_values(cues: Cues) -> list[np.ndarray]:
    """Returns distinct shuffles (words,) of the cue words' values, other than the task's own.

    Values are exchanged only among words that pairs link. So *cat* and *cats*, if they meet no
    others, keep different values. The draws are the same at every seed.
    """
    values = cues.index_by_word(cues.values)
    component_ids = label_components(cues.words)
    rng = np.random.default_rng(0)
    order = np.argsort(component_ids, kind="stable")
    distinct = {compute_labelling_key(values): values}
    for _ in range(_MAX_ATTEMPTS):
        shuffled = np.empty_like(values)
        shuffled[order] = values[np.lexsort((rng.random(len(values)), component_ids))]
        distinct.setdefault(compute_labelling_key(shuffled), shuffled)
        if len(distinct) > _SHUFFLE_COUNT:
            break
    return list(distinct.values())[1:]


@jax.jit
def _predict_word_effects(gradients: jax.Array, states: jax.Array, one_hot: jax.Array) -> jax.Array:
    """Returns (words, pairs): the effect of each word's centred mean state in each pair.

    `one_hot` (words, 2 · pairs) marks each sentence's cue word.
    """
    averaging = one_hot / one_hot.sum(1, keepdims=True)
    means = matmul(averaging[None], states.reshape(len(states), -1, states.shape[-1]))
    return jnp.sum(matmul(means - means.mean(1, keepdims=True), gradients.mT), 0)


def predict_substitution_effects(data: Linearisation, cues: Cues) -> tuple[float, list[float]]:
    """Predicts the mean effect in nats when other words of the same value replace a pair's words.

    Returns that effect under the task's values, and a list of it under each shuffle of them.
    """
    one_hot = _encode_one_hot(cues.words.ravel())
    pairs = np.arange(len(cues.words))[:, None]
    table = np.asarray(_predict_word_effects(data.gradients, data.states, one_hot.toarray()), float)
    is_other = (cues.index_by_word(cues.units)[:, None, None] != cues.units[None]).all(2)
    effects_and_counts = np.hstack([table * is_other, is_other])

    def predict_effect(values: np.ndarray) -> float:
        pair_values = values[cues.words]
        by_value = _encode_one_hot(values) @ effects_and_counts
        sums, counts = by_value[pair_values, pairs], by_value[pair_values, pairs + len(pairs)]
        used = counts.all(1) & (pair_values[:, 0] != pair_values[:, 1])
        return float(np.diff(sums[used] / counts[used]).mean()) if used.any() else 0.0

    return predict_effect(cues.index_by_word(cues.values)), list(
        map(predict_effect, shuffle_values(cues))
    )
