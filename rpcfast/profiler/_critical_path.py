"""Finds the events whose time decided when a profile's work ended, and says where that time went.

The search goes back in time from the end. At each moment it takes the event that ended last before
it, looks inside that event in the same way, and goes on from its start. Inside a call are the
events that it caused. Inside a scope are its children, and the asynchronous calls that it waited
for, wherever they began. A call that ended while nothing waited for it held nothing up.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from rpcfast.profiler._buffer import read_call
from rpcfast.profiler._events import FunctionEvent, Listing
from rpcfast.profiler._output import printable
from rpcfast.profiler._timelines import REMOTE_OP, CallTimes, Timeline
from rpcfast.profiler._tuning import POLLING_US


class CriticalPath(list[FunctionEvent]):
    """The events of `critical_path()`. They print as a table, in a notebook too."""

    __module__ = "rpcfast.profiler"

    def __init__(self, events: Iterable[FunctionEvent] = ()) -> None:
        super().__init__(events)
        # By name and worker: the count, and the µs of queueing, transfer and running.
        self._rows: dict[tuple[str, str], list[float]] = {}
        self._elapsed_us = 0.0

    def table(self, row_limit: int = 15, *, width: int | None = None) -> str:
        """The names that took longest, in order of start. No time is counted in two rows."""
        from rpcfast.profiler._table import draw_text

        return draw_text(*self._tables(row_limit), width)

    def __str__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        from rpcfast.profiler._table import draw_html

        return draw_html(*self._tables(15))

    def _tables(self, row_limit: int) -> tuple[list[Any], list[str]]:
        from rpcfast.profiler._table import Column, show_time

        if not self._rows:
            return [], ["No events were recorded."]
        longest = sorted(self._rows, key=lambda key: -sum(self._rows[key][1:]))
        kept = set(longest if row_limit < 0 else longest[:row_limit])
        rows = {key: row for key, row in self._rows.items() if key in kept}
        columns = [
            Column("Critical path", [printable(name) for name, _ in rows], True, 0),
            Column("Worker", [printable(worker) for _, worker in rows], True, 1),
            Column("Count", [f"{row[0]:.0f}" for row in rows.values()], False, 2),
        ]
        shares, left = [], self._elapsed_us
        for index, title in enumerate(("Queueing", "Transfer", "Running"), 1):
            cells = [show_time(row[index]) for row in rows.values()]
            columns.append(Column(title, cells, False, 0))
            total = sum(row[index] for row in self._rows.values())
            shares.append(f"{total / (self._elapsed_us or 1):.0%} {title.lower()}")
            left -= total
        shares.append(f"{max(0, left) / (self._elapsed_us or 1):.0%} between events")
        notes = [f"{show_time(self._elapsed_us)} in all: {', '.join(shares)}."]
        if len(rows) < len(self._rows):
            notes.append(f"{len(self._rows) - len(rows)} more rows; row_limit=-1 shows all.")
        return [columns], notes


def _end(event: FunctionEvent) -> float:
    return event.time_range.end


def _start(event: FunctionEvent) -> float:
    return event.time_range.start


def find_critical_path(listing: Listing) -> CriticalPath:
    own_us = _PathSearch(listing).search()
    workers = {each.node: each.worker for each in listing.by_timeline}
    path = CriticalPath(event for event in listing.events if event in own_us)
    for event in path:
        own, queueing, transfer, name = own_us[event], 0.0, 0.0, event.name.rpartition(REMOTE_OP)[2]
        if event.call is not None:
            queueing = min(own, event.call.queued_us)
            transfer = min(own - queueing, event.call.serializing_us + event.call.in_transit_us)
        row = path._rows.setdefault((name, workers[event.node_id]), [0.0] * 4)
        for index, value in enumerate((1, queueing, transfer, own - queueing - transfer)):
            row[index] += value
    if path:
        path._elapsed_us = max(map(_end, path)) - _start(path[0])
    return path


def critical_indexes(listing: Listing) -> set[tuple[Timeline, int]]:
    on_path = _PathSearch(listing).search()
    return {
        (timeline, index)
        for timeline, events in listing.by_timeline.items()
        for index, event in enumerate(events)
        if event in on_path
    }


class _PathSearch:
    def __init__(self, listing: Listing) -> None:
        self.own_us: dict[FunctionEvent, float] = {}
        self.outgoing: dict[FunctionEvent, CallTimes] = {}
        # When the path enters the event last searched, and which thread made a call just then.
        self.cursor = math.inf
        self.maker: tuple[int, int] | None = None
        # In the profile of a group, a call and the serving of it are apart, and have one number.
        made, served = {}, {}
        for timeline, events in listing.by_timeline.items():
            for index in timeline.buffer.calls():
                call, event = (
                    CallTimes(*read_call(timeline.buffer[index][-1][-2], 0)),
                    events[index],
                )
                if call.is_served:
                    served[call.peer, timeline.node, call.number] = event
                    continue
                made[timeline.node, call.peer, call.number] = event
                self.outgoing[event] = call
        self.served = {made[key]: served[key] for key in made.keys() & served.keys()}
        answers = set(self.served.values())
        self.roots = [e for e in listing.events if e.cpu_parent is None and e not in answers]
        # An asynchronous event's parent is no scope, but the call that brought it here, or None.
        self.asynchronous: dict[Any, list[FunctionEvent]] = defaultdict(list)
        for event in sorted((e for e in listing.events if e.is_async), key=_end):
            if event not in answers:
                self.asynchronous[event.cpu_parent, event.node_id, event.thread].append(event)

    def search(self) -> dict[FunctionEvent, float]:
        """Return the events on the path, each with the time that none inside it accounts for."""
        # Each level yields the next one down, since scopes may nest deeper than Python's stack.
        levels = [self.descend(None, math.inf, None)]
        while levels:
            inner = next(levels[-1], None)
            if inner is None:
                levels.pop()
            else:
                levels.append(inner)
        return self.own_us

    def descend(
        self, event: FunctionEvent | None, until: float, origin: FunctionEvent | None
    ) -> Iterator[Any]:
        """Search an event from `until` back. This leaves `cursor` where the path enters it."""
        start = -math.inf if event is None else _start(event)
        inside = self.roots if event is None else event.cpu_children
        waited: list[FunctionEvent] = []
        if event is not None and event in self.served:
            inside = [self.served[event]]
        elif event is not None and event in self.outgoing:
            origin = event
        elif event is not None and (not event.is_async or event.call is not None):
            waited = self.asynchronous.get((origin, event.node_id, event.thread), [])
        by_end = sorted(inside, key=_end)
        by_thread: dict[tuple[int, int], list[FunctionEvent]] = defaultdict(list)
        for child in inside:
            if not child.is_async:
                by_thread[child.node_id, child.thread].append(child)
        cursor, own, maker = until, 0.0, None
        while cursor > start:
            chosen = None if maker is None else self.running_at(by_thread[maker], cursor)
            if chosen is None:
                chosen = self.last_between(by_end, start, cursor, True)
                after = start if chosen is None else _end(chosen)
                is_deferred = event is not None and event.is_async
                chosen = self.last_between(waited, after, cursor, is_deferred) or chosen
            if chosen is None:
                break
            end = min(cursor, _end(chosen))
            own += cursor - end
            self.own_us[chosen] = 0.0
            yield self.descend(chosen, end, origin)
            cursor, maker = self.cursor, self.maker
        if event is not None:
            self.own_us[event] = own + max(0.0, cursor - start)
            if cursor >= start or event is origin or event in self.served:
                cursor, maker = start, (event.node_id, event.thread) if event.is_async else None
        self.cursor, self.maker = cursor, maker

    def running_at(self, events: list[FunctionEvent], time: float) -> FunctionEvent | None:
        """The one of a thread's events in which it made a call at this time."""
        index = bisect_left(events, time, key=_start) - 1
        found = events[index] if index >= 0 else None
        return found if found and _end(found) >= time and found not in self.own_us else None

    def last_between(
        self, by_end: list[FunctionEvent], after: float, cursor: float, by_callback: bool
    ) -> FunctionEvent | None:
        """The last event to end in this time that held up what came next.

        A callback cannot hold up the thread that is in a scope, so there `by_callback` is False.
        """
        for index in reversed(range(bisect_right(by_end, cursor, key=_end))):
            event = by_end[index]
            if _end(event) <= after:
                break
            if event in self.own_us:
                continue
            call = self.outgoing.get(event)
            if call is None or call.was_awaited or (by_callback and call.had_callbacks):
                return event
            slack = min(POLLING_US, event.cpu_time_total / 10)
            if cursor == math.inf or cursor - _end(event) < slack or not event.is_async:
                return event
        return None
