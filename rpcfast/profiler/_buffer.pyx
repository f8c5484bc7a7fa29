"""The store of finished events: 48 bytes each, in order of their end, so children come first.

Names and threads are kept once, in lists that an event points into. The rare extras (shapes, an
error, the facts of a call) are one tuple of plain values. Any thread may append, so the reader of
a running profile works on a copy.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.string cimport memcpy

from rpcfast._observe.observer cimport OPERATOR

import threading
from bisect import bisect
from operator import itemgetter

cdef tuple NO_DETAIL = (None, None, None, None, 0, None, 0, 0, 0, None, None, None, None)


@cython.final
cdef class Buffer:
    def __cinit__(self):
        self.labels = []  # a name, or (name, overload)
        self.threads = []  # (ident, name)
        self.details = [None]
        self.label_indexes = {}
        self.thread_indexes = {}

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

    @cython.critical_section
    cdef int append(self, Event* event, label, unsigned long thread, tuple detail) except -1:
        # First what can let other threads in; then the rest in one go. Waiting for a list's own
        # lock would let them in too, so `copy` and `pack` read the lists inside this section.
        if thread != self.last_thread or not self.threads:
            self.last_thread_index = index_of_thread(self, thread)
            self.last_thread = thread
        event.thread = self.last_thread_index
        if label is not self.last_label:
            index = self.label_indexes.get(label)
            if index is None:
                index = self.label_indexes[label] = len(self.labels)
                self.labels.append(label)
            event.label = self.last_label_index = index
            self.last_label = label
        else:
            event.label = self.last_label_index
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
        with cython.critical_section(self):
            events = PyBytes_FromStringAndSize(<char*>self.events, self.size * sizeof(Event))
            labels, threads, details = self.labels[:], self.threads[:], self.details[:]
        return events, labels, threads, [plain(each) for each in details]

    def copy(self):
        cdef Buffer other = Buffer.__new__(Buffer)
        with cython.critical_section(self):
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


cdef uint32_t index_of_thread(Buffer buffer, ident) except? 0:
    index = buffer.thread_indexes.get(ident)
    if index is None:
        # threading.current_thread() is Python code, and knows only the calling thread.
        entry = ident, getattr(threading._active.get(ident), "_name", "thread")
        index = buffer.thread_indexes[ident] = len(buffer.threads)
        buffer.threads.append(entry)
    return index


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


cdef bytes parent_indexes(Buffer buffer):
    """A uint32 for each event: its parent's index, which is above its own, or 0."""
    cdef size_t slot, mask = 1
    cdef Py_ssize_t index
    while mask < <size_t>buffer.size * 2:
        mask = mask * 2 + 1
    cdef bytes found = bytes(buffer.size * 4 + 4), table = bytes(mask * 4 + 4)
    cdef uint32_t* parents = <uint32_t*><char*>found
    cdef uint32_t* by_id = <uint32_t*><char*>table  # a hash table of the later events
    for index in reversed(range(buffer.size)):
        if buffer.events[index].parent:
            slot = slot_of(buffer, by_id, mask, buffer.events[index].parent)
            parents[index] = by_id[slot]
        by_id[slot_of(buffer, by_id, mask, buffer.events[index].id)] = index
    return found


cdef inline size_t slot_of(Buffer buffer, uint32_t* by_id, size_t mask, uint32_t number) noexcept:
    cdef size_t slot = number & mask  # ids count up, so this mostly stays in the cache
    while by_id[slot] and buffer.events[by_id[slot]].id != number:
        slot = (slot + (number * 0x9E3779B97F4A7C15ULL >> 32 | 1)) & mask
    return slot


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
    """The fields of `CallTimes` in _timelines.py."""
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
        call.is_unfinished != 0, call.was_awaited != 0, call.had_callbacks != 0, far.batch_size,
    )


def merge(Buffer own not None, list operators, bint shapes, bint flops, bint modules, bint memory):
    """Return a new buffer with both kinds of event, and only the extras that were asked for.

    An operator is (name, start, end, thread, shapes, dtypes, flops, module, bytes allocated).
    Allocations come as entries without a name, which leave no event.

    Torch reports an operator with its thread and its times only, so parents are found by
    containment. Where the scopes of several coroutines contain an operator, it goes to the one
    that started or ended nearest to it.
    """
    cdef Buffer merged = Buffer.__new__(Buffer)
    cdef Py_ssize_t taken = 0
    cdef Event event
    # Ids of our own count up, so those just below the first are free.
    cdef uint32_t spare_id = lowest_id(own)
    cdef list allocations = []
    merged.threads, merged.labels = own.threads[:], own.labels[:]
    merged.thread_indexes = {entry[0]: at for at, entry in enumerate(own.threads)}
    merged.label_indexes = {label: at for at, label in enumerate(own.labels)}
    merged.last_thread = 0
    merged.details = own.details[:]
    merged.reserve(own.size + len(operators) + 1)
    for operator in sorted(operators, key=itemgetter(2)):
        name, start, end, thread, sizes, dtypes, count, module, allocated = operator
        if name is None and not memory:
            continue
        taken = copy_until(own, merged, taken, end)
        spare_id = spare_id - 1 or spare_id - 2
        event = Event(start, end, end - start, spare_id, 0, 0, 0, 0, FROM_TORCH | OPERATOR)
        detail = None
        if name is None:
            allocations.append((merged.size, allocated))
        elif shapes or flops or modules:
            detail = (
                None, None, sizes if shapes else None, dtypes if shapes else None,
                count if flops else 0, module if modules else None,
            ) + NO_DETAIL[6:]
        merged.append(&event, name or "", thread, detail)
    copy_until(own, merged, taken, 2 ** 63 - 1)
    parents = find_parents(merged)
    if allocations:
        add_allocations(merged, parents, allocations)
    return merged


cdef uint32_t lowest_id(Buffer buffer) noexcept:
    cdef Py_ssize_t index
    cdef uint32_t lowest = 0xFFFFFFFFU
    for index in range(buffer.size):
        lowest = min(lowest, buffer.events[index].id, buffer.events[index].parent or lowest)
    return lowest


cdef Py_ssize_t copy_until(Buffer source, Buffer target, Py_ssize_t at, int64_t end) noexcept:
    while at < source.size and source.events[at].end < end:
        target.events[target.size] = source.events[at]
        target.size += 1
        at += 1
    return at


cdef int64_t own_span(Buffer buffer, Event* event) except? -1:
    if not event.detail:
        return event.end - event.start
    return event.end - event.start - <int64_t>buffer.details[event.detail][D_PAUSED_NS]


cdef bint holds(Buffer buffer, Event* outer, Event* inner) except -1:
    if outer.start > inner.start:
        return False
    pauses = buffer.details[outer.detail][D_PAUSES] if outer.detail else None
    return pauses is None or bisect(pauses, inner.start) % 2 == 0


cdef list find_parents(Buffer buffer):
    """Go back in time, with each thread's unfinished events. Return each event's parent index."""
    cdef Event* events = buffer.events
    cdef list parents = [-1] * buffer.size
    cdef list open_on = [[] for _ in buffer.threads], unfinished
    cdef Py_ssize_t index, other, known, found
    cdef Event* event
    for index in reversed(range(buffer.size)):
        event = &events[index]
        if event.flags & IS_ASYNC:
            continue
        unfinished = open_on[event.thread]
        while unfinished and events[<Py_ssize_t>unfinished[-1]].start > event.end:
            unfinished.pop()
        known = found = -1
        if event.flags & FROM_TORCH:
            found = holder_of_operator(buffer, unfinished, event)
        else:
            # Our own parent stands, unless a scope of torch's lies between.
            for other in reversed(unfinished):
                if events[other].id == event.parent:
                    known = other
                    break
                if found < 0 and events[other].flags & FROM_TORCH:
                    found = other if events[other].start <= event.start else -1
            if known >= 0 and (found < 0 or events[found].start < events[known].start):
                found = known
        if found != known:
            event.parent = events[found].id
            events[found].self_ns -= own_span(buffer, event)
            if known >= 0:
                events[known].self_ns += own_span(buffer, event)
        parents[index] = found
        unfinished.append(index)
    for index in range(buffer.size):
        events[index].self_ns = max(0, events[index].self_ns)
    return parents


cdef Py_ssize_t holder_of_operator(Buffer buffer, list unfinished, Event* event) except -2:
    cdef Py_ssize_t index, best = -1
    cdef int64_t distance, nearest = 0
    cdef Event* outer
    cdef set passed = set()
    for index in reversed(unfinished):
        outer = &buffer.events[index]
        if not holds(buffer, outer, event):
            continue
        passed.add(outer.parent)
        if outer.id in passed:
            continue
        distance = min(event.start - outer.start, outer.end - event.end)
        if best < 0 or distance < nearest:
            best, nearest = index, distance
    return best


cdef int add_allocations(Buffer buffer, list parents, list allocations) except -1:
    """Add each allocation to the events around it, and take it out of the buffer."""
    cdef dict total = {}, direct = {}
    cdef Py_ssize_t index, kept = 0
    cdef set gone = set()
    for index, size in allocations:
        gone.add(index)
        index = parents[index]
        direct[index] = direct.get(index, 0) + size
        while index >= 0:
            total[index] = total.get(index, 0) + size
            index = parents[index]
    for index, size in total.items():
        detail = list(buffer.details[buffer.events[index].detail] or NO_DETAIL)
        detail[D_MEMORY], detail[D_SELF_MEMORY] = size, direct.get(index, 0)
        buffer.events[index].detail = len(buffer.details)
        buffer.details.append(tuple(detail))
    for index in range(buffer.size):
        if index not in gone:
            buffer.events[kept] = buffer.events[index]
            kept += 1
    buffer.size = kept
    return 0
