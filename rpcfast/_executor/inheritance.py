"""Lets an initializer have multiprocessing's locks, queues, pipes and shared values.

Those can reach a process only as it starts. So they are taken out of `initargs`, and a placeholder
loads as each one there.
"""

import pickle
from collections.abc import Iterable
from multiprocessing import context, reduction
from typing import Any, NamedTuple

_MODULES = {
    f"multiprocessing.{name}" for name in ("connection", "queues", "sharedctypes", "synchronize")
}
_received: list[Any] = []


class _Placeholder(NamedTuple):
    position: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self.position,)


def _find(position: int) -> Any:
    return _received[position]


class _Descriptor(NamedTuple):
    number: int

    def detach(self) -> int:
        return self.number


class _Start:
    """What multiprocessing's reducers ask of the process that is being started."""

    DupFd = _Descriptor

    def __init__(self) -> None:
        self.descriptors: list[int] = []

    def duplicate_for_child(self, descriptor: int) -> int:
        self.descriptors.append(descriptor)
        return descriptor


def _needs_inheriting(value: object) -> bool:
    modules = {base.__module__ for base in type(value).__mro__}
    return bool(modules & _MODULES) or ("_ctypes" in modules and hasattr(value, "_wrapper"))


def extract(initargs: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """The arguments with placeholders, and the objects that those stand for."""
    arguments = list(initargs)
    objects: list[Any] = []
    for index, value in enumerate(arguments):
        if _needs_inheriting(value):
            arguments[index] = _Placeholder(len(objects))
            objects.append(value)
    try:
        pack(objects)
    except RuntimeError as error:
        raise ValueError(
            "An Executor's processes are not forked, so make the locks, queues and shared values "
            "in initargs with multiprocessing.get_context('spawn'), or with a Manager."
        ) from error
    return arguments, objects


def pack(objects: list[Any]) -> tuple[bytes, list[int]]:
    """What a new process passes to `receive`, and the descriptors that it must inherit."""
    start = _Start()
    context.set_spawning_popen(start)  # type: ignore[arg-type]
    try:
        return bytes(reduction.ForkingPickler.dumps(objects)), start.descriptors
    finally:
        context.set_spawning_popen(None)


def receive(data: bytes) -> None:
    _received[:] = pickle.loads(data)
