from collections.abc import Callable
from typing import Any

from rpcfast._runtime.future import Future

class CallTable:
    never_waits: Callable[[], bool] | None

def detach(call: Future[Any]) -> None: ...
def tie(call: Future[Any], earlier: Future[Any]) -> None: ...
def wait_or_give_up(call: Future[Any]) -> Any: ...
