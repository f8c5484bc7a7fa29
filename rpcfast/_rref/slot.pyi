from typing import Any, final

from rpcfast._rpc.plugins import CallInfo
from rpcfast._rpc.turns import Pin, Turns
from rpcfast._rref.ledger import RefId
from rpcfast._runtime.future import Future
from rpcfast._runtime.thread_pool import Pool

@final
class Slot(Turns):
    future: Future[Any]
    is_claimed: bool
    maker: str | None
    @property
    def pinning(self) -> Pin | None: ...
    def settle(
        self, value: Any, error: BaseException | None, call: CallInfo | None = None
    ) -> None: ...

@final
class SlotTable:
    def __init__(self, pool: Pool) -> None: ...
    def __len__(self) -> int: ...
    def get(self, ref: RefId, claim: bool = False) -> Slot: ...
    def items(self) -> list[tuple[RefId, Slot]]: ...
