"""A user's program for what release 4caad0e added, where it ran. Never adapt it."""

import csv
import io
from pathlib import Path

import jax
import numpy as np

import geoprobe as gp


def run_erase(model, inputs):
    ordinary_text = [
        f"The {a} {n}" for a in ("old", "small", "kind") for n in ("cat", "dog", "kid")
    ]
    task = gp.load_task(inputs / "pairs.json")
    gp.erase(model, task, methods=["pattern"], ordinary_text=ordinary_text, budget=0.5).save("cut")
    erasure = gp.load_erasure("cut")
    assert erasure.row_of()["left"] < 0.5 and erasure.audit["before"]["accuracy"] > 0.9
    erasure.export("erased")
    erasure.export("adapter", adapter=True, model=model)
    assert Path("adapter/adapter_config.json").exists()
    states = [each.encode(["The old cats"]) for each in (model, gp.load_model("erased"))]
    assert not np.allclose(*states, atol=1e-2)


def run_detect(model, inputs, command):
    table = csv.DictReader(io.StringIO((inputs / "examples.tsv").read_text()), delimiter="\t")
    texts = list(dict.fromkeys(row["context"] for row in table))[:80]
    rows = [{"text": t, "label": "many" if t.split()[2].endswith("s") else "one"} for t in texts]
    gp.detect(model, rows, layers=[0]).save("detector")
    detector = gp.load_detector("detector")
    assert detector.values == ["many", "one"] and detector.chosen["accuracy"] > 0.9
    (scored,) = detector.score(model, ["The old cats by the river"])
    assert scored.value == "many" and len(scored.tokens) == len(scored.token_scores)
    assert command(["score", "--detector=detector", "--text=The old cat", "--out=scores.csv"]) == 0
    assert "The old cat" in Path("scores.csv").read_text()


def run_forward(model):
    batch = model.tokenize(["The old cats by the river"])
    singular, plural = model.token_id(" is"), model.token_id(" are")

    def compute_margin(scale):
        edits = {gp.Place(0, "head"): lambda heads: scale * heads}
        logits = gp.forward(model, batch, edits).logits[0]
        return logits[plural] - logits[singular]

    margin, gradient = jax.value_and_grad(compute_margin)(1.0)
    assert margin > 1 and gradient != 0
    output = gp.forward(model, batch, read=gp.Place(1))
    lens = gp.logit_lens(model, output[gp.Place(1)][0, batch.last[0]])
    np.testing.assert_allclose(lens, output.logits[0], atol=1e-3)


def run(folder, inputs, command):
    model = gp.load_model(folder)
    run_erase(model, inputs)
    run_detect(model, inputs, command)
    run_forward(model)
