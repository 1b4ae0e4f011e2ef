"""Programs that were written against a release run, and find their functions, arguments and flags.

`released/surface.json` lists those that the latest release documents, which include all earlier
ones. In a signature `*` marks an argument that is passed by name, and `=` one that may be left out.
"""

import functools
import inspect
import json
import runpy
from pathlib import Path

import pytest
from absl import flags

import geoprobe as gp
from geoprobe.cli import shell
from geoprobe.cli.main import load_command, main

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "released/surface.json").read_text())


@pytest.mark.filterwarnings("ignore::geoprobe.Notice")
@pytest.mark.parametrize("release", ["e6bad46", "d13bc79", "c2dbf80", "4caad0e"])
def test_a_released_program_runs(release, tiny_folder, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(f"{HERE}/released/{release}.py")["run"](tiny_folder, inputs, main)


def check_call(function, released):
    """Binds the least call, and the fullest with its arguments by position and by name."""
    signature, arguments = inspect.signature(function), released.split(", ")
    names = [argument.strip("*=") for argument in arguments]
    ordered = [name for name, marked in zip(names, arguments, strict=True) if marked[0] != "*"]
    signature.bind(*(name for name in ordered if f"{name}=" not in arguments))
    bound = signature.bind(*ordered, **{name: name for name in names if name not in ordered})
    assert all(value in (name, (name,)) for name, value in bound.arguments.items())


@pytest.mark.quick
@pytest.mark.parametrize("name", RELEASED["calls"])
def test_a_released_call_still_binds(name):
    check_call(functools.reduce(getattr, name.split("."), gp), RELEASED["calls"][name])


@pytest.mark.quick
@pytest.mark.parametrize(
    "changed", [lambda b, a, c=0: 0, lambda a, b, c: 0, lambda a, b, d=0: 0, lambda a, x, c=0: 0]
)
def test_a_moved_required_or_renamed_argument_is_caught(changed):
    with pytest.raises((AssertionError, TypeError)):
        check_call(changed, "a, b, *c=")


def missing(define, released):
    define(values := flags.FlagValues())
    return set(released.split()) - set(values)


@pytest.mark.quick
@pytest.mark.parametrize("name", RELEASED["flags"])
def test_a_released_command_keeps_its_flags(name):
    define = load_command(name)[1]
    assert not missing(define, RELEASED["flags"][name])


@pytest.mark.quick
@pytest.mark.parametrize("name", RELEASED["experiments"])
def test_a_released_binary_keeps_its_flags(name, monkeypatch):
    defined = []
    monkeypatch.setattr(shell, "run_command", lambda _, define, *rest: defined.append(define))
    with pytest.raises(SystemExit):
        runpy.run_path(f"{HERE.parent}/experiments/{name}.py", run_name="__main__")
    assert not missing(*defined, RELEASED["experiments"][name])
