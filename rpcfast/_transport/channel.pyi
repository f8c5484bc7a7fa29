from collections.abc import Callable
from typing import Any, final

import zmq

from rpcfast._transport.mailbox import Mailbox
from rpcfast._wire.session import Session

@final
class OutSocket:
    def __init__(
        self,
        socket: zmq.Socket[bytes],
        mailbox: Mailbox,
        on_connect: Callable[[Channel], object],
        on_fault: Callable[[Any, str], object],
        on_notice: Callable[[Any, bytes], object],
    ) -> None: ...
    def read(self) -> list[tuple[Channel, bytes]]: ...
    def detach(self) -> None: ...

@final
class Channel:
    session: Session
    endpoint: bytes
    connected: bool
    closed: bool
    is_cut: bool
    is_down: bool
    def __init__(
        self,
        socket: OutSocket,
        endpoint: str,
        sender: bytes,
        connections: list[list[tuple[int, int | bytes]]],
        session: Session,
    ) -> None: ...
    def connect(self) -> int: ...
    def set_connections(
        self, connections: list[list[tuple[int, int | bytes]]], open_new: bool
    ) -> None: ...
    def reconnect(self) -> None: ...
    def close(self) -> None: ...
