"""Running text and its states: the model's own samples, or the user's."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from geoprobe.core.errors import InputError, notify
from geoprobe.models.model import Model
from geoprobe.models.network import token_logits
from geoprobe.scores.interchange import log_normalisers
from geoprobe.storage.cache import cached
from geoprobe.studies.common.text.cached_states import get_cached_states
from geoprobe.studies.common.text.weighted_contexts import WeightedContexts, assign_group_ids

_SAMPLE_LENGTH = 48
_MAX_STRING_LENGTH = 128  # the longest string of the user's text, in tokens


@dataclasses.dataclass(frozen=True)
class TokenStrings:
    """Token sequences, and the final state before each of their tokens.

    Attributes:
        ended: Whether each string's last word is complete, and was not cut by a limit on length.
        groups: Each string's group, which a split keeps together; by default equal strings share
            one.
        nats: Each token's surprisal, if known from sampling.
    """

    tokens: list[list[int]]
    states: np.ndarray
    opening: list[int]
    ended: list[bool]
    groups: np.ndarray | None = None
    nats: np.ndarray | None = None

    @property
    def skipped(self) -> int:
        """How many first tokens of a string have no state before them: 0 with a BOS, or else 1."""
        return 0 if self.opening else 1

    def compute_log_normalisers(self, model: Model) -> np.ndarray:
        """The softmax's log normaliser at each position.

        Where surprisals are known, it is the token's logit plus its surprisal.
        """
        if self.nats is None:
            return log_normalisers(model.unembed, self.states)
        layer, cap = model.network.output_layer, model.network.logit_cap
        logits = token_logits(layer, cap, self.states, np.concatenate(self.tokens))
        return np.asarray(logits) + self.nats

    def positions(self) -> WeightedContexts:
        """Every position as a context, with the weight 1/T in a string of T positions (Eq. 5)."""
        lengths = np.array([len(string) - self.skipped for string in self.tokens])
        string_ids = assign_group_ids([tuple(string) for string in self.tokens])
        return WeightedContexts(
            states=self.states,
            weights=np.repeat(1 / lengths, lengths).astype(np.float32),
            groups=np.repeat(string_ids if self.groups is None else self.groups, lengths),
            tokens=[
                self.opening + s[:end] for s in self.tokens for end in range(self.skipped, len(s))
            ],
        )


def build_model_inputs(
    strings: Sequence[list[int]], opening: list[int]
) -> tuple[list[list[int]], list[list[int]]]:
    """Returns the model's input for each string, and the positions that predict its tokens.

    An input is the `opening` tokens, such as BOS, and then the string without its last token.
    """
    sequences = [opening + string[:-1] for string in strings]
    return sequences, [list(range(max(len(opening) - 1, 0), len(each))) for each in sequences]


def _create_strings(
    model: Model, strings: list[list[int]], ended: list[bool], cache: bool
) -> TokenStrings:
    opening = model.tokenizer.opening
    skipped = 0 if opening else 1
    if skipped:
        notify(
            f"{model.name} has no BOS, so the first token of each of {len(strings):,} strings "
            "serves as context only."
        )
    ended = [end for string, end in zip(strings, ended, strict=True) if len(string) > skipped]
    strings = [string for string in strings if len(string) > skipped]
    if not strings:
        raise InputError("The text has no word with a context before it.")
    states = get_cached_states(model, *build_model_inputs(strings, opening), cache)
    return TokenStrings(strings, states, opening, ended)


def sample_strings(model: Model, tokens: int, top_p: float, seed: int, cache: bool) -> TokenStrings:
    """Samples about `tokens` tokens from the model."""
    special = model.tokenizer.special
    length = min(_SAMPLE_LENGTH, model.tokenizer.window)
    count = -(-tokens // length)

    def compute() -> dict[str, np.ndarray]:
        samples = model.generate(jax.random.key(seed), [""] * count, length, top_p)
        return {
            "tokens": np.concatenate([each.tokens for each in samples]),
            "ends": np.cumsum([len(each.tokens) for each in samples]),
            "states": np.concatenate([each.states for each in samples]),
            "nats": np.concatenate([each.nats for each in samples]),
        }

    settings = [model.fingerprint, model.dtype, count, length, top_p, seed]
    settings += [special.opening, special.boundary, special.eos]
    arrays = cached("samples", settings, compute, enabled=cache)
    strings = [string.tolist() for string in np.split(arrays["tokens"], arrays["ends"][:-1])]
    max_length = min(length, model.tokenizer.window - len(special.opening))
    ended = [len(string) < max_length for string in strings]
    # Without an opening, sampling started from a boundary token that no other context has.
    if not special.opening:
        return _create_strings(model, strings, ended, cache)
    return TokenStrings(strings, arrays["states"], special.opening, ended, nats=arrays["nats"])


def encode_lines(
    model: Model,
    lines: Sequence[str],
    tokens: int,
    seed: int,
    cache: bool,
    why: str = "--tokens sets that",
    longest: int = _MAX_STRING_LENGTH,
) -> TokenStrings:
    """Takes about `tokens` tokens of the user's text, in whole strings, and finds their states.

    If the limit is reached, a notice says so and ends with `why`.
    """
    if model.masked:
        raise InputError(f"{model.name} is a masked model; probe it with --examples.")
    max_length = min(longest, model.tokenizer.window - len(model.tokenizer.opening))
    strings, ended = [], []
    token_count = line_count = split_line_count = 0
    for row in np.random.default_rng(seed).permutation(len(lines)).tolist():
        if token_count >= tokens:
            break
        (line,) = model.tokenizer.plain([lines[row].strip()])
        prefix = line[: max(max_length, tokens - token_count)]
        for start in range(0, len(prefix), max_length):
            strings.append(prefix[start : start + max_length])
            end = start + len(strings[-1])
            ended.append(end == len(line) or bool(model.tokenizer.ends_word[line[end]]))
        token_count += len(prefix)
        line_count += 1
        split_line_count += len(line) > max_length
    if not strings:
        raise InputError("The text has no words.")
    if token_count >= tokens:
        notify(f"Using {token_count:,} tokens, from {line_count:,} of {len(lines):,} lines; {why}.")
    if split_line_count:
        notify(f"{split_line_count:,} long lines were cut into strings of {max_length} tokens.")
    return _create_strings(model, strings, ended, cache)
