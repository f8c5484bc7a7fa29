"""Knows this process's DistributedDataParallel modules, whose parameters need special care.

DDP averages what it finds in `.grad`, through hooks that Python cannot see. torch keeps no list of
these modules, so the first question starts one: those that exist are found on the heap, and the two
ways of making another are wrapped until shutdown.
"""

import functools
import gc
import threading
import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from rpcfast._torch.internals import is_initialized_module

_lock = threading.RLock()
_modules: weakref.WeakSet[Any] = weakref.WeakSet()
_wrappers: dict[str, Any] = {}
_is_complete = False


def _enrol(module: Any) -> None:
    with _lock:
        _modules.add(module)


def _enrol_after(name: str) -> None:
    original = getattr(DistributedDataParallel, name)

    @functools.wraps(original)
    def enrolling(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _enrol(self)

    setattr(DistributedDataParallel, name, enrolling)
    _wrappers[name] = enrolling


def _start_listing() -> None:
    global _is_complete
    with _lock:
        if _wrappers:
            return
        _enrol_after("__init__")
        _enrol_after("__setstate__")
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            for each in gc.get_objects():
                if issubclass(type(each), DistributedDataParallel):
                    _enrol(each)
        _is_complete = True


def stop_listing() -> None:
    global _is_complete
    with _lock:
        _is_complete = False
        while _wrappers:
            name, wrapper = _wrappers.popitem()
            if getattr(DistributedDataParallel, name) is wrapper:  # or another library is on top
                setattr(DistributedDataParallel, name, wrapper.__wrapped__)


def any_replicas() -> bool:
    if not _is_complete:
        _start_listing()
    return bool(_modules)


def replicated_parameters() -> dict[int, list[Any]]:
    """For the id of each parameter under DDP, all the parameters that are averaged with it."""
    if not any_replicas():
        return {}
    with _lock:
        modules = [module for module in _modules if is_initialized_module(module)]
    families = [[p for p in module.parameters() if p.requires_grad] for module in modules]
    return {id(parameter): family for family in families for parameter in family}
