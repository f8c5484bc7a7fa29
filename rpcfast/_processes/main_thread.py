"""Keeps the main thread of a supervised worker free for an Executor's tasks.

Only there can a signal end a task's sleep, and only there may a task set a signal handler.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

from rpcfast._runtime.future import Future
from rpcfast._runtime.threads import OwnThread

_T = TypeVar("_T")
_EXIT_SECONDS = 2  # for a task that is still running when its worker has closed
_SIGNAL_SECONDS = 0.5  # a signal that lands on another thread does not end a wait
_work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()


def run(function: Callable[[], object]) -> None:
    """Have the main thread call a function, which must return when the worker closes."""
    _work.put(function)


def _next_work() -> Callable[[], object] | None:
    while True:
        with contextlib.suppress(queue.Empty):
            return _work.get(timeout=_SIGNAL_SECONDS)


def keep_free(serve: Callable[[], _T]) -> _T:
    """On the main thread: return `serve()`, which is called on another. It closes the worker."""
    outcome: Future[_T] = Future()
    is_free = threading.Event()

    def call() -> None:
        try:
            outcome.set_result(serve())
        except BaseException as error:
            outcome.set_exception(error)
        _work.put(None)
        if not is_free.wait(_EXIT_SECONDS):
            os._exit(1)

    OwnThread("rpcfast-serving", call).start()
    try:
        while function := _next_work():
            function()
    finally:
        is_free.set()
    return outcome.wait()
