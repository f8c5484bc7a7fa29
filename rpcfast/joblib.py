"""A joblib backend, so that joblib and scikit-learn run on `rpcfast.Executor`."""

import contextlib
import copy
import math
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

try:
    import joblib
    from joblib.parallel import (
        AutoBatchingMixin,
        FallbackToBackend,
        ParallelBackendBase,
        SequentialBackend,
    )
except ModuleNotFoundError as error:
    if error.name != "joblib":
        raise
    raise ImportError(
        'rpcfast.joblib needs the joblib extra. In the checkout, run: pip install ".[joblib]"'
    ) from error

from rpcfast._executor import tuning
from rpcfast._executor.executor import Executor, default_group
from rpcfast._executor.workers import OwnProcesses
from rpcfast._runtime.cgroup import usable_cores
from rpcfast._runtime.threads import OwnTimer
from rpcfast._share.files import SharedFile
from rpcfast._share.plugin import array_reducer
from rpcfast._worker.worker import Worker

__all__ = ["register"]

_MODES = {"r": "r", "c": "c", "r+": "r+", "w+": "r+"}


def register() -> None:
    """Make `joblib.parallel_config(backend="rpcfast")` work.

    In a group the jobs run on the other workers, and otherwise on local processes.
    """
    joblib.register_parallel_backend("rpcfast", _Backend)


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """All of a `parallel_config` share one of these, so it gives each `Parallel` a copy."""

    supports_retrieve_callback = supports_inner_max_num_threads = True
    default_n_jobs = -1
    parallel: Any = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        n_jobs = self.default_n_jobs if n_jobs is None else n_jobs
        if n_jobs > 0:
            return n_jobs
        if (worker := default_group()) is None:
            return max(usable_cores() + 1 + n_jobs, 1)
        # With one job, joblib would run everything in this process.
        return max(len(_others(worker)) + 1 + n_jobs, 2 if n_jobs == -1 else 1)

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **settings: Any) -> int:
        count = self.effective_n_jobs(n_jobs)
        if count == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        if self.parallel is not parallel:
            own = copy.copy(self)
            own.parallel = parallel
            raise FallbackToBackend(own)
        settings = self.backend_kwargs | settings
        worker = default_group()
        workers: Any = count
        if worker is not None:
            others = _others(worker)
            workers = others[:count] if n_jobs not in (None, -1) and count < len(others) else None
        choice = _Choice(
            os.getpid(),
            worker,
            workers,
            self._prepare_worker_env(count) if worker is None else {},
            settings.get("retries", 0),
            settings.get("initializer"),
            tuple(settings.get("initargs", ())),
        )
        self._idle_seconds = settings.get("idle_worker_timeout") or tuning.IDLE_JOBLIB_SECONDS
        self._executor: Any = _latest.executor_for(choice)
        self._thread_limit = None if worker is None else self.inner_max_num_threads
        self._futures: set[Future[Any]] = set()
        self._arrays = _Arrays(settings.get("max_nbytes"), settings.get("mmap_mode"), worker)
        return count

    def submit(self, func: Callable[[], Any], callback: Callable[..., Any] | None = None) -> Any:
        if self._thread_limit is not None:
            func = partial(_with_thread_limit, self._thread_limit, func)
        token = array_reducer.set(self._arrays.reduce)
        try:
            future = self._executor.submit(func)
        finally:
            array_reducer.reset(token)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def stop_call(self) -> None:
        self._arrays.forget()  # they may be changed before the next

    def terminate(self) -> None:
        self.reset_batch_stats()
        self._executor = None
        _latest.drop_after(self._idle_seconds)

    def abort_everything(self, ensure_ready: bool = True) -> None:
        # Those that wait come first, or they would take the places of those that are stopped.
        for future in sorted(self._futures.copy(), key=Future.running):
            self._executor.interrupt(future)


def _others(worker: Worker) -> list[str]:
    return [peer.name for peer in worker.agent.live_peers() if peer is not worker.agent.own]


def _with_thread_limit(limit: int, jobs: Callable[[], Any]) -> Any:
    """A group's worker has loaded its libraries, so it is too late for the environment."""
    from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

    with threadpool_limits(limit):
        return jobs()


class _Choice(NamedTuple):
    """What an Executor was made for."""

    pid: int
    worker: Worker | None
    workers: int | list[str] | None
    variables: dict[str, str]
    retries: int
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]


class _LatestExecutor:
    """Keeps an Executor from one `Parallel` to the next, since processes are slow to start.

    One that is dropped here shuts down once no `Parallel` uses it.
    """

    def __init__(self) -> None:
        self._kept: tuple[_Choice, Executor] | None = None
        self._timer: threading.Timer | None = None

    def executor_for(self, choice: _Choice) -> Executor:
        kept = self._kept
        try:
            if kept is not None and kept[0] == choice and kept[1]._scheduler.broken is None:
                return kept[1]
        except (ValueError, RuntimeError):  # other arrays or tensors are among the initargs
            pass
        workers: Any = choice.workers
        if choice.worker is None:
            workers = OwnProcesses(workers, choice.variables)
        executor = Executor(
            workers, None, choice.initializer, choice.initargs, retries=choice.retries
        )
        self._kept = choice, executor
        return executor

    def drop_after(self, seconds: float) -> None:
        timer = OwnTimer("rpcfast-joblib", seconds, self._drop)
        earlier, self._timer = self._timer, timer
        if earlier is not None:
            earlier.cancel()
        with contextlib.suppress(RuntimeError):  # the program is ending, and the Executor with it
            timer.start()

    def _drop(self) -> None:
        if self._timer is threading.current_thread():
            self._kept = None


_latest = _LatestExecutor()


class _Arrays:
    """How the arrays of one `Parallel` travel: a memmap as its file, and a large one once."""

    def __init__(self, max_nbytes: int | None, mode: str | None, worker: Worker | None) -> None:
        if mode is not None and mode not in _MODES:
            raise ValueError(f"mmap_mode must be None or one of {list(_MODES)}, not {mode!r}")
        self._max_nbytes = math.inf if max_nbytes is None or mode is None else max_nbytes
        self._mode, self._is_local = _MODES.get(mode or "r", "r"), worker is None
        self._shared: dict[int, tuple[object, Any]] = {}  # by id, for as long as the array lives

    def reduce(self, array: Any, is_global: bool) -> Any:
        import numpy

        from rpcfast._share import arrays

        if type(array) not in (numpy.ndarray, numpy.memmap):
            return None
        if (reduction := arrays.refer_to_memmap(array, self._is_local)) is not None:
            return reduction
        if is_global or array.nbytes <= self._max_nbytes:  # a global must show its changes
            return None
        key, shared = id(array), self._shared
        if (known := shared.get(key)) is None:
            watch = weakref.ref(array, lambda _: shared.pop(key, None))
            known = shared[key] = watch, arrays.store(array, SharedFile(), self._mode)
        return known[1]

    def forget(self) -> None:
        self._shared.clear()
