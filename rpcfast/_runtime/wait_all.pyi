from collections.abc import Iterable
from typing import Any, TypeVar, overload

from rpcfast._runtime.future import Future

_T = TypeVar("_T")

@overload
def wait_all(futures: Iterable[Future[_T]]) -> list[_T]: ...
@overload
def wait_all(futures: Iterable[object]) -> list[Any]: ...
