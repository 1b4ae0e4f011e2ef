"""Fig. 4: forced-choice accuracy before erasure, after it, under do and under conditioning."""

from typing import Any

from matplotlib.figure import Figure

from support.drawing import bars, for_each_value, legend_below, panels
from support.launch import experiment_from, launch


def draw(results: dict[str, Any]) -> Figure:
    """Accuracy before and after erasure above, and under do below."""
    figure, grid = panels(2, 1, (10, 6))
    erased = {
        "uncentred_accuracy_on": "Erased {}\nplain",
        "erased_accuracy_on": "Erased {}\ncentred",
        "q_accuracy_on": "Erased {}\nunder q",
    }
    done = {
        "do_accuracy": "Do {}\naccuracy",
        "do_opposite": "Do {}\nopposite contexts",
        "do_top_concept": "Do {}\ntop concept",
        "conditioned_top_concept": "Conditioned on {}\ntop concept",
    }
    original = {"accuracy": "Orig.\naccuracy", "top_concept": "Orig.\ntop concept"}
    bars(grid[0, 0], results["methods"], original | for_each_value(results, erased))
    bars(grid[1, 0], results["methods"], for_each_value(results, done))
    grid[1, 0].tick_params("x", labelsize=8)
    figure.suptitle(f"{results['settings']['concept']} in {results['settings']['model']}")
    legend_below(figure, grid[0, 0])
    return figure


if __name__ == "__main__":
    launch("fig4_control", __doc__, lambda options: experiment_from(options).main_job(), draw)
