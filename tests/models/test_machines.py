"""Offline caches, gated models, other tokenizers and full memory. No test here goes online."""

import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch.utils.serialization import config as saving

import geoprobe as gp
from geoprobe.cli.main import main
from tests import tiny

COMMIT = "1" * 40


def test_offline_a_cached_model_opens_without_the_files_that_it_does_not_need(
    tmp_path, monkeypatch
):
    """transformers fetches only what it reads, and the hub's listing has a params.json too."""
    repository = tmp_path / "models--maker--small"
    snapshot = repository / "snapshots" / COMMIT
    size = len(tiny.save_tokenizer(snapshot))
    tiny.random_model(size, "Llama").save_pretrained(snapshot, max_shard_size="50KB")

    def incomplete(*_, **__):
        raise huggingface_hub.errors.IncompleteSnapshotError("params.json is missing", snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", incomplete)
    model = gp.load_model("maker/small")
    assert model.revision == COMMIT and len(model.checkpoint.weights) > 1
    (snapshot / "config.json").unlink()
    with pytest.raises(gp.InputError, match="load it once online"):
        gp.load_model("maker/small")


def test_a_gated_model_says_to_log_in(monkeypatch):
    def gated(*_, **__):
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", gated)
    with pytest.raises(gp.InputError, match="gated: accept its terms.*hf auth login"):
        gp.load_model("maker/gated")


def test_mistrals_own_tokenizer_is_never_chosen(tmp_path, monkeypatch):
    tiny.save_random(tmp_path, "Mistral")
    (tmp_path / "tekken.json").write_text(json.dumps({}))
    asked, load = [], transformers.AutoTokenizer.from_pretrained
    monkeypatch.setattr(
        transformers.AutoTokenizer,
        "from_pretrained",
        lambda *a, **k: asked.append(k) or load(*a, **k),
    )
    assert gp.load_model(tmp_path).encode("The cat").shape == (1, 32)
    assert asked[0]["mistral_format"] is False


def test_a_torch_file_without_checksums(tmp_path):
    source = tiny.save_random(tmp_path / "source")
    shutil.copytree(source, copy := tmp_path / "copy", ignore=lambda *_: ["model.safetensors"])
    with saving.patch({"save.compute_crc32": False}):
        torch.save(
            safetensors.torch.load_file(source / "model.safetensors"), copy / "pytorch_model.bin"
        )
    np.testing.assert_array_equal(*(gp.load_model(f).encode("The cat") for f in (source, copy)))


def test_full_memory_names_the_remedy(tiny_model, tiny_folder, monkeypatch, capsys):
    def exhausted(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    monkeypatch.setattr(type(tiny_model.network), "pooled", exhausted)
    with pytest.raises(RuntimeError, match="--dtype bfloat16"):
        gp.detect(tiny_model, "reviews")
    assert main(["detect", f"--model={tiny_folder}"]) == 2
    assert "error: The memory ran out. --dtype bfloat16" in capsys.readouterr().err


def test_importing_it_leaves_a_gpus_memory_to_be_shared():
    environment = {key: value for key, value in os.environ.items() if "PREALLOCATE" not in key}
    code = "import geoprobe, os, jax._src.xla_bridge as b; assert not b.backends_are_initialized()"
    code += "; assert os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] == 'false'"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
