"""The pairs that a trace's accuracy and verdict are about."""

import dataclasses
import functools

import numpy as np

from geoprobe.core.errors import without_notices
from geoprobe.data.tasks.task import Task
from geoprobe.results.pairing import Pairing
from geoprobe.scores.draws import Draws
from geoprobe.scores.intervals import Estimate, proportion
from geoprobe.studies.common.pairs.clusters import assign_clusters
from geoprobe.studies.common.pairs.selection import compute_baseline_margins, swap_base_and_source
from geoprobe.studies.trace.rows import Accuracy
from geoprobe.studies.trace.stages import Stages


class Evidence:
    """The pairs that a trace's accuracy and verdict count: a test task's, or else all pairs.

    Nothing is fitted for the accuracy, and the verdict holds out each word in turn. So neither
    needs the split, which would let the seed decide a small task.

    Attributes:
        all_pairs: The training pairs and then the test pairs.
        start: The index in `all_pairs` of the first pair that counts.
        draws: Which of the counted pairs share sentences, cue words or frames, for their intervals.
        unfiltered_task: The counted pairs before `only_correct` dropped any.
    """

    def __init__(self, stages: Stages) -> None:
        self.stages, self.grid = stages, stages.grid
        model, options = self.grid.model, self.grid.options
        train, test = self.grid.train_task, self.grid.test_task
        self.has_test_task = options.test_task is not None
        self.all_pairs = train.pairs + test.pairs
        self.start = len(train.pairs) if self.has_test_task else 0
        self.unfiltered_task = self._select_counted(train, test)
        self.draws = assign_clusters(self.unfiltered_task, model.tokenizer.decode)
        if options.only_correct:
            unfiltered = dataclasses.replace(options, only_correct=False)
            with without_notices():  # the first split gave them
                splits = unfiltered.split(model, options.task, options.test_task)
            self.unfiltered_task = self._select_counted(*splits)

    def _select_counted(self, train: Task, test: Task) -> Task:
        pairs = test.pairs if self.has_test_task else train.pairs + test.pairs
        return dataclasses.replace(test, pairs=pairs)

    def _get_baseline(self, name: str) -> np.ndarray:
        if self.has_test_task:
            return self.stages.test_baseline[name]
        return np.concatenate([self.stages.train_baseline[name], self.stages.test_baseline[name]])

    @functools.cached_property
    def accuracy(self) -> Estimate:
        """How often the base's own answer beats the source's, with no swap."""
        return self.draws.average(self._get_baseline("margins") < 0, proportion)

    @functools.cached_property
    def _unfiltered(self) -> tuple[Draws, np.ndarray]:
        """The draws and the margins of `unfiltered_task`."""
        model, options, task = self.grid.model, self.grid.options, self.unfiltered_task
        if not options.only_correct:
            return self.draws, self._get_baseline("margins")
        return assign_clusters(task, model.tokenizer.decode), compute_baseline_margins(
            model, task, options.cache
        )

    def estimate_unfiltered_accuracy(self) -> Estimate:
        """Returns `accuracy` over the pairs that `only_correct` dropped too."""
        draws, margins = self._unfiltered
        return draws.average(margins < 0, proportion)

    def estimate_cue_effect(self) -> Estimate:
        """Returns the mean log odds of the source's answer after the source, less after the base.

        Unlike the accuracy, it is invariant to a preference for one answer in every sentence. It
        includes the pairs that `only_correct` dropped.
        """
        draws, margins = self._unfiltered
        swapped_task = swap_base_and_source(self.unfiltered_task)
        source_margins = -compute_baseline_margins(
            self.grid.model, swapped_task, self.grid.options.cache
        )
        return draws.average(source_margins - margins)

    def summarise_accuracy(self) -> Accuracy:
        """Returns `Trace.accuracy`."""
        value, (low, high) = self.accuracy.value, self.accuracy.interval()
        is_top = self._get_baseline("top_token")
        top_token = float(is_top.mean())
        return Accuracy(value=value, low=low, high=high, top_token=top_token, pairs=len(is_top))

    def build_pairing(self) -> Pairing:
        """Returns the pairs' influences on the accuracy and on the log odds of all swaps so far."""
        texts = [[sentence.text for sentence in pair.sentences] for pair in self.all_pairs]
        test, test_texts = self.grid.test, texts[len(self.grid.train_task.pairs) :]
        log_odds = {
            f"{layer}/{region}/{method}": test.average(effects, region)
            for method, sites in self.stages.effects.items()
            for (layer, region), effects in sites.items()
        }
        pairing = Pairing.from_estimates(test_texts, test.contexts.draws.groups[:, 0], log_odds)
        accuracy = {"accuracy": self.accuracy}
        return pairing | Pairing.from_estimates(
            texts[self.start :], self.draws.groups[:, 0], accuracy
        )
