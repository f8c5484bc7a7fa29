"""Runs a worker's `async def` handlers, on one asyncio loop that starts with the first of them."""

import asyncio
import contextvars
import threading
from collections.abc import Coroutine
from typing import Any

from rpcfast._future import Future


class CoroutineRunner:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self._serve, name="rpcfast-asyncio", daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        """Coroutines start in the order given, each in a copy of the current context."""
        outcome: Future[Any] = Future()
        context = contextvars.copy_context()
        self._loop.call_soon_threadsafe(self._start, coroutine, outcome, context=context)
        return outcome

    def _start(self, coroutine: Coroutine[Any, Any, Any], outcome: Future[Any]) -> None:
        task = self._loop.create_task(_settle(coroutine, outcome))
        self._tasks.add(task)  # the loop holds tasks only weakly
        task.add_done_callback(self._tasks.discard)

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()

    def close(self, patience: float) -> None:
        """Cancel the coroutines that are left."""
        self._loop.call_soon_threadsafe(self._loop.stop)
        if not self.is_current():
            self._thread.join(patience)


async def _settle(coroutine: Coroutine[Any, Any, Any], outcome: Future[Any]) -> None:
    try:
        value = await coroutine
    except BaseException as error:  # SystemExit would otherwise stop the loop for everyone
        outcome.set_exception(error)
    else:
        outcome.set_result(value)
    finally:
        del outcome  # an error's traceback holds this frame, and that would close a cycle
