"""Intervals over pairs, which allow for the draw of their sentences, cue words and frames.

Pairs that share a sentence form a group. Groups are still not independent: *The nurse said that*
and *The nurse cried because* share a cue word, and *The nurse said that* and *The pilot said that*
a frame. Another choice of words or frames would move many groups at once. So the variance adds
the squared influences of the cue words and of the frames to those of the groups, as a bootstrap
over crossed factors does (Owen and Eckles 2012).

Two factors scale the squared influence of a word or a frame:

- 1 − 1/n, if it is in n groups, since the groups' own terms already hold 1/n of its effect. A word
  that no two groups share adds nothing.
- 1 / (1 − s), if it is in a share s of the pairs, since the mean has absorbed that share of its
  effect. With six words for a value this is the usual 6/5.

Noise that belongs to no word and no frame is counted more than once, so the intervals err on the
wide side.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import scipy.sparse

from geoprobe.scores.intervals import Estimate, mean

FIXED = -1
"""In place of the number of a word or a frame that does not count as drawn."""

_FEWEST_GROUPS = 5  # for any interval, such as the verdict's; a map's need more
_LEAST_MARGIN = 0.005  # an effect this small comes from rare pairs, which most test sets lack
_UNSEEN_WORDS = 0.5


@dataclasses.dataclass(frozen=True, eq=False)
class Draws:
    """The groups, cue words and frames that pairs share, which make their results dependent.

    Attributes:
        groups: (pairs, 2): the base's group, and the group that the source comes from.
        parts: (pairs, 3): the base's cue word, the source's, and the frame, or `FIXED`. Words and
            frames are numbered in one sequence.
        count: How many words and frames there are, before `take` leaves any out.
    """

    groups: np.ndarray
    parts: np.ndarray
    count: int

    @classmethod
    def of(cls, groups: np.ndarray, words: np.ndarray, frames: np.ndarray) -> "Draws":
        """Builds the draws from `groups` and `words` (pairs, 2), and `frames` (pairs,).

        Each of the three is numbered from 0.
        """
        frames = np.where(frames == FIXED, FIXED, frames + words.max() + 1)
        parts = np.column_stack([words, frames])
        return cls(groups, parts, int(parts.max()) + 1)

    def take(self, rows: Any) -> "Draws":
        """The draws of the pairs `rows` alone. Words and frames keep their numbers."""
        return Draws(self.groups[rows], self.parts[rows], self.count)

    def _distinct(self, owners: np.ndarray) -> np.ndarray:
        """(2, n): the distinct combinations of a drawn word or frame and an owner.

        `owners` (pairs, 3) gives the pair or the group that each entry of `parts` belongs to.
        """
        is_drawn = self.parts != FIXED
        return np.unique([self.parts[is_drawn], owners[is_drawn]], axis=1)

    @functools.cached_property
    def _to_parts(self) -> scipy.sparse.csr_array:
        """(count, pairs): turns the pairs' influences into those of the words and the frames."""
        size = len(self.parts)
        parts, pairs = self._distinct(np.tile(np.arange(size)[:, None], 3))
        shares = np.bincount(parts)[parts] / size
        groups = np.bincount(self._distinct(self.groups[:, [0, 1, 0]])[0])[parts]
        # What all pairs have has no influence, since the pairs' influences add up to 0.
        factors = np.where(shares < 1, 1 - 1 / groups, 0) / np.where(shares < 1, 1 - shares, 1)
        return scipy.sparse.csr_array((factors**0.5, (parts, pairs)), (self.count, size))

    def average(self, numbers: np.ndarray, how: Any = mean) -> Estimate:
        """Estimates the mean of one number for each pair. `how` is `mean` or `proportion`.

        A pair whose source is from another group than its base counts towards both groups.
        """
        bases, sources = self.groups.T
        found = how(numbers, np.ones(len(numbers)), bases)
        influences = (numbers.astype(np.float64) - found.value) / len(numbers)
        apart = bases != sources
        names, member = np.unique(np.r_[bases, sources[apart]], return_inverse=True)
        found = dataclasses.replace(
            found,
            influence=np.bincount(member, np.r_[influences, influences[apart]]),
            shared=self._to_parts @ influences,
            groups=names,
            fewest=_FEWEST_GROUPS,
            least_margin=_LEAST_MARGIN,
        )
        if found.trials is None:
            return found
        return dataclasses.replace(found, trials=min(found.trials, self._trials(found)))

    def _trials(self, proportion: Estimate) -> float:
        """How many independent trials a proportion over these pairs is worth, at most.

        If the model gets all of twelve cue words right, that is twelve trials, however many frames
        each word is in: a thirteenth word might fail in all of them. So the variance and the spread
        of the hits each get the term that half of such a word would add. It is infinite if no cue
        word counts as drawn.
        """
        words = np.setdiff1d(self.parts[:, :2], [FIXED]).size
        if not words:
            return np.inf
        variance = (proportion.influence**2).sum() + (proportion.shared**2).sum()
        spread = proportion.value * (1 - proportion.value)
        return (spread + _UNSEEN_WORDS / words) / (variance + _UNSEEN_WORDS / words**2)

    def widened(self, estimate: Estimate) -> Estimate:
        """A copy of `estimate` whose interval also allows for the draw of cue words and frames.

        `estimate` has one influence for each group of the pairs' bases, which its pairs share
        equally.
        """
        member = np.unique(self.groups[:, 0], return_inverse=True)[1]
        influences = (estimate.influence / np.bincount(member))[member]
        return dataclasses.replace(estimate, shared=self._to_parts @ influences)
