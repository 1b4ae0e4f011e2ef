"""`gp.forward` with edits against the same edits as torch hooks, in value and in gradient."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import geoprobe as gp
from benchmarks.timing import Time, compare, measure
from benchmarks.workload import load_torch_model
from geoprobe.models.model import Model
from geoprobe.models.readouts.runner import open_network
from support.experiment import Experiment

_TEXT_COUNT = 32
_MAX_RELATIVE_ERROR = {"float32": 2e-3, "bfloat16": 0.5}


def _create_torch_score(
    model: Model, torch_model: Any, batch: Any, token: int
) -> Callable[[Any], Any]:
    """Returns the summed logit of `token` as a function of each head's scale."""
    import torch

    tokens, mask, last = (torch.tensor(part).long().to(torch_model.device) for part in batch[:3])
    projections = []
    for layer in range(model.layers):
        stored = open_network(model).stored_matrix(gp.Place(layer, "attention_out"))
        projections.append(torch_model.get_submodule(f"{stored.block}.{stored.module}"))

    def compute_score(scales: Any) -> Any:
        def create_hook(layer: int) -> Callable[..., Any]:
            def scale_heads(_: Any, inputs: tuple) -> Any:
                heads = inputs[0].unflatten(2, (scales.shape[1], -1))
                return (heads * scales[layer, :, None].to(heads.dtype)).flatten(2)

            return scale_heads

        hooks = [
            projection.register_forward_pre_hook(create_hook(layer))
            for layer, projection in enumerate(projections)
        ]
        states = torch_model.base_model(tokens, attention_mask=mask, use_cache=False)[0]
        for hook in hooks:
            hook.remove()
        return torch_model.get_output_embeddings()(states[range(len(last)), last])[:, token].sum()

    return compute_score


def compare_with_hooks(model: Model, torch_model: Any) -> Iterator[dict[str, Any]]:
    """Scales every head of every layer, on sentences of the task `names`."""
    import torch

    batch = model.tokenize([pair.base.text for pair in gp.load_task("names").pairs[:_TEXT_COUNT]])
    token, first = model.token_id(" Mary"), gp.Place(0, "head")
    head_count = gp.forward(model, batch, read=first, logits=None)[first].shape[2]

    def compute_score(scales: jax.Array) -> jax.Array:
        def create_edit(layer: int) -> Callable[[jax.Array], jax.Array]:
            return lambda outputs: outputs * scales[layer][None, None, :, None]

        edits = {gp.Place(layer, "head"): create_edit(layer) for layer in range(model.layers)}
        return gp.forward(model, batch, edits).logits[:, token].sum()

    compute_torch_score = _create_torch_score(model, torch_model, batch, token)
    scales = np.random.default_rng(0).uniform(0.5, 1, (model.layers, head_count)).astype(np.float32)
    jax_scales = jnp.asarray(scales)
    torch_scales = torch.tensor(scales, requires_grad=True, device=torch_model.device)

    def compute_torch_gradient() -> np.ndarray:
        return torch.autograd.grad(compute_torch_score(torch_scales), torch_scales)[0].cpu().numpy()

    forward = measure(lambda: compute_score(jax_scales), 6)
    torch_forward = measure(lambda: compute_torch_score(torch_scales.detach()).item(), 6)
    yield compare("a pass with edits", forward, "torch hooks", torch_forward.run)
    gradient = measure(lambda: jax.grad(compute_score)(jax_scales), 4)
    torch_gradient = measure(compute_torch_gradient, 4)
    expected = compute_torch_gradient()
    error = float(abs(jax.grad(compute_score)(jax_scales) - expected).max() / abs(expected).max())
    assert error < _MAX_RELATIVE_ERROR[model.dtype], f"The gradients differ by {error:.2g}."
    yield compare("its gradient", gradient, "torch hooks", torch_gradient.run) | {"error": error}
    other = measure(lambda: gp.forward(model, batch, {first: jnp.tanh}).logits, 1)
    yield compare("compiling a new edit", Time(other.compile), "a pass", forward.run)


def run(experiment: Experiment) -> Iterator[dict[str, Any]]:
    """Runs `compare_with_hooks` in the experiment's model."""
    return compare_with_hooks(experiment.model, load_torch_model(experiment.model))
