"""Which tokens of a context each of a task's regions covers."""

import itertools
from collections.abc import Sequence

import numpy as np

from geoprobe.core.errors import notify
from geoprobe.core.sequences import count_common_prefix
from geoprobe.data.tasks.task import Sentence, Task
from geoprobe.models.model import Model


def _find_last_tokens(
    model: Model, task: Task, sentences: Sequence[Sentence], sequences: list[list[int]]
) -> np.ndarray:
    """Returns the position of each span's last token or -1, (sentences, spans), in text order.

    Positions are computed from the sequence's end, since its start may be truncated.
    """
    opening_length = len(model.tokenizer.opening)
    region_count = len(task.regions)
    prefixes = [t.rstrip(" \t") for s in sentences for t in itertools.accumulate(s.written)]
    prefix_tokens = model.tokenizer.plain(prefixes)
    positions = []
    split_token_count = 0
    for row, (sentence, sequence) in enumerate(zip(sentences, sequences, strict=True)):
        text_tokens = prefix_tokens[(row + 1) * region_count - 1]
        for region, span in enumerate(sentence.written):
            prefix = prefix_tokens[row * region_count + region]
            common_length = count_common_prefix([prefix, text_tokens])
            split_token_count += common_length < len(prefix) and bool(span.strip())
            position = (
                len(sequence) - len(text_tokens) + common_length - (common_length == len(prefix))
            )
            if task.opens and region == 0 and not span.strip():
                position = opening_length - 1
            elif not span.strip() or position < opening_length:
                position = -1
            positions.append(min(position, len(sequence) - 1))
    if split_token_count:
        notify(
            f"{split_token_count:,} regions end inside a token, which then serves as their site."
        )
    return np.reshape(positions, (len(sentences), region_count))


def _find_first_tokens(positions: np.ndarray, text_start: int) -> np.ndarray:
    """Returns the position of each span's first token, given the `positions` of the last ones.

    Each context's text begins at the position `text_start`. An empty span keeps its -1.
    """
    ends = np.maximum.accumulate(np.maximum(positions, text_start - 1), axis=1)
    previous_ends = np.pad(ends[:, :-1], ((0, 0), (1, 0)), constant_values=text_start - 1)
    return np.minimum(previous_ends + 1, positions)


def locate_regions(
    model: Model, task: Task, sentences: Sequence[Sentence], sequences: list[list[int]]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions of each region's last token, and those of its first.

    Both arrays are (sentences, regions), with -1 where a region is empty.
    """
    ends = _find_last_tokens(model, task, sentences, sequences)
    starts = _find_first_tokens(ends, 0 if task.templated else len(model.tokenizer.opening))
    text_order = np.argsort([sentence.regions_in_text for sentence in sentences])
    return np.take_along_axis(ends, text_order, 1), np.take_along_axis(starts, text_order, 1)
