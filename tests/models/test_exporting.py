"""An exported checkpoint and an adapter give the logits of the model that was audited."""

import dataclasses
import json
import sys

import jax
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import geoprobe as gp
from geoprobe.core.weight_edit import LowRankUpdate, WeightEdit
from geoprobe.finders.whitened import build_dual_subspace
from geoprobe.models.checkpoint import find_checkpoint
from geoprobe.models.exporting import format_license_metadata
from tests import tiny
from tests.models.shards import duplicate_tensor

TEXT = "The old cats near the door are here"


def erasure_of(model):
    """The stored erasure, with subspaces of rank 2 and 1 and low-rank updates in this model."""
    random, network = np.random.default_rng(0), model.network
    subspaces = {}
    for place, rank in zip(np.array(network.writers)[[-1, 0, 1]], (2, 1, 2), strict=True):
        write = random.normal(size=(network.width, rank))
        subspaces[place] = jax.device_get(
            build_dual_subspace(write + random.normal(size=write.shape), write)
        )
    updates = {}
    for place in (network.writers[-2], network.writers[1]):
        shape = network.parts.blocks[place.layer]().writer(place.kind).kernel.shape
        if len(shape) == 2:  # not experts
            factors = (random.standard_normal((size, 2), np.float32) / 4 for size in shape)
            updates[place] = LowRankUpdate(*factors)
            subspaces.pop(place, None)
    matrices = [
        {"layer": place.layer, "kind": place.kind, "edited": place in subspaces | updates}
        | {"stored": network.stored_matrix(place)._asdict()}
        for place in network.writers
    ]
    stored = gp.load_erasure(tiny.TRAINED.parent / "results/erasure-format-1")
    return dataclasses.replace(
        stored,
        settings=stored.settings | {"model": model.identity()},
        matrices=matrices,
        edits={stored.row_of()["method"]: WeightEdit(subspaces, 0.7, updates)},
    )


def our_logits(model, erasure, rounded=False):
    types = {place: matrix.dtype for place, matrix in erasure.get_stored_matrices().items()}
    network = model.network.erased(erasure.get_edit(), types if rounded else None)
    return gp.forward(model.with_network(network), model.tokenize(TEXT), logits="all").logits


def torch_logits(torch_model, model):
    with torch.no_grad():
        return torch_model(torch.tensor(model.tokenize(TEXT).tokens).long()).logits.numpy()


def opened(folder):
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def tensors_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {(f.name, k): v for f in files for k, v in safetensors.torch.load_file(f).items()}


@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_the_checkpoint_the_adapter_and_attach_in_every_family(kind, tmp_path):
    model = gp.load_model(
        source := tiny.save_random(tmp_path / "source", kind, **tiny.FAMILIES[kind])
    )
    erasure, plain = erasure_of(model), opened(source)
    expected = our_logits(model, erasure)
    assert abs(expected - torch_logits(plain, model)).max() > 0.1
    erasure.export(tmp_path / "model")
    np.testing.assert_allclose(torch_logits(opened(tmp_path / "model"), model), expected, atol=2e-3)
    with gp.attach(plain, erasure):
        np.testing.assert_allclose(torch_logits(plain, model), expected, atol=2e-3)
    if not model.network.shapes[-1].has_dense_mlp:
        with pytest.raises(gp.InputError, match="every expert of layer 1, which a plain LoRA"):
            erasure.export(tmp_path / "adapter", adapter=True)
        return
    erasure.export(tmp_path / "adapter", adapter=True)
    adapted = peft.PeftModel.from_pretrained(plain, tmp_path / "adapter")
    np.testing.assert_allclose(torch_logits(adapted, model), expected, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_names_shards_type_and_untouched_bytes_are_the_sources(dtype, tmp_path):
    size = len(tiny.save_tokenizer(source := tmp_path / "source"))
    tiny.random_model(size, "Llama").to(dtype).save_pretrained(source, max_shard_size="20KB")
    erasure = erasure_of(model := gp.load_model(source))
    erasure.export(tmp_path / "model")
    old, new = tensors_in(source), tensors_in(tmp_path / "model")
    assert old.keys() == new.keys() and len({file for file, _ in old}) > 2
    assert {tensor.dtype for tensor in new.values()} == {dtype}
    changed = {name for file, name in old if not torch.equal(old[file, name], new[file, name])}
    assert changed == {
        erasure.get_stored_matrices()[p].tensors[0] for p in erasure.get_edit().changes
    }
    found = torch_logits(opened(tmp_path / "model"), model)
    rounded, exact = (abs(found - our_logits(model, erasure, r)).max() for r in (True, False))
    assert rounded < 2e-3 and rounded < exact / 5
    assert gp.load_model(tmp_path / "model").tokenize(TEXT).tokens.size > 5


@pytest.mark.parametrize("name", ["other.safetensors", "weights/model.safetensors"])
def test_weights_that_the_configuration_names_are_found_in_the_export(name, tmp_path):
    source = tiny.save_random(tmp_path / "source", "GPT2")
    (source / name).parent.mkdir(exist_ok=True)
    (source / "model.safetensors").rename(source / name)
    config = json.loads((source / "config.json").read_text()) | {"transformers_weights": name}
    (source / "config.json").write_text(json.dumps(config))
    erasure = erasure_of(model := gp.load_model(source))
    erasure.export(tmp_path / "model")
    expected, exported = our_logits(model, erasure), gp.load_model(tmp_path / "model")
    np.testing.assert_allclose(torch_logits(opened(tmp_path / "model"), model), expected, atol=2e-3)
    found = gp.forward(exported, exported.tokenize(TEXT), logits="all").logits
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_torch_files_become_safetensors(tmp_path):
    source = tiny.save_random(tmp_path / "source", "GPT2")
    weights = list(safetensors.torch.load_file(source / "model.safetensors").items())
    (source / "model.safetensors").unlink()
    shards = {f"pytorch_model-0000{i + 1}-of-00002.bin": dict(weights[i::2]) for i in (0, 1)}
    for name, shard in shards.items():
        torch.save(shard, source / name)
    names = {key: name for name, shard in shards.items() for key in shard}
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": names}))
    erasure = erasure_of(model := gp.load_model(source))
    erasure.export(folder := tmp_path / "model")
    assert not list(folder.glob("pytorch*")) and len(list(folder.glob("model-*-of-00002.*"))) == 2
    found = torch_logits(opened(folder), model)
    np.testing.assert_allclose(found, our_logits(model, erasure), atol=2e-3)


def test_an_export_replaces_only_an_export_and_never_its_source(tmp_path):
    source, other = (tiny.save_random(tmp_path / name, "GPT2") for name in ("source", "other"))
    erasure, before = erasure_of(gp.load_model(source)), tensors_in(source)
    (tmp_path / "link").symlink_to(source)
    for folder in (source, source / "inside", tmp_path / "link"):
        with pytest.raises(gp.InputError, match="source model's directory"):
            erasure.export(folder, overwrite=True)
    with pytest.raises(gp.InputError, match="holds something else"):
        erasure.export(other, overwrite=True)
    erasure.export(tmp_path / "model")
    with pytest.raises(gp.InputError, match="holds an exported model already"):
        erasure.export(tmp_path / "model")
    with pytest.raises(gp.InputError, match="replaces only an exported adapter"):
        erasure.export(tmp_path / "model", adapter=True, overwrite=True)
    erasure.export(tmp_path / "model", overwrite=True)
    assert all(torch.equal(tensor, before[key]) for key, tensor in tensors_in(source).items())
    with pytest.raises(gp.InputError, match="differ; pass the model"):
        erasure.export(tmp_path / "new", model=gp.load_model(tmp_path / "model"))


def list_names(directory):
    return {path.name for path in directory.iterdir()}


def test_an_export_has_only_the_files_of_the_model_and_its_license(tmp_path):
    source = tiny.save_random(tmp_path / "source", "GPT2")
    license_files = {"LICENSE", "licence.md", "LICENSE-APACHE-2.0.txt", "MODEL_LICENSE", "Notice"}
    expected = list_names(source) | license_files | {"README.md", ".geoprobe.json"}
    stray_files = [
        "train_data.json",
        "notes.txt",
        "api_token.json",
        "vocab.txt",
        "classifier.model",
    ]
    stray_files += ["license_plates.txt", "LICENSE_KEYS.json", "params.json", "train.py"]
    for name in (*license_files, *stray_files):
        (source / name).write_text("{}")
    erasure = erasure_of(gp.load_model(source))
    erasure.export(tmp_path / "model")
    erasure.export(tmp_path / "adapter", adapter=True)
    assert list_names(tmp_path / "model") == expected
    assert list_names(tmp_path / "adapter") & list_names(source) == license_files


def test_an_export_has_the_vocabulary_file_of_its_tokenizer_class(tmp_path):
    tiny.gpt2(8).save_pretrained(source := tmp_path / "source")
    (source / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\nold\ncat\n")
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    erasure_of(gp.load_model(source)).export(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert tokenizer.encode("the cat") == [2, 5, 7, 3]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, []),
        ({"README.md": "---\nlicense: mit\ntags: [a]\n---\n"}, ['license: "mit"']),
        ({"README.md": "---\nlicense:\n- mit\n- gemma\n---\n"}, ['license: ["mit", "gemma"]']),
        ({"README.md": '---\nlicense: "a\\nb: c"\n---\n'}, [r'license: "a\nb: c"']),
        ({"README.md": "---\nlicense: [\n---\n", "LICENSE": ""}, ['license: "other"']),
    ],
)
def test_the_license_metadata_comes_from_the_card_of_the_source(files, expected, tmp_path):
    for name, content in (files | {"config.json": "{}", "model.safetensors": ""}).items():
        (tmp_path / name).write_text(content)
    assert format_license_metadata(find_checkpoint(str(tmp_path), None)) == expected


def test_an_export_drops_the_stale_copy_of_a_duplicated_tensor(tmp_path):
    source = tiny.save_random(tmp_path / "source", "GPT2")
    duplicate_tensor(source, "transformer.h.1.mlp.c_proj.weight")
    erasure = erasure_of(model := gp.load_model(source))
    erasure.export(tmp_path / "model")
    logits = torch_logits(opened(tmp_path / "model"), model)
    np.testing.assert_allclose(logits, our_logits(model, erasure), atol=2e-3)


def test_files_that_would_change_the_new_model_are_moved_aside(tmp_path):
    source = tiny.save_random(tmp_path / "source", "GPT2")
    stale_files = {
        "model.safetensors": (source / "model.safetensors").read_bytes(),
        "adapter_config.json": b"{}",
        "chat_template.jinja": b"stale",
    }
    duplicate_tensor(source, "transformer.ln_f.weight")
    erasure = erasure_of(model := gp.load_model(source))
    erasure.export(output_directory := tmp_path / "model")
    for name, content in (stale_files | {"notes.txt": b"mine"}).items():
        (output_directory / name).write_bytes(content)
    with pytest.warns(gp.Notice, match="replaced-1"):
        erasure.export(output_directory, overwrite=True)
    logits = torch_logits(opened(output_directory), model)
    np.testing.assert_allclose(logits, our_logits(model, erasure), atol=2e-3)
    assert {p.name: p.read_bytes() for p in output_directory.glob("replaced-1/*")} == stale_files
    assert (output_directory / "notes.txt").read_bytes() == b"mine"


def test_an_export_has_the_code_that_its_auto_map_names(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.setattr(sys, "path", [*sys.path])
    source = tiny.save_random(tmp_path / "source", "GPT2")
    (source / "parent.py").write_text("from transformers import GPT2LMHeadModel as Parent\n")
    (source / "modeling.py").write_text("from .parent import Parent\nclass Custom(Parent): ...\n")
    auto_map = {"AutoModelForCausalLM": "modeling.Custom", "AutoModel": "maker/other--file.Class"}
    config = json.loads((source / "config.json").read_text()) | {"auto_map": auto_map}
    (source / "config.json").write_text(json.dumps(config))
    erasure = erasure_of(model := gp.load_model(source))
    erasure.export(tmp_path / "model")
    load = transformers.AutoModelForCausalLM.from_pretrained
    exported = load(tmp_path / "model", trust_remote_code=True)
    assert type(exported).__name__ == "Custom"
    np.testing.assert_allclose(torch_logits(exported, model), our_logits(model, erasure), atol=2e-3)

    (source / "parent.py").unlink()
    with pytest.warns(gp.Notice, match="lacks code for the auto_map in config.json"):
        erasure.export(tmp_path / "model", overwrite=True)
    assert "auto_map" not in (tmp_path / "model/config.json").read_text()
    assert not list(tmp_path.glob("model/*.py"))


def test_an_adapter_of_a_local_model_loads_its_base_from_any_directory(tmp_path, monkeypatch):
    tiny.save_random(tmp_path / "source", "GPT2")
    monkeypatch.chdir(tmp_path)
    erasure = erasure_of(model := gp.load_model("source"))
    with pytest.warns(gp.Notice, match="names the base model by its local path"):
        erasure.export("adapter", adapter=True)
    expected = our_logits(model, erasure)
    monkeypatch.chdir("adapter")
    for adapted in (peft.AutoPeftModelForCausalLM.from_pretrained("."), opened(".")):
        np.testing.assert_allclose(torch_logits(adapted, model), expected, atol=2e-3)
