"""A thread pool that cannot be deadlocked by waiting on futures.

A thread that blocks on a future gives up its place, and another is started if there is work.
All state is guarded by the GIL: nothing between a test and its update runs Python code.
"""

cimport cython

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

import _thread
import logging
import threading

from rpcfast.errors import CallCancelled, RpcError


cdef extern from *:
    "static _Thread_local int thread_lane;"
    int thread_lane

cdef enum:
    SERVICE_LIMIT = 32
    CALLBACK_LIMIT = 1024
    # With this many threads blocked, new outer calls queue; only nested ones add threads.
    OUTER_BLOCKED_LIMIT = 1024
    BLOCKED_LIMIT = 4096

cdef double IDLE_SECONDS = 5  # a spare thread ends after this long
cdef double SLOW_SECONDS = 300e-6
cdef double BRIEF_SECONDS = 50e-6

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


cdef class Pool:
    def __init__(self, str name, int handler_limit):
        self.name = name
        self.handler_limit = handler_limit
        self.firsts = [None] * LANES
        self.lasts = [None] * LANES
        self.parked = []
        self.threads = set()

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
        self.closed = True
        while self.parked:
            (<Latch>self.parked.pop()).open()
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
        cdef bint handlers_full = self.running[OUTER] + self.running[NESTED] >= self.handler_limit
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
        thread = threading.Thread(target=self._work, name=self.name, daemon=True)
        self.threads.add(thread)
        try:
            thread.start()
        except RuntimeError as error:
            self.threads.discard(thread)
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

    cdef int will_block(self) except -1:
        if self.blocked >= BLOCKED_LIMIT:
            raise RpcError(
                f"Calls are nested too deeply: {self.blocked} threads of this worker already wait "
                "on futures. Use async_execution or async def, which hold no thread."
            )
        self.blocked += 1
        self.running[thread_lane] -= 1
        if self.next_lane() >= 0:
            self.summon()
        return 0

    cdef int did_block(self) except -1:
        self.blocked -= 1
        self.running[thread_lane] += 1
        return 0

    def _work(self):
        cdef Latch latch = Latch.__new__(Latch)
        cdef int lane
        set_thread_scheduler(self)
        self.waking -= 1
        try:
            while not self.closed:
                lane = self.next_lane()
                if lane >= 0:
                    run_first(self, lane)
                elif not self.attend():
                    self.parked.append(latch)
                    if not latch.pass_through(IDLE_SECONDS):
                        self.parked.remove(latch)
                        break
                    self.waking -= 1
        finally:
            set_thread_scheduler(None)
            self.threads.discard(threading.current_thread())


cdef int run_first(Pool pool, int lane) except -1:
    global thread_lane
    cdef Task task = <Task>pool.firsts[lane]
    cdef TaskTiming timing = task.timing
    cdef double start = now(), took
    pool.firsts[lane] = task.next
    if task.next is None:
        pool.lasts[lane] = None
    task.next = None
    thread_lane = lane
    pool.queued -= 1
    pool.running[lane] += 1
    try:
        pool.before_task(task)
        task.run(pool)
    except BaseException:
        log.exception("A task of the thread pool failed")
    finally:
        # Its arguments may have finalizers that block, so they go while it still counts.
        task = None
        pool.running[lane] -= 1
        if timing is not None:
            took = now() - start
            timing.slow, timing.brief = took > SLOW_SECONDS, took < BRIEF_SECONDS
    return 0
