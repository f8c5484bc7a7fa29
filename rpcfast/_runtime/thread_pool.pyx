"""A thread pool that cannot be deadlocked by waiting on futures.

A thread that blocks on a future returns its permit, and another is started if there is work.
A thread to which objects are *pinned* runs only their tasks.

All state is guarded by the GIL: nothing between a test and its update runs Python code.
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
    is_thread_of,
    run_steps,
    set_thread_scheduler,
)
from rpcfast._runtime.tuning cimport (
    BLOCKED_LIMIT,
    BRIEF_US,
    CALLBACK_LIMIT,
    FEWEST_PINNED_THREADS,
    IDLE_MS,
    OUTER_BLOCKED_LIMIT,
    SERVICE_LIMIT,
    SLOW_US,
    UNRELATED_DELAY_MS,
    UNRELATED_NESTING,
)

import _thread
import logging
import threading
import time
from collections import deque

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


@cython.final
cdef class Job(Future):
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
            value = function(*args, **kwargs)
        except BaseException as error:
            self.fail(error)
        else:
            self.succeed(value)
        finally:
            PyContext_Exit(context)
        return 0


@cython.final
cdef class JobTask(Task):
    cdef Job job

    cdef int run(self, Pool pool) except -1:
        return self.job.perform()

    cdef int discard(self, object error) except -1:
        self.job.function = None
        self.job.fail(error)
        self.job.error(True)  # work that a shutdown cuts off is no news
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
    """`latch` is what the thread sleeps on, whenever a task of its own could wake it."""

    def __init__(self, Pool pool not None):
        self.pool, self.lane = pool, SERVICE
        self.tasks = deque()

    cdef int pin(self) except -1:
        """For this thread, or one that is pinned. Only a task of its own may take a pin away."""
        self.pins += 1
        if not self.is_pinned:
            self.is_pinned = True
            self.pool.pinned_threads.append(self)
        return 0

    cdef int submit(self, Task task) except -1:
        if self.pool.closed:
            return task.discard(RpcError("This worker has shut down."))
        self.pool.tickets += 1
        task.ticket = self.pool.tickets
        self.tasks.append(task)
        if self.latch is not None:
            self.latch.open()
        elif self.is_reading:
            self.pool.summon()  # which ends the reading
        return 0

    cdef bint is_free(self) except -1:
        return self.lane == SERVICE and not self.tasks

    cdef int return_tasks(self) except -1:
        """Give the queued handlers back to the pool. Each then looks for its thread again."""
        cdef Task task
        for _ in range(len(self.tasks)):
            task = self.tasks.popleft()
            if task.lane <= NESTED:
                self.pool.submit(task)
            else:
                self.tasks.append(task)
        return 0


cdef PoolThread current_pool_thread():
    return None if this_thread == NULL else <PoolThread>this_thread


cdef class Pool:
    def __init__(self, str name, int handler_limit):
        self.name = name
        self.handler_limit = handler_limit
        self.firsts = [None] * LANES
        self.lasts = [None] * LANES
        self.parked = []
        self.threads = {}
        self.pinned_threads = []
        self.pinned_limit = max(FEWEST_PINNED_THREADS, 2 * handler_limit)

    def spawn(self, function, tuple args=(), dict kwargs=None):
        """Run a function in a copy of the current context, and return its future."""
        cdef JobTask task = JobTask.__new__(JobTask)
        cdef Job job = Job.__new__(Job)
        job.function, job.args, job.kwargs = function, args, kwargs or {}
        job.context = PyContext_CopyCurrent()
        task.job = job
        task.lane = CALLBACK
        self.submit(task)
        return job

    def busy(self):
        """Whether anything but handlers is queued or running."""
        return any(
            self.running[lane] > 0 or self.firsts[lane] is not None for lane in (SERVICE, CALLBACK)
        )

    def runs_system_calls(self):
        """Whether a thread is at the library's own work, and does not wait on a future."""
        return self.running[SERVICE] > 0

    cpdef bint is_own_thread(self) noexcept:
        return is_thread_of(self)

    def close(self, error, double patience):
        """Fail what is queued, and wait a while for the threads to end."""
        cdef Task task
        cdef PoolThread pinned
        self.closed = True
        while self.parked:
            (<Latch>self.parked.pop()).open()
        for pinned in self.pinned_threads:
            if pinned.latch is not None:
                pinned.latch.open()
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
            if lane == SERVICE:
                if self.running[SERVICE] >= SERVICE_LIMIT:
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
        state = PoolThread(self)
        thread = threading.Thread(target=self._work, args=(state,), name=self.name, daemon=True)
        self.threads[thread] = state
        try:
            thread.start()
        except RuntimeError as error:
            del self.threads[thread]
            self._report_no_thread(error)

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
        leave_lane(self, thread.lane)
        if self.next_lane() >= 0:
            self.summon()
        return 0

    cdef int sleep_on(self, Latch latch, double seconds, double waited) except -1:
        """A pinned thread runs its tasks meanwhile, since the future may depend on one."""
        cdef PoolThread thread = <PoolThread>this_thread
        cdef double delay = UNRELATED_DELAY_MS * 1e-3 - waited
        cdef Task task = None
        if thread.tasks:
            task = take_nested(thread, delay <= 0 and thread.nesting < UNRELATED_NESTING)
        if task is not None:
            only_task, task = [task], None
            return run_pinned(thread, only_task)
        thread.latch = latch
        latch.pass_through(min(seconds, delay) if thread.tasks and delay > 0 else seconds)
        thread.latch = None
        return 0

    cdef int did_block(self) except -1:
        cdef PoolThread thread = <PoolThread>this_thread
        if thread.lane <= NESTED and self.free_permits() <= 0:
            self.permit_to_resume(thread.lane)
        else:
            self.running[thread.lane] += 1
        thread.is_waiting = False
        self.blocked -= 1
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
        cdef timespec used
        cdef double total = 0
        for thread in list(self.threads.values()):
            if thread.lane <= NESTED and not thread.is_waiting and thread.has_cpu_clock:
                if clock_gettime(thread.cpu_clock, &used) == 0:
                    total += used.tv_sec + used.tv_nsec * 1e-9
        return total

    cdef PoolThread thread_to_pin(self):
        """The current thread if it may be pinned, or else the best of those that are."""
        cdef PoolThread thread, best = current_pool_thread()
        if best is not None and best.pool is self:
            if best.is_pinned or len(self.pinned_threads) < self.pinned_limit:
                return best
        best = None
        for thread in self.pinned_threads:
            if best is None or thread.is_free() > best.is_free():
                best = thread
            elif thread.is_free() == best.is_free() and thread.pins < best.pins:
                best = thread
        return best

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
            while not self.closed:
                if thread.is_pinned:
                    serve_pins(thread)
                elif (lane := self.next_lane()) >= 0:
                    run_first(self, thread, lane)
                elif not self.attend():
                    self.parked.append(latch)
                    if not latch.pass_through(IDLE_MS * 1e-3):
                        self.parked.remove(latch)
                        break
                    self.waking -= 1
            while thread.tasks:
                (<Task>thread.tasks.popleft()).discard(RpcError("This worker has shut down."))
        finally:
            set_thread_scheduler(None)
            this_thread = NULL
            self.threads.pop(threading.current_thread(), None)


cdef inline int leave_lane(Pool pool, int lane) except -1:
    pool.running[lane] -= 1
    return pool.grant_permits() if pool.permit_waiters else 0


cdef int run_first(Pool pool, PoolThread thread, int lane) except -1:
    cdef Task task = <Task>pool.firsts[lane]
    cdef TaskTiming timing = task.timing
    cdef double start = now(), took
    pool.firsts[lane] = task.next
    if task.next is None:
        pool.lasts[lane] = None
    task.next = None
    thread.lane, thread.depth = lane, task.depth
    pool.queued -= 1
    pool.running[lane] += 1
    try:
        try:
            pool.before_task(task)
        finally:
            task.run(pool)
    except BaseException:
        log.exception("A task of the thread pool failed")
    finally:
        # Its arguments may have finalizers that block, so they go while it still counts.
        task = None
        thread.lane = SERVICE  # a finalizer that waits between tasks needs no permit
        leave_lane(pool, lane)
        if timing is not None:
            took = now() - start
            timing.slow, timing.brief = took > SLOW_US * 1e-6, took < BRIEF_US * 1e-6
    return 0


cdef int serve_pins(PoolThread thread) except -1:
    """Run only this thread's own tasks, until nothing is pinned to it.

    During a run of calls to its objects it also reads the messages, which saves a wake-up each.
    """
    cdef Pool pool = thread.pool
    cdef Latch latch = Latch.__new__(Latch)
    cdef bint is_in_a_run = False, needs_relief = True
    cdef int lane
    while (thread.pins or thread.tasks) and not pool.closed:
        lane = -1 if thread.tasks else pool.next_lane()
        if lane >= 0 and (<Task>pool.firsts[lane]).home is thread:
            is_in_a_run = needs_relief = True
            run_first(pool, thread, lane)
        elif is_in_a_run and lane < 0 and not thread.tasks:
            is_in_a_run, needs_relief, thread.is_reading = False, True, True
            try:
                pool.take_over_reading()
            finally:
                thread.is_reading = False
        elif needs_relief:
            needs_relief = False
            pool.summon()  # another thread must take over whatever this one would have done next
        elif thread.tasks:
            is_in_a_run = (<Task>thread.tasks[0]).home is thread
            run_pinned(thread, [thread.tasks.popleft()])
        else:
            is_in_a_run, thread.latch = False, latch
            latch.pass_through(3600)
            thread.latch = None
    thread.is_pinned = False
    pool.pinned_threads.remove(thread)
    return 0


cdef Task take_nested(PoolThread thread, bint any_task):
    cdef Py_ssize_t index
    for index in range(len(thread.tasks)):
        task = thread.tasks[index]
        if any_task or (<Task>task).depth > thread.depth:
            del thread.tasks[index]
            return task
    return None


cdef int run_pinned(PoolThread thread, list only_task) except -1:
    """The task comes in a list, so that the caller keeps no reference to it."""
    cdef Pool pool = thread.pool
    cdef Task task = only_task.pop()
    cdef int outer_lane = thread.lane, lane = task.lane
    cdef unsigned int outer_depth = thread.depth
    cdef bint is_nested = thread.is_waiting
    thread.lane, thread.depth = lane, task.depth
    if lane <= NESTED:
        thread.is_waiting = True
        pool.permit_to_start(lane, task.ticket)
    else:
        pool.running[lane] += 1
    thread.nesting += is_nested
    thread.is_waiting = False
    try:
        task.run(pool)
    except BaseException:
        log.exception("A task of the thread pool failed")
    finally:
        task = None
        thread.nesting -= is_nested
        thread.lane, thread.depth, thread.is_waiting = outer_lane, outer_depth, is_nested
        leave_lane(pool, lane)
    return pool.summon() if pool.next_lane() >= 0 else 0
