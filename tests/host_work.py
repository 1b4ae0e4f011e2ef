"""Records the calls in which geoprobe has NumPy or SciPy compute on an array of a given width.

An operator on a plain `ndarray` cannot be intercepted. So every array of that width which
`np.asarray`, `np.array` or `jax.device_get` returns is viewed as a subclass that reports its use.
"""

import contextlib
import functools
import inspect
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.linalg

import geoprobe

_PACKAGE = Path(geoprobe.__file__).parent
_DATA_MOVEMENT = {
    *("array_split", "atleast_1d", "atleast_2d", "broadcast_to", "column_stack", "concatenate"),
    *("copy", "copyto", "delete", "empty_like", "expand_dims", "hstack", "insert", "moveaxis"),
    *("ndim", "pad", "ravel", "repeat", "reshape", "resize", "result_type", "shape", "size"),
    *("split", "squeeze", "stack", "swapaxes", "take", "tile", "transpose", "vstack", "zeros_like"),
}
_INPUT_VALIDATION = {"core/checks.py:as_floats", "core/subspace.py:as_subspace"}
"""These refuse a user's NaN or malformed subspace, and no result derives from what they compute."""


def _find_caller():
    """Returns "file:function" of the innermost frame of geoprobe or of a test; None under JAX."""
    frame = inspect.currentframe()
    while frame := frame.f_back:
        path = Path(frame.f_code.co_filename)
        if path.is_relative_to(_PACKAGE):
            return f"{path.relative_to(_PACKAGE).as_posix()}:{frame.f_code.co_name}"
        if path.name.startswith("test_"):
            return f"{path.name}:{frame.f_code.co_name}"
        if "jax" in path.parts:
            return None
    return None


@contextlib.contextmanager
def record_host_work(width):
    """Yields a set that collects "file:function operation" for each computation in the block."""
    operations = set()

    def has_width(value):
        return isinstance(value, np.ndarray | jax.Array) and width in value.shape

    def record(name, arguments):
        if name not in _DATA_MOVEMENT and any(map(has_width, jax.tree.leaves(arguments))):
            caller = _find_caller()
            if caller and caller not in _INPUT_VALIDATION:
                operations.add(f"{caller} {name}")

    def watch_one(value):
        is_plain = type(value) is np.ndarray and value.dtype.kind == "f"
        return value.view(WatchedArray) if is_plain and has_width(value) else value

    def unwatch(value):
        if type(value) in (list, tuple):
            return type(value)(map(unwatch, value))
        return value.view(np.ndarray) if isinstance(value, WatchedArray) else value

    def call(name, function, arguments, options):
        record(name, arguments)
        result = function(*unwatch(arguments), **{k: unwatch(v) for k, v in options.items()})
        return type(result)(map(watch_one, result)) if type(result) is list else watch_one(result)

    def intercept_function(self, function, types, arguments, options):
        return call(function.__name__, function._implementation, arguments, options)

    class WatchedArray(np.ndarray):
        __array_function__ = intercept_function

        def __array_ufunc__(self, ufunc, method, *arguments, **options):
            return call(ufunc.__name__, getattr(ufunc, method), arguments, options)

    def watch_result(function):
        @functools.wraps(function)
        def wrapper(*arguments, **options):
            result = function(*arguments, **options)
            if not _find_caller():
                return result
            return jax.tree.map(watch_one, result)

        return wrapper

    def watch_call(name, function):
        return lambda *arguments, **options: call(name, function, arguments, options)

    with pytest.MonkeyPatch.context() as patch:
        for module, name in ((np, "asarray"), (np, "array"), (jax, "device_get")):
            patch.setattr(module, name, watch_result(getattr(module, name)))
        for module in (np.linalg, scipy.linalg):
            for name in module.__all__:
                if inspect.isroutine(function := getattr(module, name)):
                    patch.setattr(module, name, watch_call(name, function))
        device_array_type = type(jax.device_put(0))
        patch.setattr(device_array_type, "__array_function__", intercept_function, raising=False)
        yield operations
