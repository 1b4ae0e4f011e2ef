"""Runs the code of every page, and checks its commands and links."""

import json
import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from absl import flags

from geoprobe.cli import shell
from geoprobe.cli.main import COMMANDS_ON_DIRECTORIES, list_commands, load_command
from tests import tiny

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]


def code(page):
    if page.suffix == ".ipynb":
        cells = json.loads(page.read_text())["cells"]
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


def find_printed_outputs(page):
    """Maps each Python block to the plain block that directly follows it, if any."""
    pattern = r"^```python\n((?:(?!^```).)*)^```\n\n```\n(.*?)^```"
    return dict(re.findall(pattern, page.read_text(), re.M | re.S))


@pytest.mark.filterwarnings("ignore::geoprobe.Notice")
@pytest.mark.parametrize(
    "page", [*filter(code, PAGES), ROOT / "docs/tutorial.ipynb"], ids=lambda p: p.name
)
def test_python_examples_run(page, tmp_path, monkeypatch, capsys):
    """A folder of the hub model's name stands in for it; tests/models runs real ones."""
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "distilbert/distilgpt2"
    nouns = ["a year years day days game games thing things does do"] * 500
    size = len(tiny.save_tokenizer(folder, nouns))
    tiny.gpt2(size, initializer_range=0.3).save_pretrained(folder)
    if "openai-community/gpt2" in page.read_text():
        folder = tmp_path / "openai-community/gpt2"
        words = " Mary John Paul Anna Tom he she is are key keys doors book books car cars"
        size = len(tiny.save_tokenizer(folder, [words] * 500))
        shape = {"n_layer": 12, "n_head": 12, "n_embd": 24}
        tiny.gpt2(size, initializer_range=0.3, **shape).save_pretrained(folder)
    namespace, has_model = {}, False
    outputs = find_printed_outputs(page)
    for block in code(page):
        exec(compile(block, page.name, "exec"), namespace)
        printed = capsys.readouterr().out
        # Output is stable until the page loads a model, for which a random one stands in here.
        has_model = has_model or bool(re.search("load_model|from_pretrained", block))
        if block in outputs and not has_model:
            assert printed == outputs[block]


def test_the_recipe_clamps_one_feature_and_keeps_the_error(tmp_path):
    (recipe,) = [block for block in code(ROOT / "docs/forward.md") if "def clamp" in block]
    exec(recipe, names := {"jax": jax})
    random = np.random.default_rng(0)
    shapes = {"W_enc": (8, 20), "b_enc": (20,), "W_dec": (20, 8), "b_dec": (8,)}
    sae = {name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    safetensors.numpy.save_file(sae, tmp_path / "sae_weights.safetensors")
    stream = random.normal(size=(2, 4, 8)).astype("f4")
    feature = np.maximum((stream - sae["b_dec"]) @ sae["W_enc"][:, 3] + sae["b_enc"][3], 0)
    expected = stream + (5 - feature)[:, :, None] * sae["W_dec"][3]
    expected[:, 0] = stream[:, 0]
    edit = names["clamp"](tmp_path / "sae_weights.safetensors", 3, 5.0)
    np.testing.assert_allclose(edit(stream), expected, atol=1e-4)


@pytest.mark.quick
def test_commands_parse():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    found = re.findall(
        rf"(?:^|`|bin/)geoprobe ({'|'.join(list_commands())}) ([-a-z][^`\n#]*)", text, re.M
    )
    parsed = []
    for name, arguments in found:
        shell.run_command(
            parsed.append,
            load_command(name)[1],
            "",
            shlex.split(arguments),
            name in COMMANDS_ON_DIRECTORIES,
        )
    assert len(parsed) == len(found) > 4


@pytest.mark.quick
@pytest.mark.parametrize("name", list_commands())
def test_every_flag_is_in_the_reference(name):
    values, reference = flags.FlagValues(), (ROOT / "docs/command.md").read_text()
    load_command(name)[1](values)
    assert [flag for flag in values if not re.search(f"`--(no)?{flag}`", reference)] == []


@pytest.mark.quick
def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
