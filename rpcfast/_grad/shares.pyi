from collections.abc import Callable
from typing import Any

from rpcfast._grad.contexts import Context
from rpcfast._grad.harvest import Harvest
from rpcfast._rpc.peer import Peer

class Share:
    context: Context
    leader: Peer
    harvest: Harvest
    nest: Callable[..., None]
    def ship(self, crossing: Any, gradient: Any) -> None: ...
    def gradient_of(self, number: int) -> Any: ...
    def check(self) -> None: ...
    def abort(self, error: BaseException) -> None: ...
