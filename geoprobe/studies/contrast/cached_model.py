"""Tokenizes prompts, generates replies and measures edits on them. Every model call is cached."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from geoprobe.core.errors import InputError, notify
from geoprobe.core.patch import Edit
from geoprobe.core.place import Place
from geoprobe.core.words import Tokens
from geoprobe.data.contrasts.behaviour import Asked
from geoprobe.data.messages import as_chat
from geoprobe.data.spacing import space_after, spaced
from geoprobe.models.model import Model
from geoprobe.models.network import PersistentSteering
from geoprobe.models.readouts.replies import Replies
from geoprobe.models.sampling import TOP_P
from geoprobe.storage.cache import Stage, from_json, to_json
from geoprobe.storage.tensors import digest
from geoprobe.studies.contrast.trial import SteeringTrial

SCORED_TOKEN_COUNT = 16
"""The maximum length of the replies that the model generates for scoring."""


class ReplyGenerator:
    """A model, with its prompt format, the layers that are studied, and a cache of its outputs."""

    def __init__(self, model: Model, layers: Sequence[int], chat: bool, cache: bool) -> None:
        self.model, self.layers, self._chat = model, list(layers), chat
        identity = [model.fingerprint, model.dtype, model.tokenizer.unedited]
        self._disk_cache = Stage("contrast", identity, cache)
        self._memory_cache = dict[str, np.ndarray]()

    def compute_cached(
        self, name: Any, compute: Callable[[], np.ndarray], inputs: Any = None
    ) -> np.ndarray:
        """Returns `compute()`, cached by the JSON value `name` and the pytree `inputs`."""
        leaves = {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(inputs))}
        key = digest({"": to_json(name), **leaves})
        if key not in self._memory_cache:
            self._memory_cache[key] = self._disk_cache(key, lambda: {"": compute()})[""]
        return self._memory_cache[key]

    def _render_prompt(self, prompt: Asked) -> tuple[str, bool | None]:
        """Returns the model's input text, and whether a space precedes the reply (None: either)."""
        if isinstance(prompt, str) and not self._chat:
            return prompt, space_after(prompt)
        return self.model.prompt(as_chat((), prompt) if isinstance(prompt, str) else prompt)[:2]

    def tokenize_prompts(self, prompts: Sequence[Asked]) -> list[list[int]]:
        """Returns the token ids of each rendered prompt. An empty prompt starts a new text."""
        return self.model.tokenizer.prompts([self._render_prompt(prompt)[0] for prompt in prompts])

    def tokenize_replies(self, prompt: Asked, replies: Sequence[str]) -> list[list[int]]:
        """Returns the token ids of each of `replies`, as a continuation of `prompt`."""
        text, space = self._render_prompt(prompt)
        replies = [reply.strip() for reply in replies]
        texts = [spaced(reply) if space is None else " " * space + reply for reply in replies]
        tokenizer = self.model.tokenizer
        token_ids = tokenizer.spell(texts) if text else tokenizer.plain(replies)
        if not all(token_ids):
            raise InputError(f"The model's vocabulary cannot spell one of {replies!r:.80}.")
        return token_ids

    def generate_replies(
        self,
        prompts: Sequence[Asked],
        seed: int,
        max_tokens: int = SCORED_TOKEN_COUNT,
        trial: SteeringTrial | None = None,
    ) -> list[list[int]]:
        """Samples the token ids of a reply to each prompt, steered by `trial` if given."""
        texts = [self._render_prompt(prompt)[0] for prompt in prompts]
        tokenizer = self.model.tokenizer

        def sample() -> np.ndarray:
            steering = None
            if trial is not None:
                steering = PersistentSteering(
                    Place(trial.layer), trial.edit, tokenizer.unedited, with_baseline=False
                )
            samples = self.model.generate(jax.random.key(seed), texts, max_tokens, TOP_P, steering)
            return to_json([each.tokens for each in samples])

        name = [
            "replies",
            tokenizer.prompts(texts),
            max_tokens,
            seed,
            trial and trial.describe_edit(),
        ]
        return from_json(self.compute_cached(name, sample, trial and trial.direction[1:]))


def _truncate_to_window(
    model: Model, prompts: Sequence[Tokens], replies: Sequence[Tokens]
) -> tuple[list[Tokens], list[Tokens]]:
    """Truncates each prompt's start and its reply's end, so that they fit the context window."""
    window = model.tokenizer.window
    pairs = list(zip(prompts, replies, strict=True))
    if count := sum(len(prompt) + len(reply) > window for prompt, reply in pairs):
        notify(
            f"{count:,} of {len(pairs):,} replies do not fit the model's window of {window} tokens "
            "with their prompts; each prompt's end and each reply's start were kept."
        )
    replies = [reply[: max(window // 2, window - len(prompt))] for prompt, reply in pairs]
    return list(map(model.tokenizer.with_room, prompts, map(len, replies))), replies


class CachedReplies:
    """Prompts with one reply each, and the model's cached measurements on the replies.

    Attributes:
        reply_indices: For each reply token, the index of its reply.
    """

    def __init__(
        self, generator: ReplyGenerator, prompts: Sequence[Tokens], replies: Sequence[Tokens]
    ) -> None:
        prompts, self.replies = _truncate_to_window(generator.model, prompts, replies)
        self._compute_cached = generator.compute_cached
        self._readout = Replies(generator.model, prompts, self.replies, generator.layers)
        self._key = digest({"": to_json([prompts, self.replies])})
        self.reply_indices = np.repeat(np.arange(len(replies)), list(map(len, self.replies)))

    def _measure_edit(
        self, name: str, measure: Callable[[int, Edit], np.ndarray], trial: SteeringTrial
    ) -> np.ndarray:
        key = [self._key, name, *trial.describe_edit()]
        return self._compute_cached(
            key, lambda: measure(trial.layer, trial.edit), trial.direction[1:]
        )

    def compute_log_prob_deltas(self, trial: SteeringTrial) -> np.ndarray:
        """Returns by how many nats `trial` raises each reply token's log probability."""
        return self._measure_edit("changes", self._readout.compute_log_prob_deltas, trial)

    def compute_kl(self, trial: SteeringTrial) -> np.ndarray:
        """Returns the KL in bits between the unedited and edited prediction of each reply token."""
        return self._measure_edit("divergences", self._readout.compute_kl, trial)

    def compute_gradients(self, layers: Sequence[int]) -> np.ndarray:
        """Returns the gradient of each reply's log probability, (layers, replies, d)."""
        name = [self._key, "gradients", layers]
        return self._compute_cached(name, lambda: self._readout.compute_gradients(layers))

    def compute_mean_states(self, layers: Sequence[int], skip_counts: np.ndarray) -> np.ndarray:
        """Returns each reply's mean state after `skip_counts` tokens, (layers, replies, d)."""
        compute = functools.partial(self._readout.compute_mean_states, layers, skip_counts)
        return self._compute_cached([self._key, "mean states", layers], compute, skip_counts)
