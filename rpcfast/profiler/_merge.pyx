"""Weaves torch's operators into a buffer of our own events.

Torch reports an operator with its thread and its times only, so parents are found by containment.
Where the scopes of several coroutines contain an operator, it goes to the one that started or
ended nearest to it.
"""

from libc.stdint cimport int64_t, uint32_t

from rpcfast._observe.observer cimport OPERATOR
from rpcfast.profiler._buffer cimport (
    Buffer,
    D_MEMORY,
    D_PAUSED_NS,
    D_PAUSES,
    D_SELF_MEMORY,
    Event,
    FROM_TORCH,
    IS_ASYNC,
)

from bisect import bisect
from operator import itemgetter

cdef tuple NO_DETAIL = (None, None, None, None, 0, None, 0, 0, 0, None, None, None, None)


def merge(Buffer own not None, list operators, bint shapes, bint flops, bint modules, bint memory):
    """Return a new buffer with both kinds of event, and only the extras that were asked for.

    An operator is (name, start, end, thread, shapes, dtypes, flops, module, bytes allocated).
    Allocations come as entries without a name, which leave no event.
    """
    cdef Buffer woven = Buffer.__new__(Buffer)
    cdef Py_ssize_t taken = 0
    cdef Event event
    # Ids of our own count up, so those just below the first are free.
    cdef uint32_t spare_id = lowest_id(own)
    cdef list allocations = []
    woven.threads, woven.labels = own.threads[:], own.labels[:]
    woven.thread_places = {entry[0]: place for place, entry in enumerate(own.threads)}
    woven.label_places = {label: place for place, label in enumerate(own.labels)}
    woven.last_thread = 0
    woven.details = own.details[:]
    woven.reserve(own.size + len(operators) + 1)
    for operator in sorted(operators, key=itemgetter(2)):
        name, start, end, thread, sizes, dtypes, count, module, allocated = operator
        if name is None and not memory:
            continue
        taken = copy_until(own, woven, taken, end)
        spare_id = spare_id - 1 or spare_id - 2
        event = Event(start, end, end - start, spare_id, 0, 0, 0, 0, FROM_TORCH | OPERATOR)
        detail = None
        if name is None:
            allocations.append((woven.size, allocated))
        elif shapes or flops or modules:
            detail = (
                None, None, sizes if shapes else None, dtypes if shapes else None,
                count if flops else 0, module if modules else None,
            ) + NO_DETAIL[6:]
        woven.append(&event, name or "", thread, detail)
    copy_until(own, woven, taken, 2 ** 63 - 1)
    parents = find_parents(woven)
    if allocations:
        charge(woven, parents, allocations)
    return woven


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


cdef int charge(Buffer buffer, list parents, list allocations) except -1:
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
