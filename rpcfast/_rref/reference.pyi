from collections.abc import Callable
from typing import Any, TypeVar, final

from rpcfast._rpc.peer import Peer
from rpcfast._rref.ledger import RefId
from rpcfast._rref.outbox import Claim
from rpcfast._rref.registry import Registry
from rpcfast._rref.slot import Slot
from rpcfast._runtime.future import Future

_R = TypeVar("_R", bound=Reference)

class Reference:
    _registry: Registry
    _owner: Peer
    _id: RefId
    _slot: Slot | None
    _claim: Claim | None
    _creation: Future[None] | None
    _failure: BaseException | None
    _confirmed: bool
    def to_here(self, timeout: float = -1) -> Any: ...
    def rpc_sync(self, timeout: float = -1) -> Any: ...
    def rpc_async(self, timeout: float = -1) -> Any: ...
    def stream(self, timeout: float = -1, *, ahead: int = 16) -> Any: ...
    def _attach(self, registry: Registry, owner: Peer, ref: RefId) -> None: ...
    def _known_failure(self) -> BaseException | None: ...
    def _check(self) -> None: ...
    def _apply(
        self, function: Callable[..., Any], *args: Any, timeout: float = -1
    ) -> Future[Any]: ...
    def _value(self, timeout: float) -> Future[Any]: ...
    def _call_sync(self, method: str, timeout: float, args: Any, kwargs: Any) -> Any: ...
    def _call_async(self, method: str, timeout: float, args: Any, kwargs: Any) -> Future[Any]: ...

def start_creation(
    kind: type[_R],
    registry: Registry,
    owner: Peer,
    function: Any,
    args: Any,
    kwargs: Any,
    timeout: float,
    subject: Reference | None = None,
    method: str | None = None,
    stand_in: Any = None,
) -> _R: ...
def broadcast_to(
    registry: Registry,
    targets: list[Peer | Reference],
    function: Any,
    args: Any,
    kwargs: Any,
    timeout: float,
) -> list[Future[Any]]: ...

_Call = Callable[[str, float, Any, Any], Any]

@final
class Proxy:
    def __init__(self, call: _Call, timeout: float) -> None: ...
    def __getattribute__(self, method: str, /) -> Callable[..., Any]: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

def method_of(call: _Call, name: str, timeout: float) -> Callable[..., Any]: ...
