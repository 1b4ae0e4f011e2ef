"""Every interval of a result lies within its score's range, on test splits small enough to clip."""

import json
import math
import re

import pytest

import geoprobe as gp
from tests import hooked, tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

RANGES = {
    # Probabilities, and bits about a concept of two values.
    (0, 1): r"\w*(accuracy|top_concept)\w*|(do|constant)_\w+|top_token|explained_variance|"
    r"\w+_counterfactual_share|"
    r"(counterfactual_)?total|subspace_info|erasure|encapsulation|reconstructed",
    (0, math.inf): r"(erased_)?kl|side_effect|spillover\w*|word_info|containment|stability|"
    r"(subspace_info|erasure|encapsulation|reconstructed)_share",
    (1, math.inf): r"(erased_)?perplexity",
    # Log odds, and their ratios.
    (-math.inf, math.inf): r"log_odds|share|kept|full|writes|reads|query|key|value|shift|gain|"
    r"overall\w*",
}


def get_range(field):
    """Returns the range of `field`, and fails for a score that `RANGES` lacks."""
    if field.endswith("_difference"):
        minimum, maximum = get_range(field.removesuffix("_difference"))
        return minimum - maximum, maximum - minimum
    field = field.removeprefix("held_out_")
    matches = [bounds for bounds, pattern in RANGES.items() if re.fullmatch(pattern, field)]
    assert len(matches) == 1, f"add {field!r} to RANGES"
    return matches[0]


def iterate_intervals(node, name=""):
    """Yields (field, low, high) for each interval in the JSON data `node`, stored under `name`."""
    if isinstance(node, list):
        for item in node:
            yield from iterate_intervals(item, name)
    if not isinstance(node, dict):
        return
    if "low" in node:
        yield name, node["low"], node["high"]
    for key, value in node.items():
        if key.endswith("_low"):
            field = key.removesuffix("_low")
            yield field, value, node[f"{field}_high"]
        elif key == "intervals":
            yield from ((field, *ends) for field, ends in value.items())
        elif key == "differences":
            for row in value.values():
                yield from ((f"{field}_difference", *ends) for field, (_, *ends) in row.items())
        else:
            yield from iterate_intervals(value, key)


def assert_intervals_in_range(results, directory):
    """Checks the stored JSON of the first of two `results`, and the rows of their comparison."""
    results[0].save(directory / "result")
    content = json.loads((directory / "result" / results[0].FORMAT.file).read_text())
    rows = gp.compare(results, names=["first", "second"]).to_rows()
    assert rows[1]["paired"]
    for node in (content, rows):
        intervals = [item for item in iterate_intervals(node) if item[1] is not None]
        assert intervals
        for field, low, high in intervals:
            minimum, maximum = get_range(field)
            assert minimum - 1e-6 <= low <= high <= maximum + 1e-6, field


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    """A random model, whose scores are near 0 and vary widely, and a trained one."""
    directory = tiny.save_random(tmp_path_factory.mktemp("random"), "GPT2")
    return gp.load_model(directory), tiny_model


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tasks")
    return {
        name: gp.load_task(hooked.write_pairs(directory / f"{name}.json", count, seed))
        for name, count, seed in (("task", 20, 0), ("test_task", 6, 1))
    }


def test_the_intervals_of_a_trace_are_in_range(models, tasks, tmp_path):
    options = {"layers": [0], "methods": ["pattern"], "compare": ["random"]}
    traces = [gp.trace(model, **tasks, **options) for model in models[::-1]]
    assert_intervals_in_range(traces, tmp_path)


def test_the_intervals_of_a_circuit_are_in_range(models, tasks, tmp_path):
    circuits = [gp.circuit(model, **tasks, exact=2, heads=1) for model in models[::-1]]
    assert_intervals_in_range(circuits, tmp_path)


def test_the_intervals_of_a_run_are_in_range(tiny_run, tmp_path):
    assert_intervals_in_range([tiny_run, tiny_run], tmp_path)


def test_the_intervals_of_a_contrast_are_in_range(tiny_model, tmp_path):
    prompts = sorted({context for context, *_ in tiny.sentences(80, 3)})[:24]
    rows = [
        {"prompt": prompt, "one": singular, "many": plural}
        for prompt, (singular, plural) in zip(prompts, tiny.VERBS * 4, strict=True)
    ]
    options = {"layers": [0], "samples": 0, "curve": False}
    options["unrelated"] = [f"The {word}" for word in tiny.ADJECTIVES + tiny.NOUNS]
    contrasts = [
        gp.contrast(tiny_model, rows, methods=[method], **options)
        for method in ("gradient", "mean-difference")
    ]
    assert_intervals_in_range(contrasts, tmp_path)
