"""An RRef's value at its owner, and the table in which requests find it. The GIL guards both."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.weakref cimport PyWeakref_GET_OBJECT, PyWeakref_NewRef

from rpcfast._runtime.future cimport PENDING
from rpcfast._rpc.turns cimport is_one_at_a_time, pin_for

import traceback

from rpcfast._torch.lazy_codec import finish_device_work

cdef object CREATION = object()


@cython.final
cdef class Slot(Turns):
    """The value's creation has the first turn, so requests that had to wait still start in order.

    A request keeps the turn until it starts or, on a `one_at_a_time` object, until its reply.
    """

    cpdef object settle(self, value, error, CallInfo call=None):
        """The first outcome stands. `call` is the one that made the value."""
        if error is None:
            try:
                finish_device_work()
                if is_one_at_a_time(type(value)):
                    pin = pin_for(value, self.pool, builder_of(call))
                    if self.future.state == PENDING:
                        self.pin = pin
            except Exception as problem:
                error = problem
        if error is None:
            if call is not None:
                self.maker = call.name()
            first = self.future.succeed(value)
        else:
            traceback.clear_frames(error.__traceback__)  # or it would keep the arguments alive
            first = self.future.fail(error)
            self.future.error(True)  # it is raised at each use, so it need not be logged too
        self.creator = None
        if first:
            self.leave(CREATION)

    cdef str obstacle(self):
        return "its RRef's value" if self.holder is CREATION else Turns.obstacle(self)

    @property
    def pinning(self):
        """The Pin of a `one_at_a_time` value, or None."""
        return self.pin


cdef object builder_of(CallInfo call):
    if call is None or call.thread != <unsigned long>PyThread_get_thread_ident():
        return None
    return call.label if call.function is None else call.function


@cython.final
@cython.no_gc
cdef class Entry:
    """Only its slot refers to it, and so it takes the slot's name out of the table."""

    cdef dict entries
    cdef object ref
    cdef object weak

    def __dealloc__(self):
        if self.weak is not None and self.entries.get(self.ref) is self.weak:
            del self.entries[self.ref]


cdef inline Slot alive(weak):
    return None if weak is None else <Slot><object>PyWeakref_GET_OBJECT(weak)


@cython.final
cdef class SlotTable:
    """A slot lives while the ledger keeps it, or an RRef or a request here refers to it."""

    def __init__(self, Pool pool not None):
        self.pool, self.entries = pool, {}

    def __len__(self):
        return len(self.entries)

    cpdef Slot get(self, ref, bint claim=False):
        """Requests for a value can arrive before the one that creates it, which claims it."""
        cdef Slot fresh, slot = alive(self.entries.get(ref))
        cdef Entry entry
        if slot is None:
            fresh, entry = Slot.__new__(Slot), Entry.__new__(Entry)
            fresh.future, fresh.holder = Future.__new__(Future), CREATION
            fresh.pool, fresh.entry = self.pool, entry
            entry.entries, entry.ref, entry.weak = self.entries, ref, PyWeakref_NewRef(fresh, None)
            slot = alive(self.entries.get(ref))  # allocating can switch threads
            if slot is None:
                slot = fresh
                self.entries[ref] = entry.weak
        slot.is_claimed |= claim
        return slot

    def items(self):
        found = [(ref, alive(weak)) for ref, weak in self.entries.copy().items()]
        return [item for item in found if item[1] is not None]
