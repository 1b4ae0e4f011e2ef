"""A user's program for what release c2dbf80 added, where it ran. Never adapt it."""

import csv
import io

import safetensors.numpy
import transformers

import geoprobe as gp


def circuit(folder, inputs, model, command):
    task = gp.load_task(inputs / "pairs.json")
    gp.circuit(model, task, exact="all", curve=False, heads=1).save("heads")
    found = gp.load_circuit("heads")
    assert found.overall["full"] > 1 and len(found.heads) == 1
    assert max(row["log_odds"] or 0 for row in found.to_rows()) > 0.2 * found.overall["full"]
    flags = f"--model {folder} --task {inputs}/pairs.json --exact all --nocurve --heads 1"
    assert command(f"circuit {flags} --out again".split()) == 0
    assert len(gp.compare("heads", "again").to_rows()) == 2


def run(folder, inputs, command):
    model = gp.load_model(folder)
    circuit(folder, inputs, model, command)

    table = csv.DictReader(io.StringIO((inputs / "examples.tsv").read_text()), delimiter="\t")
    rows = [
        {"prompt": row["context"], "one": "is", "many": "are"}
        for row in {row["context"]: row for row in table}.values()
    ]
    unrelated = (inputs / "text.txt").read_text().splitlines()[:8]
    options = {"layers": [0], "methods": ["gradient"], "samples": 0, "curve": False}
    gp.contrast(model, rows[:40], unrelated=unrelated, **options).save("tone")
    found = gp.load_contrast("tone")
    assert found.values == ["one", "many"] and found.row_of("many")["shift"] > 0
    assert len(gp.steer(model, found, "many", ["The cat"] * 2, max_tokens=4, strength=2)) == 2
    found.export("many.safetensors", "many")
    assert list(safetensors.numpy.load_file("many.safetensors")) == ["direction.0"]

    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(model.opening + "The old cat by the river", return_tensors="pt")
    singular, plural = tokenizer(" is are").input_ids
    before = network(**prompt).logits[0, -1]
    with gp.attach(network, found, value="many", strength=2):
        after = network(**prompt).logits[0, -1]
    assert after[plural] - after[singular] > before[plural] - before[singular]
