"""Keeps pickles from earlier releases loading: they name classes by modules that have moved."""

import importlib
import sys
from types import ModuleType

_MOVED = {
    "rpcfast._info": "rpcfast._config.worker_info",
    "rpcfast._options": "rpcfast._config.options",
    "rpcfast._group": "rpcfast._cluster",
    "rpcfast._group.founding": "rpcfast._cluster.bootstrap",
    "rpcfast._group.visiting": "rpcfast._cluster.monitor_client",
    "rpcfast._pools": "rpcfast._services",
    "rpcfast._pools.service_router": "rpcfast.errors",
    "rpcfast._rpc.failures": "rpcfast._serialize.exceptions",
}


class _Alias(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # tools that walk sys.modules ask for these
            raise AttributeError(name)
        return getattr(importlib.import_module(_MOVED[self.__name__]), name)


def install() -> None:
    sys.modules.update({old: _Alias(old) for old in _MOVED})
