from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, overload

from rpcfast._config.worker_info import WorkerInfo
from rpcfast._rpc.agent import Agent
from rpcfast._runtime.future import Future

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
