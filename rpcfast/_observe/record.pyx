"""A record: one observed span, from its start callbacks to its end callbacks.

A record holds its own audience and their states, so any thread may end it, and the first to do so
wins. The end has two halves. `close` stamps the time and feeds the profiles, and runs no user code,
so it may run while a future is being completed. `notify` then runs the end callbacks.

Open records that a profile wants are chained on a strand. There is one strand for each
`contextvars` context, hence for each thread, task and callback, which keeps interleaved coroutines
apart. Nothing is set in the context for a record: the chain is changed in place. Without the GIL
that takes its strand's mutex, which only a thread that ends another's record contends for.
"""

cimport cython
from cpython.contextvars cimport get_value
from cpython.pythread cimport PyThread_get_thread_ident

from rpcfast._runtime.future cimport FAILED, PyContext_CopyCurrent, SUCCEEDED, Waiter
from rpcfast._runtime.lock cimport Mutex, acquire, add_32, drop_lock, release, take_lock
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
    CLOSING = 1
    CLOSED = 2
    NOTIFIED = 3

cdef enum:
    MUTEXES = 256

# Strands take them in turn. They are never freed, so a thread may wait for one as its record moves.
cdef struct CacheLine:
    Mutex mutex
    char padding[63]

SCOPE_NAMES = ("operator", "user", "call")

log = logging.getLogger("rpcfast")
cdef object strand_here = ContextVar("rpcfast_strand", default=None)
cdef object NOT_STARTED = object()
cdef uint32_t last_id = 0, strands = 0
cdef CacheLine mutexes[MUTEXES]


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
        strand.context, strand.mutex = context, &mutexes[add_32(&strands, 1) % MUTEXES].mutex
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
    record.mutex = &mutexes[(<size_t><void*>record >> 8) % MUTEXES].mutex
    return record


cdef Mutex* lock_chain(Record record) noexcept:
    """Until the result is released, follow `below` and `above` only as pointers: a neighbour may
    be waiting to be freed."""
    cdef Mutex* mutex
    while True:
        mutex = record.mutex
        acquire(mutex)
        if mutex == record.mutex:
            return mutex
        release(mutex)


@cython.final
@cython.freelist(16)
@cython.no_gc_clear
cdef class Record:
    """What an observer is told about one scope, operator or call."""

    def __init__(self):
        raise TypeError("Records are made by record_function, operators and calls")

    def __dealloc__(self):
        cdef Mutex* mutex
        if self.strand is not None:
            mutex = lock_chain(self)
            unlink(self)
            release(mutex)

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
        cdef Audience audience = self.audience
        if audience.wants & INPUTS:
            self.inputs = inputs or ()
            self.keyword_inputs = dict(keyword_inputs or ())
        if audience.callbacks:
            run_start_callbacks(self)
        if audience.sinks:
            if audience.wants & TORCH:
                self.noted().pauses = []  # now, since `note_pause` must not start a collection
            if audience.wants & (SHAPES | FLOPS | MODULES | TORCH):
                for sink in audience.sinks:
                    (<Sink>sink).prepare(self, inputs, keyword_inputs)
            self.id = add_32(&last_id, 1) or add_32(&last_id, 1)
            if not self.is_async:
                link(self, current_strand())
        self.start_ns = self.resumed_ns = now_ns()
        return 0

    cdef int set_output(self, object value) except -1:
        cdef Mutex* mutex = lock_chain(self)
        cdef bint is_wanted = self.phase == OPEN and self.audience.wants & OUTPUTS
        release(mutex)
        if is_wanted:
            self.outputs = (value,)
        return 0

    cdef int detach(self) except -1:
        """The thread moves on while the record stays open."""
        cdef Mutex* mutex = lock_chain(self)
        cdef Notes notes = self.notes
        self.is_async = True
        charge(self.below, self.children_ns)
        unlink(self)
        release(mutex)
        return close_listeners(notes)

    cdef int close(self, object error) except -1:
        cdef Mutex* mutex = lock_chain(self)
        if self.phase != OPEN:
            release(mutex)
            return 0
        self.phase = CLOSING
        self.end_ns = now_ns()
        self.error = error
        if self.paused_ns < 0:  # ended from outside the suspended generator that started it
            self.paused_ns += self.end_ns
            self.resumed_ns = self.end_ns
        # A call knows whether its thread waits for it, whichever thread takes the reply.
        if self.kind != CALL and self.thread != <unsigned long>PyThread_get_thread_ident():
            self.is_async = True
        if self.below != NULL:
            charge_parent(self, self.below)
        unlink(self)
        release(mutex)
        try:
            for sink in self.audience.sinks:
                (<Sink>sink).take(self)
        finally:
            mutex = lock_chain(self)
            self.phase = CLOSED
            release(mutex)
        return 0

    cdef int notify(self) except -1:
        cdef Mutex* mutex = lock_chain(self)
        if self.phase != CLOSED:
            release(mutex)
            return 0
        cdef Notes notes = self.notes
        self.phase, self.notes = NOTIFIED, None
        release(mutex)
        close_listeners(notes)
        if self.states is not None:
            run_end_callbacks(self)
        self.audience = None  # an observer may keep the record, which must not keep a profile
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
        cdef void* each = <void*>self
        cdef Mutex* mutex = lock_chain(self)
        cdef Strand strand = self.strand
        if strand is None:
            release(mutex)
            return
        shelf.mutex, shelf.top, strand.top = mutex, strand.top, self.below
        while each != NULL:
            shelve(<Record>each, shelf, time)
            each = (<Record>each).above
        if self.below != NULL:
            (<Record>self.below).above = NULL
            self.below = NULL
        try:
            note_pause(<void*>self, time)
            notes = self.notes
        finally:
            release(mutex)
        close_listeners(notes)

    def _resume(self):
        cdef void* each = <void*>self
        cdef Strand strand = current_strand()
        cdef int64_t time = now_ns()
        cdef Mutex* former = self.mutex  # only this changes it, and a generator resumes once
        # In a fixed order, since another generator may be moving the other way.
        acquire(min(former, strand.mutex))
        if former != strand.mutex:
            acquire(max(former, strand.mutex))
        try:
            if self.strand is None:
                return
            self.below, strand.top = strand.top, self.strand.top
            if self.below != NULL:
                (<Record>self.below).above = <void*>self
            while each != NULL:
                unshelve(<Record>each, strand, time)
                each = (<Record>each).above
            note_pause(<void*>self, time)
        finally:
            if former != strand.mutex:
                release(former)
            release(strand.mutex)


cdef inline void shelve(Record record, Strand shelf, int64_t time) noexcept:
    record.paused_ns -= time
    charge(record.below, time - record.resumed_ns)
    record.strand = shelf


cdef inline void unshelve(Record record, Strand strand, int64_t time) noexcept:
    record.paused_ns += time
    record.resumed_ns = time
    record.thread = <unsigned long>PyThread_get_thread_ident()
    record.strand, record.mutex = strand, strand.mutex


cdef inline void charge(void* parent, int64_t time) noexcept:
    if parent != NULL:  # `+=` would take a reference
        (<Record>parent).children_ns = (<Record>parent).children_ns + time


cdef inline void charge_parent(Record record, void* parent) noexcept:
    if record.is_async:
        charge(parent, record.children_ns)
        return
    charge(parent, record.end_ns - record.resumed_ns)
    if (<Record>parent).start_ns <= record.start_ns:
        record.parent_id = (<Record>parent).id
        if record.audience.wants & RECURSION:
            note_recursion(record)


cdef void note_recursion(Record record) noexcept:
    cdef void* outer = record.below
    while outer != NULL and (<Record>outer).name != record.name:
        outer = (<Record>outer).below
    cdef int64_t time = record.end_ns - record.start_ns - record.paused_ns
    if outer != NULL:
        (<Record>outer).recursed_ns = (<Record>outer).recursed_ns + time


cdef inline void link(Record record, Strand strand) noexcept:
    record.strand, record.mutex = strand, strand.mutex
    acquire(strand.mutex)
    record.below = strand.top
    if strand.top != NULL:
        (<Record>strand.top).above = <void*>record
    strand.top = <void*>record
    release(strand.mutex)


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


cdef inline int close_listeners(Notes notes) except -1:
    """Stop the listening to torch that profiles began on this thread for a record."""
    if notes is not None and notes.listeners is not None:
        take_lock()
        while notes.listeners:
            notes.listeners.pop().close()
    return 0


cdef int note_pause(void* record, int64_t time) except -1:
    # Torch's operators are placed by time alone, and must not fall to a suspended generator.
    while record != NULL and (<Record>record).phase == OPEN:
        if (<Record>record).audience.wants & TORCH:
            (<Record>record).notes.pauses.append(time)
        record = (<Record>record).above
    return 0


cdef int report(Observer observer, Record record, error) except -1:
    observer.failed = True
    observer.disable()
    log.error("%r raised on %r and is now disabled", observer, record, exc_info=error)
    return 0


cdef int run_start_callbacks(Record record) except -1:
    cdef Observer observer
    drop_lock()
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
    drop_lock()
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
