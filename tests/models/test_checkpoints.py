"""Which files and tensors of a checkpoint count."""

import fnmatch
import hashlib
import json
import re
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import geoprobe as gp
from geoprobe.models.checkpoint import SMALL_FILES
from geoprobe.results.migrations import matches_fingerprint
from tests import tiny
from tests.models.shards import duplicate_tensor


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def test_real_gpt2_has_the_bundled_verbs_as_single_tokens(gpt2):
    with pytest.warns(gp.Notice, match=r"\d+ of \d+ words are set aside"):
        values = np.asarray(gpt2.head(gp.load_concept("verbal-number")).values)
    assert (values == 0).sum() == (values == 1).sum() >= 300
    tokens = np.ravel(gpt2.tokenizer.plain([" is", " are", " does", " do", "is", " the"]))
    assert values[tokens].tolist() == [0, 1, 0, 1, -1, -1]


@pytest.mark.parametrize("options", [{}, {"tie_word_embeddings": False, "n_inner": 20}])
def test_a_checkpoint_like_the_french_gpt2_opens_from_its_torch_file(tmp_path, options):
    model = tiny.gpt2(len(tiny.save_tokenizer(tmp_path)), initializer_range=0.3, **options).eval()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert next(iter(model.state_dict())).startswith("transformer.")

    ours, text = gp.load_model(tmp_path), " ".join(tiny.texts(7, 0))
    (sequence,), _ = ours.tokenizer.contexts([text])
    assert sequence[0] == 0 and len(sequence) > 50  # the tokenizer's limit is not the model's
    found = ours.encode([text])[0] @ np.asarray(ours.network.output_layer[0]).T
    np.testing.assert_allclose(
        found, model(torch.tensor([sequence])).logits[0, -1].detach(), atol=2e-3
    )


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_code_in_a_checkpoint_is_never_run(tmp_path, tiny_folder):
    folder = shutil.copytree(
        tiny_folder, tmp_path / "model", ignore=lambda *_: ["model.safetensors"]
    )
    torch.save({"wte.weight": Payload(tmp_path / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(gp.InputError, match="more than weights"):
        gp.load_model(folder)
    assert not (tmp_path / "ran").exists()


def test_missing_and_misshapen_weights_are_reported_together(tmp_path, tiny_folder):
    file = shutil.copytree(tiny_folder, tmp_path / "model") / "model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    del tensors["transformer.h.1.ln_2.bias"]
    safetensors.numpy.save_file(tensors | {"transformer.ln_f.weight": np.ones(1, "f4")}, file)
    with pytest.raises(
        gp.InputError, match=r"h.1.ln_2.bias is missing; ln_f.weight has shape \(1,\)"
    ):
        gp.load_model(file.parent).encode(["The cat"])


def assert_as_in_transformers(folder, ours=None):
    ours, theirs = (
        ours or gp.load_model(folder),
        transformers.AutoModelForCausalLM.from_pretrained(folder),
    )
    (sequence,), _ = ours.tokenizer.contexts(["The old cat"])
    found = ours.encode("The old cat")[0] @ np.asarray(ours.network.output_layer[0]).T
    np.testing.assert_allclose(found, tiny.torch_states(theirs, sequence)[1][-1], atol=2e-3)


def rewrite(folder, change, name="model.safetensors"):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(change(tensors), folder / name, {"format": "pt"})


def halved(tensors):
    return {key: tensor / 2 for key, tensor in tensors.items()}


@pytest.mark.parametrize("sharded", [False, True])
def test_other_weight_files_are_named_and_not_loaded(folder, sharded):
    for name in ("model_backup.safetensors", "model.fp16.safetensors"):
        rewrite(folder, halved, name)
    if sharded:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        (folder / "model.safetensors").unlink()
        model.save_pretrained(folder, max_shard_size="40KB")
        assert len(gp.load_model(folder).checkpoint.weights) > 1
    for name in ("adapter_model.bin", "optimizer.pt", "training_args.bin", "rng_state_0.pth"):
        (folder / name).touch()
    expected = r"not from adapter_model.bin, model.fp16.safetensors, model_backup.safetensors\.$"
    with pytest.warns(gp.Notice, match=expected):
        assert_as_in_transformers(folder)


def test_an_adapter_beside_the_weights_is_refused_with_advice_that_applies_it(folder, tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    lora = peft.LoraConfig(target_modules=["c_fc"], fan_in_fan_out=True, init_lora_weights=False)
    peft.get_peft_model(load(folder), lora).save_pretrained(folder)
    adapted = shutil.copytree(folder, tmp_path / "adapted")
    with pytest.raises(gp.InputError, match=r"adapter_config.json.*Move the adapter_\* files"):
        gp.load_model(folder)

    (adapter_directory := tmp_path / "adapter").mkdir()
    for path in folder.glob("adapter_*"):
        path.rename(adapter_directory / path.name)
    assert_as_in_transformers(folder)
    merged = peft.PeftModel.from_pretrained(load(folder), adapter_directory).merge_and_unload()
    model = gp.load_model(merged, transformers.AutoTokenizer.from_pretrained(folder))
    assert_as_in_transformers(adapted, model)
    assert abs(model.encode("The cat") - gp.load_model(folder).encode("The cat")).max() > 0.01


def test_the_index_selects_the_shard_of_a_duplicated_tensor(folder, tiny_folder):
    key = "transformer.h.1.mlp.c_proj.weight"
    duplicate_tensor(folder, key)
    model = gp.load_model(folder)
    assert_as_in_transformers(tiny_folder, model)
    first_fingerprint = model.fingerprint

    index_path = folder / "model.safetensors.index.json"
    index = json.loads(index_path.read_text())
    index["weight_map"][key] = model.checkpoint.weights[1].name
    index_path.write_text(json.dumps(index))
    assert_as_in_transformers(folder)
    assert gp.load_model(folder).fingerprint != first_fingerprint


def test_the_torch_backend_refuses_a_shadowed_tensor(tmp_path):
    tiny.save_tokenizer(tmp_path)
    config = transformers.BloomConfig(vocab_size=8, hidden_size=8, n_layer=1, n_head=2)
    transformers.BloomForCausalLM(config).save_pretrained(tmp_path)
    duplicate_tensor(tmp_path, "transformer.ln_f.weight")
    with pytest.raises(gp.InputError, match="assigns transformer.ln_f.weight to model-1"):
        gp.load_model(tmp_path)


def test_the_configuration_may_name_the_weights(folder):
    rewrite(folder, halved, "other.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"transformers_weights": "other.safetensors"})
    )
    assert_as_in_transformers(folder)


def test_a_stored_run_still_knows_its_model(folder):
    """Format 1 hashed these files, and every model*.safetensors."""

    def stored():
        small = [
            "config.json",
            "merges.txt",
            "tokenizer.json",
            "tokenizer_config.json",
            "vocab.json",
        ]
        files = [*(folder / name for name in small), *sorted(folder.glob("model*.safetensors"))]
        parts = b"".join(hashlib.sha256(path.read_bytes()).digest() for path in files)
        return {"fingerprint": hashlib.sha256(parts).hexdigest()}

    assert gp.load_model(folder).fingerprint == stored()["fingerprint"]
    rewrite(folder, halved, "model.fp16.safetensors")  # it lost to the real weights
    assert matches_fingerprint(gp.load_model(folder).checkpoint, stored()["fingerprint"])
    rewrite(folder, halved, "model_backup.safetensors")  # it won, so that run is another model's
    assert not matches_fingerprint(gp.load_model(folder).checkpoint, stored()["fingerprint"])


@pytest.mark.parametrize("stored", ["another head", "only the head"])
def test_the_stored_head_counts_whatever_the_configuration_says_of_tying(folder, stored):
    def change(tensors):
        if stored == "only the head":
            return {"lm_head.weight": tensors.pop("transformer.wte.weight"), **tensors}
        return tensors | {"lm_head.weight": tensors["transformer.wte.weight"][::-1].copy()}

    rewrite(folder, change)
    assert_as_in_transformers(folder)


@pytest.mark.parametrize(
    ("scale", "cause"), [(np.nan, r"h.1.mlp.c_fc.weight holds NaN"), (1e37, "NaN.*its weights")]
)
def test_broken_weights_are_blamed_while_sampling(folder, number, scale, cause):
    key = "transformer.h.1.mlp.c_fc.weight"
    rewrite(folder, lambda tensors: tensors | {key: tensors[key] * np.float32(scale) * 30})
    with pytest.raises(gp.InputError, match=cause):
        gp.probe(gp.load_model(folder), number, tokens=96)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the hub: a folder a revision, of which only the files asked for arrive."""

    def snapshot_download(name, revision, allow_patterns, **_):
        source = tmp_path / "hub" / (revision or "main")
        if not source.exists():
            error_type = huggingface_hub.errors.RevisionNotFoundError
            raise error_type.__new__(error_type)
        target = tmp_path / "snapshots" / f"commit-of-{source.name}"
        target.mkdir(parents=True, exist_ok=True)
        for path in source.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, target)
        return str(target)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    (tmp_path / "hub").mkdir()
    return tmp_path / "hub"


@pytest.mark.parametrize("form", ["torch file", "shards"])
def test_a_revision_reaches_a_training_checkpoint(hub, form):
    tiny.save_random(hub / "main", "GPTNeoX")
    step = hub / "step3000"
    early = tiny.random_model(len(tiny.save_tokenizer(step)), "GPTNeoX", initializer_range=0.3)
    if form == "shards":
        early.save_pretrained(step, max_shard_size="40KB")
    else:  # as Pythia's are: the head under its old name, and buffers beside the weights
        tensors = {k.replace("lm_head", "embed_out"): v for k, v in early.state_dict().items()}
        tensors["gpt_neox.layers.0.attention.bias"] = torch.ones(1, 1, 4, 4, dtype=torch.bool)
        early.config.save_pretrained(step)
        torch.save(tensors, step / "pytorch_model.bin")
    (step / "optimizer.pt").write_text("large")
    (step / "bpe.codes").write_text("small")

    model = gp.load_model("some/pythia", revision="step3000")
    assert_as_in_transformers(step, model)
    assert model.revision == "commit-of-step3000"
    assert model.fingerprint != gp.load_model("some/pythia").fingerprint
    arrived = {path.name for path in model.checkpoint.folder.iterdir()}
    assert "bpe.codes" in arrived and "optimizer.pt" not in arrived
    with pytest.raises(gp.InputError, match="revision 'step1'"):
        gp.load_model("some/pythia", revision="step1")


def test_every_file_that_a_tokenizer_of_transformers_reads_is_downloaded():
    sources = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    tables = [
        t for p in sources for t in re.findall(r"VOCAB_FILES_NAMES = {.*?}", p.read_text(), re.S)
    ]
    names = set(re.findall(r': "([^"]+)"', "".join(tables)))
    assert "bpe.codes" in names
    assert [n for n in names if not any(fnmatch.fnmatch(n, p) for p in SMALL_FILES)] == []
