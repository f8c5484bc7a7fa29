"""Seats the first members of a group until it is complete. Everything here runs on the control thread."""

from rpcfast._cluster import rank_assignment
from rpcfast._cluster.group import Welcome
from rpcfast._cluster.membership import Member
from rpcfast._cluster.rank_assignment import Refusal
from rpcfast._runtime.future import Future
from rpcfast._transport.control_thread import ControlThread
from rpcfast._transport.rendezvous import Letter, RendezvousServer
from rpcfast.errors import StartupError

_REPORT_SECONDS = 0.25
_FAILURE_GRACE_SECONDS = 5  # a doomed start-up waits this long for the rest, to tell them why


class StartupTimeout(StartupError, TimeoutError):
    """The group was not complete at the deadline."""


class Moved(Exception):
    """The group already exists, and has a door at (address, port)."""


class Bootstrap:
    """`outcome` is the welcome, or fails with Moved or a StartupError."""

    def __init__(
        self, control: ControlThread, door: RendezvousServer, own: Member, world_size: int | None
    ) -> None:
        self._control, self._door, self._own, self._world_size = control, door, own, world_size
        self.outcome: Future[Welcome] = Future()
        self._seats: dict[int, tuple[Member, bytes | None]] = {own.rank: (own, None)}
        self._departed: set[int] = set()
        self._refusals: dict[str, None] = {}
        self._doom: str | None = None
        control.after(_REPORT_SECONDS, self._keep_reporting)

    def seat(self, card: Member, visitor: bytes) -> None:
        """Raises Refusal."""
        others = [each for each, _ in self._seats.values() if each.uid != card.uid]
        clashes = any(each.rank == card.rank or each.name == card.name for each in others)
        if clashes or len(self._seats) + 1 == self._world_size:
            self._report_progress()  # which also frees the seats of those who have gone
        seated = [each for each, _ in self._seats.values()]
        rank_assignment.check_rank_is_free(card, seated)
        self._seats[card.rank] = card, visitor
        try:
            rank_assignment.check_name_is_free(card, seated)
        except Refusal as refusal:
            self._doom = f"rank {card.rank} has a {refusal}"
            self._control.after(_FAILURE_GRACE_SECONDS, self.give_up)
        if len(self._seats) == self._world_size:
            self.complete()
        else:
            self._door.answer(visitor, {"kind": "waiting", "reason": self.progress()})

    def complete(self) -> None:
        if self._doom:
            self.give_up()
        elif not self.outcome.done():
            cards = [each for each, _ in self._seats.values()]
            welcome = Welcome(self._own.uid, self._world_size, cards, [])
            self._tell_all({"kind": "welcome", "welcome": welcome})
            self.outcome.set_result(welcome)

    def note_refusal(self, refusal: Refusal) -> None:
        self._refusals[str(refusal)] = None

    def progress(self) -> str:
        absent = set(range(self._world_size or 0)) - self._seats.keys()
        parts = []
        if missing := sorted(absent - self._departed):
            parts.append(f"missing ranks: {rank_assignment.show_ranks(missing)}")
        if departed := sorted(absent & self._departed):
            parts.append(
                f"ranks missing after they came and left: {rank_assignment.show_ranks(departed)}"
            )
        parts += [f"a worker was refused because of this: {each}" for each in self._refusals]
        return "; ".join([*parts, self._doom] if self._doom else parts)

    def _report_progress(self) -> None:
        self._tell_all({"kind": "waiting", "reason": self.progress()})

    def _keep_reporting(self) -> None:
        if not self.outcome.done():
            self._report_progress()
            self._control.after(_REPORT_SECONDS, self._keep_reporting)

    def _tell_all(self, letter: Letter) -> None:
        visitors = {visitor: rank for rank, (_, visitor) in self._seats.items() if visitor}
        for visitor in self._door.answer_all(visitors, letter):
            del self._seats[visitors[visitor]]
            self._departed.add(visitors[visitor])

    def give_up(self) -> None:
        """At the deadline, or because the group can never be complete."""
        if not self.outcome.done():
            cause = self._doom or f"its deadline passed with {self.progress()}"
            reason = f"The group did not form: {cause}."
            self._tell_all({"kind": "failed", "reason": reason, "timed_out": not self._doom})
            self.outcome.set_exception((StartupError if self._doom else StartupTimeout)(reason))

    def call_off(self, moved: Moved) -> None:
        if not self.outcome.done():
            self._tell_all({"kind": "later"})
            self.outcome.set_exception(moved)
