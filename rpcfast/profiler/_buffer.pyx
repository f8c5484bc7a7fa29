"""The store of finished events: 48 bytes each, in order of their end, so children come first.

Names and threads are kept once, in lists that an event points into. The rare extras (shapes, an
error, the facts of a call) are one tuple of plain values. Any thread may append, under the GIL;
a reader of a buffer that is still being filled works on a copy.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.string cimport memcpy

import threading


@cython.final
cdef class Buffer:
    def __cinit__(self):
        self.labels = []  # a name, or (name, overload)
        self.threads = []  # (ident, name)
        self.details = [None]
        self.label_places = {}
        self.thread_places = {}

    def __dealloc__(self):
        PyMem_Free(self.events)

    def __len__(self):
        return self.size

    def __getitem__(self, Py_ssize_t index):
        """(label, thread, start, end, self_ns, id, parent, flags, detail)"""
        if not 0 <= index < self.size:
            raise IndexError(index)
        cdef Event event = self.events[index]
        return (
            self.labels[event.label], self.threads[event.thread], event.start, event.end,
            event.self_ns, event.id, event.parent, event.flags, self.details[event.detail],
        )

    cdef int reserve(self, Py_ssize_t room) except -1:
        cdef void* grown = PyMem_Realloc(self.events, room * sizeof(Event))
        if grown == NULL:
            raise MemoryError()
        self.events, self.room = <Event*>grown, room
        return 0

    cdef int append(self, Event* event, label, unsigned long thread, tuple detail) except -1:
        # First what can run the collector, and with it other threads; then the rest in one go.
        if thread != self.last_thread or not self.threads:
            self.last_thread_place = place_thread(self, thread)
            self.last_thread = thread
        event.thread = self.last_thread_place
        if label is not self.last_label:
            place = self.label_places.get(label)
            if place is None:
                place = self.label_places[label] = len(self.labels)
                self.labels.append(label)
            self.last_label, self.last_label_place = label, place
        event.label = self.last_label_place
        event.detail = 0
        if detail is not None:
            event.detail = len(self.details)
            self.details.append(detail)
        if self.size == self.room:
            self.reserve(self.room + self.room // 4 + 8)
        self.events[self.size] = event[0]
        self.size += 1
        return 0

    cdef tuple pack(self):
        """Plain values that `unpack` turns back into a buffer."""
        events = PyBytes_FromStringAndSize(<char*>self.events, self.size * sizeof(Event))
        return events, self.labels[:], self.threads[:], [plain(each) for each in self.details]

    def copy(self):
        cdef Buffer other = Buffer.__new__(Buffer)
        other.reserve(self.size + 1)
        if self.size:
            memcpy(other.events, self.events, self.size * sizeof(Event))
        other.size = self.size
        other.labels, other.threads = self.labels[:], self.threads[:]
        other.details = self.details[:]
        return other

    def calls(self):
        """The index of each event that has the facts of a call."""
        cdef Py_ssize_t index
        return [
            index for index in range(self.size)
            if self.events[index].detail
            and (<tuple>self.details[self.events[index].detail])[D_CALL] is not None
        ]

    def root_ns(self):
        """The time of the events that have no parent here."""
        cdef Py_ssize_t index
        cdef int64_t total = 0
        for index in range(self.size):
            if not self.events[index].parent and not self.events[index].flags & IS_ASYNC:
                total += self.events[index].end - self.events[index].start
        return total

    def discount(self, Py_ssize_t index, int64_t children_ns):
        """Take the time of children that were found later out of an event's own time."""
        if not 0 <= index < self.size:
            raise IndexError(index)
        self.events[index].self_ns = max(0, self.events[index].self_ns - children_ns)


cdef uint32_t place_thread(Buffer buffer, ident) except? 0:
    place = buffer.thread_places.get(ident)
    if place is None:
        # threading.current_thread() is Python code, and knows only the calling thread.
        entry = ident, getattr(threading._active.get(ident), "_name", "thread")
        place = buffer.thread_places[ident] = len(buffer.threads)
        buffer.threads.append(entry)
    return place


cdef tuple plain(tuple detail):
    if detail is None or detail[D_ARGS] is None or type(detail[D_ARGS]) is str:
        return detail
    return (text_of(detail[D_ARGS]),) + detail[1:]


cpdef str text_of(value):
    """A user's `args` as text, even if it cannot print itself."""
    try:
        return str.__str__(str(value))
    except Exception as error:
        return f"<{type(value).__name__} whose str() raised {type(error).__name__}>"


def unpack(bytes events not None, list labels, list threads, list details):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.reserve(len(events) // sizeof(Event) + 1)
    buffer.size = len(events) // sizeof(Event)
    memcpy(buffer.events, <char*>events, buffer.size * sizeof(Event))
    buffer.labels, buffer.threads, buffer.details = labels, threads, details
    return buffer


cdef Breakdown breakdown_of(const CallFacts* call, int64_t total) noexcept:
    """Split a call's time into four parts that add up to it. No two clocks are compared."""
    cdef Breakdown parts = Breakdown(0, 0, 0, 0)
    cdef const CalleeFacts* far = &call.callee
    if call.is_served or not far.replied:
        return parts
    parts.queued = far.began - far.received
    parts.running = far.finished - far.started
    parts.in_transit = max(0, call.answered - call.sent - (far.replied - far.received))
    parts.serializing = max(0, total - parts.queued - parts.running - parts.in_transit)
    return parts


def read_call(bytes facts not None, int64_t total):
    """The fields of `Call` in _timelines.py."""
    cdef CallFacts call
    if len(facts) != sizeof(CallFacts):
        raise ValueError("These are not the facts of a call")
    memcpy(&call, <char*>facts, sizeof(CallFacts))
    cdef Breakdown parts = breakdown_of(&call, total)
    cdef CalleeFacts far = call.callee
    return (
        call.is_served != 0, call.peer, call.number, call.request_bytes, call.reply_bytes,
        call.sent, call.answered, far.received, far.started, far.finished, far.replied, far.thread,
        parts.serializing, parts.in_transit, parts.queued, parts.running,
    )
