"""A record: one observed span, from its start callbacks to its end callbacks.

A record holds its own audience and their states, so any thread may end it, and the first to do so
wins. The end has two halves. `close` stamps the time and feeds the profiles, and runs no user code,
so it may run while a future is being completed. `notify` then runs the end callbacks.

Open records that a profile wants are chained on a strand. There is one strand for each
`contextvars` context, hence for each thread, task and callback, which keeps interleaved coroutines
apart. Nothing is set in the context for a record: the chain is changed in place, under the GIL.
"""

cimport cython
from cpython.contextvars cimport get_value
from cpython.pythread cimport PyThread_get_thread_ident

from rpcfast._runtime.future cimport FAILED, PyContext_CopyCurrent, SUCCEEDED, Waiter
from rpcfast._observe.observer cimport (
    CALL,
    FLOPS,
    INPUTS,
    MODULES,
    OUTPUTS,
    RECURSION,
    SHAPES,
    TORCH,
    may_set_variables,
    mute_context,
    mute_thread,
    unmute_context,
)

import logging
from contextvars import ContextVar


cdef extern from "Python.h":
    ctypedef struct ThreadState "PyThreadState":
        void* context
    ThreadState* thread_state "PyThreadState_Get"()

cdef enum:
    OPEN = 0
    CLOSED = 1
    NOTIFIED = 2

SCOPE_NAMES = ("operator", "user", "call")

log = logging.getLogger("rpcfast")
cdef object strand_here = ContextVar("rpcfast_strand", default=None)
cdef object NOT_STARTED = object()
cdef uint32_t last_id = 0


cdef void* current_context() except NULL:
    if thread_state().context == NULL:
        PyContext_CopyCurrent()  # a thread gets its context on first use
    return thread_state().context


@cython.final
cdef class Strand:
    """The open records of one context. A copy of the context sees it but starts its own."""


cdef Strand current_strand():
    cdef void* context = current_context()
    cdef Strand strand = <Strand>get_value(strand_here)
    if strand is None or strand.context != context:
        strand = Strand.__new__(Strand)
        strand.context = context
        if may_set_variables():
            strand_here.set(strand)
    return strand


@cython.final
@cython.freelist(16)
cdef class Notes:
    """What only some records have, kept apart so that the others stay small."""


cdef class Sink(Observer):
    """An observer that stores finished records."""

    def __cinit__(self):
        self.is_sink = True

    cdef int prepare(self, Record record, tuple inputs, dict keyword_inputs) except -1:
        """Note whatever must be seen before the work starts."""
        return 0

    cdef int take(self, Record record) except -1:
        return 0


cdef Record new_record(Audience audience, int scope, str name):
    cdef Record record = Record.__new__(Record)
    record.audience = audience
    record.kind = scope
    record.name = name
    record.overload = ""
    record.thread = <unsigned long>PyThread_get_thread_ident()
    return record


@cython.final
@cython.freelist(16)
@cython.no_gc_clear
cdef class Record:
    """What an observer is told about one scope, operator or call."""

    def __init__(self):
        raise TypeError("Records are made by record_function, operators and calls")

    def __dealloc__(self):
        unlink(self)

    def __repr__(self):
        return f"<Record {self.scope} {self.name}{'.' if self.overload else ''}{self.overload}>"

    @property
    def scope(self):
        return SCOPE_NAMES[self.kind]

    cdef Notes noted(self):
        if self.notes is None:
            self.notes = Notes.__new__(Notes)
        return self.notes

    cdef int begin(self, tuple inputs, dict keyword_inputs) except -1:
        global last_id
        cdef Audience audience = self.audience
        if audience.wants & INPUTS:
            self.inputs = inputs or ()
            self.keyword_inputs = dict(keyword_inputs or ())
        if audience.callbacks:
            run_start_callbacks(self)
        if audience.sinks:
            if audience.wants & (SHAPES | FLOPS | MODULES | TORCH):
                for sink in audience.sinks:
                    (<Sink>sink).prepare(self, inputs, keyword_inputs)
            last_id = last_id + 1 or 1
            self.id = last_id
            if not self.is_async:
                link(self, current_strand())
        self.start_ns = self.resumed_ns = now_ns()
        return 0

    cdef int set_output(self, object value) except -1:
        if self.phase == OPEN and self.audience.wants & OUTPUTS:
            self.outputs = (value,)
        return 0

    cdef int detach(self) except -1:
        """The thread moves on while the record stays open."""
        self.is_async = True
        if self.below != NULL:
            (<Record>self.below).children_ns += self.children_ns
        unlink(self)
        return close_listeners(self)

    cdef int close(self, object error) except -1:
        cdef Record parent
        if self.phase != OPEN:
            return 0
        self.phase = CLOSED
        self.end_ns = now_ns()
        self.error = error
        if self.paused_ns < 0:  # ended from outside the suspended generator that started it
            self.paused_ns += self.end_ns
            self.resumed_ns = self.end_ns
        # A call knows whether its thread waits for it, whichever thread takes the reply.
        if self.kind != CALL and self.thread != <unsigned long>PyThread_get_thread_ident():
            self.is_async = True
        if self.below != NULL:
            parent = <Record>self.below
            if self.is_async:
                parent.children_ns += self.children_ns
            else:
                parent.children_ns += self.end_ns - self.resumed_ns
                if parent.start_ns <= self.start_ns:
                    self.parent_id = parent.id
                    if self.audience.wants & RECURSION:
                        note_recursion(self)
        unlink(self)
        for sink in self.audience.sinks:
            (<Sink>sink).take(self)
        return 0

    cdef int notify(self) except -1:
        if self.phase != CLOSED:
            return 0
        self.phase = NOTIFIED
        close_listeners(self)
        if self.states is not None:
            run_end_callbacks(self)
        # An observer may keep the record, and that must not keep a profile's buffer.
        self.audience = self.notes = None
        return 0

    cdef int finish(self, object error) except -1:
        self.close(error)
        return self.notify()

    cdef Future finish_on(self, Future future):
        cdef RecordCloser closer = RecordCloser.__new__(RecordCloser)
        closer.record = self
        self.is_async = True
        future.add_waiter(closer)
        return future.then(closer)

    def _finish(self, error, value):
        if error is None:
            self.set_output(value)
        self.finish(error)

    def _suspend(self):
        """A generator yields: lift it, and the scopes open inside it, off the strand."""
        cdef int64_t time = now_ns()
        cdef Strand shelf = Strand.__new__(Strand)
        cdef Record each = self
        if self.strand is None:
            return
        cdef Strand strand = self.strand
        shelf.top, strand.top = strand.top, self.below
        while each is not None:
            each.paused_ns -= time
            if each.below != NULL:
                (<Record>each.below).children_ns += time - each.resumed_ns
            each.strand = shelf
            each = next_above(each)
        if self.below != NULL:
            (<Record>self.below).above = NULL
            self.below = NULL
        note_pause(self, time)
        close_listeners(self)

    def _resume(self):
        cdef Record each = self
        cdef Strand strand = current_strand()
        cdef int64_t time = now_ns()
        if self.strand is None:
            return
        self.below, strand.top = strand.top, self.strand.top
        if self.below != NULL:
            (<Record>self.below).above = <void*>self
        while each is not None:
            each.paused_ns += time
            each.resumed_ns = time
            each.thread = <unsigned long>PyThread_get_thread_ident()
            each.strand = strand
            each = next_above(each)
        note_pause(self, time)


cdef int note_recursion(Record record) except -1:
    cdef void* outer = record.below
    while outer != NULL and (<Record>outer).name != record.name:
        outer = (<Record>outer).below
    if outer != NULL:
        (<Record>outer).recursed_ns += record.end_ns - record.start_ns - record.paused_ns
    return 0


cdef inline Record next_above(Record record):
    return None if record.above == NULL else <Record>record.above


cdef inline void link(Record record, Strand strand) noexcept:
    record.strand = strand
    record.below = strand.top
    if strand.top != NULL:
        (<Record>strand.top).above = <void*>record
    strand.top = <void*>record


cdef inline void unlink(Record record) noexcept:
    if record.strand is None:
        return
    if record.below != NULL:
        (<Record>record.below).above = record.above
    if record.above != NULL:
        (<Record>record.above).below = record.below
    else:
        record.strand.top = record.below
    record.below = record.above = NULL
    record.strand = None


cdef inline int close_listeners(Record record) except -1:
    """Stop the listening to torch that profiles began on this thread for this record."""
    cdef Notes notes = record.notes
    if notes is not None:
        while notes.listeners:
            notes.listeners.pop().close()
    return 0


cdef int note_pause(Record record, int64_t time) except -1:
    # Torch's operators are placed by time alone, and must not fall to a suspended generator.
    cdef Notes notes
    while record is not None and record.phase == OPEN:
        if record.audience.wants & TORCH:
            notes = record.noted()
            if notes.pauses is None:
                notes.pauses = []
            notes.pauses.append(time)
        record = next_above(record)
    return 0


cdef int report(Observer observer, Record record, error) except -1:
    observer.failed = True
    observer.disable()
    log.error("%r raised on %r and is now disabled", observer, record, exc_info=error)
    return 0


cdef int run_start_callbacks(Record record) except -1:
    cdef Observer observer
    record.states = []
    token = mute_context() if record.audience.in_python else None
    mute_thread(1)
    try:
        for observer in record.audience.callbacks:
            state = NOT_STARTED
            if observer.enabled:
                try:
                    state = observer.on_start(record)
                except Exception as error:
                    report(observer, record, error)
            record.states.append(state)
    finally:
        mute_thread(-1)
        if token is not None:
            unmute_context(token)
    return 0


cdef int run_end_callbacks(Record record) except -1:
    cdef Observer observer
    cdef list states = record.states
    cdef Py_ssize_t index
    record.states = None
    token = mute_context() if record.audience.in_python else None
    mute_thread(1)
    try:
        for index in reversed(range(len(states))):
            observer = <Observer>record.audience.callbacks[index]
            if states[index] is not NOT_STARTED and not observer.failed:
                try:
                    observer.on_end(record, states[index])
                except Exception as error:
                    report(observer, record, error)
    finally:
        mute_thread(-1)
        if token is not None:
            unmute_context(token)
    return 0


@cython.final
cdef class RecordCloser(Waiter):
    """Ends a record with a future: as its waiter for the profiles, then as its callback."""

    cdef Record record

    cdef int wake(self, Future future) except -1:
        if future.state == SUCCEEDED:
            self.record.set_output(future.outcome)
        return self.record.close(future.exception() if future.state == FAILED else None)

    def __call__(self, Future future):
        self.record.notify()
        return future.unwrap()
