"""Hooks that make a transformers model act as if some of its matrices were edited."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from geoprobe.core.errors import InputError
from geoprobe.core.patch import Edit
from geoprobe.core.place import Place
from geoprobe.core.subspace import Subspace
from geoprobe.core.weight_edit import LowRankUpdate, StoredMatrix, WeightEdit
from geoprobe.models.torch_backend.editing import UNCOMPILED, TorchEdit
from geoprobe.models.torch_backend.parts import Parts


def _after_matrix(edit: TorchEdit, module: Any, _inputs: Any, output: Any) -> Any:
    """Edits a module's output less its bias, since an edit of the matrix leaves the bias alone."""
    bias = getattr(module, "bias", None)
    return edit(output) if bias is None else edit(output - bias.to(output)) + bias.to(output)


def _add_update(update: LowRankUpdate, _module: Any, inputs: tuple, output: Any) -> Any:
    """Adds a low-rank update's output to a module's. It computes in float32, and rounds once."""
    with torch.autocast(output.device.type, enabled=False):
        factors = LowRankUpdate(*(factor.to(output.device) for factor in update))
        added = factors.compute_output(inputs[0].float(), torch.matmul)
    return (output + added.reshape(output.shape)).to(output.dtype)


def _create_hook(change: Subspace | LowRankUpdate, dose: float) -> Callable[..., Any]:
    if isinstance(change, LowRankUpdate):
        with torch.inference_mode(False):  # or a later pass could not be differentiated
            update = LowRankUpdate(torch.tensor(change.read), dose * torch.tensor(change.write))
        return functools.partial(_add_update, update)
    to_zero = Edit(change.center[None], np.full((1, 1), dose, np.float32), change)
    return functools.partial(_after_matrix, TorchEdit(to_zero))


def erased(
    parts: Parts, edit: WeightEdit, stored: Mapping[Place, StoredMatrix]
) -> contextlib.AbstractContextManager[None]:
    """A context in which hooks apply the weight edit at every token. The weights never change."""
    hooks = []
    for place, change in edit.changes.items():
        block = parts.site(place.layer, len(change.write))
        name = stored[place].module
        try:
            module = block.get_submodule(name)
        except AttributeError as error:
            raise InputError(f"Block {place.layer} of the model has no module {name}.") from error
        hooks.append((module, _create_hook(change, edit.dose)))

    @contextlib.contextmanager
    def attached() -> Iterator[None]:
        with UNCOMPILED, contextlib.ExitStack() as stack:
            for module, hook in hooks:
                stack.enter_context(module.register_forward_hook(hook, prepend=True))
            yield

    return attached()
