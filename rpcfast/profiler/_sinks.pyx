"""The observers behind profiles: they turn finished records into stored events or into sums.

Any thread may feed a sink, under the GIL. `take` may run while a future is being completed, so
all that could reach user code (shapes, declared FLOPs, module paths) is done in `prepare`.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.string cimport memcpy

from rpcfast._observe.observer cimport (
    CALL,
    FLOPS,
    MEMORY,
    MODULES,
    REMOTE_EVENTS,
    SCOPES,
    SHAPES,
    TORCH,
    install,
    mute_thread,
)
from rpcfast._observe.record cimport Notes
from rpcfast.profiler._buffer cimport CallFacts, Event, IS_ASYNC

import logging
import marshal
import sys
from weakref import WeakSet

from rpcfast.profiler._describe import describe_inputs, module_path

log = logging.getLogger("rpcfast")

WANTS = {
    "shapes": SHAPES,
    "flops": FLOPS,
    "modules": MODULES,
    "memory": MEMORY,
    "torch": TORCH,
    "remote_events": REMOTE_EVENTS,
}

cdef object recorders = WeakSet()
cdef tuple identity = (-1, "local")


def set_identity(int node, str worker):
    """Name this process in profiles, those under way included. -1 means that it left its group."""
    global identity
    identity = node, worker
    if node >= 0:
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
                0, 0, record.paused_ns, notes.pauses, notes.peer, notes.call, notes.reply,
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
        if self.wants & TORCH and record.thread != self.tapped_thread and record.kind != CALL:
            # On an event loop, a scope's thread also runs the work of others while it waits.
            asyncio = sys.modules.get("asyncio")
            if asyncio is None or asyncio._get_running_loop() is None:
                tap = self.tap()
                if tap is not None:
                    notes = record.noted()
                    notes.taps = [*(notes.taps or ()), tap]
        return 0

    cdef int take(self, Record record) except -1:
        cdef Event event
        cdef CallFacts call
        if not self.enabled:
            return 0
        if record.notes is not None and record.notes.call is not None:
            memcpy(&call, <char*>record.notes.call, sizeof(CallFacts))
        else:
            call.callee.events = call.callee.dropped = 0
        self.dropped += call.callee.dropped
        if self.held >= self.limit:
            self.dropped += 1 + call.callee.events
            return 0
        self.held += 1
        detail = detail_of(record)
        if self.held + call.callee.events <= self.limit:
            self.held += call.callee.events
        else:
            self.dropped += call.callee.events
            detail = detail[:-1] + (None,)
        event.start, event.end, event.self_ns = record.start_ns, record.end_ns, self_time(record)
        event.id, event.parent = record.id, record.parent_id
        event.flags = record.kind | (IS_ASYNC if record.is_async else 0)
        cdef Buffer buffer = self.buffer
        if buffer is None:
            buffer = Buffer.__new__(Buffer)
            if self.buffer is None:  # allocating may have let another thread be first
                self.buffer = buffer
            buffer = self.buffer
        label = (record.name, record.overload) if record.overload else record.name
        return buffer.append(&event, label, record.thread, detail)

    cdef bytes pack(self):
        """What `_timelines.unpack_events` reads. marshal is several times as fast as pickle."""
        cdef Buffer buffer = Buffer.__new__(Buffer) if self.buffer is None else self.buffer
        return marshal.dumps((buffer.pack(), self.torch_ops or []), 4)

    def packed(self):
        return self.pack()

    def tap(self, bint patient=False):
        """Listen to torch on this thread until the result is closed. None if there is no need."""
        cdef unsigned long thread = <unsigned long>PyThread_get_thread_ident()
        if self.tapped_threads is None:
            self.tapped_threads = set()
        if not self.enabled or thread in self.tapped_threads or not torch_is_ready():
            return None
        listener = listen_to_torch(
            self._take_torch_ops,
            self._untap,
            self.wants & (SHAPES | FLOPS) != 0,
            self.wants & MEMORY != 0,
            self.wants & FLOPS != 0,
            module_path if self.wants & MODULES else None,
            patient,
        )
        self.tapped_threads.add(thread)
        self.tapped_thread = thread
        return listener

    def _untap(self, unsigned long thread):
        self.tapped_threads.discard(thread)
        if self.tapped_thread == thread:
            self.tapped_thread = 0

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


cdef object listen = None


cdef bint torch_is_ready() except -1:
    torch = sys.modules.get("torch")
    return torch is not None and not getattr(torch.__spec__, "_initializing", False)


def listen_to_torch(*settings):
    global listen
    if listen is None:
        from rpcfast._torch.profiler_bridge import Listener
        listen = Listener
    return listen(*settings)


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
        self.wants, self.limit = wants, limit
        self.totals, self.fold_reply = totals, fold_reply
        self.in_python = totals is not None
        self.buffer = Buffer.__new__(Buffer)

    def open(self, bint all_threads, double probability, seed):
        self.node, self.worker = identity
        recorders.add(self)
        install(self, (1 << SCOPES) - 1, probability, seed, not all_threads)

    cdef int take(self, Record record) except -1:
        if self.totals is None or not self.enabled:
            return Store.take(self, record)
        detail = detail_of(record)
        cdef int64_t span = record.end_ns - record.start_ns, own = self_time(record)
        if record.notes is not None and record.notes.reply is not None:
            own = max(0, own - self.fold_reply(self.totals, self.wants, record.name, detail))
        return self.totals.counters_for(record.name, self.node, False).add(span, own, detail)
