"""The graceful ways out of a group. Everything here runs on the control thread."""

import time
from collections.abc import Callable
from typing import Any

from rpcfast._cluster import tuning
from rpcfast._cluster.membership import Membership
from rpcfast._cluster.quiescence import ActivityReport, is_quiet
from rpcfast._cluster.unfinished_work import Work, unfinished_work
from rpcfast._rpc.agent import Agent
from rpcfast._runtime.future import Future, try_set_result

Send = Callable[..., None]


class Shutdown:
    """`finished` is done once this worker may close."""

    def __init__(self, agent: Agent, membership: Membership, send: Send) -> None:
        self._agent, self._membership, self._send = agent, membership, send
        self.finished: Future[None] = Future()
        self.begun = False
        self.on_leaving_alone: list[Callable[[], None]] = []  # it waits for the calls they make
        self.ranks_coming_back: Callable[[], set[int]] = set  # a fixed group waits for them
        self._work: dict[int, list[Work] | None] = {}
        self._described: Future[None] = Future()
        self._released_by: set[int] = set()
        self._dismissed_at: dict[int, float] = {}  # by client

    def finish(self) -> None:
        try_set_result(self.finished, None)

    def _poll(self, condition: Callable[[], bool]) -> None:
        self._agent.control.poll(lambda: self.finished.done() or condition())

    def begin(self) -> None:
        raise NotImplementedError

    def members_changed(self) -> None:
        """Called after each join and each loss."""

    def waiting_for(self) -> list[int]:
        """The members that this worker knows to hold it up."""
        raise NotImplementedError

    def may_be_serving(self) -> bool:
        """Whether the job is still going on, so that a long wait is no news."""
        return False

    def members_to_describe(self) -> list[int]:
        """Those whose work this worker reports, so that a large group speaks with one voice."""
        return [self._membership.own]

    def ask_for_work(self) -> tuple[Future[None], dict[int, list[Work] | None]]:
        """The dict fills in as members say what they are busy with. Then the future is done."""
        self._work, self._described = dict.fromkeys(self.members_to_describe()), Future()
        for uid in self._work:
            self._send(uid, "describe_work")
        return self._described, self._work

    def on_leaving(self, sender: int) -> None:
        """Start no more calls to it, and tell it once those in flight are over."""
        peer = self._agent.peers[sender]
        peer.leaving = True

        def release() -> bool:
            if not peer.awaited:
                self._send(sender, "released")
            return not peer.awaited

        self._poll(release)

    def on_released(self, sender: int) -> None:
        self._released_by.add(sender)

    def _dismiss_clients(self) -> bool:
        """Tell the clients that this worker is leaving, and say whether it owes them nothing.

        One that does not answer may be suspended, so it is given only a moment to call.
        """
        agent, is_done = self._agent, True
        for uid in self._membership.clients.keys() - self._released_by:
            peer = agent.peers[uid]
            if not peer.link.received_bytes:
                continue
            if uid not in self._dismissed_at:
                self._dismissed_at[uid] = time.monotonic()
                self._send(uid, "leaving")
            waited = time.monotonic() - self._dismissed_at[uid]
            if waited < tuning.CLIENT_NOTICE_SECONDS or agent.callee.in_progress(peer):
                is_done = False
        return is_done

    def on_describe_work(self, sender: int) -> None:
        self._send(sender, "work", unfinished_work(self._agent))

    def on_work(self, sender: int, work: list[Work]) -> None:
        if sender in self._work:
            self._work[sender] = work
            if None not in self._work.values():
                try_set_result(self._described, None)


class GroupShutdown(Shutdown):
    """A fixed group ends when all have asked to and nobody has work.

    Reports begin only when all have asked, since a server may sit in `shutdown` for a whole job.
    """

    def __init__(self, agent: Agent, membership: Membership, send: Send) -> None:
        super().__init__(agent, membership, send)
        self._reporting = self._awaits_restarts = False
        self._told: int | None = None
        self._last_report: tuple[int, ActivityReport] | None = None
        self._entered: set[int] = set()
        self._asked: set[int] = set()
        self._reports: dict[int, ActivityReport] = {}

    def begin(self) -> None:
        self.begun = True
        self.members_changed()

    def members_changed(self) -> None:
        if self.begun and self._told != self._membership.coordinator:
            self._told = self._membership.coordinator
            self._send(self._told, "entered")
        self._decide()

    def waiting_for(self) -> list[int]:
        if self._membership.coordinator != self._membership.own:
            return []
        return list(self._membership.live.keys() - self._entered)

    def may_be_serving(self) -> bool:
        return not self._reporting

    def members_to_describe(self) -> list[int]:
        membership = self._membership
        leads = membership.coordinator == membership.own and self._reporting
        return list(membership.live) if leads else [membership.own]

    def on_entered(self, sender: int) -> None:
        self._entered.add(sender)
        self._decide()

    def on_start_reports(self, _sender: int) -> None:
        if not self._reporting:
            self._reporting = True
            self._poll(self._report)

    def _report(self) -> bool:
        if not self._dismiss_clients():
            return False
        # The counts are read on both sides of the test, as other threads run in between.
        report = self._count()
        latest = self._membership.coordinator, report
        if latest != self._last_report and self._agent.is_idle() and report == self._count():
            self._last_report = latest
            self._send(self._membership.coordinator, "report", *report)
        return False

    def _count(self) -> ActivityReport:
        peers = self._agent.live_peers()
        return ActivityReport(
            frozenset(self._membership.live),
            {peer.uid: peer.messages_sent for peer in peers if peer.messages_sent},
            {peer.uid: peer.messages_received for peer in peers if peer.messages_received},
        )

    def on_report(self, sender: int, *report: Any) -> None:
        self._reports[sender] = ActivityReport(*report)
        self._decide()

    def _decide(self) -> None:
        live = self._membership.live.keys()
        if self._membership.coordinator != self._membership.own or not live <= self._entered:
            return
        if self.ranks_coming_back():
            if not self._awaits_restarts:
                self._awaits_restarts = True
                self._poll(self._decide_after_restarts)
            return
        for uid in live - self._asked:
            self._asked.add(uid)
            self._send(uid, "start_reports")
        if is_quiet(live, self._reports):
            self.finish()  # the others hear of it in our goodbye

    def _decide_after_restarts(self) -> bool:
        self._awaits_restarts = bool(self.ranks_coming_back())
        self._decide()
        return not self._awaits_restarts


class SoloShutdown(Shutdown):
    """A member of an elastic group finishes its own calls, then those of others, and leaves."""

    def __init__(self, agent: Agent, membership: Membership, send: Send) -> None:
        super().__init__(agent, membership, send)
        self._told: set[int] = set()

    def begin(self) -> None:
        self.begun = True
        for hook in self.on_leaving_alone:
            hook()
        self._poll(self._try_to_leave)

    def waiting_for(self) -> list[int]:
        return list((self._told - self._released_by) & self._membership.live.keys())

    def _try_to_leave(self) -> bool:
        if not self._told and any(peer.awaited for peer in self._agent.live_peers()):
            return False
        for uid in self._membership.live.keys() - self._told:
            self._told.add(uid)
            self._send(uid, "leaving")
        if self._dismiss_clients() and not self.waiting_for() and self._agent.is_idle():
            self.finish()
        return False


class ClientShutdown(Shutdown):
    """A client finishes its own work, and waits for nobody else."""

    def begin(self) -> None:
        self.begun = True
        self._poll(self._try_to_leave)

    def waiting_for(self) -> list[int]:
        return []

    def _try_to_leave(self) -> bool:
        if self._agent.is_idle():
            self.finish()
        return False
