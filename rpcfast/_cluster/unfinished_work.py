"""Says which workers and which calls a graceful shutdown is waiting for."""

import heapq
from collections.abc import Iterable
from operator import itemgetter

from rpcfast._rpc.agent import Agent

Work = tuple[str, str, float]  # the worker that runs it, its function, and its age in seconds
_SHOWN = 5
_seconds = itemgetter(2)


def unfinished_work(agent: Agent) -> list[Work]:
    """The oldest of the calls that keep this worker from being idle."""
    if agent.is_idle():
        return []
    own = agent.own.name
    work = list(agent.caller.in_flight())
    for peer in agent.live_peers(clients=True):
        if peer.busy:
            work += [(own, call[0], call[1]) for call in agent.callee.in_progress(peer)]
    return _oldest(work, _SHOWN + 1) or [(own, "a callback or a forked function", 0)]


def _oldest(work: Iterable[Work], count: int) -> list[Work]:
    """One for each function on each worker, since both ends of a call report it."""
    ages: dict[tuple[str, str], float] = {}
    for worker, function, seconds in work:
        ages[worker, function] = max(seconds, ages.get((worker, function), 0))
    return heapq.nlargest(count, ((*key, age) for key, age in ages.items()), key=_seconds)


def describe(work: Iterable[Work], silent: Iterable[str]) -> str:
    """`silent` are the workers that did not say what they are doing."""
    parts = [f"{name!r} (frozen, or holding the GIL)" for name in sorted(silent)]
    for worker, function, seconds in _oldest(work, _SHOWN + 1):
        parts.append(f"{function} on {worker!r}" + (f" ({seconds:.0f} s)" if seconds >= 1 else ""))
    return ", ".join(parts[:_SHOWN]) + (" and more" if len(parts) > _SHOWN else "")
