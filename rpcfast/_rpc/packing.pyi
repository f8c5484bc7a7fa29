from collections.abc import Callable
from typing import Any, final

from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import Plugin
from rpcfast._serialize.pickling import Body, Serializer

@final
class Payload(Body):
    peer: Peer
    peers: list[Peer] | None
    is_reply: bool
    maps_host: bool
    def per_peer(self, make: Callable[[Peer], object]) -> Any: ...
    def attach(self, plugin: Plugin, item: object) -> tuple[Any, ...]: ...

@final
class FunctionName:
    label: str
    module: str
    def __init__(self, name: bytes) -> None: ...

@final
class Packer(Serializer):
    host_mapped_callees: set[str]
    def __init__(
        self,
        plugins: dict[int, Plugin],
        find_reducer: Callable[[type], Callable[[Any, Payload], Any] | None],
        notify: Callable[[Peer, Any], object],
        max_bytes: int,
    ) -> None: ...
    def notice(self, peer: Peer, data: Any) -> None: ...
    def dumps(
        self, peer: Peer | None, value: object, is_reply: bool, limit: int
    ) -> bytes | None: ...
    def loads(self, peer: Peer | None, data: bytes) -> Any: ...
