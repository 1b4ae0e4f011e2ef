"""The read directions that disturb given states least, for given write directions.

With S the states' second moment, read = S⁻¹ write (writeᵀ S⁻¹ write)⁻¹ minimises the mean square
of the coordinates subject to readᵀ write = I. That is LEACE's projection (Belrose et al. 2023),
here with uncentred moments, since an edit of a matrix has no center.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from geoprobe.core.arrays import matmul
from geoprobe.core.subspace import Subspace


@jax.jit
def build_dual_subspace(read: Float[Array, "d rank"], write: Float[Array, "d rank"]) -> Subspace:
    """Returns the subspace at center 0 that writes along `write` and reads in the span of `read`.

    The columns of `read` are recombined so that `read.T @ write` is the identity, and those of
    `write` are scaled to length 1. A zero column of `write` is zero in both.
    """
    read = matmul(read, jnp.linalg.pinv(matmul(write.T, read)))
    lengths = jnp.linalg.norm(write, axis=0, keepdims=True)
    return Subspace(read * lengths, write / jnp.maximum(lengths, 1e-30), jnp.zeros(len(read)))


class SecondMoment(NamedTuple):
    """A regularised second moment S = rowsᵀ rows + ridge · I, from `factor_second_moment`.

    Attributes:
        factor: With at least d rows, the triangular (d, d) R with Rᵀ R = S. With n < d rows, the
            (d, n) Q with ridge · S⁻¹ = I − Q Qᵀ.
    """

    factor: Array
    ridge: Array

    def solve(self, vectors: Float[Array, "d k"]) -> Float[Array, "d k"]:
        """Returns S⁻¹ times the columns of `vectors`."""
        if self.factor.shape[1] == len(vectors):
            return jax.scipy.linalg.cho_solve((self.factor, False), vectors)
        return (vectors - matmul(self.factor, matmul(self.factor.T, vectors))) / self.ridge


@jax.jit
def factor_second_moment(rows: Float[Array, "n d"], ridge: Array | float) -> SecondMoment:
    """Factors S by a QR decomposition along the shorter axis of `rows`.

    A Gram matrix would square the condition number, which float32 cannot hold where one token's
    state is a thousand times as long as the others.
    """
    ridge = jnp.maximum(ridge, 1e-12)
    row_count, width = rows.shape
    penalty = jnp.sqrt(ridge) * jnp.eye(min(row_count, width))
    if row_count >= width:
        return SecondMoment(jnp.linalg.qr(jnp.vstack([rows, penalty]), mode="r"), ridge)
    return SecondMoment(jnp.linalg.qr(jnp.vstack([rows.T, penalty]))[0][:width], ridge)
