"""The paper's statements on constructed models, each with a control that fails."""

import itertools

import numpy as np
import pytest

import geoprobe as gp
import toy
from tests import reference

EPSILON = 1e-3
NUMBER, LEMMA, DIAGONAL = map(gp.Subspace.from_basis, ([0, 1], [1, 0], [1, 1]))
VALUES = [0, 1, 0, 1]
CORNERS = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
HEAD = gp.Head.from_arrays(CORNERS, VALUES)
STATES = np.array(list(itertools.product([-1.5, 0.3, 1.0], [-1.0, 2.0])))


def test_toy_example_has_088_bits_by_correlation_and_none_counterfactually():
    found = toy.table()
    assert found["correlational_erasure"] == pytest.approx(0.8813, abs=1e-3)
    assert found["scores"]["erasure"] == pytest.approx(0, abs=1e-4)
    assert found["scores"]["subspace_info"] == pytest.approx(0.8813, abs=1e-3)
    np.testing.assert_allclose(found["joint"], [[0, 0, 0.7, 0], [0, 0.3, 0, 0]], atol=1e-4)


def test_proposition_3_3_concept_information_adds_up():
    scores = gp.evaluate(NUMBER, STATES, HEAD)
    assert scores.is_eraser(EPSILON) and scores.is_encapsulator(EPSILON)
    assert scores.counterfactual_total > 0.5
    assert scores.reconstructed == pytest.approx(float(scores.counterfactual_total), abs=EPSILON)

    control = gp.evaluate(DIAGONAL, STATES, HEAD)
    assert not control.is_eraser(EPSILON) and not control.is_encapsulator(EPSILON)
    assert abs(control.reconstructed - control.counterfactual_total) > 0.05


def test_proposition_3_6_word_information_adds_up():
    def gap(scores):
        in_rest = scores.word_info - scores.stability
        return abs(scores.word_info - in_rest - scores.containment)

    scores = gp.evaluate(NUMBER, STATES, HEAD)
    assert scores.is_contained(EPSILON) and scores.is_stabilizer(EPSILON)
    assert scores.word_info > 0.3 and gap(scores) < EPSILON

    control = gp.evaluate(DIAGONAL, STATES, HEAD)
    assert not control.is_contained(EPSILON) and not control.is_stabilizer(EPSILON)
    assert gap(control) > 0.02


def _under_do(parts, head):
    """The four quantities under Eq. 24, with a latent C and h∥ uniform on `parts[c]`."""
    rests = np.array([[-1.0, 0], [0.5, 0]])
    joint = np.stack(  # (c, h⊥, h∥, x); no h∥ occurs under two values
        [reference.pair_probabilities(NUMBER, rests, head, [[0, y] for y in ys]) for ys in parts]
    )
    joint /= joint.sum()
    concept = joint.sum(-1)
    by_part = np.stack([np.outer(np.eye(2)[c], concept[c].sum(0)) for c in range(2)], 1)
    erasure = reference.information(concept.sum(2))
    encapsulation = 1 - reference.information(by_part.reshape(2, -1))  # I(C; H) = H(C) = 1
    containment = sum(reference.information(table.sum(0)) for table in joint)
    stability = sum(
        reference.information(table.reshape(-1, 4)) - reference.information(table.sum(1))
        for table in joint
    )
    return np.array([erasure, encapsulation, containment, stability])


def test_theorem_4_1_holds_if_the_concept_part_is_constant_given_the_value():
    entangled = gp.Head.from_arrays([[1, 3], [1, -1], [-1, 1], [-1, -1]], VALUES)
    np.testing.assert_allclose(_under_do([[9], [-9]], entangled), 0, atol=1e-9)

    # Fig. 2b lets h∥ vary within a value. Then the last two properties fail.
    erasure, encapsulation, containment, stability = _under_do([[0.2, 9], [-0.2, -9]], entangled)
    assert max(erasure, encapsulation) < 1e-9 and min(containment, stability) > 0.05


def test_theorem_4_1_in_geoprobes_scores_where_the_word_shows_the_value():
    states = np.array(list(itertools.product([-1.0, 0.5], [9.0, -9.0])))
    for subspace, expected in ((NUMBER, True), (LEMMA, False)):
        scores = gp.evaluate(subspace, states, HEAD)
        checks = scores.is_eraser, scores.is_encapsulator, scores.is_contained, scores.is_stabilizer
        assert [bool(check(EPSILON)) for check in checks] == [expected] * 4
