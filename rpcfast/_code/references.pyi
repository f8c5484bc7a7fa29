from collections.abc import Callable
from typing import Any, final

from rpcfast._code.snapshots import Snapshot
from rpcfast._code.versions import Key, Root, Version

holds: set[Hold]
after_hold: list[Callable[[], None]]

@final
class Uses:
    id: int
    root: Root
    versions: tuple[Version, ...]
    assigns: frozenset[Key]
    modules: tuple[str, ...]
    copies: dict[Key, Any] | None
    value: Any
    is_weak: bool
    entered_at: int
    def __init__(
        self,
        number: int,
        root: Root,
        versions: tuple[Version, ...],
        assigns: frozenset[Key],
        modules: tuple[str, ...],
    ) -> None: ...

@final
class CodeReference:
    target: Any
    snapshot: Snapshot
    costly: tuple[Any, ...]
    uses: Uses | None
    name: bytes | None
    reduction: Any
    is_lasting: bool
    is_left_to_pickle: bool
    needs_catalog: bool
    def __init__(self, target: object) -> None: ...

@final
class Receivers:
    references: dict[int, CodeReference]
    origin: int | None
    manifests: tuple[set[int], ...]
    by_source: bool
    def __init__(
        self, origin: int | None, manifests: tuple[set[int], ...], by_source: bool
    ) -> None: ...

@final
class Hold:
    uses: list[Uses]
    call: Any
    finished: Any
    def add(self, uses: Uses) -> None: ...

def read_clock() -> int: ...
def advance_clock() -> None: ...
def set_class(names: dict[str, Any], kind: type) -> None: ...
