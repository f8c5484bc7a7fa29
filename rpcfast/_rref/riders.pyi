from typing import Any

from rpcfast._rpc.seams import Rider
from rpcfast._rref.registry import Registry

FETCH: int
APPLY: int

def asking(registry: Registry, pinned: object, data: tuple[Any, Any, Any]) -> Rider: ...
def serving(registry: Registry, data: Any) -> Rider: ...
