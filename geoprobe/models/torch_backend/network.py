"""Any Hugging Face causal or masked model with an affine head, through torch."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
import transformers

from geoprobe.core import devices
from geoprobe.core.errors import InputError
from geoprobe.core.out_of_memory import raise_if_out_of_memory
from geoprobe.core.place import FINAL, Place
from geoprobe.core.progress import progress
from geoprobe.core.words import Tokens
from geoprobe.models.network import Advance, first_rows, pad_rows
from geoprobe.models.torch_backend.blocks import find_blocks
from geoprobe.models.torch_backend.checks import Checks
from geoprobe.models.torch_backend.forward import last_states, start_cached, to_numpy

_BATCH_TOKENS = 1024
_WINDOW_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_NO_WINDOW = 2**20


def _open(folder: Path, config: Any, dtype: str, source: str) -> tuple[Any, set[str]]:
    """Loads the model with a language-model head, and names the head's weights that it lacks.

    The class that it is loaded in does not settle whether it is causal.
    """
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    masked = transformers.MODEL_FOR_MASKED_LM_MAPPING.get(type(config), None)
    if not causal and not masked:
        raise InputError(
            f"transformers has no language-model head for {source}, of type {config.model_type}; "
            "choose a causal or a masked model."
        )
    as_causal = causal and (
        not masked
        or getattr(config, "is_decoder", False)
        or causal.__name__ in (config.architectures or [])
    )
    kind = transformers.AutoModelForCausalLM if as_causal else transformers.AutoModelForMaskedLM
    model, report = kind.from_pretrained(
        folder,
        dtype=getattr(torch, dtype),
        trust_remote_code=False,
        weights_only=True,
        output_loading_info=True,
    )
    missing = set(report["missing_keys"])
    if in_body := {name for name in missing if name.startswith(f"{model.base_model_prefix}.")}:
        raise InputError(f"{source} has no weights for {min(in_body)}; download or save it again.")
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval(), missing


def _window(model: Any) -> int:
    limits = [getattr(model.config.get_text_config(), name, None) or 0 for name in _WINDOW_NAMES]
    limit = next((limit for limit in limits if limit > 0), _NO_WINDOW)
    # RoBERTa's family numbers its positions from past the padding id.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    unused = getattr(table, "padding_idx", None)
    return limit - (0 if unused is None else unused + 1)


def _checked_length(config: Any, window: int) -> int:
    """The longest sequence for which the results of `Checks`, found on short ones, still hold.

    It is `window`, or LongRoPE's original window if that is shorter: past it, LongRoPE changes the
    rotation of every position in the batch.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return min(window, rope["original_max_position_embeddings"])
    return window


class TorchNetwork:
    """A `Network` that runs in torch. Its final state is the input of `get_output_embeddings()`.

    Padding and the cache are used only if they gave the plain pass's states on loading. If not, a
    batch holds sequences of one length (or one sequence, if even that changes the states), and each
    step of sampling reruns the whole sequence.

    Attributes:
        masked: Whether later tokens change earlier states.
        layers: The number of blocks.
        pads: Whether a batch may hold sequences of different lengths.
        caches: Whether sampling uses the model's cache.
    """

    cache_bytes = 0

    logit_cap: float | None = None

    def __init__(self, folder: Path, config: Any, dtype: str, source: str) -> None:
        model, self._missing = _open(folder, config, dtype, source)
        self._model = model
        self._source = source
        text_config = model.config.get_text_config()
        self.window = _window(model)
        self._checked_length = _checked_length(text_config, self.window)

        try:
            checks = Checks(model, self._checked_length, dtype, source)
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            cause = str(error).strip().partition("\n")[0]
            remedy = "choose another model" if dtype == "float32" else "try float32"
            raise InputError(f"{source} does not run in {dtype} ({cause}); {remedy}.") from error
        masked_class = transformers.MODEL_FOR_MASKED_LM_MAPPING.get(type(config), None)
        self.masked = checks.looks_ahead() or (
            not checks.reads_context and type(model) is masked_class
        )
        if self.masked and not masked_class:
            raise InputError(
                f"{source} is neither causal (later tokens change its earlier states) nor a masked "
                "model to transformers; choose a causal or a masked model."
            )
        self.pads = checks.padding_is_harmless(self.masked)
        self._stacks = self.pads or checks.batching_is_harmless()
        exact = (way for way in (True, False) if not self.masked and checks.cache_is_exact(way))
        self._mask_steps = next(exact, None)
        self.caches = self._mask_steps is not None

        self._blocks = find_blocks(model, checks.tokens.tolist())
        declared = getattr(text_config, "num_hidden_layers", 0)
        self.layers: int = self._blocks.count if self._blocks else declared

        head = model.get_output_embeddings()
        weight = to_numpy(head.weight)
        bias = 0 if head.bias is None else to_numpy(head.bias)
        self.vocabulary = len(weight)
        self._output_layer = (
            devices.replicate(weight if checks.scale == 1 else checks.scale * weight),
            jnp.asarray(checks.scale * bias + checks.offset),
        )

    def _check_head(self) -> None:
        if self._missing:
            raise InputError(
                f"{self._source} has no weights for {min(self._missing)}, so only `detect` and the "
                "states of its layers work; use a checkpoint with its language-model head."
            )

    @property
    def output_layer(self) -> tuple[Any, Any]:
        self._check_head()
        return self._output_layer

    def _batches(self, lengths: Sequence[int], batch_size: int | None) -> Iterator[list[int]]:
        """The indices of each batch's sequences, the longest first."""

        def group(index: int) -> int:
            length = lengths[index]
            return 0 if self.pads and length <= self._checked_length else length

        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        for _, members in itertools.groupby(order, group):
            waiting = list(members)
            while waiting:
                size = batch_size or max(1, _BATCH_TOKENS // lengths[waiting[0]])
                size = size if self._stacks else 1
                yield waiting[:size]
                waiting = waiting[size:]

    def _each_sequence(
        self, sequences: Sequence[Tokens], batch_size: int | None, places: Sequence[Place]
    ) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Each sequence's index, and its states at every position: in the stream, or final."""
        for batch in self._batches([len(sequence) for sequence in sequences], batch_size):
            rows = [sequences[index] for index in batch]
            tokens, real = pad_rows(rows, len(rows[0]), left=False)
            if FINAL in places:
                self._check_head()
                by_place = [last_states(self._model, tokens, real)]
            elif self._blocks:
                by_place = self._blocks.states(tokens, real, [place.layer for place in places])
            else:
                raise InputError(
                    f"The blocks of {self._source} cannot be found, so {places[-1]} cannot be "
                    "read; leave the layer out to use the last state."
                )
            for row, (index, sequence) in enumerate(zip(batch, rows, strict=True)):
                yield index, [states[row, : len(sequence)] for states in by_place]

    def pooled(
        self, sequences: Sequence[Tokens], reads: Sequence[Sequence[int]], places: Sequence[Place]
    ) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        for index, by_place in self._each_sequence(sequences, None, places):
            read = [states[list(reads[index])] for states in by_place]
            yield np.array([index]), [np.stack([rows.mean(0), rows[-1]])[:, None] for rows in read]

    def states(
        self,
        sequences: Sequence[Tokens],
        reads: Sequence[Sequence[int]],
        batch_size: int | None,
        place: Place = FINAL,
    ) -> np.ndarray:
        starts = first_rows(reads)
        result = np.empty((0, self._output_layer[0].shape[1]), np.float32)
        with progress(None, "Encoding", len(sequences)) as bar:
            for index, (states,) in self._each_sequence(sequences, batch_size, [place]):
                if not len(result):  # a block's width shows only in its output
                    result = np.empty((starts[-1], states.shape[1]), np.float32)
                result[starts[index] : starts[index + 1]] = states[list(reads[index])]
                bar.update()
        return result

    def _rerun(self, rows: Sequence[Tokens]) -> np.ndarray:
        """The state after each row, without the cache."""
        # A row that has outgrown the window is finished, and any state will do for it.
        rows = [row if len(row) <= self.window else row[-1:] for row in rows]
        found = self._each_sequence(rows, None, [FINAL])
        last = {index: states[-1].copy() for index, (states,) in found}
        return np.stack([last[index] for index in range(len(rows))])

    def start(self, prompts: Sequence[Tokens], steps: int) -> tuple[Any, Advance]:
        rows = [list(prompt) for prompt in prompts]

        def cache_serves() -> bool:
            return self.caches and max(map(len, rows)) <= self._checked_length

        def advance(new: np.ndarray) -> np.ndarray:
            for row, token in zip(rows, np.asarray(new).tolist(), strict=True):
                row.append(token)
            return advance_cached(new) if cache_serves() else self._rerun(rows)

        if not cache_serves():
            return self._rerun(rows), advance
        states, advance_cached = start_cached(self._model, prompts, bool(self._mask_steps))
        return states, advance
