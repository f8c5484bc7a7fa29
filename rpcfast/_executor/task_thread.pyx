"""The one thread on which a worker runs the tasks of all Executors, one at a time.

While it waits for work it reads messages itself, so a task that follows another needs no hand-over
between threads. Otherwise a handler queues the work here, and holds no thread while it runs.

A stop is an exception that is raised in the task from outside. This code is compiled, so that can
only fall inside the user's code. The runtime lock guards all state.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromString
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport INFINITY
from libc.string cimport strcmp
from posix.unistd cimport getcwd

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport SUCCEEDED, Future
from rpcfast._runtime.lock cimport drop_lock, take_lock
from rpcfast._rpc.callee cimport Callee
from rpcfast._rpc.continuation cimport Continuation
from rpcfast._rpc.packing cimport Packer, Payload
from rpcfast._rpc.unpacking cimport end_hold
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport CallInfo, Interceptor
from rpcfast._rpc.targets cimport FunctionCounter
from rpcfast._executor.journal cimport BUSY, RAISED, RECORDED, RETURNED, Journal, is_scalar

import logging
import os
import signal
from collections import deque
from threading import main_thread
from types import BuiltinFunctionType, FunctionType, ModuleType

from rpcfast._rpc.agent import TASKS
from rpcfast._executor import tuning
from rpcfast._serialize import exceptions
from rpcfast.errors import CallCancelled, RpcError


cdef extern from "Python.h":
    enum: PATH_MAX
    int PyThreadState_SetAsyncExc(unsigned long thread, PyObject* error)
    int PySys_AddAuditHook(int (*hook)(const char*, PyObject*, void*) noexcept, void*) except -1

log = logging.getLogger("rpcfast")
cdef object function_type = FunctionType
cdef Py_ssize_t SMALL_BYTES = tuning.SMALL_BYTES
cdef Work running = None
cdef bint watches_folder = False, has_left_folder = False


class TaskStopped(BaseException):
    """Raised inside a task to stop it. `except Exception` lets it pass."""


class TaskExit(RpcError):
    """Carries a task's SystemExit or its like, which a call's error could not be."""


def worker_index():
    """In an Executor's task or initializer, its worker's number, from 0. Elsewhere, None.

    Each host's workers are numbered by themselves, and a replacement inherits the number. So it
    can pick a GPU.
    """
    if running is None or not (running.task_thread.owns_process or is_group_task_thread()):
        return None
    return running.session.index


def is_group_task_thread():
    if running is None or running.task_thread.owns_process:
        return False
    return running.task_thread.ident == <unsigned long>PyThread_get_thread_ident()


@cython.final
cdef class Session:
    """What a worker keeps for one Executor."""

    cdef readonly Peer peer
    cdef object index
    cdef Journal journal
    cdef object initializer
    cdef long generation  # of the thread on which the initializer has run
    cdef bytes given_folder  # the submitter's latest
    cdef bytes folder  # where tasks run: the same, unless the initializer has gone elsewhere

    def __init__(self, Peer peer, index, Journal journal, initializer):
        self.peer, self.index, self.journal, self.initializer = peer, index, journal, initializer


@cython.final
cdef class TaskThread(Interceptor):
    """It is also the interceptor of an Executor's calls, and the function that they call.

    `on_stop(work)` runs on the control thread when work that has begun is to be stopped.
    """

    _wrapped_async_rpc_function = True

    cdef readonly dict sessions  # by the token in their calls
    cdef readonly Work current
    cdef readonly unsigned long ident
    cdef Callee callee
    cdef bint owns_process
    cdef object on_stop
    cdef object queue
    cdef long generation
    cdef bint is_closed

    def __init__(self, agent, bint owns_process, on_stop):
        self.callee, self.owns_process, self.on_stop = agent.callee, owns_process, on_stop
        self.sessions, self.queue, self.generation = {}, deque(), 1
        cdef Payload usual = Payload.__new__(Payload)
        usual.put_meta(TASKS, True)
        self.callee.awaited_meta = usual.meta_bytes()

    cpdef object target(self, CallInfo info, object function):
        return self

    def __call__(self, token, bytes folder, str label, function, rows):
        """Run a batch. With no rows, wait until the thread is free, and run the initializer."""
        cdef Work work = Work.__new__(Work)
        work.task_thread, work.session = self, self.sessions[token]
        work.folder, work.label, work.function, work.rows = folder, label, function, rows
        return work

    def serve(self):
        """Do the work on this thread, until `close` or `abandon`."""
        cdef long generation = self.generation
        cdef Future arrival
        cdef Work work
        self.ident = PyThread_get_thread_ident()
        while generation == self.generation:
            arrival = Future.__new__(Future)  # allocating can switch threads, so it comes first
            if self.is_closed:
                break
            if self.queue:
                work = self.current = self.queue.popleft()
                work.perform()
                work = None
                continue
            arrival.poller, self.callee.awaiting = self.callee.loop, arrival
            try:
                arrival.block(INFINITY)
            except Exception:  # as the pool does for a request that it runs
                log.exception("A task's request failed")
            finally:
                self.callee.awaiting = None

    def close(self):
        self.is_closed = True
        self.wake()

    cdef int wake(self) except -1:
        if self.callee.awaiting is not None:
            self.callee.awaiting.publish(SUCCEEDED, None)
        return 0

    def abandon(self, Work work not None):
        """Leave the thread to this work, if that still runs. Another must `serve` from then on."""
        error = CallCancelled("The task did not stop, and was left running.")
        if work is not self.current or work.is_ending:
            return False
        self.generation += 1
        work.finish(None, error)
        return True

    def raise_in_task(self):
        """Only a signal ends a system call such as sleep, and only the main thread gets those."""
        cdef bint is_main = self.ident == main_thread().ident
        if self.current is None or not self.current.is_stopped or not self.current.is_exposed:
            return
        if is_main:
            signal.pthread_kill(self.ident, tuning.STOP_SIGNAL)
        else:
            self.current.is_exposed = False
            PyThreadState_SetAsyncExc(self.ident, <PyObject*>TaskStopped)

    def on_signal(self, number, _frame):
        """Ctrl-C ends the running task, as in ProcessPoolExecutor, and spares an idle process."""
        cdef Work work = running
        if work is not None and work.is_exposed and (work.is_stopped or number == signal.SIGINT):
            work.is_exposed = False
            raise TaskStopped if work.is_stopped else KeyboardInterrupt


@cython.final
cdef class Work(Continuation):
    """One request of an Executor, from its handler's end until its reply."""

    cdef TaskThread task_thread
    cdef Session session
    cdef bytes folder
    cdef bytes home  # the folder to go back to
    cdef str label
    cdef object function
    cdef object rows
    cdef list earlier  # the results of a chunk, which has no journal
    cdef Py_ssize_t count  # of tasks that have started
    cdef bint is_stopped
    cdef bint is_ending
    cdef bint is_exposed  # whether an exception may be raised on the thread now

    cdef int begin(self) except -1:
        cdef TaskThread thread = self.task_thread
        # The request came under the function's full name.
        self.info.function, self.info.label, self.is_quiet = self.info.label, self.label, True
        if self.rows is not None:  # a batch never waits, since another worker may be free for it
            if thread.queue or thread.current or self.session.generation != thread.generation:
                return self.outcome.succeed((BUSY, None, 0.0, None))
        thread.queue.append(self)
        if self.info.peer.lost_because is not None:  # perhaps too early for this to be told
            self.stop()
        return thread.wake()

    cdef int stop(self) except -1:
        self.is_stopped = True
        if self.has_started:
            self.callee.control.mailbox.post(self.task_thread.on_stop, (self,))
            return 0
        error = CallCancelled(f"{self.info.label} was cancelled before it started.")
        return self.callee.loop.settle(self.outcome, None, error)

    cdef str stage(self):
        return "running" if self.has_started else "queued"

    cdef int perform(self) except -1:
        global running
        cdef double began = now()
        cdef int kind = RETURNED
        cdef FunctionCounter counter
        value = error = None
        if self.is_stopped:
            self.task_thread.current = None
            return 0
        self.has_started, running = True, self
        try:
            value = self.run_within_request()
            if value is self:
                kind, value = RECORDED, None
        except BaseException as raised:
            error = as_call_error(raised)
        if self.is_ending:  # it was abandoned
            return 0
        self.is_ending = True
        cdef double seconds = now() - began
        if self.count > 1:
            self.count_as_served(self.count - 1, seconds / self.count)
        if error is not None and self.earlier:  # a call that fails could not bring those
            counter = self.task_thread.callee.counts.of(self.info.full_name())
            counter.failed += 1
            self.task_thread.callee.failed += 1
            kind, value, error = RAISED, self.pack_error(error), None
        return self.finish((kind, value, seconds, self.earlier), error)

    cdef int finish(self, object reply, object error) except -1:
        global running
        self.is_ending = True
        if self.home is not None and self.home != current_folder():
            try:
                os.chdir(self.home)
            except OSError as problem:
                log.warning("This worker cannot go back to its folder after a task: %s", problem)
        # Before the reply, which the next batch may follow at once.
        self.task_thread.current = running = self.function = self.rows = self.home = None
        return self.outcome.succeed(reply) if error is None else self.outcome.fail(error)

    cdef object run_within_request(self):
        """As part of the request, for profiles, traces and stacks.

        The request's context variables are lent to this thread's context, and its modes are not,
        so that whatever else a task or the initializer sets is still there for the next.
        """
        cdef Interceptor interceptor
        cdef list interceptors = self.info.interceptors
        cdef list tokens = [variable.set(value) for variable, value in self.context.items()]
        self.info.thread = PyThread_get_thread_ident()
        try:
            for interceptor in interceptors:
                interceptor.resumed(self.info)
            self.is_exposed = True
            # Each task that a profile or a trace follows is a call of its own.
            return self.initialize() if self.rows is None else self.run_batch(len(interceptors) > 1)
        finally:
            self.is_exposed = False
            if self.is_stopped:  # the exception may not have fallen yet
                PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), NULL)
            try:
                for interceptor in reversed(interceptors):
                    interceptor.suspended(self.info)
            finally:
                self.info.thread = 0
                for token in tokens:
                    token.var.reset(token)

    cdef object initialize(self):
        cdef Session session = self.session
        cdef long generation = self.task_thread.generation
        if session.generation != generation and session.initializer is not None:
            self.enter_folder()
            self.callee.packer.restore(session.initializer)()
            if session.folder is not None:
                session.folder = current_folder()
            if self.task_thread.owns_process:  # whose thread is never replaced
                session.initializer = None
        session.generation = generation

    cdef object run_batch(self, bint only_first):
        """The last task's result, or this object if that has been kept with the others.

        A task starts only when the result before it would survive this process.
        """
        global has_left_folder
        cdef Journal journal = self.session.journal
        cdef Packer packer = self.callee.packer
        cdef Py_ssize_t last = 1 if only_first else len(self.rows)
        cdef bint is_reusable = False
        function, captured = None, self.function
        if last > 1:
            watch_folder()
        has_left_folder = True
        for row in self.rows:
            if self.is_stopped:
                raise TaskStopped
            if journal is not None and not journal.claim():
                return self
            self.count += 1
            if has_left_folder:
                self.enter_folder()
                has_left_folder = False
            # No task may see what another did to the function's state, or to the mirror's.
            if not is_reusable:
                end_hold(self.info)  # the last task's, on the globals that it used
                previous, function = function, packer.restore(captured, self.count == last)
                is_reusable = function is previous or is_stateless(function)
            if is_scalar(row):
                drop_lock()
                value = function(row)
            else:
                is_reusable &= type(row) is bytes
                args, kwargs = <tuple>packer.restore(row, True)
                drop_lock()
                value = function(*args) if kwargs is None else function(*args, **kwargs)
                args = kwargs = None
            take_lock()
            if journal is None and last > 1:  # each by itself, so that a bad one fails no other
                value = packer.capture(value)
                self.earlier = self.earlier or []
                self.earlier.append(value)
            elif self.count == last or not self.record(value):
                return value
            value = None
        return self

    cdef bint record(self, object value) except -1:
        """Keep a result that is not the last. If that cannot be done, the reply takes it."""
        if not (value is None or type(value) is int or type(value) is float):
            try:
                value = self.callee.packer.capture(value)
            except Exception:  # packing the reply will raise it again
                return False
            if type(value) is not bytes:
                if value.size > SMALL_BYTES or (value := value.to_bytes()) is None:
                    return False
        # An abandoned thread has no right to the journal.
        return not self.is_stopped and self.session.journal.append(value)

    cdef int enter_folder(self) except -1:
        cdef Session session = self.session
        if self.folder is not None and self.folder != session.given_folder:
            session.given_folder = session.folder = self.folder
        if session.folder is None:
            return 0
        cdef bytes here = current_folder()
        if self.home is None and not self.task_thread.owns_process:
            self.home = here
        if here != session.folder:
            try:
                os.chdir(os.fsdecode(session.folder))
            except OSError as error:
                raise exceptions.noted(error, "It is the folder in which the task was submitted.")
        return 0

    cdef int count_as_served(self, Py_ssize_t tasks, double seconds) except -1:
        """The request itself counts as one more, and brings the time of all."""
        cdef FunctionCounter counter = self.task_thread.callee.counts.of(self.info.full_name())
        cdef double total = counter.seconds
        for _ in range(tasks):
            counter.count(seconds, False)
        counter.seconds = total
        self.task_thread.callee.served += tasks
        return 0

    cdef tuple pack_error(self, object error):
        summary, text = exceptions.report(error)
        capture = (<object>self.callee.packer).capture
        try:
            return capture(error), (summary, text), exceptions.pack_causes(error, capture)
        except Exception as problem:
            return None, (summary, f"{text}(The error itself could not be sent: {problem!r})"), None


cdef object as_call_error(object error):
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.endswith("task_thread.pyx"):
        frames = frames.tb_next
    if type(error) is TaskStopped:
        error = CallCancelled("The task was stopped.")
    elif not isinstance(error, Exception):
        error = TaskExit(error)
    return BaseException.with_traceback(error, frames)


cpdef object task_error(object error):
    """What a task or an initializer raised, from the error of its call."""
    if type(error) is not TaskExit:
        return error
    error.args[0].__cause__ = error.__cause__
    return error.args[0]


cdef object unpack_error(Packer packer, tuple packed, str worker):
    captured, report, causes = packed
    try:
        error = None if captured is None else packer.restore(captured)
    except Exception:  # the report says what it was
        error = None
    return exceptions.arrive(error, report, worker, causes, (<object>packer).restore)


cdef object with_cause(object error, object cause):
    """Each task gets an error of its own."""
    copy = type(error)(*error.args)
    copy.__cause__ = cause
    return copy


cdef bint is_definition(object function) except -1:
    if type(function) is FunctionType:
        return function.__closure__ is None
    if type(function) is BuiltinFunctionType:
        return isinstance(function.__self__, ModuleType)
    return isinstance(function, type)


cdef bint is_stateless(object function) except -1:
    if type(function) is not function_type:
        return False
    return not (
        function.__closure__ or function.__defaults__ or function.__kwdefaults__ or vars(function)
    )


cpdef bytes current_folder():
    """None if it has been removed."""
    cdef char path[PATH_MAX]
    return None if getcwd(path, PATH_MAX) == NULL else PyBytes_FromString(path)


cdef int watch_folder() except -1:
    """Asking for the folder after each task of a batch would take longer than a quick task."""
    global watches_folder
    if not watches_folder:
        watches_folder = True
        PySys_AddAuditHook(note_event, NULL)
    return 0


cdef int note_event(const char* event, PyObject* _arguments, void* _data) noexcept:
    global has_left_folder
    has_left_folder |= strcmp(event, b"os.chdir") == 0
    return 0


def _after_fork():
    global running
    running = None


os.register_at_fork(after_in_child=_after_fork)
