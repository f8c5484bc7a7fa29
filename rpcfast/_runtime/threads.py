"""The library's own threads. They are daemons, and begin with no context variable set.

From Python 3.14 a thread may inherit those of whoever starts it. It would then pass for a part of
that call, autograd context, profile and span for life, and keep them alive.
"""

import threading
from collections.abc import Callable
from contextvars import Context
from typing import Any


class OwnThread(threading.Thread):
    def __init__(self, name: str, function: Callable[..., object], *args: Any) -> None:
        super().__init__(None, function, name, args, daemon=True)

    def start(self) -> None:
        Context().run(super().start)


class OwnTimer(threading.Timer):
    def __init__(
        self, name: str, seconds: float, function: Callable[..., object], *args: Any
    ) -> None:
        super().__init__(seconds, function, args)
        self.name, self.daemon = name, True

    def start(self) -> None:
        Context().run(super().start)
