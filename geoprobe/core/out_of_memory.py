"""Tells running out of memory from an error that says something about the model."""

import re

# Only some allocators raise a class of their own. torch's for the CPU raises a RuntimeError.
_MESSAGES = re.compile(
    "out of memory|not enough memory|can(no|')t allocate memory|bad_alloc|ALLOC_FAILED",
    re.IGNORECASE,
)
ADVICE = (
    'The memory ran out. --dtype bfloat16 (dtype="bfloat16") halves what the weights take, and '
    "--shard splits them over several devices; shorter texts need less too."
)


def is_out_of_memory(error: Exception) -> bool:
    """Whether the error comes of a lack of memory, in JAX or in torch. It does not import torch."""
    has_its_class = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return has_its_class or bool(_MESSAGES.search(str(error)))


def raise_if_out_of_memory(error: Exception) -> None:
    """Raises `error` again if it comes of a lack of memory."""
    if is_out_of_memory(error):
        raise error
