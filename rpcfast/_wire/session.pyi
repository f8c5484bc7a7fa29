from typing import final

from typing_extensions import disjoint_base

CLASSES: dict[str, int]

@disjoint_base
class Retained:
    sequence: int
    size: int

@final
class Session:
    sent: int
    acknowledged: int
    received: int
    peer_epoch: int
    oldest: Retained | None
    retained_bytes: int
    window: int
    chunk_bytes: int
    def number(self) -> int: ...
    def retain(self, frame: Retained, sequence: int, size: int, time: float) -> int: ...
    def retained(self) -> list[Retained]: ...
    def acknowledge(self, sequence: int, time: float) -> int: ...
    def admits(self, epoch: int) -> bool: ...
    def classify(self, sequence: int) -> int: ...
    def accept(self) -> None: ...
