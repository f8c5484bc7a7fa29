"""Who may use an object next, and on which thread. The GIL guards all state.

A `one_at_a_time` object is *pinned* to the pool thread that built it, which from then on serves
only such objects. Once the pool has its limit of pinned threads, a call that is known to build one
is first moved to a thread that is pinned already.
"""

cimport cython

from rpcfast._runtime.thread_pool cimport CALLBACK, Task, current_pool_thread
from rpcfast._runtime.tuning cimport PINNED_OVERSHOOT
from rpcfast._rpc.tuning cimport KNOWN_FACTORIES

from collections import OrderedDict
from functools import partial
from weakref import WeakValueDictionary


cdef extern from "Python.h":
    # Unlike hasattr on a type, this makes no exception for a name that is missing.
    void* type_attribute "_PyType_Lookup"(type kind, object name)

SERIAL_MARK = "_rpcfast_one_at_a_time"

cdef str serial_mark = SERIAL_MARK
cdef object pins = WeakValueDictionary()  # by the id of the object, which may have several RRefs
cdef set factories = set()


cdef class Turns:
    """One call at a time holds the turn. The others wait in order, each with a `resume()`."""

    cdef bint take_turn(self, holder, waiter) except -1:
        if self.holder is not None and self.queue is None:
            queue = OrderedDict()  # allocating can switch threads, so the tests come after it
            if self.queue is None:
                self.queue = queue
        if self.holder is None or self.holder is holder:
            self.holder = holder
            return True
        self.queue[holder] = waiter
        return False

    cdef object pass_turn(self, holder):
        """Give up the turn, or leave the queue. Returns the waiter to resume, if any."""
        if not self.queue:
            if self.holder is holder:
                self.holder = None
            return None
        if self.holder is not holder:
            self.queue.pop(holder, None)
            return None
        # Making the iterator can switch threads, but the turn is ours until after that.
        self.holder = next(iter(self.queue), None)
        return self.queue.pop(self.holder, None)

    cdef int leave(self, holder) except -1:
        if (waiter := self.pass_turn(holder)) is not None:
            waiter.resume()
        return 0

    cdef str obstacle(self):
        """What those in the queue wait for, in words."""
        if self.pin is None:
            return "an earlier call"
        return f"the one_at_a_time object {type(self.pin.value).__name__}"


@cython.final
cdef class Pin:
    """Keeps an object on one thread, and in the end lets go of it there."""

    def __del__(self):
        if self.thread is not None:
            value, self.value = [self.value], None
            unpin(self.thread, value)

    cdef PoolThread thread_in(self, Pool pool):
        """An object that no handler thread built gets its thread at its first call."""
        if self.thread is None:
            thread = pool.thread_to_pin()
            if thread is not None:
                thread.pin()
                self.thread = thread
        return self.thread

    def is_on_busy_thread(self):
        """Whether tasks wait for its thread, which does not look for any."""
        return self.thread is not None and bool(self.thread.tasks) and not self.thread.is_waiting

    def move(self):
        """Let the next call choose another thread."""
        cdef PoolThread thread = self.thread
        self.thread = None
        unpin(thread, [])
        thread.return_tasks()


@cython.final
cdef class Unpin(Task):
    cdef PoolThread thread
    cdef list values

    cdef int run(self, Pool pool) except -1:
        self.values.clear()
        self.thread.pins -= 1
        return 0


cdef int unpin(PoolThread thread, list values) except -1:
    cdef Unpin task = Unpin.__new__(Unpin)
    task.thread, task.values, task.lane = thread, values, CALLBACK
    return thread.submit(task)


cdef bint is_one_at_a_time(object kind) except -1:
    return type_attribute(<type>kind, serial_mark) != NULL


cdef Pin pin_for(object value, Pool pool, object builder):
    """`builder` is the function or the method name of the call that this thread runs, or None."""
    cdef PoolThread thread = current_pool_thread()
    cdef Pin fresh = Pin.__new__(Pin)
    fresh.value = value
    cdef Pin pin = pins.setdefault(id(value), fresh)
    if pin is not fresh or builder is None or thread is None or thread.pool is not pool:
        return pin
    if len(factories) >= KNOWN_FACTORIES:
        factories.clear()
    factories.add(identify(builder))
    if thread.is_pinned or len(pool.pinned_threads) < PINNED_OVERSHOOT * pool.pinned_limit:
        thread.pin()
        pin.thread = thread
    return pin


cdef bint builds_pinned(object builder) except -1:
    if isinstance(builder, type) and is_one_at_a_time(builder):
        return True
    return identify(builder) in factories


cdef object identify(object function):
    """The same for each copy of a function that travels by value."""
    if type(function) is str:
        return function
    while type(function) is partial:
        function = function.func
    code = getattr(function, "__code__", None)
    if code is not None:
        return code.co_filename, code.co_firstlineno, function.__qualname__
    kind = function if isinstance(function, type) else type(function)
    return kind.__module__, 0, getattr(function, "__qualname__", kind.__qualname__)
