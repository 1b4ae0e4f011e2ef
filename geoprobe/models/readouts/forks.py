"""Words of several tokens at the final state, read where their forms part.

After a context, a lexeme's forms may share some first tokens: *baron* and *baron|ess*. The final
state after those is the *fork*, and the one state that decides between them. A swap there changes
each form's next token, or for a form that is complete the chance that the word ends. Its later
tokens keep their probability, so the result is exactly that of the whole words.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geoprobe.core.patch import Edit, Patch
from geoprobe.core.place import Place
from geoprobe.core.rows import as_rows
from geoprobe.core.site import Odds, Outputs, Rerun
from geoprobe.core.steps import Step
from geoprobe.core.words import END, Tokens, Words, spell
from geoprobe.models.model import Model
from geoprobe.models.network import token_logits, unembed
from geoprobe.scores.interchange import log_normalisers

_ROWS = 64


@jax.jit
def _logits(output: Any, ends_word: Any, states: Array, tokens: Array) -> Float[Array, "n forms"]:
    """The logits of each row's `tokens`, from that row's final state.

    `output` is the output layer and the logits' cap. The logit of END is the logsumexp over all
    tokens that the mask `ends_word` (V,) marks, so it costs a pass over the whole vocabulary.
    `ends_word` may be None if no token is END.
    """
    layer, cap = output
    logits = token_logits(layer, cap, states[:, None], tokens)
    if ends_word is None:
        return logits
    ending = jax.nn.logsumexp(unembed(layer, cap, states), -1, where=ends_word[None])
    return jnp.where(tokens == END, ending[:, None], logits)


@jax.jit
def _slopes(output: Any, ends_word: Any, states: Array, tokens: Array) -> Float[Array, "n forms d"]:
    totals = jax.jacrev(lambda states: _logits(output, ends_word, states, tokens).sum(0))
    return totals(states).swapaxes(0, 1)


@jax.jit
def _sum_forms(signs: Array, gradients: Float[Array, "n forms d"]) -> Float[Array, "n d"]:
    return (signs[:, :, None] * gradients).sum(1)


_apply_edit = jax.jit(Edit.__call__)


@Step
def _linearised(fixed: tuple[Array, Array, Array], states: Array) -> Outputs:
    fork_states, words, slopes = fixed
    return Outputs(words + (slopes * (states - fork_states)[:, None]).sum(-1), states)


def _in_tiles(function: Any, model: Model, states: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Applies `function`, `_logits` or `_slopes`, to rows of `states` and `tokens`, 64 at a time.

    Rows with an END go in calls of their own, so only they pay for the whole vocabulary. The result
    is in the given order.
    """
    output = model.network.output_layer, model.network.logit_cap
    has_end = (tokens == END).any(1)
    order = []
    parts = []
    for selected, ends_word in ((has_end, model.tokenizer.ends_word), (~has_end, None)):
        for begin in range(0, selected.sum(), _ROWS):
            order.append(np.flatnonzero(selected)[begin : begin + _ROWS])
            rows = np.resize(order[-1], _ROWS)
            found = function(output, ends_word, states[rows], tokens[rows])
            parts.append(np.asarray(found)[: len(order[-1])])
    return np.concatenate(parts)[np.argsort(np.concatenate(order))]


class WholeWords(NamedTuple):
    """The words after each context, token by token up to END, as the unchanged model scores them.

    Attributes:
        states: The final states; `words.reads` are indices into them.
        log_probabilities: (n, words, longest): of each token; 0 past a word's end.
    """

    states: np.ndarray
    words: Words
    log_probabilities: np.ndarray


def read_words(
    model: Model,
    contexts: Sequence[Tokens],
    words: Sequence[Sequence[Tokens]],
    states_at: Callable[[Sequence[Tokens], Sequence[Sequence[int]]], np.ndarray],
) -> WholeWords:
    """The log probability of every token of the words `words[i]` after context i, and of their end.

    `states_at(sequences, positions)` gives the final states, so any backend will do.
    """
    table, branches = spell([[[*word, END] for word in choices] for choices in words])
    sequences = []
    for context, context_branches in zip(contexts, branches, strict=True):
        context = model.tokenizer.with_room(context, max(map(len, context_branches)))
        sequences += [[*context, *branch] for branch in ((), *context_branches)]
    states = states_at(sequences, [[len(sequence) - 1] for sequence in sequences])
    table = table.counted_from(
        np.cumsum([0, *(1 + len(context_branches) for context_branches in branches[:-1])])
    )
    real = table.reads >= 0
    logs = np.zeros(table.reads.shape, np.float32)
    reads, tokens = table.take(real)
    logs[real] = _in_tiles(_logits, model, states[reads], tokens[:, None])[:, 0]
    logs[real] -= log_normalisers(model.unembed, states)[reads]
    return WholeWords(states, table, logs)


@dataclasses.dataclass(frozen=True, eq=False)
class Forks:
    """A `Readout` at the final state that scores the forms of one lexeme after each of n contexts.

    A context's fork is the final state that predicts the first token in which its forms differ.

    Attributes:
        fork_states: (n, d): the states at the forks.
        tokens: (n, forms): each form's token there, or END.
        rest: (n, forms): the log probability of its other tokens, and of its end.
        log_probabilities: (n, forms): of the whole forms, with no swap.
    """

    model: Model
    fork_states: np.ndarray
    tokens: np.ndarray
    rest: np.ndarray
    log_probabilities: np.ndarray

    @classmethod
    def of(cls, model: Model, forms: WholeWords) -> "Forks":
        """Finds each context's fork: the state that predicts its forms' first differing token."""
        reads, tokens = forms.words
        logs = forms.log_probabilities
        rows = np.arange(len(tokens))
        step = (tokens != tokens[:, :1]).any(1).argmax(1)
        whole = logs.sum(2)
        fork_states = forms.states[reads[rows, 0, step]]
        return cls(model, fork_states, tokens[rows, :, step], whole - logs[rows, :, step], whole)

    @property
    def unembed(self) -> Callable[[Any], Array]:
        return self.model.unembed

    @functools.cached_property
    def unchanged(self) -> Outputs:
        return self.run(np.arange(len(self.fork_states)), [])

    @property
    def baseline(self) -> Outputs:
        return self.unchanged

    @functools.cached_property
    def slopes(self) -> np.ndarray:
        """(n, forms, d): the gradient of each form's logit by the state."""
        return _in_tiles(_slopes, self.model, self.fork_states, self.tokens)

    def states(self, place: Place, contexts: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self.fork_states[contexts]

    def gather_states(self, place: Place, contexts: np.ndarray, positions: np.ndarray) -> Array:
        return jax.device_put(self.fork_states[contexts])

    def run(self, contexts: np.ndarray, patches: Sequence[Patch]) -> Outputs:
        states = self.fork_states[contexts]
        for patch in patches:
            edit = jax.tree.map(np.asarray, patch.edit)
            states[patch.runs] = _apply_edit(edit, states[patch.runs])
        logits = _in_tiles(_logits, self.model, states, self.tokens[contexts])
        return Outputs(logits + self.rest[contexts], states)

    def run_on_device(self, contexts: np.ndarray, patches: Sequence[Patch]) -> Outputs:
        words, states = self.run(contexts, patches)
        return Outputs(words, as_rows(states, len(states)))

    def reruns(self, place: Place, contexts: np.ndarray, positions: np.ndarray) -> Iterator[Rerun]:
        """Yields a `Rerun` for each row of `contexts` (steps, n), which is linear in the states.

        It linearises the outputs at the fork states, which is exact except for END and for capped
        logits. `place` and `positions` are not used.
        """

        def rerun(rows: np.ndarray, states: Array) -> tuple[Outputs, Any]:
            fixed = self.fork_states[rows], self.unchanged.words[rows], self.slopes[rows]
            outputs, pullback = _linearised.vjp(fixed, states)
            return outputs, lambda slopes: pullback(slopes)[0]

        return (functools.partial(rerun, rows) for rows in contexts)

    def gradients(self, contexts: np.ndarray, patches: Sequence[Patch], odds: Odds) -> list[Edit]:
        """The gradient of the log odds of one form against another, by each patch's `shift`."""
        signs = odds.wanted.astype(np.float32) - odds.against
        slopes = _sum_forms(signs, self.slopes[contexts])
        return [Edit(shift=slopes[patch.runs]) for patch in patches]
