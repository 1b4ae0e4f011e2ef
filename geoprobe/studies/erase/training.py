"""The method `trained`: a LoRA that is trained on the paper's erasure and stability.

The loss of a step has three terms:

- erasure: the Huber distance of each sentence's log odds from the mean of its frame;
- kept tasks: the Huber distance of their sentences' log odds from the baseline's;
- stability: the KL divergence from the baseline on text, in bits a token.

None needs labels, so any word may fill a frame's slot.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from geoprobe.core import devices
from geoprobe.core.arrays import matmul
from geoprobe.core.site import Odds
from geoprobe.core.weight_edit import WeightEdit
from geoprobe.models.model import Model
from geoprobe.models.network import unembed
from geoprobe.models.readouts.packed import PackedOdds, compute_log_odds
from geoprobe.models.readouts.runner import open_network
from geoprobe.models.readouts.word_scores import Lookup
from geoprobe.studies.erase.frames import FrameSet
from geoprobe.studies.erase.lora import LoraOptimizer
from geoprobe.studies.erase.minibatches import (
    STEP_TOKENS,
    ContrastTable,
    Example,
    ExampleSampler,
    cycle_shuffled,
)
from geoprobe.studies.erase.options import EraseOptions
from geoprobe.studies.erase.reference_text import ReferenceText

_CHECKPOINT_COUNT = 8
_PEAK_LEARNING_RATE = 0.015
_WARMUP_FRACTION = 0.15
_HUBER_DELTA = 0.5  # nats
_TEXT_TOKENS, _KEPT_TOKENS = 48, 64  # of a step's; the rest are for the task to erase
_GROUP_SIZE = 12
_TEXT_WEIGHT_TIMES_BUDGET = 0.04
_MAX_KEPT_GAIN = 1.3
_MAX_WEIGHT_FACTOR = 3


class _Step(NamedTuple):
    """A step's groups of sentences to erase and to keep, and its string of the text."""

    groups: list[list[Example]]
    kept_groups: list[list[Example]]
    string_index: int

    @property
    def kept(self) -> list[Example]:
        return list(itertools.chain(*self.kept_groups))


class _LossInputs(NamedTuple):
    """The arrays of one step's loss. Padding has a weight of 0.

    Attributes:
        group_ids: (rows,): each sentence's group; -1 for one with a target.
        targets: (rows, contrasts): the log odds to keep in a kept task, and else 0.
        text_rows: The rows of the final states that predict the text.
    """

    lookup: Lookup
    odds: Odds
    group_ids: Any
    targets: Any
    weights: Any
    text_rows: Any
    text_weights: Any
    baseline_states: Any


def compute_loss(final: jax.Array, output: Any, inputs: _LossInputs) -> jax.Array:
    """Returns a step's loss from its `final` states. `output` is the output layer and its cap."""
    log_odds = compute_log_odds(output, final, inputs.lookup, inputs.odds)
    ids = inputs.group_ids
    in_group = (ids[:, None] == ids[None]) & (ids[:, None] >= 0)
    means = matmul(in_group / jnp.maximum(in_group.sum(1, keepdims=True), 1), log_odds)
    distances = (
        optax.huber_loss(log_odds - means, inputs.targets, delta=_HUBER_DELTA) / _HUBER_DELTA
    )
    before, after = (
        jax.nn.log_softmax(unembed(output[0], output[1], states))
        for states in (inputs.baseline_states, final[inputs.text_rows])
    )
    bits = (jnp.exp(before) * (before - after)).sum(1) / np.log(2)
    return (inputs.weights * distances).sum() + (inputs.text_weights * bits).sum()


@jax.jit
def _compute_cotangent(output: Any, inputs: _LossInputs, final: jax.Array) -> jax.Array:
    return devices.gather(jax.grad(compute_loss)(final, output, inputs))


class ErasureTrainer:
    """Trains an edit that erases the first of `frame_sets`, and keeps the others and `text`."""

    def __init__(
        self,
        model: Model,
        frame_sets: Sequence[FrameSet],
        text: ReferenceText,
        rank: int,
        options: EraseOptions,
    ) -> None:
        self._network = open_network(model)
        self._text = text
        self._rank, self._seed = rank, options.seed
        self._table = ContrastTable(model, [frame for each in frame_sets for frame in each.frames])
        self._steps = self._draw_steps(frame_sets, options.steps)
        self._baseline_log_odds = self._compute_baseline_log_odds()
        self._text_weight = _TEXT_WEIGHT_TIMES_BUDGET / options.budget
        self._kept_gain = 1.0

    def _draw_steps(self, frame_sets: Sequence[FrameSet], step_count: int) -> list[_Step]:
        rng = np.random.default_rng(self._seed)
        spans = itertools.pairwise(np.cumsum([0, *(len(each.frames) for each in frame_sets)]))
        sampler, *kept_samplers = (
            ExampleSampler(self._table, range(*span), each.fillers, _GROUP_SIZE, rng)
            for span, each in zip(spans, frame_sets, strict=True)
        )
        string_indices = cycle_shuffled(range(len(self._text.tokens)), rng)
        steps = []
        for index, string_index in enumerate(itertools.islice(string_indices, step_count)):
            kept_groups = []
            if kept_samplers:
                kept_groups = kept_samplers[index % len(kept_samplers)].draw_groups(_KEPT_TOKENS)
            prefixes = map(self._table.list_prefixes, itertools.chain(*kept_groups))
            used_count = len(set().union(*prefixes))
            used_count += len(self._text.get_string(string_index, _TEXT_TOKENS).sequence)
            groups = sampler.draw_groups(max(STEP_TOKENS - used_count, _KEPT_TOKENS))
            steps.append(_Step(groups, kept_groups, string_index))
        return steps

    def _compute_baseline_log_odds(self) -> dict[Example, np.ndarray]:
        """Returns the baseline's log odds for each sentence of a kept task that any step has."""
        examples = sorted({example for step in self._steps for example in step.kept})
        if not examples:
            return {}
        log_odds = self._table.pack(self._network, examples).compute(self._network)
        return dict(zip(examples, np.asarray(log_odds), strict=False))

    def _get_targets(self, group: Sequence[Example]) -> np.ndarray:
        """Returns the baseline's log odds in a kept group, spread from their mean by the gain."""
        log_odds = np.array([self._baseline_log_odds[example] for example in group])
        return log_odds + (self._kept_gain - 1) * (log_odds - log_odds.mean(0))

    def _pack_step(self, step: _Step) -> tuple[PackedOdds, _LossInputs]:
        erased = list(itertools.chain(*step.groups))
        examples = erased + step.kept
        string = self._text.get_string(step.string_index, _TEXT_TOKENS)
        texts = [(string.sequence, string.positions)]
        packed = self._table.pack(self._network, examples, texts, STEP_TOKENS)
        group_ids = np.full(len(packed.odds.wanted), -1, np.int32)
        group_ids[: len(erased)] = [i for i, group in enumerate(step.groups) for _ in group]
        targets, weights = np.zeros((2, *packed.odds.wanted.shape[:2]), np.float32)
        weights[: len(examples)] = self._table.weights[[e.frame_index for e in examples]]
        weights[: len(erased)] /= len(erased)
        if step.kept:
            kept_rows = slice(len(erased), len(examples))
            targets[kept_rows] = np.concatenate(list(map(self._get_targets, step.kept_groups)))
            weights[kept_rows] /= len(step.kept)
        token_count = len(string.positions)
        tokens = np.arange(_TEXT_TOKENS)
        return packed, _LossInputs(
            lookup=packed.lookup,
            odds=packed.odds,
            group_ids=group_ids,
            targets=targets,
            weights=weights,
            text_rows=packed.first_text_row + tokens % token_count,
            text_weights=np.float32(self._text_weight / token_count) * (tokens < token_count),
            baseline_states=string.states[tokens % token_count],
        )

    def train(self) -> Iterator[WeightEdit]:
        """Yields the edit at each of a few evenly spaced checkpoints."""
        network, count = self._network, len(self._steps)
        output = network.output_layer, network.logit_cap
        sample = self._pack_step(self._steps[0])[0].packed
        optimizer = LoraOptimizer(network, sample, self._rank, self._seed)
        checkpoints = np.ceil(np.linspace(0, count, _CHECKPOINT_COUNT + 1))
        for number, step in enumerate(self._steps, 1):
            packed, inputs = self._pack_step(step)
            rate = np.interp(number, [0, _WARMUP_FRACTION * count, count + 1], [0, 1, 0])
            compute_cotangent = functools.partial(_compute_cotangent, output, inputs)
            optimizer.take_step(packed.packed, compute_cotangent, _PEAK_LEARNING_RATE * rate)
            if number in checkpoints:
                yield optimizer.fetch_edit()

    def adapt_loss(self, budget_fraction: float, kept: float) -> None:
        """Adapts the loss to the validation scores of the latest checkpoint.

        `budget_fraction` is its side effect over the budget, and `kept` its least kept fraction.
        A kept task's training words keep their whole gap while its new words lose some, so a larger
        weight would not help. The gain on its targets lifts both.
        """
        self._text_weight *= float(np.clip(1.5 * budget_fraction, 1, _MAX_WEIGHT_FACTOR))
        self._kept_gain = float(np.clip(self._kept_gain + 1 - kept, 1, _MAX_KEPT_GAIN))
