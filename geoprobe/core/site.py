"""A place inside a model, as the finders and the scores see it: patches in, outputs out."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from geoprobe.core.arrays import MASKED
from geoprobe.core.patch import Edit, Patch, one_token_each
from geoprobe.core.place import Place


class Outputs(NamedTuple):
    """What the model gives after some contexts, one a row."""

    words: Any  # the scored words' log probabilities, up to a constant in each row
    final: Any  # the final state, whose logits' log normaliser is that constant


Rerun = Callable[[Array], tuple[Outputs, Callable[[Outputs], Array]]]
"""Runs the model on from new states at some sites.

It returns the outputs, and a pullback that maps their gradient to the states' gradient.
"""


class Odds(NamedTuple):
    """The two sets of scored words whose log odds are taken, in each of n runs.

    Both arrays are boolean masks of shape (n, words).
    """

    wanted: Any
    against: Any

    def take(self, rows: Any) -> "Odds":
        """The word sets of the runs `rows` alone."""
        return Odds(self.wanted[rows], self.against[rows])


class Readout(Protocol):
    """The part of the network after a site, which runs on a fixed set of contexts.

    `Remainder` documents the members.
    """

    @property
    def unembed(self) -> Callable[[Any], Array]: ...

    @property
    def unchanged(self) -> Outputs: ...

    @property
    def baseline(self) -> Any: ...

    def states(self, place: Place, contexts: np.ndarray, positions: np.ndarray) -> np.ndarray: ...

    def gather_states(self, place: Place, contexts: np.ndarray, positions: np.ndarray) -> Array: ...

    def run(self, contexts: np.ndarray, patches: Sequence[Patch]) -> Outputs: ...

    def run_on_device(self, contexts: np.ndarray, patches: Sequence[Patch]) -> Any: ...

    def reruns(
        self, place: Place, contexts: np.ndarray, positions: np.ndarray
    ) -> Iterator[Rerun]: ...

    def gradients(
        self, contexts: np.ndarray, patches: Sequence[Patch], odds: Odds
    ) -> list[Edit]: ...


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Site:
    """Where states are read and swapped: one place in the model, at one token of each context.

    Attributes:
        contexts: (n,): the contexts' numbers in the readout.
        positions: (n,); negative where a context has no such site.
        concept: (values, words): which scored words the information scores count, by value.
    """

    readout: Readout
    place: Place
    contexts: np.ndarray
    positions: np.ndarray
    concept: np.ndarray

    @functools.cached_property
    def states(self) -> np.ndarray:
        """(n, d): the contexts' own states at the site."""
        return self.readout.states(self.place, self.contexts, self.positions)

    @functools.cached_property
    def device_states(self) -> Float[Array, "n d"]:
        """`states`, gathered on the device."""
        return self.readout.gather_states(self.place, self.contexts, self.positions)

    @property
    def unchanged_words(self) -> np.ndarray:
        """The `words` of `unchanged`."""
        return self.readout.baseline.words[self.contexts]

    @property
    def unchanged(self) -> Outputs:
        """The model's outputs after the site's contexts, with no state swapped."""
        return Outputs(*(array[self.contexts] for array in self.readout.unchanged))

    def take(self, rows: np.ndarray) -> "Site":
        """Restricts the site to the contexts `rows`, which may repeat."""
        return dataclasses.replace(
            self, contexts=self.contexts[rows], positions=self.positions[rows]
        )

    def gradients(self, odds: Odds) -> np.ndarray:
        """(n, d): the gradient of each context's log odds with respect to its state."""
        unmoved = Edit(shift=np.zeros_like(self.states[:1]))
        patch = one_token_each(self.place, self.positions, unmoved)
        return np.asarray(self.readout.gradients(self.contexts, [patch], odds)[0].shift)


def run_swaps(requests: Sequence[tuple[Site, np.ndarray]]) -> list[Outputs]:
    """Runs the model with new states in place of the real ones, and returns each request's outputs.

    A request is a site of n contexts and k new states for each, (n, k, d). Its outputs have the
    shape (n, k, ...).

    The sites must share a readout and a place. Running them together fills the batches.
    """
    if not requests:
        return []
    contexts = np.concatenate([site.contexts.repeat(new.shape[1]) for site, new in requests])
    positions = np.concatenate([site.positions.repeat(new.shape[1]) for site, new in requests])
    states = np.concatenate([new.reshape(-1, new.shape[2]) for _, new in requests])
    site = requests[0][0]
    found = site.readout.run(contexts, [one_token_each(site.place, positions, Edit(states))])
    ends = np.cumsum([new.shape[0] * new.shape[1] for _, new in requests])[:-1]
    split_fields = [np.split(array, ends) for array in found]
    outputs = []
    for (_, new), *parts in zip(requests, *split_fields, strict=True):
        outputs.append(Outputs(*(part.reshape(*new.shape[:2], part.shape[1]) for part in parts)))
    return outputs


def log_total(words: Float[Array, "*rows words"], among: Bool[Array, "*#rows words"]) -> Array:
    """The log of the total probability of the words that `among` marks, from log probabilities."""
    return jax.nn.logsumexp(jnp.where(among, words, MASKED), axis=-1)


@jax.jit
def by_group(
    words: Float[Array, "n words"], groups: Bool[Array, "groups words"]
) -> Float[Array, "n groups"]:
    """The log of the total probability of each group of words, from log probabilities."""
    return log_total(words[:, None], groups[None])


@jax.jit
def log_odds(words: Float[Array, "n words"], odds: Odds) -> Float[Array, " n"]:
    """log p(wanted) − log p(against) in each run."""
    return log_total(words, odds.wanted) - log_total(words, odds.against)
