"""Follows the forward passes of a user's model, and tells where each pass's tokens stand.

`generate` may cut one text into passes in many ways, and may run a token more than once. So a
token's place is read from each pass's own mask, cache and position ids. Only a recurrent
state that does not tell its length is taken to continue the pass before it.
"""

import contextlib
import inspect
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers

from geoprobe.models.torch_backend.parts import Parts
from geoprobe.models.torch_backend.watching import watching

# The arguments under which recurrent models take a state that does not tell its length.
_UNCOUNTED_STATES = ("state", "cache", "cache_params", "past_buckets_states")


class PassTokens(NamedTuple):
    """The tokens of one pass. An adapter's virtual tokens are not counted.

    Attributes:
        indices: (rows, new): each one's index in its text; negative for padding and virtual tokens.
        end: How many columns of the input lie in this pass and before it, with padding.
        prompt_end: How many columns the prompt has in `generate`; elsewhere `end`.
        is_packed: Whether a row holds pieces of several texts, as in continuous batching.
    """

    indices: Any
    end: int
    prompt_end: int
    is_packed: bool = False

    def from_end(self) -> Any:
        """(rows, new): each token's negative index from the prompt's end.

        The prompt's last token has -1, and so has every generated token.
        """
        new = self.indices.shape[1]
        columns = torch.arange(self.end - new, self.end, device=self.indices.device)
        in_prompt = (self.indices >= 0) & (columns < self.prompt_end)
        still_to_come = max(self.prompt_end - self.end, 0)
        return -(in_prompt.flip(1).cumsum(1).flip(1) + still_to_come).clamp(min=1)


def _length_of(cache: Any) -> int:
    """How many tokens a cache has seen. Some layers of a hybrid model keep nothing in it."""
    counters = [*getattr(cache, "layers", ())] or [cache]
    lengths = (each.get_seq_length() for each in counters if hasattr(each, "get_seq_length"))
    return int(next(filter(None, lengths), 0))


def _indices(mask: Any, position_ids: Any, columns: Any) -> Any:
    """Each new token's index among the real ones of its row, or -1 for padding.

    `columns` are the new tokens' columns in the whole padded input, and `mask` is its attention
    mask, if any. A static cache turns that into one of (rows, heads, queries, keys). Under a
    sliding window such a mask shows too few of the earlier tokens, so position ids take precedence.
    """
    dimensions = mask.ndim if torch.is_tensor(mask) else None
    if dimensions == 2:
        real = mask.to(columns.device).bool()
        return torch.where(real, real.cumsum(1) - 1, -1)[:, -len(columns) :]
    indices = columns[None]
    real = torch.tensor(True, device=columns.device)
    if dimensions == 4:
        mask = mask[:, 0].to(columns.device)
        visible = mask == 0 if mask.is_floating_point() else mask.bool()
        keys = torch.arange(visible.shape[-1], device=columns.device)
        dropped_keys = (columns[-1] + 1 - len(keys)).clamp(min=0)
        key_of_query = (columns - dropped_keys)[:, None]
        real = (visible & (keys == key_of_query)).any(-1)
        indices = (visible & (keys < key_of_query)).sum(-1)
    if torch.is_tensor(position_ids) and position_ids.ndim == 2:
        indices = torch.minimum(position_ids.to(columns.device), columns)
    return torch.where(real, indices, -1)


class Passes(threading.local):
    """Follows a model's forward passes, and holds what is known of the latest in each thread.

    Attributes:
        tokens: None before the first pass.
        is_running: Whether the body is still in that pass.
        picked_logits: The columns that a running call's `logits_to_keep` names, if it is a tensor.
    """

    tokens: PassTokens | None = None
    is_running = False
    picked_logits: Any = None
    _prompt_end: int | None = None  # while `generate` runs

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._body_signature = inspect.signature(parts.body.forward)

    def _cached(self, given: Mapping[str, Any], virtual: int) -> int:
        """How many tokens, padding included, came before the pass whose arguments are `given`.

        The count includes the `virtual` tokens that an adapter puts before the input.
        """
        for argument in given.values():
            if isinstance(argument, transformers.Cache):
                return _length_of(argument)
        if self.tokens and any(given.get(name) is not None for name in _UNCOUNTED_STATES):
            return self.tokens.end + virtual
        return 0

    def _read(self, given: Mapping[str, Any]) -> PassTokens:
        inputs = given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
        rows, new = inputs.shape[:2]
        mask = given.get("attention_mask")
        position_ids = given.get("position_ids")
        if given.get("cu_seq_lens_q") is not None and position_ids is not None:
            return PassTokens(position_ids, new, new, is_packed=True)
        if isinstance(mask, Mapping):  # one for each kind of layer
            mask = mask.get("full_attention", next(iter(mask.values())))
        virtual = self._parts.virtual_tokens()
        if isinstance(mask, torch.Tensor) and mask.ndim == 2:
            end = mask.shape[1]
        else:
            end = self._cached(given, virtual) + new
        columns = torch.arange(end - new, end, device=inputs.device)
        indices = _indices(mask, position_ids, columns).expand(rows, new)
        return PassTokens(indices - virtual, end - virtual, self._prompt_end or end - virtual)

    @contextlib.contextmanager
    def _holding(self, name: str, value: Any) -> Iterator[None]:
        """Sets the attribute `name` to `value` inside the `with` block, and then restores it."""
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def _in_generate(self, arguments: tuple, options: dict[str, Any]) -> Any:
        names = ("attention_mask", "inputs_embeds", "input_ids", "inputs")
        inputs = filter(torch.is_tensor, [*map(options.get, names), *arguments[:1]])
        width = next((tensor.shape[1] for tensor in inputs), 1)
        # A model that drafts for itself calls `generate` within `generate`.
        return self._holding("_prompt_end", self._prompt_end or width)

    def _in_model(self, _arguments: tuple, options: dict[str, Any]) -> Any:
        kept = options.get("logits_to_keep")
        return self._holding("picked_logits", kept if torch.is_tensor(kept) else None)

    def _in_body(self, arguments: tuple, options: dict[str, Any]) -> Any:
        self.tokens = self._read(self._body_signature.bind_partial(*arguments).arguments | options)
        return self._holding("is_running", True)

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        """Inside the block, each pass updates the attributes."""
        model, body = self._parts.model, self._parts.body
        with contextlib.ExitStack() as stack:
            stack.enter_context(watching(body, "forward", self._in_body))
            stack.enter_context(watching(model, "forward", self._in_model))
            if hasattr(model, "generate"):
                stack.enter_context(watching(model, "generate", self._in_generate))
            yield
