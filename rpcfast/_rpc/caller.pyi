from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, final, overload

from rpcfast._config.worker_info import WorkerInfo
from rpcfast._rpc.agent import Agent
from rpcfast._rpc.call import CallTable
from rpcfast._rpc.packing import Packer
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import Interceptor, Plugin
from rpcfast._rpc.stream import Stream
from rpcfast._runtime.future import Future
from rpcfast._transport.control_thread import ControlThread
from rpcfast._transport.loop import Loop

@final
class Caller(CallTable):
    default_timeout: float
    def __init__(
        self,
        loop: Loop,
        packer: Packer,
        control: ControlThread,
        window: int,
        default_timeout: float,
    ) -> None: ...
    def add_follower(self, plugin: Plugin) -> None: ...
    def call(
        self,
        peer: Peer,
        mode: str | None,
        function: Any,
        args: Any,
        kwargs: Any,
        timeout: float,
        interceptor: Interceptor | None = None,
        label: str | None = None,
        ordered: bool = False,
    ) -> Future[Any]: ...
    def call_sync(
        self,
        peer: Peer,
        function: Any,
        args: Any,
        kwargs: Any,
        timeout: float,
    ) -> Any: ...
    def stream(
        self,
        peer: Peer,
        function: Any,
        args: Any,
        kwargs: Any,
        timeout: float,
        ahead: int,
        interceptor: Interceptor | None = None,
        label: str | None = None,
    ) -> Stream[Any]: ...
    def broadcast(
        self,
        targets: list[tuple[Peer, Interceptor | None]],
        function: Any,
        args: Any,
        kwargs: Any,
        timeout: float,
    ) -> list[Future[Any]]: ...
    def series(self, adopted: int = 0) -> int: ...
    def room(self, peer: Peer) -> Future[None] | None: ...
    def notify(self, peer: Peer, key: int, data: object) -> None: ...

_T = TypeVar("_T")
_To: TypeAlias = str | int | WorkerInfo
_Args: TypeAlias = Sequence[Any] | None
_Kwargs: TypeAlias = Mapping[str, Any] | None
_Later: TypeAlias = Coroutine[Any, Any, _T] | Future[_T]

def current_agent() -> Agent: ...
def set_current_agent(agent: Agent | None, why_none: str = "") -> None: ...
@overload
def rpc_sync(
    to: _To,
    func: Callable[..., _Later[_T]],
    args: _Args = None,
    kwargs: _Kwargs = None,
    timeout: float = -1,
) -> _T: ...
@overload
def rpc_sync(
    to: _To,
    func: Callable[..., _T],
    args: _Args = None,
    kwargs: _Kwargs = None,
    timeout: float = -1,
) -> _T: ...
@overload
def rpc_async(
    to: _To,
    func: Callable[..., _Later[_T]],
    args: _Args = None,
    kwargs: _Kwargs = None,
    timeout: float = -1,
) -> Future[_T]: ...
@overload
def rpc_async(
    to: _To,
    func: Callable[..., _T],
    args: _Args = None,
    kwargs: _Kwargs = None,
    timeout: float = -1,
) -> Future[_T]: ...
