"""What erasing a subspace costs on ordinary text. As in `attach`, opening tokens stay unedited."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from geoprobe.core.arrays import matmul
from geoprobe.core.errors import InputError
from geoprobe.core.patch import erasing
from geoprobe.core.place import FINAL, Place
from geoprobe.core.subspace import Subspace
from geoprobe.models.readouts.runner import Runner
from geoprobe.models.sampling import TOP_P
from geoprobe.scores.affine.tiles import logit_tiles, row_tiles
from geoprobe.scores.intervals import stored_interval
from geoprobe.studies.common.text import sequences as strings
from geoprobe.studies.common.text.cost import (
    ROW_BATCH_SIZE,
    compute_divergence,
    compute_divergences,
    compute_perplexity,
    estimate_token_mean,
)
from geoprobe.studies.common.text.logit_table import LogitTable
from geoprobe.studies.common.text.weighted_contexts import WeightedContexts
from geoprobe.studies.probe.pipeline import ProbePipeline
from geoprobe.studies.probe.result import ScoreSummary

_DEFAULT_TOKENS = 1024  # how many are scored by default
_USER_TOKENS = 4096  # how many are scored of the user's ordinary text


@jax.jit
def _compute_affine_divergences(
    before: Any, coordinates: Any, directions: Any, tokens: Any
) -> jax.Array:
    """Returns (3, rows): the surprisal before and after erasure, and the KL divergence in bits.

    The erased logits are the logits `before`, less `directions` times the row's coordinates.
    """

    def compare_row(row: Any) -> jax.Array:
        logits, point, token = row
        projection = point[0] * directions[:, 0] if len(point) == 1 else matmul(directions, point)
        return compute_divergence(logits, logits - projection, token)

    return jax.lax.map(compare_row, (before, coordinates, tokens), batch_size=ROW_BATCH_SIZE).T


class OrdinaryText:
    """The text on which the cost of erasure is measured: positions, each with its next token.

    `kind` says where the text is from, such as "sampled text".
    """

    def __init__(
        self,
        pipeline: ProbePipeline,
        kind: str,
        positions: WeightedContexts,
        targets: Sequence[int],
    ) -> None:
        self._model = model = pipeline.model
        self._place = Place.of(pipeline.layer)
        self.kind, self._positions = kind, positions
        self._targets = np.array(targets)
        lengths = np.array([len(context) for context in positions.tokens])
        self._is_edited = (lengths > model.tokenizer.unedited)[:, None]
        self._logits = LogitTable(model.unembed, positions.states, len(pipeline.head.bias))

    @classmethod
    def select(cls, pipeline: ProbePipeline, lines: Sequence[str] | None) -> "OrdinaryText":
        """Returns the user's `lines`, or the run's running text, or else the model's samples.

        A model that cannot be sampled gets random words of the test sentences.
        """
        model, corpus, tokenizer = pipeline.model, pipeline.corpus, pipeline.model.tokenizer
        seed, cache = pipeline.options.seed, pipeline.options.cache
        max_tokens = _DEFAULT_TOKENS
        if lines is not None:
            reason = "the cost of erasure takes no more"
            text = strings.encode_lines(model, lines, _USER_TOKENS, seed, cache, reason)
            kind, max_tokens = "your ordinary text", _USER_TOKENS
        elif corpus.text:
            text = corpus.text
            kind = "your text" if corpus.source["kind"] == "text" else "sampled text"
        elif model.masked or not (tokenizer.opening or tokenizer.special.boundary):
            anywhere = pipeline.final_splits.everywhere
            words = [tokenizer.words([e.fact], e.space)[0] for e in anywhere.examples]
            rows = np.flatnonzero([tokenizer.is_one_token(tokens[:1]) for tokens in words])
            targets = [words[row][0] for row in rows]
            return cls(pipeline, "words of the test sentences", anywhere.take(rows), targets)
        else:
            text = strings.sample_strings(model, _DEFAULT_TOKENS, TOP_P, seed, cache)
            kind = "sampled text"
        targets = [token for string in text.tokens for token in string[text.skipped :]][:max_tokens]
        return cls(pipeline, kind, text.positions().take(np.arange(len(targets))), targets)

    def __len__(self) -> int:
        return len(self._targets)

    @functools.cached_property
    def _runner(self) -> Runner:
        return Runner(self._model, self._positions.tokens, [self._place], with_past=False)

    def _compute_erased_states(self, subspace: Subspace) -> np.ndarray:
        place = self._place
        if place == FINAL:
            states = self._positions.states
            return np.where(self._is_edited, subspace.erase(states), states)
        runner = self._runner
        finals = runner.recording.edited(place, erasing(subspace), self._model.tokenizer.unedited)
        states = finals.fetch(runner.slots(np.arange(len(runner.last)), runner.last))
        if not np.isfinite(states).all():
            raise InputError(
                f"Erasure at {place} gave NaN or infinity; check the subspace's scale."
            )
        return states

    def _compare_tiles(self, subspace: Subspace) -> Iterator[jax.Array]:
        network, states = self._model.network, self._positions.states
        tiles = zip(row_tiles(len(self)), self._logits, strict=True)
        if self._place == FINAL and network.logit_cap is None:
            directions = matmul(network.output_layer[0], subspace.write)
            points = np.asarray(subspace.coordinates(states)) * self._is_edited
            for rows, before in tiles:
                yield _compute_affine_divergences(
                    before, points[rows], directions, self._targets[rows]
                )
        else:
            erased = logit_tiles(self._model.unembed, self._compute_erased_states(subspace))
            for (rows, before), after in zip(tiles, erased, strict=True):
                yield compute_divergences(before, after, self._targets[rows])

    def measure_cost(self, subspace: Subspace) -> ScoreSummary:
        """Returns the perplexity before and after erasure, and the KL divergence in bits."""
        table = np.hstack(list(map(np.asarray, self._compare_tiles(subspace))))
        summary: ScoreSummary = {"scores": {}, "intervals": {}}
        for field, row in zip(("perplexity", "erased_perplexity", "erased_kl"), table, strict=True):
            estimate = estimate_token_mean(row[: len(self)], self._positions.groups)
            in_bits = [estimate.value, *stored_interval(estimate)]
            values = in_bits if field == "erased_kl" else compute_perplexity(estimate)
            summary["scores"][field], *summary["intervals"][field] = values
        return summary
