from collections.abc import Callable
from typing import Any, final

from rpcfast._config.worker_info import WorkerInfo
from rpcfast._rpc.caller import Caller
from rpcfast._rpc.packing import Packer
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import CallInfo
from rpcfast._rpc.request import RequestTable
from rpcfast._runtime.future import Future
from rpcfast._transport.control_thread import ControlThread
from rpcfast._transport.link import Inbox
from rpcfast._transport.loop import Loop

BUCKET_SECONDS: tuple[float, ...]

@final
class Callee(RequestTable):
    interrupted: int
    is_in_async_run: bool
    admits: Callable[[Any], bool] | None
    def __init__(
        self,
        loop: Loop,
        packer: Packer,
        control: ControlThread,
        run_coroutine: Callable[[Any], Future[Any]],
        cancel_coroutine: Callable[[CallInfo], None],
    ) -> None: ...
    def poll_on_asyncio_thread(self) -> bool: ...
    def leave_reading_to_pool(self) -> None: ...
    def peer_lost(self, peer: Peer) -> None: ...
    def in_progress(self, peer: Peer) -> list[tuple[str, float, str]]: ...
    def describe_requests(self, peer: Peer) -> list[dict[str, Any]]: ...
    def counters(self) -> dict[str, tuple[int, int, float, list[int]]]: ...

@final
class CurrentCall:
    @property
    def caller(self) -> WorkerInfo: ...
    @property
    def interrupted(self) -> bool: ...

def current_call() -> CurrentCall | None: ...

@final
class Demultiplexer(Inbox):
    def __init__(
        self,
        peer: Peer,
        caller: Caller,
        callee: Callee,
        on_notice: Callable[[Peer, int, Any], None],
    ) -> None: ...
