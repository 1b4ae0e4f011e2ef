"""Hooks on each kind of place in transformers' models, sharing no code with geoprobe."""

import contextlib

import torch

from geoprobe.core.place import EMBEDDING, FINAL, Kind
from tests import tiny


def _first(module, names):
    known = dict(module.named_modules())
    return next((known[name] for name in names.split() if name in known), None)


def _on_tokens(edit, tensor, heads_first=False):
    """`edit` takes (tokens, width), whatever the layout of the one sequence."""
    if heads_first:
        return _on_tokens(edit, tensor.transpose(1, 2)).transpose(1, 2)
    count = len(tensor) if tensor.ndim == 2 else tensor.shape[1]
    return edit(tensor.reshape(count, -1)).reshape(tensor.shape)


def _after(module, change):
    def hook(_, __, output):
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    return module.register_forward_hook(hook)


def _before(module, change):
    return module.register_forward_pre_hook(lambda _, inputs: (change(inputs[0]), *inputs[1:]))


def _in_attention(model, attention, kind, edit):
    letter = {Kind.QUERY: "q", Kind.KEY: "k", Kind.VALUE: "v"}[kind]
    if module := _first(attention, f"{letter}_norm {letter}_proj"):
        heads_first = "Gemma3" in type(module).__name__
        return _after(module, lambda output: _on_tokens(edit, output, heads_first))
    config, index = model.config, "qkv".index(letter)
    heads = config.num_attention_heads
    groups = getattr(config, "num_key_value_heads", heads)

    def fused(output):
        output = output.clone()
        if config.model_type == "gpt_neox":  # each head's query, key and value lie together
            part = output.unflatten(2, (heads, 3, -1))[:, :, :, index]
        else:
            by_head = output.unflatten(2, (heads + 2 * groups, -1))
            start = [0, heads, heads + groups][index]
            part = by_head[:, :, start : start + [heads, groups, groups][index]]
        part.copy_(_on_tokens(edit, part.clone()))
        return output

    return _after(_first(attention, "c_attn query_key_value qkv_proj"), fused)


@contextlib.contextmanager
def _on_weights(attention, edit):
    """No module gives the weights, so the softmax is caught while this attention runs."""

    class Catching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            return edit(result) if function is torch.nn.functional.softmax else result

    def forward(*arguments, **options):
        with Catching():
            return type(attention).forward(attention, *arguments, **options)

    attention.forward = forward
    try:
        yield
    finally:
        del attention.forward


def _on_routing(router, edit):
    def hook(_, __, output):
        scores, weights, chosen = output
        edited = edit(torch.zeros_like(scores).scatter(1, chosen, weights))
        return scores, edited.gather(1, chosen), chosen

    return router.register_forward_hook(hook)


def _on_gate(attention, edit):
    if hasattr(attention, "in_proj_z"):
        return _after(attention.in_proj_z, lambda output: _on_tokens(edit, output))

    def beside_queries(output):
        queries, gates = output.unflatten(2, (-1, 2, attention.head_dim)).unbind(3)
        return torch.stack([queries, _on_tokens(edit, gates)], 3).flatten(2)

    return _after(attention.q_proj, beside_queries)


def hookable(model, places):
    """Those of the places that our model has, and for which transformers has a module."""

    def has(shape, kind):
        is_borrowed = shape.takes_keys and kind in (Kind.KEY, Kind.VALUE)
        return not (shape.lacks(kind) or is_borrowed)

    return [p for p in places if p.is_stream or has(model.network.shapes[p.layer], p.kind)]


def editing(model, place, edit):
    """A handle, for a `with` block, of the hook that passes the activations through `edit`."""

    def change(tensor):
        return _on_tokens(edit, tensor)

    if place in (EMBEDDING, FINAL):
        return _before(
            model.get_output_embeddings() if place == FINAL else tiny.blocks(model)[0], change
        )
    block = tiny.blocks(model)[place.layer]
    attention = _first(block, "attn.attention attn attention self_attn linear_attn")
    if place.kind == Kind.STREAM:
        return _after(block, change)
    if place.kind == Kind.MLP:
        return _after(_first(block, "post_feedforward_layernorm mlp fc2"), change)
    if place.kind in (Kind.HEAD, Kind.ATTENTION_OUT):
        matrix = _first(attention, "c_proj dense o_proj out_proj")
        return (_before if place.kind == Kind.HEAD else _after)(matrix, change)
    if place.kind in (Kind.NEURONS, Kind.MLP_OUT):
        matrix = _first(block, "mlp.c_proj mlp.dense_4h_to_h mlp.fc_out mlp.down_proj fc2 mlp")
        return (_before if place.kind == Kind.NEURONS else _after)(matrix, change)
    if place.kind == Kind.ATTENTION:
        return _on_weights(attention, edit)
    if place.kind == Kind.ROUTER:
        return _on_routing(_first(block, "router mlp.gate"), edit)
    if place.kind == Kind.GATE:
        return _on_gate(attention, edit)
    return _in_attention(model, attention, place.kind, edit)
