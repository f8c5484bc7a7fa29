"""Finds cycles among the waits that the workers of a group report. It does no I/O."""

from collections.abc import Iterator
from typing import Any

from rpcfast._monitor.tuning import LONGEST_CALLS

Request = tuple[str, str, int]  # its callee, its caller, and the caller's id for it
Waits = dict[Request, dict[Request, dict[str, Any]]]  # who waits, for whom, and the former's row


def _waits(facts_by_worker: dict[str, dict[str, Any]]) -> Waits:
    waits: Waits = {}
    for worker, facts in facts_by_worker.items():
        for call in facts["nested"] + facts["held"]:
            row = {key: value for key, value in call.items() if key != "awaits"}
            if "awaits" in call:
                awaited = call["awaits"][0], worker, call["awaits"][1]
                row["behind"] = None  # what matters to the cycle is the call that it made
            else:
                awaited = worker, call["behind"]["caller"], call["behind"]["id"]
            waiting = worker, call["caller"], call["id"]
            waits.setdefault(waiting, {})[awaited] = row | {"callee": worker}
    return waits


def find_deadlocks(
    before: dict[str, dict[str, Any]], now: dict[str, dict[str, Any]]
) -> list[list[dict[str, Any]]]:
    """Cycles of calls in which each waits for the next, given two surveys' facts by worker.

    Workers answer at different moments, so one survey could show a cycle that never was. A wait
    counts only if it is in both.
    """
    earlier = _waits(before)
    waits = {
        waiting: {each: row for each, row in awaited.items() if each in earlier.get(waiting, ())}
        for waiting, awaited in _waits(now).items()
    }
    deadlocks: list[list[dict[str, Any]]] = []
    reported: set[Request] = set()
    for cycle in _cycles(waits):
        if reported.isdisjoint(cycle) and len(deadlocks) < LONGEST_CALLS:
            reported.update(cycle)
            rows = [waits[a][b] for a, b in zip(cycle, [*cycle[1:], cycle[0]], strict=True)]
            oldest = max(range(len(rows)), key=lambda index: rows[index]["seconds"])
            deadlocks.append(rows[oldest:] + rows[:oldest])
    return deadlocks


def _cycles(waits: Waits) -> Iterator[list[Request]]:
    """A depth-first search with a stack of its own, since a chain of waits may be long."""
    finished: set[Request] = set()
    for first in waits:
        path = {} if first in finished else {first: iter(waits[first])}
        while path:
            awaited = next(path[next(reversed(path))], None)
            if awaited is None:
                finished.add(path.popitem()[0])
            elif awaited in path:
                members = list(path)
                yield members[members.index(awaited) :]
            elif awaited in waits and awaited not in finished:
                path[awaited] = iter(waits[awaited])
