"""Events and rows of sums as users see them. Field names are PyTorch's, and times are in µs.

The first release's pickles name these classes in this module, so they must stay here.
"""

from dataclasses import MISSING, dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

from rpcfast.profiler._buffer import read_call, text_of
from rpcfast.profiler._sinks import WANTS, Counters, Totals
from rpcfast.profiler._timelines import IS_ASYNC, CallTimes, Detail, Timeline, split_label

_SCOPES = ("operator", "user", "call")
_NO_DETAIL = Detail()


class Interval(NamedTuple):
    """In microseconds from the start of the profile."""

    start: float
    end: float

    def elapsed_us(self) -> float:
        return self.end - self.start


class CallStats(NamedTuple):
    """Where a call's time went, and its size. The times are 0 if no reply came."""

    serializing_us: float
    in_transit_us: float
    queued_us: float
    running_us: float
    request_bytes: int
    reply_bytes: int


def _restore(self: Any, state: tuple[None, dict[str, Any]]) -> None:
    """Unpickle. A field that is newer than the pickle gets its default."""
    defaults = {each.name: each.default for each in fields(self) if each.default is not MISSING}
    for name, value in (defaults | state[1]).items():
        setattr(self, name, value)


@dataclass(slots=True, eq=False)
class FunctionEvent:
    """One scope, operator or call of a profile. Its times are in microseconds."""

    name: str
    overload_name: str
    scope: str
    node_id: int
    thread: int
    is_remote: bool
    is_async: bool
    time_range: Interval
    cpu_time_total: float
    self_cpu_time_total: float
    input_shapes: list[Any] = field(default_factory=list)
    input_dtypes: list[str] = field(default_factory=list)
    flops: int = 0
    module_hierarchy: str = ""
    cpu_memory_usage: int = 0
    self_cpu_memory_usage: int = 0
    args: str | None = None
    error: str | None = None
    call: CallStats | None = None
    count: int = 1
    cpu_parent: "FunctionEvent | None" = field(default=None, repr=False)
    cpu_children: "list[FunctionEvent]" = field(default_factory=list, repr=False)
    is_unfinished: bool = False
    batch_size: int = 0

    __setstate__ = _restore

    @property
    def key(self) -> str:
        return self.name

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total


@dataclass(slots=True)
class Average:
    """The sums for one key. In a sampled profile they are estimates made from `samples` events."""

    key: str
    overload_name: str
    node_id: int
    is_remote: bool
    input_shapes: list[Any]
    module_hierarchy: str
    samples: int
    count: int
    cpu_time_total: float
    self_cpu_time_total: float
    flops: int
    cpu_memory_usage: int
    self_cpu_memory_usage: int
    errors: int
    call: CallStats | None
    min_us: float
    p50_us: float
    p99_us: float
    max_us: float
    unfinished: int = 0
    answered: int = 0
    nested_us: float = 0.0
    batch_size: float = 0.0

    __setstate__ = _restore

    @property
    def cpu_time(self) -> float:
        return (self.cpu_time_total + self.nested_us) / self.count


class Averages(list[Average]):
    """The rows of `key_averages()`. They print as a table, in a notebook too."""

    footer = ""
    by_node = False

    def table(
        self,
        sort_by: str | None = None,
        row_limit: int = 100,
        *,
        max_name_column_width: int | None = None,
        header: str | None = None,
        width: int | None = None,
    ) -> str:
        """Sort by a field of the rows, largest first, and fit `width` or else the terminal."""
        from rpcfast.profiler._table import draw_text, tables_of_averages

        tables, notes = tables_of_averages(self, sort_by, row_limit)
        return draw_text(tables, notes, width, max_name_column_width, header)

    def __str__(self) -> str:
        return self.table("cpu_time_total")

    def _repr_html_(self) -> str:
        from rpcfast.profiler._table import draw_html, tables_of_averages

        return draw_html(*tables_of_averages(self, "cpu_time_total", 100))


for _public in Interval, CallStats, FunctionEvent, Average, Averages:
    _public.__module__ = "rpcfast.profiler"


class Listing(NamedTuple):
    """A profile's events in order of start, and for each timeline in the order of its buffer."""

    events: list[FunctionEvent]
    by_timeline: dict[Timeline, list[FunctionEvent]]


def shown(values: Any, wants: int) -> Detail:
    """An event's details, less those that only an overlapping profile asked for."""
    if values is None:
        return _NO_DETAIL
    detail = Detail(*values)
    if detail.shapes is not None and not wants & WANTS["shapes"]:
        detail = detail._replace(shapes=None, dtypes=None)
    if detail.flops and not wants & WANTS["flops"]:
        detail = detail._replace(flops=0)
    if detail.module is not None and not wants & WANTS["modules"]:
        detail = detail._replace(module=None)
    return detail


def call_stats(call: CallTimes) -> CallStats:
    times = call.serializing, call.in_transit, call.queued, call.running
    serializing, in_transit, queued, running = (time / 1e3 for time in times)
    return CallStats(serializing, in_transit, queued, running, call.request_bytes, call.reply_bytes)


def list_events(timelines: list[Timeline], wants: int) -> Listing:
    made: dict[Timeline, list[FunctionEvent]] = {}
    for timeline in timelines:
        cause = None if timeline.cause is None else made[timeline.cause[0]][timeline.cause[1]]
        made[timeline] = _events_of(timeline, cause, wants)
    # Reversed, a parent comes before its children, and a tie keeps that order.
    events = [event for each in made.values() for event in reversed(each)]
    events.sort(key=lambda event: event.time_range.start)
    for event in events:
        if event.cpu_parent is not None:
            event.cpu_parent.cpu_children.append(event)
    return Listing(events, made)


def _events_of(timeline: Timeline, cause: FunctionEvent | None, wants: int) -> list[FunctionEvent]:
    events = []
    by_id: dict[int, FunctionEvent] = {}
    names = {label: timeline.prefix + split_label(label)[0] for label in timeline.buffer.labels}
    for index in reversed(range(len(timeline.buffer))):
        label, thread, start, end, self_ns, number, parent, flags, values = timeline.buffer[index]
        event = by_id[number] = FunctionEvent(
            names[label],
            split_label(label)[1],
            _SCOPES[flags & 3],
            timeline.node,
            thread[0],
            timeline.is_remote,
            bool(flags & IS_ASYNC),
            Interval((start + timeline.shift) / 1e3, (end + timeline.shift) / 1e3),
            (end - start) / 1e3,
            self_ns / 1e3,
        )
        event.cpu_parent = by_id.get(parent, cause)
        if values is not None:
            _add_detail(event, shown(values, wants), end - start)
        events.append(event)
    return events[::-1]


def _add_detail(event: FunctionEvent, detail: Detail, span: int) -> None:
    event.cpu_time_total = (span - detail.paused_ns) / 1e3
    event.input_shapes, event.input_dtypes = detail.shapes or [], detail.dtypes or []
    event.flops, event.module_hierarchy = detail.flops, detail.module or ""
    event.cpu_memory_usage, event.self_cpu_memory_usage = detail.memory, detail.self_memory
    event.args = None if detail.args is None else text_of(detail.args)
    event.error = detail.error
    if detail.call is not None:
        call = CallTimes(*read_call(detail.call, span))
        event.call, event.is_unfinished = call_stats(call), call.is_unfinished
        event.batch_size = call.batch_size


class Grouping(NamedTuple):
    shape: bool
    overload: bool
    node: bool
    module: bool


def _key_of(grouping: Grouping, wants: int, timeline: Timeline, label: Any, values: Any) -> Any:
    name, overload = split_label(label)
    detail = shown(values, wants)
    return (
        timeline.prefix + name,
        overload if grouping.overload else "",
        _frozen(detail.shapes or ()) if grouping.shape else (),
        (detail.module or "") if grouping.module else "",
        timeline.node if grouping.node else None,
    )


def _frozen(shapes: Any) -> Any:
    return shapes if isinstance(shapes, int) else tuple(map(_frozen, shapes))


def _thawed(shapes: Any) -> Any:
    return shapes if isinstance(shapes, int) else list(map(_thawed, shapes))


def sum_timelines(timelines: list[Timeline], grouping: Grouping, wants: int) -> Totals:
    totals = Totals()
    by_detail = grouping.shape or grouping.module
    for timeline in timelines:
        key_of = partial(_key_of, grouping, wants, timeline)
        totals.add_buffer(timeline.buffer, key_of, by_detail, timeline.node, timeline.is_remote)
    return totals


def list_averages(totals: Totals, wants: int, sampling_prob: float) -> Averages:
    rows = [
        _average(key, counters, wants, 1 / sampling_prob)
        for key, counters in totals.counters_by_key.copy().items()
    ]
    return Averages(row for row in rows if row.samples)


def _average(key: Any, counters: Counters, wants: int, weight: float) -> Average:
    name, overload, shapes, module = (key, "", (), "") if isinstance(key, str) else key[:4]
    sums, (least, median, high, most) = counters.read()
    scaled = (each * weight for each in sums)
    count, total, own, flops, memory, own_memory, errors, unfinished, *rest = scaled
    nested, answered, batched, batches, *call = rest
    serializing, in_transit, queued, running = (time / 1e3 for time in call[:4])
    stats = CallStats(serializing, in_transit, queued, running, round(call[4]), round(call[5]))
    return Average(
        key=name,
        overload_name=overload,
        node_id=counters.node,
        is_remote=counters.is_remote,
        input_shapes=_thawed(shapes),
        module_hierarchy=module,
        samples=sums[0],
        count=round(count),
        cpu_time_total=total / 1e3,
        # Self time needs every child, and a sample has only some.
        self_cpu_time_total=own / 1e3 if weight == 1 else 0.0,
        flops=round(flops) if wants & WANTS["flops"] else 0,
        cpu_memory_usage=round(memory),
        self_cpu_memory_usage=round(own_memory),
        errors=round(errors),
        call=stats if any(stats) else None,
        min_us=least / 1e3,
        p50_us=median / 1e3,
        p99_us=high / 1e3,
        max_us=most / 1e3,
        unfinished=round(unfinished),
        answered=round(answered),
        nested_us=nested / 1e3,
        batch_size=round(batched / batches, 6) if batches else 0.0,
    )
