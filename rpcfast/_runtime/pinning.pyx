"""Keeps an object or a generator on one thread, and says who may use an object next.

A pool thread that builds a `one_at_a_time` object, or starts a plain generator, is *pinned*: it
runs only the tasks of what was built on it, until all of that is gone. The runtime lock guards all
state.
"""

cimport cython

from rpcfast._runtime.future cimport Future, free_abandoned, longest_sleep
from rpcfast._runtime.thread_pool cimport CALLBACK, NESTED, SYSTEM, current_pool_thread
from rpcfast._runtime.tuning cimport PINNED_LIMIT, UNPINNED_THREADS, UNRELATED_NESTING

import logging
import threading
import weakref
from collections import OrderedDict, deque

from rpcfast.errors import RpcError


cdef extern from "Python.h":
    # Unlike hasattr on a type, this makes no exception for a name that is missing.
    void* type_attribute "_PyType_Lookup"(type kind, object name)

SERIAL_MARK = "_rpcfast_one_at_a_time"

log = logging.getLogger("rpcfast")
cdef str serial_mark = SERIAL_MARK
cdef object turns_by_id = weakref.WeakValueDictionary()  # an object may have several RRefs
cdef object turns_lock = threading.RLock()


@cython.final
cdef class PinnedThread(Assignment):
    cdef int unpin(self) except -1:
        self.pins -= 1
        return self.wake()

    cdef int submit(self, Task task) except -1:
        # While it lasts, the thread discards its own tasks, since that may close a generator.
        if self.thread is None:
            return task.discard(RpcError("This worker has shut down."))
        self.pool.tickets += 1
        task.ticket = self.pool.tickets
        self.tasks.append(task)
        return self.wake()

    cdef int wake(self) except -1:
        if self.latch is not None:
            self.latch.open()
        elif self.is_reading:
            self.pool.summon()  # which ends the reading
        return 0

    cdef bint is_current(self) noexcept:
        return self.thread is not None and self.thread is current_pool_thread()

    cdef bint is_free(self) except -1:
        return self.thread is not None and self.thread.lane == SYSTEM and not self.tasks

    cdef int serve(self) except -1:
        """Run this thread's own tasks, until nothing is pinned to it.

        During a run of calls to its objects it also reads the messages, which saves a wake-up each.
        Otherwise it needs *relief*: another thread must do what this one would have done next.
        """
        cdef Pool pool = self.pool
        cdef Latch latch = Latch.__new__(Latch)
        cdef bint is_in_a_run = False, needs_relief = True
        cdef int lane
        while (self.pins or self.tasks) and not pool.closed:
            self.is_building = False
            lane = pool.next_lane()
            if self.tasks:
                is_in_a_run = (<Task>self.tasks[0]).home is self
                if is_in_a_run and needs_relief and lane < 0:
                    pool.before_task(self.tasks[0])
                elif needs_relief or lane >= 0:
                    needs_relief = False
                    pool.summon()
                self.run([self.tasks.popleft()])
            elif lane >= 0 and (<Task>pool.firsts[lane]).home is self:
                is_in_a_run = needs_relief = True
                pool.run_first(self.thread, lane)
            elif is_in_a_run and lane < 0:
                is_in_a_run, needs_relief, self.is_reading = False, True, True
                try:
                    pool.take_over_reading()
                finally:
                    self.is_reading = False
            else:
                if needs_relief or lane >= 0:
                    pool.summon()
                is_in_a_run, needs_relief, self.latch = False, False, latch
                if self.pins and not self.tasks and not pool.closed:
                    latch.pass_through(longest_sleep())
                self.latch = None
                free_abandoned()
        while self.tasks:
            (<Task>self.tasks.popleft()).discard(RpcError("This worker has shut down."))
        return end_assignment(self)

    cdef int sleep_on(self, Future future, Latch latch, double seconds) except -1:
        """Run the tasks that the future may depend on.

        A method that waits for a call can depend only on deeper calls. Any other would run inside
        the wait for no reason, and deadlock if it wanted a lock that the method holds.
        """
        cdef bint takes_any = self.is_building or future.poller is None
        cdef Py_ssize_t index = 0
        cdef Task task
        takes_any &= self.thread.nesting < UNRELATED_NESTING
        for task in self.tasks:
            if takes_any or task.deepest_waiter() > self.thread.depth:
                del self.tasks[index]
                only_task, task = [task], None
                self.run(only_task)
                return self.pool.summon() if self.pool.next_lane() >= 0 else 0
            index += 1
        self.latch = latch
        latch.pass_through(seconds)
        self.latch = None
        return 0

    cdef int run(self, list only_task) except -1:
        """The task comes in a list, so that the caller keeps no reference to it."""
        cdef PoolThread thread = self.thread
        cdef Task task = only_task.pop()
        cdef int outer_lane = thread.lane, lane = task.lane
        cdef unsigned int outer_depth = thread.depth
        cdef bint is_nested = thread.is_waiting, was_building = self.is_building
        thread.lane, thread.depth = lane, task.depth
        if lane <= NESTED:
            thread.is_waiting = True
            self.pool.permit_to_start(lane, task.ticket)
        else:
            self.pool.running[lane] += 1
        thread.nesting += is_nested
        thread.is_waiting = self.is_building = False
        try:
            task.run(self.pool)
        except BaseException:
            log.exception("A task of the thread pool failed")
        finally:
            task = None
            thread.nesting -= is_nested
            thread.lane, thread.depth, thread.is_waiting = outer_lane, outer_depth, is_nested
            self.is_building = was_building
            self.pool.leave_lane(lane)
        return 0


cdef PinnedThread pin_thread(Pool pool):
    """Pin this thread if it is the pool's, and otherwise a new one. Each pin needs an `unpin`."""
    cdef PoolThread thread = current_pool_thread()
    cdef bint is_new = thread is None or thread.pool is not pool
    cdef PinnedThread pinned
    if not is_new and thread.assignment is not None:
        pinned = thread.assignment
        pinned.pins += 1
        return pinned
    pinned = PinnedThread.__new__(PinnedThread)
    pinned.pool, pinned.pins, pinned.tasks = pool, 1, deque()
    pinned.thread = PoolThread(pool) if is_new else thread
    if len(pool.assignments) >= PINNED_LIMIT:
        raise no_thread_error(f"this worker has its limit of {<int>PINNED_LIMIT:,}")
    pinned.thread.assignment = pinned
    pool.assignments.add(pinned)
    try:
        while len(pool.threads) + is_new - len(pool.assignments) < UNPINNED_THREADS:
            start_now(pool, PoolThread(pool))
        if is_new:
            start_now(pool, pinned.thread)
    except RuntimeError as error:
        end_assignment(pinned)
        raise no_thread_error("the system has no more") from error
    return pinned


cdef int start_now(Pool pool, PoolThread thread) except -1:
    pool.waking += 1
    try:
        return pool.start_thread(thread)
    except RuntimeError:
        pool.waking -= 1
        raise


cdef int end_assignment(PinnedThread pinned) except -1:
    pinned.thread.assignment = None
    pinned.thread = None
    pinned.pool.assignments.discard(pinned)
    return 0


cdef object no_thread_error(str reason):
    return RpcError(
        f"A one_at_a_time object or a plain generator's stream needs a thread, and {reason}. "
        "Drop some of them, or spread them over more workers."
    )


cdef class Turns:
    """One call at a time holds the turn. The others wait in order, each with a `resume()`."""

    cdef bint take_turn(self, holder, Task waiter) except -1:
        if self.holder is not None and self.queue is None:
            queue = OrderedDict()  # allocating can switch threads, so the tests come after it
            if self.queue is None:
                self.queue = queue
        if self.holder is None or self.holder is holder:
            self.holder = holder
            return True
        self.deepest = max(self.deepest if self.queue else 0, waiter.depth)
        self.queue[holder] = waiter
        if self.thread is not None and self.thread.latch is not None:
            self.thread.latch.open()  # a wait there may now depend on the holder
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
        return "an earlier call"


@cython.final
cdef class ObjectTurns(Turns):
    """Those of a `one_at_a_time` object, whose thread stays pinned for as long as this exists."""

    cdef str kind
    cdef object __weakref__

    def __del__(self):
        if self.thread is not None:
            self.thread.unpin()

    cdef str obstacle(self):
        return f"the one_at_a_time object {self.kind}"


@cython.final
cdef class PinnedValue:
    """Holds an object for an RRef, and in the end lets go of it on its thread."""

    def __del__(self):
        cdef Release task = Release.__new__(Release)
        task.held, task.lane = [self.turns, self.value], CALLBACK
        self.value = None
        self.turns.thread.submit(task)


@cython.final
cdef class Release(Task):
    cdef list held

    cdef int run(self, Pool pool) except -1:
        while self.held:
            self.held.pop()
        return 0


cdef PinnedValue pin_if_marked(object value, Pool pool):
    """None unless it is `one_at_a_time`. It stays on the thread that first made it an RRef's."""
    if type_attribute(type(value), serial_mark) == NULL:
        return None
    cdef ObjectTurns fresh, turns = turns_by_id.get(key := (id(value), id(pool)))
    if turns is None:
        fresh = ObjectTurns.__new__(ObjectTurns)
        fresh.kind, fresh.queue = type(value).__name__, OrderedDict()
        fresh.thread = pin_thread(pool)
        fresh.thread.is_building |= fresh.thread.is_current()
        with turns_lock:
            turns = turns_by_id.setdefault(key, fresh)
        if type(value).__weakrefoffset__:  # it may outlive its RRefs, and be given another
            weakref.finalize(value, id, turns).atexit = False
    cdef PinnedValue pinned = PinnedValue.__new__(PinnedValue)
    pinned.value, pinned.turns = value, turns
    return pinned
