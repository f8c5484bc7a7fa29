from collections.abc import Callable
from typing import Any

from rpcfast._rpc.peer import Peer
from rpcfast._rpc.seams import Service

class Parcel:
    peer: Peer
    is_reply: bool
    def attach(self, service: Service, item: object) -> tuple[Any, ...]: ...

class Packer:
    def __init__(
        self,
        services: dict[int, Service],
        find_reducer: Callable[[type], Callable[[Any, Parcel], Any] | None],
        on_known_definition: Callable[[Peer, int], object],
        max_bytes: int,
    ) -> None: ...
