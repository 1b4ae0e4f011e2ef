"""Workloads that test_devices.py runs on one device, and on several in new processes.

Usage: python -m tests.on_devices WORKLOAD MODEL INPUTS FAMILIES OUTPUT [ADDRESS PROCESS_ID]
"""

import sys
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import geoprobe as gp
from geoprobe.core import devices
from geoprobe.scores.affine import tiles
from tests import reference, without_torch


def run_families(families, texts):
    results = {}
    for directory in sorted(Path(families).iterdir()):
        model = gp.load_model(directory, shard=True)
        results[f"{directory.name} states"] = model.encode(texts, layer=1)
        results[f"{directory.name} texts"] = model.sample(jax.random.key(0), 4, max_tokens=7)
    return results


def run_forward(model, texts):
    batch = model.tokenize(texts[:3])  # no device count divides its rows

    def compute_logit(scale):
        edits = {gp.Place(0, "head"): lambda heads: scale * heads}
        return gp.forward(model, batch, edits).logits[:, 5].sum()

    return {"forward": jax.value_and_grad(compute_logit)(0.5)}


@mock.patch.object(tiles, "LEAST_TO_SPLIT", 0)
def run_array_functions():
    # At this scale many pairs underflow and are summed in a loop with collective operations.
    # A fit has a hundred times the pairs, so it gets a head of a smaller scale.
    subspace, states, head, weights = reference.problem(0, n=21, rank=2, scale=40)
    mild_head = reference.problem(0, n=21, rank=2)[2]

    def compute_scores(states):
        scores = gp.evaluate(subspace, states, head, weights=weights, na="value")
        return scores.subspace_info, list(vars(scores).values())

    gradient, scores = jax.grad(compute_scores, has_aux=True)(states)
    return {
        "scores": scores,
        "gradient": gradient,
        "fit": gp.fit_causal(jax.random.key(0), states, mild_head, steps=2).history,
        "do": gp.intervene(subspace, states, head, states[:9]),
    }


def run_probe(model, inputs):
    concept = gp.load_concept(f"{inputs}/number.tsv")
    run = gp.probe(model, concept, f"{inputs}/examples.tsv", methods=["leace"], cache=False)
    texts = gp.steer(model, run, "pl", ["The cat"] * 3, max_tokens=6)
    return {"run": [*run.methods["leace"].scores.values()], "steered": [t.text for t in texts]}


def run_trace(model, inputs):
    options = {"layers": [0], "regions": [2], "methods": ["pattern"], "cache": False}
    (row,) = gp.trace(model, gp.load_task(f"{inputs}/pairs.json"), **options).to_rows()
    return {"trace": [row[field] for field in ("log_odds", "kl", "subspace_info", "spillover")]}


def collect_floats(result):
    return [value for row in result.to_rows() for value in row.values() if isinstance(value, float)]


def run_other_studies(model, inputs):
    task = gp.load_task(f"{inputs}/pairs.json")
    lines = Path(inputs, "examples.tsv").read_text().splitlines()[1:]
    labels = {
        context: ["one", "many"][context.split()[2].endswith("s")]
        for context, *_ in (line.split("\t") for line in lines)
    }
    contexts = list(labels)[:60]
    unrelated = [" ".join(context.split()[:3]) for context in contexts[:20]]
    replies = [{"prompt": context, "one": "is", "many": "are"} for context in contexts[:40]]
    contrast_options = {"layers": [0], "methods": ["gradient"], "samples": 0, "curve": False}
    results = {
        "circuit": gp.circuit(model, task, exact=2, heads=1, curve=False, cache=False),
        "erase": gp.erase(
            model,
            task,
            methods=["trained", "pattern"],
            steps=2,
            ordinary_text=unrelated,
            budget=0.5,
            cache=False,
        ),
        "contrast": gp.contrast(
            model, replies, unrelated=unrelated[:8], cache=False, **contrast_options
        ),
        "detect": gp.detect(model, [{"text": text, "label": labels[text]} for text in contexts]),
    }
    return {name: collect_floats(result) for name, result in results.items()}


def compute(workload, model_directory, inputs, families):
    """Runs the workload "parts", "studies" or "hosts", and returns its arrays by name."""
    warnings.simplefilter("ignore", gp.Notice)
    model = gp.load_model(model_directory, shard=True)
    if workload == "parts":
        texts = Path(inputs, "text.txt").read_text().splitlines()[:41]
        results = run_families(families, texts) | run_array_functions() | run_forward(model, texts)
    else:
        results = run_probe(model, inputs) | run_trace(model, inputs)
    if workload == "studies":
        results |= run_other_studies(model, inputs)
    for array in jax.tree.leaves(model.network.decoder.blocks):
        shard_size = array.addressable_shards[0].data.size
        assert shard_size == array.size / (jax.device_count() if array.ndim == 2 else 1)
    return {name: np.asarray(array) for name, array in results.items()}


if __name__ == "__main__":
    without_torch.hide_torch()
    workload, model_directory, inputs, families, output_path, *cluster = sys.argv[1:]
    if cluster:
        jax.distributed.initialize(
            cluster[0], 2, int(cluster[1]), coordinator_bind_address=cluster[0]
        )
    assert jax.device_count() == (2 if cluster else 4)
    split = jax.jit(devices.split_rows)(np.zeros((8, 3)))
    assert split.addressable_shards[0].data.shape == (8 // jax.device_count(), 3)
    np.savez(output_path, **compute(workload, model_directory, inputs, families))
