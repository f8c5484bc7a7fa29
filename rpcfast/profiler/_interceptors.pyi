from typing import final

from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import Plugin
from rpcfast.profiler._sinks import Store

@final
class ProfilePlugin(Plugin):
    def __init__(self, own_name: str) -> None: ...

def close_with_unfinished(sink: Store, arrived_after: float = 0.0) -> None: ...
def add_earlier_request(
    sink: Store, name: str, peer: Peer, start: int, thread: int | None
) -> None: ...
