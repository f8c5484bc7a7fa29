from collections.abc import Callable, Iterable
from typing import TypeAlias, final

RefId: TypeAlias = tuple[int, int]
RefCopy: TypeAlias = tuple[int, int, int]
MAKER: int
HOLDER: int

@final
class Ledger:
    copies: dict[RefId, dict[RefCopy, int]]
    def __init__(
        self,
        keep: Callable[[RefId], None],
        free: Callable[[RefId], None],
        ask: Callable[[int, int, frozenset[int]], None],
        members: Callable[[], Iterable[int]],
    ) -> None: ...
    def apply(self, changes: list[tuple[RefId, RefCopy, int]]) -> None: ...
    def change(self, ref: RefId, copy: RefCopy, step: int) -> None: ...
    def worker_died(self, uid: int) -> None: ...
    def answered(self, member: int, census: int, held: Iterable[tuple[RefId, RefCopy]]) -> None: ...
