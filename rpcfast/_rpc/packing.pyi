from collections.abc import Callable
from typing import Any

from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import Plugin

class Payload:
    peer: Peer
    is_reply: bool
    def attach(self, plugin: Plugin, item: object) -> tuple[Any, ...]: ...

class Packer:
    def __init__(
        self,
        plugins: dict[int, Plugin],
        find_reducer: Callable[[type], Callable[[Any, Payload], Any] | None],
        on_known_definition: Callable[[Peer, int], object],
        max_bytes: int,
    ) -> None: ...
