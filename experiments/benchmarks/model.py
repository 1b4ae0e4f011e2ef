"""The Flax decoder against transformers on torch, with the same weights."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks.timing import compare, measure
from benchmarks.workload import Workload
from geoprobe.core.patch import Edit
from geoprobe.core.place import Place
from geoprobe.core.words import Tokens
from geoprobe.models.network import PersistentSteering, pad_rows
from geoprobe.models.sampling import generate

_SAMPLE_COUNT, _SAMPLE_LENGTH = 64, 32
_TORCH_BATCH_SIZES = {"cpu": (32, 64), "cuda": (256, 1024)}


def compare_with_transformers(
    network: Any, load_torch: Callable[[], Any], sequences: Sequence[Tokens]
) -> Iterator[dict[str, Any]]:
    """Times encoding `sequences`, and sampling without and with a steering vector.

    torch gets the better of two batch sizes, and computes no logits when it encodes.
    """
    bos = sequences[0][0]
    reads = [[len(sequence) - 1] for sequence in sequences]
    encoding = measure(lambda: network.states(sequences, reads, None), 2)
    prompts = [[bos]] * _SAMPLE_COUNT
    sample = functools.partial(
        generate, jax.random.key(0), network, prompts, [], _SAMPLE_LENGTH, 0.9
    )
    sampling = measure(sample, 2)
    layer, vector = network.layers // 2, np.full((1, network.width), 0.01, np.float32)
    steering = measure(lambda: sample(PersistentSteering(Place(layer), Edit(shift=vector), 0)), 2)
    if not importlib.util.find_spec("torch"):
        print(f"Without torch there is no baseline. Encoding: {encoding}; sampling: {sampling}.")
        return
    import torch

    model = load_torch()
    to_tensor = functools.partial(torch.tensor, dtype=torch.long, device=model.device)

    @torch.inference_mode()
    def encode_in_torch(batch_size: int) -> None:
        ordered = sorted(sequences, key=len)
        for begin in range(0, len(ordered), batch_size):
            batch = ordered[begin : begin + batch_size]
            tokens, mask = map(to_tensor, pad_rows(batch, len(batch[-1]), left=False))
            output = model.base_model(tokens, attention_mask=mask, use_cache=False)
            output.last_hidden_state[range(len(batch)), mask.sum(1) - 1].cpu()

    def sample_in_torch() -> None:
        tokens = to_tensor(prompts)
        options = {"min_new_tokens": _SAMPLE_LENGTH, "max_new_tokens": _SAMPLE_LENGTH}
        options |= {"attention_mask": torch.ones_like(tokens), "pad_token_id": bos}
        model.generate(tokens, do_sample=True, top_p=0.9, top_k=0, **options).cpu()

    sizes = _TORCH_BATCH_SIZES[model.device.type]
    seconds = min(measure(functools.partial(encode_in_torch, size), 1).run for size in sizes)
    yield compare(f"encoding {len(sequences):,} contexts", encoding, "torch", seconds)
    shape = f"{_SAMPLE_COUNT} x {_SAMPLE_LENGTH}"
    seconds = measure(sample_in_torch, 2).run
    yield compare(f"nucleus sampling, {shape}", sampling, "generate", seconds)
    shift = torch.tensor(vector).to(model.device, model.dtype)
    block = model.get_submodule(network.stored_matrix(Place(layer, "mlp_out")).block)
    with block.register_forward_hook(lambda _, __, output: output + shift):
        seconds = measure(sample_in_torch, 2).run
    yield compare(f"steered sampling, {shape}", steering, "generate with a hook", seconds)


def run(work: Workload) -> Iterator[dict[str, Any]]:
    """Runs `compare_with_transformers` on a workload."""
    return compare_with_transformers(work.network, work.load_torch, work.sequences)
