"""Where an Executor's workers come from: a running group, or processes of its own.

These objects belong to the manager thread. Other threads only call `wake`, and set `_changed`.
"""

import contextlib
import itertools
import logging
import math
import os
import signal
import time
from collections.abc import Callable, Mapping
from concurrent.futures.process import BrokenProcessPool

from rpcfast._config.options import Options
from rpcfast._executor import runner, tuning
from rpcfast._executor.scheduler import Lane
from rpcfast._processes import serving, spawn, supervised
from rpcfast._processes.child import Child, describe_exit, wait_for_exits
from rpcfast._processes.restarts import restart_delay
from rpcfast._processes.supervisor import Supervisor
from rpcfast._processes.thread_limits import environment_for
from rpcfast._rpc.peer import Peer
from rpcfast._transport.transport import Contact
from rpcfast._worker import lifecycle
from rpcfast._worker.worker import Worker
from rpcfast.errors import RpcError, WorkerLost

log = logging.getLogger("rpcfast")
_process_numbers = itertools.count(1)


class PoolWorkerLost(WorkerLost, BrokenProcessPool):
    """A WorkerLost that programs written for ProcessPoolExecutor catch too."""


class Workers:
    worker: Worker  # once it is open
    size: int
    _changed = True

    def open(self, wake: Callable[[], None]) -> None:
        """On the thread that submits the first task."""
        self._wake = wake
        self.worker.group.listeners.append(self._note_change)

    def _note_change(self, *_: object) -> None:
        self._changed = True
        self._wake()

    def arrivals(self, demand: int) -> list[tuple[Peer, int]]:
        """The workers that are new, each with its index. `demand` is how many could be busy."""
        raise NotImplementedError

    def could_grow(self) -> bool:
        """Whether more demand would bring more workers."""
        return False

    def initialized(self, peer: Peer) -> None:
        """It has run the initializer."""

    def retire(self, peer: Peer) -> None:
        raise NotImplementedError

    def replace(self, lane: Lane) -> bool:
        """End a worker whose task does not stop. False if it would not come back."""
        raise NotImplementedError

    def send_signal(self, number: int) -> None:
        """To the Executor's own processes, from any thread."""

    def explain(self, lane: Lane, error: BaseException) -> str:
        """The message for a task that was lost with this worker."""
        return str(error)

    def none_left(self) -> BaseException | None:
        """Asked while there is no worker. The error for tasks, unless one is expected."""
        return None

    def close(self, patient: bool) -> None:
        self.worker.group.listeners.remove(self._note_change)


class GroupWorkers(Workers):
    """The members with these names, in any incarnation; or all others, if `names` is None."""

    def __init__(self, worker: Worker, names: set[str] | None) -> None:
        self.worker, self._names = worker, names
        self._indices: dict[str, tuple[str, int]] = {}  # by name, with the host
        self._seen: set[int] = set()
        self._changed_at = time.monotonic()
        self._replaced: dict[str, float] = {}  # when each that is coming back was lost
        self._had_any = names is not None or bool(self._members())
        self.size = max(1, len(self._members()))

    def _members(self) -> list[Peer]:
        peers = self.worker.agent.live_peers()
        return [peer for peer in peers if self._takes(peer) and not peer.leaving]

    def _takes(self, peer: Peer) -> bool:
        own = self.worker.agent.own
        return peer is not own if self._names is None else peer.name in self._names

    def arrivals(self, demand: int) -> list[tuple[Peer, int]]:
        if not self._changed:
            return []
        self._changed, self._changed_at = False, time.monotonic()
        members = self._members()
        new = [peer for peer in members if peer.uid not in self._seen]
        taken = {self._indices[peer.name] for peer in members if peer.uid in self._seen}
        self._seen = {peer.uid for peer in members}
        self._had_any |= bool(members)
        for peer in sorted(new, key=lambda peer: peer.name not in self._indices):
            member = self.worker.group.membership.live.get(peer.uid)
            host = Contact(*member.contact).machine if member else ""
            former = [each for each in [self._indices.get(peer.name)] if each and each[0] == host]
            choices = itertools.chain(former, ((host, index) for index in itertools.count()))
            self._indices[peer.name] = next(each for each in choices if each not in taken)
            taken.add(self._indices[peer.name])
            self._replaced.pop(peer.name, None)
        return [(peer, self._indices[peer.name][1]) for peer in new]

    def replace(self, lane: Lane) -> bool:
        if supervised.replace(self.worker, lane.peer.uid):
            return True
        if lane.supervised_pid is None or not lane.is_local or lane.is_gone():
            return False
        with contextlib.suppress(ProcessLookupError):
            os.kill(lane.supervised_pid, serving.REPLACE_SIGNAL)
        return True

    def explain(self, lane: Lane, error: BaseException) -> str:
        if lane.stop_error is not None and lane.supervised_pid is not None:
            self._replaced[lane.peer.name] = time.monotonic()
        return str(error)

    def none_left(self) -> BaseException | None:
        shutdown, now = self.worker.group.shutdown, time.monotonic()
        if shutdown.finished.done():
            return PoolWorkerLost("The task did not run, because this worker has left its group.")
        coming_back = supervised.ranks_coming_back(self.worker) | shutdown.ranks_coming_back()
        if self._changed or any(map(self._would_take, coming_back)):
            return None
        if any(now < lost_at + tuning.REPLACEMENT_SECONDS for lost_at in self._replaced.values()):
            return None
        # The first worker of an elastic group gets as long to come as a call gets to end.
        limit = tuning.REJOIN_SECONDS if self._had_any else self.worker.options.rpc_timeout
        if now < self._changed_at + (limit or math.inf):
            return None
        return PoolWorkerLost("The task did not run, because the Executor has no worker left.")

    def _would_take(self, rank: int) -> bool:
        earlier = self.worker.agent.directory.get(rank)
        return self._names is None or (earlier is not None and earlier.name in self._names)


class OwnProcesses(Workers):
    """Up to `size` children, started as tasks need them, in a private group with this process."""

    def __init__(self, size: int, variables: Mapping[str, str] | None = None) -> None:
        self.size, self._variables = size, dict(variables or {})
        self._resources = contextlib.ExitStack()
        self._children: dict[int, Child] = {}  # by rank, which is never used twice
        self._indices: dict[int, int] = {}  # of those that are not retiring
        self._ready: set[int] = set()
        self._killed_starts = 0
        self._next_start = 0.0
        self._sent_signal: int = signal.NSIG
        self._last_exits: dict[int, int] = {}

    def open(self, wake: Callable[[], None]) -> None:
        # Now, since the script's `__file__` is gone by the time that tasks run at exit.
        self._parent = spawn.Parent.capture()
        self._environment = environment_for(self.size) | self._variables
        with contextlib.ExitStack() as resources:
            options = self._options = Options(
                init_method=resources.enter_context(serving.loopback_url()),
                init_timeout=0,
                secret=os.urandom(32).hex(),
                heartbeat_timeout=tuning.HEARTBEAT_SECONDS,
            )
            # The environment's values for these are meant for the user's own group.
            options.bind_address = options.advertise_address = options.port_range = None
            self.worker = lifecycle.start_private_worker(0, options, _own_name())
            resources.callback(lifecycle.close_private_worker, self.worker)
            runner.refuse_rrefs(self.worker)
            self._supervisor = Supervisor()
            super().open(wake)
            self._resources = resources.pop_all()

    def arrivals(self, demand: int) -> list[tuple[Peer, int]]:
        new: list[tuple[Peer, int]] = []
        if self._changed:
            self._changed = False
            for rank, child in list(self._children.items()):
                if child.exited.is_set():
                    self._bury(child)
                elif child.uid is None:
                    if child.find_in(self.worker):
                        peer = self.worker.agent.peer_or_lost(child.uid or 0, child.name, rank)
                        new.append((peer, self._indices[rank]))
                elif child.uid not in self.worker.group.membership.live:
                    self._drop(child)
        while len(self._indices) < min(self.size, demand) and time.monotonic() > self._next_start:
            self._start()
        return new

    def could_grow(self) -> bool:
        return len(self._indices) < self.size

    def _start(self) -> None:
        number = next(_process_numbers)
        name, rank = f"executor{number}", tuning.FIRST_RANK + number
        index = min(set(range(len(self._indices) + 1)) - set(self._indices.values()))
        child = spawn.python_child(
            runner.serve_process,
            (name, rank, self._options),
            rank=rank,
            index=index,
            on_exit=self._note_change,
            parent=self._parent,
            env=self._environment,
        )
        child.name = name
        self._children[rank], self._indices[rank] = self._supervisor.start(child), index

    def _drop(self, child: Child) -> None:
        """Its links have closed. Unless it is retiring, it is of no more use."""
        if child.rank in self._indices and not child.exited.wait(tuning.POLL_SECONDS):
            child.kill()

    def _bury(self, child: Child) -> None:
        assert child.status is not None
        rank, how = child.rank, _describe(child.status)
        child.report_exit_to(self.worker)
        del self._children[rank]
        was_wanted = self._indices.pop(rank, None) is not None
        self._last_exits[rank] = child.status
        if len(self._last_exits) > self.size:
            del self._last_exits[next(iter(self._last_exits))]
        if rank not in self._ready:
            self._killed_starts += 1
            was_killed = -child.status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
            if not was_killed or self._killed_starts > tuning.KILLED_STARTS * self.size:
                raise BrokenProcessPool(
                    f"The Executor's worker {child} {how} before it could take a task. "
                    "Any error of its own is printed above."
                )
            delay = restart_delay(self._killed_starts // self.size)
            self._next_start = time.monotonic() + delay
        self._ready.discard(rank)
        if (child.status or was_wanted) and child.status != -self._sent_signal:
            log.warning("The Executor's worker %s %s.", child, how)

    def initialized(self, peer: Peer) -> None:
        self._killed_starts = 0
        if peer.rank in self._children:
            self._ready.add(peer.rank)

    def retire(self, peer: Peer) -> None:
        if self._indices.pop(peer.rank, None) is not None:
            call = self.worker.agent.caller.call(peer, None, runner.retire, (), None, 0)
            call.add_done_callback(lambda done: done.exception())  # it may leave before it answers

    def replace(self, lane: Lane) -> bool:
        if child := self._children.get(lane.peer.rank):
            child.send_signal(serving.REPLACE_SIGNAL)
            self._supervisor.after(tuning.GRACE_SECONDS, child.kill)  # if it is stopped, say
        return True

    def send_signal(self, number: int) -> None:
        self._sent_signal = number
        for child in list(self._children.values()):
            child.send_signal(number)

    def explain(self, lane: Lane, error: BaseException) -> str:
        peer = lane.peer
        status = self._last_exits.get(peer.rank)
        if (child := self._children.get(peer.rank)) and child.exited.wait(tuning.POLL_SECONDS):
            status = child.status
        if status is None:
            return str(error)
        return f"The task failed because its process, {peer.name!r}, {_describe(status)}."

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


def _describe(status: int) -> str:
    is_replaced = status == -serving.REPLACE_SIGNAL
    return "was ended, since its task did not stop" if is_replaced else describe_exit(status)


def _own_name() -> str | None:
    """What this process is called in its profiles."""
    with contextlib.suppress(RpcError):
        return lifecycle.current_worker().agent.own.name
    return None
