"""Futures and their callback lists.

A future changes state in `publish`, a few steps under the runtime lock, so any thread may complete
it or add to it. It has a lock of its own only while a thread is blocked.

Two kinds of thing hang on a future, each as a linked list:

- a Waiter is the library's own, runs no user code, and is woken inside `publish`;
- a Step is a user's callback, and runs afterwards on the completing thread.
"""

cimport cython
from cpython.contextvars cimport get_value
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyTypeObject
from cpython.pythread cimport (
    NOWAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
)
from libc.math cimport INFINITY

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.lock cimport FREE_THREADED, drop_lock, take_lock
from rpcfast._runtime.tuning cimport MAX_CALLBACK_NESTING, SIGNAL_CHECK_MS

import atexit
import logging
import sys
from types import FunctionType, GenericAlias

from rpcfast._runtime.interop import LoopCallback, LoopSignal, StandardState, do_nothing
from rpcfast.errors import CallCancelled, CallTimeout, RpcError


cdef extern from "pythread.h":
    int PyThread_acquire_lock_timed(void* lock, long long microseconds, int interruptible) nogil
    int PY_LOCK_ACQUIRED

cdef extern from "Python.h":
    void* PyFunction_GET_MODULE(object function)

cdef extern from *:
    "static _Thread_local void *current_run, *thread_scheduler;"
    void* current_run
    void* thread_scheduler

cdef enum:
    NOTIFY = 0  # add_done_callback
    CHAIN = 1  # then
    CHAIN_ASYNC = 2  # then_async
    FORWARD = 3  # copy the outcome to the child

log = logging.getLogger("rpcfast")
cdef set failures = set()  # the address of each Failure, until it is finalized
cdef object is_finalizing = sys.is_finalizing
cdef object wrap_while = None, wrap = None


cdef class Scheduler:
    """What futures need from a thread pool and from an event loop."""

    cdef int will_block(self) except -1:
        """One of the pool's own threads is about to sleep on a future."""
        return 0

    cdef int sleep_on(self, Future future, Latch latch, double seconds) except -1:
        return latch.pass_through(seconds)

    cdef int did_block(self) except -1:
        return 0

    cdef int wait_for(self, Future future, double deadline) except -1:
        """Someone depends on `future`, so see to it that its message is read.

        This may receive on the calling thread for a moment, unless `deadline` is NO_WAIT.
        """
        return 0


cdef void set_thread_scheduler(Scheduler scheduler) noexcept:
    """Name the pool that owns this thread. The caller keeps it alive."""
    global thread_scheduler
    thread_scheduler = NULL if scheduler is None else <void*>scheduler


cdef bint is_thread_of(Scheduler scheduler) noexcept:
    return thread_scheduler == <void*>scheduler


cdef int free_abandoned() except -1:
    """Without the GIL, an object that one thread made and another let go of last is freed only
    when its maker next runs Python code. So each loop that may run none for long calls this."""
    if FREE_THREADED:
        do_nothing()
    return 0


cdef class Waiter:
    cdef int wake(self, Future future) except -1:
        return 0

    cdef bint feeds(self, Future other) noexcept:
        """Whether `other` waits for our future, among others."""
        return False


cdef class Latch(Waiter):
    """Wakes one sleeping thread, and resets as that thread goes on."""

    def __cinit__(self):
        self.blocks = True
        self.lock = PyThread_allocate_lock()
        if self.lock == NULL:
            raise MemoryError()
        PyThread_acquire_lock(self.lock, NOWAIT_LOCK)

    def __dealloc__(self):
        if self.lock != NULL:
            PyThread_free_lock(self.lock)

    cdef int wake(self, Future future) except -1:
        self.open()
        return 0

    cdef void open(self) noexcept:
        if not self.is_open:
            self.is_open = True
            PyThread_release_lock(self.lock)

    cdef bint pass_through(self, double seconds) except -1:
        cdef int status
        with nogil:
            status = PyThread_acquire_lock_timed(self.lock, <long long>(seconds * 1e6) + 1, 1)
        if not self.is_open:
            return False
        if status != PY_LOCK_ACQUIRED:
            PyThread_acquire_lock(self.lock, NOWAIT_LOCK)
        self.is_open = False
        return True


@cython.final
cdef class Failure:
    """A future's error. It is a separate object so that only failures pay for a finalizer."""

    cdef object error
    cdef object traceback
    cdef bint seen

    def __del__(self):
        failures.discard(<size_t><void*>self)
        if not is_finalizing():  # by then logging is half gone
            self.log_if_unseen()

    cdef int log_if_unseen(self) except -1:
        if not self.seen:
            self.seen = True
            details = type(self.error), self.error, self.traceback  # the error itself may be false
            log.error("A future failed and nobody looked at its error", exc_info=details)
        return 0


@atexit.register
def log_unseen_failures():
    for address in list(failures):
        if address in failures:  # it gets no reference, since its finalizer may have begun
            (<Failure><void*><size_t>address).log_if_unseen()


cdef Failure failure_of(error):
    cdef Failure failure = Failure.__new__(Failure)
    failure.error = error
    failure.traceback = error.__traceback__
    failure.seen = isinstance(error, CallCancelled)
    failures.add(<size_t><void*>failure)
    return failure


@cython.trashcan(True)
@cython.freelist(16)
cdef class Step:
    pass


@cython.final
@cython.freelist(8)
cdef class Run:
    """The steps that one completion has still to run on this thread."""

    cdef Step first
    cdef Step last
    cdef int nesting
    cdef bint overflowed

    cdef int extend(self, Step steps) except -1:
        if steps is None:
            return 0
        if self.first is None:
            self.first = steps
        else:
            self.last.next = steps
        while steps.next is not None:
            steps = steps.next
        self.last = steps
        return 0

    cdef int drain(self) except -1:
        cdef Step step
        interrupt = None
        while self.first is not None:
            step = self.first
            self.first = step.next
            step.next = None
            try:
                self.perform(step)
            except BaseException as error:
                if step.child is not None:
                    self.extend(step.child.publish_error(error))
                elif isinstance(error, Exception):
                    log.error("Callback %r raised", step.function, exc_info=error)
                if isinstance(error, KeyboardInterrupt) or (
                    step.child is None and not isinstance(error, Exception)
                ):
                    interrupt = error
        if interrupt is not None:
            raise interrupt
        return 0

    cdef int perform(self, Step step) except -1:
        if step.child is not None and step.child.state != PENDING:  # it was cancelled
            return 0
        if step.kind == FORWARD:
            return self.extend(step.child.publish(step.source.state, step.source.outcome))
        if step.child is not None:
            step.child.started = True
        result = call_back(step)
        if step.kind == CHAIN:
            self.extend(step.child.publish(SUCCEEDED, result))
        elif step.kind == CHAIN_ASYNC:
            adopt(result).add_step(FORWARD, None, step.child)
        return 0


cdef inline object call_back(Step step):
    drop_lock()
    PyContext_Enter(step.context)
    try:
        return step.function(step.source)
    finally:
        PyContext_Exit(step.context)


cdef int run_steps(Step steps) except -1:
    global current_run
    cdef void* outer = current_run
    if outer != NULL and (<Run>outer).nesting >= MAX_CALLBACK_NESTING:
        (<Run>outer).overflowed = True
        return (<Run>outer).extend(steps)
    cdef Run run = Run.__new__(Run)
    run.nesting = 1 if outer == NULL else (<Run>outer).nesting + 1
    run.extend(steps)
    current_run = <void*>run
    try:
        run.drain()
    finally:
        current_run = outer
    return 0


cdef double deadline_after(timeout) except? -1:
    if timeout is None:
        return INFINITY
    cdef double seconds = timeout
    if not seconds >= 0:
        raise ValueError(f"timeout must be None or at least 0 seconds, not {timeout!r}")
    return now() + seconds


@cython.trashcan(True)
@cython.freelist(16)
cdef class Future:
    """A value or an error that arrives later.

    `devices` is accepted for programs written for torch. Tensors need no registration here.
    """

    def __init__(self, *, devices=None):
        pass

    @classmethod
    def __class_getitem__(cls, item):
        return GenericAlias(cls, item)

    def __reduce__(self):
        raise RpcError(
            "A future cannot be pickled or sent. Send its value, or mark the function that "
            "returns it with @rpcfast.functions.async_execution."
        )

    def __repr__(self):
        return f"<Future {('pending', 'succeeded', 'failed')[self.state]}>"

    cdef Step publish(self, int state, object outcome):
        """Complete if still pending, and hand back the steps that are now due."""
        if self.state != PENDING:
            return None
        # Publish before waking: a polling thread reads the state without the GIL.
        self.outcome = outcome
        self.state = state
        cdef Step steps = self.first, step = self.first
        cdef Waiter waiter
        if steps is not None:
            self.first = self.last = None
            while step is not None:
                step.source = self
                step = step.next
        while self.waiters is not None:
            waiter = self.waiters
            self.waiters = waiter.next
            waiter.next = None
            waiter.wake(self)
        return steps

    cdef Step publish_error(self, object error):
        cdef Failure failure = failure_of(error)
        if self.state != PENDING:
            failure.seen = True
        return self.publish(FAILED, failure)

    cdef bint succeed(self, object value) except -1:
        if self.state != PENDING:
            return False
        cdef Step steps = self.publish(SUCCEEDED, value)
        if steps is not None:
            run_steps(steps)
        return True

    cdef bint fail(self, object error) except -1:
        # Allocating can run a finalizer and switch threads, so it comes before the test.
        cdef Failure failure = failure_of(error)
        if self.state != PENDING:
            failure.seen = True
            return False
        cdef Step steps = self.publish(FAILED, failure)
        if steps is not None:
            run_steps(steps)
        return True

    cdef object unwrap(self):
        if self.state == SUCCEEDED:
            return self.outcome
        cdef Failure failure = <Failure>self.outcome
        failure.seen = True
        # Start from the first traceback, or each raise would make it longer.
        raise failure.error.with_traceback(failure.traceback)

    cdef object error(self, bint seen):
        """The error, or None. Once it is `seen`, it will not be logged."""
        if self.state != FAILED:
            return None
        (<Failure>self.outcome).seen |= seen
        return (<Failure>self.outcome).error

    cdef int add_waiter(self, Waiter waiter) except -1:
        if self.state != PENDING:
            return waiter.wake(self)
        waiter.next = self.waiters
        self.waiters = waiter
        return 0

    cdef int remove_waiter(self, Waiter waiter) except -1:
        cdef Waiter before = self.waiters
        if before is waiter:
            self.waiters = waiter.next
            return 0
        while before is not None and before.next is not waiter:
            before = before.next
        if before is not None:
            before.next = waiter.next
        return 0

    cdef int add_step(self, int kind, object function, Future child) except -1:
        cdef Step step = Step.__new__(Step)
        step.kind = kind
        step.child = child
        if kind != FORWARD:
            if not callable(function):
                raise TypeError(f"A callback must be callable, not {function!r}")
            if wrap is not None and get_value(wrap_while) is not None:
                function = wrap(function)
            step.function = function
            step.context = PyContext_CopyCurrent()
        if self.state != PENDING:
            step.source = self
            return run_steps(step)
        if self.first is None:
            self.first = step
        else:
            self.last.next = step
        self.last = step
        if self.poller is not None:
            self.poller.wait_for(self, NO_WAIT)
        return 0

    cdef bint block(self, double deadline) except -1:
        """Wait until done or until the deadline, and say whether it is done."""
        cdef double moment
        cdef void* pool = thread_scheduler
        if current_run != NULL and (<Run>current_run).overflowed:
            # What we wait for may hang on steps that were put off to spare the stack.
            (<Run>current_run).drain()
        if self.state == PENDING and self.poller is not None:
            self.pollers += 1
            try:
                self.poller.wait_for(self, deadline)
            finally:
                self.pollers -= 1
        if self.state != PENDING:
            return True
        cdef Latch latch = Latch.__new__(Latch)
        if pool != NULL:
            (<Scheduler>pool).will_block()
        try:
            self.add_waiter(latch)
            while self.state == PENDING:
                PyErr_CheckSignals()
                free_abandoned()
                moment = now()
                if moment >= deadline:
                    break
                if pool == NULL:
                    latch.pass_through(min(deadline - moment, SIGNAL_CHECK_MS * 1e-3))
                else:
                    (<Scheduler>pool).sleep_on(self, latch, min(deadline - moment, longest_sleep()))
        finally:
            self.remove_waiter(latch)
            if pool != NULL:
                (<Scheduler>pool).did_block()
        return self.state != PENDING

    cdef bint is_awaited(self) except -1:
        """Whether a thread or an asyncio task waits for this, or for a future chained to it."""
        cdef list futures = [self]
        cdef Future future
        cdef Waiter waiter
        cdef Step step
        while futures:
            future = futures.pop()
            if future.pollers:
                return True
            waiter, step = future.waiters, future.first
            while waiter is not None:
                if waiter.blocks:
                    return True
                waiter = waiter.next
            while step is not None:
                if type(step.function) is LoopSignal:
                    if not step.function.signal.done():
                        return True
                elif step.child is not None and step.child.state == PENDING:
                    futures.append(step.child)
                step = step.next
        return False

    cdef int awaiter_cancelled(self) except -1:
        """An asyncio task stopped waiting. Work that has not started may be dropped."""
        return 0

    def done(self):
        """Whether the future has its value or its error."""
        return self.state != PENDING

    def wait(self, timeout=None):
        """Block, then return the value or raise the error.

        After `timeout` seconds this raises CallTimeout, and the future stays pending.
        """
        if self.state == PENDING:
            await_done(self, timeout)
        return self.unwrap()

    def result(self, timeout=None):
        """`wait`, by the name that concurrent.futures has for it."""
        if self.state == PENDING:
            await_done(self, timeout)
        return self.unwrap()

    def value(self):
        """Return the value or raise the error of a future that is done."""
        if self.state == PENDING:
            raise RpcError("This future is not done. Use wait(), or read it in a callback.")
        return self.unwrap()

    def exception(self, timeout=None):
        """Block like `wait`, then return the error, or None after a success."""
        if self.state == PENDING:
            await_done(self, timeout)
        return self.error(True)

    def set_result(self, result):
        """Complete with a value, and run the callbacks on this thread."""
        if not self.succeed(result):
            raise RpcError("This future is already done. It can be completed only once.")

    def set_exception(self, result):
        """Complete with an error, and run the callbacks on this thread."""
        if not isinstance(result, BaseException):
            raise TypeError(f"set_exception needs an exception instance, not {result!r}")
        if not self.fail(result):
            raise RpcError("This future is already done. It can be completed only once.")

    def cancel(self):
        """Fail with CallCancelled unless the work has started, and say whether it did."""
        return not self.started and self.fail(CallCancelled("The future was cancelled."))

    def cancelled(self):
        """Whether the future ended because it was cancelled or interrupted."""
        return isinstance(self.error(False), CallCancelled)

    def interrupt(self):
        """Ask for the work to stop, and return at once. Only a call can stop once it has begun."""
        self.cancel()

    def add_done_callback(self, callback):
        """Run `callback(self)` once done. An error in it is logged."""
        if type(callback) is FunctionType and is_of_asyncio(callback):
            callback = LoopCallback(callback)  # asyncio.wait's, which must run on its own loop
        self.add_step(NOTIFY, callback, None)

    def remove_done_callback(self, callback):
        """Undo `add_done_callback`, if the future is pending, and return how many were removed."""
        cdef Step step = self.first
        cdef list steps = []
        while step is not None:
            steps.append(step)
            step = step.next
        # Comparing may run Python code, so it is over before the list is changed.
        drop_lock()
        found = [step for step in steps if step.kind == NOTIFY and step.function == callback]
        take_lock()
        return sum([unlink(self, step) for step in found])

    # What concurrent.futures.wait and as_completed read.

    @property
    def _condition(self):
        state = standard_state_of(self)
        state.update(self)
        return state.condition

    @property
    def _state(self):
        return standard_state_of(self).name

    @property
    def _waiters(self):
        return standard_state_of(self).waiters

    def then(self, callback):
        """Return a future for the result of `callback(self)`, which runs once this one is done."""
        cdef Future child = Future.__new__(Future)
        self.add_step(CHAIN, callback, child)
        return child

    def then_async(self, callback):
        """Like `then`, for a callback that itself returns a future."""
        cdef Future child = Future.__new__(Future)
        self.add_step(CHAIN_ASYNC, callback, child)
        return child

    def __await__(self):
        if self.state == PENDING:
            loop = sys.modules["asyncio"].get_running_loop()
            signal = loop.create_future()
            self.add_step(NOTIFY, LoopSignal(loop, signal), None)
            try:
                yield from signal.__await__()
            finally:
                if self.state == PENDING:
                    self.awaiter_cancelled()
        return self.unwrap()


# A compiled class takes its `__module__` from here, and users import this one from `futures`.
(<PyTypeObject*>Future).tp_name = "rpcfast.futures.Future"


cdef inline bint is_of_asyncio(function) except -1:
    cdef void* module = PyFunction_GET_MODULE(function)
    return module != NULL and <object>module == "asyncio.tasks"


cdef int unlink(Future future, Step step) except -1:
    cdef Step before = None, each = future.first
    while each is not None and each is not step:
        before, each = each, each.next
    if each is None:
        return 0
    if before is None:
        future.first = step.next
    else:
        before.next = step.next
    if future.last is step:
        future.last = before
    return 1


cdef object standard_state_of(Future future):
    if future.standard_state is None:
        state = StandardState()
        if future.standard_state is None:  # another thread may have come in between
            future.standard_state = state
            future.add_step(NOTIFY, state.update, None)
    return future.standard_state


cdef int await_done(Future future, timeout) except -1:
    if not future.block(deadline_after(timeout)):
        raise CallTimeout(f"The future was not done after {timeout} s.")
    return 0


def try_set_result(Future future not None, value):
    """Complete the future unless someone else was first."""
    return future.succeed(value)


def try_set_exception(Future future not None, error):
    return future.fail(error)


def wrap_callbacks(variable, wrapper):
    """Wherever this context variable is not None, register `wrapper(callback)` for a callback."""
    global wrap_while, wrap
    wrap_while, wrap = variable, wrapper


def is_future(candidate):
    """Whether `adopt` takes this."""
    return hasattr(type(candidate), "add_done_callback")


cpdef Future adopt(object future):
    """Return one of our futures for ours, torch's, asyncio's or concurrent.futures'."""
    if isinstance(future, Future):
        return <Future>future
    if not is_future(future):
        raise TypeError(f"Expected a future, not {type(future).__name__}")
    return follow(future)


cdef Future follow(foreign):
    cdef Future own = Future.__new__(Future)

    def settle(_done):
        try:
            # The standard `result` takes an error that is false for a success.
            if hasattr(foreign, "exception") and (failure := foreign.exception()) is not None:
                raise failure
            value = foreign.result() if hasattr(foreign, "result") else foreign.wait()
        except BaseException as error:
            own.fail(error)
        else:
            own.succeed(value)

    if hasattr(foreign, "get_loop") and not foreign.done():
        foreign.get_loop().call_soon_threadsafe(foreign.add_done_callback, settle)
    elif foreign.done():
        settle(foreign)
    else:
        foreign.add_done_callback(settle)
    return own
