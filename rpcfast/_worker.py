"""The one place that wires a worker's parts together, and takes them apart again."""

import logging
import os
import time
from collections.abc import Callable
from typing import Any

from rpcfast._future import Future
from rpcfast._grad.service import AutogradService
from rpcfast._group.gather import Gatherer
from rpcfast._group.group import Group
from rpcfast._group.joining import Applicant
from rpcfast._group.places import place_of
from rpcfast._group.reception import Reception
from rpcfast._info import WorkerInfo
from rpcfast._net.hub import Hub
from rpcfast._net.keeper import Keeper
from rpcfast._net.keys import Keys, find_secret
from rpcfast._net.transport import Transport
from rpcfast._options import Options
from rpcfast._rpc.agent import Agent, set_current_agent
from rpcfast._rpc.seams import Service
from rpcfast._rref.rref import RRefService
from rpcfast._torch.finder import tensor_reducer_finder
from rpcfast.errors import CallTimeout
from rpcfast.profiler._service import profile_service

log = logging.getLogger("rpcfast")
_TRANSFER_SECONDS = 1
_BARRIER_SECONDS = 10  # its members count on the leader's replies, however it ends
_GOODBYE_SECONDS = 0.5
_THREAD_SECONDS = 0.5  # a handler that is still running after this is left to end by itself


class Worker:
    group: Group
    rrefs: RRefService
    gatherer: Gatherer
    autograd: AutogradService

    def __init__(self, options: Options, world_size: int | None) -> None:
        self.options, self.world_size = options, world_size
        self._place = place_of(options, world_size)
        self._hub = Hub(Keys(find_secret(options.secret)))
        self._keeper = Keeper()
        self._transport = Transport(
            self._hub,
            self._keeper,
            handler_limit=min(options.num_worker_threads, 1 << 20),
            use_ipc=options.transport == "auto",
            encrypt=options.encrypt,
            heartbeat_timeout=options.heartbeat_timeout,
            shared_memory_bytes=options.shared_memory_bytes,
        )
        self.agent = Agent(
            self._transport.loop,
            self._keeper,
            rpc_timeout=options.rpc_timeout,
            max_pending_bytes=options.max_pending_bytes,
            max_message_bytes=options.max_message_bytes,
            device_maps=options.device_maps,
        )
        self._reception = Reception(self._hub, self.agent, self._place, options, world_size)
        self._events: Future[Any] = Future()
        self._events.set_result(None)
        self._joined = False
        self._keeper.start()

    def join(
        self,
        name: str | None,
        rank: int | None,
        previous_group: int | None,
        check: Callable[[], None] | None,
    ) -> None:
        applicant = Applicant(
            self._hub,
            self._keeper,
            self._transport,
            self._reception,
            self._place,
            self.options,
            name,
            rank,
            self.world_size,
            previous_group,
            check,
        )
        self._keeper.ask(self._install, *applicant.join())

    def _install(self, welcome: Any, door_address: str) -> None:
        agent = self.agent
        self.group = Group(agent, self._transport, self._hub.uid, welcome, door_address)
        self.rrefs = RRefService(agent)
        self.gatherer = Gatherer(agent, elastic=self.world_size is None)
        agent.reducer_finders.append(tensor_reducer_finder(agent))
        services: list[Service] = [self.group, self.rrefs, self.gatherer, profile_service(agent)]
        self.autograd = AutogradService(agent)
        for service in *services, self.autograd:
            agent.add_service(service)
        self._joined = True

    def serve(self) -> None:
        """Begin to take requests, whose handlers may use the whole interface at once."""
        set_current_agent(self.agent)
        self._keeper.ask(self._reception.attend, self.group)
        self.agent.loop.start()

    def subscribe(self, callback: Callable[[str, WorkerInfo], object]) -> Callable[[], None]:
        def deliver(event: str, worker: WorkerInfo) -> None:
            try:
                callback(event, worker)
            except Exception:
                log.exception("The subscriber %r raised", callback)

        def listener(event: str, worker: WorkerInfo) -> None:
            # Chained, so that subscribers hear of changes in order, and off the keeper.
            fork = self.agent.loop.fork
            self._events = self._events.then_async(lambda _: fork(deliver, (event, worker)))

        def unsubscribe() -> None:
            if listener in self.group.listeners:
                self.group.listeners.remove(listener)

        self.group.listeners.append(listener)
        return unsubscribe

    def facts(self) -> dict[str, Any]:
        agent, peers = self.agent, list(self.agent.peers.values())
        live = agent.live_peers()
        served = [(peer.name, *call) for peer in live for call in agent.callee.in_progress(peer)]
        return {
            "name": agent.own.name,
            "rank": agent.own.rank,
            "pid": os.getpid(),
            "workers": [peer.name for peer in live],
            "lost": sorted({p.name for p in peers} - {p.name for p in live}),
            "shutting_down": self.group.ending.begun,
            "calls_served": agent.callee.served,
            "calls_failed": agent.callee.failed,
            "calls_out": [
                {"callee": callee, "function": function, "seconds": seconds}
                for callee, function, seconds in agent.caller.in_flight()
            ],
            "calls_in": [
                {"caller": caller, "function": function, "seconds": seconds, "stage": stage}
                for caller, function, seconds, stage in served
            ],
            "bytes_sent": sum(peer.link.sent_bytes for peer in peers),
            "bytes_received": sum(peer.link.received_bytes for peer in peers),
            "shared_memory_bytes": self._transport.segments.size,
            "num_autograd_contexts": len(self.autograd.contexts.open),
            **self.rrefs.registry.counts(),
        }

    def wait_for_group(self, timeout: float) -> None:
        ending = self.group.ending
        self._keeper.post(ending.begin)
        try:
            ending.finished.wait(timeout or None)
        except CallTimeout:
            names = sorted(
                self.agent.peers[uid].name for uid in self._keeper.ask(ending.waiting_for)
            )
            cause = f"it waited for {', '.join(names)}" if names else "the group still had work"
            raise CallTimeout(
                f"shutdown gave up after {timeout:g} s: {cause}. This worker has now closed."
            ) from None

    def close(self) -> None:
        try:
            self._keeper.ask(self._reception.close)
            if self._joined:
                self._finish_transfers()
                self._keeper.ask(self.group.say_goodbye).exception(_GOODBYE_SECONDS)
        except CallTimeout:
            log.debug("Not every worker acknowledged our goodbye")
        finally:
            self._keeper.stop()
            self.agent.close(_THREAD_SECONDS)
            self._transport.close(_THREAD_SECONDS)
            self._hub.close()

    def _finish_transfers(self) -> None:
        """A goodbye would cut off transfers, and the replies of a barrier that we have passed."""
        peers, deadline = self.agent.live_peers(), time.monotonic() + _TRANSFER_SECONDS
        deadline = max(deadline, self.gatherer.answered_at + _BARRIER_SECONDS)
        while time.monotonic() < deadline and (
            self.agent.loop.runs_errands() or any(peer.link.is_sending() for peer in peers)
        ):
            time.sleep(0.002)

    def detach(self) -> None:
        """In a forked child."""
        self._transport.detach()
        self._keeper.mailbox.close()
        self._hub.detach()
        if self._joined:
            self.rrefs.registry.closed = True
            self.agent.detach()
