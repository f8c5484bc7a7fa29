"""A thread pool that cannot be deadlocked by waiting on futures.

A handler runs under one of `handler_limit` permits. A thread that blocks on a future returns its
permit, and another thread is started if there is work. A permit goes straight to a thread that
waits for one, so that no queued call can take it first.

The runtime lock guards all state: nothing between a test and its update runs Python code.
"""

cimport cython
from posix.time cimport clock_gettime, timespec

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport (
    SUCCEEDED,
    Future,
    Latch,
    PyContext_CopyCurrent,
    PyContext_Enter,
    PyContext_Exit,
    Step,
    free_abandoned,
    is_thread_of,
    run_steps,
    set_thread_scheduler,
)
from rpcfast._runtime.lock cimport call_unlocked
from rpcfast._runtime.tuning cimport (
    BLOCKED_LIMIT,
    BRIEF_US,
    CALLBACK_LIMIT,
    COMPUTING_STALLS,
    IDLE_MS,
    OUTER_BLOCKED_LIMIT,
    SYSTEM_LIMIT,
    SHORTEST_STALL_MS,
    SLOW_US,
    STALL_MS,
)

import _thread
import logging
import threading
import time
from collections import deque

from rpcfast._runtime.threads import OwnThread
from rpcfast.errors import CallCancelled, RpcError


cdef extern from *:
    "static _Thread_local void* this_thread;"
    void* this_thread

log = logging.getLogger("rpcfast")


cdef class TaskTiming:
    """Remembers whether a kind of task was slow, or brief, the last time."""


cdef class Task:
    cdef int run(self, Pool pool) except -1:
        return 0

    cdef int discard(self, object error) except -1:
        """The pool closed before this could run."""
        return 0

    cdef unsigned int deepest_waiter(self) noexcept:
        """The greatest depth among this and the calls that wait for it."""
        return self.depth


cdef class Assignment:
    """Work that a thread does in place of the pool's. See `pinning`."""

    cdef int serve(self) except -1:
        return 0

    cdef int sleep_on(self, Future future, Latch latch, double seconds) except -1:
        return 0

    cdef int wake(self) except -1:
        return 0


@cython.final
cdef class Spawned(Future):
    """The future of a function that runs on a pool."""

    cdef object function
    cdef tuple args
    cdef dict kwargs
    cdef object context

    def cancel(self):
        if self.function is None:
            return False
        self.function = self.args = self.kwargs = None
        return self.fail(CallCancelled("The function was cancelled before it started."))

    cdef int perform(self) except -1:
        function, args, kwargs, context = self.function, self.args, self.kwargs, self.context
        self.function = self.args = self.kwargs = self.context = None
        if function is None:
            return 0
        PyContext_Enter(context)
        try:
            value = call_unlocked(function, args, kwargs)
        except BaseException as error:
            self.fail(error)
        else:
            self.succeed(value)
        finally:
            PyContext_Exit(context)
        return 0


@cython.final
cdef class SpawnTask(Task):
    cdef Spawned spawned

    cdef int run(self, Pool pool) except -1:
        return self.spawned.perform()

    cdef int discard(self, object error) except -1:
        self.spawned.function = None
        self.spawned.fail(error)
        self.spawned.error(True)  # work that a shutdown cuts off is no news
        return 0


@cython.final
cdef class Callbacks(Task):
    cdef Step steps

    cdef int run(self, Pool pool) except -1:
        return run_steps(self.steps)

    cdef int discard(self, object error) except -1:
        # Futures further down a chain have waiters too.
        return run_steps(self.steps)


@cython.final
cdef class PoolThread:
    def __init__(self, Pool pool not None):
        self.pool, self.lane = pool, SYSTEM

    cdef double cpu_seconds(self) noexcept:
        """0 where the system does not tell."""
        cdef timespec used
        if not self.has_cpu_clock or clock_gettime(self.cpu_clock, &used) != 0:
            return 0
        return used.tv_sec + used.tv_nsec * 1e-9


cdef PoolThread current_pool_thread():
    return None if this_thread == NULL else <PoolThread>this_thread


@cython.final
cdef class Applicant(Latch):
    """A thread that waits for a permit."""

    cdef int lane
    cdef unsigned long long ticket
    cdef bint is_granted


cdef class Pool:
    def __init__(self, str name, int handler_limit):
        self.resuming, self.starting = deque(), deque()
        self.name = name
        self.handler_limit = handler_limit
        self.firsts = [None] * LANES
        self.lasts = [None] * LANES
        self.parked = []
        self.threads = {}
        self.assignments = set()

    def spawn(self, function, tuple args=(), dict kwargs=None):
        """Run a function in a copy of the current context, and return its future."""
        cdef SpawnTask task = SpawnTask.__new__(SpawnTask)
        cdef Spawned spawned = Spawned.__new__(Spawned)
        spawned.function, spawned.args, spawned.kwargs = function, args, kwargs or {}
        spawned.context = PyContext_CopyCurrent()
        task.spawned = spawned
        task.lane = CALLBACK
        self.submit(task)
        return spawned

    def busy(self):
        """Whether anything but handlers is queued or running."""
        return any(
            self.running[lane] > 0 or self.firsts[lane] is not None for lane in (SYSTEM, CALLBACK)
        )

    def runs_system_calls(self):
        """Whether a thread is at the library's own work, and does not wait on a future."""
        return self.running[SYSTEM] > 0

    cpdef bint is_own_thread(self) noexcept:
        return is_thread_of(self)

    def close(self, error, double patience):
        """Fail what is queued, and wait a while for the threads to end."""
        cdef Task task
        cdef Assignment assignment
        self.closed = True
        while self.parked:
            (<Latch>self.parked.pop()).open()
        for assignment in list(self.assignments):
            assignment.wake()
        self.grant_permits()
        for lane in range(LANES):
            while self.firsts[lane] is not None:
                task = self.firsts[lane]
                self.firsts[lane] = task.next
                task.next = None
                task.discard(error)
            self.lasts[lane] = None
        deadline = now() + patience
        for thread in list(self.threads):
            if thread is not threading.current_thread() and thread.ident is not None:
                thread.join(max(0, deadline - now()))

    cdef int enqueue(self, Task task) except -1:
        """Queue a task and wake nobody, as the calling thread will look at the queue."""
        if self.closed:
            return task.discard(RpcError("This worker has shut down."))
        self.tickets += 1
        self.queued += 1
        task.ticket = self.tickets
        if self.firsts[task.lane] is None:
            self.firsts[task.lane] = task
        else:
            (<Task>self.lasts[task.lane]).next = task
        self.lasts[task.lane] = task
        return 0

    cdef int submit(self, Task task) except -1:
        self.enqueue(task)
        if self.next_lane() >= 0:
            self.summon()
        return 0

    cdef int settle(self, Future future, object value, object error) except -1:
        """Complete a future now, and leave its callbacks to the pool."""
        cdef Step steps
        if error is None:
            steps = future.publish(SUCCEEDED, value)
        else:
            steps = future.publish_error(error)
        if steps is None:
            return 0
        cdef Callbacks task = Callbacks.__new__(Callbacks)
        task.steps = steps
        task.lane = CALLBACK
        return self.submit(task)

    cdef int next_lane(self) noexcept:
        """The lane whose first task may run and has waited longest, or -1."""
        cdef int lane, best = -1
        if not self.queued:
            return -1
        cdef bint handlers_full = self.free_permits() <= 0
        for lane in range(LANES):
            if self.firsts[lane] is None:
                continue
            if lane == SYSTEM:
                if self.running[SYSTEM] >= SYSTEM_LIMIT:
                    continue
            elif lane == CALLBACK:
                if self.running[CALLBACK] >= CALLBACK_LIMIT:
                    continue
            elif handlers_full or (lane == OUTER and self.blocked >= OUTER_BLOCKED_LIMIT):
                continue
            if best < 0 or (<Task>self.firsts[lane]).ticket < (<Task>self.firsts[best]).ticket:
                best = lane
        return best

    cdef int summon(self) except -1:
        """Make one more thread look for work now."""
        return self.add_thread()

    cdef int add_thread(self) except -1:
        if self.waking or self.closed:
            return 0
        self.waking += 1
        if self.parked:
            (<Latch>self.parked.pop()).open()
            return 0
        try:
            # Thread.start runs Python code and blocks, which our callers must not: they may be
            # half way through a message, on a thread that takes signals.
            _thread.start_new_thread(self._launch, ())
        except RuntimeError as error:
            self._report_no_thread(error)
        return 0

    def _launch(self):
        try:
            self.start_thread(PoolThread(self))
        except RuntimeError as error:
            self._report_no_thread(error)

    cdef int start_thread(self, PoolThread state) except -1:
        """It counts as `waking`. Raises RuntimeError if the system has no more threads."""
        thread = OwnThread(self.name, self._work, state)
        self.threads[thread] = state
        try:
            thread.start()
        except RuntimeError:
            del self.threads[thread]
            raise
        return 0

    def _report_no_thread(self, error):
        self.waking -= 1
        log.error("Work must wait, because no thread could be started: %s", error)

    cdef int before_task(self, Task task) except -1:
        if self.next_lane() >= 0:
            self.summon()
        return 0

    cdef bint attend(self) except -1:
        """Take up a duty other than running tasks. False if there is none."""
        return False

    cdef int take_over_reading(self) except -1:
        """Read messages in place of another pool thread, until there is a task or a summons."""
        return 0

    cdef int will_block(self) except -1:
        if self.blocked >= BLOCKED_LIMIT:
            raise RpcError(
                f"Calls are nested too deeply: {self.blocked} threads of this worker already wait "
                "on futures. Use async_execution or async def, which hold no thread."
            )
        cdef PoolThread thread = <PoolThread>this_thread
        self.blocked += 1
        thread.is_waiting = True
        self.leave_lane(thread.lane)
        if self.next_lane() >= 0:
            self.summon()
        return 0

    cdef int sleep_on(self, Future future, Latch latch, double seconds) except -1:
        cdef Assignment assignment = (<PoolThread>this_thread).assignment
        if assignment is None:
            return latch.pass_through(seconds)
        return assignment.sleep_on(future, latch, seconds)

    cdef int did_block(self) except -1:
        cdef PoolThread thread = <PoolThread>this_thread
        if thread.lane <= NESTED and self.free_permits() <= 0:
            self.permit_to_resume(thread.lane)
        else:
            self.running[thread.lane] += 1
        thread.is_waiting = False
        self.blocked -= 1
        return 0

    cdef int free_permits(self) noexcept:
        return self.handler_limit - self.running[OUTER] - self.running[NESTED]

    cdef int permit_to_resume(self, int lane) except -1:
        """Wait ahead of all new calls, but not for handlers that make no progress."""
        cdef Applicant applicant = Applicant.__new__(Applicant)
        applicant.lane = lane
        self.resuming.append(applicant)
        self.permit_waiters += 1
        self.grant_permits()
        while not applicant.is_granted:
            if self.resuming[0] is not applicant:
                applicant.pass_through(3600)
            elif has_stalled(self, applicant):
                self.stall_seconds = max(self.stall_seconds / 2, SHORTEST_STALL_MS * 1e-3)
                self.stalled_at = now()
                grant_first(self, self.resuming)
        return 0

    cdef int permit_to_start(self, int lane, unsigned long long ticket) except -1:
        """For a thread that has a task of its own."""
        if not self.permit_waiters and self.free_permits() > 1:
            self.running[lane] += 1
            return 0
        cdef Applicant applicant = Applicant.__new__(Applicant)
        applicant.lane, applicant.ticket = lane, ticket
        self.starting.append(applicant)
        self.permit_waiters += 1
        self.grant_permits()
        while not applicant.is_granted:
            applicant.pass_through(3600)
        return 0

    cdef int grant_permits(self) except -1:
        """Call it whenever a permit has been returned and someone waits."""
        while self.permit_waiters and (self.closed or self.free_permits() > 0):
            if self.resuming:
                self.stalled_at = 0
                grant_first(self, self.resuming)
            elif self.closed or self.is_next_to_start((<Applicant>self.starting[0]).ticket):
                grant_first(self, self.starting)
            else:
                break
        return 0

    cdef bint is_next_to_start(self, unsigned long long ticket) except -1:
        """The last permit goes to the older task, so that pinned threads starve nobody."""
        cdef Task outer = self.firsts[OUTER], nested = self.firsts[NESTED]
        if self.free_permits() > 1:
            return True
        if nested is not None and nested.ticket < ticket:
            return False
        return outer is None or outer.ticket > ticket or self.blocked >= OUTER_BLOCKED_LIMIT

    cdef double handlers_cpu_seconds(self) except -1:
        cdef PoolThread thread
        cdef double total = 0
        for thread in list(self.threads.values()):
            if thread.lane <= NESTED and not thread.is_waiting:
                total += thread.cpu_seconds()
        return total

    cdef int leave_lane(self, int lane) except -1:
        self.running[lane] -= 1
        return self.grant_permits() if self.permit_waiters else 0

    cdef int run_first(self, PoolThread thread, int lane) except -1:
        cdef Task task = <Task>self.firsts[lane]
        cdef TaskTiming timing = task.timing
        cdef double start = now(), took
        self.firsts[lane] = task.next
        if task.next is None:
            self.lasts[lane] = None
        task.next = None
        thread.lane, thread.depth = lane, task.depth
        self.queued -= 1
        self.running[lane] += 1
        try:
            try:
                self.before_task(task)
            finally:
                task.run(self)
        except BaseException:
            log.exception("A task of the thread pool failed")
        finally:
            # Its arguments may have finalizers that block, so they go while it still counts.
            task = None
            thread.lane = SYSTEM  # a finalizer that waits between tasks needs no permit
            self.leave_lane(lane)
            if timing is not None:
                took = now() - start
                timing.slow, timing.brief = took > SLOW_US * 1e-6, took < BRIEF_US * 1e-6
        return 0

    def _work(self, PoolThread thread):
        global this_thread
        cdef Latch latch = Latch.__new__(Latch)
        cdef int lane
        this_thread = <void*>thread
        set_thread_scheduler(self)
        if hasattr(time, "pthread_getcpuclockid"):
            thread.cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
            thread.has_cpu_clock = True
        self.waking -= 1
        try:
            while thread.assignment is not None or not self.closed:
                if thread.assignment is not None:
                    thread.assignment.serve()
                elif (lane := self.next_lane()) >= 0:
                    self.run_first(thread, lane)
                elif not self.attend():
                    self.parked.append(latch)
                    if not latch.pass_through(IDLE_MS * 1e-3):
                        self.parked.remove(latch)
                        break
                    self.waking -= 1
                free_abandoned()
        finally:
            set_thread_scheduler(None)
            this_thread = NULL
            self.threads.pop(threading.current_thread(), None)


cdef int grant_first(Pool pool, object queue) except -1:
    cdef Applicant applicant = queue.popleft()
    pool.permit_waiters -= 1
    pool.running[applicant.lane] += 1
    applicant.is_granted = True
    applicant.open()
    if queue is pool.resuming and queue:
        (<Applicant>queue[0]).open()  # the first in line is the one that looks for a stall
    return 0


cdef bint has_stalled(Pool pool, Applicant first) except -1:
    """Wait, and say whether the running handlers neither ended, nor waited, nor computed."""
    cdef double used
    cdef int _period
    if not pool.stalled_at or now() - pool.stalled_at > 2 * STALL_MS * 1e-3:
        pool.stall_seconds = STALL_MS * 1e-3
    cdef double period = pool.stall_seconds
    for _period in range(COMPUTING_STALLS):
        if first.pass_through(0.9 * period):
            return False
        used = pool.handlers_cpu_seconds()
        if first.pass_through(0.1 * period):
            return False
        if pool.handlers_cpu_seconds() - used < 0.02 * period:
            break
    return not first.is_granted
