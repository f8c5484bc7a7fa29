from rpcfast._rpc.caller import rpc_async as rpc_async
from rpcfast._rpc.caller import rpc_sync as rpc_sync
