from collections.abc import Callable
from typing import Any

from rpcfast._net.link import Inbox
from rpcfast._rpc.callee import Callee
from rpcfast._rpc.caller import Caller
from rpcfast._rpc.peer import Peer

class Sorter(Inbox):
    def __init__(
        self,
        peer: Peer,
        caller: Caller,
        callee: Callee,
        on_notice: Callable[[Peer, int, Any], None],
    ) -> None: ...
