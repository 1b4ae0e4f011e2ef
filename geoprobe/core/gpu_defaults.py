"""Defaults for JAX on a GPU, set through the environment before its backend starts.

They are the library's only global settings, and each yields to a value that the user has set.
`compiler_options` cannot carry them, since JAX refuses those in a function that runs under a
caller's `jit`, as `forward` may.
"""

import importlib.util
import os

XLA_FLAGS = {
    # Autotuning takes seconds for each shape of a product, and may pick other kernels in each run.
    "xla_gpu_autotune_level": "0",
    # cuBLAS needs neither autotuning nor compiling.
    "xla_gpu_enable_triton_gemm": "false",
    # Atomic additions in a scatter would make the result of a seed vary.
    "xla_gpu_exclude_nondeterministic_ops": "true",
}


def add_xla_flags(current: str) -> str:
    """Returns the value `current` of `XLA_FLAGS` with each default that it does not set.

    A value that names a file of flags is returned as it is.
    """
    if current.strip() and not current.lstrip().startswith("--"):
        return current
    defaults = [f"--{name}={value}" for name, value in XLA_FLAGS.items() if name not in current]
    return " ".join([current, *defaults]).strip()


def apply() -> None:
    """Sets the defaults in `os.environ`."""
    # JAX would reserve three quarters of a GPU, leaving torch no memory, and never use the rest.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names together
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.95")
    if importlib.util.find_spec("jax_plugins"):  # the namespace package of JAX's GPU backends
        os.environ["XLA_FLAGS"] = add_xla_flags(os.environ.get("XLA_FLAGS", ""))
