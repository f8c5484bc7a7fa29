"""Sends what `multiprocessing` lets a child inherit: pipes, sockets, locks, queues, shared values.

Their own reducers do the work. Those ask the process that is being started to take their
descriptors, so this poses as one, and the descriptors then travel as attachments.
"""

import os
import socket
import weakref
from typing import Any

from rpcfast._serialize.exceptions import Reduction
from rpcfast._share.descriptors import Descriptor

_MODULES = {
    f"multiprocessing.{name}"
    for name in ("connection", "heap", "queues", "sharedctypes", "synchronize")
}
# A thousand queued tasks that name one pipe need only one duplicate of it.
_duplicates: weakref.WeakValueDictionary[Any, Descriptor] = weakref.WeakValueDictionary()


def may_be_inherited(cls: type) -> bool:
    modules = {str(getattr(base, "__module__", "")) for base in cls.__mro__}
    return cls is socket.socket or "_ctypes" in modules or bool(modules & _MODULES)


def is_inherited(value: object) -> bool:
    """Of the objects of `ctypes`, only those that lie in `multiprocessing`'s heap are."""
    is_ctypes = any(base.__module__ == "_ctypes" for base in type(value).__mro__)
    return hasattr(value, "_wrapper") if is_ctypes else may_be_inherited(type(value))


def reduce_inherited(value: Any, _payload: object) -> Any:
    return reduce_for_child(value) if is_inherited(value) else NotImplemented


def reduce_for_child(value: Any) -> Any:
    from multiprocessing import context, reduction

    if getattr(getattr(value, "_semlock", None), "name", "") is None:
        raise TypeError(
            "A lock, queue or shared value for forked processes cannot be sent to another. Make "
            "it with multiprocessing.get_context('spawn'), or with a Manager."
        )
    reducers = reduction.ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    reducer = next(filter(None, map(reducers.get, type(value).__mro__)), None)
    earlier = context.get_spawning_popen()
    context.set_spawning_popen(_Child())  # type: ignore[arg-type]
    try:
        reduced = value.__reduce_ex__(2) if reducer is None else reducer(value)
    finally:
        context.set_spawning_popen(earlier)
    # Its semaphore or its place in the heap goes with it, so it must last until it has been loaded.
    if (anchor := _duplicates.get(id(value))) is None:
        anchor = _duplicates[id(value)] = Descriptor(None)
        anchor.keeps = value
    return _second, (anchor, Reduction(reduced))


def _second(_anchor: Descriptor, value: Any) -> Any:
    return value


class _Child:
    def duplicate_for_child(self, number: int) -> int:
        return number

    def DupFd(self, number: int) -> Descriptor:
        status = os.fstat(number)
        key = number, status.st_dev, status.st_ino
        if (duplicate := _duplicates.get(key)) is None:
            duplicate = _duplicates[key] = Descriptor(os.dup(number))
        return duplicate
