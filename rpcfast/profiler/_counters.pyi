from collections.abc import Callable, Hashable
from typing import Any

from rpcfast.profiler._buffer import Buffer

OTHER_NAMES: str

class Counters:
    node: int
    is_remote: bool
    def read(self) -> tuple[tuple[Any, ...], tuple[int, int, int, int]]: ...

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
