"""Backpropagation through a chain of compiled steps that Python calls one by one.

`jax.vjp` around such a chain traces every call anew, which costs far more than a small step does.
Here both halves of each step's derivative are compiled once.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Pullback:
    """A step's pullback without its fixed arrays, which `jit` would copy if they were results."""

    computed: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    fixed_at: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})


@jax.jit
def _pull(pullback: _Pullback, fixed: Any, cotangent: Any) -> Any:
    leaves = jax.tree.leaves(fixed)
    computed = iter(pullback.computed)
    arrays = [next(computed) if at is None else leaves[at] for at in pullback.fixed_at]
    return pullback.structure.unflatten(arrays)(cotangent)


class Step:
    """A compiled `function(fixed, *inputs)`, with a compiled derivative with respect to `inputs`.

    `fixed` holds arrays, such as the weights, that are never differentiated.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        def forward(fixed: Any, *inputs: Any) -> tuple[Any, _Pullback]:
            result, pullback = jax.vjp(functools.partial(function, fixed), *inputs)
            arrays, structure = jax.tree.flatten(pullback)
            places = {id(leaf): at for at, leaf in enumerate(jax.tree.leaves(fixed))}
            computed = [array for array in arrays if id(array) not in places]
            return result, _Pullback(computed, structure, tuple(places.get(id(a)) for a in arrays))

        self._plain = jax.jit(function)
        self._forward = jax.jit(forward)

    def __call__(self, fixed: Any, *inputs: Any) -> Any:
        return self._plain(fixed, *inputs)

    def vjp(self, fixed: Any, *inputs: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
        """Returns the result and its pullback to `inputs`, as `jax.vjp` does."""
        result, pullback = self._forward(fixed, *inputs)
        return result, functools.partial(_pull, pullback, fixed)
