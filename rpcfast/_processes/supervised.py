"""The workers of a running cluster: keeps their processes and the group's view of them in step.

Users' threads and the supervisor's both start processes, under `_lock`, which is never held during
a wait. The control thread takes no lock: it only marks and kills processes.
"""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from rpcfast._config.options import Options
from rpcfast._config.worker_info import WorkerInfo
from rpcfast._processes import tuning
from rpcfast._processes.child import Process, wait_for_exits
from rpcfast._processes.restarts import RestartPolicy
from rpcfast._processes.serving import REPLACE_SIGNAL
from rpcfast._processes.supervisor import Supervisor
from rpcfast._worker import lifecycle
from rpcfast._worker.worker import Worker
from rpcfast.errors import RpcError, StartupError, WorkerLost

log = logging.getLogger("rpcfast")
_running: set["SupervisedWorkers"] = set()


class Placement(Protocol):
    """Where a cluster's workers run."""

    def open(
        self, supervisor: Supervisor, options: Options
    ) -> contextlib.AbstractContextManager[int]:
        """Complete the group's options. Gives the count of workers, while the group forms."""

    def start(self, rank: int, on_exit: Callable[[Process], None]) -> Process:
        """Start a worker, where any earlier one of that rank ran. Raises OSError."""

    def note_wait(self) -> None:
        """Called again and again while the group forms."""

    def close(self) -> None:
        """End what the supervisor cannot end by killing its children."""


def find(worker: Worker, uid: int) -> Process | None:
    """The process of a member of this worker's group, if a cluster here supervises it."""
    cluster = _cluster_of(worker)
    processes = list(cluster.processes.values()) if cluster else []
    return next((process for process in processes if process.uid == uid), None)


def replace(worker: Worker, uid: int) -> bool:
    """Kill that member and start it again, without waiting. False if it is not supervised here."""
    cluster, process = _cluster_of(worker), find(worker, uid)
    if cluster and process:
        cluster.replace(process)
    return process is not None


def ranks_coming_back(worker: Worker) -> set[int]:
    """The ranks that a cluster around this worker is starting, or is about to."""
    cluster = _cluster_of(worker)
    return cluster.starting() if cluster else set()


def _cluster_of(worker: Worker) -> "SupervisedWorkers | None":
    return next((each for each in list(_running) if each.worker is worker), None)


class SupervisedWorkers:
    def __init__(self, placement: Placement, restarts: int) -> None:
        self.pid = os.getpid()
        self.worker: Worker | None = None  # once the group has formed
        self.processes: dict[int, Process] = {}  # the latest of each rank
        self._placement, self._policy = placement, RestartPolicy(restarts)
        self._lost: set[Process] = set()
        self._handled: set[Process] = set()  # whose exits have been dealt with
        self._due: set[Process] = set()  # whose successors wait for their time
        self._lock = threading.RLock()
        self._closed = False
        self._supervisor = Supervisor()

    def start(self, options: Options) -> list[WorkerInfo]:
        with self._placement.open(self._supervisor, options) as count:
            processes = [self._start(rank) for rank in range(1, count + 1)]
            check = partial(self._check_started, processes)
            worker = lifecycle.start_worker(None, 0, count + 1, options, check)
        with self._lock:
            self.worker = worker
            worker.group.listeners.append(self._members_changed)
            _running.add(self)
            for process in processes:
                process.find_in(worker)
                if process.status is not None:  # too early for anything to be done about it
                    self._supervisor.after(0, self._exited, process)
        return [worker.agent.find(process.rank).info for process in processes]

    def _check_started(self, processes: list[Process]) -> None:
        self._placement.note_wait()
        for process in processes:
            if process.exited.is_set():
                raise _failed_start(process)

    def is_open(self) -> bool:
        worker = self.worker
        return not (worker is None or self._closed or worker.group.shutdown.finished.done())

    def rank_of(self, worker: object) -> int:
        assert self.worker is not None
        peer = self.worker.agent.find(worker)
        if peer.rank and peer.rank not in self.processes:
            raise ValueError(f"This cluster did not start {peer.name!r}.")
        return peer.rank

    def starting(self) -> set[int]:
        assert self.worker is not None
        live = self.worker.group.membership.live
        with self._lock:
            # An exit that has not been dealt with may be one that asks for a replacement.
            return {
                rank
                for rank, process in self.processes.items()
                if process.uid not in live
                and (process in self._due or process not in self._handled)
                and self.is_open()
            }

    def _start(self, rank: int) -> Process:
        with self._lock:
            if self._closed:
                raise RpcError("This cluster is not running any more.")
            if earlier := self.processes.get(rank):
                earlier.kill()
            process = self.processes[rank] = self._placement.start(rank, self._exited)
            for marked in self._lost, self._handled, self._due:
                marked -= {earlier}
        return process

    def restart(self, rank: int) -> None:
        self._wait_until_serving(self._start(rank))

    def add(self, count: int) -> list[WorkerInfo]:
        with self._lock:
            first = 1 + max(self.processes, default=0)
            processes = [self._start(rank) for rank in range(first, first + count)]
        return [self._wait_until_serving(process) for process in processes]

    def replace(self, process: Process) -> None:
        """Start its successor, unless it has one."""
        with self._lock:
            if self.processes[process.rank] is process and self.is_open():
                try:
                    self._start(process.rank)
                except OSError as error:
                    self._due.discard(process)
                    log.error("Cannot restart worker %r: %s", process.name, error)

    def _wait_until_serving(self, process: Process) -> WorkerInfo:
        assert self.worker is not None
        agent = self.worker.agent
        while True:
            # Joining takes one more step after we have heard of it, so only a reply will do.
            if process.find_in(self.worker) and (peer := agent.peers.get(process.uid or 0)):
                with contextlib.suppress(WorkerLost):  # its exit says more
                    agent.caller.call(peer, None, os.getpid, (), None, 0).wait()
                    return peer.info
            if process.exited.wait(tuning.POLL_SECONDS / 10):
                with self._lock:
                    if self.processes[process.rank] is process:
                        raise _failed_start(process)
                    process = self.processes[process.rank]  # another thread has restarted it too

    def _members_changed(self, event: str, info: WorkerInfo) -> None:
        assert self.worker is not None
        process = self.processes.get(info.id)
        if process is None or not process.find_in(self.worker):
            return
        if event == "lost" and process.uid not in self.worker.group.membership.live:
            self._lost.add(process)
            process.kill()  # it may only be frozen, and must not wake beside a successor

    def _exited(self, process: Process) -> None:
        rank, policy = process.rank, self._policy
        with self._lock:
            if self.worker is None or not self.is_open():
                return
            process.report_exit_to(self.worker)
            if self.processes[rank] is not process or process in self._handled:
                return
            self._handled.add(process)
            if process.status == -REPLACE_SIGNAL:
                self.replace(process)
                return
            delay, sequel = policy.after_exit(rank, had_started=process.uid is not None), ""
            if delay is not None:
                self._due.add(process)
                self._supervisor.after(delay, self.replace, process)
                sequel = f" Restart {policy.restarts[rank]} of {policy.limit} follows."
        log.warning("Worker %s %s.%s", process, process.describe_exit(), sequel)

    def wait_for_exits(self, patience: float, hurry: bool) -> None:
        """Kill those that still serve after `patience` or, in a hurry, that have not exited."""
        deadline, exiting = time.monotonic() + patience, []
        for process in self._stop_restarts():
            left = max(0, deadline - time.monotonic())
            if process.uid is None or process in self._lost:
                spared = process.status is not None
            elif hurry:
                spared = process.exited.wait(left)
            else:
                spared = left == math.inf or process.stopped_serving.wait(left)
            if spared:
                exiting.append(process)
            else:
                process.kill()
        wait_for_exits(exiting)
        for process in exiting:
            if process.status and process not in self._handled:
                log.warning("Worker %s %s.", process, process.describe_exit())

    def _stop_restarts(self) -> list[Process]:
        with self._lock:
            self._closed = True
            _running.discard(self)
            return list(self.processes.values())

    def close(self) -> None:
        self._stop_restarts()
        try:
            self._placement.close()
        finally:
            self._supervisor.close()


def _failed_start(process: Process) -> StartupError:
    return StartupError(
        f"Worker {process} {process.describe_exit()} before it joined. Any error of its own is "
        "printed above."
    )
