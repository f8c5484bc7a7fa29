"""Decides when a whole group has run out of work. No sockets, threads or clocks.

A worker reports only while it is idle. A request can make it busy again, and so can a deferred
handler of its own, whose caller is not idle until the reply. So if the latest reports agree on who
is alive, and each pair agrees on how many requests and replies passed between them, nobody is busy
and nothing is on its way. Totals would not do: a message that one report missed can cancel out one
that another counted.
"""

from collections.abc import Collection
from typing import NamedTuple


class ActivityReport(NamedTuple):
    members: frozenset[int]
    sent: dict[int, int]  # requests and replies, by live peer; zero counts are left out
    received: dict[int, int]


def is_quiet(members: Collection[int], reports: dict[int, ActivityReport]) -> bool:
    view = frozenset(members)
    if any(uid not in reports or reports[uid].members != view for uid in view):
        return False
    sent = {(uid, to): n for uid in view for to, n in reports[uid].sent.items()}
    received = {(by, uid): n for uid in view for by, n in reports[uid].received.items()}
    return sent == received
