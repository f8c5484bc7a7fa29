"""LocalCluster: serving processes on this machine, which never outlive their parent."""

import contextlib
import copy
import math
import os
from collections.abc import Callable, Iterator
from types import TracebackType

from rpcfast._config.checks import check_count
from rpcfast._config.options import Options
from rpcfast._config.worker_info import WorkerInfo
from rpcfast._processes import main_script, serving, spawn, thread_limits, tuning
from rpcfast._processes.child import Process
from rpcfast._processes.supervised import Placement, SupervisedWorkers
from rpcfast._processes.supervisor import Supervisor
from rpcfast._worker import lifecycle
from rpcfast.errors import RpcError


class LocalCluster:
    """Starts `n` serving processes, and joins them as rank 0 for the length of a `with` block.

    Each worker that dies comes back under its name and rank, up to `restarts` times. A script
    that guards its start with `if __name__ == "__main__":` is imported by each process.
    """

    __module__ = "rpcfast"

    def __init__(self, n: int, options: Options | None = None, *, restarts: int = 0) -> None:
        self._n, self._restarts = check_count("n", n), check_count("restarts", restarts)
        if options is not None and not isinstance(options, Options):
            raise TypeError(f"options must be an rpcfast.Options, not {options!r}")
        self._options = options
        self._running: SupervisedWorkers | None = None

    def _place(self) -> Placement:
        return _ThisHost(self._n)

    def __enter__(self) -> list[WorkerInfo]:
        kind = type(self).__name__
        if main_script.is_importing():
            raise RpcError(f'Start a {kind} under `if __name__ == "__main__":`.')
        if self._running is not None:
            raise RpcError(f"This {kind} is running already.")
        lifecycle.check_not_initialized()
        options = Options() if self._options is None else copy.copy(self._options)
        options.secret = options.secret or os.urandom(32).hex()
        running = SupervisedWorkers(self._place(), self._restarts)
        try:
            workers = running.start(options)
        except BaseException:
            running.close()
            raise
        self._running = running
        return workers

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if (running := self._take()) is None:
            return
        # Unless the group finishes here, a worker may still be busy, or frozen.
        patience = math.inf if running.is_open() else tuning.CLOSED_EARLIER_SECONDS
        try:
            lifecycle.shutdown(graceful=error is None)
            running.wait_for_exits(
                patience if error is None else tuning.ABORT_SECONDS,
                hurry=isinstance(error, KeyboardInterrupt),
            )
        finally:
            self._running = None
            running.close()

    def start(self) -> list[WorkerInfo]:
        """The first half of the `with` block, for notebooks. Returns the workers."""
        workers = self.__enter__()
        lifecycle.after_shutdown.append(self._close_after_shutdown)
        return workers

    def close(self) -> None:
        """The second half, which `shutdown` does too. Does nothing if it is not running."""
        self.__exit__(None, None, None)

    def _close_after_shutdown(self, was_graceful: bool) -> None:
        if (running := self._take()) is not None:
            self._running = None
            with contextlib.closing(running):
                patience = math.inf if was_graceful else tuning.CLOSED_EARLIER_SECONDS
                running.wait_for_exits(patience, hurry=False)

    def _take(self) -> SupervisedWorkers | None:
        """What the caller must close. A fork leaves that to its parent."""
        with contextlib.suppress(ValueError):  # it runs in a `with` block
            lifecycle.after_shutdown.remove(self._close_after_shutdown)
        running = self._running
        return running if running is not None and running.pid == os.getpid() else None

    def pid(self, worker: str | int | WorkerInfo) -> int:
        """The id of the latest process of a worker, given by its name, rank or WorkerInfo."""
        running = self._current()
        rank = running.rank_of(worker)
        return running.processes[rank].pid if rank else os.getpid()

    def restart(self, worker: str | int | WorkerInfo) -> None:
        """Kill a worker if it still runs, start it again, and return when it serves.

        Its calls in flight raise WorkerLost. This does not count against `restarts`.
        """
        running = self._current()
        rank = running.rank_of(worker)
        if not rank:
            raise ValueError("Rank 0 is this process, which cannot restart itself.")
        running.restart(rank)

    def add(self, n: int = 1) -> list[WorkerInfo]:
        """Start more workers, with the next ranks, and return them when they serve."""
        return self._current().add(check_count("n", n))

    def _current(self) -> SupervisedWorkers:
        running = self._running
        if running is None or running.pid != os.getpid() or not running.is_open():
            raise RpcError(
                f"This {type(self).__name__} is not running. Use it inside its `with` block, or "
                "after `start`."
            )
        return running


class _ThisHost:
    def __init__(self, count: int) -> None:
        self._count = count

    @contextlib.contextmanager
    def open(self, supervisor: Supervisor, options: Options) -> Iterator[int]:
        self._supervisor, self._options = supervisor, options
        if options.init_method.startswith("file:") and not options.advertise_address:
            options.bind_address = options.bind_address or "127.0.0.1"
        with serving.loopback_url() as url:
            if options.init_method == "env://":
                options.init_method = url
            yield self._count

    def start(self, rank: int, on_exit: Callable[[Process], None]) -> Process:
        child = spawn.python_child(
            serving.serve,
            (rank, self._options, self._count + 1),
            rank=rank,
            index=rank - 1,
            on_exit=on_exit,
            parent=spawn.Parent.capture(),
            env=thread_limits.environment_for(max(rank, self._count)),
        )
        return self._supervisor.start(child)

    def note_wait(self) -> None:
        pass

    def close(self) -> None:
        pass
