from rpcfast._rpc.agent import Agent
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import Plugin
from rpcfast._rref.ledger import RefId
from rpcfast._rref.outbox import Outbox
from rpcfast._rref.registry import Registry
from rpcfast._rref.slot import Slot, SlotTable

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
