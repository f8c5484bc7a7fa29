from collections.abc import Callable
from typing import Any, final

from rpcfast._code.references import Receivers
from rpcfast._rpc.peer import Epoch, Peer
from rpcfast._rpc.plugins import Plugin
from rpcfast._serialize.pickling import Body, Captured, Serializer

@final
class Payload(Body):
    peer: Peer
    peers: list[Peer] | None
    is_reply: bool
    maps_host: bool
    is_global: bool
    takes_no_gradients: bool
    def per_peer(self, make: Callable[[Peer], object]) -> Any: ...
    def attach(self, plugin: Plugin, item: object) -> tuple[Any, ...]: ...

@final
class Packer(Serializer):
    host_mapped_callees: set[str]
    exchanges: Any
    any_receivers: Receivers
    max_bytes: int
    def __init__(
        self,
        plugins: dict[int, Plugin],
        find_reducer: Callable[[type], Callable[[Any, Payload], Any] | None],
        max_bytes: int,
    ) -> None: ...
    def capture(self, value: object, lasting: bool = False) -> bytes | Captured: ...
    def restore(self, captured: bytes | Captured, consume: bool = False) -> Any: ...
    def name_argument(self, error: Exception, function: Any, args: Any, kwargs: Any) -> None: ...
    def dump_form(
        self, value: Any, reduce_code: Any, persistent_id: Any, keep: bool, with_gradients: bool
    ) -> tuple[Captured, Any]: ...
    def load_form(self, form: Captured, persistent_load: Any) -> tuple[Any, dict[int, Any]]: ...
    def own_memory(self, form: Captured) -> None: ...
    def send_delivery(self, peer: Peer, value: object) -> int: ...
    def load_delivery(self, peer: Peer, epoch: Epoch) -> Any: ...
