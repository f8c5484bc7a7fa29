from rpcfast._config.worker_info import WorkerInfo
from rpcfast._transport.link import Link
from rpcfast.errors import WorkerLost

class Peer:
    link: Link
    info: WorkerInfo
    name: str
    rank: int
    uid: int
    lost_because: str | None
    leaving: bool
    known_definitions: set[int] | None
    messages_sent: int
    messages_received: int
    awaited: int
    busy: int
    def __init__(
        self, link: Link | None, uid: int, info: WorkerInfo, known_definitions: set[int] | None
    ) -> None: ...
    @property
    def is_client(self) -> bool: ...
    def mark_lost(self, reason: str, by_us: bool = False) -> None: ...
    def lost_error(self, what: str = ...) -> WorkerLost: ...
