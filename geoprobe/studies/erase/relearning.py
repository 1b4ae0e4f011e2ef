"""Attacks an edit by fine-tuning on the training pairs, and counts the steps that undo it."""

import functools
from typing import Any

import jax
import numpy as np

from geoprobe.core import devices
from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Model
from geoprobe.models.readouts.packed import compute_log_odds
from geoprobe.models.readouts.runner import open_network
from geoprobe.studies.erase.frames import build_frames
from geoprobe.studies.erase.lora import LoraOptimizer
from geoprobe.studies.erase.minibatches import STEP_TOKENS, ContrastTable, ExampleSampler
from geoprobe.studies.erase.result import RESTORED_FRACTION
from geoprobe.studies.erase.rows import Relearning, RelearningPoint
from geoprobe.studies.erase.task_scores import TaskScores

_MEASURED_STEPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_LEARNING_RATE = 0.005


@jax.jit
def _compute_cotangent(
    output: Any, lookup: Any, odds: Any, signs: Any, margin: Any, final: Any
) -> jax.Array:
    """The gradient of the logistic loss of each sentence's own answer. Padding has the sign 0.

    Without `margin`, the loss would saturate long before a large gap is back.
    """

    def compute_loss(states: jax.Array) -> jax.Array:
        log_odds = compute_log_odds(output, states, lookup, odds)[:, 0]
        return (abs(signs) * jax.nn.softplus(margin - signs * log_odds)).sum() / abs(signs).sum()

    return devices.gather(jax.grad(compute_loss)(final))


def measure_relearning(
    erased_model: Model, train: Task, test_scores: TaskScores, rank: int, seed: int
) -> Relearning:
    """Fine-tunes a new LoRA on the answers of `train`, until the test pairs' gap is back.

    `test_scores` are those of `erased_model`, which is not modified.
    """
    network = open_network(erased_model)
    output = network.output_layer, network.logit_cap
    table = ContrastTable(erased_model, build_frames(erased_model, train).frames)
    sampler = ExampleSampler(table, range(len(train.pairs)), [], 2, np.random.default_rng(seed))
    curve = [RelearningPoint(step=0, signed=test_scores.signed_ratio.value)]
    margin = np.float32(test_scores.baseline.logit_difference.value / 2)
    optimizer = None
    for step in range(1, _MEASURED_STEPS[-1] + 1):
        if curve[-1]["signed"] >= RESTORED_FRACTION:
            break
        examples = [example for pair in sampler.draw_groups(STEP_TOKENS) for example in pair]
        batch = table.pack(network, examples, batch_tokens=STEP_TOKENS)
        signs = np.zeros(len(batch.odds.wanted), np.float32)
        signs[: len(examples)] = np.resize([1, -1], len(examples))
        compute_cotangent = functools.partial(
            _compute_cotangent, output, batch.lookup, batch.odds, signs, margin
        )
        optimizer = optimizer or LoraOptimizer(network, batch.packed, rank, seed)
        optimizer.take_step(batch.packed, compute_cotangent, _LEARNING_RATE)
        if step in _MEASURED_STEPS:
            tuned_model = erased_model.with_network(network.erased(optimizer.fetch_edit()))
            signed = test_scores.measure_erased(tuned_model).signed_ratio.value
            curve.append(RelearningPoint(step=step, signed=signed))
    is_restored = curve[-1]["signed"] >= RESTORED_FRACTION
    return {"steps": curve[-1]["step"] if is_restored else None, "curve": curve}
