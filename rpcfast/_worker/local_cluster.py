"""LocalCluster: serving processes on this machine, which never outlive their parent.

Users' threads and the children's watchers both start processes, under `_lock`. The control thread
takes no lock: it only marks and kills children.
"""

import contextlib
import copy
import logging
import math
import os
import threading
import time
from collections import Counter
from types import TracebackType

from rpcfast._config.checks import check_count
from rpcfast._config.options import Options
from rpcfast._config.worker_info import WorkerInfo
from rpcfast._serialize.main_module import is_importing_main
from rpcfast._transport.socket_folder import sweep
from rpcfast._worker import lifecycle, processes, tuning
from rpcfast._worker.processes import Child, describe_exit
from rpcfast._worker.worker import Worker
from rpcfast.errors import RpcError, StartupError, WorkerLost

log = logging.getLogger("rpcfast")
_running: set["_Supervisor"] = set()


def ranks_coming_back(worker: Worker) -> set[int]:
    """The ranks that a LocalCluster around this worker is starting, or is about to."""
    return {rank for each in list(_running) if each.worker is worker for rank in each.starting()}


class LocalCluster:
    """Starts `n` serving processes, and joins them as rank 0 for the length of a `with` block.

    A script that guards its start with `if __name__ == "__main__":` is imported by each process,
    so its functions keep state in that process's globals. Otherwise they are sent by value.
    Each worker that dies comes back under its name and rank, up to `restarts` times.
    """

    def __init__(self, n: int, options: Options | None = None, *, restarts: int = 0) -> None:
        self._n, self._restarts = check_count("n", n), check_count("restarts", restarts)
        if options is not None and not isinstance(options, Options):
            raise TypeError(f"options must be an rpcfast.Options, not {options!r}")
        self._options = options
        self._supervisor: _Supervisor | None = None

    def __enter__(self) -> list[WorkerInfo]:
        if is_importing_main():
            raise RpcError('Start a LocalCluster under `if __name__ == "__main__":`.')
        if self._supervisor is not None:
            raise RpcError("This LocalCluster is running already.")
        options = Options() if self._options is None else copy.copy(self._options)
        options.secret = options.secret or os.urandom(32).hex()
        supervisor = _Supervisor(options, self._n + 1, self._restarts)
        try:
            workers = supervisor.start()
        except BaseException:
            supervisor.close()
            raise
        self._supervisor = supervisor
        return workers

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        supervisor = self._supervisor
        if supervisor is None or supervisor.pid != os.getpid():
            return
        # Unless the group finishes here, a worker may still be busy, or frozen.
        patience = math.inf if supervisor.is_open() else tuning.CLOSED_EARLIER_SECONDS
        try:
            lifecycle.shutdown(graceful=error is None)
            supervisor.wait_for_exits(
                patience if error is None else tuning.ABORT_SECONDS,
                hurry=isinstance(error, KeyboardInterrupt),
            )
        finally:
            self._supervisor = None
            supervisor.close()

    def pid(self, worker: str | int | WorkerInfo) -> int:
        """The id of the latest process of a worker, given by its name, rank or WorkerInfo."""
        supervisor = self._current()
        rank = supervisor.rank_of(worker)
        return supervisor.children[rank].pid if rank else os.getpid()

    def restart(self, worker: str | int | WorkerInfo) -> None:
        """Kill a worker if it still runs, start it again, and return when it serves.

        Its calls in flight raise WorkerLost. This does not count against `restarts`.
        """
        supervisor = self._current()
        rank = supervisor.rank_of(worker)
        if not rank:
            raise ValueError("Rank 0 is this process, which cannot restart itself.")
        supervisor.restart(rank)

    def add(self, n: int = 1) -> list[WorkerInfo]:
        """Start more workers, with the next ranks, and return them when they serve."""
        return self._current().add(check_count("n", n))

    def _current(self) -> "_Supervisor":
        supervisor = self._supervisor
        if supervisor is None or supervisor.pid != os.getpid() or not supervisor.is_open():
            raise RpcError("This LocalCluster is not running. Use it inside its `with` block.")
        return supervisor


class _Supervisor:
    """The processes of one `with` block."""

    def __init__(self, options: Options, world_size: int, restarts: int) -> None:
        self._options, self._world_size, self._restarts = options, world_size, restarts
        self.pid = os.getpid()
        self.worker: Worker | None = None  # once the group has formed
        self.children: dict[int, Child] = {}  # the latest of each rank
        self._restarted: Counter[int] = Counter()
        self._failed_starts: Counter[int] = Counter()
        self._lost: set[Child] = set()
        self._reported: set[Child] = set()  # whose exits are in the log
        self._lock = threading.RLock()
        self._closed = threading.Event()

    def start(self) -> list[WorkerInfo]:
        with processes.loopback_url() as url:
            if self._options.init_method == "env://":
                self._options.init_method = url
            children = [self._start(rank) for rank in range(1, self._world_size)]
            worker = lifecycle.start_worker(
                None, 0, self._world_size, self._options, lambda: _check_started(children)
            )
        with self._lock:
            self.worker = worker
            worker.group.listeners.append(self._members_changed)
            _running.add(self)
            for child in children:
                child.find_in(worker)
                if child.exited.is_set():  # too early for its watcher to do anything about it
                    threading.Thread(target=self._exited, args=(child,), daemon=True).start()
        return [worker.agent.find(child.rank).info for child in children]

    def is_open(self) -> bool:
        worker = self.worker
        return not (
            worker is None or self._closed.is_set() or worker.group.shutdown.finished.done()
        )

    def rank_of(self, worker: object) -> int:
        assert self.worker is not None
        peer = self.worker.agent.find(worker)
        if peer.rank and peer.rank not in self.children:
            raise ValueError(f"This LocalCluster did not start {peer.name!r}.")
        return peer.rank

    def starting(self) -> list[int]:
        assert self.worker is not None
        live = self.worker.group.membership.live
        return [
            rank
            for rank, child in list(self.children.items())
            if child.uid not in live
            and (self._may_restart(rank) or (child.uid is None and child.status is None))
        ]

    def _may_restart(self, rank: int) -> bool:
        return self._restarted[rank] < self._restarts and self.is_open()

    def _start(self, rank: int) -> Child:
        with self._lock:
            if self._closed.is_set():
                raise RpcError("This LocalCluster is not running any more.")
            child = Child(_serve, rank, self._options, (self._world_size,), self._exited)
            earlier, self.children[rank] = self.children.get(rank), child
            if earlier is not None:
                earlier.close()
                self._lost.discard(earlier)
                self._reported.discard(earlier)
        return child

    def restart(self, rank: int) -> None:
        self._wait_until_serving(self._start(rank))

    def add(self, count: int) -> list[WorkerInfo]:
        with self._lock:
            first = 1 + max(self.children, default=0)
            children = [self._start(rank) for rank in range(first, first + count)]
        return [self._wait_until_serving(child) for child in children]

    def _wait_until_serving(self, child: Child) -> WorkerInfo:
        assert self.worker is not None
        agent = self.worker.agent
        while True:
            # Joining takes one more step after we have heard of it, so only a reply will do.
            if child.find_in(self.worker) and (peer := agent.peers.get(child.uid or 0)):
                with contextlib.suppress(WorkerLost):  # its exit says more
                    agent.caller.call(peer, None, os.getpid, (), None, 0).wait()
                    return peer.info
            if child.exited.wait(tuning.POLL_SECONDS / 10):
                with self._lock:
                    if self.children[child.rank] is child:
                        _check_started([child])
                    child = self.children[child.rank]  # another thread has restarted it too

    def _members_changed(self, event: str, info: WorkerInfo) -> None:
        assert self.worker is not None
        child = self.children.get(info.id)
        if child is None or not child.find_in(self.worker):
            return
        if event == "lost" and child.uid not in self.worker.group.membership.live:
            self._lost.add(child)
            if self._may_restart(child.rank):
                child.kill()  # it may only be frozen

    def _exited(self, child: Child) -> None:
        assert child.status is not None
        rank = child.rank
        with self._lock:
            if self.worker is None or not self.is_open():
                return
            child.report_exit_to(self.worker)
            if self.children[rank] is not child or child in self._reported:
                return
            self._reported.add(child)
            self._failed_starts[rank] = 0 if child.uid else self._failed_starts[rank] + 1
            again, delay = (
                self._may_restart(rank),
                processes.restart_delay(self._failed_starts[rank]),
            )
        sequel = f" Restart {self._restarted[rank] + 1} of {self._restarts} follows." * again
        log.warning("Worker %s %s.%s", child, describe_exit(child.status), sequel)
        if not again or self._closed.wait(delay):
            return
        with self._lock:
            if self.children[rank] is child and self.is_open():
                try:
                    self._start(rank)
                except OSError as error:
                    log.error("Cannot restart worker %r: %s", child.name, error)
                    self._restarted[rank] = self._restarts
                else:
                    self._restarted[rank] += 1

    def wait_for_exits(self, patience: float, hurry: bool) -> None:
        """Kill those that still serve after `patience` or, in a hurry, that have not exited."""
        deadline, exiting = time.monotonic() + patience, []
        for child in self._stop_restarts():
            left = max(0, deadline - time.monotonic())
            if child.uid is None or child in self._lost:
                spared = child.status is not None
            elif hurry:
                spared = child.exited.wait(left)
            else:
                spared = left == math.inf or child.stops_serving(left)
            if spared:
                exiting.append(child)
            else:
                child.kill()
        processes.wait_for_exits(exiting)
        for child in exiting:
            if child.status and child not in self._reported:
                log.warning("Worker %s %s.", child, describe_exit(child.status))

    def _stop_restarts(self) -> list[Child]:
        with self._lock:
            self._closed.set()
            _running.discard(self)
            return list(self.children.values())

    def close(self) -> None:
        children = self._stop_restarts()
        for child in children:
            child.kill()
        for child in children:
            child.close()
            child.join_watcher()
        sweep()


def _check_started(children: list[Child]) -> None:
    for child in children:
        if child.exited.is_set():
            raise StartupError(
                f"The process for rank {child.rank} ended with status {child.status} before it "
                "joined. Its error is printed above."
            )


def _serve(rank: int, options: Options, world_size: int) -> None:
    processes.finish_with_parent(lifecycle.start_worker(None, rank, world_size, options))
    lifecycle.serve_until_shutdown()
