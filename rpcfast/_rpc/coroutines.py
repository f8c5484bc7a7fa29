"""Runs a worker's `async def` handlers, on one asyncio loop that starts with the first of them."""

import asyncio
import contextvars
import logging
import sys
import threading
from collections.abc import Coroutine
from typing import Any

from rpcfast._rpc.callee import Callee
from rpcfast._rpc.grad_modes import InModes, Modes
from rpcfast._rpc.plugins import CallInfo, call_being_served
from rpcfast._runtime.future import Future
from rpcfast._runtime.interop import call_on_loop
from rpcfast._runtime.threads import OwnThread
from rpcfast.errors import CallCancelled

log = logging.getLogger("rpcfast")

FREEING_SECONDS = 0.2


class CoroutineRunner:
    def __init__(self, callee: Callee) -> None:
        self._callee = callee
        self._will_poll = self._is_polling = False
        self._has_reading = False  # whether the pool has left the messages to this thread
        self._no_call = contextvars.Context()
        self._loop = asyncio.new_event_loop()
        self._loop.set_task_factory(_subtask)
        self._stopped = False
        self._unstarted: set[Future[Any]] = set()
        self._tasks: dict[asyncio.Task[None], tuple[Coroutine[Any, Any, Any], Future[Any]]] = {}
        self._cancelled: set[asyncio.Task[None]] = set()
        if "t" in sys.abiflags:
            self._no_call.run(self._wake_now_and_then)
        self._thread = OwnThread("rpcfast-asyncio", self._serve)
        self._thread.start()

    def _wake_now_and_then(self) -> None:
        """Without the GIL, what this thread made and others let go of is freed only as it runs."""
        self._loop.call_later(FREEING_SECONDS, self._wake_now_and_then)

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        """Coroutines start in the order given, each in a copy of the current context."""
        outcome: Future[Any] = Future()
        if (call := call_being_served()) is not None:
            call.task = coroutine  # until it has a task, so that status sees it wait for the loop
        self._unstarted.add(outcome)
        if self._is_polling and len(self._unstarted) == 1 and self.is_current():
            self._start(coroutine, outcome, Modes())
        else:
            self._loop.call_soon_threadsafe(self._start, coroutine, outcome, Modes())
        return outcome

    def _start(
        self, coroutine: Coroutine[Any, Any, Any], outcome: Future[Any], modes: Modes
    ) -> None:
        call = call_being_served()
        self._unstarted.remove(outcome)
        try:
            task = asyncio.Task(InModes(_settle(coroutine, outcome), modes), loop=self._loop)
        except BaseException as error:
            outcome.set_exception(error)
            return
        self._tasks[task] = coroutine, outcome  # the loop holds tasks only weakly
        task.add_done_callback(self._forget)
        if call is not None:
            call.task = task
            if call.is_stopping:
                self._cancel(call)
        if self._callee.is_in_async_run and not self._will_poll:
            self._will_poll = True
            self._loop.call_soon(self._poll, context=self._no_call)

    def _poll(self) -> None:
        """After a handler's first step. If it has ended, and no other is waiting, nothing needs
        this loop more than the next call does."""
        self._will_poll = False
        if not self._unstarted and all(map(asyncio.Task.done, self._tasks)):
            self._is_polling = self._has_reading = True
            try:
                self._callee.poll_on_asyncio_thread()
            finally:
                self._is_polling = False
        if self._has_reading and not self._will_poll:
            self._has_reading = False
            self._callee.leave_reading_to_pool()

    def _forget(self, task: asyncio.Task[None]) -> None:
        coroutine, outcome = self._tasks.pop(task)
        self._cancelled.discard(task)
        if not outcome.done():  # it was cancelled before its first step
            coroutine.close()
            outcome.set_exception(CallCancelled("The call was cancelled before it started."))

    def cancel(self, call: CallInfo) -> None:
        call_on_loop(self._loop, self._cancel, call)

    def _cancel(self, call: CallInfo) -> None:
        """Only once, since a second CancelledError would cut the handler's clean-up short."""
        if (task := call.task) in self._tasks and task not in self._cancelled:
            self._cancelled.add(task)
            task.cancel()

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            while not self._stopped:
                try:
                    self._loop.run_forever()
                except (SystemExit, KeyboardInterrupt) as error:
                    log.warning("A task of an async handler raised %r", error)

    def _stop(self) -> None:
        self._stopped = True
        self._loop.stop()

    def close(self, patience: float) -> None:
        """Cancel the coroutines that are left."""
        self._loop.call_soon_threadsafe(self._stop)
        if not self.is_current():
            self._thread.join(patience)


def _subtask(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    if asyncio.iscoroutine(coroutine):  # or else Task says what is wrong with it
        coroutine = InModes(coroutine, Modes())
    return asyncio.Task(coroutine, loop=loop, **options)


async def _settle(coroutine: Coroutine[Any, Any, Any], outcome: Future[Any]) -> None:
    if (call := call_being_served()) is not None:
        call.note_start()
    try:
        value = await coroutine
    except asyncio.CancelledError as error:
        if call is not None and call.is_stopping:
            outcome.set_exception(CallCancelled(f"{call.name()} was interrupted."))
        else:
            outcome.set_exception(error)
    except BaseException as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(value)
    finally:
        del outcome  # an error's traceback holds this frame, and that would close a cycle
