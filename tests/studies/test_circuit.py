"""Heads and MLPs against hooks in transformers, and the circuit as users call it."""

import contextlib
import html
import re
import shlex
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pandas
import pytest
import torch
import transformers

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.core.place import EMBEDDING, Kind, Place
from geoprobe.results.rendering.columns import format_cell
from geoprobe.results.verdict import format_percent_interval
from geoprobe.studies.circuit import patching
from geoprobe.studies.circuit.curve import measure_curves
from geoprobe.studies.circuit.patching import Patcher
from geoprobe.studies.circuit.result import Component
from geoprobe.studies.circuit.selection import ComponentSelector
from geoprobe.studies.common.options import NotRepeatableError
from geoprobe.studies.common.pairs.options import repeat_tasks
from geoprobe.studies.common.pairs.selection import PairSelection, swap_base_and_source
from tests import hooked, tiny, torch_places

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")


class Hooks:
    """Rows of CausalGym's format, whose sentences all have equally many tokens."""

    def __init__(self, directory, rows):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            directory, attn_implementation="eager"
        )
        self.tokenizer, self.rows = transformers.AutoTokenizer.from_pretrained(directory), rows
        self.heads = self.model.config.num_attention_heads

    def tokenize(self, text):
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def compute_margin(self, row, side="base", edits=()):
        with contextlib.ExitStack() as hooks:
            for place, edit in edits:
                hooks.enter_context(torch_places.editing(self.model, place, edit))
            logits = self.model(torch.tensor([self.tokenize("".join(row[side]))])).logits[0, -1]
        return (
            logits[self.tokenize(row["src_label"])[0]] - logits[self.tokenize(row["base_label"])[0]]
        )

    def capture(self, row, side, place):
        captured = []
        self.compute_margin(
            row, side, [(place, lambda state: captured.append(state.detach().clone()) or state)]
        )
        return captured[0]

    def build_edit(self, row, side, place, unit_mask, tokens=slice(None)):
        """Returns the edit that gives `unit_mask` at `tokens` the activations of `side`."""
        new, marked = self.capture(row, side, place), torch.tensor(unit_mask, dtype=bool)
        mask = torch.zeros_like(new, dtype=bool)
        mask[tokens] = marked.repeat_interleave(new.shape[1] // len(marked))
        return place, lambda state: torch.where(mask, new, state)

    def build_patch(self, row, layer, head, tokens=slice(None)):
        if head is None:
            return self.build_edit(row, "src", Place(layer, Kind.MLP), [1], tokens)
        recurrence = getattr(tiny.blocks(self.model)[layer], "linear_attn", None)
        heads = np.arange(recurrence.num_v_heads if recurrence else self.heads)
        return self.build_edit(row, "src", Place(layer, Kind.HEAD), heads == head, tokens)

    @torch.no_grad()
    def compute_effect(self, build_edits):
        return np.mean(
            [
                self.compute_margin(row, edits=build_edits(row)) - self.compute_margin(row)
                for row in self.rows
            ]
        )


def write_tasks(directory):
    rows = hooked.write_pairs(directory / "test.json", 4, 1)
    hooked.write_pairs(directory / "train.json", 20, 0)
    return rows, {
        "task": gp.load_task(directory / "train.json"),
        "test_task": gp.load_task(directory / "test.json"),
    }


def create_subspace(rank=2):
    return gp.Subspace.from_basis(np.random.default_rng(0).normal(size=(32, rank)))


@pytest.mark.parametrize("kind", tiny.mark_slow_except(tiny.UNLIKE, "GPT2", "GPTNeoX", "Olmo2"))
def test_every_measured_effect_and_the_writers_in_different_families(tmp_path, kind):
    directory = tiny.save_random(tmp_path / "model", kind, **tiny.FAMILIES[kind])
    rows, tasks = write_tasks(tmp_path)
    options = {
        "exact": "all",
        "curve": False,
        "heads": 0,
        "subspace": create_subspace(),
        "site": (1, 2),
    }
    result, hooks = (
        gp.circuit(gp.load_model(directory), **tasks, **options),
        Hooks(directory, rows[:8]),
    )
    for row in result.to_rows()[1:-1]:
        expected = hooks.compute_effect(
            lambda pair, r=row: [hooks.build_patch(pair, r["layer"], r["head"])]
        )
        assert row["exact"] and row["log_odds"] == pytest.approx(expected, abs=2e-3), row
    assert sum(row["writes"] or 0 for row in result.to_rows()) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Qwen3_5Text", {"layer_types": ["linear_attention"] * 2 + ["full_attention"]}),
        pytest.param("Gemma4Text", {}, marks=pytest.mark.slow),
    ],
)
def test_readers_heads_and_the_report_where_layers_differ(tmp_path, kind, options, monkeypatch):
    # A random model has no clear effect, but its readers' shares must add up all the same.
    monkeypatch.setattr("geoprobe.studies.circuit.run.is_clear", lambda _: True)
    options = tiny.FAMILIES[kind] | options
    options["num_hidden_layers"] = len(options["layer_types"])
    model = gp.load_model(tiny.save_random(tmp_path / "model", kind, **options))
    arguments = {
        "exact": "all",
        "curve": False,
        "heads": 5,
        "subspace": create_subspace(),
        "site": (0, 1),
    }
    result = gp.circuit(model, **write_tasks(tmp_path)[1], **arguments)
    assert sum(row["reads"] or 0 for row in result.to_rows()) == pytest.approx(1, abs=0.03)
    assert ("(recurrent)" in repr(result)) == (kind == "Qwen3_5Text")
    result.save(tmp_path / "saved")
    assert repr(gp.load_circuit(tmp_path / "saved")) == repr(result)


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    """Three layers, in which two heads share each key and value."""
    directory = tmp_path_factory.mktemp("grouped")
    tiny.save_random(directory / "model", "Qwen3", num_hidden_layers=3)
    rows, tasks = write_tasks(directory)
    return gp.load_model(directory / "model"), tasks, Hooks(directory / "model", rows)


def test_regions_inputs_and_attention_of_the_largest_heads(grouped):
    model, tasks, hooks = grouped
    result = gp.circuit(model, **tasks, exact="all", curve=False, heads=2)
    assert len(result.heads) == 2 and len(result.heads[0]["regions"]) == 2
    for head_row in result.heads:
        layer, head, spans = (
            head_row["layer"],
            head_row["head"],
            [slice(0, 3), slice(3, 4), slice(4, 7)],
        )
        for entry in head_row["regions"]:
            expected = hooks.compute_effect(
                lambda row, at=(layer, head, spans[entry["region"]]): [hooks.build_patch(row, *at)]
            )
            assert entry["log_odds"] == pytest.approx(expected, abs=2e-3)
        for name, kind in {"query": Kind.QUERY, "key": Kind.KEY, "value": Kind.VALUE}.items():
            unit_mask = np.arange(4) == head if kind == Kind.QUERY else np.arange(2) == head // 2
            expected = hooks.compute_effect(
                lambda row: [
                    hooks.build_edit(row, "src", Place(layer, kind), unit_mask),  # noqa: B023
                    hooks.build_edit(row, "base", Place(layer, Kind.HEAD), np.arange(4) != head),  # noqa: B023
                ]
            )
            assert head_row[name] == pytest.approx(expected, abs=2e-3), name
        tokens = torch.tensor([hooks.tokenize("".join(row["base"])) for row in hooks.rows])
        weights = hooks.model(tokens, output_attentions=True).attentions[layer].detach()
        weights = weights[:, head, spans[head_row["region"]].stop - 1].mean(0)
        expected = [weights[1:3].sum(), *(weights[span].sum() for span in spans[1:])]
        np.testing.assert_allclose(head_row["attention"], expected, atol=1e-4)


@pytest.fixture(scope="module")
def file(inputs):
    return inputs / "pairs.json"


@pytest.fixture(scope="module")
def trained(tiny_model, tiny_folder, tmp_path_factory):
    rows, tasks = write_tasks(tmp_path_factory.mktemp("trained"))
    trace = gp.trace(tiny_model, **tasks, methods=["pattern"], information=False)
    result = gp.circuit(tiny_model, **tasks, exact=4, subspace=trace.subspace(0, 2, "pattern"))
    return result, trace.subspace(0, 2, "pattern"), tasks, Hooks(tiny_folder, rows)


def test_the_estimates_are_interpolated_gradients_times_deltas(trained, tiny_model, tiny_folder):
    _, _, tasks, hooks = trained
    test, fractions = tasks["test_task"], (np.random.default_rng(0).permutation(8) + 0.5) / 8
    estimates = ComponentSelector(Patcher(tiny_model, test), 0).estimates
    for place in (Place(0, Kind.HEAD), Place(1, Kind.MLP)):
        sums = 0
        for row, fraction in zip(hooks.rows, fractions, strict=True):
            source, captured = hooks.capture(row, "src", EMBEDDING), []
            mix = EMBEDDING, lambda state, s=source, a=fraction: state + a * (s - state)
            margin = hooks.compute_margin(
                row, edits=[mix, (place, lambda state, s=captured: s.append(state) or state)]
            )
            change = hooks.capture(row, "src", place) - hooks.capture(row, "base", place)
            sums += (torch.autograd.grad(margin, captured[0])[0] * change).sum(0) / 8
        actual = [value for component, value in estimates.items() if component.place == place]
        np.testing.assert_allclose(actual, sums.reshape(len(actual), -1).sum(1), atol=2e-3)


def test_writers_and_readers_are_each_ones_own_term(trained):
    result, direction, _, hooks = trained
    rows, (read, write) = (
        {r["component"]: r for r in result.to_rows()},
        map(np.asarray, (direction.read, direction.write)),
    )
    assert sum(row["writes"] or 0 for row in rows.values()) == pytest.approx(1, abs=1e-3)
    assert sum(row["reads"] or 0 for row in rows.values()) == pytest.approx(1, abs=0.03)
    assert rows["head 1.0"]["writes"] is None and rows["MLP 0"]["reads"] is None

    def compute_deltas(place):
        return np.array(
            [
                (hooks.capture(r, "src", place) - hooks.capture(r, "base", place))[-1]
                for r in hooks.rows
            ]
        )

    block, total = hooks.model.transformer.h, (compute_deltas(Place(0)) @ read)[:, 0]
    head = (
        compute_deltas(Place(0, Kind.HEAD))[:, 8:16]
        @ block[0].attn.c_proj.weight[8:16].detach().numpy()
    )
    for name, written in (("head 0.1", head), ("MLP 0", compute_deltas(Place(0, Kind.MLP)))):
        assert rows[name]["writes"] == pytest.approx(
            (written @ read)[:, 0] @ total / (total @ total), abs=1e-3
        )

    # Each reader's input gets a δ of its own, by which torch differentiates.
    terms, (points, weights) = (
        dict.fromkeys(("attention", "MLP 1"), 0),
        np.polynomial.legendre.leggauss(16),
    )
    for row, size in zip(hooks.rows, total, strict=True):
        delta = torch.zeros(7, 32)
        delta[-1] = torch.tensor(size * write[:, 0])
        for point, weight in zip((points + 1) / 2, weights / 2, strict=True):
            scales = torch.zeros(2, requires_grad=True)
            with (
                block[1].ln_1.register_forward_pre_hook(lambda _, x: x[0] + scales[0] * delta),  # noqa: B023
                block[1].ln_2.register_forward_pre_hook(lambda _, x: x[0] + scales[1] * delta),  # noqa: B023
            ):
                shift = Place(0), lambda state, offset=point * delta: state + offset
                hooks.compute_margin(row, edits=[shift]).backward()
            for name, gradient in zip(terms, scales.grad.tolist(), strict=True):
                terms[name] += weight * gradient / len(total) / result.site["log_odds"]
    heads = sum(rows[f"head 1.{head}"]["reads"] for head in range(4))
    assert (heads, rows["MLP 1"]["reads"]) == pytest.approx(tuple(terms.values()), abs=0.03)


def test_the_curve_is_of_real_sets_and_the_full_effect_is_the_sources(trained):
    result, _, _, hooks = trained
    with torch.no_grad():
        full = np.mean(
            [hooks.compute_margin(row, "src") - hooks.compute_margin(row) for row in hooks.rows]
        )
    order = sorted(result.components[1:-1], key=lambda row: -row["estimate"])
    curves = result.get_curves()
    assert result.overall["full"] == pytest.approx(full, abs=2e-3)
    for point in curves["top components"][:3]:
        top = order[: point["size"]]
        expected = hooks.compute_effect(
            lambda row, top=top: [hooks.build_patch(row, c["layer"], c["head"]) for c in top]
        )
        assert point["share"] == pytest.approx(expected / full, abs=1e-3)
    selected = result.get_selected_point("top components")
    assert curves["random components"][0]["share"] < curves["top components"][0]["share"]
    assert f"{selected['size']} of 10 components" in repr(result)


@pytest.mark.parametrize("kind", ["top components", "top heads", "random components"])
def test_a_set_kept_alone_matches_hooks_that_corrupt_its_complement(trained, kind):
    result, _, _, hooks = trained
    components = result.components[1:-1]
    order = sorted(components, key=lambda row: -row["estimate"])
    orders = [[row for row in order if kind != "top heads" or row["head"] is not None]] * 8
    if kind == "random components":
        ranks = np.random.default_rng(0).permuted(np.tile(np.arange(10), (8, 1)), axis=1)
        orders = [[components[index] for index in np.argsort(row)] for row in ranks]
    points = result.get_curves(kept=True)[kind]
    assert [point["size"] for point in points] == sorted({1, 4, *result.picks["sizes"].values()})
    for point in points:
        remaining_effects = []
        for pair, pair_order in zip(hooks.rows, orders, strict=True):
            edits = [
                hooks.build_patch(pair, c["layer"], c["head"]) for c in pair_order[point["size"] :]
            ]
            remaining_effects.append(
                (hooks.compute_margin(pair, "src") - hooks.compute_margin(pair, edits=edits)).item()
            )
        expected = np.mean(remaining_effects)
        assert point["log_odds"] == pytest.approx(expected, abs=2e-3)
        assert point["share"] == pytest.approx(expected / result.overall["full"], abs=1e-3)


def test_keeping_every_component_keeps_the_full_effect(trained, tiny_model):
    patcher = Patcher(tiny_model, trained[2]["test_task"])
    ranks = {"top components": np.arange(10)}
    _, kept_curve = measure_curves(patcher, ranks, {"top components": 10}, 0)
    assert [point["share"] for point in kept_curve if point["size"] == 10] == [1, 1]


def test_every_view_names_both_directions_of_the_top_set(trained):
    result = trained[0]
    patched, kept = (
        format_percent_interval(point["share"], point["share_low"], point["share_high"])
        for point in (result.get_selected_point("top components", kept) for kept in (False, True))
    )
    headline = f"{patched} of the full effect when patched alone, and {kept} when kept alone"
    assert patched != kept and headline in result.create_report().format_answer().split(". ")[0]
    for view in (" ".join(repr(result).split()), result._repr_html_()):
        assert headline in view and "Patched alone:" in view and "Kept alone," in view
    assert "Kept alone," in result.to_latex()


def test_the_verdict_says_that_a_circuit_has_no_checks(trained):
    verdict = trained[0].verdict
    assert verdict.supported is None and "a circuit runs no checks" in verdict.reasons[0]


def test_the_size_is_the_minimum_that_is_sufficient_on_the_training_pairs(
    trained, tiny_folder, tmp_path
):
    result = trained[0]
    hooks = Hooks(tiny_folder, hooked.write_pairs(tmp_path / "train.json", 20, 0))
    tested = {"".join(row["base"]) for row in trained[3].rows}
    hooks.rows = [r for r in hooks.rows if tested.isdisjoint(map("".join, (r["base"], r["src"])))]
    assert len(hooks.rows) == result.settings["pairs"]["train"]
    with torch.no_grad():
        full = np.mean(
            [hooks.compute_margin(row, "src") - hooks.compute_margin(row) for row in hooks.rows]
        )
    order = sorted(result.components[1:-1], key=lambda row: -row["estimate"])
    point = result.get_selected_point("top components")
    fewer, picked = (
        hooks.compute_effect(
            lambda row, k=k: [hooks.build_patch(row, c["layer"], c["head"]) for c in order[:k]]
        )
        for k in (point["size"] - 1, point["size"])
    )
    assert fewer < 0.9 * full <= picked


def test_other_test_pairs_change_the_numbers_and_nothing_that_is_picked(grouped):
    """The second test set has other answers, for which other components of this model matter."""
    model, tasks, hooks = grouped
    training = tasks["task"]
    answers = {"sg": " runs", "pl": " sing"}
    changed = [
        row | {f"{side}_label": answers[row[f"{side}_type"]] for side in ("base", "src")}
        for row in hooks.rows
    ]
    options = {"exact": 5, "heads": 3, "subspace": create_subspace(), "site": (0, 1)}
    with mock.patch("geoprobe.studies.circuit.run.is_clear", return_value=True):  # a random model
        one, other = (
            gp.circuit(model, training, test_task=gp.load_task(rows), **options)
            for rows in (hooks.rows, changed)
        )
    assert one.picks == other.picks and len(one.picks["order"]) == 3

    def list_heads(result):
        return [(head["layer"], head["head"], head["region"]) for head in result.heads]

    def sort_by_test_value(result, field):
        rows = sorted(result.list_largest(field), key=lambda row: -abs(row[field]))
        return [row["component"] for row in rows]

    assert list_heads(one) == list_heads(other) and len(one.heads) == 3
    assert sort_by_test_value(one, "log_odds") != sort_by_test_value(other, "log_odds")
    assert sort_by_test_value(one, "reads") != sort_by_test_value(other, "reads")
    named = [
        re.findall(r"(?:head|MLP) [\d.]+", result.create_report().format_answer())
        for result in (one, other)
    ]
    assert named[0] == named[1]


def test_the_estimates_by_region_add_up_and_pick_where_a_head_acts(grouped):
    model, tasks, hooks = grouped
    patcher = Patcher(model, tasks["test_task"])
    overall, *by_region = patcher.estimate_effects(0)
    np.testing.assert_allclose(np.sum(by_region, 0), overall, rtol=0, atol=1e-4)
    assert not by_region[0].any()  # base and source agree there
    last_head = Component(2, 0)  # only its last token reaches the output
    assert by_region[1][patcher.components.index(last_head)] == 0
    assert ComponentSelector(patcher, 0).select_region(last_head, [1, 2]) == 2


def test_the_answer_gives_intervals_and_names_no_reader_after_the_last_layer(tiny_model, file):
    task = gp.load_task(file)
    trace = gp.trace(tiny_model, task, layers=[1], methods=["pattern"], information=False)
    result = gp.circuit(
        tiny_model, task, exact=4, heads=0, subspace=trace.subspace(1, 2, "pattern")
    )
    point, text = (
        result.get_selected_point("top components"),
        result.create_report().format_answer(),
    )
    share = "{share:.0%} ({share_low:.0%} to {share_high:.0%}) of the full effect".format(**point)
    assert share in text and "No head or MLP comes after" in text and "direct path" not in text
    assert result.create_report().format_heading().startswith("On the task “pairs” in ")


def test_each_pair_has_a_random_set_of_its_own(trained):
    result, _, _, hooks = trained
    ranks = np.random.default_rng(0).permuted(np.tile(np.arange(10), (8, 1)), axis=1)
    sets = iter(np.array(result.components[1:-1])[pair_ranks < 4] for pair_ranks in ranks)
    expected = hooks.compute_effect(
        lambda row: [hooks.build_patch(row, c["layer"], c["head"]) for c in next(sets)]
    )
    by_size = {point["size"]: point for point in result.get_curves()["random components"]}
    assert by_size[4]["log_odds"] == pytest.approx(expected, abs=2e-3)


def test_a_set_in_the_summary_has_a_random_control_of_its_size(trained):
    result = trained[0]
    picked = {result.get_selected_point(kind)["size"] for kind in ("top components", "top heads")}
    sizes = [point["size"] for point in result.get_curves()["random components"]]
    assert picked - {1, 4} and sizes == sorted(picked | {1, 4})


def test_a_negative_share_keeps_its_interval():
    row = {"reads": -0.073, "reads_low": -0.09, "reads_high": -0.06}
    assert format_cell(row, "reads", "share") == ("-7.3%", "(-9 to -6)")


def test_a_positive_share_shows_a_negative_lower_end():
    result = gp.load_circuit(Path(__file__).parents[1] / "results/circuit-format-2")
    writer, point = result.list_largest("writes")[0], result.get_curves()["top heads"][0]
    writer |= {"writes": 0.03, "writes_low": -0.04, "writes_high": 0.1}
    point |= {"share": 0.02, "share_low": -0.05, "share_high": 0.09}
    text = " ".join(repr(result).split())
    assert "writes 3% (-4% to 10%)" in text and "3.0% (-4 to 10)" in text
    assert "2.0% (-5 to 9)" in text


def test_a_wide_heat_map_is_split_and_padded():
    result = gp.load_circuit(Path(__file__).parents[1] / "results/circuit-format-3")
    result.settings["model_heads"] = 32
    headers = [line.split()[1:] for line in repr(result).splitlines() if line.startswith("layer ")]
    assert headers == [[*map(str, range(16))], [*map(str, range(16, 32)), "MLP"]]
    assert result._repr_html_().count("<td></td>") == 2 * (32 - 4)


def test_the_other_direction_patches_the_source(grouped):
    model, tasks, hooks = grouped
    options = {"exact": "all", "curve": False, "heads": 0, "direction": "into-source"}
    result = gp.circuit(model, tasks["task"], test_task=gp.load_task(hooks.rows[::2]), **options)
    reverse, row = Hooks.__new__(Hooks), result.to_rows()[1]
    vars(reverse).update(vars(hooks) | {"rows": hooks.rows[1::2]})
    assert "changed places" in result.create_report().format_heading()
    assert row["log_odds"] == pytest.approx(
        reverse.compute_effect(lambda pair: [reverse.build_patch(pair, 0, 1)]), abs=2e-3
    )


def test_an_estimate_never_looks_like_a_measurement(tiny_model, trained):
    result = gp.circuit(tiny_model, **trained[2], exact=0, curve=False)
    assert all(not row["exact"] and row["log_odds"] is None for row in result.to_rows())
    assert (
        not result.heads and "all are estimates" in repr(result) and not result.to_latex().strip()
    )
    assert not re.search(
        r"(?<![~\d.-])-?\d+\.\d+", repr(result).split("\nlayer ")[1].split("\n\n")[0]
    )
    assert 'class="measured' not in result._repr_html_() and list(result.figures()) == ["map"]


def test_more_are_measured_while_the_last_are_large(tiny_model, trained):
    result = gp.circuit(tiny_model, **trained[2], exact=1, curve=False, heads=0)
    assert sum(row["exact"] for row in result.to_rows()) > 1 and "still large" in " ".join(
        result.notes
    )
    assert "correlation" in result.create_report().format_heading()


def test_regions_of_unequal_length_are_aligned_and_counted(grouped, tmp_path):
    rows = hooked.write_pairs(
        tmp_path / "a.json", 30, 0, ("sg", "pl", "dual"), (("is", "are", "walkzs"),)
    )
    result = gp.circuit(grouped[0], gp.load_task(rows), exact=2, curve=False, heads=1)
    assert re.search(
        r"In \d+ of \d+ test pairs a region has another length", " ".join(result.notes)
    )


@pytest.mark.parametrize("study", [gp.circuit, gp.trace])
def test_pairs_that_differ_only_outside_the_window_are_refused(idle_model, study):
    window = idle_model.tokenizer.window
    rows = [
        {"base": f"The {noun}{end}", "source": f"The {noun}s{end}"}
        | {"base_answer": "is", "source_answer": "are"}
        for noun in tiny.NOUNS
        for end in [" near the door" * window]
    ]
    with pytest.raises(gp.InputError, match=f"does not fit the window of {window} tokens"):
        study(idle_model, gp.load_task(rows))


def test_with_too_few_groups_there_are_no_intervals_and_all_still_shows(
    trained, tiny_model, tmp_path
):
    _, direction, tasks, hooks = trained
    small_task = gp.load_task(hooks.rows[:2])
    result = gp.circuit(
        tiny_model, tasks["task"], test_task=small_task, exact=4, subspace=direction
    )
    result.save(tmp_path / "circuit")
    assert all(row["log_odds_low"] is None for row in result.to_rows())
    assert "(no interval)" in repr(result) and "±" not in repr(result)
    assert gp.compare(result, tmp_path / "circuit", names=["a", "b"]).figures()


def test_reordered_variables_keep_their_regions(tiny_model):
    nouns = {"sg": tiny.NOUNS, "pl": [f"{noun}s" for noun in tiny.NOUNS]}
    task = {"templates": ["The {noun} {place}", "The {place} {noun}"], "label": "noun"}
    task |= {"labels": {"sg": ["is"], "pl": ["are"]}}
    task = gp.load_task(task | {"variables": {"noun": nouns, "place": tiny.PLACES}}, pairs=40)
    result = gp.circuit(tiny_model, task, exact="all", heads=1)
    assert result.get_curves()["top components"][-1]["share"] > 0.5
    (head_row,) = result.heads
    assert {result.regions[entry["region"]] for entry in head_row["regions"]} == {"noun", "place"}
    shown = repr(result).split("base:   ")[1].split(" → ")[0].replace(" | ", " ")
    assert shown in {pair.base.text for pair in task.pairs}


def test_reversed_examples_keep_their_two_answers(tiny_model, inputs, number):
    _, test = PairSelection().split(
        tiny_model, gp.load_task(inputs / "examples.tsv", concept=number)
    )
    assert any(pair.answers[1] != pair.source.answer for pair in test.pairs)
    assert [p.answers for p in swap_base_and_source(test).pairs] == [
        p.answers[::-1] for p in test.pairs
    ]


def test_no_command_is_given_for_a_test_task_that_it_would_read_otherwise():
    def create_result(test_name):
        task, test = ({"flags": {"task": "a.json", "name": name}} for name in ("a", test_name))
        return types.SimpleNamespace(settings={"task": task, "test_task": test})

    assert repeat_tasks(create_result("a"))
    with pytest.raises(NotRepeatableError):
        repeat_tasks(create_result("b"))


def test_it_saves_exports_and_compares(trained, tmp_path):
    result = trained[0]
    result.save(tmp_path / "circuit")
    loaded = gp.load_circuit(tmp_path / "circuit")
    assert (loaded.to_rows(), loaded.heads, repr(loaded)) == (
        result.to_rows(),
        result.heads,
        repr(result),
    )
    assert (loaded.kept_curve, loaded.verdict) == (result.kept_curve, result.verdict)
    table = pandas.read_csv(tmp_path / "circuit/components.csv")
    assert list(table.component[[0, 1, 11]]) == ["embedding", "head 0.0", "direct path"]
    assert {path.stem for path in (tmp_path / "circuit").glob("figures/*.pdf")} == {
        "map",
        "flow",
        "curve",
        "kept-curve",
        "estimates",
    }
    comparison = gp.compare(result, tmp_path / "circuit", names=["a", "b"])
    assert (
        comparison.to_rows()[1]["paired"]
        and comparison.to_rows()[1]["full_difference"] == 0
        and comparison.figures()
    )
    assert (
        comparison.to_rows()[0]["kept"]
        == result.get_selected_point("top components", kept=True)["share"]
    )
    without_curves = gp.Circuit(**vars(result) | {"curve": [], "kept_curve": []})
    gp.compare(without_curves, without_curves, names=["a", "b"]).save(tmp_path / "without curves")
    hostile = gp.Circuit(**vars(result) | {"regions": ["<script>"] * 3})
    assert "<script>" not in hostile._repr_html_() and "&lt;script&gt;" in hostile._repr_html_()


def test_the_command_takes_a_saved_trace_and_its_report_repeats_it(tiny_folder, file, tmp_path):
    flags = [f"--model={tiny_folder}", f"--task={file}", "--seed=3", "--methods=pattern"]
    assert main(["trace", *flags, "--noinformation", f"--out={tmp_path}/trace"]) == 0
    assert main(["circuit", f"--trace={tmp_path}/trace", "--nocurve", f"--out={tmp_path}/a"]) == 0
    assert (
        main(["circuit", f"--trace={tmp_path}/trace", f"--out={tmp_path}/trace/", "--overwrite"])
        == 2
    )
    result, trace = gp.load_circuit(tmp_path / "a"), gp.load_trace(tmp_path / "trace")
    (cell,) = (
        r
        for r in trace.to_rows()
        if (r["layer"], r["region"]) == (result.site["layer"], result.site["region"])
    )
    assert result.site["log_odds"] == pytest.approx(cell["log_odds"], abs=1e-3)
    command = html.unescape(
        re.search("<pre>(.*)</pre>", (tmp_path / "a/report.html").read_text())[1]
    )
    assert main([*shlex.split(command)[1:], f"--out={tmp_path}/b"]) == 0
    assert gp.load_circuit(tmp_path / "b").to_rows() == result.to_rows()


def test_an_interrupted_circuit_resumes(tiny_model, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("GEOPROBE_CACHE", str(tmp_path))
    run, calls = patching.margins, []

    def interrupted_once(*arguments):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return run(*arguments)

    options = {**trained[2], "exact": "all", "curve": False, "heads": 0}
    monkeypatch.setattr(patching, "margins", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        gp.circuit(tiny_model, **options)
    rows = gp.circuit(tiny_model, **options).to_rows()
    assert len(calls) == 5  # no patch, everything, layer 0, and layer 1 twice
    assert rows == gp.circuit(tiny_model, **options, cache=False).to_rows()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"exact": -1}, "exact must be"),
        ({"exact": "some"}, "exact must be"),
        ({"direction": "back"}, "into-base or into-source"),
        ({"site": (0, 1)}, "pass the subspace too"),
        ({"subspace": create_subspace()}, "pass --site"),
        ({"subspace": create_subspace(), "site": (2, 1)}, "no layer 2"),
        ({"subspace": create_subspace(), "site": (0, "verb")}, "no region 'verb'"),
        ({"subspace": create_subspace(), "site": 3}, "a layer and a region"),
        ({"subspace": gp.Subspace.from_basis([1, 0])}, "width 2"),
        ({"test_task": "names"}, "use load_task"),
    ],
)
def test_invalid_options_are_refused_before_the_model_runs(idle_model, file, options, cause):
    with pytest.raises(gp.InputError, match=cause):
        gp.circuit(idle_model, gp.load_task(file), **options)


def test_a_site_in_a_region_that_no_pair_has_is_refused(tiny_model):
    rows = [
        {"base": f"The | | cat {word}", "source": f"The | | cats {word}"}
        | {"base_answer": "is", "source_answer": "are"}
        for word in ("here", "now", "there", "too", "loaded", "today")
    ]
    with pytest.raises(gp.InputError, match="is empty in every test pair"):
        gp.circuit(tiny_model, gp.load_task(rows), subspace=create_subspace(), site=(0, 1))
