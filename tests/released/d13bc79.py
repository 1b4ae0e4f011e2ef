"""A user's program for what release d13bc79 added, where it ran. Never adapt it."""

import csv
import io

import numpy as np
import transformers

import geoprobe as gp


def trace(folder, inputs, model, command):
    task = gp.load_task(inputs / "pairs.json")
    gp.trace(model, task, layers=[0], methods=["whole", "pattern"], compare=[]).save("where")
    found = gp.load_trace("where")
    whole, pattern = (row for row in found.to_rows() if row["region"] == len(task.regions) - 1)
    assert whole["log_odds_low"] > 1 and pattern["log_odds"] > 0.7 * whole["log_odds"]
    assert pattern["subspace_info"] > 0.5 and not pattern["overshoots"]
    assert found.accuracy["value"] == 1 and set(task.values) == {"sg", "pl"}
    assert found.verdict.checks["task"].passed and found.verdict.reasons
    assert "map-whole" in found.figures() and r"\toprule" in found.to_latex()
    flags = f"--model {folder} --task {inputs}/pairs.json --layers 0 --methods whole,pattern"
    assert command(f"trace {flags} --out again".split()) == 0
    assert gp.load_trace("again").to_rows() == found.to_rows()
    assert command(["compare", "where", "again", "--names", "a,b", "--out", "both"]) == 0
    return found.subspace(0, found.regions[-1], "pattern")


def run(folder, inputs, command):
    model = gp.load_model(folder, opening=None)
    direction = trace(folder, inputs, model, command)
    assert (direction.origin.layer, direction.rank, model.layers) == (0, 1, 2)

    rows = list(csv.DictReader(io.StringIO((inputs / "examples.tsv").read_text()), delimiter="\t"))
    found = gp.probe(model, gp.load_concept(inputs / "number.tsv"), rows, methods=["leace"])
    assert found.verdict.supported and "leace" in found.details() and "leace" in found.to_csv()
    assert len(gp.steer(model, found, None, ["The cat"] * 3, max_tokens=6, erase=True)) == 3
    found.save("run")
    assert command(["report", "run"]) == 0
    assert len(gp.compare(found, "run", names=["a", "b"]).to_rows()) == 2

    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(folder), "The old cat by the river"
    prompt = tokenizer(model.opening + text, return_tensors="pt")
    singular, plural = tokenizer(" is are").input_ids
    with gp.attach(network, found, value="pl", positions=[-1]):
        logits = network(**prompt).logits[0, -1]
    assert logits[plural] > logits[singular]
    with gp.attach(network, direction):
        state = network(**prompt, output_hidden_states=True).hidden_states[1][0, -1].detach()
    np.testing.assert_allclose(state, direction.erase(model.encode([text], layer=0))[0], atol=1e-3)
