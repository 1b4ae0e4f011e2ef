"""Applies a subspace, a steering vector or an erasure inside the user's own torch model."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from geoprobe.core.checks import check_strength
from geoprobe.core.errors import InputError, notify
from geoprobe.core.origin import Origin, count_unedited_tokens, parse_site
from geoprobe.core.patch import Edit, erasing
from geoprobe.core.subspace import as_subspace
from geoprobe.interventions.steering import MODES, check_request
from geoprobe.models.checkpoint import import_torch
from geoprobe.models.model import architecture_of
from geoprobe.results.record import get_origin
from geoprobe.results.storage.subspace_file import load_subspace
from geoprobe.results.storage.vector_file import is_vector_file, load_vector
from geoprobe.storage.files import as_path
from geoprobe.studies.common.given_subspace import SubspaceSource
from geoprobe.studies.common.option_types import get_path
from geoprobe.studies.contrast.result import Contrast, find_value
from geoprobe.studies.erase.result import Erasure
from geoprobe.studies.probe.result import Run


def _create_run_edit(run: Run, value: str | None, method: str | None) -> Edit:
    subspace = as_subspace(run.methods[check_request(run, value, method, MODES[0])].subspace)
    if value is None:
        return erasing(subspace)
    mean_state = run.pool.of(run.concept, value) @ run.pool.states
    return Edit(mean_state[None], subspace=subspace)


def _load_vector_edit(
    path: Path, value: str | None, method: str | None, strength: float
) -> tuple[Origin, Edit]:
    vector = load_vector(path)
    if method is not None:
        raise InputError(f"{path} holds one vector; to choose a method, pass the contrast.")
    if value is not None:
        if vector.value is None:
            raise InputError(f"{path} does not say which value it steers to; leave value out.")
        find_value([vector.value], value)
    return vector.origin, Edit(shift=np.float32(strength) * vector.shift[None])


def _resolve_edit(
    source: Any, value: str | None, method: str | None, strength: float
) -> tuple[Origin | None, Edit]:
    """Returns the origin of `source`, if known, and its edit of one token's state."""
    if isinstance(source, Contrast):
        layer, edit = source.build_edit(find_value(source.values, value), strength, method)
        return get_origin(source.settings, layer=layer), edit
    path = None if get_path(source) is None else as_path(source, "subspace")
    if path and is_vector_file(path):
        return _load_vector_edit(path, value, method, strength)
    if strength != 1:
        raise InputError(
            "A subspace is erased or set, so only a contrast or its vector has a strength."
        )
    if isinstance(source, Run):
        return get_origin(source.settings), _create_run_edit(source, value, method)
    if value is not None or method is not None:
        raise InputError("A value and a method are a run's; pass the run in place of the subspace.")
    subspace = as_subspace(load_subspace(path) if path else source)
    return subspace.origin, erasing(subspace)


def _format_architecture(model_type: str | None, layers: int | None) -> str:
    kind = f" of type {model_type}" if model_type else ""
    return f"a model{kind}" + (f" with {layers} layers" if layers else "")


def _check_architecture(origin: Origin, config: Any) -> None:
    """Refuses a model of another type or depth than the one that `origin` records.

    Other weights are allowed, since a fine-tuned model keeps much of its base's geometry.
    """
    architecture = architecture_of(config)
    # A model with vision has one type as a whole, and another for its text model.
    model_types = (architecture["model_type"], config.model_type)
    is_same_type = not origin.model_type or origin.model_type in model_types
    depths = {origin.model_layers, architecture["layers"]} - {None}
    if not is_same_type or len(depths) > 1:
        expected = _format_architecture(origin.model_type, origin.model_layers)
        raise InputError(
            f"This was found in {origin.model + ', ' if origin.model else ''}{expected}, and "
            f"means nothing in {_format_architecture(**architecture)}; fit it on the model "
            "that you attach it to."
        )


def attach(
    torch_model: Any,
    subspace: SubspaceSource | Run | Contrast | Erasure,
    layer: int | str | None = None,
    *,
    value: str | None = None,
    method: str | None = None,
    positions: Any = None,
    strength: float = 1.0,
) -> contextlib.AbstractContextManager[None]:
    """Inside a `with` block, erases a subspace in a transformers model, or sets it to a value.

    Given a contrast or an exported vector, it steers. Given an erasure, the model acts as the
    exported one would, at every token, and its weights stay as they are.

    A token gets the same edit in a plain pass and in `generate`, however that cuts its passes. The
    edit keeps the model's dtype and device, and lets gradients through. `torch.compile` is off
    inside the block, since compiled code would ignore the edit.

    Args:
        torch_model: A causal or masked transformers model, which may be wrapped, as by PEFT. It
            must have the architecture of the model in which `subspace` was found.
        subspace: A `Subspace`, its file, a run, an erasure, a contrast, or a contrast's export.
        layer: A block, from 0, or "final". By default it is where the subspace was found.
        value: Sets h∥, the state's part in the subspace, to the mean of this value's states in the
            run, in place of erasing it. A contrast needs a value.
        method: Which of the result's methods; by default its main or its chosen one.
        positions: Which tokens to edit. By default every token after the opening ones, such as BOS,
            and never a text's first. Pass token indices, which skip padding, or a mask of the shape
            of `input_ids`, of booleans or of 0s and 1s. In `generate`, negative indices count from
            the prompt's end, and -1 takes each new token too.
        strength: For a contrast, its vector or an erasure, a factor on the chosen dose.
    """
    import_torch("attach")
    from geoprobe.models.torch_backend.editing import Editor
    from geoprobe.models.torch_backend.parts import Parts
    from geoprobe.models.torch_backend.weight_hooks import erased

    strength, modules = check_strength(strength), Parts(torch_model)
    if isinstance(subspace, Erasure):
        if any(option is not None for option in (layer, value, positions)):
            raise InputError(
                "An erasure edits its own matrices, and so acts at every token; leave out layer, "
                "value and positions."
            )
        _check_architecture(get_origin(subspace.settings), modules.model.config)
        return erased(modules, subspace.get_edit(method, strength), subspace.get_stored_matrices())
    origin, edit = _resolve_edit(subspace, value, method, strength)
    if origin is None:
        if layer is None:
            raise InputError(
                "It is not known where the subspace was fitted; pass layer, a block from 0 or "
                '"final", or record it with subspace.with_site(layer, model).'
            )
        origin = Origin(layer=parse_site(layer))
    _check_architecture(origin, modules.model.config)
    site = origin.layer if layer is None else parse_site(layer)
    editor = Editor(modules, site, edit, positions, count_unedited_tokens(origin.opening_length))
    if origin.layer != site:
        notify(f"Warning: the subspace is for the site {origin.site!r}, and acts at {layer!r}.")
    return editor.attached()
