from typing import Any

from rpcfast._grad.contexts import Context, Contexts
from rpcfast._rpc.agent import Agent
from rpcfast._rpc.packing import Parcel
from rpcfast._rpc.seams import Service

class Scope:
    def __init__(self, context: Context, records_reply: bool = True) -> None: ...
    def __call__(self, tensor: Any, parcel: Parcel) -> Any: ...

def current_context() -> Context | None: ...

class AutogradService(Service):
    contexts: Contexts
    def __init__(self, agent: Agent) -> None: ...
