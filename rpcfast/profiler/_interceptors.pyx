"""Calls as records, on both sides, and the passage of a callee's events into its reply.

A profiled request carries what the caller's profiles want. The callee then opens a Collector for
the request, which every callback, task and nested call finds through its context. The reply carries
the callee's four times, and the collector's events if there are any. The caller keeps those packed,
in the call's own event, before the call's future completes.

A request also names the profiles that it reports to. If it comes back to the process of one of
them, that profile leaves the request to the collector, and so sees each event once.

Hooks run on the threads that plugins.pyx names. The runtime lock guards all state.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from rpcfast._runtime.lock cimport Mutex, release
from rpcfast._observe.observer cimport (
    Audience,
    CALL,
    INPUTS,
    OUTPUTS,
    Observer,
    RECURSION,
    REMOTE_EVENTS,
    TORCH,
    audience_of,
    close_collector,
    maybe_due,
    open_collector,
    select,
)
from rpcfast._observe.record cimport Record, current_context, lock_chain, new_record, now_ns
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport CallInfo, Interceptor, Plugin, call_being_served
from rpcfast.profiler._buffer cimport CallFacts, CalleeFacts
from rpcfast.profiler._sinks cimport STACKS, Store

import sys
from types import FunctionType

from rpcfast._observe.observer import stop_watching_collections
from rpcfast._rpc.agent import PROFILE
from rpcfast.profiler import _tuning
from rpcfast.profiler._sampler import start_sampler
from rpcfast.profiler._samples import Samples
from rpcfast.profiler._sinks import update_identity
from rpcfast.profiler._stepping import with_listeners


cdef extern from "Python.h":
    ctypedef struct PyFunctionObject:
        PyObject* func_qualname

cdef int64_t REPLY_EVENTS = _tuning.REPLY_EVENTS
cdef Py_ssize_t REPLY_BYTES = _tuning.REPLY_BYTES
cdef object function_type = FunctionType
cdef void* newest_open = NULL  # the head of the list of open spans


# The data of a request: this, and then the key of each profile that it reports to.
cdef struct RequestHead:
    uint32_t wants
    uint32_t number
    int64_t limit  # the most events that any of those profiles keeps


cdef inline int64_t in_ns(double seconds) noexcept:
    return <int64_t>(seconds * 1e9 + 0.5)


@cython.final
cdef class Collector(Store):
    cdef bytes request_data

    def __dealloc__(self):
        close_collector(self)  # in case its request was never answered

    def reports_to(self, Observer sink not None):
        return self.replaces(sink)

    cdef bint replaces(self, Observer other) noexcept:
        cdef uint64_t key
        cdef Py_ssize_t at = sizeof(RequestHead)
        while other.is_sink and at + 8 <= PyBytes_GET_SIZE(self.request_data):
            memcpy(&key, PyBytes_AS_STRING(self.request_data) + at, 8)
            if key == other.key:
                return True
            at += 8
        return False


cdef bytes request_data_for(Record record):
    cdef RequestHead head = RequestHead(0, record.id, 0)
    cdef Observer sink
    cdef Py_ssize_t size = sizeof(RequestHead), length
    for sink in record.audience.sinks:
        if sink.wants & REMOTE_EVENTS:
            head.wants |= sink.wants & ~(INPUTS | OUTPUTS | RECURSION)
            head.limit = max(head.limit, (<Store>sink).limit)
            keys_of(sink, &length)
            size += length
    cdef bytes data = PyBytes_FromStringAndSize(NULL, size)
    cdef char* at = PyBytes_AS_STRING(data)
    cdef const char* keys
    memcpy(at, &head, sizeof(RequestHead))
    at += sizeof(RequestHead)
    for sink in record.audience.sinks:
        if sink.wants & REMOTE_EVENTS:
            keys = keys_of(sink, &length)
            memcpy(at, keys, length)
            at += length
    return data


cdef inline const char* keys_of(Observer sink, Py_ssize_t* length) noexcept:
    """The keys of the profiles that a sink's events reach."""
    if type(sink) is not Collector:
        length[0] = 8
        return <char*>&sink.key
    length[0] = PyBytes_GET_SIZE((<Collector>sink).request_data) - sizeof(RequestHead)
    return PyBytes_AS_STRING((<Collector>sink).request_data) + sizeof(RequestHead)


cdef int note_call(Record record, CallInfo info, CallFacts* facts) except -1:
    facts.request_bytes, facts.reply_bytes = info.request_bytes, info.reply_bytes
    return note_facts(record, info.peer, facts)


cdef inline int note_facts(Record record, Peer peer, CallFacts* facts) except -1:
    facts.peer = peer.rank
    record.noted().peer = peer.name
    record.notes.call = PyBytes_FromStringAndSize(<char*>facts, sizeof(CallFacts))
    return 0


@cython.no_gc_clear  # the collector would do that without the runtime lock
cdef class Span(Interceptor):
    """One side of a call. It is in the list of open spans for as long as it has a record."""

    cdef Record record
    cdef CallInfo info
    cdef RequestHead head  # at the callee
    cdef bint is_listed
    # Borrowed: a span leaves the list before it is freed.
    cdef void* newer
    cdef void* older

    def __dealloc__(self):
        unlist(self)


cdef inline void open_span(Span span, Record record, CallInfo info) noexcept:
    global newest_open
    span.record, span.info, span.older, span.is_listed = record, info, newest_open, True
    if newest_open != NULL:
        (<Span>newest_open).newer = <void*>span
    newest_open = <void*>span


cdef inline Record close_span(Span span):
    cdef Record record = span.record
    unlist(span)
    span.record = span.info = None
    return record


cdef inline void unlist(Span span) noexcept:
    global newest_open
    if not span.is_listed:
        return
    span.is_listed = False
    if span.older != NULL:
        (<Span>span.older).newer = span.newer
    if span.newer != NULL:
        (<Span>span.newer).older = span.older
    else:
        newest_open = span.older


def close_with_unfinished(Store sink not None, double arrived_after=0):
    """Stop a sink, and give it an event up to now for each call that it would have got later.

    Requests that arrived before `arrived_after` are left to `add_earlier_request`.
    """
    cdef list found = []
    cdef void* at = newest_open
    cdef Mutex* chain
    cdef Record record, copy
    cdef CallInfo info
    cdef CallFacts facts
    # No other thread runs until the list is copied, so each call is either ended or found here.
    sink.enabled = False
    cdef int64_t end = now_ns()
    while at != NULL:
        note_if_observed(<Span>at, sink, found)
        at = (<Span>at).older
    for record, info, is_served, number in zip(*[iter(found)] * 4):
        memset(&facts, 0, sizeof(CallFacts))
        facts.is_unfinished, facts.is_served = True, is_served
        if facts.is_served and info.arrived < arrived_after:
            continue
        facts.number = number if facts.is_served else record.id
        facts.sent = 0 if facts.is_served else min(end, in_ns(info.sent))
        copy = new_record(None, CALL, record.name)
        copy.id, copy.thread, copy.children_ns = record.id, record.thread, record.children_ns
        copy.start_ns, copy.end_ns = record.start_ns, end
        copy.is_async = record.is_async or (facts.is_served and info.thread != record.thread)
        chain = lock_chain(record)
        if record.below != NULL:
            copy.parent_id = (<Record>record.below).id
        if record.above != NULL and (<Record>record.above).kind == CALL:
            copy.children_ns += end - (<Record>record.above).start_ns
        release(chain)
        note_call(copy, info, &facts)
        sink.store(copy)


cdef int note_if_observed(Span span, Store sink, list found) except -1:
    """The span may be waiting for the runtime lock to be freed, so it gets no new reference.

    Its four items go in flat: making a tuple could start a collection, which changes the chain.
    """
    if span.record is not None and sink in span.record.audience.sinks:
        found.append(span.record)
        found.append(span.info)
        found.append(type(span) is Inbound)
        found.append(span.head.number)
    return 0


def add_earlier_request(Store sink not None, str name, Peer peer not None, int64_t start, thread):
    """Add a request that has been unanswered from before the profile's `start` until now."""
    cdef Record record = new_record(None, CALL, name)
    cdef CallFacts facts
    memset(&facts, 0, sizeof(CallFacts))
    facts.is_unfinished = facts.is_served = record.is_async = True
    record.id = 0xFFFFFFFFU  # it is nobody's parent, and 0 would make it that of every root
    record.start_ns, record.end_ns = start, now_ns()
    record.thread = thread or 0
    note_facts(record, peer, &facts)
    sink.store(record)


@cython.final
@cython.no_gc_clear
cdef class Outbound(Span):
    cpdef object ended(self, CallInfo info, object data):
        cdef Record record = close_span(self)
        cdef CallFacts facts
        if record.audience.sinks:
            memset(&facts, 0, sizeof(CallFacts))
            if type(data) is tuple:
                data, record.noted().reply = data
            if data is not None and len(<bytes?>data) == sizeof(CalleeFacts):
                memcpy(&facts.callee, PyBytes_AS_STRING(data), sizeof(CalleeFacts))
            facts.number = record.id
            # A stream's reader waits for its items, and not for its future.
            facts.was_awaited = info.was_awaited or (record.is_async and info.mode == "stream")
            facts.had_callbacks = info.had_callbacks
            facts.sent, facts.answered = in_ns(info.sent), in_ns(info.arrived)
            note_call(record, info, &facts)
        if info.error is None and record.audience.wants & OUTPUTS:
            record.set_output(info.value)
        record.finish(info.error)


@cython.final
@cython.no_gc_clear
cdef class Inbound(Span):
    cdef ProfilePlugin plugin
    cdef Collector collector
    cdef Audience audience
    cdef list torch_stores  # those that listen to torch while the handler runs
    cdef dict listeners  # by thread, as a deferred request may go on in another; None if async
    cdef unsigned long thread

    cpdef object target(self, CallInfo info, object function):
        cdef list stores = None
        cdef Record record
        self.thread = <unsigned long>PyThread_get_thread_ident()
        if self.audience is not None:
            record = new_record(self.audience, CALL, self.plugin.name_for("serve", info, True))
            record.begin(None, None)
            open_span(self, record, info)
            if self.audience.wants & TORCH:
                stores = [each for each in self.audience.sinks if (<Store>each).wants & TORCH]
        if self.head.wants & TORCH:
            stores = [self.collector, *(stores or ())]
        if stores is None or "torch" not in sys.modules:
            return function
        self.torch_stores = stores
        stepped = with_listeners(function, stores)
        if stepped is not None:
            return stepped
        self.listeners = {}
        self.resumed(info)
        return function

    cpdef object batch_target(self, object function):
        if self.torch_stores is None:
            return function
        return with_listeners(function, self.torch_stores) or function

    cpdef object leave(self, CallInfo info):
        if self.listeners:
            self.suspended(info)

    cpdef object resumed(self, CallInfo info):
        if self.listeners is not None:
            listeners = [store.listen() for store in self.torch_stores]
            self.listeners[PyThread_get_thread_ident()] = listeners

    cpdef object suspended(self, CallInfo info):
        if self.listeners:
            for listener in reversed(self.listeners.pop(PyThread_get_thread_ident(), ())):
                if listener is not None:
                    listener.close()

    cpdef object reply_data(self, CallInfo info):
        cdef Collector collector = self.collector
        cdef CalleeFacts facts
        cdef bytes events = None
        if collector is not None:
            close_collector(collector)
        if self.record is not None:
            end_served(close_span(self), info, self.head.number)
        if not self.head.number:
            return None
        memset(&facts, 0, sizeof(CalleeFacts))
        if collector is not None:
            facts.events, facts.dropped = collector.held, collector.dropped
            if (collector.samples is not None and collector.samples.close()) or collector.held:
                events = collector.pack()
                if PyBytes_GET_SIZE(events) > REPLY_BYTES:
                    events, facts.events, facts.dropped = None, 0, facts.dropped + facts.events
            # Scopes that the handler left open still hold the collector.
            with cython.critical_section(collector):
                collector.buffer = collector.torch_ops = collector.samples = None
        facts.received, facts.finished = in_ns(info.arrived), in_ns(info.finished)
        facts.began = in_ns(info.began) if info.started else facts.finished
        facts.started = in_ns(info.started) if info.started else facts.finished
        facts.thread, facts.batch_size = self.thread, info.batch_size
        facts.replied = now_ns()
        times = PyBytes_FromStringAndSize(<char*>&facts, sizeof(CalleeFacts))
        return times if events is None else (times, events)


cdef Observer current_collector():
    cdef CallInfo info = call_being_served()
    if info is not None and info.interceptors is not None:
        for interceptor in info.interceptors:
            if type(interceptor) is Inbound:
                return (<Inbound>interceptor).collector
    return None


cdef int end_served(Record record, CallInfo info, uint32_t number) except -1:
    cdef CallFacts facts
    cdef void* context = current_context()
    cdef Mutex* chain = lock_chain(record)
    if record.strand is not None and record.strand.context != context:
        record.is_async = True  # the handler returned a future, and this is its callback
    release(chain)
    if record.audience.sinks:
        memset(&facts, 0, sizeof(CallFacts))
        facts.is_served, facts.number, facts.callee.batch_size = True, number, info.batch_size
        if info.batch_size:  # until its batch began, it was queued
            record.start_ns = max(record.start_ns, in_ns(info.started))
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

    def __init__(self, str own_name):
        self.key, self.own_name = PROFILE, own_name
        self.follows = self.sees_every_request = True
        self.made, self.served = CallNames(), CallNames()

    cdef str name_for(self, str mode, CallInfo info, bint is_served):
        cdef CallNames last = self.served if is_served else self.made
        cdef str label = info.label
        if label is None:
            if type(info.function) is function_type:
                label = <str>(<PyFunctionObject*><PyObject*>info.function).func_qualname
            else:
                label = info.name()
        cdef str name = last.name
        if (
            last.peer is not info.peer
            or (last.mode is not mode and last.mode != mode)
            or (last.label is not label and last.label != label)
        ):
            if last.peer is None:
                update_identity()
            own, other = self.own_name, info.peer.name
            name = f"{mode}#{label}({other if is_served else own} -> {own if is_served else other})"
            last.mode, last.label, last.peer, last.name = mode, label, info.peer, name
        return name

    cpdef Interceptor calling(self, CallInfo info):
        # A system call shows only if it gives its function a label, as a backward pass does.
        if info.is_system and (info.label is None or info.function is None) or not maybe_due(CALL):
            return None
        cdef Audience audience = select(CALL)
        if audience is None:
            return None
        cdef Outbound interceptor = Outbound.__new__(Outbound)
        interceptor.key, interceptor.watches = self.key, True
        interceptor.is_brief = not audience.in_python and not audience.callbacks
        name = self.name_for(info.mode or "rpc_async", info, False)
        cdef Record record = new_record(audience, CALL, name)
        record.is_async = info.mode != "rpc_sync"
        record.begin(info.args, info.kwargs)
        open_span(interceptor, record, info)
        if audience.sinks:
            interceptor.data = request_data_for(record)
        return interceptor

    cpdef Interceptor serving(self, CallInfo info, object data):
        cdef Audience audience = select(CALL) if not info.is_system and maybe_due(CALL) else None
        if audience is None and data is None:
            return None
        cdef Inbound interceptor = Inbound.__new__(Inbound)
        cdef Collector collector
        interceptor.plugin, interceptor.audience = self, audience
        if data is not None and <size_t>len(<bytes?>data) >= sizeof(RequestHead):
            memcpy(&interceptor.head, PyBytes_AS_STRING(data), sizeof(RequestHead))
        if interceptor.head.wants:
            collector = interceptor.collector = Collector.__new__(Collector)
            collector.request_data, collector.wants = data, interceptor.head.wants
            collector.limit = min(REPLY_EVENTS, interceptor.head.limit)
            if audience is not None:
                others = [each for each in audience.sinks if not collector.replaces(each)]
                due = [*audience.callbacks, *others]
                interceptor.audience = audience_of(due) if due else None
            if collector.wants & STACKS:
                collector.samples = Samples(collector.reports_to)
                collector.samples.follow_context()
                start_sampler()
            open_collector(collector, current_collector)
        return interceptor

    def close(self):
        update_identity()
        stop_watching_collections()
        if (bridge := sys.modules.get("rpcfast._torch.profiler_bridge")) is not None:
            bridge.release_if_idle()
