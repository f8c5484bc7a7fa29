from collections.abc import Callable, Hashable
from typing import Any, final

from rpcfast._observe.observer import Observer
from rpcfast._torch.profiler_bridge import Listener
from rpcfast.profiler._buffer import Buffer
from rpcfast.profiler._samples import Samples

WANTS: dict[str, int]
OTHER_NAMES: str

@final
class Counters:
    node: int
    is_remote: bool
    def read(self) -> tuple[tuple[Any, ...], tuple[int, int, int, int]]: ...

@final
class Totals:
    counters_by_key: dict[Any, Counters]
    def __init__(self, limit: int = 0) -> None: ...
    def add_buffer(
        self,
        buffer: Buffer,
        key_of: Callable[[Any, Any], Hashable],
        by_detail: bool,
        node: int,
        is_remote: bool,
    ) -> None: ...

class Store(Observer):
    buffer: Buffer
    torch_ops: list[Any] | None
    samples: Samples | None
    held: int
    dropped: int
    def packed(self) -> bytes: ...
    def listen(self, awaits_torch: bool = False) -> Listener | None: ...

@final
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

def update_identity() -> None: ...
