from rpcfast._rpc.continuation import CalleeState
from rpcfast._rpc.plugins import Plugin

class RequestTable(CalleeState):
    plugins: tuple[Plugin, ...]
    served: int
    failed: int
