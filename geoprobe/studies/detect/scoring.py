"""The inputs and outputs of `Detector.score`: checked texts, their states, and their scores."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from geoprobe.core.arrays import matmul
from geoprobe.core.errors import InputError, notify
from geoprobe.core.place import Place
from geoprobe.data.labelled.loading import Content, last_turn
from geoprobe.data.messages import ChatForm, as_messages
from geoprobe.data.tables.cells import is_list, listed
from geoprobe.models.model import Model
from geoprobe.models.text.spans import spans_of, token_texts
from geoprobe.results.rendering import spreadsheet
from geoprobe.results.rendering.templates import render_page
from geoprobe.scores.affine.tiles import row_tiles

_BATCH_TEXT_COUNT, _BATCH_TOKEN_COUNT = 256, 16_384
MAX_SHOWN_TEXTS = 200


def check_contents(texts: Any) -> list[Content]:
    """Checks a user's texts or chats, and returns them as a list. A single one is accepted too."""
    if isinstance(texts, Mapping) or hasattr(texts, "columns") or hasattr(texts, "column_names"):
        raise InputError("score takes a list of texts or of chats; pass the table's text column.")
    items = listed(texts)
    if items and isinstance(items[0], Mapping):  # the messages of a single chat
        items = [items]
    contents = [
        as_messages(item, f"texts, row {row}") if is_list(item) else item
        for row, item in enumerate(items)
    ]
    for row, content in enumerate(contents):
        if not (isinstance(content, str | tuple) and last_turn(content).strip()):
            raise InputError(f"texts, row {row}: expected a text or a chat, not {content!r:.40}.")
    return contents


def wrap_plain_texts(contents: Iterable[Content], form: ChatForm) -> Iterator[Content]:
    """Yields each chat as it is, and each plain text as the last turn of a chat of this `form`."""
    wrapped_count = 0
    for content in contents:
        wrapped_count += isinstance(content, str)
        yield form.wrap(content) if isinstance(content, str) else content
    if wrapped_count and ("user", "") in form.wrap("text"):
        notify(
            f"The detector was fitted on replies to varying prompts, and {wrapped_count:,} plain "
            "texts were scored as replies to an empty prompt; pass chats to include the prompts."
        )


def stream_token_states(
    model: Model, contents: Iterable[Content], layer: int, chat: bool, max_tokens: int
) -> Iterator[tuple[Content, list[str], np.ndarray]]:
    """Yields each content with its tokens' texts and states (tokens, d), in bounded memory."""
    truncated_count = 0
    for batch in itertools.batched(contents, _BATCH_TEXT_COUNT):
        spans = spans_of(model, batch, chat, max_tokens)
        truncated_count += sum(span.is_cut for span in spans)
        chunk_ids = np.cumsum([len(span.positions) for span in spans]) // _BATCH_TOKEN_COUNT
        for indices in np.split(np.arange(len(batch)), np.flatnonzero(np.diff(chunk_ids)) + 1):
            sequences = tuple(spans[index].tokens for index in indices)
            positions = tuple(spans[index].positions for index in indices)
            states = model.states_at(sequences, positions, Place(layer))
            by_text = np.split(states, np.cumsum(list(map(len, positions)))[:-1])
            for index, text_states in zip(indices, by_text, strict=True):
                span = spans[index]
                tokens = token_texts(model, span.tokens[span.first : span.stop])
                yield batch[index], tokens, text_states
    if truncated_count:
        limit = min(max_tokens, model.tokenizer.window)
        notify(f"{truncated_count:,} scored texts are over {limit:,} tokens; their ends were kept.")


@jax.jit
def _project_tile(states: jax.Array, weight: jax.Array) -> jax.Array:
    return matmul(states, weight.T)


def project_token_states(states: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Returns `states @ weight.T` as float64 (tokens, values), computed in tiles of one shape."""
    tiles = [_project_tile(states[rows], weight) for rows in row_tiles(len(states))]
    return np.concatenate(jax.device_get(tiles), dtype=float)[: len(states)]


def compute_score_weights(labels: np.ndarray, value_count: int) -> np.ndarray:
    """Returns the weights (n, values) that reduce each of n rows of logits to one score.

    With two values, the score is the log odds of the second, whatever `labels` (n,) holds. With
    more, it is the logit of the row's label minus the mean of the other logits.
    """
    one_hot = np.eye(value_count)[np.ones_like(labels) if value_count == 2 else labels]
    return (value_count * one_hot - 1) / (value_count - 1)


def render_token_scores(texts: Sequence[Mapping[str, Any]], whole_page: bool) -> str:
    """Renders as HTML `texts`, each with the fields of a `ScoredText` and optionally a `label`."""
    template = Path(__file__).with_name("scores.html")
    return render_page(template, "Scored texts", in_notebook=not whole_page, texts=texts)


@dataclasses.dataclass(frozen=True)
class ScoredText:
    """One text as a detector reads it.

    Attributes:
        text: The text, or a chat's last turn.
        value: The value that the detector gives it.
        probabilities: The probability of each value.
        score: With two values, the log odds of the second. With more, the logit of `value` less
            the mean of the other logits.
        tokens: The text of each token that was pooled.
        token_scores: The score of each token's state. `score` is their mean, or the last of them.
    """

    text: str
    value: str
    probabilities: dict[str, float]
    score: float
    tokens: list[str]
    token_scores: list[float]

    def to_row(self) -> dict[str, Any]:
        """Returns the fields as one flat row, with `tokens` and `token_scores` as JSON text."""
        rounded = [round(score, 4) for score in self.token_scores]
        return {
            "text": self.text,
            "value": self.value,
            "probability": self.probabilities[self.value],
            "score": self.score,
            **{f"probability_{value}": p for value, p in self.probabilities.items()},
            "tokens": json.dumps(self.tokens, ensure_ascii=False),
            "token_scores": json.dumps(rounded),
        }

    def _repr_html_(self) -> str:
        return ScoredTexts([self]).to_html(whole_page=False)


class ScoredTexts(list[ScoredText]):
    """The result of `Detector.score`: a list, which a notebook shows with its tokens coloured."""

    def to_rows(self) -> list[dict[str, Any]]:
        """Returns flat rows, for `pandas.DataFrame`."""
        return [scored.to_row() for scored in self]

    def to_csv(self) -> str:
        """Returns `to_rows` as CSV. Text that a spreadsheet would run gets a leading apostrophe."""
        return spreadsheet.render_rows(self.to_rows()).lstrip("\ufeff")

    def to_html(self, whole_page: bool = True) -> str:
        """Returns a self-contained page with each token coloured by its score."""
        return render_token_scores(list(map(dataclasses.asdict, self)), whole_page)

    def _repr_html_(self) -> str:
        hidden_count = len(self) - MAX_SHOWN_TEXTS
        footer = f"<p>And {hidden_count:,} more texts.</p>" if hidden_count > 0 else ""
        return ScoredTexts(self[:MAX_SHOWN_TEXTS]).to_html(whole_page=False) + footer
