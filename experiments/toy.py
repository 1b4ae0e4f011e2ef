"""Fig. 1 and Table 1: the toy example. It has a model of its own."""

from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from geoprobe.core.head import Head
from geoprobe.core.subspace import Subspace
from geoprobe.scores.affine.observed import correlational_erasure
from geoprobe.scores.affine.sums import evaluate
from support.drawing import COLOURS, panels
from support.launch import launch

# The lemma lies on x and number on y. The contexts lie so far out that their word is certain.
WORDS = {"walks": (1, 1), "walk": (1, -1), "goes": (-1, 1), "go": (-1, -1)}
_VALUES = np.array([0, 1, 0, 1])
_STATES, _WEIGHTS = np.array([[-8.0, 8.0], [8.0, -8.0]]), np.array([0.7, 0.3])


def table() -> dict[str, Any]:
    """Table 1a, and what is left after erasing the right subspace, by Eq. 12 and by Eq. 18."""
    embeddings = np.array(list(WORDS.values()))
    head, number = Head.from_arrays(embeddings, _VALUES), Subspace.from_basis([0, 1])
    words = _WEIGHTS @ np.asarray(jax.nn.softmax(_STATES @ embeddings.T))
    scores = evaluate(number, _STATES, head, weights=_WEIGHTS)
    return {
        "words": list(WORDS),
        "joint": [np.where(value == _VALUES, words, 0).round(6).tolist() for value in (0, 1)],
        "correlational_erasure": float(
            correlational_erasure(number, _STATES, head, weights=_WEIGHTS)
        ),
        "scores": {field: float(value) for field, value in vars(scores).items()},
    }


def draw(results: dict[str, Any]) -> Figure:
    """The plane before and after erasure."""
    figure, grid = panels(1, 2, (8, 3.6), sharey=True)
    naive, counterfactual = results["correlational_erasure"], results["scores"]["erasure"]
    left = f"Eq. 12: {naive:.2f}, Eq. 18: {counterfactual:.2f}"
    titles = (
        f"Before: {results['scores']['total']:.2f} bits about number",
        f"Erased. Bits by {left}",
    )
    for axes, title, kept in zip(grid[0], titles, (1, 0), strict=True):
        for (word, (x, y)), value in zip(WORDS.items(), _VALUES, strict=True):
            axes.plot(x, y * kept, "o", color=COLOURS[value])
            axes.text(x, y * kept + 0.3 * y, word, ha="center", va="center", color=COLOURS[value])
        for state, weight in zip(_STATES / 4, _WEIGHTS, strict=True):
            axes.plot(state[0], state[1] * kept, "k*", markersize=10)
            axes.text(state[0], state[1] * kept + 0.25, f"context, {weight}", ha="center")
        axes.set(xlim=(-2.8, 2.8), ylim=(-2.5, 2.8), xticks=[0], yticks=[0], xlabel="lemma")
        axes.set_title(title, loc="left", fontsize=11)
    grid[0, 0].set_ylabel("number")
    return figure


if __name__ == "__main__":
    launch("toy", __doc__, lambda _: table(), draw, shared=lambda _: None)
