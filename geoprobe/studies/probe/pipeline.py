"""The stages that `probe` and the experiments share."""

import dataclasses
import functools

from geoprobe.core.checks import as_rank
from geoprobe.core.head import Head
from geoprobe.core.place import Place
from geoprobe.data.concepts.concept import Concept, as_concept
from geoprobe.data.corpora.example import Example
from geoprobe.data.corpora.reading import find_concept
from geoprobe.models.model import Model
from geoprobe.models.readouts.runner import open_network
from geoprobe.models.text.vocabulary import Partition
from geoprobe.studies.common.text.formatting import infer_spacing
from geoprobe.studies.common.text.weighted_contexts import ContextSplits
from geoprobe.studies.probe.contexts.corpus import Corpus, load_examples
from geoprobe.studies.probe.contexts.inner_site import move_splits
from geoprobe.studies.probe.contexts.long_words import has_mostly_long_words
from geoprobe.studies.probe.options import ProbeOptions
from geoprobe.studies.probe.trainer import Trainer
from geoprobe.studies.probe.verdict.held_out import HeldOut, Lexemes, group_lexemes, hold_out_words


@dataclasses.dataclass(frozen=True)
class ProbePipeline:
    """The stages of probing one concept in one model, each computed on first use."""

    model: Model
    options: ProbeOptions

    @property
    def layer(self) -> int | None:
        """The block whose output is probed; None for the final state."""
        return self.model.check_layer(self.options.layer)

    @property
    def is_affine(self) -> bool:
        """Whether the logits are an affine map of the probed state, so swaps need no model run."""
        return self.layer is None and self.model.network.logit_cap is None

    @functools.cached_property
    def concept(self) -> Concept:
        """The option `concept`, or else the concept that the examples' own words give."""
        if self.options.concept is None and self.options.examples is not None:
            return find_concept(self.options.examples, self.options.columns)
        return as_concept(self.options.concept)

    @functools.cached_property
    def examples(self) -> list[list[Example]]:
        """The examples and the test examples, as the model sees them. Either may be empty."""
        sources = self.options.examples, self.options.test_examples
        return [load_examples(self.model, self.concept, each, self.options) for each in sources]

    @functools.cached_property
    def partition(self) -> Partition:
        """The concept in the model's tokens."""
        space = infer_spacing(self.examples[0], self.options.space)
        return self.model.partition(self.concept, space=space)

    @functools.cached_property
    def head(self) -> Head:
        """The model's output layer, with the concept's words marked by value."""
        return self.model.head_over(self.partition)

    @property
    def rank(self) -> int:
        """The option `rank`, or else the number of values minus one."""
        return as_rank(self.options.rank, len(self.concept.values), self.head.embeddings.shape[1])

    @functools.cached_property
    def corpus(self) -> Corpus:
        """The contexts and their final states. This is the stage that runs the model."""
        if not self.is_affine:
            open_network(self.model)
        return Corpus(self.model, self.concept, self.partition, self.options, self.examples)

    @functools.cached_property
    def final_splits(self) -> ContextSplits:
        """The contexts at the final state, whichever site is probed."""
        return self.corpus.split(self.options.seed)

    @functools.cached_property
    def splits(self) -> ContextSplits:
        """The contexts at the probed site."""
        return self.move_to_site(self.final_splits, self.options.seed)

    def move_to_site(self, splits: ContextSplits, seed: int) -> ContextSplits:
        """Moves `splits` from the final state to the probed site."""
        if self.is_affine:
            return splits
        place, cache = Place.of(self.layer), self.options.cache
        return move_splits(self.model, self.concept, self.head, splits, place, seed, cache)

    @functools.cached_property
    def trainer(self) -> Trainer:
        """The trainer that fits the methods on the training split."""
        return Trainer(
            train=self.splits.train,
            head=self.head,
            model_fingerprint=self.model.fingerprint,
            rank=self.rank,
            seed=self.options.seed,
            spillover_weight=self.options.spillover_weight,
            cache=self.options.cache,
            uses_long_words=has_mostly_long_words(self.splits.train),
        )

    @functools.cached_property
    def lexemes(self) -> Lexemes:
        """The groups of words that are held out or shuffled together."""
        return group_lexemes(self.trainer, self.concept, self.partition)

    @functools.cached_property
    def held_out(self) -> HeldOut | None:
        """The words that a second fit never sees; None if there are too few."""
        return hold_out_words(self.trainer, self.partition, self.lexemes, self.splits.test)
