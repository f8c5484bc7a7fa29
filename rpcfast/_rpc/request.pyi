from rpcfast._rpc.continuation import CalleeState

class RequestTable(CalleeState):
    served: int
    failed: int
