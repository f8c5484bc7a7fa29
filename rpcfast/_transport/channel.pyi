from collections.abc import Callable
from typing import Any

import zmq

from rpcfast._transport.mailbox import Mailbox

class Outlet:
    def __init__(
        self, socket: zmq.Socket[bytes], mailbox: Mailbox, on_fault: Callable[[Any, str], object]
    ) -> None: ...
    def read(self) -> list[bytes]: ...
    def detach(self) -> None: ...

class Channel:
    endpoint: bytes
    connected: bool
    closed_because: str | None
    sent_bytes: int
    def connect(self) -> int: ...
