"""What an Executor queues: a task with a future, or the many tasks of a `map`.

Every task ends exactly once. The manager thread ends it, unless `withdraw` has said yes to another
thread first. The scheduler's lock guards `withdrawn`, `started` and the position in a journal.
"""

import collections
import concurrent.futures
import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures._base import FINISHED
from contextvars import Context
from typing import Any, NamedTuple

from rpcfast._executor.journal import Journal
from rpcfast._runtime import future as runtime
from rpcfast.errors import CallTimeout

_NO_KEYWORDS: dict[str, Any] = {}


class Task:
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = _NO_KEYWORDS
    context: Context | None = None  # the submitter's, so that profiles and traces follow the task
    withdrawn = False
    started = False
    journal: Journal | None = None  # while it is part of a batch, and
    position = 0  # its index there
    deaths = 0  # of workers that were running it
    unstarted_deaths = 0  # of workers to which it was on its way

    def withdraw(self) -> bool:
        """Under the lock: see to it that the task never starts, unless it is too late."""
        if self.withdrawn or self.started:
            return False
        if self.journal is not None and self.journal.recall(self.position) > self.position:
            return False
        self.withdrawn = True
        return True

    def start(self) -> None:
        self.started = True

    def succeed(self, value: Any) -> None:
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        raise NotImplementedError

    def cancel(self) -> None:
        """End a task that has been withdrawn."""
        raise NotImplementedError


class Future(concurrent.futures.Future[Any]):
    """The standard future. A task that was sent ahead stays pending, and can still be cancelled."""

    _task: "SubmittedTask | None"

    def cancel(self) -> bool:
        task = self._task
        if task is None:
            return self.cancelled()
        with task.lock:
            withdrew = task.withdraw()
        if withdrew:
            task.cancel()
        return task.withdrawn and super().cancel()

    def result(self, timeout: float | None = None) -> Any:
        try:
            if self._state != FINISHED:
                self._wait(timeout)
            return super().result(0)
        finally:
            del self  # or its error's traceback would close a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state != FINISHED:
            self._wait(timeout)
        return super().exception(0)

    def _wait(self, timeout: float | None) -> None:
        """The standard wait can miss a Ctrl-C, and keeps a handler's permit from the task."""
        if timeout is not None and timeout <= 0:
            return
        waiter: Any = _Waiter()
        with self._condition:
            if self.done():
                return
            self._waiters.append(waiter)
        try:
            with contextlib.suppress(CallTimeout):
                waiter.ended.wait(timeout)
        finally:
            with self._condition:
                self._waiters.remove(waiter)


class _Waiter:
    """What a standard future tells of its end, before it runs any callback."""

    def __init__(self) -> None:
        self.ended: runtime.Future[None] = runtime.Future()

    def add_result(self, _future: Future) -> None:
        runtime.try_set_result(self.ended, None)

    add_exception = add_cancelled = add_result


class SubmittedTask(Task):
    def __init__(self, function: Any, args: Any, kwargs: Any, lock: threading.RLock) -> None:
        self.function, self.args, self.kwargs, self.lock = function, args, kwargs, lock
        self.future = Future()
        self.future._task = self

    def start(self) -> None:
        if not self.started:
            self.started = True
            self.future.set_running_or_notify_cancel()

    def succeed(self, value: Any) -> None:
        self.started, self.future._task = True, None
        self.future.set_result(value)

    def fail(self, error: BaseException) -> None:
        self.started, self.future._task = True, None
        self.future.set_exception(error)

    def cancel(self) -> None:
        self.function, self.args, self.kwargs = None, (), _NO_KEYWORDS
        concurrent.futures.Future.cancel(self.future)
        self.future._task = None
        self.future.set_running_or_notify_cancel()  # this is what `wait` and `as_completed` hear


class _Failure(NamedTuple):
    error: BaseException


_PENDING = object()


class MappedTask(Task):
    def __init__(self, job: "MapJob", index: int, args: tuple[Any, ...]) -> None:
        self.job, self.index, self.args = job, index, args
        self.function, self.context = job.function, job.context

    def succeed(self, value: Any) -> None:
        self.started = True
        self.job.settle(self.index, value)

    def fail(self, error: BaseException) -> None:
        self.succeed(_Failure(error))

    def cancel(self) -> None:
        self.fail(concurrent.futures.CancelledError())


class MapJob:
    """The tasks of one `map`, each made only when a worker is ready for it.

    Until then a task is no more than its arguments, and afterwards no more than its result.
    """

    context: Context | None = None

    def __init__(self, function: Any, arguments: Iterator[tuple[Any, ...]], count: int) -> None:
        self.function, self.count = function, count
        self.left = count  # not yet made into tasks
        self.done = 0
        self.on_end: Callable[[], None] = lambda: None  # may be called twice
        self._arguments = arguments
        self._results: list[Any] = [_PENDING] * count
        self._awaited = -1
        self._wakeup: runtime.Future[None] = runtime.Future()

    def take(self, most: int) -> list[MappedTask]:
        """Under the lock."""
        first, most = self.count - self.left, min(most, self.left)
        self.left -= most
        indices = range(first, first + most)
        return list(map(MappedTask, itertools.repeat(self), indices, self._arguments))

    def abort(self, error: BaseException) -> None:
        """Under the lock: fail the tasks that have not been made."""
        first, left = self.count - self.left, self.left
        if left:
            self.left, self._arguments = 0, iter(())
            self.on_end()
            self._results[first:] = [_Failure(error)] * left
            runtime.try_set_result(self._wakeup, None)

    def settle(self, index: int, value: Any) -> None:
        self.done += 1
        if self.done == self.count:
            self.on_end()
        self._results[index] = value
        if index == self._awaited:
            runtime.try_set_result(self._wakeup, None)

    def results(self, deadline: float, cancel: Callable[["MapJob"], None]) -> Iterator[Any]:
        results = self._results
        try:
            for index in range(self.count):
                if results[index] is _PENDING:
                    self._wait_for(index, deadline)
                if type(results[index]) is _Failure:
                    raise self._pop(index).error
                yield self._pop(index)
        finally:
            if self.done < self.count:
                cancel(self)
                self.on_end()

    def _pop(self, index: int) -> Any:
        value, self._results[index] = self._results[index], None
        return value

    def _wait_for(self, index: int, deadline: float) -> None:
        while True:
            self._wakeup, self._awaited = runtime.Future(), index
            if self._results[index] is not _PENDING:  # `settle` stores it before it reads those
                return
            left = deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError(f"Result {index} of the map was not ready in time.")
            with contextlib.suppress(CallTimeout):
                self._wakeup.wait(None if left == math.inf else left)


def collect(iterables: tuple[Iterable[Any], ...]) -> tuple[Iterator[tuple[Any, ...]], int]:
    """Read `map`'s input at once, into little memory. Returns its rows, and how many there are."""
    if not iterables:
        return iter(()), 0
    fixed = [each for each in iterables if isinstance(each, range | tuple) and _is_short(each)]
    if len(fixed) == len(iterables):
        return zip(*fixed, strict=False), min(map(len, fixed))
    width = len(iterables)
    flat = collections.deque(itertools.chain.from_iterable(zip(*iterables, strict=False)))
    values = itertools.starmap(flat.popleft, itertools.repeat((), len(flat)))
    return zip(*[values] * width, strict=True), len(flat) // width


def _is_short(sequence: range | tuple[Any, ...]) -> bool:
    """Whether `len` takes it."""
    return type(sequence) in (range, tuple) and not sequence[2**62 :]
