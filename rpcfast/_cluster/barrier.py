"""`barrier` and `all_gather`. Each participant makes one deferred call to the lowest rank.

That leader also decides when an arrival has timed out, so a round counts for all or for none. A
participant gives up by itself only on Ctrl-C, or when the leader does not answer.

Arrivals come on pool threads; timers, withdrawals and losses on the control thread. Answering packs
a reply, which may run user code, so the control thread leaves that to the pool.
"""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rpcfast._cluster import tuning
from rpcfast._rpc.agent import GATHER, Agent, current_agent
from rpcfast._rpc.arguments import seconds_from
from rpcfast._rpc.call import wait_or_give_up
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import Plugin
from rpcfast._rpc.targets import DEFERRED_MARK
from rpcfast._runtime.future import Future, try_set_exception, try_set_result
from rpcfast.errors import CallTimeout, RpcError

Participants = tuple[str, ...] | None  # their names; None for whoever is in an elastic group


class _Arrival(NamedTuple):
    id: tuple[int, int]  # the participant's uid, and a number of its own
    expects: list[int]  # uids; it may have heard of a loss before the leader
    value: Any
    timeout: float
    deadline: float
    answer: Future[dict[str, Any]]


class BarrierPlugin(Plugin):
    """Rounds need no numbers: each takes the oldest arrival of every participant."""

    def __init__(self, agent: Agent, elastic: bool) -> None:
        self.key = GATHER
        self.answered_at = -math.inf  # when this worker last led a round to its end
        self._agent, self._elastic = agent, elastic
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._waiting: dict[Participants, dict[str, deque[_Arrival]]] = {}
        self._withdrawn: deque[tuple[int, int]] = deque(maxlen=tuning.WITHDRAWALS)
        self._next_check = math.inf

    def all_gather(
        self, value: Any, workers: Iterable[Any] | None, timeout: float
    ) -> dict[str, Any]:
        agent = self._agent
        if agent.own.is_client:
            raise RpcError("A client takes no part in barriers, since nothing may wait for it.")
        if isinstance(workers, str):
            raise TypeError(f"worker_names must be a collection of workers, not {workers!r}")
        if workers is None and self._elastic:
            peers, participants = agent.live_peers() or [agent.own], None
        else:
            known = agent.directory.copy().items()
            ranks = [key for key, peer in known if isinstance(key, int) and not peer.is_client]
            peers = [agent.find(each) for each in (ranks if workers is None else workers)]
            participants = tuple(sorted({peer.name for peer in peers}))
            if agent.own.name not in participants:
                raise ValueError(f"This worker, {agent.own.name!r}, is not among {participants}")
        for peer in peers:
            if peer.is_client:
                raise ValueError(f"{peer.name!r} is a client, which takes no part in barriers")
            if peer.lost_because is not None:
                raise peer.lost_error("The barrier")
        leader = min(peers, key=lambda peer: peer.rank)
        arrival_id = agent.own.uid, next(self._numbers)
        timeout = seconds_from(timeout, agent.caller.default_timeout)
        arguments = participants, arrival_id, [peer.uid for peer in peers], value, timeout
        limit = timeout + tuning.LEADER_GRACE_SECONDS
        try:
            return wait_or_give_up(
                agent.caller.call(leader, None, _arrive, arguments, None, limit, None, "barrier")
            )
        except BaseException:
            agent.caller.notify(leader, GATHER, arrival_id)
            raise

    def arrive(self, participants: Participants, arrival: _Arrival) -> None:
        control, sender = self._agent.control, self._agent.peers.get(arrival.id[0])
        control.ask(lambda: None)  # a withdrawal that came before us may still be in its queue
        with self._lock:
            if arrival.id in self._withdrawn or not sender or sender.lost_because is not None:
                arrival.answer.cancel()
                return
            self._waiting.setdefault(participants, {}).setdefault(sender.name, deque()).append(
                arrival
            )
        self._settle(participants)
        if not arrival.answer.done():
            control.post(self._check_at, arrival.deadline)

    def _names(self, participants: Participants) -> Iterable[str]:
        return participants or [peer.name for peer in self._agent.live_peers()]

    def _settle(self, participants: Participants) -> None:
        """Answer a round that is complete, or every round that names a lost member."""
        agent = self._agent
        with self._lock:
            queues = self._waiting.get(participants, {})
            names = self._names(participants)
            lost = next(
                (peer for peer in map(agent.find, participants or ()) if peer.lost_because), None
            )
            if lost:
                failed = [arrival for queue in queues.values() for arrival in queue]
                self._waiting.pop(participants, None)
            elif all(queues.get(name) for name in names):
                present = {name: queues[name].popleft() for name in names}
                if not any(queues.values()):
                    self._waiting.pop(participants, None)
            else:
                return
        if lost:
            for arrival in failed:
                try_set_exception(arrival.answer, lost.lost_error("The barrier"))
        else:
            self.answered_at = time.monotonic()
            values = {name: arrival.value for name, arrival in present.items()}
            # Our own last, since this worker may close as soon as it has it.
            for name in sorted(present, key=lambda name: name == agent.own.name):
                try_set_result(present[name].answer, values)

    # The rest runs on the control thread.

    def notice(self, peer: Peer, data: Any) -> None:
        """A participant gave up, so its arrival no longer counts."""
        with self._lock:
            self._withdrawn.append(data)
        for arrival, _ in self._remove(lambda arrival: arrival.id == data):
            self._agent.loop.spawn(arrival.answer.cancel)

    def peer_lost(self, peer: Peer) -> None:
        for arrival, _ in self._remove(lambda arrival: peer.uid in arrival.expects):
            self._fail(arrival, peer.lost_error("The barrier"))
        if None in self._waiting:
            self._agent.loop.spawn(self._settle, (None,))

    def _check_at(self, deadline: float) -> None:
        """One timer serves all arrivals, since most are answered long before theirs."""
        if deadline < self._next_check:
            self._next_check = deadline
            self._agent.control.after(deadline - time.monotonic(), self._time_out, deadline)

    def _time_out(self, due: float) -> None:
        if due != self._next_check:
            return
        self._next_check, now = math.inf, time.monotonic()
        for arrival, absent in self._remove(lambda arrival: arrival.deadline <= now):
            waited = f"{', '.join(absent) or 'an earlier round'} after {arrival.timeout:g} s"
            advice = "Pass timeout=, or 0 for no limit."
            self._fail(arrival, CallTimeout(f"The barrier still waited for {waited}. {advice}"))
        with self._lock:
            queues = [queue for each in self._waiting.values() for queue in each.values()]
            deadlines = [arrival.deadline for queue in queues for arrival in queue]
        self._check_at(min(deadlines, default=math.inf))

    def _remove(self, is_due: Callable[[_Arrival], bool]) -> list[tuple[_Arrival, list[str]]]:
        """Take arrivals out, each with the names of those for whom it waited."""
        removed = []
        with self._lock:
            for participants, queues in list(self._waiting.items()):
                absent = [name for name in self._names(participants) if not queues.get(name)]
                for name, queue in queues.items():
                    removed += [(arrival, absent) for arrival in queue if is_due(arrival)]
                    queues[name] = deque(arrival for arrival in queue if not is_due(arrival))
                if not any(queues.values()):
                    del self._waiting[participants]
        return removed

    def _fail(self, arrival: _Arrival, error: BaseException) -> None:
        self._agent.loop.spawn(try_set_exception, (arrival.answer, error))


def _arrive(
    participants: Participants,
    arrival_id: tuple[int, int],
    expects: list[int],
    value: Any,
    timeout: float,
) -> Future[dict[str, Any]]:
    plugin = current_agent().plugins[GATHER]
    assert isinstance(plugin, BarrierPlugin)
    arrival = _Arrival(arrival_id, expects, value, timeout, time.monotonic() + timeout, Future())
    plugin.arrive(participants, arrival)
    return arrival.answer


setattr(_arrive, DEFERRED_MARK, True)
