"""Adds up the arrays, tensors and byte strings that a worker's RRefs keep alive.

It follows references as the collector does, so it runs no property or iterator of the user's, and
values may change meanwhile. Memory that several values share counts once.
"""

import array
import collections
import gc
import logging
import sys
import threading
import time
import types
from typing import Any

from rpcfast._monitor.tuning import LARGEST_MAKERS, SIZING_SECONDS

# These lead to the whole process, and belong to no one value.
_SHARED = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.FrameType,
    logging.Logger,
    threading.Thread,
)
_SCALARS = {type(None), bool, int, float, complex, str}


def measure(owned: list[tuple[Any, str]]) -> dict[str, Any]:
    """The bytes of (value, maker) pairs: in all, and for the functions that made the most."""
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", ())
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    sizes: collections.Counter[str] = collections.Counter()
    seen: dict[Any, Any] = {}  # it holds each object, so that no id is used twice
    # Breadth first, so that one vast value cannot use up the time before the others' turn.
    queue = collections.deque((iter([value]), maker) for value, maker in owned)
    deadline = time.thread_time() + SIZING_SECONDS
    while queue and time.thread_time() < deadline:
        values, maker = queue.popleft()
        for count, value in enumerate(values):
            kind = type(value)
            if kind not in _SCALARS and id(value) not in seen:
                seen[id(value)] = value
                if issubclass(kind, ndarray):
                    if issubclass(type(value.base), ndarray):
                        queue.append((iter([value.base]), maker))
                    else:
                        sizes[maker] += value.nbytes
                elif issubclass(kind, tensor):
                    for key, size in _storages(value):
                        sizes[maker] += 0 if key in seen else size
                        seen[key] = None
                elif issubclass(kind, bytes | bytearray | array.array):
                    sizes[maker] += len(value) * getattr(value, "itemsize", 1)
                elif not issubclass(kind, _SHARED) and not _is_ours(kind):
                    queue.append((iter(gc.get_referents(value)), maker))
            if count == 1000:
                queue.append((values, maker))
                break
    counts = collections.Counter(maker for _, maker in owned)
    largest = sorted(counts, key=lambda maker: (-sizes[maker], -counts[maker]))[:LARGEST_MAKERS]
    return {
        "owned_rref_bytes": sum(sizes.values()),
        "owned_rref_bytes_complete": not queue,
        "largest_rrefs": [
            {"function": maker, "count": counts[maker], "bytes": sizes[maker]} for maker in largest
        ],
    }


def _is_ours(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] == "rpcfast"


def _storages(tensor: Any) -> list[tuple[Any, int]]:
    try:
        if tensor.is_meta:
            return []
        if tensor.is_sparse:
            return _storages(tensor._indices()) + _storages(tensor._values())
        storage = tensor.untyped_storage()
        return [((str(storage.device), storage.data_ptr()), storage.nbytes())]
    except (RuntimeError, NotImplementedError, ValueError):  # a layout or subclass with no storage
        return []
