"""What is measured of one subspace besides control: scores, shares and a fresh probe."""

import jax
import numpy as np

from geoprobe.core.arrays import matmul
from geoprobe.core.errors import notify
from geoprobe.core.head import Head
from geoprobe.core.site import Site, run_swaps
from geoprobe.core.subspace import Subspace
from geoprobe.finders.classifier import fit_classifier
from geoprobe.models.model import Model
from geoprobe.scores.affine.estimates import estimate_scores, estimate_spillover
from geoprobe.scores.affine.tiles import padded_rows
from geoprobe.scores.inner import estimates as inner
from geoprobe.scores.inner.sweeps import Request, Sweep, sweep_all
from geoprobe.scores.intervals import NON_NEGATIVE, UNIT_INTERVAL, Estimate, proportion, stratified
from geoprobe.studies.common.text.logit_table import LogitTable
from geoprobe.studies.common.text.weighted_contexts import ContextSplits, WeightedContexts
from geoprobe.studies.probe.contexts.inner_site import get_site
from geoprobe.studies.probe.result import MovedWords

_FIELDS_WITH_SHARES = ("subspace_info", "erasure", "encapsulation", "reconstructed")
_TOP_WORDS = 12
_MOVED_CONTEXTS = 64


def _run_sweep(subspace: Subspace, site: Site, test: WeightedContexts) -> Sweep:
    values = test.values if test.examples else np.zeros(len(test))
    (sweep,) = sweep_all([Request(site, subspace, test.weights, values)])
    if not sweep.settled:
        notify("Warning: some scores had not settled, and may be off by over 0.002 bits.")
    return sweep


def estimate_information(
    subspace: Subspace, test: WeightedContexts, head: Head
) -> dict[str, Estimate]:
    """Returns the information scores in bits, and the concept's scores as shares of each total.

    The two totals are the plain and the counterfactual one. Contexts of single-token words and of
    longer words are scored apart, and the two results are combined by their weights.
    """
    strata = []
    for rows in (~test.is_long, test.is_long):
        if not test.weights[rows].any():
            continue
        if get_site(test.take(rows), head):
            rows = rows & (test.weights > 0)  # the affine path keeps all, to compile once
        contexts = test.take(rows)
        site = get_site(contexts, head)
        if site:
            sweep = _run_sweep(subspace, site, contexts)
            (estimates,) = inner.estimate_scores([sweep], contexts.groups)
        else:
            estimates = estimate_scores(
                subspace, contexts.states, head, contexts.weights, contexts.groups
            )
        strata.append((rows, estimates))
    scores = {
        field: stratified(
            [(rows, estimates[field]) for rows, estimates in strata], test.weights, test.groups
        )
        for field in strata[0][1]
    }
    # A score can exceed `total`, which is measured on other states, but not `counterfactual_total`.
    for suffix, denominator, bounds in (
        ("share", "total", NON_NEGATIVE),
        ("counterfactual_share", "counterfactual_total", UNIT_INTERVAL),
    ):
        for field in _FIELDS_WITH_SHARES:
            ratio = scores[field].share_of(scores[denominator])
            scores[f"{field}_{suffix}"] = ratio.with_bounds(bounds)
    return scores


def measure_spillover(
    subspace: Subspace, test: WeightedContexts, head: Head, table: LogitTable | None = None
) -> Estimate:
    """Returns how much the subspace changes words outside the concept, on these contexts.

    `table` may hold the contexts' logits, which are otherwise computed.
    """
    if test.site:
        merged = np.asarray(head.values) >= 0
        sweep = _run_sweep(subspace, test.site, test)
        return inner.estimate_spillover([sweep], merged, test.groups)[0]
    return estimate_spillover(subspace, test.states, head, test.weights, test.groups, table)


@jax.jit
def _predict_classes(states: jax.Array, directions: jax.Array, bias: jax.Array) -> jax.Array:
    return (matmul(states, directions) + bias[None]).argmax(1)


def estimate_probe_accuracy(subspace: Subspace | None, splits: ContextSplits) -> Estimate:
    """Returns the test accuracy of a linear probe fitted after erasing `subspace`, if any."""
    train, test = splits.train, splits.test
    rows = padded_rows(len(train))
    states = train.states[rows]
    weights = np.pad(train.weights, (0, len(rows) - len(train)))
    inputs, test_inputs = (subspace.erase(x) if subspace else x for x in (states, test.states))
    labels = np.eye(train.values.max() + 1, dtype=np.float32)[train.values[rows]]
    directions, bias, _ = fit_classifier(inputs, labels, weights / weights.sum())
    predictions = np.asarray(_predict_classes(test_inputs, directions, bias))
    return proportion(predictions == test.values, test.weights, test.groups)


def estimate_majority_accuracy(splits: ContextSplits) -> Estimate:
    """Returns the accuracy of always predicting the most frequent training value."""
    train, test = splits.train, splits.test
    majority = np.bincount(train.values, train.weights).argmax()
    return proportion(test.values == majority, test.weights, test.groups)


def _compute_value_means(
    subspace: Subspace, contexts: WeightedContexts
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the centred coordinates (n, rank), and their weighted mean for each value."""
    coordinates = np.asarray(subspace.coordinates(contexts.states))
    values = contexts.values
    coordinates = coordinates - np.average(coordinates, 0, contexts.weights)
    weights = contexts.weights * (values == np.arange(values.max() + 1)[:, None])
    return coordinates, weights @ coordinates / weights.sum(1, keepdims=True)


@jax.jit
def _compute_gram(columns: jax.Array) -> jax.Array:
    return matmul(columns.T, columns)


def estimate_explained_variance(subspace: Subspace, test: WeightedContexts) -> Estimate:
    """Returns the fraction of h∥'s variance between the values: 1 under Hypothesis 4.2."""
    coordinates, means = _compute_value_means(subspace, test)
    gram = np.asarray(_compute_gram(subspace.write))
    total, within = (
        np.einsum("nr,rs,ns->n", offsets, gram, offsets)
        for offsets in (coordinates, coordinates - means[test.values])
    )
    # Both means are optimal, so to first order only the squares carry a context's influence.
    scale = 2 * max(total.max(), within.max()) or 1
    total, within = (
        proportion(squares / scale, test.weights, test.groups) for squares in (total, within)
    )
    return (total - within).share_of(total).with_bounds(UNIT_INTERVAL)


@jax.jit
def _multiply_transposed(left: jax.Array, right: jax.Array) -> jax.Array:
    return matmul(left, right.T)


@jax.jit
def _add_shifts(states: jax.Array, shifts: jax.Array) -> jax.Array:
    return states[:, None] + shifts[None]


@jax.jit
def _average_changes(after: jax.Array, before: jax.Array) -> jax.Array:
    return (after - before[:, None]).mean(0)


def find_moved_words(
    subspace: Subspace, splits: ContextSplits, head: Head, model: Model
) -> list[MovedWords]:
    """Returns for each value the tokens whose logits change most as h∥ moves toward it."""
    shifts = _multiply_transposed(_compute_value_means(subspace, splits.pool)[1], subspace.write)
    if site := splits.train.subsample(_MOVED_CONTEXTS, 0).site:  # what they do to the final state
        (moved,) = run_swaps([(site, np.asarray(_add_shifts(site.device_states, shifts)))])
        shifts = _average_changes(moved.final, site.unchanged.final)
    decode = model.tokenizer.decode_after_word
    words: list[MovedWords] = []
    for change in np.asarray(_multiply_transposed(shifts, head.embeddings)):
        order = np.argsort(-change, kind="stable")[:, None]
        top, bottom = order[:_TOP_WORDS].tolist(), order[::-1][:_TOP_WORDS].tolist()
        words.append({"raises": decode(top), "lowers": decode(bottom)})
    return words
