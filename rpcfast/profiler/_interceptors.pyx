"""Calls as records, on both sides, and the passage of a callee's events into its reply.

A profiled request carries what the caller's profiles want. The callee then opens a Collector in
the request's context, which every callback, task and nested call inherits. The reply carries the
callee's four times, and the collector's events if there are any. The caller keeps those packed,
in the call's own event, before the call's future completes.

A request also names the profiles that it reports to. If it comes back to the process of one of
them, that profile leaves the request to the collector, and so sees each event once.

Hooks run on the threads that plugins.pyx names. The GIL guards all state.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from rpcfast._observe.observer cimport (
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
from rpcfast._observe.record cimport Record, current_context, new_record, now_ns
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport Interceptor, Plugin, CallInfo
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


cdef int note_call(Record record, CallInfo info, CallFacts* facts) except -1:
    facts.peer = info.peer.rank
    facts.request_bytes, facts.reply_bytes = info.request_bytes, info.reply_bytes
    record.noted().peer = info.peer.name
    record.notes.call = PyBytes_FromStringAndSize(<char*>facts, sizeof(CallFacts))
    return 0


@cython.final
cdef class Outbound(Interceptor):
    cdef Record record

    cpdef object ended(self, CallInfo info, object data):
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
            facts.sent, facts.answered = in_ns(info.sent), in_ns(info.arrived)
            note_call(record, info, &facts)
        if info.error is None:
            record.set_output(info.value)
        record.finish(info.error)


@cython.final
cdef class Inbound(Interceptor):
    cdef ProfilePlugin plugin
    cdef Order order
    cdef Collector collector
    cdef Audience audience
    cdef Record record
    cdef list taps
    cdef unsigned long thread

    cpdef object target(self, CallInfo info, object function):
        cdef list tapped = None
        self.thread = <unsigned long>PyThread_get_thread_ident()
        if self.audience is not None:
            name = self.plugin.name_for("serve", info, True)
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

    cpdef object leave(self, CallInfo info):
        while self.taps:
            tap = self.taps.pop()
            if tap is not None:
                tap.close()

    cpdef object reply_data(self, CallInfo info):
        cdef Collector collector = self.collector
        cdef CalleeFacts facts
        cdef bytes events = None
        if collector is not None:
            close_collector(collector)
        if self.record is not None:
            end_served(self.record, info, self.order.number)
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
        facts.received, facts.finished = in_ns(info.arrived), in_ns(info.finished)
        facts.began = in_ns(info.began) if info.started else facts.finished
        facts.started = in_ns(info.started) if info.started else facts.finished
        facts.thread = self.thread
        facts.replied = now_ns()
        times = PyBytes_FromStringAndSize(<char*>&facts, sizeof(CalleeFacts))
        return times if events is None else (times, events)


cdef int end_served(Record record, CallInfo info, uint32_t number) except -1:
    cdef CallFacts facts
    if record.strand is not None and record.strand.context != current_context():
        record.is_async = True  # the handler returned a future, and this is its callback
    if record.audience.sinks:
        memset(&facts, 0, sizeof(CallFacts))
        facts.is_served, facts.number = True, number
        note_call(record, info, &facts)
    if info.error is None:
        record.set_output(info.value)
    return record.finish(info.error)


@cython.final
cdef class CallNames:
    """Calls come in runs, so the last name is worth keeping."""

    cdef str mode
    cdef str label
    cdef Peer peer
    cdef str name


@cython.final
cdef class ProfilePlugin(Plugin):
    cdef str own_name
    cdef CallNames made
    cdef CallNames served

    def __init__(self, int key, str own_name):
        self.key, self.own_name = key, own_name
        self.follows = self.sees_every_request = True
        self.made, self.served = CallNames(), CallNames()

    cdef str name_for(self, str mode, CallInfo info, bint is_served):
        cdef CallNames last = self.served if is_served else self.made
        function = info.function
        is_plain = info.label is None and type(function) is FunctionType
        cdef str label = function.__qualname__ if is_plain else info.name()
        cdef str name = last.name
        if last.peer is not info.peer or last.mode != mode or last.label != label:
            own, other = self.own_name, info.peer.name
            name = f"{mode}#{label}({other if is_served else own} -> {own if is_served else other})"
            last.mode, last.label, last.peer, last.name = mode, label, info.peer, name
        return name

    cpdef Interceptor calling(self, CallInfo info):
        # An errand shows only if it gives its function a label, as a backward pass does.
        if info.is_system and (info.label is None or info.function is None) or not maybe_due(CALL):
            return None
        cdef Audience audience = select(CALL)
        if audience is None:
            return None
        cdef Outbound interceptor = Outbound.__new__(Outbound)
        interceptor.key, interceptor.watches = self.key, True
        interceptor.is_brief = not audience.in_python and not audience.callbacks
        name = self.name_for(info.mode or "rpc_async", info, False)
        interceptor.record = new_record(audience, CALL, name)
        interceptor.record.is_async = info.mode != "rpc_sync"
        interceptor.record.begin(info.args, info.kwargs)
        if audience.sinks:
            interceptor.data = order_for(interceptor.record)
        return interceptor

    cpdef Interceptor serving(self, CallInfo info, object data):
        cdef Audience audience = select(CALL) if not info.is_system and maybe_due(CALL) else None
        if audience is None and data is None:
            return None
        cdef Inbound interceptor = Inbound.__new__(Inbound)
        cdef Collector collector
        interceptor.plugin, interceptor.audience = self, audience
        if data is not None and <size_t>len(<bytes?>data) >= sizeof(Order):
            memcpy(&interceptor.order, PyBytes_AS_STRING(data), sizeof(Order))
        if interceptor.order.wants:
            collector = interceptor.collector = Collector.__new__(Collector)
            collector.order, collector.wants = data, interceptor.order.wants
            collector.limit = REQUEST_EVENTS
            if audience is not None:
                others = [each for each in audience.sinks if not collector.replaces(each)]
                due = [*audience.callbacks, *others]
                interceptor.audience = audience_of(due) if due else None
            open_collector(collector)
        return interceptor

    def notice(self, Peer peer not None, digest):
        """The peer has the decorated function with this digest; see _plugin.py."""
        if peer.known_definitions is not None:
            peer.known_definitions.add(digest)

    def close(self):
        set_identity(-1, "local")
