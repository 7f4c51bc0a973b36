"""Fork safety. A child has only the thread that forked, and must not wait for ever on a lock that another held.

Nothing is done before a fork, so the parent never waits. The child renews its locks, and refuses to use whatever
another thread left half changed.
"""

import functools
import importlib._bootstrap
import sys
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, NoReturn, cast
from weakref import WeakKeyDictionary

from nspeed.errors import Error
from nspeed.utils.platform.processes import in_forked_children

_handlers: WeakKeyDictionary[object, Callable[[Any], object]] = WeakKeyDictionary()


def fork_error(cause: str, way_on: str = "Load the model again in the child") -> Error:
    return Error(f"This process was forked {cause}. {way_on}, or start children with multiprocessing's spawn method.")


def after_fork(method: Callable[[], object]) -> None:
    """Call an object's method in each forked child, for as long as the object lives."""
    bound = cast(MethodType, method)
    _handlers[bound.__self__] = bound.__func__


def is_orphaned(lock: "threading.Lock | threading.RLock") -> bool:
    """In a new child, whether a thread that is gone holds the lock."""
    if lock.acquire(blocking=False):
        lock.release()
        return False
    return True


def _renew_property_locks() -> None:
    """Python 3.11 computes a cached_property under one lock for all objects of its class."""
    modules = [module for name, module in list(sys.modules.items()) if module and name.startswith("nspeed.")]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    for member in (member for one in classes for member in vars(one).values()):
        if isinstance(member, functools.cached_property):
            vars(member)["lock"] = threading.RLock()


def _refuse_orphaned_imports() -> None:
    """Libraries are imported on first use. Python would wait for the thread that began, and has no public way out."""

    def refuse(name: str) -> NoReturn:
        raise fork_error(f"while another thread was importing {name}", "Fork before the first call or after it")

    for name, reference in list(vars(importlib._bootstrap)["_module_locks"].items()):
        if (lock := reference()) and lock.owner not in (None, threading.get_ident()):
            lock.acquire = functools.partial(refuse, name)


def _in_child() -> None:
    for owner, handler in list(_handlers.items()):
        handler(owner)
    if sys.version_info < (3, 12):
        _renew_property_locks()
    _refuse_orphaned_imports()


in_forked_children(_in_child)
