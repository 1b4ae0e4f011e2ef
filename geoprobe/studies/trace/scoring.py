"""The scores of a trace's cells: those of the interchange, and the information scores."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from geoprobe.core.subspace import Subspace
from geoprobe.models.readouts.remainder import DeviceOutputs
from geoprobe.scores.inner.estimates import estimate_scores, estimate_spillover
from geoprobe.scores.inner.sweeps import Request, sweep_in_batches
from geoprobe.scores.interchange import Divergences, as_divergence, summarise_softmax
from geoprobe.scores.intervals import Estimate, as_columns, proportion
from geoprobe.studies.trace.grid import Grid
from geoprobe.studies.trace.swaps import Swaps


class SwapScorer:
    """Scores the swaps of one split."""

    def __init__(self, swaps: Swaps) -> None:
        self.swaps, self._contexts = swaps, swaps.contexts

    @functools.cached_property
    def _divergences(self) -> Divergences:
        remainder, pairs = self._contexts.remainder, self._contexts.pairs
        return Divergences(remainder.unembed, remainder.baseline.final[pairs.sources])

    def _is_source_answer(self, token_ids: np.ndarray) -> np.ndarray:
        return (token_ids[:, None] == self._contexts.first_tokens).any(1)

    @functools.cached_property
    def _unswapped_scores(self) -> tuple[np.ndarray, np.ndarray]:
        final_states = self._contexts.remainder.baseline.final
        return self._divergences([final_states[self._contexts.pairs.bases]])[0]

    def measure_baseline(self) -> dict[str, np.ndarray]:
        """Returns the unswapped `margins`, `final` states, and the sources' `top_token` matches."""
        remainder = self._contexts.remainder
        sources = remainder.baseline.final[self._contexts.pairs.sources]
        return {
            "margins": self.swaps.baseline_margins,
            "top_token": self._is_source_answer(summarise_softmax(remainder.unembed, sources)[1]),
            "final": remainder.unchanged.final,
        }

    def score_next_tokens(
        self, outputs: Sequence[DeviceOutputs]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Compares each pair's next-token distribution after some swaps with that of its source.

        Returns for each swap the KL divergences, and whether the top token starts the source's
        answer.
        """
        # Swaps that changed nothing share one pass over the vocabulary.
        computed = iter(self._divergences([one.final for one in outputs if one.is_computed.any()]))
        scores = [
            next(computed) if one.is_computed.any() else self._unswapped_scores for one in outputs
        ]
        return [(bits, self._is_source_answer(token_ids)) for bits, token_ids in scores]

    def score_interchanges(
        self, regions: Sequence[int], outputs: Sequence[DeviceOutputs]
    ) -> list[dict[str, Estimate]]:
        """Returns each swap's `log_odds`, `interchange_accuracy`, `top_token` and `kl`."""
        swaps, scores = self.swaps, []
        for region, margins, (divergences, is_top) in zip(
            regions,
            map(swaps.compute_margins, outputs),
            self.score_next_tokens(outputs),
            strict=True,
        ):
            scores.append(
                {
                    "log_odds": swaps.average(margins - swaps.baseline_margins, region),
                    "interchange_accuracy": swaps.average(margins > 0, region, proportion),
                    "top_token": swaps.average(is_top, region, proportion),
                    "kl": as_divergence(swaps.average(divergences, region)),
                }
            )
        return scores


def score_information(
    grid: Grid, layer: int, regions: Sequence[int], subspaces: Sequence[Subspace]
) -> list[dict[str, Any]]:
    """Returns each site's information scores and spillover on the test pairs, with intervals.

    `node_error` is the scores' last change as quadrature nodes were added, and `settled` is whether
    that was within the tolerance.
    """
    test = grid.test.contexts
    requests = [
        Request(test.site(layer, region), subspace, test.get_weights(region), test.values)
        for region, subspace in zip(regions, subspaces, strict=True)
    ]
    rows = []
    for sweeps in sweep_in_batches(requests):
        scores = estimate_scores(sweeps, test.groups)
        spillovers = estimate_spillover(sweeps, grid.concept_token_mask, test.groups)
        for sweep, estimates, spillover in zip(sweeps, scores, spillovers, strict=True):
            for field, estimate in (estimates | {"spillover": spillover}).items():
                estimates[field] = as_divergence(test.draws.widened(estimate))
            convergence = {"node_error": sweep.change, "settled": sweep.settled}
            rows.append(as_columns(estimates) | convergence)
    return rows
