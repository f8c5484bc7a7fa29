from collections.abc import Callable
from typing import Any, final

from rpcfast._rpc.callee import Callee
from rpcfast._rpc.caller import Caller
from rpcfast._rpc.peer import Peer
from rpcfast._transport.link import Inbox

@final
class Demultiplexer(Inbox):
    def __init__(
        self,
        peer: Peer,
        caller: Caller,
        callee: Callee,
        on_notice: Callable[[Peer, int, Any], None],
    ) -> None: ...
