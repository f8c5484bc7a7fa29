"""`barrier` and `all_gather`. Each participant makes one deferred call to the lowest rank."""

import itertools
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from rpcfast._future import Future, try_set_exception, try_set_result
from rpcfast._rpc.agent import GATHER, Agent, current_agent
from rpcfast._rpc.callee import DEFERRED_MARK
from rpcfast._rpc.caller import wait_or_give_up
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.seams import Service

Party = tuple[str, ...] | None  # the participants' names; None for whoever is in an elastic group


class _Arrival(NamedTuple):
    ticket: tuple[int, int]
    value: Any
    answer: Future[dict[str, Any]]


class Gatherer(Service):
    """Rounds need no numbers: each takes the oldest arrival of every participant."""

    def __init__(self, agent: Agent, elastic: bool) -> None:
        self.key = GATHER
        self._agent, self._elastic = agent, elastic
        self._tickets = itertools.count()
        self._lock = threading.Lock()
        self._waiting: dict[Party, dict[str, deque[_Arrival]]] = {}
        self._withdrawn: deque[tuple[int, int]] = deque(maxlen=1024)

    def all_gather(
        self, value: Any, workers: Iterable[Any] | None, timeout: float
    ) -> dict[str, Any]:
        agent = self._agent
        if isinstance(workers, str):
            raise TypeError(f"worker_names must be a collection of workers, not {workers!r}")
        if workers is None and self._elastic:
            peers, party = agent.live_peers() or [agent.own], None
        else:
            ranks = [key for key in list(agent.directory) if isinstance(key, int)]
            peers = [agent.find(each) for each in (ranks if workers is None else workers)]
            party = tuple(sorted({peer.name for peer in peers}))
            if agent.own.name not in party:
                raise ValueError(f"This worker, {agent.own.name!r}, is not among {party}")
        for peer in peers:
            if peer.lost_because is not None:
                raise peer.lost_error("The barrier")
        leader = min(peers, key=lambda peer: peer.rank)
        ticket = agent.own.uid, next(self._tickets)
        arguments = party, agent.own.name, ticket, value
        try:
            return wait_or_give_up(
                agent.caller.call(leader, None, _arrive, arguments, None, timeout, None, "barrier")
            )
        except BaseException:
            agent.caller.notify(leader, GATHER, ticket)
            raise

    def arrive(self, party: Party, name: str, arrival: _Arrival) -> None:
        with self._lock:
            if arrival.ticket in self._withdrawn:
                arrival.answer.cancel()
                return
            self._waiting.setdefault(party, {}).setdefault(name, deque()).append(arrival)
        self._settle(party, None)

    def _settle(self, party: Party, lost: Peer | None) -> None:
        """Answer a round that is complete, or every round that has lost a member."""
        agent = self._agent
        with self._lock:
            queues = self._waiting.get(party, {})
            peers = agent.live_peers() if party is None else [agent.find(name) for name in party]
            lost = lost or next((peer for peer in peers if peer.lost_because is not None), None)
            if lost:
                doomed = [arrival for queue in queues.values() for arrival in queue]
                self._waiting.pop(party, None)
            elif all(queues.get(peer.name) for peer in peers):
                present = {peer.name: queues[peer.name].popleft() for peer in peers}
                if not any(queues.values()):
                    self._waiting.pop(party, None)
            else:
                return
        if lost:
            for arrival in doomed:
                try_set_exception(arrival.answer, lost.lost_error("The barrier"))
        else:
            values = {name: arrival.value for name, arrival in present.items()}
            # Our own last, since this worker may close as soon as it has it.
            for name in sorted(present, key=lambda name: name == agent.own.name):
                try_set_result(present[name].answer, values)

    def notice(self, peer: Peer, data: Any) -> None:
        """A participant timed out or was interrupted, so its arrival no longer counts."""
        with self._lock:
            self._withdrawn.append(data)
            for queues in self._waiting.values():
                for arrival in list(queues.get(peer.name, ())):
                    if arrival.ticket == data:
                        kept = [each for each in queues[peer.name] if each is not arrival]
                        queues[peer.name] = deque(kept)
                        self._agent.loop.fork(arrival.answer.cancel)

    def peer_lost(self, peer: Peer) -> None:
        for party in list(self._waiting):
            if party is None or peer.name in party:
                # On the pool, since answering packs replies.
                self._agent.loop.fork(self._settle, (party, peer))


def _arrive(party: Party, name: str, ticket: tuple[int, int], value: Any) -> Future[dict[str, Any]]:
    gatherer = current_agent().services[GATHER]
    assert isinstance(gatherer, Gatherer)
    arrival = _Arrival(ticket, value, Future())
    gatherer.arrive(party, name, arrival)
    return arrival.answer


setattr(_arrive, DEFERRED_MARK, True)
