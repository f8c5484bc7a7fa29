from typing import Any

from rpcfast._autograd.contexts import Context

ANCHOR: Any

def running_pass() -> Any: ...
def reduce_sent(context: Context, tensor: Any, payload: Any, records: bool) -> Any: ...
