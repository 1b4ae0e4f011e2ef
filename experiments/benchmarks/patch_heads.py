"""Patches some of GPT-2's heads one by one, in TransformerLens and in a lean loop of torch.

`circuit_speed.py` runs this in an environment that has TransformerLens, and talks to it in JSON.
Pairs of one length are one batch, and the sources' outputs are computed before the clock runs.
"""

import importlib.metadata
import itertools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

Patched = Callable[[int, int], Any]
"""For a layer and a head, the logits after one batch's bases."""


def lean(model: Any, bases: Any, sources: Any) -> Patched:
    """A hook before the output projection, and the logits of the last token alone."""
    kept, size = dict[Any, Any](), model.config.n_embd // model.config.n_head
    projections = [block.attn.c_proj for block in model.transformer.h]
    hooks = [projection.register_forward_pre_hook(kept.__setitem__) for projection in projections]
    model.transformer(sources)
    for hook in hooks:
        hook.remove()

    def patched(layer: int, head: int) -> Any:
        columns = slice(head * size, (head + 1) * size)

        def swap(module: Any, inputs: Any) -> None:
            inputs[0][..., columns] = kept[module][0][..., columns]

        with projections[layer].register_forward_pre_hook(swap):
            return model(bases, logits_to_keep=1, use_cache=False).logits[:, -1]

    return patched


def lens(model: Any, bases: Any, sources: Any) -> Patched:
    """What TransformerLens's own patching functions do for each head."""
    _, kept = model.run_with_cache(sources, names_filter=lambda name: name.endswith("hook_z"))

    def patched(layer: int, head: int) -> Any:
        name = f"blocks.{layer}.attn.hook_z"

        def swap(outputs: Any, hook: Any) -> Any:
            outputs[:, :, head] = kept[name][:, :, head]
            return outputs

        return model.run_with_hooks(bases, fwd_hooks=[(name, swap)])[:, -1]

    return patched


def measure(way: Callable[..., Patched], model: Any, job: dict[str, Any]) -> dict[str, Any]:
    """The seconds for each head, and the mean log odds for the source's answer after each patch."""
    batches, pairs = [], sorted(job["pairs"], key=lambda pair: len(pair["base"]))
    for _, group in itertools.groupby(pairs, lambda pair: len(pair["base"])):
        batch = list(group)
        bases, sources, answers = (
            torch.tensor([p[k] for p in batch]) for k in ("base", "source", "answers")
        )
        batches.append((way(model, bases, sources), answers))
    start, margins = time.perf_counter(), []
    for layer, head in job["heads"]:
        logits = torch.cat(
            [patched(layer, head).gather(1, answers) for patched, answers in batches]
        )
        margins.append(float((logits[:, 1] - logits[:, 0]).mean()))
    return {"seconds": (time.perf_counter() - start) / len(margins), "margins": margins}


if __name__ == "__main__":
    from transformer_lens.model_bridge import TransformerBridge

    request = json.load(sys.stdin)
    with torch.no_grad():
        plain = transformers.AutoModelForCausalLM.from_pretrained(request["folder"])
        found = {"torch": measure(lean, plain, request)}
        found["lens"] = measure(
            lens, TransformerBridge.boot_transformers(request["name"], device="cpu"), request
        )
    print(json.dumps(found | {"version": importlib.metadata.version("transformer-lens")}))
