import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import geoprobe as gp
from benchmarks.widening import widen_checkpoint
from tests import tiny

SCRIPT = Path(__file__).parents[2] / "experiments" / "large_model.py"
TEXTS = ["The keys to the cabinet", "Once upon a", "When Mary and John went out, John gave it to"]


@pytest.fixture(scope="module")
def small_model():
    return gp.load_model("EleutherAI/pythia-14m")


def compute_log_probabilities(model):
    logits = gp.forward(model, model.tokenize(TEXTS)).logits
    return np.asarray(jax.nn.log_softmax(logits))[:, :50_277]  # the tokenizer's size


@pytest.mark.parametrize(("factor", "head_count"), [(3, 12), (8, 8)])
def test_a_widened_model_predicts_what_its_source_does(small_model, tmp_path, factor, head_count):
    widen_checkpoint(small_model.checkpoint, tmp_path, factor, 7, 50_400)
    wide_model = gp.load_model(tmp_path)
    assert (wide_model.layers, wide_model.network.width) == (7, 128 * factor)
    assert wide_model.network.shapes[0].heads == head_count
    expected, actual = map(compute_log_probabilities, (small_model, wide_model))
    divergences = (np.exp(expected) * (expected - actual)).sum(1)
    between_texts = (np.exp(expected) * (expected - np.roll(expected, 1, axis=0))).sum(1)
    assert divergences.max() < 0.05 * between_texts.min()


def test_widening_refuses_fewer_layers_than_the_source_has(small_model, tmp_path):
    with pytest.raises(gp.InputError, match="at least 6 layers"):
        widen_checkpoint(small_model.checkpoint, tmp_path, 2, 5, 50_304)


def test_the_benchmark_runs_at_a_small_size(tmp_path):
    vocabulary_size = len(tiny.save_tokenizer(tmp_path / "source", corpus=[" Mary"] * 500))
    tiny.random_model(vocabulary_size, "GPTNeoX").save_pretrained(tmp_path / "source")
    flags = "--factor=2 --layers=3 --vocabulary=512 --sentences=40 --nowarm --dtype=float32"
    command = [sys.executable, SCRIPT, *flags.split(), "--only=detect,transformers"]
    command.append(f"--model={tmp_path}/source")
    output = subprocess.check_output([*command, f"--out={tmp_path}"], text=True)
    results = json.loads((tmp_path / "large_model.json").read_text())
    (study,) = results["studies"]
    phases = [study[phase] or 0 for phase in ("loading", "compiling", "device", "host")]
    assert sum(phases) == pytest.approx(study["total"], rel=0.2)
    assert output.startswith(f"detect, cold: {study['total']:.1f} s (loading ")
    assert [row["work"] for row in results["rows"]] == [
        "a pass with edits",
        "its gradient",
        "compiling a new edit",
        "encoding 40 contexts",
        "nucleus sampling, 64 x 32",
        "steered sampling, 64 x 32",
    ]
