"""The training, validation or test contrasts, tokenized for the model."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from geoprobe.core import devices
from geoprobe.core.sequences import count_common_prefix
from geoprobe.data.contrasts.behaviour import Split, words_in
from geoprobe.scores import intervals
from geoprobe.scores.intervals import Estimate
from geoprobe.studies.contrast.cached_model import CachedReplies, ReplyGenerator
from geoprobe.studies.contrast.phrasings import add_phrasing_influences, cluster_phrasings

MIN_GROUP_COUNT = 5
"""The minimum number of groups with which a score has an interval."""


def estimate_mean(
    scores: np.ndarray, group_ids: np.ndarray, mask: np.ndarray | None = None
) -> Estimate:
    """Estimates the mean of the `scores` that `mask` selects, with each group's influence."""
    estimate = intervals.mean(scores, np.ones(len(scores)) if mask is None else mask, group_ids)
    return dataclasses.replace(estimate, fewest=MIN_GROUP_COUNT)


class ContrastSplit:
    """The contrasts of one split.

    Rows with personas have no replies, so the model generates one under each persona. Those are
    then scored after the prompt without a persona.

    Attributes:
        shape: (contrasts, values), the row-major order of the replies in `batch`.
        prompt_texts, reply_texts: Each contrast's prompt, and its decoded reply for each value.
    """

    def __init__(
        self, generator: ReplyGenerator, split: Split, value_count: int, seed: int
    ) -> None:
        self.rows, self.group_ids = split
        self._generator = generator
        self.shape = (len(self.rows), value_count)
        if self.rows[0].cued:
            prompts_by_value = zip(*(row.cued for row in self.rows), strict=True)
            by_value = [generator.generate_replies(each, seed) for each in prompts_by_value]
            replies = [reply for row in zip(*by_value, strict=True) for reply in row]
        else:
            by_row = [generator.tokenize_replies(row.prompt, row.replies) for row in self.rows]
            replies = [reply for row in by_row for reply in row]
        prompts = generator.tokenize_prompts([row.prompt for row in self.rows])
        prompts = [prompt for prompt in prompts for _ in range(value_count)]
        self.batch = CachedReplies(generator, prompts, replies)
        starts = range(0, len(replies), value_count)
        self._reply_ids = [self.batch.replies[start : start + value_count] for start in starts]
        self.prompt_texts = [words_in(row.prompt) for row in self.rows]
        self.reply_texts = list(map(generator.model.tokenizer.decode_after_word, self._reply_ids))
        self.phrasing_ids = cluster_phrasings(self.prompt_texts, self.reply_texts)

    def compute_phrasing_overlap(self, other: "ContrastSplit") -> float:
        """Returns the fraction of replies whose phrasing occurs for the same value in `other`."""
        phrasing_ids = cluster_phrasings(
            other.prompt_texts + self.prompt_texts, other.reply_texts + self.reply_texts
        )
        other_ids, own_ids = np.split(phrasing_ids, [len(other.rows)])
        return float((own_ids <= other_ids.max(0)).mean())  # ids are in order of first use

    def estimate_mean(self, scores: np.ndarray, token_mask: np.ndarray | None = None) -> Estimate:
        """Estimates the mean of `scores`, allowing for the sampling of prompts and of phrasings.

        There is a score for each contrast or, with `token_mask`, for each reply token.
        """
        group_ids = self.group_ids
        if token_mask is not None:
            group_ids = group_ids[self.batch.reply_indices // self.shape[1]]
        estimate = estimate_mean(scores, group_ids, token_mask)
        return add_phrasing_influences(estimate, self.group_ids, self.phrasing_ids)

    def _upload_by_layer(self, layers: Sequence[int], arrays: np.ndarray) -> dict[int, jax.Array]:
        by_layer = arrays.reshape(len(layers), *self.shape, -1)
        return dict(zip(layers, map(devices.replicate, by_layer), strict=True))

    def compute_gradients(self, layers: Sequence[int]) -> dict[int, jax.Array]:
        """Returns by layer the gradient of each reply's log probability, (contrasts, values, d)."""
        return self._upload_by_layer(layers, self.batch.compute_gradients(layers))

    def compute_states(self) -> dict[int, jax.Array]:
        """Returns by layer each reply's mean state after the common prefix, (contrasts, values, d).

        The common prefix would dilute replies of unequal length unequally. With personas the state
        is that of the shared text's last token, as in repeng.
        """
        generator, batch = self._generator, self.batch
        if self.rows[0].cued:
            prompts = generator.tokenize_prompts([each for row in self.rows for each in row.cued])
            batch = CachedReplies(generator, [p[:-1] for p in prompts], [p[-1:] for p in prompts])
            skip_counts = np.zeros(len(prompts), int)
        else:
            skip_counts = np.repeat(list(map(count_common_prefix, self._reply_ids)), self.shape[1])
        return self._upload_by_layer(
            generator.layers, batch.compute_mean_states(generator.layers, skip_counts)
        )
