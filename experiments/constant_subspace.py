"""Hypothesis 4.2: whether one constant vector a value can replace the pool."""

from typing import Any

from matplotlib.figure import Figure

from support.drawing import bars, for_each_value, legend_below, panels
from support.launch import experiment_from, launch


def draw(results: dict[str, Any]) -> Figure:
    """How far the value determines h∥, and do with a pool against do with its mean."""
    figure, grid = panels(1, 2, (9, 3.4), width_ratios=[1, 3])
    bars(
        grid[0, 0],
        results["methods"],
        {"explained_variance": "variance of h∥ that\nthe value explains"},
    )
    done = {"do_opposite": "Do {}\nwith the pool", "constant_opposite": "Do {}\nwith one vector"}
    bars(grid[0, 1], results["methods"], for_each_value(results, done))
    figure.suptitle(f"{results['settings']['concept']} in {results['settings']['model']}")
    legend_below(figure, grid[0, 0])
    return figure


if __name__ == "__main__":
    launch("constant_subspace", __doc__, lambda options: experiment_from(options).main_job(), draw)
