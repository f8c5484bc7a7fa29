from typing import Any

from rpcfast._autograd.contexts import Context

def backward(context: Context, roots: list[Any], retain_graph: bool) -> None: ...
