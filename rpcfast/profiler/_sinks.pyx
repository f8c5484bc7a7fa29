"""The observers behind profiles: they turn finished records into stored events or into sums.

Any thread may feed a sink. `take` may run while a future is being completed, so all
that could reach user code (shapes, declared FLOPs, module paths) is done in `prepare`.
"""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Realloc
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport ceil
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from rpcfast._runtime.lock cimport drop_lock, take_lock
from rpcfast._observe.observer cimport (
    CALL,
    FLOPS,
    MEMORY,
    MODULES,
    RECURSION,
    REMOTE_EVENTS,
    SCOPES,
    SHAPES,
    TORCH,
    install,
    mute_thread,
)
from rpcfast._observe.record cimport Notes
from rpcfast.profiler._buffer cimport (
    Breakdown,
    CallFacts,
    D_CALL,
    D_ERROR,
    D_FLOPS,
    D_MEMORY,
    D_PAUSED_NS,
    D_SELF_MEMORY,
    Event,
    IS_ASYNC,
    breakdown_of,
    parent_indexes,
)

import logging
import marshal
import sys
from weakref import WeakSet

from rpcfast._rpc.agent import current_agent
from rpcfast.errors import RpcError
from rpcfast.profiler._describe import describe_inputs, module_path
from rpcfast.profiler._samples import run_soon


cdef extern from *:
    int leading_zeros "__builtin_clzll"(unsigned long long value)

cdef enum:
    CELLS = 768  # reaches 26 days
    WHOLE = -1

OTHER_NAMES = "(other names)"

log = logging.getLogger("rpcfast")

WANTS = {
    "shapes": SHAPES,
    "flops": FLOPS,
    "modules": MODULES,
    "memory": MEMORY,
    "torch": TORCH,
    "remote_events": REMOTE_EVENTS,
    "stacks": STACKS,
}

cdef object recorders = WeakSet()


cdef tuple own_identity():
    """The rank and name of this process's own worker, which is never an Executor's private one."""
    try:
        own = current_agent().own
    except RpcError:
        return None
    return own.rank, own.name


def update_identity():
    """Name this process in the profiles under way, which may have begun before it joined."""
    identity = own_identity()
    if identity is not None:
        for recorder in list(recorders):
            if recorder.enabled:
                recorder.node, recorder.worker = identity


cdef tuple detail_of(Record record):
    cdef Notes notes = record.notes
    error = None if record.error is None else type(record.error).__name__
    if notes is not None:
        if (
            notes.call is not None or notes.shapes or notes.flops or notes.module or notes.pauses
        ):
            return (
                record.args, error, notes.shapes, notes.dtypes, notes.flops or 0, notes.module,
                0, 0, record.paused_ns, notes.pauses or None, notes.peer, notes.call, notes.reply,
            )
    if error is None and record.args is None and not record.paused_ns:
        return None
    return record.args, error, None, None, 0, None, 0, 0, record.paused_ns, None, None, None, None


cdef inline int64_t self_time(Record record) noexcept:
    if record.is_async:
        return 0
    return max(0, record.end_ns - record.start_ns - record.paused_ns - record.children_ns)


cdef class Store(Sink):
    """Keeps up to `limit` events, those from other workers and from torch included."""

    cdef int prepare(self, Record record, tuple inputs, dict keyword_inputs) except -1:
        if self.wants & (SHAPES | FLOPS | MODULES):
            mute_thread(1)
            try:
                describe(self.wants, record, inputs, keyword_inputs)
            except Exception:
                log.exception("The profile lacks the shapes, FLOPs or modules of %r", record)
            finally:
                mute_thread(-1)
        if self.wants & TORCH and record.thread != self.listened_thread and record.kind != CALL:
            # On an event loop, a scope's thread also runs the work of others while it waits.
            asyncio = sys.modules.get("asyncio")
            if asyncio is None or asyncio._get_running_loop() is None:
                listener = self.listen()
                if listener is not None:
                    notes = record.noted()
                    notes.listeners = [*(notes.listeners or ()), listener]
        return 0

    cdef int take(self, Record record) except -1:
        return self.store(record) if self.enabled else 0

    cdef int store(self, Record record) except -1:
        cdef Event event
        cdef CallFacts call
        if record.notes is not None and record.notes.call is not None:
            memcpy(&call, <char*>record.notes.call, sizeof(CallFacts))
        else:
            call.callee.events = call.callee.dropped = 0
        cdef Buffer buffer
        cdef bint has_room_for_reply
        with cython.critical_section(self):
            self.dropped += call.callee.dropped
            if self.held >= self.limit:
                self.dropped += 1 + call.callee.events
                return 0
            has_room_for_reply = self.held + call.callee.events < self.limit
            self.held += 1 + (call.callee.events if has_room_for_reply else 0)
            self.dropped += 0 if has_room_for_reply else call.callee.events
            if self.buffer is None:
                buffer = Buffer.__new__(Buffer)
                if self.buffer is None:  # allocating may have let another thread be first
                    self.buffer = buffer
            buffer = self.buffer
        detail = detail_of(record)
        if not has_room_for_reply:
            detail = detail[:-1] + (None,)
        event.start, event.end, event.self_ns = record.start_ns, record.end_ns, self_time(record)
        event.id, event.parent = record.id, record.parent_id
        event.flags = record.kind | (IS_ASYNC if record.is_async else 0)
        label = (record.name, record.overload) if record.overload else record.name
        return buffer.append(&event, label, record.thread, detail)

    cdef bytes pack(self):
        """What `_timelines.unpack_timeline` reads. marshal is several times as fast as pickle."""
        cdef Buffer buffer
        with cython.critical_section(self):
            buffer, samples, operators = self.buffer, self.samples, self.torch_ops
        if buffer is None:
            buffer = Buffer.__new__(Buffer)
        stacks = {} if samples is None else samples.counts.copy()
        return marshal.dumps((buffer.pack(), list(operators or ()), stacks), 4)

    def packed(self):
        return self.pack()

    def listen(self, bint awaits_torch=False):
        """Listen to torch on this thread until the result is closed. None if there is no need."""
        cdef unsigned long thread = <unsigned long>PyThread_get_thread_ident()
        take_lock()
        if self.listened_threads is None:
            self.listened_threads = set()
        if not self.enabled or thread in self.listened_threads or not torch_is_ready():
            return None
        listener = listen_to_torch(
            self._take_torch_ops,
            self._listener_closed,
            self._room,
            run_soon,
            self.wants & (SHAPES | FLOPS) != 0,
            self.wants & MEMORY != 0,
            self.wants & FLOPS != 0,
            module_path if self.wants & MODULES else None,
            awaits_torch,
        )
        self.listened_threads.add(thread)
        self.listened_thread = thread
        return listener

    def _room(self):
        return self.limit - self.held

    def _listener_closed(self, unsigned long thread):
        take_lock()
        self.listened_threads.discard(thread)
        if self.listened_thread == thread:
            self.listened_thread = 0

    @cython.critical_section
    def _take_torch_ops(self, list operators):
        if self.torch_ops is None:
            self.torch_ops = []
        for operator in operators:
            is_event = operator[0] is not None
            if self.held < self.limit:
                self.held += is_event
                self.torch_ops.append(operator)
            else:
                self.dropped += is_event


cdef object make_listener = None


cdef bint torch_is_ready() except -1:
    torch = sys.modules.get("torch")
    return torch is not None and not getattr(torch.__spec__, "_initializing", False)


def listen_to_torch(*settings):
    global make_listener
    if make_listener is None:
        drop_lock()  # an import may wait for another thread's
        from rpcfast._torch.profiler_bridge import Listener

        take_lock()
        make_listener = Listener
    return make_listener(*settings)


cdef int describe(int wants, Record record, tuple inputs, dict keyword_inputs) except -1:
    cdef Notes notes = record.noted()
    if wants & MODULES and notes.module is None:
        notes.module = module_path(notes.function, inputs[0] if inputs else None)
    if wants & SHAPES and notes.shapes is None and inputs is not None:
        notes.shapes, notes.dtypes = describe_inputs(inputs, keyword_inputs)
    if wants & FLOPS and notes.count_flops is not None and notes.flops is None:
        notes.flops = int(notes.count_flops(*inputs, **keyword_inputs))
        if not 0 <= notes.flops < 1e300:
            flops, notes.flops = notes.flops, 0
            raise ValueError(f"{flops} is not a count of FLOPs")
    return 0


@cython.final
cdef class Recorder(Store):
    """The sink of one profile. With `totals` it keeps sums and no events."""

    def __init__(self, int wants, int64_t limit, Totals totals, fold_reply):
        self.wants, self.limit = wants if totals is None else wants | RECURSION, limit
        self.totals, self.fold_reply = totals, fold_reply
        self.in_python = totals is not None
        self.buffer = Buffer.__new__(Buffer)

    def open(self, bint all_threads, double probability, seed):
        self.node, self.worker = own_identity() or (-1, "local")
        recorders.add(self)
        install(self, (1 << SCOPES) - 1, probability, seed, not all_threads)

    cdef int store(self, Record record) except -1:
        if self.totals is None:
            return Store.store(self, record)
        detail = detail_of(record)
        cdef int64_t span = record.end_ns - record.start_ns, own = self_time(record)
        if record.notes is not None and record.notes.reply is not None:
            own = max(0, own - self.fold_reply(self.totals, self.wants, record.name, detail))
        return (<Totals>self.totals).counters_for(record.name, self.node, False).add(
            span, own, detail, min(record.recursed_ns, span - record.paused_ns)
        )


cdef inline Py_ssize_t cell_of(int64_t duration) noexcept:
    if duration < 32:
        return max(0, duration)
    cdef int shift = 59 - leading_zeros(duration)
    return min(CELLS - 1, shift * 16 + (duration >> shift))


cdef int64_t middle_of(Py_ssize_t cell) noexcept:
    if cell < 32:
        return cell
    cdef int shift = cell // 16 - 1
    return (<int64_t>(cell % 16 + 16) << shift) + (<int64_t>1 << shift) // 2


@cython.final
cdef class Counters:
    """Sums and percentiles for one key, in memory that does not grow with the number of events.

    The first durations are kept as they are, so small counts have exact percentiles. Once they
    would outgrow a histogram they become one, with 16 cells to each doubling: within about 3%.
    """

    cdef int64_t count
    cdef int64_t total_ns
    cdef int64_t nested_ns  # which is part of another of these events, and so not of the total
    cdef int64_t self_ns
    cdef int64_t least
    cdef int64_t most
    cdef int64_t memory
    cdef int64_t self_memory
    cdef int64_t request_bytes
    cdef int64_t reply_bytes
    cdef int64_t errors
    cdef int64_t unfinished
    cdef int64_t answered
    cdef int64_t batched
    cdef double batches
    cdef double flops
    cdef Breakdown parts
    cdef int64_t* cells
    cdef Py_ssize_t room
    cdef bint has_children
    cdef public object node
    cdef public bint is_remote

    def __dealloc__(self):
        PyMem_Free(self.cells)

    @cython.critical_section
    cdef int add(self, int64_t span, int64_t self_ns, tuple detail, int64_t nested_ns) except -1:
        """`nested_ns` may be WHOLE."""
        if detail is not None:
            span -= <int64_t>detail[D_PAUSED_NS]
            add_detail(self, span, detail)
            self.memory += 0 if nested_ns == WHOLE else <int64_t>detail[D_MEMORY]
        nested_ns = span if nested_ns == WHOLE else nested_ns
        if self.count == self.room and self.count <= CELLS:
            grow(self)
        if self.count < CELLS:
            self.cells[self.count] = span
        else:
            self.cells[cell_of(span)] += 1
        self.least = span if self.count == 0 else min(self.least, span)
        self.most = max(self.most, span)
        self.count += 1
        self.total_ns += span - nested_ns
        self.nested_ns += nested_ns
        self.self_ns += self_ns
        return 0

    @cython.critical_section
    def read(self):
        """(sums, spread): what grows with the count, and (least, p50, p99, most) in ns."""
        sums = (
            self.count, self.total_ns, self.self_ns, self.flops, self.memory, self.self_memory,
            self.errors, self.unfinished, self.nested_ns, self.answered, self.batched, self.batches,
            self.parts.serializing, self.parts.in_transit, self.parts.queued, self.parts.running,
            self.request_bytes, self.reply_bytes,
        )
        return sums, (self.least, percentile(self, 0.5), percentile(self, 0.99), self.most)


cdef int grow(Counters counters) except -1:
    cdef int64_t* cells
    cdef Py_ssize_t index, room = min(CELLS, counters.room * 4 + 2)
    if counters.count < CELLS:
        cells = <int64_t*>PyMem_Realloc(counters.cells, room * sizeof(int64_t))
    else:
        cells = <int64_t*>PyMem_Calloc(CELLS, sizeof(int64_t))
    if cells == NULL:
        raise MemoryError()
    if counters.count == CELLS:
        for index in range(CELLS):
            cells[cell_of(counters.cells[index])] += 1
        PyMem_Free(counters.cells)
    counters.cells, counters.room = cells, room
    return 0


cdef int64_t percentile(Counters counters, double fraction) except? -1:
    cdef list exact = []
    cdef int64_t left = <int64_t>ceil(counters.count * fraction)
    cdef Py_ssize_t index
    if counters.count <= CELLS:
        for index in range(counters.count):
            exact.append(counters.cells[index])
        exact.sort()
        return exact[left - 1] if exact else 0
    for index in range(CELLS):
        left -= counters.cells[index]
        if left <= 0:
            break
    return min(counters.most, max(counters.least, middle_of(index)))


cdef int add_detail(Counters counters, int64_t total, tuple detail) except -1:
    cdef CallFacts call
    cdef Breakdown parts
    counters.flops += <double>detail[D_FLOPS]
    counters.self_memory += <int64_t>detail[D_SELF_MEMORY]
    counters.errors += detail[D_ERROR] is not None
    if detail[D_CALL] is not None:
        memcpy(&call, <char*><bytes>detail[D_CALL], sizeof(CallFacts))
        parts = breakdown_of(&call, total)
        counters.parts.serializing += parts.serializing
        counters.parts.in_transit += parts.in_transit
        counters.parts.queued += parts.queued
        counters.parts.running += parts.running
        counters.unfinished += call.is_unfinished
        counters.answered += call.callee.replied != 0
        if call.callee.batch_size:
            counters.batched += 1
            counters.batches += 1.0 / call.callee.batch_size
        counters.request_bytes += call.request_bytes
        counters.reply_bytes += call.reply_bytes
    return 0


@cython.final
cdef class Totals:
    """Counters by key. Keys past `limit` count as one, if there is a limit."""

    cdef readonly dict counters_by_key
    cdef Py_ssize_t limit

    def __cinit__(self, Py_ssize_t limit=0):
        self.counters_by_key = {}
        self.limit = limit

    cdef Counters counters_for(self, key, node, bint is_remote):
        cdef Counters counters = <Counters>self.counters_by_key.get(key)
        if counters is None:
            if self.limit and len(self.counters_by_key) >= self.limit:
                key = OTHER_NAMES
            counters = Counters.__new__(Counters)
            counters.node, counters.is_remote = node, is_remote
            counters = <Counters>self.counters_by_key.setdefault(key, counters)
        with cython.critical_section(counters):
            if counters.node != node:
                counters.node = -1
        return counters

    def add_buffer(self, Buffer buffer not None, key_of, bint by_detail, node, bint is_remote):
        """Add each event under `key_of(label, detail)`. The detail is None unless `by_detail`."""
        cdef list known = [None] * len(buffer.labels)
        cdef Py_ssize_t index
        cdef Event event
        cdef Counters counters
        cdef list rows = []
        for index in range(buffer.size):
            event = buffer.events[index]
            detail = buffer.details[event.detail]
            if by_detail and detail is not None:
                key = key_of(buffer.labels[event.label], detail)
                counters = self.counters_for(key, node, is_remote)
            else:
                counters = <Counters>known[event.label]
                if counters is None:
                    key = key_of(buffer.labels[event.label], None)
                    counters = self.counters_for(key, node, is_remote)
                    known[event.label] = counters
            rows.append(counters)
        cdef bytes found = parent_indexes(buffer)
        cdef const uint32_t* parents = <const uint32_t*><char*>found
        cdef uint32_t outer
        for index in range(buffer.size):
            if parents[index]:
                (<Counters>rows[parents[index]]).has_children = True
        for index in range(buffer.size):
            event, counters = buffer.events[index], <Counters>rows[index]
            outer = parents[index] if counters.has_children else 0
            while outer and rows[outer] is not counters:
                outer = parents[outer]
            detail = buffer.details[event.detail]
            counters.add(event.end - event.start, event.self_ns, detail, WHOLE if outer else 0)
