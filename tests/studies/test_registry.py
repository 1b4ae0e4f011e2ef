"""Every study has one shape, and a new one needs only its directory and a line in the registry."""

import dataclasses
import html
import inspect
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.results.base import load_result
from geoprobe.studies import registry
from tests import tiny
from tests.studies.toy.study import STUDY, Toy

pytestmark = pytest.mark.quick

TEXTS = list(dict.fromkeys(tiny.texts(20, 0)))
STUDY_NAMES = list(registry.STUDY_MODULES)
STUDY_FILES = "study.py options.py run.py result.py migrations.py report.py report.html figures.py"


@pytest.mark.parametrize("name", STUDY_NAMES)
def test_a_study_has_the_standard_files(name):
    directory = Path(inspect.getfile(getattr(gp, name))).parent
    assert directory.name == name == registry.get_study(name).result_type.STUDY_NAME
    assert [file for file in STUDY_FILES.split() if not (directory / file).exists()] == []
    assert (directory / "checks.py").exists() == registry.get_study(name).report_type.HAS_VERDICT


@pytest.mark.parametrize("name", STUDY_NAMES)
def test_a_signature_has_the_options_with_their_defaults_and_help(name):
    function, declarations = (
        getattr(gp, name),
        registry.get_study(name).options_type.get_declarations(),
    )
    _, *parameters = inspect.signature(function).parameters.values()
    assert {
        each.name: dataclasses.MISSING if each.default is each.empty else each.default
        for each in parameters
    } == {key: each.default for key, each in declarations.items()}
    documentation = " ".join(function.__doc__.split())
    assert all(
        f"{key}: {each.help.split()[0]}" in documentation for key, each in declarations.items()
    )


def check_value(declaration, name, value):
    try:
        return declaration.check(value, name)
    except gp.InputError:
        return "refused"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("seed", np.int64(3), 3),
        ("seed", -1, "refused"),
        ("max_examples", 0, "refused"),
        ("chat", np.True_, True),
        ("chat", "no", "refused"),
        ("space", "no", "refused"),
        ("cache", 0, False),
        ("curve", "no", "refused"),
        ("layers", 2, [2]),
        ("layers", range(2), [0, 1]),
        ("rank", 0, "refused"),
        ("budget", 1, 1.0),
        ("budget", 0, "refused"),
        ("methods", "mean-difference, random", ["mean-difference", "random"]),
        ("methods", ["mean-difference"] * 2, ["mean-difference"]),
        ("methods", "absent", "refused"),
        ("columns", {"Text": "Body"}, {"text": "body"}),
    ],
)
def test_options_of_one_name_accept_the_same_values(name, value, expected):
    declarations = [study.options_type.get_declarations() for study in registry.get_studies()]
    results = [check_value(each[name], name, value) for each in declarations if name in each]
    assert len(results) > 1 and results == [expected] * len(results)


@pytest.fixture
def saved_toy(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(registry.STUDY_MODULES, "toy", "tests.studies.toy.study")
    flags = [f"--model={tiny_folder}", f"--texts={','.join(TEXTS)}", "--shift=1"]
    assert main(["toy", *flags, f"--out={tmp_path}/one"]) == 0
    return tmp_path / "one"


def test_the_toy_study_is_short():
    assert len(Path(inspect.getfile(Toy)).read_text().splitlines()) < 120


def test_a_new_study_has_a_command_with_help(saved_toy, capsys):
    assert main([]) == main(["toy", "--help"]) == 0
    output = capsys.readouterr().out
    assert "geoprobe toy       measure the norms" in output
    assert re.search(r"--shift +Added to every norm. \[0\]", output)
    assert main(["toy", "--shift=-1"]) == 2


def test_it_loads_whole_and_is_redrawn(saved_toy, tiny_model):
    (saved_toy / "report.html").unlink()
    assert main(["report", str(saved_toy)]) == 0
    result, expected = load_result(saved_toy), STUDY.call(tiny_model, texts=TEXTS, shift=1)
    assert type(result) is Toy and result.settings == expected.settings
    assert result.verdict.supported and result.to_rows() == expected.to_rows()
    np.testing.assert_array_equal(result.norms, expected.norms)
    assert "mean norm" in (saved_toy / "report.html").read_text()
    assert repr(result).startswith("Verdict: supported. The mean norm is")
    assert "mean norm" in result._repr_html_() and "<html" not in result._repr_html_()


def test_the_command_in_its_report_repeats_it(saved_toy, tmp_path):
    (command,) = re.findall("<pre>(.*)</pre>", (saved_toy / "report.html").read_text())
    assert main([*shlex.split(html.unescape(command))[1:], f"--out={tmp_path}/again"]) == 0
    assert load_result(tmp_path / "again").to_rows() == load_result(saved_toy).to_rows()


def test_the_repeat_command_quotes_list_items_with_commas(saved_toy, tiny_model, tmp_path):
    texts = ['The cat, the "dog"', *TEXTS]
    command = STUDY.format_command(STUDY.call(tiny_model, texts=texts))
    assert main([*shlex.split(command)[1:], f"--out={tmp_path}/again"]) == 0
    assert load_result(tmp_path / "again").settings["texts"] == texts


@pytest.mark.parametrize("damaged", [(), ("toy.json", ".geoprobe.json")])
@pytest.mark.filterwarnings("ignore::geoprobe.Notice")
def test_it_is_overwritten_only_when_asked_even_if_damaged(saved_toy, tiny_model, damaged):
    for name in damaged:
        (saved_toy / name).write_text("changed")
    other = STUDY.call(tiny_model, texts=TEXTS, shift=2)
    with pytest.raises(gp.InputError, match="overwrite"):
        other.save(saved_toy)
    other.save(saved_toy, overwrite=True)
    assert load_result(saved_toy).settings["shift"] == 2
    assert (saved_toy / "replaced-1").exists() == bool(damaged)


def test_an_edit_and_a_directory_of_no_kind_are_refused(saved_toy):
    path = saved_toy / "toy.json"
    path.write_text(path.read_text().replace("The states", "My states"))
    with pytest.raises(gp.InputError, match="toy.json is damaged or was edited; make the toy"):
        load_result(saved_toy)
    with pytest.raises(gp.InputError, match="no results.json or trace.json or .*toy.json"):
        load_result(saved_toy.parent)


def test_it_compares_with_paired_intervals(saved_toy, tiny_model, tmp_path):
    other = STUDY.call(tiny_model, texts=TEXTS, shift=3)
    comparison = gp.compare(saved_toy, other, names=["one", "three"])
    row = comparison.to_rows()[1]
    ends = [row[f"norm_difference{end}"] for end in ("", "_low", "_high")]
    assert row["paired"] and ends == pytest.approx([2, 2, 2], abs=1e-5)
    assert "mean norm" in repr(comparison) and "+2.000" in repr(comparison)
    comparison.save(tmp_path / "both")
    assert (tmp_path / "both/figures/comparison.svg").exists()
    with pytest.raises(gp.InputError, match="holds a toy"):
        comparison.save(saved_toy, overwrite=True)
