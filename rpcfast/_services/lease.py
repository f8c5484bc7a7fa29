"""Which side of a split group may serve, and for how long. No sockets, threads or clocks.

A *quorum* is a majority of the voters, or half of them with the senior one. A member holds a
*lease* while a quorum has promised not to go on without it. The rules:

- A side that has lost a voter, and is not certain of its death, changes nothing until each promise
  that it gave to others has run out. The promises of a voter that has died are unknown, and so are
  those of earlier voters, so it also waits for one whole lease after either event.
- A death takes a voter out of the count only if it is *witnessed*: known to a member while that
  held a lease. Otherwise the dead one may have helped to vote this member out before it died.
- A member that has a lease can pass it on, by a promise of its own. So only the leader asks
  everyone, and an owner whose lease the leader has let run low.

A holder counts a lease from the moment it asked, and counts less of it than the voters do, so the
clocks need not agree: their rates may differ by a tenth.
"""

import math
from collections.abc import Callable, Collection, Iterable, Set

Voters = tuple[int, ...]  # the senior one first

TRUSTED_SHARE = 0.9
RENEWALS = 10  # in the time of one lease
LOW_SHARE = 1 / 3


def is_quorum(side: Collection[int], electorates: Iterable[Voters], dead: Set[int]) -> bool:
    """There are several electorates while the group changes from one to the next."""
    for electorate in electorates:
        voters = [voter for voter in electorate if voter not in dead]
        votes = 2 * sum(voter in side for voter in voters)
        if not voters or votes < len(voters) or (votes == len(voters) and voters[0] not in side):
            return False
    return True


class Lease:
    """One member's lease, and its promises to the others."""

    def __init__(self, own: int, clock: Callable[[], float]) -> None:
        self._own, self._clock = own, clock
        self.seconds = 0.0
        self.expiry = -math.inf
        self.witnessed: set[int] = set()
        self._electorates: tuple[Voters, ...] = ()
        self._dead: set[int] = set()
        self._asked_at: dict[int, float] = {}  # by voter, the latest request that it has granted
        self._promises: dict[int, float] = {}  # when each was last made
        self._unknown_promises = -math.inf  # when the last of those can have been made
        self._ran_at = math.inf
        self._was_stopped = False

    def left(self) -> float:
        return max(self.expiry - self._clock(), 0)

    def is_low(self) -> bool:
        return self.left() < LOW_SHARE * self.seconds

    def was_stopped(self) -> bool:
        """Whether this process has stood still for longer than a lease, since it last held one.

        It tells by the pauses between calls, so it must be called at each renewal.
        """
        now = self._clock()
        has_paused, self._ran_at = now - self._ran_at > self.seconds, now
        self._was_stopped = (self._was_stopped or has_paused) and not self.left()
        return self._was_stopped

    def set_electorates(self, electorates: tuple[Voters, ...], dead: set[int]) -> None:
        """`dead` has the voters that are certainly dead, or have left."""
        is_voter = any(self._own in each for each in self._electorates)
        if is_voter and (dead - self._dead or set(self._electorates) - set(electorates)):
            self._unknown_promises = self._clock()
        self._electorates, self._dead = electorates, dead
        voters = set().union(*electorates)
        self._asked_at = {uid: at for uid, at in self._asked_at.items() if uid in voters}
        self.witnessed = set(dead) if self.left() else self.witnessed & dead

    def promise(self, member: int, seconds: float = math.inf) -> None:
        """Do not go on without this member for a whole lease, or for `seconds` if that is less."""
        made = self._clock() - max(self.seconds - seconds, 0)
        self._promises[member] = max(made, self._promises.get(member, made))

    def promises_end(self, members: Collection[int]) -> float:
        """When nobody but these members can hold a lease that this one knows of."""
        made = [at for uid, at in self._promises.items() if uid not in members]
        return max([self._unknown_promises, *made]) + self.seconds

    def forget_old_promises(self) -> None:
        oldest = self._clock() - self.seconds
        self._promises = {uid: at for uid, at in self._promises.items() if at > oldest}

    def granted(self, member: int, asked_at: float, passed_on: float) -> None:
        """`passed_on` is what was left of that member's own lease."""
        self._asked_at[member] = asked_at
        whole = asked_at + TRUSTED_SHARE * self.seconds
        if whole > self.expiry:
            side = {uid for uid, at in self._asked_at.items() if at >= asked_at} | {self._own}
            if is_quorum(side, self._electorates, self.witnessed):
                self.expiry = whole
            else:
                self.expiry = max(self.expiry, asked_at + TRUSTED_SHARE * passed_on)
        if self.left():
            self.witnessed = set(self._dead)
