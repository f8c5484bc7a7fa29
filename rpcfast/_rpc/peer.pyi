from typing import Any, final

from rpcfast._code.references import Receivers, Uses
from rpcfast._code.sources import Catalog
from rpcfast._config.worker_info import WorkerInfo
from rpcfast._runtime.future import Future
from rpcfast._transport.link import Link
from rpcfast.errors import WorkerLost

@final
class Epoch:
    kept: list[Any]
    applied: Future[None]
    @property
    def is_complete(self) -> bool: ...
    def keep_for_earlier(self, dropped: object) -> None: ...
    def finish(self) -> None: ...

class ExchangeState:
    sent: dict[int, Any]
    catalog_sent: Catalog | None
    uses: dict[int, Uses]
    catalog: Catalog | None
    is_parents: bool
    required: set[str]
    required_at: int
    def __init__(self) -> None: ...

class Peer:
    link: Link
    info: WorkerInfo
    name: str
    rank: int
    uid: int
    lost_because: str | None
    leaving: bool
    manifest: set[int] | None
    receivers: Receivers | None
    exchange: ExchangeState | None
    epoch: Epoch | None
    deliveries: list[Epoch]
    messages_sent: int
    messages_received: int
    awaited: int
    busy: int
    def __init__(
        self, link: Link | None, uid: int, info: WorkerInfo, manifest: set[int] | None
    ) -> None: ...
    @property
    def is_client(self) -> bool: ...
    def mark_lost(self, reason: str, by_us: bool = False) -> None: ...
    def lost_error(self, what: str = ...) -> WorkerLost: ...
