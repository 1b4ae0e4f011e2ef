"""The text on which an edit's side effect is measured: ordinary text, and related text.

Ordinary text has a training split for the fit, a validation split and a test split. Related text is
about the concept, and only the audit uses it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core import devices
from geoprobe.core.errors import InputError, without_notices
from geoprobe.core.place import Place
from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Model
from geoprobe.models.readouts.packed import PackedSequences
from geoprobe.models.readouts.runner import Runner, open_network
from geoprobe.models.sampling import TOP_P
from geoprobe.models.text.chat import Templated
from geoprobe.scores.affine.tiles import row_tiles
from geoprobe.scores.intervals import Estimate
from geoprobe.studies.common.text import sequences
from geoprobe.studies.common.text.cost import compute_divergences, estimate_token_mean
from geoprobe.studies.common.text.logit_table import LogitTable
from geoprobe.studies.erase.options import EraseOptions
from geoprobe.studies.erase.rows import ChangedContextRow, TokenChange

_SPLIT_FRACTIONS = 1 / 3, 2 / 9  # of the strings, for training and validation; the rest test
_MIN_STRING_COUNT = 6
_MAX_STRING_LENGTH = 64  # tokens of the user's text; an interval needs many strings
_CONTINUATION_LENGTH = 24  # tokens; a longer sample drifts away from its prompt's topic
_CHANGE_COUNT, _CONTEXT_TOKENS = 8, 24  # contexts that are listed, and their last tokens
_RELATED_FRACTION = 1 / 3  # of `tokens`, to sample as related text


@jax.jit
def _compare_tile(unembed: Any, baseline_logits: Any, states: jax.Array, targets: Any) -> jax.Array:
    logits = devices.gather(unembed(devices.split_rows(states)))
    return compute_divergences(baseline_logits, logits, targets)


@jax.jit
def _find_moved_tokens(unembed: Any, before: Any, after: Any) -> tuple[jax.Array, jax.Array]:
    """Returns each state's most lost and gained token, with probabilities before and after."""
    probabilities = jnp.stack([jax.nn.softmax(unembed(states)) for states in (before, after)], -1)
    gains = probabilities[..., 1] - probabilities[..., 0]
    tokens = jnp.stack([gains.argmin(1), gains.argmax(1)], 1)
    return devices.gather((tokens, jnp.take_along_axis(probabilities, tokens[..., None], 1)))


class TextCost(NamedTuple):
    """Means over a text's tokens: surprisals in nats, and the KL from the baseline in bits.

    `token_bits` has each token's KL, and `erased_states` the final states that predict the tokens.
    """

    surprisal: Estimate
    erased_surprisal: Estimate
    side_effect: Estimate
    token_bits: np.ndarray
    erased_states: jax.Array


class TextString(NamedTuple):
    """A model input, the `positions` that predict its text, and the baseline's `states` there."""

    sequence: list[int]
    positions: list[int]
    states: np.ndarray


@dataclasses.dataclass(eq=False)
class ReferenceText:
    """Token sequences, and the baseline's final state before each of their tokens.

    Attributes:
        prompts: For continuations, the tokens that precede each sequence. They are not scored.
    """

    model: Model
    tokens: list[list[int]]
    states: np.ndarray
    prompts: list[list[int]] | None = None

    def __post_init__(self) -> None:
        prefixes = self.prompts or [self.model.tokenizer.opening] * len(self.tokens)
        self._sequences, self._positions = [], []
        for prefix, string in zip(prefixes, self.tokens, strict=True):
            (sequence,), (positions,) = sequences.build_model_inputs([string], prefix)
            self._sequences.append(sequence)
            self._positions.append(positions)
        predicted = zip(self.tokens, self._positions, strict=True)
        self._target_ids = np.concatenate([string[-len(at) :] for string, at in predicted])
        self._string_ids = np.repeat(np.arange(len(self.tokens)), list(map(len, self._positions)))
        self._packed = PackedSequences(open_network(self.model), self._sequences, self._positions)
        vocabulary_size = len(self.model.network.output_layer[1])
        self._logits = LogitTable(self.model.unembed, self.states, vocabulary_size)

    def get_string(self, index: int, max_tokens: int) -> TextString:
        """Returns the string `index`, cut after `max_tokens` predicted tokens."""
        positions = self._positions[index][:max_tokens]
        states = self.states[np.searchsorted(self._string_ids, index) :][: len(positions)]
        return TextString(self._sequences[index][: positions[-1] + 1], positions, states)

    def measure_cost(self, erased_model: Model) -> TextCost:
        """Compares the predictions of `erased_model` with the baseline's."""
        states = self._packed.compute_final_states(open_network(erased_model))
        count = len(self._target_ids)
        tables = [
            _compare_tile(
                self.model.unembed, logits, devices.take_rows(states, rows), self._target_ids[rows]
            )
            for logits, rows in zip(self._logits, row_tiles(count), strict=True)
        ]
        table = np.hstack(jax.device_get(tables))[:, :count]
        before, after, bits = (estimate_token_mean(row, self._string_ids) for row in table)
        return TextCost(before, after, bits, table[2], states)

    def list_changes(self, cost: TextCost) -> list[ChangedContextRow]:
        """Returns the contexts with the largest KL in `cost`, at most one for each string.

        The position of the task's answer is left out, since an edit is meant to change it.
        """
        offsets = np.arange(len(self._string_ids)) - self._string_ids.searchsorted(self._string_ids)
        rows = np.argsort(-cost.token_bits, kind="stable")
        rows = rows[(offsets[rows] > 0) | (self.prompts is None)]
        rows = rows[np.sort(np.unique(self._string_ids[rows], return_index=True)[1])][
            :_CHANGE_COUNT
        ]
        padded = np.resize(rows, _CHANGE_COUNT)
        states = self.states[padded], devices.take_rows(cost.erased_states, padded)
        moved = jax.device_get(_find_moved_tokens(self.model.unembed, *states))
        tokenizer, changes = self.model.tokenizer, []
        for row, tokens, probabilities in zip(rows, *moved, strict=False):
            index = self._string_ids[row]
            end = self._positions[index][offsets[row]] + 1
            context = self._sequences[index][len(tokenizer.opening) : end][-_CONTEXT_TOKENS:]
            lost, gained = (
                TokenChange(token=tokenizer.token_texts[token], before=before, after=after)
                for token, (before, after) in zip(tokens, probabilities.tolist(), strict=True)
            )
            bits = float(cost.token_bits[row])
            changes.append(
                ChangedContextRow(
                    context=tokenizer.decode(context), bits=bits, lost=lost, gained=gained
                )
            )
        return changes

    @functools.cached_property
    def _runner(self) -> Runner:
        writers = open_network(self.model).writers
        return Runner(self.model, self._sequences, writers, with_past=False)

    def compute_matrix_outputs(self, place: Place) -> jax.Array:
        """(tokens, d): a matrix's output without its bias, at every token and the opening too."""
        lengths = list(map(len, self._sequences))
        contexts = np.repeat(np.arange(len(lengths)), lengths)
        outputs = self._runner.gather_states(
            place, contexts, np.concatenate([*map(np.arange, lengths)])
        )
        return outputs - self._runner.network.output_bias(place)[None]


def split_ordinary_text(
    model: Model, lines: Sequence[str] | None, tokens: int, seed: int, cache: bool
) -> list[ReferenceText]:
    """Returns the training, validation and test splits of `lines`, or else of `model`'s samples."""
    if lines is not None:
        distinct = list(dict.fromkeys(lines))  # a repeated line could be both fitted and tested on
        text = sequences.encode_lines(
            model, distinct, tokens, seed, cache, longest=_MAX_STRING_LENGTH
        )
    elif model.tokenizer.opening or model.tokenizer.special.boundary:
        text = sequences.sample_strings(model, tokens, TOP_P, seed, cache)
    else:
        raise InputError(f"{model.name} has no token to sample from; give it --ordinary-text.")
    if len(text.tokens) < _MIN_STRING_COUNT:
        raise InputError(
            f"The ordinary text makes only {len(text.tokens)} strings, and fitting, validation and "
            f"test each need their own; give {_MIN_STRING_COUNT} or more passages, and better 60."
        )
    offsets = np.cumsum([0, *(len(string) - text.skipped for string in text.tokens)])
    first, second = (round(fraction * len(text.tokens)) for fraction in np.cumsum(_SPLIT_FRACTIONS))
    return [
        ReferenceText(model, text.tokens[start:stop], text.states[offsets[start] : offsets[stop]])
        for start, stop in itertools.pairwise([0, first, second, len(text.tokens)])
    ]


def load_related_text(
    model: Model, lines: Sequence[str] | None, test_task: Task, options: EraseOptions
) -> ReferenceText:
    """Encodes `lines`, or else samples continuations of a random subset of the test sentences.

    Only the continuations are scored. Their first token is at the position of the task's answer.
    """
    tokens, seed = options.tokens, options.seed
    if lines is not None:
        distinct, hint = list(dict.fromkeys(lines)), "--tokens limits the related text"
        text = sequences.encode_lines(
            model, distinct, tokens, seed, options.cache, hint, _MAX_STRING_LENGTH
        )
        return ReferenceText(model, text.tokens, text.states)
    texts = sorted({sentence.text for pair in test_task.pairs for sentence in pair.sentences})
    max_count = math.ceil(_RELATED_FRACTION * tokens / _CONTINUATION_LENGTH)
    texts = [texts[index] for index in np.random.default_rng(seed).permutation(len(texts))]
    prompts = [Templated(text) if test_task.templated else text for text in texts[:max_count]]
    with without_notices():  # scoring the test pairs gives the same notices
        samples = model.generate(jax.random.key(seed), prompts, _CONTINUATION_LENGTH, TOP_P)
        prompt_tokens = model.tokenizer.prompts(prompts)
    states = np.concatenate([sample.states for sample in samples])
    return ReferenceText(model, [sample.tokens for sample in samples], states, prompt_tokens)
