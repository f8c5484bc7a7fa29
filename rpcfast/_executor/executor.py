"""Executor: the interface of ProcessPoolExecutor, over a group's workers or its own processes."""

import concurrent.futures
import contextlib
import logging
import math
import numbers
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable
from functools import cache, partial
from types import TracebackType
from typing import Any, ParamSpec, TypeVar, cast

from rpcfast._config.checks import check_count, check_seconds
from rpcfast._config.worker_info import WorkerInfo
from rpcfast._executor import jobs, tuning
from rpcfast._executor.manager import Manager
from rpcfast._executor.task_thread import is_group_task_thread
from rpcfast._executor.workers import GroupWorkers, OwnProcesses, PoolWorkerLost, Workers
from rpcfast._processes import main_script
from rpcfast._rpc.plugins import name_of
from rpcfast._runtime.cgroup import usable_cores
from rpcfast._runtime.future import Future
from rpcfast._worker import lifecycle
from rpcfast._worker.worker import Worker
from rpcfast.errors import CallCancelled, CallTimeout, RpcError

_P = ParamSpec("_P")
_T = TypeVar("_T")

log = logging.getLogger("rpcfast")
_started: weakref.WeakSet[Manager] = weakref.WeakSet()
_exiting = False
_pid = os.getpid()


class Executor(concurrent.futures.Executor):
    """Runs tasks on workers, one at a time on each, and survives the workers' deaths.

    `workers` is a list of the running group's workers, or a count of local processes to start.
    None means all other workers of the running group or, with no group, a process for each core.
    A task whose worker dies fails with WorkerLost, or runs again up to `retries` times. One that
    runs for longer than `task_timeout` seconds is stopped, and fails with CallTimeout.

    `max_workers`, `mp_context` and `max_tasks_per_child` are there for programs written for
    ProcessPoolExecutor. Processes always start afresh, whatever `mp_context` says.
    """

    __module__ = "rpcfast"

    def __init__(
        self,
        workers: int | Iterable[str | int | WorkerInfo] | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        retries: int = 0,
        task_timeout: float | None = None,
        max_workers: int | None = None,
        max_tasks_per_child: int | None = None,
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a callable, not {initializer!r}")
        if max_workers is not None:
            if workers is not None:
                raise TypeError("Pass workers or max_workers, not both.")
            workers = check_count("max_workers", max_workers, 1)
        source = _choose(workers)
        limit = seconds = math.inf
        if max_tasks_per_child is not None:
            limit = check_count("max_tasks_per_child", max_tasks_per_child, 1)
            if isinstance(source, GroupWorkers):
                raise ValueError("max_tasks_per_child needs a count of processes for `workers`.")
        if task_timeout is not None:
            seconds = check_seconds("task_timeout", task_timeout, positive=True)
        self._max_workers = source.size  # Dask and others read it
        self._initializer = None if initializer is None else partial(initializer, *initargs)
        self._manager = Manager(source, check_count("retries", retries), seconds, limit)
        self._scheduler = self._manager.scheduler
        self._pid, self._start_lock = _pid, threading.RLock()
        self._is_started = False
        self._most = tuning.LONG_QUEUE  # open futures, before `submit` lets the workers catch up
        weakref.finalize(self, self._manager.close).atexit = False

    def submit(
        self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> concurrent.futures.Future[_T]:
        """Queue `fn(*args, **kwargs)`, and return its future. It captures the arguments first."""
        if not self._is_started or self._pid != _pid:
            self._start()
        if self._scheduler.batches:
            self._make_room()
        return jobs.submit(self._scheduler, fn, args, kwargs)

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        ordered: bool = True,
        return_exceptions: bool = False,
        progress: bool = False,
    ) -> Generator[_T, None, None]:
        """Like the built-in `map`, with the calls made in parallel. Closing it stops them.

        The input is read at once, or only `buffersize` items ahead of the results. Results come as
        they finish unless `ordered`, and with `return_exceptions` a task's error comes in place of
        its result. `progress` shows a bar on stderr.
        """
        chunksize = check_count("chunksize", chunksize, 1)
        if buffersize is not None:
            buffersize = check_count("buffersize", buffersize, 1)
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._start()
        # Through `_make_room` it holds this Executor, for as long as it has input to read.
        results = jobs.MapResults(
            self._scheduler, fn, self._make_room, deadline, chunksize, ordered, return_exceptions
        )
        if progress:
            from rpcfast._executor.progress import ProgressBar  # rich is slow to import

            results.job.on_end = ProgressBar(results.job, name_of(fn), iterables).end
        results.read(iterables, buffersize)
        return cast(Generator[_T, None, None], results)

    def interrupt(self, future: concurrent.futures.Future[Any]) -> None:
        """Cancel a task or, if it is running, stop it. A stopped one fails with CallCancelled."""
        if not isinstance(future, jobs.TaskFuture):
            raise TypeError(f"interrupt takes a future from Executor.submit, not {future!r}")
        self._check_process()
        future.interrupt()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and end the Executor's own processes once the rest have run."""
        if self._pid != _pid:
            return
        with self._start_lock, self._scheduler.lock:
            self._manager.close()
        if cancel_futures:
            self._scheduler.stop(None, None)
        if wait and self._is_started:
            _join(self._manager)

    def terminate_workers(self) -> None:
        """Send SIGTERM to its own processes, fail or cancel all tasks, and shut down.

        A group's workers get no signal: their tasks are stopped.
        """
        self._end_workers(signal.SIGTERM)

    def kill_workers(self) -> None:
        """Like `terminate_workers`, with SIGKILL."""
        self._end_workers(signal.SIGKILL)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt) and self._pid == _pid:
            _stop_for_ctrl_c(self._manager)
        self.shutdown()

    def _end_workers(self, number: int) -> None:
        self._check_process()
        with self._start_lock, self._scheduler.lock:
            self._manager.workers.send_signal(number)
            self._manager.abort(PoolWorkerLost("The Executor's workers were ended by its user."))

    def _check_process(self) -> None:
        if self._pid != _pid:
            raise RpcError("This Executor belongs to the process from which this one was forked.")

    def _start(self) -> None:
        self._check_process()
        with self._start_lock:
            if _exiting:
                raise RuntimeError("cannot schedule new futures after interpreter shutdown")
            self._scheduler.check_open()
            if self._is_started:
                return
            if main_script.is_importing():
                raise RpcError('Give an Executor its tasks under `if __name__ == "__main__":`.')
            self._manager.start(self._initializer)
            _started.add(self._manager)
            self._is_started = True

    def _make_room(self) -> None:
        """Keep the copies of arguments, and a flood of quick tasks, from filling memory."""
        scheduler = self._scheduler
        if scheduler.queued_bytes <= tuning.QUEUED_BYTES and scheduler.open_futures <= self._most:
            return
        if threading.current_thread() is self._manager.thread:
            return
        report_at = time.monotonic() + tuning.WAIT_REPORT_SECONDS
        while scheduler.queued_bytes > tuning.QUEUED_BYTES:
            _pause(tuning.RECALL_SECONDS)
            if time.monotonic() > report_at:
                report_at = math.inf
                _report_wait_for_room()
        if (count := scheduler.open_futures) > self._most:
            deadline = time.monotonic() + tuning.CATCH_UP_SECONDS
            while scheduler.open_futures > tuning.LONG_QUEUE // 2 and time.monotonic() < deadline:
                _pause(tuning.BATCH_SECONDS)
                if scheduler.open_futures <= count - tuning.CATCH_UP_TASKS:
                    count = scheduler.open_futures
                    deadline = time.monotonic() + tuning.CATCH_UP_SECONDS
            self._most = max(tuning.LONG_QUEUE, 2 * scheduler.open_futures)


def default_group() -> Worker | None:
    """The worker whose group `Executor()` would use, if any."""
    try:
        worker = lifecycle.current_worker()
    except RpcError:
        return None
    # Tasks that waited for one another's workers would never end.
    if is_group_task_thread():
        return None
    return worker if worker.world_size is None or len(worker.agent.live_peers()) > 1 else None


def _choose(workers: object) -> Workers:
    if isinstance(workers, Workers):
        return workers
    if workers is None:
        worker = default_group()
        return OwnProcesses(usable_cores()) if worker is None else GroupWorkers(worker, None)
    if isinstance(workers, numbers.Number):
        return OwnProcesses(check_count("workers", workers, 1))
    if not isinstance(workers, Iterable) or isinstance(workers, str | bytes | WorkerInfo):
        raise TypeError(f"workers must be a count, or a list of workers, not {workers!r}")
    worker = lifecycle.current_worker()
    names = {worker.agent.find(each).name for each in workers}
    if not names:
        raise ValueError("workers must not be an empty list.")
    return GroupWorkers(worker, names)


def _pause(seconds: float) -> None:
    """Unlike a sleep, this lends a handler's permit to the tasks."""
    with contextlib.suppress(CallTimeout):
        Future().wait(seconds)


@cache
def _report_wait_for_room() -> None:
    log.warning(
        "An Executor holds %d MiB in copies of queued tasks' arguments, and takes more tasks only "
        "as those start. Data that many tasks use needs no copies if it comes from share().",
        tuning.QUEUED_BYTES >> 20,
    )


def _stop_for_ctrl_c(manager: Manager) -> None:
    manager.abort(CallCancelled("The task was stopped by Ctrl-C."))


def _join(manager: Manager) -> None:
    if threading.current_thread() is manager.thread:
        raise RuntimeError("A future's callback cannot wait for its Executor. Pass wait=False.")
    try:
        manager.finished.wait()
    except KeyboardInterrupt:
        _stop_for_ctrl_c(manager)
        raise
    manager.thread.join()


def _has_unsent_work() -> bool:
    on_group = [each for each in list(_started) if isinstance(each.workers, GroupWorkers)]
    return any(each.scheduler.has_tasks() for each in on_group)


def _finish_at_exit() -> None:
    global _exiting
    _exiting = True
    # At a prompt, the last error need not be what ends the program.
    last_error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    by_ctrl_c = isinstance(last_error, KeyboardInterrupt)
    for manager in list(_started):
        manager.close()
        if by_ctrl_c:
            _stop_for_ctrl_c(manager)
    for manager in list(_started):
        _join(manager)


def _after_fork() -> None:
    global _pid
    _pid = os.getpid()
    _started.clear()


lifecycle.unsent_work.append(_has_unsent_work)
os.register_at_fork(after_in_child=_after_fork)
# As the standard executors do: unlike atexit, this runs while threads can still be started.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
