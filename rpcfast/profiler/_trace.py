"""Writes timelines as a Chrome trace, one event at a time.

A viewer requires the slices of a lane to nest. Each thread of each worker has a lane, and gets
further lanes for what overlaps on it: calls in flight and interleaved coroutines. Events are laid
out from last to first, because in that order a parent comes before its children.
"""

import heapq
import itertools
import json
from typing import IO, Any

from rpcfast.profiler._buffer import read_call, text_of
from rpcfast.profiler._events import call_stats, shown
from rpcfast.profiler._sinks import WANTS
from rpcfast.profiler._timelines import (
    FROM_TORCH,
    IS_ASYNC,
    CallTimes,
    Detail,
    Timeline,
    split_label,
)

_CATEGORIES = ("operator", "user", "call")
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode

Critical = set[tuple[Timeline, int]]  # the events of the critical path, by their indexes


class TraceLane:
    def __init__(self, pid: int, tid: int) -> None:
        self.pid, self.tid = pid, tid
        self.free_until = float("inf")
        self.nest: list[Slice] = []


class Slice:
    """A placed event. Its children must end by `free_until`."""

    def __init__(self, lane: TraceLane, start: int, end: int) -> None:
        self.lane, self.start, self.free_until = lane, start, end
        self.depth = len(lane.nest)
        lane.nest.append(self)

    def is_open(self) -> bool:
        return self.depth < len(self.lane.nest) and self.lane.nest[self.depth] is self


class TraceWriter:
    def __init__(self, file: IO[str], wants: int, critical: Critical) -> None:
        self.file, self.wants, self.critical = file, wants, critical
        self.separator = ""
        self.pids: dict[tuple[int, str], int] = {}
        self.first_lanes: dict[tuple[int, int, bool], TraceLane] = {}
        self.more_lanes: dict[tuple[int, int, bool], list[tuple[float, int, TraceLane]]] = {}
        self.thread_names: dict[tuple[int, int], str] = {}
        self.thread_order: dict[tuple[int, int], int] = {}
        self.lanes = self.arrows = 0
        self.ties = itertools.count()
        self.served: dict[tuple[int, int, int], Slice] = {}  # by caller, callee and number

    def emit(self, **fields: Any) -> None:
        self.file.write(self.separator + _encode(fields))
        self.separator = ",\n"

    def process(self, node: int, worker: str) -> int:
        if (node, worker) not in self.pids:
            # A viewer shows the pid after the name, and takes 0 for the kernel's.
            pid = 1000 + max(node, 0)
            while pid in self.pids.values():
                pid += 1000
            self.pids[node, worker] = pid
            self.emit(ph="M", name="process_name", pid=pid, args={"name": worker})
            self.emit(ph="M", name="process_sort_index", pid=pid, args={"sort_index": node})
        return self.pids[node, worker]

    def new_lane(self, pid: int, thread: int, is_async: bool) -> TraceLane:
        self.lanes += 1
        # A viewer takes a tid that equals a pid as special.
        lane = TraceLane(pid, 100_000 + self.lanes)
        name = self.thread_names.get((pid, thread), "handler") + (" (in flight)" * is_async)
        order = self.thread_order.setdefault((pid, thread), len(self.thread_order)) * 2 + is_async
        self.emit(ph="M", name="thread_name", pid=pid, tid=lane.tid, args={"name": name})
        self.emit(
            ph="M", name="thread_sort_index", pid=pid, tid=lane.tid, args={"sort_index": order}
        )
        return lane

    def place(
        self, pid: int, thread: int, is_async: bool, start: int, end: int, parent: Slice | None
    ) -> Slice:
        if parent and parent.is_open() and parent.start <= start and end <= parent.free_until:
            del parent.lane.nest[parent.depth + 1 :]
            parent.free_until = start
            return Slice(parent.lane, start, end)
        key = pid, thread, is_async
        if key not in self.first_lanes:
            self.first_lanes[key], self.more_lanes[key] = self.new_lane(*key), []
        lane, others = self.first_lanes[key], self.more_lanes[key]
        if lane.free_until < end:
            fits = others and others[0][2].free_until >= end
            lane = heapq.heappop(others)[2] if fits else self.new_lane(*key)
            heapq.heappush(others, (-start, lane.tid, lane))
        lane.free_until = start
        lane.nest.clear()
        return Slice(lane, start, end)

    def draw(self, at: Slice, end: int, name: str, category: str, args: dict[str, Any]) -> None:
        where: dict[str, Any] = {"pid": at.lane.pid, "tid": at.lane.tid, "ts": at.start / 1e3}
        if "critical_path" in args:
            where["cname"] = "terrible"  # chrome://tracing's name for red
        self.emit(ph="X", name=name, cat=category, **where, dur=(end - at.start) / 1e3, args=args)

    def arrow(self, source: Slice, target: Slice) -> None:
        self.arrows += 1
        for phase, at in ("s", source), ("f", target):
            where = {"pid": at.lane.pid, "tid": at.lane.tid, "ts": at.start / 1e3}
            self.emit(ph=phase, name="call", cat="call", id=self.arrows, bp="e", **where)

    def write(self, timelines: list[Timeline]) -> None:
        replies = {each.cause: each for each in timelines if each.cause is not None}
        for timeline in timelines:
            pid = self.process(timeline.node, timeline.worker)
            self.thread_names |= {(pid, ident): name for ident, name in timeline.buffer.threads}
        roots = [each for each in timelines if each.cause is None]
        # In the profile of a group, each worker draws the requests that it served.
        profiled = set() if self.wants & WANTS["remote_events"] else {each.node for each in roots}
        waiting: list[tuple[int, int, Timeline, int, Slice]] = []
        unmatched = []
        for root in roots:
            self.write_timeline(root, None, waiting)
        while waiting:
            _, _, timeline, index, source = heapq.heappop(waiting)
            label, *_, values = timeline.buffer[index]
            call = CallTimes(*read_call(values[-2], 0))
            reply = replies.get((timeline, index))
            if call.peer in profiled or index not in timeline.callee_shifts or not call.thread:
                unmatched.append((source, (timeline.node, call.peer, call.number)))
                continue
            handler = self.write_handler(timeline, index, split_label(label)[0], Detail(*values))
            self.arrow(source, handler)
            if reply is not None:
                self.write_timeline(reply, (handler, call.thread), waiting)
        for source, key in unmatched:
            if key in self.served:
                self.arrow(source, self.served[key])

    def write_handler(self, timeline: Timeline, index: int, name: str, detail: Detail) -> Slice:
        call = CallTimes(*read_call(detail.call or b"", 0))
        shift = timeline.callee_shifts[index]
        start, end = call.started + shift, call.finished + shift
        at = self.place(self.process(call.peer, detail.peer), call.thread, False, start, end, None)
        args = {"queued_us": call.queued / 1e3}
        if (timeline, index) in self.critical:
            args["critical_path"] = True
        self.draw(at, end, "serve#" + name.partition("#")[2], "call", args)
        return at

    def write_timeline(
        self, timeline: Timeline, handler: tuple[Slice, int] | None, waiting: list[Any]
    ) -> None:
        pid = self.process(timeline.node, timeline.worker)
        placed: dict[int, Slice] = {}
        sweep_at = 1024
        for index in reversed(range(len(timeline.buffer))):
            event = timeline.buffer[index]
            label, (thread, _), start, end, _, number, parent, flags, values = event
            start, end = start + timeline.shift, end + timeline.shift
            is_async = flags & IS_ASYNC > 0
            outer = placed.get(parent)
            if outer is None and handler is not None and handler[1] == thread and not is_async:
                outer = handler[0]
            at = placed[number] = self.place(pid, thread, is_async, start, end, outer)
            name, overload = split_label(label)
            detail = shown(values, self.wants)
            args = _arguments(detail, overload) if values or overload else {}
            if detail.call is not None:
                call = CallTimes(*read_call(detail.call, end - start))
                args |= {key: value for key, value in call_stats(call)._asdict().items() if value}
                if call.is_unfinished:
                    args["unfinished"] = True
                if call.batch_size:
                    args["batch_size"] = call.batch_size
                if call.is_served:
                    self.served[call.peer, timeline.node, call.number] = at
                elif call.sent:
                    # A viewer draws an arrow from the end of a slice, so the call's own won't do.
                    sent = call.sent + timeline.shift
                    sending = self.place(pid, thread, is_async, start, sent, at)
                    self.draw(sending, sent, "send", "call", {})
                    finished = call.finished + timeline.callee_shifts.get(index, 0)
                    heapq.heappush(waiting, (-finished, next(self.ties), timeline, index, sending))
            if (timeline, index) in self.critical:
                args["critical_path"] = True
            if timeline.prefix:
                args["full_name"] = timeline.prefix + name
            self.draw(
                at, end, name, "torch" if flags & FROM_TORCH else _CATEGORIES[flags & 3], args
            )
            if len(placed) > sweep_at:
                placed = {key: each for key, each in placed.items() if each.is_open()}
                sweep_at = 1024 + 2 * len(placed)


def _arguments(detail: Detail, overload: str) -> dict[str, Any]:
    args = {
        "overload": overload,
        "args": None if detail.args is None else text_of(detail.args),
        "error": detail.error,
        "input_shapes": detail.shapes,
        "input_dtypes": detail.dtypes,
        "flops": detail.flops,
        "module_hierarchy": detail.module,
        "memory_bytes": detail.memory,
        "suspended_us": detail.paused_ns / 1e3,
    }
    return {key: value for key, value in args.items() if value}


def write_trace(
    file: IO[str], timelines: list[Timeline], wants: int, dropped: int, critical: Critical
) -> None:
    file.write(f'{{"otherData":{{"dropped_events":{dropped}}},"traceEvents":[\n')
    TraceWriter(file, wants, critical).write(timelines)
    file.write("\n]}\n")
