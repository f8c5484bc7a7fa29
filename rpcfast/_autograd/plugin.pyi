from typing import Any, final

from rpcfast._autograd.contexts import Context, Contexts
from rpcfast._rpc.agent import Agent
from rpcfast._rpc.packing import Payload
from rpcfast._rpc.plugins import Plugin

@final
class Scope:
    def __init__(self, context: Context, records_reply: bool = True) -> None: ...
    def __call__(self, tensor: Any, payload: Payload) -> Any: ...

def current_context() -> Context | None: ...

@final
class AutogradPlugin(Plugin):
    contexts: Contexts
    def __init__(self, agent: Agent) -> None: ...
    def backward(self, context_id: int, roots: Any, retain_graph: bool) -> None: ...
