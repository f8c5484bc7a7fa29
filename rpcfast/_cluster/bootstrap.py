"""Collects the first members of a group until it is complete. It runs on the control thread."""

from collections.abc import Callable

from rpcfast._cluster import rank_assignment, tuning
from rpcfast._cluster.group import GroupState
from rpcfast._cluster.membership import Member
from rpcfast._cluster.rank_assignment import Refusal
from rpcfast._runtime.future import Future
from rpcfast._transport.control_thread import ControlThread
from rpcfast._transport.rendezvous import Header, RendezvousServer
from rpcfast.errors import StartupError, StartupTimeout


class Redirected(Exception):
    """The group already exists, and listens at (address, port)."""


class Bootstrap:
    """`outcome` is the new group's state, or fails with Redirected or a StartupError."""

    def __init__(
        self, control: ControlThread, server: RendezvousServer, own: Member, world_size: int | None
    ) -> None:
        self._control, self._server, self._own, self._world_size = control, server, own, world_size
        self.outcome: Future[GroupState] = Future()
        self._members: dict[int, tuple[Member, bytes | None]] = {own.rank: (own, None)}
        self._departed: set[int] = set()
        self._refusals: dict[str, None] = {}
        self._failure: str | None = None
        control.after(tuning.PROGRESS_SECONDS, self._keep_reporting)

    def add(self, member: Member, client: bytes) -> None:
        """Raises Refusal."""
        others = [each for each, _ in self._members.values() if each.uid != member.uid]
        clashes = any(each.rank == member.rank or each.name == member.name for each in others)
        if clashes or len(self._members) + 1 == self._world_size:
            self._report_progress()  # which also frees the ranks of those who have gone
        present = [each for each, _ in self._members.values()]
        rank_assignment.check_rank_is_free(member, present)
        self._members[member.rank] = member, client
        try:
            rank_assignment.check_name_is_free(member, present)
        except Refusal as refusal:
            self._failure = f"rank {member.rank} has a {refusal}"
            self._control.after(tuning.FAILURE_GRACE_SECONDS, self.give_up)
        if len(self._members) == self._world_size:
            self.complete()
        else:
            self._server.reply(client, {"kind": "waiting", "reason": self.progress()})

    def complete(self) -> None:
        if self._failure:
            self.give_up()
        elif not self.outcome.done():
            members = [each for each, _ in self._members.values()]
            state = GroupState(self._own.uid, self._world_size, members, [])
            self._send_to_all({"kind": "admitted", "state": state})
            self.outcome.set_result(state)

    def note_refusal(self, refusal: Refusal) -> None:
        self._refusals[str(refusal)] = None

    def progress(self) -> str:
        absent = set(range(self._world_size or 0)) - self._members.keys()
        parts = []
        if missing := sorted(absent - self._departed):
            parts.append(f"missing ranks: {rank_assignment.show_ranks(missing)}")
        if departed := sorted(absent & self._departed):
            parts.append(
                f"ranks missing after they came and left: {rank_assignment.show_ranks(departed)}"
            )
        parts += [f"a worker was refused because of this: {each}" for each in self._refusals]
        return "; ".join([*parts, self._failure] if self._failure else parts)

    def _report_progress(self) -> None:
        self._send_to_all({"kind": "waiting", "reason": self.progress()})

    def _keep_reporting(self) -> None:
        if not self.outcome.done():
            self._report_progress()
            pause = max(tuning.PROGRESS_SECONDS, len(self._members) / tuning.REPORTS_PER_SECOND)
            self._control.after(pause, self._keep_reporting)

    def _send_to_all(self, header: Header) -> None:
        clients = {client: rank for rank, (_, client) in self._members.items() if client}
        for client in self._server.reply_to_all(clients, header):
            del self._members[clients[client]]
            self._departed.add(clients[client])

    def give_up(self) -> None:
        """At the deadline, or because the group can never be complete."""
        if not self.outcome.done():
            cause = self._failure or f"its deadline passed with {self.progress()}"
            reason = f"The group did not form: {cause}."
            self._send_to_all({"kind": "failed", "reason": reason, "timed_out": not self._failure})
            self.outcome.set_exception((StartupError if self._failure else StartupTimeout)(reason))

    def complete_unless(self, group_lives: Callable[[], bool]) -> None:
        """Begin an elastic group, unless one lives. Its members will then send a redirect."""
        if self.outcome.done():
            return
        if group_lives():
            self._control.after(tuning.REVIEW_SECONDS, self.complete_unless, group_lives)
        else:
            self.complete()

    def cancel(self, redirected: Redirected) -> None:
        if not self.outcome.done():
            self._send_to_all({"kind": "later"})
            self.outcome.set_exception(redirected)
