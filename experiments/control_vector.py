"""An exported control vector in llama.cpp, against a torch hook that adds the same vector.

A tiny random Llama is written as GGUF, and llama.cpp's `llama-debug` gives its next-token logits
with a vector at each layer in turn. The target is a difference under 0.01 in every log probability.
The controls are a hook one layer earlier and no hook, which must both miss it.

Example:
  micromamba create -p llama -c conda-forge llama.cpp
  python experiments/control_vector.py --llama-debug llama/bin/llama-debug
"""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import scipy.special
import torch
import transformers
from absl import flags
from matplotlib.figure import Figure

import geoprobe as gp
from geoprobe.cli.shell import Flags
from geoprobe.storage.control_vector import write_control_vector
from support import drawing
from support.launch import launch

_TARGET = 0.01
_LAYERS, _WIDTH, _HEADS = 4, 64, 4
_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
_PROMPTS = "Hello", "How was the film?", "The keys to the cabinet in the hall"


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("llama-debug", "llama-debug", "That program of llama.cpp.", values)


def _tiny_llama() -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(_TOKENS),
        hidden_size=_WIDTH,
        intermediate_size=2 * _WIDTH,
        num_hidden_layers=_LAYERS,
        num_attention_heads=_HEADS,
        initializer_range=0.15,
    )
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


def _write_model(model: Any, path: Path) -> None:
    """The model as GGUF, with a token for each byte."""
    config, names = model.config, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, _LAYERS)
    with contextlib.closing(gguf.GGUFWriter(path, "llama")) as writer:
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(_WIDTH)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(_LAYERS)
        writer.add_head_count(_HEADS)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_tokenizer_model("llama")
        writer.add_token_list(_TOKENS)
        kinds = gguf.TokenType
        writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256])
        for name, weight in model.state_dict().items():
            if "q_proj" in name or "k_proj" in name:
                # transformers rotates a head's two halves together, and llama.cpp its neighbours.
                weight = weight.view(_HEADS, 2, -1, _WIDTH).transpose(1, 2).reshape(weight.shape)
            writer.add_tensor(f"{names[name.removesuffix('.weight')]}.weight", weight.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _in_llama_cpp(program: str, folder: Path, prompt: str) -> tuple[np.ndarray, np.ndarray]:
    """The prompt's tokens, and the log probabilities after them."""
    command = [program, "--model", "model.gguf", "--control-vector", "vector.gguf"]
    command += ["--prompt", prompt, "--save-logits", "--logits-output-dir", ".", "--threads", "1"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise gp.InputError(f"{program} failed: {done.stderr[-500:]}")
    tokens = np.fromfile(folder / "llamacpp-model-tokens.bin", np.int32)
    return tokens, scipy.special.log_softmax(np.fromfile(folder / "llamacpp-model.bin", np.float32))


def _in_torch(model: Any, tokens: np.ndarray, layer: int, vector: np.ndarray) -> np.ndarray:
    block, shift = model.model.layers[layer], torch.tensor(vector)
    with block.register_forward_hook(lambda _block, _inputs, states: states + shift):
        return model(torch.tensor(tokens)[None]).logits[0, -1].log_softmax(0).numpy()


def run(options: Flags) -> dict[str, Any]:
    if not (found := shutil.which(options.llama_debug)):
        raise gp.InputError("--llama-debug must name that program of llama.cpp; see --help.")
    program, model, rows = str(Path(found).absolute()), _tiny_llama(), list[dict[str, Any]]()
    vector = np.random.default_rng(0).normal(size=_WIDTH).astype(np.float32)
    with tempfile.TemporaryDirectory() as name:
        _write_model(model, Path(name, "model.gguf"))
        for layer in range(1, _LAYERS):
            write_control_vector(Path(name, "vector.gguf"), layer, vector, "llama")
            for prompt in _PROMPTS:
                tokens, theirs = _in_llama_cpp(program, Path(name), prompt)
                references = {
                    "same layer": _in_torch(model, tokens, layer, vector),
                    "layer before": _in_torch(model, tokens, layer - 1, vector),
                    "no vector": _in_torch(model, tokens, layer, 0 * vector),
                }
                gaps = {
                    key: float(np.abs(theirs - reference).max())
                    for key, reference in references.items()
                }
                rows.append({"layer": layer, "prompt": prompt, **gaps})
    worst = max(row["same layer"] for row in rows)
    wrong = min(min(row["layer before"], row["no vector"]) for row in rows)
    outcome = "met" if worst < _TARGET else "MISSED"
    print(f"The largest difference is {worst:.4f}; the target of {_TARGET} is {outcome}.")
    print(f"With the hook a layer earlier, or without it, the difference is at least {wrong:.2f}.")
    return {"rows": rows, "largest": worst}


def draw(results: dict[str, Any]) -> Figure:
    figure, ((axes,),) = drawing.panels(1, 1, (5, 3.5))
    for key in ("same layer", "layer before", "no vector"):
        points = [(row["layer"], row[key]) for row in results["rows"]]
        axes.semilogy(*zip(*points, strict=True), "o", label=f"torch, {key}")
    axes.axhline(_TARGET, color="gray", linestyle="--")
    axes.set(xlabel="layer", ylabel="largest difference in log p", xticks=range(1, _LAYERS))
    drawing.legend_below(figure, axes)
    return figure


if __name__ == "__main__":
    launch("control_vector", __doc__, run, draw, shared=define)
