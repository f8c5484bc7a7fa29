"""Executor: the interface of ProcessPoolExecutor, over a group's workers or its own processes."""

import concurrent.futures
import contextvars
import itertools
import math
import numbers
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from rpcfast._config.checks import check_count
from rpcfast._config.worker_info import WorkerInfo
from rpcfast._executor import inheritance, runner, tuning
from rpcfast._executor.scheduler import Scheduler
from rpcfast._executor.tasks import MapJob, SubmittedTask, Task, collect
from rpcfast._executor.workers import GroupWorkers, OwnProcesses, Workers
from rpcfast._processes import main_script
from rpcfast._rpc.plugins import name_of
from rpcfast._runtime.cgroup import usable_cores
from rpcfast._worker import lifecycle
from rpcfast._worker.worker import Worker
from rpcfast.errors import RpcError

_P = ParamSpec("_P")
_T = TypeVar("_T")

_started: weakref.WeakSet[Scheduler] = weakref.WeakSet()
_on_group: weakref.WeakSet[Scheduler] = weakref.WeakSet()
_exiting = False


class Executor(concurrent.futures.Executor):
    """Runs tasks on workers, one at a time on each, and survives the workers' deaths.

    `workers` is a list of the running group's workers, or a count of local processes to start.
    None means all other workers of the running group or, with no group, a process for each core.
    A task whose worker dies fails with WorkerLost, or runs again up to `retries` times.

    `max_workers`, `mp_context` and `max_tasks_per_child` are there for programs written for
    ProcessPoolExecutor. Processes always start afresh, whatever `mp_context` says.
    """

    __module__ = "rpcfast"

    def __init__(
        self,
        workers: int | Iterable[str | int | WorkerInfo] | None = None,
        *,
        retries: int = 0,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        max_workers: int | None = None,
        mp_context: object = None,
        max_tasks_per_child: int | None = None,
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a callable, not {initializer!r}")
        if max_workers is not None:
            if workers is not None:
                raise TypeError("Pass workers or max_workers, not both.")
            workers = check_count("max_workers", max_workers, 1)
        self._workers, self._max_workers = _choose(workers)  # Dask and others read the second
        limit = math.inf
        if max_tasks_per_child is not None:
            limit = check_count("max_tasks_per_child", max_tasks_per_child, 1)
            if isinstance(self._workers, GroupWorkers):
                raise ValueError("max_tasks_per_child needs a count of processes for `workers`.")
        if isinstance(self._workers, OwnProcesses):
            initargs, self._workers.inherited = inheritance.extract(initargs)
        self._scheduler = Scheduler(
            self._workers, check_count("retries", retries), (initializer, tuple(initargs)), limit
        )
        self._pid = os.getpid()
        self._is_started = False
        self._long_queue = tuning.LONG_QUEUE
        weakref.finalize(self, self._scheduler.close).atexit = False

    def submit(
        self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> concurrent.futures.Future[_T]:
        """Queue `fn(*args, **kwargs)`, and return its future."""
        task = SubmittedTask(fn, args, kwargs, self._scheduler.lock)
        self._enqueue(task)
        if len(self._scheduler.queue) > self._long_queue:
            self._let_workers_catch_up()
        return task.future

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        progress: bool = False,
    ) -> Iterator[_T]:
        """Like the built-in `map`, with the input read at once and the calls made in parallel.

        `progress` shows a bar on stderr. Small tasks need no `chunksize` to be fast.
        """
        chunksize = check_count("chunksize", chunksize, 1)
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        rows, count = collect(iterables)
        if chunksize == 1:
            job = MapJob(fn, rows, count)
        else:
            chunks = iter(lambda: list(itertools.islice(rows, chunksize)), [])
            job = MapJob(_run_chunk, ((fn, each) for each in chunks), math.ceil(count / chunksize))
        if progress and count:
            from rpcfast._executor.progress import ProgressBar  # rich is slow to import

            bar = ProgressBar(job, name_of(fn), count, chunksize)
            job.on_end = bar.end
            bar.start()
        try:
            self._enqueue(job)
        except BaseException:
            job.on_end()
            raise
        results = job.results(deadline, self._scheduler.cancel)
        return results if chunksize == 1 else _flatten(results)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and end the Executor's own processes once the rest have run."""
        scheduler = self._scheduler
        if os.getpid() != self._pid:
            return
        with scheduler.lock:
            scheduler.close()
        if cancel_futures:
            scheduler.cancel()
        if wait and self._is_started:
            _join(scheduler)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt) and os.getpid() == self._pid:
            if isinstance(self._workers, OwnProcesses):
                self._scheduler.interrupt()
            else:  # a group's workers hear no Ctrl-C, so their tasks are left behind
                self._scheduler.abort()
        self.shutdown()

    def _enqueue(self, entry: Task | MapJob) -> None:
        scheduler = self._scheduler
        if os.getpid() != self._pid:
            raise RpcError("This Executor belongs to the process from which this one was forked.")
        if isinstance(self._workers, GroupWorkers):
            entry.context = contextvars.copy_context()
        with scheduler.lock:
            if scheduler.broken is not None:
                raise BrokenProcessPool(*scheduler.broken.args) from scheduler.broken.__cause__
            if scheduler.closing or _exiting:
                cause = "interpreter shutdown" if _exiting else "shutdown"
                raise RuntimeError(f"cannot schedule new futures after {cause}")
            if not self._is_started:
                self._start()
            scheduler.queue.append(entry)
        scheduler.wake()

    def _start(self) -> None:
        if main_script.is_importing():
            raise RpcError('Give an Executor its tasks under `if __name__ == "__main__":`.')
        self._workers.prepare()
        if isinstance(self._workers, GroupWorkers):
            _on_group.add(self._scheduler)
        _started.add(self._scheduler)
        self._is_started = True
        self._scheduler.thread.start()

    def _let_workers_catch_up(self) -> None:
        """Keep a flood of quick tasks from filling memory with futures."""
        waiting = self._scheduler.queue
        if threading.current_thread() is self._scheduler.thread:
            return
        length, deadline = len(waiting), time.monotonic() + tuning.CATCH_UP_SECONDS
        while len(waiting) > tuning.LONG_QUEUE // 2 and time.monotonic() < deadline:
            time.sleep(tuning.BATCH_SECONDS)
            if len(waiting) <= length - tuning.CATCH_UP_TASKS:
                length, deadline = len(waiting), time.monotonic() + tuning.CATCH_UP_SECONDS
        self._long_queue = max(tuning.LONG_QUEUE, 2 * len(waiting))


def default_group() -> Worker | None:
    """The worker whose group `Executor()` would use, if any."""
    try:
        worker = lifecycle.current_worker()
    except RpcError:
        return None
    # Tasks that waited for one another's workers would never end.
    if runner.is_group_task_thread():
        return None
    return worker if worker.world_size is None or len(worker.agent.peers) > 1 else None


def _choose(workers: object) -> tuple[Workers, int]:
    """The source of workers, and how many it has now."""
    if workers is None:
        if (worker := default_group()) is None:
            return _choose(usable_cores())
        group = GroupWorkers(worker, None)
    elif isinstance(workers, numbers.Number):
        size = check_count("workers", workers, 1)
        return OwnProcesses(size), size
    elif isinstance(workers, Iterable) and not isinstance(workers, str | bytes | WorkerInfo):
        worker = lifecycle.current_worker()
        names = {worker.agent.find(each).name for each in workers}
        if not names:
            raise ValueError("workers must not be an empty list.")
        group = GroupWorkers(worker, names)
    else:
        raise TypeError(f"workers must be a count, or a list of workers, not {workers!r}")
    return group, max(1, len(group.members()))


def _run_chunk(function: Callable[..., _T], rows: list[tuple[Any, ...]]) -> list[_T]:
    return [function(*row) for row in rows]


def _flatten(chunks: Iterator[list[_T]]) -> Iterator[_T]:
    for chunk in chunks:
        yield from chunk


def _join(scheduler: Scheduler) -> None:
    if threading.current_thread() is scheduler.thread:
        raise RuntimeError("A future's callback cannot wait for its Executor. Pass wait=False.")
    scheduler.finished.wait()
    scheduler.thread.join()


def _finish_at_exit() -> None:
    global _exiting
    _exiting = True
    for scheduler in list(_started):
        scheduler.close()
    for scheduler in list(_started):
        _join(scheduler)


def _after_fork() -> None:
    _started.clear()
    _on_group.clear()


lifecycle.unsent_work.append(lambda: any(each.has_tasks() for each in list(_on_group)))
os.register_at_fork(after_in_child=_after_fork)
# As the standard executors do: unlike atexit, this runs while threads can still be started.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
