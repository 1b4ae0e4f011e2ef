"""The package as a whole: its layers, its imports, its docstrings and its wheel."""

import ast
import doctest
import functools
import graphlib
import importlib
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import geoprobe as gp
from geoprobe.studies import registry

ROOT = Path(__file__).parent.parent
SOURCES = sorted(path for path in ROOT.glob("geoprobe/**/*.py") if path.name != "__init__.py")
LAYERS = ["core", "scores", "finders", "storage", "data", "models", "results", "studies"]
LAYERS += ["interventions", "cli"]
REGISTRY = "geoprobe.studies.registry"  # it imports studies by name, so any layer may use it


@functools.cache
def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


@functools.cache
def find_imports(path):
    """Returns the package's modules that a file imports anywhere, inside functions too."""
    modules, imported = set(map(get_module_name, SOURCES)), set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            imported |= {name.name for name in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            imported |= {node.module, *(f"{node.module}.{name.name}" for name in node.names)}
    assert "geoprobe" not in imported, f"{path} imports the top of the package"
    return imported & modules


@pytest.mark.quick
def test_imports_point_down_and_form_no_cycle():
    graph = {get_module_name(path): find_imports(path) - {REGISTRY} for path in SOURCES}
    graphlib.TopologicalSorter(graph).prepare()
    level = {module: LAYERS.index(module.split(".")[1]) for module in graph}
    assert [(a, b) for a, targets in graph.items() for b in targets if level[b] > level[a]] == []


@pytest.mark.quick
def test_generic_code_imports_no_study():
    packages = tuple(f"geoprobe.studies.{name}." for name in registry.STUDY_MODULES)
    # These commands and functions take the results of particular studies.
    specific = (*packages, "geoprobe.interventions.", "geoprobe.cli.score", "geoprobe.cli.steer")
    assert [
        (get_module_name(path), target)
        for path in SOURCES
        if not get_module_name(path).startswith(specific)
        for target in find_imports(path)
        if target.startswith(packages)
    ] == []


@pytest.mark.quick
def test_no_module_uses_a_private_member_of_another_object():
    allowed = {"_replace", "_asdict", "_exit"}  # of named tuples and os
    violations = [
        f"{path.name}: {ast.unparse(node)}"
        for path in [*SOURCES, *ROOT.glob("experiments/**/*.py")]
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and re.match("_[a-z]", node.attr)
        and node.attr not in allowed
        and ast.unparse(node.value) not in ("self", "other")
    ]
    assert violations == []


@pytest.mark.parametrize(
    ("code", "forbidden"),
    [
        ("import geoprobe", "transformers spacy torch matplotlib flax"),
        (
            "import geoprobe.cli.steer, geoprobe.studies.registry as r; r.get_studies(); import os",
            "spacy torch matplotlib",
        ),
    ],
)
def test_heavy_packages_load_only_when_needed(code, forbidden):
    output = subprocess.check_output(
        [sys.executable, "-c", f"{code}, sys; print(*sys.modules)"], text=True
    )
    assert set(output.split()).isdisjoint(forbidden.split())


@pytest.mark.quick
def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    assert [
        name for name in gp.__all__ if not (getattr(gp, name).__doc__ and f"`{name}" in reference)
    ] == []


def test_docstring_examples():
    results = [
        doctest.testmod(
            importlib.import_module(get_module_name(path)), extraglobs={"Subspace": gp.Subspace}
        )
        for path in SOURCES
        if ">>>" in path.read_text()
    ]
    assert results and not any(result.failed for result in results)


def test_the_wheel_has_the_word_lists_the_templates_and_the_licences(tmp_path):
    copy = shutil.copytree(
        ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, copy], check=True
    )
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    files = [
        path for path in ROOT.glob("geoprobe/**/*") if path.is_file() and path.suffix != ".pyc"
    ]
    assert {path.relative_to(ROOT).as_posix() for path in files} <= names
    assert any(name.endswith("licenses/LICENSE") for name in names)
