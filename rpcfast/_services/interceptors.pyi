from collections.abc import Callable
from typing import Any, final

from rpcfast._rpc.caller import Caller
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import CallInfo, Interceptor, Plugin
from rpcfast._rref.rref import RRef
from rpcfast._runtime.future import Future

def lease_time() -> float: ...
def give_up_awaiting(call: Future[Any]) -> None: ...

@final
class Endpoint:
    peer: Peer
    replica: int
    busy: int
    def __init__(self, peer: Peer, replica: int) -> None: ...

@final
class Attempt(Interceptor):
    endpoint: Endpoint
    began: float
    was_refused: bool
    was_lost: bool
    was_sent: bool
    def __init__(self, endpoint: Endpoint) -> None: ...
    def creating(self, creation: Interceptor) -> Interceptor: ...

class Balancer:
    endpoints: tuple[Endpoint, ...]
    is_holding: bool
    may_resend: bool
    def __init__(self, caller: Caller, own: Peer) -> None: ...
    def least_busy(self, excluded: tuple[Endpoint, ...] = ()) -> Endpoint | None: ...
    def choose(self) -> Endpoint | None: ...
    def send(
        self, attempt: Attempt, mode: str, method: str, timeout: float, args: Any, kwargs: Any
    ) -> Future[Any]: ...
    def call_sync(self, method: str, timeout: float, args: Any, kwargs: Any) -> Any: ...
    def call_async(self, method: str, timeout: float, args: Any, kwargs: Any) -> Future[Any]: ...
    def hold_shutdown(self, calls: int) -> None: ...

@final
class Gate:
    name: str
    instance: RRef[Any] | None
    unanswered: int
    served: int
    refused: int
    closed: Callable[[], Exception] | None
    def __init__(self, name: str, max_queued: int | None) -> None: ...
    def install(self, instance: RRef[Any]) -> None: ...
    def count_waiting(self) -> int: ...

class Gatekeeper(Plugin):
    gates: dict[int, Gate]
    expiry: float
    def __init__(
        self, rrefs: Plugin, wait_for_lease: Callable[[Gate, CallInfo | None], None]
    ) -> None: ...
    def admits(self, request: Any) -> bool: ...
