"""Watches the calls of a torch module's method.

torch's own hooks miss `generate`, and any direct call of `forward`, such as PEFT makes. So the
module gets an attribute of the method's name, which it loses again when the last watcher leaves.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

Watcher = Callable[[tuple, dict[str, Any]], contextlib.AbstractContextManager[None]]
"""Given a call's arguments and options, gives the context in which the call runs."""

_LOCK = threading.Lock()


class _StandIn:
    """Replaces a module's method, and calls it inside the contexts of all its watchers.

    The watchers share one stand-in, since they may leave in any order.
    """

    def __init__(self, module: Any, name: str) -> None:
        self.watchers: list[Watcher] = []
        self._module, self._name = module, name
        self._method = getattr(module, name)
        self._replaced = vars(module).get(name)
        self._thread = threading.local()
        self._hook = module.register_forward_pre_hook(self._note_replica)
        functools.update_wrapper(self, self._method, updated=())
        setattr(module, name, self)

    def _note_replica(self, module: Any, _arguments: tuple) -> None:
        """Makes a replica run on its own weights; `DataParallel` copies the stand-in to each."""
        if module is not self._module and self._name == "forward":
            self._thread.replica_method = functools.partial(type(module).forward, module)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        method = vars(self._thread).pop("replica_method", self._method)
        with contextlib.ExitStack() as stack:
            for watcher in list(self.watchers):
                stack.enter_context(watcher(arguments, options))
            return method(*arguments, **options)

    def remove(self) -> None:
        """Restores the method. If the user has wrapped it since, the stand-in stays, idle."""
        self._hook.remove()
        if vars(self._module).get(self._name) is not self:
            return
        if self._replaced is None:
            delattr(self._module, self._name)
        else:
            setattr(self._module, self._name, self._replaced)


@contextlib.contextmanager
def watching(module: Any, name: str, watcher: Watcher) -> Iterator[None]:
    """Inside the block, each call of the module's method `name` runs inside `watcher`."""
    with _LOCK:
        stand_in = getattr(module, name)
        if not isinstance(stand_in, _StandIn):
            stand_in = _StandIn(module, name)
        stand_in.watchers.append(watcher)
    try:
        yield
    finally:
        with _LOCK:
            stand_in.watchers.remove(watcher)
            if not stand_in.watchers:
                stand_in.remove()
