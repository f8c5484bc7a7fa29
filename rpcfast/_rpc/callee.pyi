from collections.abc import Callable
from typing import Any

from rpcfast._rpc.packing import Packer
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import Plugin
from rpcfast._runtime.future import Future
from rpcfast._transport.loop import Loop

BUCKET_SECONDS: tuple[float, ...]

class Callee:
    served: int
    failed: int
    def __init__(
        self,
        loop: Loop,
        packer: Packer,
        plugins: dict[int, Plugin],
        run_coroutine: Callable[[Any], Future[Any]],
    ) -> None: ...
    def in_progress(self, peer: Peer) -> list[tuple[str, float, str]]: ...
    def describe_requests(self, peer: Peer) -> list[dict[str, Any]]: ...
    def counters(self) -> dict[str, tuple[int, int, float, list[int]]]: ...
