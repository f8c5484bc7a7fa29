from contextlib import AbstractContextManager
from typing import Any, final

from rpcfast._autograd.contexts import Context

ANCHOR: Any
grad_lock: AbstractContextManager[Any]

def running_pass() -> Any: ...
def reduce_sent(context: Context, tensor: Any, payload: Any, records: bool) -> Any: ...
def reduce_unconnected(tensor: Any, context_ids: tuple[int, ...]) -> Any: ...

@final
class LeafGradients:
    left_alone: set[int]
    def __init__(self, context: Context) -> None: ...
