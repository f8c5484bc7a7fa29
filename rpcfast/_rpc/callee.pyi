from collections.abc import Callable
from typing import Any

from rpcfast._future import Future
from rpcfast._net.loop import Loop
from rpcfast._rpc.packing import Packer
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.seams import Service

class Callee:
    served: int
    failed: int
    def __init__(
        self,
        loop: Loop,
        packer: Packer,
        services: dict[int, Service],
        run_coroutine: Callable[[Any], Future[Any]],
    ) -> None: ...
    def in_progress(self, peer: Peer) -> list[tuple[str, float, str]]: ...
