from collections.abc import Callable, Iterable
from typing import TypeAlias, final

RefId: TypeAlias = tuple[int, int]
Fork: TypeAlias = tuple[int, int, int]
MAKER: int
HOLDER: int

@final
class Ledger:
    forks: dict[RefId, dict[Fork, int]]
    def __init__(
        self,
        keep: Callable[[RefId], None],
        free: Callable[[RefId], None],
        ask: Callable[[int, int, frozenset[int]], None],
        members: Callable[[], Iterable[int]],
    ) -> None: ...
    def apply(self, changes: list[tuple[RefId, Fork, int]]) -> None: ...
    def change(self, ref: RefId, fork: Fork, step: int) -> None: ...
    def worker_died(self, uid: int) -> None: ...
    def answered(self, member: int, census: int, held: Iterable[tuple[RefId, Fork]]) -> None: ...
