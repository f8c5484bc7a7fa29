from collections.abc import Callable
from typing import Any

from rpcfast._autograd.contexts import Context
from rpcfast._autograd.leaf_gradients import LeafGradients
from rpcfast._rpc.peer import Peer

class LocalPass:
    context: Context
    leader: Peer
    leaf_gradients: LeafGradients
    nest: Callable[..., None]
    def ship(self, remote_edge: Any, gradient: Any) -> None: ...
    def gradient_of(self, number: int) -> Any: ...
    def check(self) -> None: ...
    def abort(self, error: BaseException) -> None: ...
