"""Writes a model with edited matrices: as a checkpoint of transformers, or as a PEFT adapter."""

__lazy_modules__ = ["huggingface_hub"]

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors.numpy

from geoprobe.core.errors import InputError, notify
from geoprobe.core.place import Place
from geoprobe.core.weight_edit import StoredMatrix, WeightEdit, edit_matrix, to_update
from geoprobe.models import model_files
from geoprobe.models.checkpoint import Checkpoint
from geoprobe.models.hub import download_missing_files
from geoprobe.models.model_files import ADAPTER_CONFIG, CONFIG_FILES, MODEL_CARD
from geoprobe.models.weight_files import Tensors, open_tensors

Matrices = Mapping[Place, StoredMatrix]
_FORMAT = {"format": "pt"}
_HEADER_SIZE_BYTES = 8
_LICENSE_KEYS = ("license", "license_name", "license_link")


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _write_safetensors(tensors: Mapping[str, np.ndarray], path: Path) -> None:
    """Writes a safetensors file with ordinary permissions; safetensors would make it private."""
    path.touch()
    mode = path.stat().st_mode
    contiguous = {name: np.require(array, requirements="C") for name, array in tensors.items()}
    try:
        safetensors.numpy.save_file(contiguous, path, _FORMAT)
    except safetensors.SafetensorError as error:  # its type for I/O errors, such as a full disk
        raise OSError(f"Could not write {path.name}: {error}") from error
    path.chmod(mode)


def _complete_download(source: Checkpoint, adapter: bool) -> None:
    """Downloads the files of a hub model that the export needs, and names any that it cannot."""
    if not source.repository:
        return
    has_code = any(model_files.list_auto_map_modules(source.read_settings(n)) for n in CONFIG_FILES)

    def is_required(name: str) -> bool:
        if name == MODEL_CARD or model_files.is_license_file(name):
            return True
        is_code = has_code and name.endswith(".py")
        return not adapter and (is_code or model_files.is_config_file(name))

    try:
        download_missing_files(source.repository, source.folder, source.revision, is_required)
    except InputError as error:
        notify(f"The export may lack the source's licence or other small files. {error}")


def _copy_files(source: Checkpoint, names: Iterable[str], output_directory: Path) -> None:
    for name in names:
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.folder / name, output_directory / name)


def _list_license_files(source: Checkpoint) -> list[str]:
    return list(filter(model_files.is_license_file, model_files.list_files(source.folder)))


def format_license_metadata(source: Checkpoint) -> list[str]:
    """Returns the YAML lines that give a model card the licence in the card of `source`.

    The licence is "other" if `source` has only a licence file. With neither, there are no lines.
    """
    card_path = source.folder / MODEL_CARD
    try:
        metadata = (huggingface_hub.metadata_load(card_path) if card_path.is_file() else None) or {}
    except Exception as error:  # the YAML parser's errors have no standard base class
        notify(f"The licence in the source's {MODEL_CARD} is unreadable ({type(error).__name__}).")
        metadata = {}
    if not metadata.get("license"):
        metadata = {"license": "other"} if _list_license_files(source) else {}
    keys = [key for key in _LICENSE_KEYS if metadata.get(key)]
    return [f"{key}: {json.dumps(metadata[key], default=str)}" for key in keys]


def _copy_config(source: Checkpoint, name: str, output_directory: Path) -> None:
    """Copies the JSON file `name` with the code that its `auto_map` names, or without that key."""
    config = source.read_settings(name)
    removed_keys = {"transformers_weights"}  # an export's weights have the default names
    modules = model_files.list_auto_map_modules(config)
    code_files = model_files.list_code_files(source.folder, modules)
    if code_files is None:
        removed_keys.add("auto_map")
        notify(f"The source lacks code for the auto_map in {name}, so the export has no auto_map.")
    _copy_files(source, code_files or [], output_directory)
    if removed_keys.isdisjoint(config):
        _copy_files(source, [name], output_directory)
    else:
        kept = {key: value for key, value in config.items() if key not in removed_keys}
        _write_json(output_directory / name, kept)


def _copy_model_files(source: Checkpoint, output_directory: Path) -> None:
    """Copies the configuration, tokenizer, code and licence of `source`, with config.json last."""
    names = set(filter(model_files.is_config_file, model_files.list_files(source.folder)))
    names.update(model_files.list_vocabulary_files(source.folder), _list_license_files(source))
    _copy_files(source, names.difference(CONFIG_FILES), output_directory)
    for name in reversed(CONFIG_FILES):
        if name in names:
            _copy_config(source, name, output_directory)


def _copy_shard(shard: Path, tensors: Tensors, output_directory: Path) -> Path:
    """Writes `tensors` of the weight file `shard` as safetensors, by a plain copy if possible."""
    if shard.suffix != ".bin" and tensors.keys() == open_tensors(shard).keys():
        return Path(shutil.copyfile(shard, output_directory / shard.name))
    output_path = output_directory / f"{shard.stem.removeprefix('pytorch_')}.safetensors"
    _write_safetensors({name: read() for name, read in tensors.items()}, output_path)
    return output_path


def _overwrite_tensor(shard: Path, name: str, array: np.ndarray) -> None:
    """Overwrites one tensor of a safetensors file with an array of the same shape and type.

    All other bytes of the file stay as they are.
    """
    with shard.open("r+b") as file:
        size = int.from_bytes(file.read(_HEADER_SIZE_BYTES), "little")
        start, _ = json.loads(file.read(size))[name]["data_offsets"]
        file.seek(_HEADER_SIZE_BYTES + size + start)
        file.write(array.tobytes())


def _view_as_rows(stored: np.ndarray, matrix: StoredMatrix) -> np.ndarray:
    """Views a stored tensor as (..., inputs, outputs). A second call restores the stored layout."""
    return stored.swapaxes(-1, -2) if matrix.outputs_first else stored


def write_checkpoint(
    source: Checkpoint, edit: WeightEdit, stored: Matrices, output_directory: Path
) -> None:
    """Writes a copy of `source` into the empty `output_directory`, with `edit` applied.

    `stored` says where the checkpoint keeps each edited matrix. Only one tensor is in memory at a
    time, or one shard of a torch file. The configuration is written after the edit, so that an
    unfinished directory does not load.
    """
    _complete_download(source, adapter=False)
    shard_paths: dict[str, Path] = {}
    for shard, shard_tensors in source.shards.items():
        output_path = _copy_shard(shard, shard_tensors, output_directory)
        shard_paths |= dict.fromkeys(shard_tensors, output_path)
    tensors = source.tensors
    for place, change in edit.changes.items():
        for name in stored[place].tensors:
            original = tensors[name]()
            rows = _view_as_rows(original, stored[place]).astype(np.float32)
            edited = _view_as_rows(edit_matrix(rows, change, edit.dose, np.matmul), stored[place])
            _overwrite_tensor(shard_paths[name], name, edited.astype(original.dtype))
    source.check_unchanged()
    weight_map = {name: path.name for name, path in shard_paths.items()}
    if set(weight_map.values()) != {"model.safetensors"}:
        total_size = sum(path.stat().st_size for path in set(shard_paths.values()))
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        _write_json(output_directory / "model.safetensors.index.json", index)
    _copy_model_files(source, output_directory)


def check_adaptable(edit: WeightEdit, stored: Matrices) -> None:
    """Raises if no plain LoRA can hold the edit: if it changes no matrix, or those of experts."""
    if not edit.changes:
        raise InputError("The edit changes no matrix, so there is no adapter to write.")
    if mixtures := [place.layer for place in edit.changes if stored[place].in_experts]:
        raise InputError(
            f"The edit changes every expert of layer {mixtures[0]}, which a plain LoRA cannot "
            "hold; export the whole model, without adapter."
        )


def _list_module_names(source: Checkpoint, matrix: StoredMatrix) -> list[str]:
    """Returns the names of the module of `matrix`, first on the checkpoint's own class.

    For a multimodal Qwen3.5, `AutoModelForCausalLM` loads a text-only class with other names.
    The adapter holds its factors under both, since loaders skip names that match no module.
    """
    name = f"{matrix.block}.{matrix.module}"
    if "text_config" in source.read_settings("config.json") and name.startswith("model.layers."):
        return [f"model.language_model.{name.removeprefix('model.')}", name]
    return [name]


def _identify_base_model(source: Checkpoint) -> dict[str, Any]:
    """Returns the entries of PEFT's configuration from which it loads `source`."""
    if source.repository:
        return {"base_model_name_or_path": source.repository, "revision": source.revision}
    if source.temporary:
        notify("The model was in memory; load its adapter with peft.PeftModel.from_pretrained.")
        return {"base_model_name_or_path": None, "revision": None}
    notify(f"{ADAPTER_CONFIG} names the base model by its local path; change that to publish it.")
    return {"base_model_name_or_path": str(source.folder.absolute()), "revision": None}


def write_adapter(
    source: Checkpoint,
    edit: WeightEdit,
    stored: Matrices,
    output_directory: Path,
    base: dict[str, Any],
) -> None:
    """Writes `edit` into the empty `output_directory` as a PEFT LoRA adapter, in float32.

    `stored` says where the checkpoint keeps each edited matrix. `base` holds the entries of PEFT's
    configuration that name the base model on the hub. If its name is None, `source` is named.
    """
    _complete_download(source, adapter=True)
    tensors = source.tensors
    arrays = {}
    target_modules = []
    rank = edit.rank
    for place, change in edit.changes.items():
        matrix = stored[place]
        rows = _view_as_rows(tensors[matrix.tensors[0]](), matrix).astype(np.float32)
        update = to_update(rows, change, edit.dose, np.matmul)
        padding = ((0, 0), (0, rank - update.write.shape[1]))
        read, write = (np.pad(factor, padding).astype(np.float32) for factor in update)
        for module_name in _list_module_names(source, matrix):
            target_modules.append(module_name)
            prefix = f"base_model.model.{module_name}"
            arrays[f"{prefix}.lora_A.weight"] = read.T
            arrays[f"{prefix}.lora_B.weight"] = write
    _write_safetensors(arrays, output_directory / "adapter_model.safetensors")
    _copy_files(source, _list_license_files(source), output_directory)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,  # PEFT scales by alpha / r
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": not matrix.outputs_first,
        "inference_mode": True,
        "target_modules": target_modules,
    }
    config |= base if base["base_model_name_or_path"] else _identify_base_model(source)
    _write_json(output_directory / ADAPTER_CONFIG, config)
