"""Hooks that change the states of a user's own transformers model."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch
from torch.utils.module_tracker import ModuleTracker

from geoprobe.core.errors import InputError, notify
from geoprobe.core.patch import Edit
from geoprobe.models.torch_backend.parts import Parts
from geoprobe.models.torch_backend.passes import Passes
from geoprobe.models.torch_backend.positions import AfterOpening, indices_or_mask

_UNKNOWN_TOKENS = (
    "It cannot be told which tokens these states belong to; call the model itself, and not one of "
    "its parts."
)


class _Uncompiled:
    """Switches `torch.compile` off while any edit is in force.

    Compiled code ignores hooks that came after it, and keeps those that have gone since. torch has
    one switch for the process, and edits in two threads may end in any order, so they are counted.

    A compiled caller leaves no mark on the model, and resetting the compiler would discard the
    user's compiled code.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._edits = 0
        self._stance = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._edits:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._edits += 1

    def __exit__(self, *_error: object) -> None:
        with self._lock:
            self._edits -= 1
            if not self._edits:
                self._stance.close()


UNCOMPILED = _Uncompiled()


class TorchEdit:
    """Applies an `Edit` that has one row for all tokens to torch states.

    It computes in float32 or more, and rounds once.
    """

    def __init__(self, edit: Edit) -> None:
        self.width = (edit.shift if edit.values is None else edit.values).shape[1]
        self._edit = jax.tree.map(np.asarray, edit)
        self._copies: dict[Any, Edit] = {}  # by device and type

    def __call__(self, states: Any) -> Any:
        kind = states.device, torch.promote_types(states.dtype, torch.float32)
        if kind not in self._copies:
            with torch.inference_mode(False):  # or a later pass could not be differentiated
                self._copies[kind] = jax.tree.map(lambda a: torch.tensor(a).to(*kind), self._edit)
        wide = states.to(kind[1]).reshape(-1, self.width)
        with torch.autocast(states.device.type, enabled=False):
            return self._copies[kind](wide, torch.matmul).reshape(states.shape).to(states.dtype)


class Editor:
    """Edits the states at one site of a torch model, inside `attached`.

    The constructor only checks the request.

    Without `positions`, it edits all tokens of a text but the first `unedited` ones.
    """

    def __init__(
        self, parts: Parts, layer: int | None, edit: Edit, positions: Any, unedited: int
    ) -> None:
        self._layer = layer
        self._edit = TorchEdit(edit)
        self._passes = Passes(parts)
        self._site = parts.site(layer, self._edit.width)
        self._ran = self._chose = False
        self._has_positions = positions is not None
        self._positions: Any = AfterOpening(unedited)
        if self._has_positions:
            self._positions = indices_or_mask(positions)
            if self._positions.count_from_start and parts.prompt_learner is not None:
                raise InputError(
                    "The model's adapter puts virtual tokens before the input; "
                    "give positions as negative indices, which count from the end."
                )
        # Gradient checkpointing repeats a block on the same input, maybe after later passes.
        self._chosen_by_input: Any = weakref.WeakKeyDictionary()
        self._last_chosen: Any = None

    def _chosen(self) -> Any:
        """A mask (rows, new tokens) that is true at the latest pass's tokens to edit."""
        tokens = self._passes.tokens
        self._chose = True
        if self._has_positions and tokens and tokens.is_packed:
            raise InputError("positions needs one text a row; leave it out, or use generate.")
        return self._positions.among(tokens)

    def _edited(self, states: Any, chosen: Any) -> Any:
        return torch.where(chosen[..., None].to(states.device), self._edit(states), states)

    def _before_head(self, _module: Any, inputs: tuple) -> tuple:
        states = inputs[0]
        picked = self._passes.picked_logits
        self._ran = True
        if self._passes.tokens is not None and states.ndim == 3:
            # `generate` asks for the logits of the last positions only.
            columns = slice(-states.shape[1], None) if picked is None else picked
            chosen = self._chosen()[:, columns]
            if chosen.shape == states.shape[:2]:
                return self._edited(states, chosen), *inputs[1:]
        if self._has_positions:
            raise InputError(_UNKNOWN_TOKENS)
        return self._edit(states), *inputs[1:]  # the user has picked these states by hand

    def _chosen_at_block(self, block: Any, inputs: tuple) -> Any:
        """The mask of the tokens to edit in this call of `block`, which is the running pass's.

        In `backward`, gradient checkpointing repeats a block, which gets its original pass's mask.
        """
        may_repeat = inputs and block.training and getattr(block, "gradient_checkpointing", False)
        if self._passes.is_running:
            self._last_chosen = chosen = self._chosen()
            if may_repeat:
                self._chosen_by_input[inputs[0].untyped_storage()] = chosen
            return chosen
        if self._last_chosen is None or not ModuleTracker().is_bw:
            raise InputError(_UNKNOWN_TOKENS)
        if may_repeat:
            return self._chosen_by_input.get(inputs[0].untyped_storage(), self._last_chosen)
        return self._last_chosen

    def _after_block(self, block: Any, inputs: tuple, output: Any) -> Any:
        states = output if torch.is_tensor(output) else output[0]
        self._ran = True
        chosen = self._chosen_at_block(block, inputs)
        if states.ndim != 3 or len(states) != len(chosen):
            raise InputError(
                f"Layer {self._layer} gives states of shape {tuple(states.shape)}, and not one "
                "stream of (rows, tokens, width); attach at the final state."
            )
        # Some models drop the cached tokens themselves, and some add padding on the right.
        chosen = chosen[:, -states.shape[1] :]
        chosen = torch.nn.functional.pad(chosen, (0, states.shape[1] - chosen.shape[1]))
        edited = self._edited(states, chosen)
        return edited if torch.is_tensor(output) else (edited, *output[1:])

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Applies the edit inside the `with` block.

        At its end, a notice says if the site never ran, or if no token stood at a wanted position.
        """
        with UNCOMPILED, self._passes.followed():
            if self._layer is None:
                hook = self._site.register_forward_pre_hook(self._before_head)
            else:  # first, so that `hidden_states` and the user's own hooks see the change
                hook = self._site.register_forward_hook(self._after_block, prepend=True)
            with hook:
                yield
        if not self._ran:
            site = "output embedding" if self._layer is None else f"layer {self._layer}"
            notify(f"The model's {site} never ran inside the with block, so nothing was changed.")
        elif self._chose:
            self._positions.report()
