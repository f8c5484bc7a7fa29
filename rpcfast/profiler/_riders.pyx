"""Calls as records, on both sides, and the passage of a callee's events into its reply.

A profiled request carries what the caller's profiles want. The callee then opens a Collector in
the request's context, which every callback, task and nested call inherits. The reply carries the
callee's four times, and the collector's events if there are any. The caller keeps those packed,
in the call's own event, before the call's future completes.

A request also names the profiles that it reports to. If it comes back to the process of one of
them, that profile leaves the request to the collector, and so sees each event once.

Hooks run on the threads that seams.pyx names. The GIL guards all state.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from rpcfast._observer cimport (
    Audience,
    CALL,
    INPUTS,
    OUTPUTS,
    Observer,
    REMOTE_EVENTS,
    TORCH,
    audience_of,
    close_collector,
    maybe_due,
    open_collector,
    select,
)
from rpcfast._record cimport Record, current_context, new_record, now_ns
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.seams cimport Rider, Service, Trip
from rpcfast.profiler._buffer cimport CallFacts, CalleeFacts
from rpcfast.profiler._sinks cimport Store

import sys
from types import FunctionType

from rpcfast.profiler._sinks import set_identity
from rpcfast.profiler._stepping import with_taps

cdef enum:
    # The most that one reply carries. A profile must never make a reply too large to send.
    REQUEST_EVENTS = 1000000
    REQUEST_BYTES = 134217728


# The data of a request: this, and then the key of each profile that it reports to.
cdef struct Order:
    uint32_t wants
    uint32_t number


cdef inline int64_t in_ns(double seconds) noexcept:
    return <int64_t>(seconds * 1e9 + 0.5)


@cython.final
cdef class Collector(Store):
    cdef bytes order

    def __dealloc__(self):
        close_collector(self)  # in case its request was never answered

    cdef bint replaces(self, Observer other) noexcept:
        cdef uint64_t key
        cdef Py_ssize_t at = sizeof(Order)
        while other.is_sink and at + 8 <= PyBytes_GET_SIZE(self.order):
            memcpy(&key, PyBytes_AS_STRING(self.order) + at, 8)
            if key == other.key:
                return True
            at += 8
        return False


cdef bytes order_for(Record record):
    cdef Order head = Order(0, record.id)
    cdef Observer sink
    cdef bytes keys = b""
    for sink in record.audience.sinks:
        if not sink.wants & REMOTE_EVENTS:
            continue
        head.wants |= sink.wants & ~(INPUTS | OUTPUTS)
        if type(sink) is Collector:
            keys += (<Collector>sink).order[sizeof(Order):]
        else:
            keys += PyBytes_FromStringAndSize(<char*>&sink.key, 8)
    return PyBytes_FromStringAndSize(<char*>&head, sizeof(Order)) + keys


cdef int note_call(Record record, Trip trip, CallFacts* facts) except -1:
    facts.peer = trip.peer.rank
    facts.request_bytes, facts.reply_bytes = trip.request_bytes, trip.reply_bytes
    record.noted().peer = trip.peer.name
    record.notes.call = PyBytes_FromStringAndSize(<char*>facts, sizeof(CallFacts))
    return 0


@cython.final
cdef class Outbound(Rider):
    cdef Record record

    cpdef object ended(self, Trip trip, object data):
        cdef Record record = self.record
        cdef CallFacts facts
        self.record = None
        if record.audience.sinks:
            memset(&facts, 0, sizeof(CallFacts))
            if type(data) is tuple:
                data, record.noted().reply = data
            if data is not None and len(<bytes?>data) == sizeof(CalleeFacts):
                memcpy(&facts.callee, PyBytes_AS_STRING(data), sizeof(CalleeFacts))
            facts.number = record.id
            facts.sent, facts.answered = in_ns(trip.sent), in_ns(trip.arrived)
            note_call(record, trip, &facts)
        if trip.error is None:
            record.set_output(trip.value)
        record.finish(trip.error)


@cython.final
cdef class Inbound(Rider):
    cdef ProfileService service
    cdef Order order
    cdef Collector collector
    cdef Audience audience
    cdef Record record
    cdef list taps
    cdef unsigned long thread

    cpdef object target(self, Trip trip, object function):
        cdef list tapped = None
        self.thread = <unsigned long>PyThread_get_thread_ident()
        if self.audience is not None:
            name = self.service.name_for("serve", trip, True)
            self.record = new_record(self.audience, CALL, name)
            self.record.begin(None, None)
            if self.audience.wants & TORCH:
                tapped = [each for each in self.audience.sinks if (<Store>each).wants & TORCH]
        if self.order.wants & TORCH:
            tapped = [self.collector, *(tapped or ())]
        if tapped is None or "torch" not in sys.modules:
            return function
        stepped = with_taps(function, tapped)
        if stepped is not None:
            return stepped
        self.taps = [store.tap() for store in tapped]
        return function

    cpdef object leave(self, Trip trip):
        while self.taps:
            tap = self.taps.pop()
            if tap is not None:
                tap.close()

    cpdef object reply_data(self, Trip trip):
        cdef Collector collector = self.collector
        cdef CalleeFacts facts
        cdef bytes events = None
        if collector is not None:
            close_collector(collector)
        if self.record is not None:
            end_served(self.record, trip, self.order.number)
        if not self.order.number:
            return None
        memset(&facts, 0, sizeof(CalleeFacts))
        if collector is not None:
            facts.events, facts.dropped = collector.held, collector.dropped
            if collector.held:
                events = collector.pack()
                if PyBytes_GET_SIZE(events) > REQUEST_BYTES:
                    events, facts.events, facts.dropped = None, 0, facts.dropped + facts.events
                # Whatever the handler left running still holds the context, and so the collector.
                collector.buffer = collector.torch_ops = None
        facts.received, facts.finished = in_ns(trip.arrived), in_ns(trip.finished)
        facts.began = in_ns(trip.began) if trip.started else facts.finished
        facts.started = in_ns(trip.started) if trip.started else facts.finished
        facts.thread = self.thread
        facts.replied = now_ns()
        times = PyBytes_FromStringAndSize(<char*>&facts, sizeof(CalleeFacts))
        return times if events is None else (times, events)


cdef int end_served(Record record, Trip trip, uint32_t number) except -1:
    cdef CallFacts facts
    if record.strand is not None and record.strand.context != current_context():
        record.is_async = True  # the handler returned a future, and this is its callback
    if record.audience.sinks:
        memset(&facts, 0, sizeof(CallFacts))
        facts.is_served, facts.number = True, number
        note_call(record, trip, &facts)
    if trip.error is None:
        record.set_output(trip.value)
    return record.finish(trip.error)


@cython.final
cdef class CallNames:
    """Calls come in runs, so the last name is worth keeping."""

    cdef str mode
    cdef str label
    cdef Peer peer
    cdef str name


@cython.final
cdef class ProfileService(Service):
    cdef str own_name
    cdef CallNames made
    cdef CallNames served

    def __init__(self, int key, str own_name):
        self.key, self.own_name = key, own_name
        self.follows = self.sees_every_request = True
        self.made, self.served = CallNames(), CallNames()

    cdef str name_for(self, str mode, Trip trip, bint is_served):
        cdef CallNames last = self.served if is_served else self.made
        function = trip.function
        is_plain = trip.label is None and type(function) is FunctionType
        cdef str label = function.__qualname__ if is_plain else trip.name()
        cdef str name = last.name
        if last.peer is not trip.peer or last.mode != mode or last.label != label:
            own, other = self.own_name, trip.peer.name
            name = f"{mode}#{label}({other if is_served else own} -> {own if is_served else other})"
            last.mode, last.label, last.peer, last.name = mode, label, trip.peer, name
        return name

    cpdef Rider calling(self, Trip trip):
        # An errand shows only if it gives its function a label, as a backward pass does.
        if trip.is_errand and (trip.label is None or trip.function is None) or not maybe_due(CALL):
            return None
        cdef Audience audience = select(CALL)
        if audience is None:
            return None
        cdef Outbound rider = Outbound.__new__(Outbound)
        rider.key, rider.watches = self.key, True
        rider.is_brief = not audience.in_python and not audience.callbacks
        name = self.name_for(trip.mode or "rpc_async", trip, False)
        rider.record = new_record(audience, CALL, name)
        rider.record.is_async = trip.mode != "rpc_sync"
        rider.record.begin(trip.args, trip.kwargs)
        if audience.sinks:
            rider.data = order_for(rider.record)
        return rider

    cpdef Rider serving(self, Trip trip, object data):
        cdef Audience audience = select(CALL) if not trip.is_errand and maybe_due(CALL) else None
        if audience is None and data is None:
            return None
        cdef Inbound rider = Inbound.__new__(Inbound)
        cdef Collector collector
        rider.service, rider.audience = self, audience
        if data is not None and <size_t>len(<bytes?>data) >= sizeof(Order):
            memcpy(&rider.order, PyBytes_AS_STRING(data), sizeof(Order))
        if rider.order.wants:
            collector = rider.collector = Collector.__new__(Collector)
            collector.order, collector.wants = data, rider.order.wants
            collector.limit = REQUEST_EVENTS
            if audience is not None:
                others = [each for each in audience.sinks if not collector.replaces(each)]
                due = [*audience.callbacks, *others]
                rider.audience = audience_of(due) if due else None
            open_collector(collector)
        return rider

    def notice(self, Peer peer not None, digest):
        """The peer has the decorated function with this digest; see _service.py."""
        if peer.known_definitions is not None:
            peer.known_definitions.add(digest)

    def close(self):
        set_identity(-1, "local")
