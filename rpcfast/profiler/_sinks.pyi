from collections.abc import Callable
from typing import Any

from rpcfast._observe.observer import Observer
from rpcfast._torch.profiler_bridge import Listener
from rpcfast.profiler._buffer import Buffer
from rpcfast.profiler._counters import Totals

WANTS: dict[str, int]

class Store(Observer):
    buffer: Buffer
    torch_ops: list[Any] | None
    held: int
    dropped: int
    def packed(self) -> bytes: ...
    def tap(self, patient: bool = False) -> Listener | None: ...

class Recorder(Store):
    totals: Totals | None
    node: int
    worker: str
    def __init__(
        self,
        wants: int,
        limit: int,
        totals: Totals | None,
        fold_reply: Callable[[Totals, int, str, Any], int] | None,
    ) -> None: ...
    def open(self, all_threads: bool, probability: float, seed: int | None) -> None: ...

def set_identity(node: int, worker: str) -> None: ...
