"""Low-rank edits of the matrices that write to the residual stream."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from geoprobe.core.arrays import matmul
from geoprobe.core.place import Place
from geoprobe.core.subspace import Subspace

type Product = Callable[[Any, Any], Any]


class LowRankUpdate(NamedTuple):
    """A LoRA: it adds `read @ write.T` to a matrix of shape (inputs, d).

    Attributes:
        read: (inputs, rank).
        write: (d, rank).
    """

    read: Any
    write: Any

    def compute_output(self, inputs: Any, product: Product = matmul) -> Any:
        """Returns what the update adds to the matrix's output for `inputs` (..., inputs)."""
        return product(product(inputs, self.read), self.write.T)


class WeightEdit(NamedTuple):
    """An edit of some weight matrices, each keyed by the place of its output. Biases stay.

    Attributes:
        subspaces: For some matrices, a subspace to remove from the output. Centers play no part.
        dose: The strength: the fraction of each subspace that is removed, and each update's factor.
        updates: For other matrices, a low-rank update to add.
    """

    subspaces: Mapping[Place, Subspace]
    dose: float
    updates: Mapping[Place, LowRankUpdate] = {}

    @property
    def changes(self) -> dict[Place, Subspace | LowRankUpdate]:
        """The subspace or the update of each edited matrix."""
        return {**self.subspaces, **self.updates}

    @property
    def rank(self) -> int:
        """The largest rank of any matrix's change; 0 without any."""
        return max((change.write.shape[1] for change in self.changes.values()), default=0)


class StoredMatrix(NamedTuple):
    """Where a checkpoint and torch keep a matrix that writes to the stream.

    Attributes:
        tensors: Its names in the checkpoint. A mixture of experts may have one for each expert.
        dtype: The type of those tensors.
        outputs_first: Whether they are stored as (outputs, inputs).
        block: The name of its block in a transformers model.
        module: The name of its module within that block.
        in_experts: Whether it stands for the last matrices of all experts of a mixture.
    """

    tensors: list[str]
    dtype: str
    outputs_first: bool
    block: str
    module: str
    in_experts: bool = False


def to_update(
    matrix: Any, change: Subspace | LowRankUpdate, dose: float, product: Product = matmul
) -> LowRankUpdate:
    """Returns the update by which `change` at strength `dose` edits `matrix` (..., inputs, d)."""
    if isinstance(change, LowRankUpdate):
        return LowRankUpdate(change.read, dose * change.write)
    return LowRankUpdate(product(matrix, change.read), -dose * change.write)


def edit_matrix(
    matrix: Any, change: Subspace | LowRankUpdate, dose: float, product: Product = matmul
) -> Any:
    """Returns `matrix` (..., inputs, d) with `change` applied at strength `dose`."""
    update = to_update(matrix, change, dose, product)
    return matrix + product(update.read, update.write.T)
