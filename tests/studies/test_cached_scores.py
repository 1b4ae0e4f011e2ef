"""The scores of `probe` are one cached stage, which any changed input invalidates."""

import dataclasses
import shutil

import numpy as np
import pytest

import geoprobe as gp
from geoprobe.studies.probe import run
from geoprobe.studies.probe.options import ProbeOptions
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

CHANGED_OPTIONS = {
    "seed": 1,
    "columns": {"context": "context"},
    "space": True,
    "methods": ["leace"],
    "layer": 0,
    "by": "tense",
    "seeds": 2,
    "rank": 2,
    "spillover_weight": 2.0,
    "tokens": 500,
    "top_p": 0.5,
    "max_examples": 59,
    "cache": False,
}


class RecomputedError(Exception):
    pass


@pytest.fixture
def forbid_scoring(monkeypatch):
    def raise_recomputed(*_):
        raise RecomputedError

    return lambda: monkeypatch.setattr(run, "_compute_scores", raise_recomputed)


def test_a_cached_result_equals_the_computed_one(
    tiny_run, tiny_model, number, inputs, forbid_scoring
):
    forbid_scoring()
    repeated = gp.probe(tiny_model, number, inputs / "examples.tsv")
    assert (repeated.details(), repeated.notes) == (tiny_run.details(), tiny_run.notes)
    assert (repeated.settings, repeated.examples) == (tiny_run.settings, tiny_run.examples)


def test_each_changed_input_invalidates_the_scores(
    tiny_model, tiny_folder, number, tmp_path, forbid_scoring
):
    rows = [
        {"context": context, "fact": fact, "foil": foil, "tense": "present"}
        for context, fact, foil, _ in tiny.sentences(60, 1)
    ]
    text_file = tmp_path / "ordinary.txt"
    text_file.write_text("\n".join(tiny.texts(20, 2)))
    subspace = gp.Subspace.from_basis(np.arange(32.0))
    arguments = {"model": tiny_model, "concept": number, "examples": rows, "methods": []}
    arguments |= {"subspace": subspace, "ordinary_text": text_file}
    first = gp.probe(**arguments)
    forbid_scoring()
    second = gp.probe(**arguments)
    assert second.details() == first.details() and second.examples == first.examples
    np.testing.assert_equal(vars(second.pool), vars(first.pool))
    np.testing.assert_equal(vars(second.pairing), vars(first.pairing))
    np.testing.assert_equal(*(vars(r.methods["given"].subspace.origin) for r in (first, second)))

    shutil.copytree(tiny_folder, tmp_path / "renamed")
    changes = [{name: value} for name, value in CHANGED_OPTIONS.items()]
    changes[list(CHANGED_OPTIONS).index("seeds")]["methods"] = ["leace"]
    changes += [
        {"model": gp.load_model(tmp_path / "renamed")},
        {"model": gp.load_model(tiny_folder, opening="The")},
        {"concept": dataclasses.replace(number, values=("one", "many"))},
        {"subspace": gp.Subspace.from_basis(np.ones(32))},
        {"subspace": subspace.with_site("final")},
        {"test_examples": rows[:20]},
        {"examples": [rows[0] | {"context": "The dog"}, *rows[1:]]},
        {"examples": [rows[0] | {"tense": "past"}, *rows[1:]]},
    ]
    for change in changes:
        with pytest.raises(RecomputedError):
            gp.probe(**arguments | change)
            pytest.fail(f"The cache ignores {change}.")
    text_file.write_text("\n".join(tiny.texts(20, 3)))
    with pytest.raises(RecomputedError):
        gp.probe(**arguments)
    untested = set(ProbeOptions.get_declarations()) - {name for each in changes for name in each}
    assert untested == {"ordinary_text", "text", "chat"}  # the last two replace the contexts
