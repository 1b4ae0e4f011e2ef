"""Finds out how a torch model behaves, by running it on a few short sequences.

The reference is always the plain pass: one sequence, with no padding and no cache. A difference
from it is measured against the context's effect, which is how far a token's state moves when the
tokens before it are replaced. That effect shrinks with the weights, as the effect of a wrong mask
or cache does, so an untrained model is held to the same standard as a trained one.
"""

from typing import Any

import numpy as np
import torch

from geoprobe.core.errors import InputError
from geoprobe.models.network import pad_rows
from geoprobe.models.torch_backend.forward import (
    forward,
    last_states,
    start_cached,
    to_numpy,
    unless_refused,
    unpadded,
)

_LENGTH = 12
_STEPS = 3
# The share of the context's effect that is put down to rounding.
_ROUNDING = {"float32": 1e-3, "bfloat16": 0.15}
# The sizes of the values that stand in for the output embedding's; the largest meet any cap.
_LOGIT_SIZES = (0.0, 1.0, 30.0, 1000.0)


def _distance(found: np.ndarray, expected: np.ndarray) -> float:
    """The root mean square of the difference."""
    return float(np.sqrt(np.mean(np.square(found - expected, dtype=np.float64))))


def _same_logits(found: Any, expected: Any, tolerance: float) -> bool:
    """Whether at each position no logit is off by more than `tolerance` times max |expected|."""
    errors = (found.float() - expected).abs().amax(-1)
    return bool((errors <= tolerance * expected.abs().amax(-1)).all())


class Checks:
    """Tests how a torch model behaves under padding, batching and caching.

    The constructor refuses a model whose weights give NaN, or whose logits are not affine.

    Attributes:
        tokens: A short sequence that the model can read.
        scale, offset: The logits are the output embedding's result times the number `scale`, plus
            `offset` (V,).
        reads_context: Whether the context has any effect, without which `looks_ahead` is blind.
    """

    def __init__(self, model: Any, window: int, dtype: str, source: str) -> None:
        self._model, self._source = model, source
        head = model.get_output_embeddings()
        if not isinstance(head, torch.nn.Linear):
            raise self._not_affine()
        # Special ids tend to lie at the ends of a vocabulary, and the commonest words early in it.
        words = np.arange(min(4, head.out_features // 4), min(head.out_features * 3 // 4, 2000))
        drawn = np.resize(np.random.default_rng(0).permutation(words), (2, min(_LENGTH, window)))
        self.tokens, self._others = drawn
        self.scale, self.offset = self._fit_logits(head)

        self._half = half = len(self.tokens) // 2
        self._states = self._plain(self.tokens)
        self._new_start = np.concatenate([self._others[:half], self.tokens[half:]])
        self._new_start_states = self._plain(self._new_start)
        effect = _distance(self._new_start_states[half:], self._states[half:])
        self.reads_context = effect > 0
        self._tolerance = _ROUNDING[dtype] * effect

    def _not_affine(self) -> InputError:
        return InputError(
            f"The logits of {self._source} are not an affine map of its last state (are they "
            "capped?), which the scores assume; choose another model."
        )

    def _require_finite(self, values: Any) -> None:
        if values.isfinite().all():
            return
        broken = (name for name, x in self._model.named_parameters() if not x.isfinite().all())
        name = next(broken, None)
        ending = f", starting with {name}." if name else "."
        raise InputError(f"{self._source} gave NaN or infinite values; check its weights{ending}")

    def _plain(self, tokens: np.ndarray) -> np.ndarray:
        states, _ = forward(self._model, **unpadded(tokens.tolist()))
        self._require_finite(states)
        return to_numpy(states[0])

    @torch.inference_mode()
    def _fit_logits(self, head: Any) -> tuple[float, np.ndarray]:
        """Finds the scale and offset for which logits = scale * (output of `head`) + offset.

        It refuses a model whose logits are not of this form. A hook replaces the head's output by
        known float32 values, so the fit is exact for a bfloat16 model too. Some of the values are
        large, so a soft cap is caught even if the model's own logits are too small to reach it.
        """
        inputs = unpadded(np.resize(self.tokens, len(_LOGIT_SIZES)).tolist())
        states, output = forward(self._model, with_logits=True, **inputs)
        shape = (1, len(_LOGIT_SIZES), head.out_features)
        if states is None or states.shape[:-1] != shape[:-1] or output.logits.shape != shape:
            raise self._not_affine()
        head_output = torch.nn.functional.linear(states, head.weight, head.bias)
        self._require_finite(head_output)
        self._require_finite(output.logits)

        values = np.random.default_rng(0).uniform(-1, 1, shape) * np.array(_LOGIT_SIZES)[:, None]
        known = torch.tensor(values, dtype=torch.float32, device=head_output.device)
        with head.register_forward_hook(lambda *_: known.clone()):
            logits = forward(self._model, with_logits=True, **inputs)[1].logits
        offset = logits[0, 0].float()
        scale = float(((logits - offset).double() * known).sum() / known.double().square().sum())

        tolerance = max(1e-4, 4 * torch.finfo(head_output.dtype).eps)
        for before, after in ((known, logits), (head_output, output.logits)):
            if not _same_logits(after, scale * before.float() + offset, tolerance):
                raise self._not_affine()
        return scale, to_numpy(offset)

    def looks_ahead(self) -> bool:
        """Whether later tokens change earlier states."""
        half = self._half
        states = self._plain(np.concatenate([self.tokens[:half], self._others[half:]]))
        return _distance(states[:half], self._states[:half]) > self._tolerance

    def batching_is_harmless(self) -> bool:
        """Whether sequences get the same states in an unpadded batch as alone, up to rounding."""
        tokens = np.stack([self.tokens, self._new_start])
        real = np.ones(tokens.shape, bool)
        found = unless_refused(lambda: last_states(self._model, tokens, real))
        if found is None:
            return False
        return _distance(found, np.stack([self._states, self._new_start_states])) <= self._tolerance

    def padding_is_harmless(self, masked: bool) -> bool:
        """Whether sequences get the same states in a right-padded batch as alone, up to rounding.

        For a `masked` language model, the ids in the padding must also have no effect at all.
        """
        rows = [self.tokens, self.tokens[: self._half + 1], self._others[: self._half // 2]]
        expected = [self._states, *map(self._plain, rows[1:])]
        tokens, real = pad_rows([row.tolist() for row in rows], len(self.tokens), left=False)
        found = unless_refused(lambda: last_states(self._model, tokens, real))
        if found is None:
            return False
        if masked:
            # Other ids in the padding change no rounding, so this shows the faintest leak. A causal
            # model has none to show, and its experts' rounding may depend on the whole batch.
            refilled = last_states(self._model, np.where(real, tokens, self._others), real)
            if not np.array_equal(found[real], refilled[real]):
                return False
        return all(
            _distance(row[: len(states)], states) <= self._tolerance
            for row, states in zip(found, expected, strict=True)
        )

    def cache_is_exact(self, mask_steps: bool) -> bool:
        """Whether decoding with the cache gives the same states as a full pass, up to rounding.

        The prompts differ in length. `mask_steps` says whether the steps get the padding mask too.
        """
        steps = min(_STEPS, self._half - 1)
        rows = [self.tokens, self._new_start]
        lengths = [len(self.tokens) - steps, 2]
        prompts = [row[:length].tolist() for row, length in zip(rows, lengths, strict=True)]
        following = np.stack([row[n : n + steps] for row, n in zip(rows, lengths, strict=True)], 1)

        def cached_states() -> np.ndarray:
            first, advance = start_cached(self._model, prompts, mask_steps)
            return np.stack([first, *map(advance, following)], 1)

        found = unless_refused(cached_states)
        if found is None:
            return False
        expected = [self._states, self._new_start_states]
        return all(
            _distance(row, states[length - 1 : length + steps]) <= self._tolerance
            for row, states, length in zip(found, expected, lengths, strict=True)
        )
