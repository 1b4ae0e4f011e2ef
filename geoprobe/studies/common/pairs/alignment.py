"""Matches the tokens of each source sentence with those of its base, for swaps between them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from geoprobe.core.patch import Edit, Patch
from geoprobe.core.place import Place
from geoprobe.studies.common.pairs.contexts import PairedContexts


class AlignedTokens(NamedTuple):
    """Tokens of bases, each aligned with one token of its pair's source.

    Each array has an entry for each token: its pair's index, and its position in each sentence.
    """

    pairs: np.ndarray
    in_base: np.ndarray
    in_source: np.ndarray

    def among(self, rows: np.ndarray) -> "AlignedTokens":
        """Keeps the tokens of the pairs in the sorted `rows`, and renumbers those pairs from 0."""
        mask = np.isin(self.pairs, rows)
        return AlignedTokens(
            np.searchsorted(rows, self.pairs[mask]), self.in_base[mask], self.in_source[mask]
        )


def count_region_tokens(contexts: PairedContexts) -> np.ndarray:
    """Returns each region's token count in the base and the source, (2, pairs, regions)."""
    counts = np.where(contexts.positions < 0, 0, contexts.positions - contexts.starts + 1)
    return counts[np.stack(contexts.pairs[:2])]


def align_tokens(
    contexts: PairedContexts, regions: Iterable[int], counts: np.ndarray
) -> AlignedTokens:
    """Aligns the last `counts[pair, region]` tokens of `regions` in each pair.

    A base's tokens are aligned with its source's from the end of each region.
    """
    chunks = []
    for region in regions:
        pairs, offsets = np.nonzero(counts[:, region, None] > np.arange(counts.max(initial=1)))
        in_base = contexts.positions[contexts.pairs.bases[pairs], region] - offsets
        in_source = contexts.positions[contexts.pairs.sources[pairs], region] - offsets
        chunks.append(np.stack([pairs, in_base, in_source]))
    tokens = np.hstack(chunks)
    # Two regions may end in one token.
    return AlignedTokens(*tokens[:, np.unique(tokens[:2], axis=1, return_index=True)[1]])


def find_differing_tokens(contexts: PairedContexts) -> AlignedTokens:
    """Returns each pair's aligned tokens, from its first differing token on.

    Base and source are aligned from the end of each region. Later tokens count even if equal.
    """
    tokens = align_tokens(
        contexts, range(contexts.positions.shape[1]), count_region_tokens(contexts).min(0)
    )
    prefix_lengths = np.array(list(map(contexts.remainder.shared_start, *contexts.pairs[:2])))
    return AlignedTokens(
        *(array[tokens.in_base >= prefix_lengths[tokens.pairs]] for array in tokens)
    )


def create_source_patch(
    contexts: PairedContexts,
    rows: np.ndarray,
    tokens: AlignedTokens,
    place: Place,
    edit: Edit | None = None,
) -> Patch:
    """Builds a patch that gives the bases' `tokens` their sources' activations at `place`.

    It has one run for each pair in the sorted `rows`. `edit` may have a subspace, and a mask with
    one row for each run.
    """
    runs, in_base, in_source = tokens.among(rows)
    edit = edit or Edit()
    values = contexts.remainder.locate_states(place, contexts.pairs.sources[rows][runs], in_source)
    return Patch(place, runs, in_base, edit.take(runs)._replace(values=values))
