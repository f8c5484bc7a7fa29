"""The one place that wires a worker's parts together, and takes them apart again."""

import logging
import time
from collections.abc import Callable
from typing import Any

from rpcfast._autograd.plugin import AutogradPlugin
from rpcfast._cluster.barrier import BarrierPlugin
from rpcfast._cluster.group import Group
from rpcfast._cluster.join import Joiner
from rpcfast._cluster.locations import location_of
from rpcfast._cluster.rendezvous_host import RendezvousHost
from rpcfast._config.options import Options
from rpcfast._config.worker_info import WorkerInfo
from rpcfast._rpc.agent import Agent, set_current_agent
from rpcfast._rpc.plugins import Plugin
from rpcfast._rref.rref import RRefPlugin
from rpcfast._runtime.future import Future
from rpcfast._torch.finder import tensor_reducer_finder
from rpcfast._transport.context import SecureContext
from rpcfast._transport.control_thread import ControlThread
from rpcfast._transport.keys import Keys, find_secret
from rpcfast._transport.transport import Transport
from rpcfast.errors import CallTimeout
from rpcfast.profiler._plugin import profile_plugin

log = logging.getLogger("rpcfast")
_TRANSFER_SECONDS = 1
_BARRIER_SECONDS = 10  # its members count on the leader's replies, however it ends
_GOODBYE_SECONDS = 0.5
_THREAD_SECONDS = 0.5  # a handler that is still running after this is left to end by itself


class Worker:
    group: Group
    rrefs: RRefPlugin
    barriers: BarrierPlugin
    autograd: AutogradPlugin

    def __init__(self, options: Options, world_size: int | None) -> None:
        self.options, self.world_size = options, world_size
        self._place = location_of(options, world_size)
        self._context = SecureContext(Keys(find_secret(options.secret)))
        self._control = ControlThread()
        self.transport = Transport(self._context, self._control, options)
        self.agent = Agent(self.transport.loop, self._control, options)
        self._rendezvous_host = RendezvousHost(
            self._context, self.agent, self._place, options, world_size
        )
        self._events: Future[Any] = Future()
        self._events.set_result(None)
        self._joined = False
        self._control.start()

    def join(
        self,
        name: str | None,
        rank: int | None,
        previous_group: int | None,
        check: Callable[[], None] | None,
    ) -> None:
        joiner = Joiner(
            self._context,
            self._control,
            self.transport,
            self._rendezvous_host,
            self._place,
            self.options,
            name,
            rank,
            self.world_size,
            previous_group,
            check,
        )
        self._control.ask(self._install, *joiner.join())

    def _install(self, welcome: Any, door_address: str) -> None:
        agent = self.agent
        self.group = Group(agent, self.transport, self._context.uid, welcome, door_address)
        self.rrefs = RRefPlugin(agent)
        self.barriers = BarrierPlugin(agent, elastic=self.world_size is None)
        agent.reducer_finders.append(tensor_reducer_finder(agent))
        plugins: list[Plugin] = [self.group, self.rrefs, self.barriers, profile_plugin(agent)]
        self.autograd = AutogradPlugin(agent)
        for plugin in *plugins, self.autograd:
            agent.add_plugin(plugin)
        self._joined = True

    def serve(self) -> None:
        """Begin to take requests, whose handlers may use the whole interface at once."""
        set_current_agent(self.agent)
        self._control.ask(self._rendezvous_host.attend, self.group)
        self.agent.loop.start()

    def subscribe(self, callback: Callable[[str, WorkerInfo], object]) -> Callable[[], None]:
        def deliver(event: str, worker: WorkerInfo) -> None:
            try:
                callback(event, worker)
            except Exception:
                log.exception("The subscriber %r raised", callback)

        def listener(event: str, worker: WorkerInfo) -> None:
            # Chained, so that subscribers hear of changes in order, and off the control thread.
            fork = self.agent.loop.spawn
            self._events = self._events.then_async(lambda _: fork(deliver, (event, worker)))

        def unsubscribe() -> None:
            if listener in self.group.listeners:
                self.group.listeners.remove(listener)

        self.group.listeners.append(listener)
        return unsubscribe

    def wait_for_group(self, timeout: float) -> None:
        ending = self.group.shutdown
        self._control.post(ending.begin)
        try:
            ending.finished.wait(timeout or None)
        except CallTimeout:
            names = sorted(
                self.agent.peers[uid].name for uid in self._control.ask(ending.waiting_for)
            )
            cause = f"it waited for {', '.join(names)}" if names else "the group still had work"
            raise CallTimeout(
                f"shutdown gave up after {timeout:g} s: {cause}. This worker has now closed."
            ) from None

    def close(self) -> None:
        try:
            self._control.ask(self._rendezvous_host.close)
            if self._joined:
                self._finish_transfers()
                self._control.ask(self.group.say_goodbye).exception(_GOODBYE_SECONDS)
        except CallTimeout:
            log.debug("Not every worker acknowledged our goodbye")
        finally:
            self._control.stop()
            self.agent.close(_THREAD_SECONDS)
            self.transport.close(_THREAD_SECONDS)
            self._context.close()

    def _finish_transfers(self) -> None:
        """A goodbye would cut off transfers, and the replies of a barrier that we have passed."""
        peers, deadline = self.agent.live_peers(), time.monotonic() + _TRANSFER_SECONDS
        deadline = max(deadline, self.barriers.answered_at + _BARRIER_SECONDS)
        while time.monotonic() < deadline and (
            self.agent.loop.runs_system_calls() or any(peer.link.is_sending() for peer in peers)
        ):
            time.sleep(0.002)

    def detach(self) -> None:
        """In a forked child."""
        self.transport.detach()
        self._control.mailbox.close()
        self._context.detach()
        if self._joined:
            self.rrefs.registry.closed = True
            self.agent.detach()
