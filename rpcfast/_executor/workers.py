"""Where an Executor's workers come from: a running group, or processes of its own.

These objects belong to the manager thread. Other threads only call `wake`, and set `_changed`.
"""

import logging
import math
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from typing import Any

from rpcfast._config.options import Options
from rpcfast._executor import inheritance, runner, tuning
from rpcfast._executor.journal import Journal
from rpcfast._processes import serving, spawn
from rpcfast._processes.child import Child, describe_exit, wait_for_exits
from rpcfast._processes.restarts import restart_delay
from rpcfast._processes.supervised import ranks_coming_back
from rpcfast._processes.supervisor import Supervisor
from rpcfast._processes.thread_limits import environment_for
from rpcfast._rpc.agent import Agent
from rpcfast._rpc.peer import Peer
from rpcfast._runtime.files import anonymous_file
from rpcfast._worker import lifecycle
from rpcfast._worker.worker import Worker
from rpcfast.errors import WorkerLost

log = logging.getLogger("rpcfast")


class PoolWorkerLost(WorkerLost, BrokenProcessPool):
    """A WorkerLost that programs written for ProcessPoolExecutor catch too."""


class Workers:
    agent: Agent  # once it is open
    _changed = True

    def prepare(self) -> None:
        """On the thread that submits the first task."""

    def open(self, wake: Callable[[], None]) -> None:
        self._wake = wake

    def _note_change(self, *_: object) -> None:
        self._changed = True
        self._wake()

    def arrivals(self, demand: int) -> list[tuple[Peer, Journal | None]]:
        """The workers that are new. `demand` is how many could be kept busy."""
        raise NotImplementedError

    def initialized(self, peer: Peer) -> None:
        """It has run the initializer."""

    def retire(self, peer: Peer) -> None:
        raise NotImplementedError

    def interrupt(self, peer: Peer) -> None:
        raise NotImplementedError

    def explain(self, peer: Peer, error: BaseException) -> str:
        """The message for a task that was lost with this worker."""
        return str(error)

    def none_left(self) -> BaseException | None:
        """Asked while there is no worker. The error for tasks, unless one is expected."""
        return None

    def close(self, patient: bool) -> None:
        raise NotImplementedError


class GroupWorkers(Workers):
    """The members with these names, in any incarnation; or all others, if `names` is None."""

    def __init__(self, worker: Worker, names: set[str] | None) -> None:
        self._worker, self._names, self.agent = worker, names, worker.agent
        self._seen: set[int] = set()
        self._changed_at = time.monotonic()
        self._had_any = names is not None or len(worker.agent.peers) > 1

    def members(self) -> list[Peer]:
        return [peer for peer in self.agent.live_peers() if self._takes(peer) and not peer.leaving]

    def _takes(self, peer: Peer) -> bool:
        return peer is not self.agent.own if self._names is None else peer.name in self._names

    def open(self, wake: Callable[[], None]) -> None:
        super().open(wake)
        self._worker.group.listeners.append(self._note_change)

    def arrivals(self, demand: int) -> list[tuple[Peer, Journal | None]]:
        if not self._changed:
            return []
        self._changed, self._changed_at = False, time.monotonic()
        members = self.members()
        new = [peer for peer in members if peer.uid not in self._seen]
        self._seen = {peer.uid for peer in members}
        self._had_any |= bool(members)
        return [(peer, None) for peer in new]

    def none_left(self) -> BaseException | None:
        if self._worker.group.shutdown.finished.done():
            return PoolWorkerLost("The task did not run, because this worker has left its group.")
        if any(map(self._would_take, self._ranks_coming_back())):
            return None
        # The first worker of an elastic group gets as long to come as a call gets to end.
        limit = tuning.REJOIN_SECONDS if self._had_any else self._worker.options.rpc_timeout
        if self._changed or time.monotonic() < self._changed_at + (limit or math.inf):
            return None
        return PoolWorkerLost("The task did not run, because the Executor has no worker left.")

    def _ranks_coming_back(self) -> set[int]:
        worker = self._worker
        return ranks_coming_back(worker) | worker.group.shutdown.ranks_coming_back()

    def _would_take(self, rank: int) -> bool:
        earlier = self.agent.directory.get(rank)
        return self._names is None or (earlier is not None and earlier.name in self._names)

    def close(self, patient: bool) -> None:
        self._worker.group.listeners.remove(self._note_change)


class OwnProcesses(Workers):
    """Up to `size` children, started as tasks need them, in a private group with this process."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.inherited: list[Any] = []  # by each child, for the initializer
        self._resources = ExitStack()
        self._children: dict[int, Child] = {}  # by rank, which is never used twice
        self._journals: dict[int, Journal] = {}  # of those that have not joined
        self._ready: set[int] = set()
        self._retired: set[int] = set()
        self._last_rank = 0
        self._killed_starts = 0
        self._next_start = 0.0
        self._last_exits: dict[int, int] = {}

    def prepare(self) -> None:
        # Now, since the script's `__file__` is gone by the time that tasks run at exit.
        self._parent = spawn.Parent.capture()
        self._environment = environment_for(self._size)

    def open(self, wake: Callable[[], None]) -> None:
        super().open(wake)
        self._supervisor = Supervisor()
        options = self._options = Options(
            init_method=self._resources.enter_context(serving.loopback_url()),
            init_timeout=0,
            secret=os.urandom(32).hex(),
            heartbeat_timeout=tuning.HEARTBEAT_SECONDS,
        )
        # The environment's values for these are meant for the user's own group.
        options.bind_address = options.advertise_address = options.port_range = None
        self._worker = lifecycle.start_private_worker(0, options)
        self._resources.callback(lifecycle.close_private_worker, self._worker)
        self.agent = self._worker.agent
        runner.refuse_rrefs(self._worker)
        self._worker.group.listeners.append(self._note_change)

    def arrivals(self, demand: int) -> list[tuple[Peer, Journal | None]]:
        new: list[tuple[Peer, Journal | None]] = []
        if self._changed:
            self._changed = False
            for rank, child in list(self._children.items()):
                if child.exited.is_set():
                    self._bury(child)
                elif rank in self._journals and child.find_in(self._worker):
                    if (peer := self.agent.peers.get(child.uid or 0)) is not None:
                        new.append((peer, self._journals.pop(rank)))
                elif child.uid and child.uid not in self._worker.group.membership.live:
                    self._drop(child)
        while len(self._children) - len(self._retired) < min(self._size, demand):
            if time.monotonic() < self._next_start:
                break
            self._start()
        return new

    def _start(self) -> None:
        self._last_rank += 1
        inherited, descriptors = inheritance.pack(self.inherited)
        file = anonymous_file("rpcfast-journal", tuning.JOURNAL_BYTES)
        try:
            self._journals[self._last_rank] = Journal(file)
            child = spawn.python_child(
                runner.serve_process,
                (self._last_rank, self._options, file, inherited),
                rank=self._last_rank,
                index=self._last_rank - 1,
                on_exit=self._note_change,
                parent=self._parent,
                env=self._environment,
                descriptors=[file, *descriptors],
            )
            self._children[self._last_rank] = self._supervisor.start(child)
        finally:
            os.close(file)

    def _drop(self, child: Child) -> None:
        """Its links have closed. Unless it is retiring, it is of no more use."""
        if child.rank not in self._retired and not child.exited.wait(tuning.POLL_SECONDS):
            child.kill()

    def _bury(self, child: Child) -> None:
        assert child.status is not None
        rank, how = child.rank, describe_exit(child.status)
        child.report_exit_to(self._worker)
        del self._children[rank]
        self._journals.pop(rank, None)
        self._last_exits[rank] = child.status
        if len(self._last_exits) > self._size:
            del self._last_exits[next(iter(self._last_exits))]
        if rank not in self._ready:
            self._killed_starts += 1
            was_killed = -child.status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
            if not was_killed or self._killed_starts > tuning.KILLED_STARTS * self._size:
                raise BrokenProcessPool(
                    f"The Executor's worker {child} {how} before it could take a task. "
                    "Any error of its own is printed above."
                )
            delay = restart_delay(self._killed_starts // self._size)
            self._next_start = time.monotonic() + delay
        if child.status or rank not in self._retired:
            log.warning("The Executor's worker %s %s.", child, how)
        self._ready.discard(rank)
        self._retired.discard(rank)

    def initialized(self, peer: Peer) -> None:
        self._killed_starts = 0
        if peer.rank in self._children:
            self._ready.add(peer.rank)

    def retire(self, peer: Peer) -> None:
        if peer.rank in self._children:
            self._retired.add(peer.rank)
            call = self.agent.caller.call(peer, None, runner.retire, (), None, 0)
            call.add_done_callback(lambda done: done.exception())  # it may leave before it answers

    def interrupt(self, peer: Peer) -> None:
        if child := self._children.get(peer.rank):
            child.interrupt()

    def explain(self, peer: Peer, error: BaseException) -> str:
        status = self._last_exits.get(peer.rank)
        if (child := self._children.get(peer.rank)) and child.exited.wait(tuning.POLL_SECONDS):
            status = child.status
        if status is None:
            return str(error)
        return f"The task failed because its process, {peer.name!r}, {describe_exit(status)}."

    def close(self, patient: bool) -> None:
        children = list(self._children.values())
        try:
            for child in children:
                if not patient or child.rank not in self._ready:
                    child.kill()
            self._resources.close()
            wait_for_exits(children)
        finally:
            self._supervisor.close()
            self._children.clear()
            self._journals.clear()
