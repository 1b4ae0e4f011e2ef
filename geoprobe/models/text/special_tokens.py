"""Which tokens open a context and end a string. The tokenizer decides.

A model's configuration is no guide: it has its class's default ids unless its author changed them,
and in another vocabulary those are ordinary words.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from geoprobe.core.errors import InputError

ANCHOR = "the"
"""Stands before a word, so that it is tokenised as in running text."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpecialTokens:
    """The ids around a text.

    Attributes:
        opening: What starts every context.
        closing: What the tokenizer's template adds at the end, which only masked models get.
        eos: The ids that end a sampled string.
        boundary: What a model without an opening samples a new text after; it may be empty.
        leading: The ids that are dropped from a text's start, since it already has an opening.
    """

    opening: list[int]
    closing: list[int]
    eos: list[int]
    boundary: list[int]
    leading: frozenset[int]


def find_special_tokens(
    tokenizer: Any, config: Any, generation: Mapping[str, Any], opening: str | None
) -> SpecialTokens:
    """Finds the ids that open a context and end a string.

    The opening is the user's `opening`, or else what the tokenizer's template adds, or else the
    BOS, or else nothing. `generation` holds the contents of generation_config.json.
    """
    anchor = tokenizer(ANCHOR, add_special_tokens=False)["input_ids"]
    if not anchor:
        raise InputError("The model has no tokenizer files; save its tokenizer beside it.")
    framed = tokenizer(ANCHOR)["input_ids"]
    begin = framed.index(anchor[0])
    markers = set(tokenizer.added_tokens_decoder)

    def known(ids: Any) -> list[int]:  # a tokenizer may add a default BOS that the model lacks
        return [i for i in np.ravel([] if ids is None else ids).tolist() if i < config.vocab_size]

    bos = known(tokenizer.bos_token_id)
    start = framed[:begin] or bos
    if opening is not None:
        start = tokenizer(opening, add_special_tokens=False)["input_ids"]

    configured = getattr(config, "eos_token_id", None)
    listed = generation.get("eos_token_id", configured)
    # generation_config.json starts as a copy of the configuration, with any stale default.
    stale = isinstance(listed, int) and listed == configured and listed not in markers
    eos = list(dict.fromkeys(known(tokenizer.eos_token_id) + known(None if stale else listed)))
    generation_bos = [token for token in known(generation.get("bos_token_id")) if token in markers]
    return SpecialTokens(
        opening=start,
        closing=framed[begin + len(anchor) :],
        eos=eos,
        boundary=(bos + generation_bos + eos)[:1],
        leading=frozenset(markers.intersection(start + bos) if start else ()),
    )
