"""Builds a large GPT-NeoX checkpoint that computes nearly the same function as a small one.

The residual and the MLP's neurons are repeated `factor` times, which changes no LayerNorm's mean or
variance, and each matrix averages over the copies of its input. Heads grow by zero padding, up to
four times their size, and are then repeated. The source's blocks are spread evenly over the depth,
and the blocks between them are random, with small outputs.
"""

import concurrent.futures
import json
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import transformers

from geoprobe.core.errors import InputError
from geoprobe.models.checkpoint import Checkpoint

type Tensors = dict[str, np.ndarray]

_MAX_HEAD_GROWTH = 4
_RANDOM_OUTPUT_SCALE = 0.01
_OUTPUT_MATRICES = ("attention.dense.weight", "mlp.dense_4h_to_h.weight")
_BUFFERS = ("attention.bias", "attention.masked_bias", "inv_freq")  # older checkpoints store these


def _tile(tensor: np.ndarray, output_copies: int, input_copies: int) -> np.ndarray:
    """Repeats a vector, or a matrix (outputs, inputs) so that it averages its input's copies."""
    if tensor.ndim == 1:
        return np.tile(tensor.astype(jnp.bfloat16), output_copies)
    return np.tile((tensor / input_copies).astype(jnp.bfloat16), (output_copies, input_copies))


def _pad_axis(tensor: np.ndarray, axis: int, growth: int) -> np.ndarray:
    widths = [(0, 0)] * tensor.ndim
    widths[axis] = (0, tensor.shape[axis] * (growth - 1))
    return np.pad(tensor, widths)


def _widen_block(block: Tensors, head_count: int, factor: int, head_growth: int) -> Tensors:
    head_copies = factor // head_growth
    widened = {}
    for name, tensor in block.items():
        if "query_key_value" in name:
            by_head = _pad_axis(
                tensor.reshape(head_count, 3, -1, *tensor.shape[1:]), 2, head_growth
            )
            by_head[:, 0] *= math.sqrt(head_growth)  # attention divides by the head size's root
            widened[name] = _tile(by_head.reshape(-1, *tensor.shape[1:]), head_copies, factor)
        elif name == "attention.dense.weight":
            by_head = _pad_axis(tensor.reshape(len(tensor), head_count, -1), 2, head_growth)
            widened[name] = _tile(by_head.reshape(len(tensor), -1), factor, head_copies)
        else:
            widened[name] = _tile(tensor, factor, factor)
    return widened


def _create_random_block(template: Tensors, rng: np.random.Generator) -> Tensors:
    """Returns a block with the shapes of `template`, which adds little to the residual."""
    block = {}
    for name, tensor in template.items():
        if tensor.ndim == 1:
            block[name] = np.full_like(tensor, name.endswith("layernorm.weight"))
            continue
        scale = (_RANDOM_OUTPUT_SCALE if name in _OUTPUT_MATRICES else 1) / tensor.shape[1] ** 0.5
        block[name] = (scale * rng.standard_normal(tensor.shape, np.float32)).astype(tensor.dtype)
    return block


def _widen_outer_tensors(source: Tensors, factor: int, vocabulary_size: int) -> Tensors:
    """Widens the embeddings and the final norm. New tokens copy the last, an unused one."""
    tensors = {name: _tile(source[name], factor, 1) for name in source if "final_layer" in name}
    inputs, outputs = source["gpt_neox.embed_in.weight"], source["embed_out.weight"]
    rows = np.minimum(np.arange(vocabulary_size), len(inputs) - 1)
    tensors["gpt_neox.embed_in.weight"] = np.tile(inputs[rows].astype(jnp.bfloat16), (1, factor))
    # Centring changes no probability, and bfloat16 then loses fewer digits.
    tensors["embed_out.weight"] = _tile((outputs - outputs.mean(0))[rows], 1, factor)
    return tensors


def _select_block(source: Tensors, layer: int) -> Tensors:
    prefix = f"gpt_neox.layers.{layer}."
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in source.items()
        if name.startswith(prefix) and not name.endswith(_BUFFERS)
    }


def widen_checkpoint(
    checkpoint: Checkpoint, directory: Path, factor: int, layer_count: int, vocabulary_size: int
) -> None:
    """Writes the widened form of `checkpoint` into `directory`, in bfloat16, one shard a block."""
    config: Any = transformers.AutoConfig.from_pretrained(checkpoint.folder)
    if config.model_type != "gpt_neox":
        raise InputError(f"Only a GPT-NeoX model can be widened, not a {config.model_type} one.")
    if layer_count < config.num_hidden_layers or vocabulary_size < config.vocab_size:
        raise InputError(
            f"The widened model needs at least {config.num_hidden_layers} layers and a vocabulary "
            f"of {config.vocab_size}, as its source has."
        )
    source = {
        name: tensor.astype(np.float32)
        for path in checkpoint.weights
        for name, tensor in safetensors.numpy.load_file(path).items()
    }
    head_count, head_growth = config.num_attention_heads, math.gcd(factor, _MAX_HEAD_GROWTH)
    source_layers = {
        (2 * layer + 1) * layer_count // (2 * config.num_hidden_layers): layer
        for layer in range(config.num_hidden_layers)
    }

    def write_shard(index: int) -> dict[str, str]:
        if index == layer_count:
            tensors = _widen_outer_tensors(source, factor, vocabulary_size)
        else:
            block = _select_block(source, source_layers.get(index, 0))
            block = _widen_block(block, head_count, factor, head_growth)
            if index not in source_layers:
                block = _create_random_block(block, np.random.default_rng(index))
            tensors = {f"gpt_neox.layers.{index}.{name}": tensor for name, tensor in block.items()}
        file_name = f"model-{index:05}.safetensors"
        safetensors.numpy.save_file(tensors, directory / file_name, {"format": "pt"})
        return dict.fromkeys(tensors, file_name)

    directory.mkdir(parents=True, exist_ok=True)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        shards = list(pool.map(write_shard, reversed(range(layer_count + 1))))
    index = {"metadata": {}, "weight_map": {k: v for shard in shards for k, v in shard.items()}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))

    config.hidden_size *= factor
    config.intermediate_size *= factor
    config.num_attention_heads *= factor // head_growth
    config.rope_parameters["partial_rotary_factor"] /= head_growth
    config.update({"num_hidden_layers": layer_count, "vocab_size": vocabulary_size})
    config.dtype = "bfloat16"
    config.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(checkpoint.folder).save_pretrained(directory)
