"""Matrix products in the weights' type, summed in float32, forwards and backwards."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.custom_derivatives import SymbolicZero

from geoprobe.core.arrays import matmul


@jax.custom_jvp
def _narrow_product(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def _narrow_derivative(operands: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """The JVP of `_narrow_product`, with its products in the operands' narrow type.

    JAX's own rule would widen the weights to float32 in the backward pass.
    """
    left, right = operands
    by_left, by_right = tangents
    pairs = [(by_left, right), (left, by_right)]
    terms = [
        jnp.matmul(first, second).astype(jnp.float32)
        for first, second in pairs
        if type(first) is not SymbolicZero and type(second) is not SymbolicZero
    ]
    return _narrow_product(left, right), sum(terms[1:], terms[0])


_narrow_product.defjvp(_narrow_derivative, symbolic_zeros=True)


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """The matrix product, with `left` cast to the type of `right` and the sums in float32."""
    left = left.astype(right.dtype)
    return matmul(left, right) if right.dtype == jnp.float32 else _narrow_product(left, right)


def _as_dot_general(inputs: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    return product(inputs, kernel)


def linear(inputs: int, outputs: int, dtype: Any, rngs: nnx.Rngs, bias: bool = False) -> nnx.Linear:
    """A linear layer for arrays (tokens, inputs), with weights in `dtype` and sums in float32."""
    options: Any = {"dtype": dtype, "param_dtype": dtype, "dot_general": _as_dot_general}
    return nnx.Linear(inputs, outputs, use_bias=bias, rngs=rngs, **options)
