from collections.abc import Callable
from typing import Any, TypeVar

from rpcfast._runtime.future import Future
from rpcfast._runtime.permits import Permits

_T = TypeVar("_T")

class Pool(Permits):
    def __init__(self, name: str, handler_limit: int) -> None: ...
    def spawn(
        self,
        function: Callable[..., _T],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Future[_T]: ...
    def busy(self) -> bool: ...
    def runs_system_calls(self) -> bool: ...
    def is_own_thread(self) -> bool: ...
    def close(self, error: BaseException, patience: float) -> None: ...
