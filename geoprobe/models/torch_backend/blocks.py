"""Finds a torch model's blocks, and reads their outputs.

transformers reports each block's output in `hidden_states`, but norms the last, which therefore
needs a hook. The blocks have no common name. They are the list of modules that is called once a
layer and whose outputs turn up in `hidden_states`.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from geoprobe.core.words import Tokens
from geoprobe.models.torch_backend.forward import forward, to_numpy, unless_refused, unpadded


@contextlib.contextmanager
def _recording(modules: Any, length: int) -> Iterator[list[Any]]:
    """Records the modules' outputs, in the order of the calls, in the list that it yields.

    An output that is not (rows, length, d) is recorded as None.
    """
    outputs: list[Any] = []

    def record(_module: Any, _arguments: Any, output: Any) -> None:
        states = output[0] if isinstance(output, tuple | list) else output
        usable = torch.is_tensor(states) and states.ndim == 3 and states.shape[1] >= length
        # Some models add padding of their own, and some go on to change the output in place.
        outputs.append(states[:, :length].clone() if usable else None)

    with contextlib.ExitStack() as hooks:
        for module in set(modules) - {None}:
            hooks.enter_context(module.register_forward_hook(record))
        yield outputs


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A torch model's blocks, whose outputs it can read. Made by `find_blocks`."""

    model: Any
    modules: Any  # fewer than `count` where layers share their weights
    count: int
    first: int  # block 0's place in `hidden_states`: 1, or 0 where the embeddings are left out

    def states(self, tokens: np.ndarray, real: np.ndarray, layers: Sequence[int]) -> list[Any]:
        """The output (rows, length, width) of each block in `layers`; −1 is the embedding."""
        inputs: dict[str, Any] = {"input_ids": tokens, "attention_mask": real}
        is_last_wanted = self.count - 1 in layers
        with _recording(self.modules if is_last_wanted else (), tokens.shape[1]) as outputs:
            _, output = forward(self.model, output_hidden_states=True, **inputs)
        found = dict(enumerate(output.hidden_states, -self.first))
        if -1 not in found:
            ids = torch.tensor(tokens, dtype=torch.long, device=self.model.device)
            found[-1] = self.model.get_input_embeddings()(ids)
        if is_last_wanted:
            found[self.count - 1] = outputs[-1]
        return [to_numpy(found[layer]) for layer in layers]


def find_blocks(model: Any, tokens: Tokens) -> Blocks | None:
    """Finds the blocks by running the model once on `tokens`; None if no list acts as them."""
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    with contextlib.ExitStack() as stack:
        calls = [stack.enter_context(_recording(modules, len(tokens))) for modules in lists]
        hidden = unless_refused(
            lambda: forward(model, output_hidden_states=True, **unpadded(tokens))[1].hidden_states
        )
    if hidden is None:  # the last state needs no blocks, so the model still opens
        return None
    count = len(hidden) - 1
    candidates = [
        (modules, outputs)
        for modules, outputs in zip(lists, calls, strict=True)
        if len(outputs) == count > 0 and all(output is not None for output in outputs)
    ]
    for modules, outputs in candidates:
        for first in (1, 0):
            last_two = list(zip(outputs, hidden[first:], strict=False))[-2:]
            if any(torch.equal(output, reported) for output, reported in last_two):
                return Blocks(model, modules, count, first)
    if count == len(candidates) == 1:  # a lone block's output is reported only after the norm
        return Blocks(model, candidates[0][0], count, 1)
    return None
