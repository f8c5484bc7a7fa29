from collections.abc import Callable
from typing import Any

from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import Plugin

class Payload:
    peer: Peer
    peers: list[Peer] | None
    is_reply: bool
    def per_peer(self, make: Callable[[Peer], object]) -> Any: ...
    def attach(self, plugin: Plugin, item: object) -> tuple[Any, ...]: ...

class FunctionName:
    label: str
    module: str
    def __init__(self, name: bytes) -> None: ...

class Packer:
    def __init__(
        self,
        plugins: dict[int, Plugin],
        find_reducer: Callable[[type], Callable[[Any, Payload], Any] | None],
        on_known_definition: Callable[[Peer, int], object],
        max_bytes: int,
    ) -> None: ...
    def notice(self, peer: Peer, data: Any) -> None: ...
