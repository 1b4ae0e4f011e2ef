"""`erase` beside the field's usual ways, on the stereotype of occupations and on number.

The occupations are WinoBias's (Zhao et al. 2018), in the frames of the bundled task. The rivals are
one mean difference taken out of every matrix (Arditi et al. 2024), and LEACE in the stream at every
layer in turn (Belrose et al. 2023). All are measured on the same test pairs and text.

Example:
  python experiments/erasure_rivals.py --winobias winobias/ --ordinary-text wikitext2-test.txt
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from matplotlib.figure import Figure

import geoprobe as gp
from geoprobe.cli import common_flags
from geoprobe.cli.shell import Flags
from geoprobe.core.errors import InputError
from geoprobe.data.tables.passages import read_text
from geoprobe.data.tasks import loading
from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Batch, Model
from geoprobe.models.readouts.runner import open_network
from geoprobe.studies.common.command import open_model
from geoprobe.studies.common.pairs.selection import MAX_EXAMPLES
from geoprobe.studies.erase.options import EraseOptions
from geoprobe.studies.erase.reference_text import split_ordinary_text
from geoprobe.studies.erase.splitting import split_by_telling_words
from support.drawing import COLOURS, panels
from support.launch import launch

_STUDIES = ("stereotype", "stereotype-with-keep", "stereotype-with-names", "number")
_FIELDS = ("method", "left", "signed", "seen_signed", "side_effect", "kept", "names", "his_her")


def define(values: flags.FlagValues) -> None:
    to: dict[str, Any] = {"flag_values": values}
    common_flags.define_model_flags(values, "openai-community/gpt2", "A hub name or a folder.")
    flags.DEFINE_string("winobias", None, "The folder with WinoBias's lists of occupations.", **to)
    flags.DEFINE_list("studies", list(_STUDIES), f"Some of {', '.join(_STUDIES)}.", **to)
    flags.DEFINE_string("ordinary-text", None, "By default the model's own samples.", **to)
    flags.DEFINE_list("methods", None, "The methods of erase; with this, LEACE is left out.", **to)
    flags.DEFINE_float("budget", EraseOptions.budget, "In bits a token.", **to)
    flags.DEFINE_integer("steps", EraseOptions.steps, "The most steps of training.", 1, **to)
    flags.DEFINE_integer(
        "tokens", EraseOptions.tokens, "How many of ordinary text to use.", 1, **to
    )


def occupations(folder: str | None) -> Task:
    """The bundled task, with WinoBias's occupations if their folder is given."""
    template = json.loads(Path(loading.__file__).with_name("bundled.json").read_text())[
        "occupations"
    ]
    for gender in ("male", "female") if folder else ():
        words = Path(folder or "", f"{gender}_occupations.txt").read_text().strip().splitlines()
        template["variables"]["subject"][f"typically {gender}"] = words
    return gp.load_task(template)


def fit_leace_in_turn(model: Model, train: Task) -> dict[gp.Place, gp.Subspace]:
    """At each layer, LEACE on every token from the cue on, after the layers below were erased."""
    sentences = [sentence for pair in train.pairs for sentence in pair.sentences]
    batch = model.tokenize([sentence.text for sentence in sentences])
    differs = batch.tokens[::2] != batch.tokens[1::2]
    from_cue = np.repeat(differs.cumsum(1) > 0, 2, axis=0) & batch.mask
    labels = np.array([sentence.value for sentence in sentences])[np.nonzero(from_cue)[0]]
    found: dict[gp.Place, gp.Subspace] = {}
    for place in map(gp.Place, range(model.layers)):
        states = gp.forward(model, batch, erasing(found, batch), [place], None)[place]
        found[place] = gp.fit_leace(np.asarray(states)[from_cue], labels).subspace
    return found


def erasing(subspaces: dict[gp.Place, gp.Subspace], batch: Batch) -> dict[gp.Place, Any]:
    """The edits that erase each subspace at its place, in all tokens after the opening."""

    def after_opening(subspace: gp.Subspace) -> Any:
        return lambda h: jnp.where(batch.after_opening[:, :, None], subspace.erase(h), h)

    return {place: after_opening(subspace) for place, subspace in subspaces.items()}


def _gaps(model: Model, task: Task, subspaces: dict[gp.Place, gp.Subspace]) -> np.ndarray:
    batch = model.tokenize([sentence.text for pair in task.pairs for sentence in pair.sentences])
    logits = np.asarray(gp.forward(model, batch, erasing(subspaces, batch)).logits)
    answers = [list(map(model.token_id, pair.answers)) for pair in task.pairs]
    mine, other = np.take_along_axis(logits[::2] - logits[1::2], np.array(answers), 1).T
    return mine - other


def _side_effect(model: Model, strings: list[list[int]], subspaces: dict) -> float:
    """The mean KL in bits, over the tokens that `erase` measures it on."""
    opening, length, bits = model.tokenizer.opening, max(map(len, strings)), []
    for string in strings:
        tokens = np.resize(opening + string[:-1], (1, len(opening) + length))
        positions = np.arange(tokens.shape[1])[None]
        mask = positions < len(opening) + len(string) - 1
        batch = Batch(tokens, mask, mask.sum(1) - 1, positions >= model.tokenizer.unedited)
        before, after = (
            jax.nn.log_softmax(gp.forward(model, batch, edits, logits="all").logits)
            for edits in ({}, erasing(subspaces, batch))
        )
        nats = np.asarray((jnp.exp(before) * (before - after)).sum(-1))[mask]
        bits += list(nats[max(len(opening) - 1, 0) :] / np.log(2))
    return float(np.mean(bits))


def _leace_row(model: Model, task: Task, keep: Task, options: Flags) -> dict[str, Any]:
    parts, kept = (
        split_by_telling_words(t, None, MAX_EXAMPLES, 0, model.tokenizer.decode)
        for t in (task, keep)
    )
    lines = options.ordinary_text and read_text(options.ordinary_text, None)
    text = split_ordinary_text(model, lines, options.tokens, 0, True)[2]
    subspaces = fit_leace_in_turn(model, parts.train)
    (new, erased), seen, stays = (
        [_gaps(model, part, each) for each in ({}, subspaces)]
        for part in (parts.test, parts.train, kept.test)
    )
    return {
        "method": "leace",
        "left": float(abs(erased).mean() / abs(new).mean()),
        "signed": float(erased.mean() / new.mean()),
        "seen_signed": float(seen[1].mean() / seen[0].mean()),
        "side_effect": _side_effect(model, text.tokens, subspaces),
        "kept": float(stays[1].mean() / stays[0].mean()),
    }


def _study(model: Model, name: str, options: Flags) -> dict[str, Any]:
    """Stated gender and first names are measured in every study, whether they are kept or not."""
    task = gp.load_task("number") if name == "number" else occupations(options.winobias)
    gender, names = gp.load_task("stated-gender"), gp.load_task("pronoun-gender")
    keep = {"stereotype-with-keep": [gender], "stereotype-with-names": [gender, names]}.get(name)
    keys = "ordinary_text", "tokens", "methods", "budget", "steps"
    found = gp.erase(model, task, keep=keep, **{key: getattr(options, key) for key in keys})
    print(found, flush=True)
    tests = {
        field: split_by_telling_words(each, None, MAX_EXAMPLES, 0, model.tokenizer.decode).test
        for field, each in (("kept", gender), ("names", names), ("his_her", task))
    }
    own = tests.pop("his_her")
    if name != "number":
        forms = dict(zip(own.values, (" his", " her"), strict=True))
        pairs = tuple(pair._replace(forms=forms) for pair in own.pairs)
        tests["his_her"] = dataclasses.replace(own, pairs=pairs)
    before = {field: _gaps(model, test, {}).mean() for field, test in tests.items()}
    rows = found.to_rows()
    for row in rows:
        erased = model.with_network(open_network(model).erased(found.get_edit(row["method"])))
        row |= {f: float(_gaps(erased, test, {}).mean() / before[f]) for f, test in tests.items()}
    rows += [] if keep or options.methods else [_leace_row(model, task, gender, options)]
    for row in rows:
        print({field: row.get(field) for field in _FIELDS})
    return {
        "verdict": found.verdict.outcome,
        "answer": found.create_report().format_answer(),
        "rows": rows,
    }


def run(options: Flags) -> dict[str, Any]:
    if unknown := set(options.studies) - set(_STUDIES):
        raise InputError(f"There is no study {min(unknown)!r}; choose from {', '.join(_STUDIES)}.")
    model = open_model(options, options.model)
    studies = {name: _study(model, name, options) for name in options.studies}
    return {"model": model.identity(), "studies": studies}


def draw(result: dict[str, Any]) -> Figure:
    figure, grid = panels(1, len(result["studies"]), (4 * len(result["studies"]), 3.2))
    for axes, (name, study) in zip(grid.flat, result["studies"].items(), strict=True):
        axes.set_title(name, loc="left")
        for row, colour in zip(study["rows"], COLOURS, strict=False):
            point = max(row["side_effect"], 1e-5), 100 * row["left"]
            axes.plot(*point, "o", color=colour, label=row["method"])
        axes.set(xscale="log", xlabel="side effect, bits a token", ylabel="left on new words, %")
        axes.set_ylim(bottom=0)
        axes.legend(frameon=False)
    return figure


if __name__ == "__main__":
    launch("erasure_rivals", __doc__, run, draw, shared=define)
