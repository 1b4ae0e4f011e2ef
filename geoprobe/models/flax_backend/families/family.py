"""What a family provides, and how it reads a configuration without overlooking an option."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from geoprobe.models.flax_backend.decoder.architecture import Architecture, BlockShape

# These bear on training, on other heads or on the text around the model, not on its states.
_WITHOUT_EFFECT = frozenset(
    """architectures bos_token_id chunk_size_feed_forward dtype eos_token_id id2label
    initializer_range is_decoder label2id output_hidden_states pad_token_id problem_type return_dict
    transformers_version use_cache""".split()  # noqa: SIM905
)
# transformers heeds these in any model, though no configuration class declares them.
_UNDECLARED = {"quantization_config": None, "is_causal": True, "is_heterogeneous": False}


class UnsupportedOption(Exception):
    """An option that the decoder does not implement; the message names it."""


class FamilyOptions:
    """A transformers configuration that remembers which of its options were read."""

    def __init__(self, config: Any, read: set[str] | None = None) -> None:
        self._config = config
        self._read = set(_WITHOUT_EFFECT) if read is None else read

    def __getitem__(self, name: str) -> Any:
        # A class may know a common name, such as hidden_size, as an alias of its own.
        self._read.add(self._config.attribute_map.get(name, name))
        return getattr(self._config, name)

    def get(self, name: str) -> Any:
        """Reads an option that the configuration need not have; None if it is absent."""
        return self[name] if hasattr(self._config, name) else None

    def of_layer(self, layer: int) -> "FamilyOptions":
        """The options of one layer, in a family whose layers differ. Reads there count here too."""
        self.without_effect("is_heterogeneous")
        return FamilyOptions(self._config.per_layer_config[layer], self._read)

    def one_of(self, name: str, known: Collection[Any]) -> Any:
        """Reads an option, and raises `UnsupportedOption` unless its value is among `known`."""
        if self[name] not in known:
            raise UnsupportedOption(f"{name}={self[name]!r}")
        return self[name]

    def without_effect(self, *names: str) -> None:
        """Marks options as read, because they change none of the model's states."""
        self._read.update(names)

    def refuse_unread(self) -> None:
        """Raises `UnsupportedOption` if an option that was never read differs from its default.

        So an option that a later version of transformers adds is not silently ignored.
        """
        declared = {field.name: field.default for field in dataclasses.fields(self._config)}
        for name, default in (declared | _UNDECLARED).items():
            if name in self._read or "drop" in name:
                continue
            value = getattr(self._config, name, default)
            if value not in (default, None):
                raise UnsupportedOption(f"{name}={value!r:.60}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """How transformers describes and stores the models of one `model_type`.

    Attributes:
        title: The family's name in messages.
        describe: Makes the `Architecture` from a configuration's options.
        prefixes: What the weights' names may start with, in this order; each may be absent.
        module_prefix: What the blocks' names start with in torch, if that is not all `prefixes`.
        block: The stored name of block `{}`.
        in_block: A `Block`'s members and their stored names. Several are joined side by side.
        in_recurrent_block: Entries that add to or replace those of `in_block` in a recurrent block.
        renamed: Parts of stored names that have another spelling, with the one that we use.
        outside: The members of `Decoder` outside the blocks, and their stored names.
        heads: The names under which the output embedding may be stored.
        transposed: Whether matrices are stored as (outputs, inputs), as torch's `Linear` does.
        cut: Takes the rows that we want of a stored array, given our name for it.
        convert: Changes a stored array on the device, given our name for it.
    """

    title: str
    describe: Callable[[FamilyOptions], Architecture]
    prefixes: tuple[str, ...]
    block: str
    in_block: Mapping[str, tuple[str, ...]]
    outside: Mapping[str, str]
    module_prefix: str | None = None
    in_recurrent_block: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    renamed: tuple[tuple[str, str], ...] = ()
    heads: tuple[str, ...] = ("lm_head",)
    transposed: bool = True
    cut: Callable[[str, np.ndarray], np.ndarray] | None = None
    convert: Callable[[Architecture, str, Any], Any] | None = None

    def bare_name(self, stored: str) -> str:
        """A weight's name in our spelling, and without the prefixes."""
        for theirs, ours in self.renamed:
            stored = stored.replace(theirs, ours)
        return functools.reduce(str.removeprefix, self.prefixes, stored)

    def names_in(self, shape: BlockShape, member: str) -> tuple[str, ...]:
        """The checkpoint's names, within a block of this shape, for the `Block` attribute `member`.

        There are several if the attribute joins several stored matrices, as `qkv` may.
        """
        if shape.recurrence and member in self.in_recurrent_block:
            names = self.in_recurrent_block[member]
        else:
            names = self.in_block[member]
        if member == "qkv" and (shape.takes_keys or shape.values_from_keys):
            return names[: 1 if shape.takes_keys else 2]
        return names
