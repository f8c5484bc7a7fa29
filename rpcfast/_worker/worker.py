"""The one module that wires a worker's parts together, and takes them apart again."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

from rpcfast._autograd.contexts import AutogradPlugin
from rpcfast._cluster import tuning
from rpcfast._cluster.barrier import BarrierPlugin
from rpcfast._cluster.group import Group, GroupState
from rpcfast._cluster.join import Joiner
from rpcfast._cluster.rendezvous_host import RendezvousHost
from rpcfast._cluster.rendezvous_location import location_of
from rpcfast._cluster.unfinished_work import describe
from rpcfast._config.options import Options
from rpcfast._config.worker_info import WorkerInfo
from rpcfast._rpc.agent import Agent, set_current_agent
from rpcfast._rpc.plugins import Plugin
from rpcfast._rref.rref import RRefPlugin
from rpcfast._runtime.future import Future
from rpcfast._share.plugin import SharePlugin
from rpcfast._torch.lazy_codec import tensor_reducer_finder
from rpcfast._transport.control_thread import ControlThread
from rpcfast._transport.descriptor_limit import release_descriptors
from rpcfast._transport.security.context import SecureContext
from rpcfast._transport.security.keys import Keys, find_secret
from rpcfast._transport.transport import Transport
from rpcfast.errors import CallTimeout, RpcError
from rpcfast.profiler._interceptors import ProfilePlugin

log = logging.getLogger("rpcfast")


class Worker:
    """A `private` one belongs to an Executor's own group, and leaves the process's state alone."""

    group: Group
    rrefs: RRefPlugin
    barriers: BarrierPlugin
    autograd: AutogradPlugin

    def __init__(self, options: Options, world_size: int | None, private: bool = False) -> None:
        self.options, self.world_size, self._private = options, world_size, private
        self._location = location_of(options, world_size)
        self._context = SecureContext(Keys(find_secret(options.secret)))
        self._control = ControlThread()
        self.transport = Transport(self._context, self._control, options)
        self.agent = Agent(self.transport.loop, self._control, options)
        self._rendezvous_host = RendezvousHost(
            self._context, self.agent, self._location, options, world_size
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
            self._location,
            self.options,
            name,
            rank,
            self.world_size,
            previous_group,
            check,
        )
        self._control.ask(self._install, *joiner.join())

    def _install(self, state: GroupState, rendezvous_address: str) -> None:
        agent = self.agent
        self.group = Group(
            agent, self.transport, self._context.uid, state, rendezvous_address, self._private
        )
        self.rrefs = RRefPlugin(agent)
        self.barriers = BarrierPlugin(agent, elastic=self.world_size is None)
        agent.reducer_finders.append(tensor_reducer_finder(agent, keeps_devices=self._private))
        plugins: list[Plugin] = [self.group, self.rrefs, self.barriers]
        plugins += SharePlugin(agent, self.options), ProfilePlugin(agent.own.name)
        if self._private:
            self.group.highest_log_level = logging.DEBUG  # the Executor reports a death itself
        else:
            self.autograd = AutogradPlugin(agent)
            plugins.append(self.autograd)
        for plugin in plugins:
            agent.add_plugin(plugin)
        self._joined = True

    def serve(self) -> None:
        """Begin to take requests, whose handlers may use the whole interface at once."""
        if not self._private:
            set_current_agent(self.agent)
        self._control.ask(self._rendezvous_host.serve, self.group)
        self.agent.loop.start()

    def subscribe(self, callback: Callable[[str, WorkerInfo], object]) -> Callable[[], None]:
        def deliver(event: str, worker: WorkerInfo) -> None:
            try:
                callback(event, worker)
            except Exception:
                log.exception("The subscriber %r raised", callback)

        def listener(event: str, worker: WorkerInfo) -> None:
            # Chained, so that subscribers hear of changes in order, and off the control thread.
            spawn = self.agent.loop.spawn
            self._events = self._events.then_async(lambda _: spawn(deliver, (event, worker)))

        def unsubscribe() -> None:
            with contextlib.suppress(ValueError):  # it has ended already
                self.group.listeners.remove(listener)

        self.group.listeners.append(listener)
        return unsubscribe

    def wait_for_group(self, timeout: float) -> None:
        shutdown, began = self.group.shutdown, time.monotonic()
        deadline = began + (timeout or math.inf)
        self._control.post(shutdown.begin)
        while True:
            left = max(deadline - time.monotonic(), 0.001)
            with contextlib.suppress(CallTimeout):
                return shutdown.finished.wait(min(left, tuning.WAIT_REPORT_SECONDS))
            if left <= tuning.WAIT_REPORT_SECONDS:
                break
            # A worker that only serves waits here for the whole job, and that is no news.
            level = logging.DEBUG if shutdown.may_be_serving() else logging.WARNING
            if log.isEnabledFor(level) and (cause := self._shutdown_waits_for()):
                waited, name = time.monotonic() - began, self.agent.own.name
                log.log(level, "shutdown on %r has waited %.0f s for %s", name, waited, cause)
        cause = self._shutdown_waits_for()
        details = f": it waited for {cause}" if cause else ""
        raise CallTimeout(
            f"shutdown gave up after {timeout:g} s, while the group still had work{details}. "
            "This worker has now closed."
        )

    def _shutdown_waits_for(self) -> str:
        shutdown = self.group.shutdown

        def names(uids: Iterable[int]) -> list[str]:
            live = self.group.membership.live
            return sorted(member.name for uid in uids if (member := live.get(uid)))

        try:
            described, work = self._control.ask(shutdown.ask_for_work)
            with contextlib.suppress(CallTimeout):
                described.wait(tuning.DESCRIBE_SECONDS)
            absent = names(self._control.ask(shutdown.waiting_for))
        except RpcError:
            if not shutdown.finished.done():  # else another thread has just closed this worker
                raise
            return ""
        silent = names(uid for uid, each in work.items() if each is None)
        calls = describe((call for each in work.values() for call in each or ()), silent)
        return "; ".join(filter(None, [", ".join(absent), calls]))

    def close(self) -> None:
        try:
            self._control.ask(self._rendezvous_host.close)
            if self._joined:
                self._finish_transfers()
                self._control.ask(self.group.say_goodbye).exception(tuning.GOODBYE_SECONDS)
        except CallTimeout:
            log.debug("Not every worker acknowledged our goodbye")
        finally:
            self._control.stop()
            self.agent.close(tuning.THREAD_SECONDS)
            self.transport.close(tuning.THREAD_SECONDS)
            self._context.close()
            release_descriptors(self.transport)

    def _finish_transfers(self) -> None:
        """A goodbye would cut off transfers, and the replies of a barrier that we have passed."""
        agent, sent = self.agent, Future[None]()
        peers, deadline = agent.live_peers(clients=True), time.monotonic() + tuning.TRANSFER_SECONDS
        deadline = max(deadline, self.barriers.answered_at + tuning.BARRIER_REPLY_SECONDS)

        def is_over() -> bool:
            is_busy = agent.loop.runs_system_calls() or any(p.link.is_sending() for p in peers)
            if not is_busy or time.monotonic() > deadline:
                sent.set_result(None)
            return sent.done()

        self._control.post(self._control.poll, is_over)
        sent.wait()

    def detach(self) -> None:
        """In a forked child."""
        self.transport.detach()
        self._control.mailbox.close()
        self._context.detach()
        if self._joined:
            self.rrefs.registry.closed = True
            self.agent.detach()
