"""Pairs with their own answers, at any rank and extent, against hooks in transformers."""

import contextlib
import html
import itertools
import re
import shlex

import numpy as np
import pandas
import pytest
import torch
import transformers

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.core.place import Place
from geoprobe.studies.common.pairs.selection import PairSelection
from geoprobe.studies.trace import notices
from geoprobe.studies.trace.answer import format_answer
from geoprobe.studies.trace.rank_curves import hold_out_answers
from tests import tiny, torch_places
from tests.grids import build_uncached_grid

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_trained(tmp_path_factory.mktemp("copying"), "copying")


def pairs(count, seed, kept=False):
    random, rows = np.random.default_rng(seed), []
    while len(rows) < count:
        things = random.choice(tiny.THINGS, 2, replace=False)
        frame = random.integers(5) + 5 * seed
        answers = [tiny.CLASSES[thing] if kept else thing for thing in things]
        spans = ["|".join(list(tiny.sentences_about(thing))[frame][kept]) for thing in things]
        if answers[0] != answers[1]:
            keys = ("base", "source", "base_answer", "source_answer")
            rows.append(dict(zip(keys, map(str, spans + answers), strict=True)))
    return rows


TRAIN, TEST = pairs(150, 0) + pairs(150, 1), pairs(24, 2)


@pytest.fixture(scope="module")
def trace(folder):
    model, tasks = gp.load_model(folder), [gp.load_task(rows) for rows in (TRAIN, TEST)]
    return lambda **options: gp.trace(model, tasks[0], test_task=tasks[1], **options)


@pytest.fixture(scope="module")
def result(trace):
    return trace(compare=["random"])


class Hooks:
    def __init__(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def tokens(self, text):
        return self.tokenizer(text)["input_ids"]

    def positions(self, text, region, every):
        spans = text.split("|")
        start, end = (len(self.tokens(tiny.EOS + "".join(spans[:n]))) for n in (region, region + 1))
        return list(range(max(start, 1) if every else end - 1, end))

    def logits(self, text, edits=()):
        with contextlib.ExitStack() as hooks, torch.no_grad():
            for layer, edit in edits:
                hooks.enter_context(torch_places.editing(self.model, Place(layer), edit))
            tokens = self.tokens(tiny.EOS + text.replace("|", ""))
            return self.model(torch.tensor([tokens])).logits[0, -1].numpy()

    def swap(self, row, sites, every=False):
        """The margins before and after, and the top token; `sites` have layer, region, subspace."""
        states, edits = {}, []
        keep = [(n, lambda state, n=n: states.setdefault(n, state)) for n in {s[0] for s in sites}]
        self.logits(row["source"], keep)
        for layer, region, subspace in sites:
            at, of = (self.positions(row[side], region, every) for side in ("base", "source"))
            move = np.eye(32) if subspace is None else np.asarray(subspace.read @ subspace.write.T)

            def edit(state, at=at, new=states[layer][of], move=move):
                return state.index_add(
                    0, torch.tensor(at), (new - state[at]) @ torch.tensor(move).float()
                )

            edits.append((layer, edit))
        (answer,), (other,) = (self.tokens(f" {row[s]}") for s in ("base_answer", "source_answer"))
        before, after = self.logits(row["base"]), self.logits(row["base"], edits)
        return before[other] - before[answer], after[other] - after[answer], after.argmax() == other

    def scores(self, rows, sites, every=False):
        before, after, top = np.transpose([self.swap(row, sites, every) for row in rows])
        found = {"log_odds": after - before, "interchange_accuracy": after > 0, "top_token": top}
        return {field: np.mean(numbers) for field, numbers in found.items()}


@pytest.fixture(scope="module")
def hooks(folder):
    return Hooks(folder)


def assert_has(row, expected):
    assert {field: row[field] for field in expected} == pytest.approx(expected, abs=2e-3)


def test_every_cell_equals_hooks_at_its_own_rank(result, hooks):
    rows = [row for row in result.to_rows() if row["region"] in (1, 3)]
    for row in rows:
        site = row["layer"], row["region"]
        subspace = None if row["method"] == "whole" else result.subspace(*site, row["method"])
        assert row["rank"] == (32 if subspace is None else subspace.rank)
        assert_has(row, hooks.scores(TEST, [(*site, subspace)]))
    tops = [
        hooks.logits(row["source"]).argmax() == hooks.tokens(f" {row['source_answer']}")[0]
        for row in TEST
    ]
    assert result.accuracy["top_token"] == pytest.approx(np.mean(tops))
    assert max(row["rank"] for row in rows if row["method"] == "pattern") > 2


def test_the_chosen_rank_keeps_its_promise_and_the_sentence_gives_it(result):
    assert result.sites.best and result.settings["rank"] is None
    for cells in map(result.label_cells, result.sites.best):
        whole, pattern, random = (cells[name] for name in ("whole", "pattern", "random"))
        assert pattern["promised"] >= 0.9 and random["rank"] == pattern["rank"]
        assert pattern["log_odds"] / whole["log_odds"] == pytest.approx(
            pattern["promised"], abs=0.1
        )
        assert pattern["subspace_info"] > 2 > random["subspace_info"]
    assert re.search(r"in about \d+ dimensions", format_answer(result))
    assert "at the best sites only" in " ".join(result.notes)


def test_a_broken_promise_and_a_concept_that_does_not_fit_are_said(result):
    cells = [cell | {"promised": 0.4} if "promised" in cell else cell for cell in result.cells]
    with pytest.warns(gp.Notice, match="promised 40% .* real swaps of the test pairs give"):
        notices.warn_of_mispredictions(cells, result.sites.best)
    assert "no small subspace" in format_answer(gp.Trace(**vars(result) | {"cells": cells}))


def test_the_curve_of_ranks_is_of_real_swaps_and_of_a_fit_without_the_unseen_answers(
    result, trace, folder, hooks
):
    (layer, region), kinds = next(iter(result.group_rank_curves().items()))
    seen, unseen = kinds["seen answers"], kinds["unseen answers"]
    options = {"layers": [layer], "regions": [region], "information": False}
    subspace = trace(methods=["pattern"], rank=4, **options).subspace(layer, region, "pattern")
    assert [point["rank"] for point in seen[:3]] == [1, 2, 4] and subspace.rank == 4
    assert_has(seen[2], {"log_odds": hooks.scores(TEST, [(layer, region, subspace)])["log_odds"]})
    assert seen[0]["share"] < 0.5 and seen[-1]["share"] == pytest.approx(1, abs=0.02)

    model = gp.load_model(folder)
    train, test = PairSelection().split(model, gp.load_task(TRAIN), gp.load_task(TEST))
    fitted, tried = hold_out_answers(train, test, 0)
    trained, tested = (
        {answer for pair in itertools.compress(task.pairs, mask) for answer in pair.answers}
        for task, mask in ((train, fitted), (test, tried))
    )
    (fit,) = build_uncached_grid(model, train, test, layers=[layer]).fitter.fit(
        layer, [region], "pattern", fitted, 2
    )
    expected = hooks.scores(list(itertools.compress(TEST, tried)), [(layer, region, fit.subspace)])
    assert trained.isdisjoint(tested) and unseen[1]["pairs"] == tried.sum() >= 8
    assert_has(unseen[1], {"log_odds": expected["log_odds"]})
    assert "a fit has not seen" in format_answer(result)


def test_it_saves_and_shows_its_curves(result, tmp_path):
    result.save(tmp_path / "trace")
    again = gp.load_trace(tmp_path / "trace")
    assert again.ranks == result.ranks and repr(again) == repr(result) and "by rank" in repr(again)
    assert "pattern by rank" in (tmp_path / "trace/report.html").read_text()
    assert gp.compare(result, again).to_rows()[1]["overall_difference"] == 0


@pytest.mark.parametrize(("every", "window"), [(True, 1), (False, 2)])
def test_swaps_of_several_tokens_regions_and_layers(trace, hooks, every, window):
    options = {"methods": ["whole", "pattern"], "rank": 3, "layers": [0, 1], "window": window}
    found = trace(regions=[1, 2, "1+2"], tokens="all" if every else "last", **options)
    assert found.regions[-1] == "+".join(found.regions[1:3]) and "no information" in repr(found)
    for row in (row for row in found.to_rows() if row["layer"] == 0):
        members = [1, 2] if row["region"] == 4 else [row["region"]]
        sites = [
            (*site, None if row["method"] == "whole" else found.subspace(*site, "pattern"))
            for site in itertools.product(range(window), members)
        ]
        assert_has(row, hooks.scores(TEST, sites, every))


def test_regions_of_unequal_length_are_counted_when_all_tokens_are_swapped(folder):
    longer = [row | {"source": row["source"].replace("| ", "| kind ", 1)} for row in TEST[:5]]
    options = {"methods": ["whole"], "layers": [0], "regions": [1], "tokens": "all"}
    tasks = gp.load_task(TRAIN[:30]), gp.load_task(TEST[5:] + longer)
    found = gp.trace(gp.load_model(folder), tasks[0], test_task=tasks[1], **options)
    assert re.search("5 pairs do not count .* same number of tokens", " ".join(found.notes))


def test_only_the_pairs_that_the_model_gets_right_are_kept(folder):
    wrong = [
        row | {"base_answer": row["source_answer"], "source_answer": row["base_answer"]}
        for row in TEST[:4]
    ]
    tasks = gp.load_task(TRAIN[:30]), gp.load_task(wrong + TEST[4:])
    options = {"methods": ["whole"], "layers": [0], "regions": [1], "only_correct": True}
    found = gp.trace(gp.load_model(folder), tasks[0], test_task=tasks[1], **options)
    assert found.settings["pairs"]["test"] == 20 and found.accuracy["value"] == 1
    assert "Left out 4 of 24 test pairs, which the model gets wrong." in found.notes
    assert "83% (" in found.verdict.checks["task"].text  # 20 of the 24 unfiltered pairs
    assert "Unaided" not in found.create_report().format_heading()


def test_cause_and_isolation_through_the_command(folder, hooks, tmp_path, capsys):
    kept = pairs(40, 0, kept=True) + pairs(40, 1, kept=True)
    for name, rows in (("train", TRAIN), ("test", TEST), ("kept", kept)):
        pandas.DataFrame(rows).to_csv(tmp_path / f"{name}.csv", index=False)
    flags = [f"--task={tmp_path}/train.csv", f"--test-task={tmp_path}/test.csv"]
    flags += [f"--keep={tmp_path}/kept.csv", "--methods=whole,pattern", "--noinformation"]
    assert main(["trace", f"--model={folder}", *flags, f"--out={tmp_path}/a"]) == 0
    found = gp.load_trace(tmp_path / "a")
    assert "separated from the kept task" in " ".join(capsys.readouterr().out.split())

    _, tested = PairSelection().split(gp.load_model(folder), gp.load_task(kept))
    rows = [
        {"base": "|".join(pair.base.spans), "source": "|".join(pair.source.spans)}
        | {"base_answer": pair.base.answer.strip(), "source_answer": pair.source.answer.strip()}
        for pair in tested.pairs
    ]
    isolations = []
    for row in (row for row in found.to_rows() if row["region"] in (1, 3)):
        site = row["layer"], row["region"]
        subspace = None if row["method"] == "whole" else found.subspace(*site, "pattern")
        before, after, _ = np.transpose([hooks.swap(pair, [(*site, subspace)]) for pair in rows])
        assert row["isolation"] == pytest.approx(np.mean(after[before < 0] < 0))
        assert row["cause"] == row["interchange_accuracy"]
        isolations.append(row["isolation"])
    assert min(isolations) < 0.5 and max(isolations) == 1

    page = (tmp_path / "a/report.html").read_text()
    command = shlex.split(html.unescape(re.search("<pre>(.*)</pre>", page)[1]))
    assert main([*command[1:], f"--out={tmp_path}/b"]) == 0
    assert gp.load_trace(tmp_path / "b").to_rows() == found.to_rows()


@pytest.mark.parametrize(
    ("numbers", "words"),
    [
        ((0.9, 0.9), "is separated"),
        ((0.9, 0.3), "is not separated"),
        ((0.9, 0.55), "may or may not be separated"),
    ],
)
def test_two_concepts_are_separated_only_if_both_scores_are_high(result, numbers, words):
    fields = dict(zip(("cause", "isolation"), numbers, strict=True))
    ends = {"low": -0.1, "high": 0.1}
    fields |= {f"{field}_{end}": fields[field] + ends[end] for field in fields for end in ends}
    changed = {"cells": [cell | fields for cell in result.cells]}
    changed["settings"] = result.settings | {"keep": {"name": "kept", "about": "the class"}}
    assert f"{words} from the class" in format_answer(gp.Trace(**vars(result) | changed))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tokens": "first"}, "last or all"),
        ({"window": 0}, "window must be"),
        ({"regions": ["1+verb"]}, "no region 'verb'"),
        ({"keep": "facts"}, "use load_task"),
    ],
)
def test_mistakes(trace, options, cause):
    with pytest.raises(gp.InputError, match=cause):
        trace(**options)
