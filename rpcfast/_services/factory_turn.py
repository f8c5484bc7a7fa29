"""Lets the factories of one process run one at a time, since many libraries cannot load at once.

A factory may need another service that has yet to be built on the same worker. So it steps aside
while it waits for one.
"""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

_building = threading.Lock()


class FactoryTurn:
    """Its `with` block has the turn. Callbacks and tasks of the factory may use it after that."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_held = self._is_over = False

    def __enter__(self) -> None:
        self.take()

    def __exit__(self, *_error: object) -> None:
        self._is_over = True
        self.give_up()

    def take(self) -> None:
        _building.acquire()
        with self._lock:
            self._is_held = True
        if self._is_over:
            self.give_up()

    def give_up(self) -> bool:
        with self._lock:
            was_held, self._is_held = self._is_held, False
        if was_held:
            _building.release()
        return was_held


current_turn: ContextVar[FactoryTurn | None] = ContextVar("rpcfast.factory_turn", default=None)


def step_aside() -> FactoryTurn | None:
    """In a factory that has the turn, give it up and return it."""
    turn = current_turn.get()
    return turn if turn is not None and turn.give_up() else None


@contextlib.contextmanager
def stepping_aside() -> Iterator[None]:
    turn = step_aside()
    try:
        yield
    finally:
        if turn is not None:
            turn.take()
