"""Builds a sharded checkpoint in which one tensor has a stale copy."""

import json

import safetensors.numpy


def duplicate_tensor(directory, key):
    """Splits model.safetensors in two. The index has `key` in the first; the second negates it."""
    tensors = safetensors.numpy.load_file(directory / "model.safetensors")
    (directory / "model.safetensors").unlink()
    names = [key, *sorted(tensors.keys() - {key})]
    weight_map = {name: f"model-{index % 2 + 1}.safetensors" for index, name in enumerate(names)}
    for shard_name in set(weight_map.values()):
        shard = {name: tensors[name] for name in names if weight_map[name] == shard_name}
        shard.setdefault(key, -tensors[key])
        safetensors.numpy.save_file(shard, directory / shard_name, {"format": "pt"})
    index = {"metadata": {}, "weight_map": weight_map}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
