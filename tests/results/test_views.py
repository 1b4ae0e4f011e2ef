import csv
import dataclasses
import html.parser
import io
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.results.rendering import latex
from geoprobe.studies.trace import sites

HOSTILE = '<script>alert("$x^$")</script>'


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_has_every_part(saved_run, tiny_run):
    actual = Page((saved_run / "report.html").read_text())
    assert len(actual.addresses) == 9 and all(a.startswith("data:image/") for a in actual.addresses)
    held = tiny_run.methods["causal"].scores["subspace_info_share"]
    for part in (
        f"direction holds {held:.0%} (",
        "Before and after do",
        "geoprobe probe --model=",
        "Verdict: supported",
    ):
        assert part in actual.text


def test_users_words_stay_text_in_the_report_and_the_notebook(tiny_run):
    def renamed(mapping):
        return {
            key.replace("_pl", f"_{HOSTILE}") if key != "pl" else HOSTILE: v
            for key, v in mapping.items()
        }

    result = tiny_run.methods["causal"]
    fields = {name: renamed(getattr(result, name)) for name in ("control", "intervals", "words")}
    rows = [
        renamed(row) | {"context": HOSTILE, "value": row["value"].replace("pl", HOSTILE)}
        for row in tiny_run.examples
    ]
    run = dataclasses.replace(
        tiny_run,
        concept=dataclasses.replace(tiny_run.concept, name=HOSTILE, values=("sg", HOSTILE)),
        methods={"causal": dataclasses.replace(result, **fields)},
        notes=[HOSTILE],
        examples=rows,
    )
    for text in (run.render_views()["report.html"].decode(), run._repr_html_()):
        actual = Page(text)
        assert "script" not in actual.tags and "table" in actual.tags and HOSTILE in actual.text


def test_the_spreadsheet_keeps_extra_columns_and_runs_no_formula(tiny_run):
    cells = ["=1+1", "-2+3", "@SUM(A1)", "1/2", "TRUE", "007", 'a, "b"\nc', "null"]
    rows = [tiny_run.examples[0] | {"context": cell, "attractors": "-1"} for cell in cells]
    text = dataclasses.replace(tiny_run, examples=rows).render_views()["examples.csv"].decode()
    actual = list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"), newline="")))
    assert [row["context"] for row in actual] == [f"'{cell}" for cell in cells[:3]] + cells[3:]
    assert actual[0]["source"].startswith("'=page") and actual[0]["attractors"] == "-1"
    assert float(actual[0]["causal_coordinate_1"]) == rows[0]["causal_coordinate_1"]


@pytest.mark.quick
def test_latex_prints_users_text_as_it_is():
    assert latex.escape_text("[a_b] & 5% {$x^$}\n\\input") == (
        r"{[}a\_b{]} \& 5\% \{\$x\textasciicircum{}\$\}$\hookleftarrow$\textbackslash{}input"
    )
    run = gp.load_run(Path(__file__).parent / "format-2")
    settings = run.settings | {"main_method": "my_own"}
    run = dataclasses.replace(run, methods={"my_own": run.methods["leace"]}, settings=settings)
    held = run.methods["my_own"].scores["subspace_info_share"]
    assert rf"my\_own & {100 * held:.1f}\% {{\scriptsize (" in run.to_latex()
    (row,) = csv.DictReader(io.StringIO(run.to_csv()))
    assert (row["method"], float(row["subspace_info_share"])) == ("my_own", held)


@pytest.mark.filterwarnings("ignore::geoprobe.Notice")
@pytest.mark.parametrize("name", ["format-1", "trace-format-1"])
def test_report_redraws_with_no_model_and_changes_nothing_stored(name, tmp_path):
    stored = Path(__file__).parent / name
    directory = Path(shutil.copytree(stored, tmp_path / name))
    (directory / "report.html").write_text("edited")
    (directory / "notes.txt").write_text("mine")
    assert main(["report", str(directory)]) == 0
    for path in filter(Path.is_file, stored.rglob("[!.]*")):
        assert (directory / path.relative_to(stored)).read_bytes() == path.read_bytes()
    assert (directory / "replaced-1/report.html").read_text() == "edited"
    assert (
        "Verdict" in (directory / "report.html").read_text() and (directory / "notes.txt").exists()
    )
    figures = (gp.load_run if name == "format-1" else gp.load_trace)(directory).figures()
    assert len(figures) > 2
    for key, figure in figures.items():
        assert isinstance(figure, Figure) and figure.get_figwidth() == 3.3
        pdf, svg = ((directory / f"figures/{key}.{kind}").read_bytes() for kind in ("pdf", "svg"))
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf and b"<svg" in svg


@pytest.mark.quick
def test_a_near_tie_does_not_end_a_stretch_and_a_layer_without_effect_does():
    effects = [(5, 0), (3, 3.2), (4, 1), (1, 4), (0, 0), (0, 6)]
    cells = [
        {"method": "whole", "layer": layer, "region": region, "log_odds": effect}
        | {"log_odds_low": effect - 0.5, "log_odds_high": effect + 0.5}
        for layer, row in enumerate(effects)
        for region, effect in enumerate(row)
    ]
    actual = sites.choose_sites(cells)
    assert actual.stretches == [(0, [0, 1, 2]), (1, [3]), (1, [5])]
    assert (actual.best, actual.judged) == ([(1, 0), (3, 1)], (1, 0))
