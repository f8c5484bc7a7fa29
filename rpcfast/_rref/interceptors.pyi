from typing import Any

from rpcfast._rpc.plugins import Interceptor
from rpcfast._rref.registry import Registry

FETCH: int
APPLY: int

def asking(registry: Registry, pinned: object, data: tuple[Any, Any, Any]) -> Interceptor: ...
def serving(registry: Registry, data: Any) -> Interceptor: ...
