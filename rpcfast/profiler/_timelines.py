"""Turns what a profile stored into timelines: runs of events from one worker, on one time line.

The profile's own events are the first timeline. Each reply that brought events is another, kept
packed until now, and may hold replies in its turn.

Clocks are aligned by the calls themselves. A request arrives after it was sent and its reply
leaves before it arrives, which bounds the shift between two clocks. The tightest call to a worker
gives the estimate, and each call then holds the estimate within its own bounds. So no event starts
before the call that caused it, whatever the offset or the drift.
"""

import marshal
from typing import Any, NamedTuple

from rpcfast.profiler._buffer import Buffer, merge, read_call, unpack
from rpcfast.profiler._sinks import WANTS, Totals

IS_ASYNC = 4
FROM_TORCH = 8
REMOTE_OP = "#remote_op: "


class Detail(NamedTuple):
    args: Any = None
    error: str | None = None
    shapes: Any = None
    dtypes: Any = None
    flops: int = 0
    module: str | None = None
    memory: int = 0
    self_memory: int = 0
    paused_ns: int = 0
    pauses: list[int] | None = None
    peer: str = ""
    call: bytes | None = None
    reply: bytes | None = None


class CallTimes(NamedTuple):
    """In ns: `sent` and `answered` by the caller's clock, the next four by the callee's."""

    is_served: bool
    peer: int
    number: int
    request_bytes: int
    reply_bytes: int
    sent: int
    answered: int
    received: int
    started: int
    finished: int
    replied: int
    thread: int
    serializing: int
    in_transit: int
    queued: int
    running: int
    is_unfinished: bool
    was_awaited: bool
    had_callbacks: bool
    batch_size: int


class Timeline:
    """`shift` takes the buffer's times to the profile's. `cause` is (timeline, index) of a call."""

    def __init__(self, buffer: Buffer, node: int, worker: str, shift: int) -> None:
        self.buffer, self.node, self.worker, self.shift = buffer, node, worker, shift
        self.stacks: dict[tuple[str, ...], int] = {}  # how often each was sampled
        self.prefix = ""
        self.is_remote = False
        self.cause: tuple[Timeline, int] | None = None
        self.callee_shifts: dict[int, int] = {}  # for each answered call, by its index


def split_label(label: Any) -> tuple[str, str]:
    return (label, "") if isinstance(label, str) else label


def with_torch_ops(buffer: Buffer, operators: list[Any] | None, wants: int) -> Buffer:
    if not operators or not wants & WANTS["torch"]:
        return buffer
    extras = [bool(wants & WANTS[name]) for name in ("shapes", "flops", "modules", "memory")]
    return merge(buffer, operators, *extras)


def unpack_timeline(packed: bytes, wants: int, node: int, worker: str, shift: int) -> Timeline:
    own, operators, stacks = marshal.loads(packed)
    timeline = Timeline(with_torch_ops(unpack(*own), operators, wants), node, worker, shift)
    timeline.stacks = stacks
    return timeline


def best_shift(least: int, most: int) -> int:
    """The shift to assume between two clocks, given its bounds. On one host it is 0."""
    return 0 if least <= 0 <= most else (least + most) // 2


def expand(root: Timeline, wants: int) -> list[Timeline]:
    """Return `root` and all that its calls brought back. This changes the root's buffer."""
    timelines = [root]
    for timeline in timelines:
        timelines += _replies_in(timeline, wants)
    return timelines


def _replies_in(timeline: Timeline, wants: int) -> list[Timeline]:
    calls = []
    tightest: dict[int, tuple[int, int]] = {}
    for index in timeline.buffer.calls():
        label, *_, values = timeline.buffer[index]
        detail = Detail(*values)
        call = CallTimes(*read_call(values[-2], 0))
        if call.is_served or not call.replied:
            continue
        least, most = call.sent - call.received, call.answered - call.replied
        calls.append((index, split_label(label)[0], detail, call.peer, least, most))
        known = tightest.get(call.peer)
        if known is None or most - least < known[1] - known[0]:
            tightest[call.peer] = least, most
    replies = []
    for index, name, detail, peer, least, most in calls:
        shift = timeline.shift + max(least, min(most, best_shift(*tightest[peer])))
        timeline.callee_shifts[index] = shift
        if detail.reply is not None and wants & WANTS["remote_events"]:
            reply = unpack_timeline(detail.reply, wants, peer, detail.peer, shift)
            reply.prefix = timeline.prefix + name + REMOTE_OP
            reply.is_remote, reply.cause = True, (timeline, index)
            timeline.buffer.discount(index, reply.buffer.root_ns())
            replies.append(reply)
    return replies


def align_roots(roots: list[Timeline]) -> None:
    """Nudge the shifts of workers that were profiled apart, until no effect precedes its cause."""
    by_node = {root.node: root for root in roots}
    # (a, b) -> the least by which b's shift must exceed a's
    requests: dict[tuple[Timeline, Timeline], int] = {}
    replies: dict[tuple[Timeline, Timeline], int] = {}
    for caller in roots:
        for index in caller.buffer.calls():
            call = CallTimes(*read_call(caller.buffer[index][-1][-2], 0))
            callee = by_node.get(call.peer, caller)
            if call.replied and callee is not caller:
                out, back = call.sent - call.received, call.replied - call.answered
                requests[caller, callee] = max(out, requests.get((caller, callee), out))
                replies[callee, caller] = max(back, replies.get((callee, caller), back))
    # If drift leaves no way to meet all bounds, those of the requests count for more.
    for bounds in [*replies.items(), *requests.items()], list(requests.items()):
        for _ in roots:
            before = [root.shift for root in roots]
            for (cause, effect), least in bounds:
                effect.shift = max(effect.shift, cause.shift + least)
            if before == [root.shift for root in roots]:
                break


def fold_reply(totals: Totals, wants: int, name: str, values: Any) -> int:
    """Add a call's remote events to running sums. Return the time of its children."""
    detail, call = Detail(*values), CallTimes(*read_call(values[-2], 0))
    root = unpack_timeline(values[-1], wants, call.peer, detail.peer, 0)
    root.prefix = name + REMOTE_OP
    for timeline in expand(root, wants):
        totals.add_buffer(
            timeline.buffer,
            lambda label, _, prefix=timeline.prefix: prefix + split_label(label)[0],  # type: ignore[misc]
            False,
            timeline.node,
            True,
        )
    return root.buffer.root_ns()
