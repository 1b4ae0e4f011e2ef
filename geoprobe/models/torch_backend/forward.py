"""Forward passes of a torch model: over whole sequences, and step by step with its cache."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from geoprobe.core.out_of_memory import raise_if_out_of_memory
from geoprobe.core.words import Tokens
from geoprobe.models.network import Advance, pad_rows

# What transformers' models raise for an input that they do not take, such as padding or a cache.
_REFUSALS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def unless_refused[Result](run: Callable[[], Result]) -> Result | None:
    """The result of `run`, or None if the model does not take the input.

    A lack of memory or a failing device says nothing about the model, and is raised.
    """
    try:
        return run()
    except _REFUSALS as error:
        raise_if_out_of_memory(error)
        if type(error).__name__ == "AcceleratorError":  # older versions of torch lack the class
            raise
        return None


def to_numpy(tensor: Any) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()


def forward(model: Any, *, with_logits: bool = False, **inputs: Any) -> tuple[Any, Any]:
    """Runs the model, and gives the output embedding's input and the model's output.

    That input is None if the output embedding is never called. Logits are costly, so the output
    has those of one position only, unless `with_logits`.
    """
    seen = []

    def capture(_: Any, arguments: tuple[Any, ...]) -> Any:
        seen.append(arguments[0])
        return None if with_logits else (arguments[0][:1, :1],)

    for name, value in inputs.items():
        if isinstance(value, np.ndarray):
            inputs[name] = torch.tensor(value, dtype=torch.long, device=model.device)
    with model.get_output_embeddings().register_forward_pre_hook(capture), torch.inference_mode():
        output = model(**inputs, return_dict=True)
    return seen[-1] if seen else None, output


def unpadded(tokens: Tokens) -> dict[str, Any]:
    """The model's keyword arguments for one sequence alone, with no padding and no cache."""
    return {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), bool)}


def last_states(model: Any, tokens: np.ndarray, real: np.ndarray) -> np.ndarray:
    """The final states (rows, length, d) of a batch; `real` is false at the padding."""
    return to_numpy(forward(model, input_ids=tokens, attention_mask=real)[0])


def start_cached(
    model: Any, prompts: Sequence[Tokens], mask_steps: bool
) -> tuple[np.ndarray, Advance]:
    """The states after the left-padded prompts, and a way to go on with the model's cache.

    Args:
        mask_steps: Whether later steps get the padding mask too. Attention needs it to skip the
            cached padding; a recurrent layer caches none, and may misread the mask.
    """
    accepted = inspect.signature(model.forward).parameters
    # transformers renamed the argument within version 5.
    names = [name for name in ("cache", "cache_params") if name in accepted]
    cache_name = names[0] if names else "past_key_values"
    tokens, real = pad_rows(prompts, max(map(len, prompts)), left=True)
    cache = None

    def feed(new: np.ndarray) -> np.ndarray:
        nonlocal cache
        inputs: dict[str, Any] = {"input_ids": new, "use_cache": True, cache_name: cache}
        if mask_steps or cache is None:
            inputs["attention_mask"] = real
        if "position_ids" in accepted:
            inputs["position_ids"] = np.maximum(real.cumsum(1) - 1, 0)[:, -new.shape[1] :]
        states, output = forward(model, **inputs)
        caches = [part for part in output.values() if isinstance(part, transformers.Cache)]
        if not caches:
            raise ValueError("The model returns no cache.")
        cache = caches[0]
        return to_numpy(states[:, -1])

    def advance(new: np.ndarray) -> np.ndarray:
        nonlocal real
        real = np.pad(real, ((0, 0), (0, 1)), constant_values=True)
        return feed(np.asarray(new)[:, None])

    return feed(tokens), advance
