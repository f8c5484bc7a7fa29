from typing import Any, final

from rpcfast._rpc.agent import Agent
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import CallInfo, Plugin
from rpcfast._rref.ledger import RefId
from rpcfast._rref.outbox import Outbox
from rpcfast._rref.registry import Registry
from rpcfast._runtime.future import Future
from rpcfast._runtime.pinning import Turns
from rpcfast._runtime.thread_pool import Pool

@final
class Slot(Turns):
    future: Future[Any]
    is_claimed: bool
    maker: str | None
    def settle(
        self, value: Any, error: BaseException | None, call: CallInfo | None = None
    ) -> None: ...

@final
class SlotTable:
    def __init__(self, pool: Pool) -> None: ...
    def __len__(self) -> int: ...
    def get(self, ref: RefId, claim: bool = False) -> Slot: ...
    def items(self) -> list[tuple[RefId, Slot]]: ...

class RegistryState:
    own: Peer
    uid: int
    outbox: Outbox
    slots: SlotTable
    dead: set[int]
    agent: Agent
    closed: bool
    def __init__(self, agent: Agent, outbox: Outbox) -> None: ...
    def check_open(self) -> int: ...
    def next_number(self) -> int: ...
    def slot(self, ref: RefId) -> Slot: ...
    def orphan(self, ref: RefId, slot: Slot) -> None: ...

class ServingPlugin(Plugin):
    registry: Registry
    def __init__(self, registry: Registry) -> None: ...
