"""Forced-choice accuracy before erasure, after it and under do (section 6.2, Fig. 4)."""

from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg
import scipy.special

from geoprobe.core.head import Head, logits, narrow
from geoprobe.core.subspace import Subspace, no_subspace
from geoprobe.data.concepts.concept import Concept
from geoprobe.scores.affine.forced_choice import choose
from geoprobe.scores.affine.intervention import condition
from geoprobe.scores.inner.forced_choice import choose as choose_inside
from geoprobe.scores.intervals import Estimate, mean, proportion
from geoprobe.studies.common.text.logit_table import LogitTable
from geoprobe.studies.common.text.weighted_contexts import WeightedContexts
from geoprobe.studies.probe.scoring.candidates import ChoiceCandidates


class ChoiceOutcome(NamedTuple):
    """The results of forced choice in each test context."""

    successes: dict[str, tuple[np.ndarray, Any]]  # by field: masks of success and of relevance
    columns: dict[str, np.ndarray]  # of the per-example table


class ForcedChoice:
    """Runs forced choice on one test set, for any number of subspaces."""

    def __init__(
        self, candidates: ChoiceCandidates, concept: Concept, head: Head, pool: WeightedContexts
    ) -> None:
        self._candidates = candidates
        self._concept = concept
        self._head = head
        self._pool = pool
        self._values = candidates.contexts.values
        self._paired = np.array([forms is not None for forms in candidates.forms])
        words = set(concept.unambiguous)
        self._unambiguous = np.array([words.issuperset(f or [""]) for f in candidates.forms])
        unembed = jax.tree_util.Partial(logits, head)
        self._logits = LogitTable(unembed, candidates.states, len(head.bias))
        self.baseline = self._run_baseline()

    def _run_choice(
        self, subspace: Subspace, pool: np.ndarray, mixtures: np.ndarray
    ) -> list[tuple]:
        """Runs forced choice with each state's part in the subspace drawn from those in `pool`.

        Each row of `mixtures` weighs the pool. For each, the result has the competing log
        probabilities (n, values), and the id of each context's top token.
        """
        mixtures = (mixtures / mixtures.sum(1, keepdims=True)).astype(np.float32)
        site = self._candidates.contexts.site
        pool, head = pool.astype("f4"), self._head
        if site:
            choice = choose_inside(subspace, site, np.asarray(head.concept_tokens), pool, mixtures)
        else:
            inputs = self._candidates.states, self._candidates.words
            choice = choose(subspace, *inputs, head, pool, mixtures, self._logits)
        word_log_probs = choice.words + self._candidates.ends
        log_probs = np.where(self._paired[:, None], word_log_probs, choice.values)
        log_probs = np.where(self._candidates.competes, log_probs, -np.inf)
        return list(zip(log_probs, choice.top_token, strict=True))

    def _is_top_token(
        self, top: np.ndarray, target: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        candidates, rows = self._candidates, np.arange(len(top))
        expected = candidates.words.tokens[rows, target, 0]
        return top == expected, candidates.is_single & candidates.competes[rows, target]

    def _build_column(self, data: np.ndarray) -> np.ndarray:
        return np.where(self._candidates.is_scored, np.round(data.astype(float), 4), np.array(None))

    def _score_accuracies(self, field: str, table: np.ndarray) -> dict[str, Any]:
        correct = _is_winner(table, self._values)
        return {field: (correct, True)} | {
            f"{field}_on_{name}": (correct, self._values == value)
            for value, name in enumerate(self._concept.values)
        }

    def _run_baseline(self) -> ChoiceOutcome:
        states = self._candidates.contexts.states
        empty = no_subspace(states.shape[1])
        ((table, top),) = self._run_choice(empty, states[:1], np.ones((1, 1)))
        successes = self._score_accuracies("accuracy", table) | {
            "top_concept": self._is_top_token(top, self._values)
        }
        columns = {"correct": self._build_column(_is_winner(table, self._values))}
        for value, name in enumerate(self._concept.values):
            conditioned = condition(self._candidates.contexts.final, narrow(self._head), value)
            tokens = np.asarray(self._head.concept_tokens)[np.asarray(conditioned).argmax(1)]
            successes[f"conditioned_top_concept_{name}"] = self._is_top_token(tokens, value)
            columns[f"p_{name}"] = self._build_column(scipy.special.softmax(table, 1)[:, value])
        return ChoiceOutcome(successes, columns)

    def estimate_rates(
        self, outcome: ChoiceOutcome, mask: np.ndarray | bool = True
    ) -> dict[str, Estimate]:
        """Returns each field's rate of success over the contexts in the mask `mask`.

        A field that applies to none of those contexts is left out.
        """
        test = self._candidates.contexts
        rates = {}
        for field, (is_success, is_relevant) in outcome.successes.items():
            rows = self._candidates.is_scored & is_relevant & mask
            if rows.any():
                rates[field] = proportion(is_success[rows], test.weights[rows], test.groups[rows])
        return rates

    def estimate_balanced_accuracy(self) -> tuple[Estimate, float] | None:
        """Returns the unedited model's accuracy and the chance level; None with only one value.

        Each value has the same total weight, so that a bias does not raise the accuracy.
        """
        test, rows = self._candidates.contexts, self._candidates.is_scored
        values, weights = self._values[rows], test.weights[rows]
        if len(set(values)) < 2:
            return None
        weights = weights / np.bincount(values, weights)[values]
        correct = self.baseline.successes["accuracy"][0][rows]
        groups = test.groups[rows]
        chance = mean(1 / self._candidates.competes[rows].sum(1), weights, groups)
        return proportion(correct, weights, groups), chance.value

    def run_interventions(self, subspace: Subspace) -> ChoiceOutcome:
        """Runs forced choice unedited, with the subspace erased, and set to each value."""
        pool, names = self._pool, self._concept.values
        value_weights = pool.weights * (pool.values == np.arange(len(names))[:, None])
        # Plain erasure and a constant vector are interventions too, each with a pool of one state.
        means = value_weights @ pool.states / value_weights.sum(1, keepdims=True)
        constants = np.vstack([subspace.center, np.zeros_like(subspace.center), means])
        mixtures = scipy.linalg.block_diag(
            np.vstack([pool.weights, value_weights]), np.eye(len(constants))
        )
        marginal, *rest = self._run_choice(subspace, np.vstack([pool.states, constants]), mixtures)
        do_results = rest[: len(names)]
        centred, uncentred, *constant = rest[len(names) :]

        successes = self.baseline.successes | self._score_accuracies("erased_accuracy", centred[0])
        successes |= self._score_accuracies("uncentred_accuracy", uncentred[0])
        successes |= self._score_accuracies("q_accuracy", marginal[0])
        columns = {"erased_correct": self._build_column(_is_winner(centred[0], self._values))}
        for value, name in enumerate(names):
            table, top = do_results[value]
            competes = self._candidates.competes[:, value]
            wins = _is_winner(table, value)
            opposite = competes & (self._values != value)
            successes[f"do_accuracy_{name}"] = wins, competes
            successes[f"do_opposite_{name}"] = wins, opposite
            successes[f"do_turned_{name}"] = wins, opposite & successes["accuracy"][0]
            successes[f"do_unambiguous_{name}"] = wins, opposite & self._unambiguous
            successes[f"do_top_concept_{name}"] = self._is_top_token(top, value)
            successes[f"constant_opposite_{name}"] = _is_winner(constant[value][0], value), opposite
            columns[f"do_{name}"] = self._build_column(scipy.special.softmax(table, 1)[:, value])
        return ChoiceOutcome(successes, columns)


def _is_winner(table: np.ndarray, target: np.ndarray | int) -> np.ndarray:
    """Returns for each row of `table` whether its `target` column is strictly the highest."""
    of_target = table[np.arange(len(table)), target]
    return (table >= of_target[:, None]).sum(1) == 1
