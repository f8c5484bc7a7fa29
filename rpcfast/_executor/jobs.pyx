"""What an Executor is given to do, and how the results get back to the user.

A *job* is one `map`, or a run of `submit`s that differ only in their arguments: a captured
function, and a *row* of captured arguments for each task. A *batch* is a run of one job's rows.
Every row is delivered exactly once, as a result or as an error, under the queue's lock.

A thread that waits for a job reads messages meanwhile, and handles that job's replies itself. This
is compiled so that Ctrl-C cannot fall in the middle of that.
"""

cimport cython
from cpython.contextvars cimport PyContextVar_Set
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetInterrupt
from libc.math cimport INFINITY

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport SUCCEEDED, PyContext_CopyCurrent
from rpcfast._runtime.lock cimport drop_lock, next_unlocked
from rpcfast._rpc.plugins cimport CallInfo
from rpcfast._executor.journal cimport is_scalar, next_result, size_of_row
from rpcfast._executor.task_thread cimport current_folder, is_definition

import concurrent.futures
from collections import deque
from concurrent.futures import CancelledError
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING, RUNNING
from functools import partial
from threading import RLock
from types import GenericAlias

from rpcfast._executor import tuning
from rpcfast._share.plugin import is_task
from rpcfast.errors import CallCancelled


cdef extern from "Python.h":
    int PyContextVar_Reset(object variable, object token) except -1

cdef enum:
    ROWS_AT_ONCE = 256  # are read from a list before they are queued

cdef Py_ssize_t BATCH_BYTES = tuning.BATCH_BYTES
cdef Py_ssize_t QUEUED_BYTES = tuning.QUEUED_BYTES
cdef object new_lock = type(RLock())


cdef class Queue:
    """The part of the scheduler that its jobs use. `post(call)` has the manager thread call it."""

    cpdef object capture(self, object value):
        token = PyContextVar_Set(is_task, True)
        try:
            return self.packer.capture(value)
        finally:
            PyContextVar_Reset(is_task, token)

    cdef int push(self, Job job, object rows, Py_ssize_t size) except -1:
        raise NotImplementedError

    cdef int answered(self, object lane) except -1:
        raise NotImplementedError

    cdef bint is_running(self, Job job, Py_ssize_t index, object stop_error) except -1:
        raise NotImplementedError

    cpdef object dispatch(self):
        raise NotImplementedError

    cpdef object stop(self, Job job, object error):
        raise NotImplementedError


@cython.final
cdef class Batch:
    """`rows` is a list or a range. A row is a lone scalar, or `(args, kwargs)` captured."""

    cdef Batch split(self, Py_ssize_t count, Py_ssize_t most_bytes):
        """Take rows from its front: at least one, and within both limits if it can."""
        cdef Batch head = Batch.__new__(Batch)
        cdef Py_ssize_t index, size
        count = min(count, len(self.rows))
        if type(self.rows) is list and self.size:
            for index in range(count):
                size = size_of_row((<list>self.rows)[index])
                if index and head.size + size > most_bytes:
                    count = index
                    break
                head.size += size
        head.job, head.first, head.rows = self.job, self.first, self.rows[:count]
        head.deaths, head.unstarted_deaths = self.deaths, self.unstarted_deaths
        if type(self.rows) is list:
            del self.rows[:count]
        else:
            self.rows = self.rows[count:]
        if not self.rows:
            head.size = self.size  # which may include its function's
        self.first += count
        self.size -= head.size
        return head

    cdef int fail(self, object error) except -1:
        return self.job.deliver(self.first, len(self.rows), ERROR, error) if self.rows else 0


cdef class Job:
    cdef int prepare(self, Queue queue, object function) except -1:
        """Note what the tasks take from the submitter: its folder, its profile and its span."""
        cdef CallInfo call = CallInfo.__new__(CallInfo)
        call.function = function
        self.queue, self.label, self.full_name = queue, call.name(), call.full_name()
        self.context, self.folder = PyContext_CopyCurrent(), current_folder()
        self.batch_size = self.chunksize = 1
        return 0

    cdef Py_ssize_t wanted(self, Py_ssize_t first, Py_ssize_t most) except -1:
        """How many tasks from this one on may start, before one that has been cancelled."""
        return 0 if self.is_cancelled else most

    cdef int start(self, Py_ssize_t index) except -1:
        """This task can no longer be cancelled."""
        return 0

    cdef int deliver(self, Py_ssize_t first, Py_ssize_t count, int kind, object content) except -1:
        raise NotImplementedError

    cdef bint is_ready(self, Py_ssize_t index) except -1:
        raise NotImplementedError

    cdef bint wait(self, Py_ssize_t index, double deadline) except -1:
        """Wait until a result `is_ready`, or until the deadline, and say whether it is."""
        cdef Future changed, fresh
        while True:
            fresh = Future.__new__(Future)  # allocating can switch threads, so it comes first
            if self.is_ready(index):
                return True
            if now() >= deadline:
                return False
            if self.changed is None:
                self.changed, fresh.poller = fresh, self.queue.poller
            changed = self.changed
            try:
                changed.block(deadline)
            finally:
                while self.answered:
                    self.queue.answered(self.answered.pop())
            # Ctrl-C ends the task too. Ours must not fall later, as the task's is being handled.
            PyErr_CheckSignals()

    cdef int notify(self) except -1:
        cdef Future changed = self.changed
        if changed is not None:
            self.changed = None
            changed.publish(SUCCEEDED, None)
        return 0


@cython.final
cdef class SubmitJob(Job):
    cdef dict futures  # by index, until each is done

    cdef Py_ssize_t wanted(self, Py_ssize_t first, Py_ssize_t most) except -1:
        cdef Py_ssize_t count = 0
        while count < most and first + count in self.futures and not self.is_cancelled:
            count += 1
        return count

    cdef int start(self, Py_ssize_t index) except -1:
        if (future := self.futures.get(index)) is not None:
            future._state = RUNNING
        return 0

    cdef bint is_ready(self, Py_ssize_t index) except -1:
        return index not in self.futures

    cdef int deliver(self, Py_ssize_t first, Py_ssize_t count, int kind, object content) except -1:
        cdef Py_ssize_t index, offset = 0
        cdef bint was_interrupted = False
        for index in range(first, first + count):
            value, error = (None, content) if kind == ERROR else (content, None)
            if kind == RECORDS:
                try:
                    value = self.load(content, &offset, &was_interrupted)
                except BaseException as problem:
                    value, error = None, problem
            elif self.is_cancelled and type(error) is CancelledError:
                error = CallCancelled("The task was cancelled.")
            future = self.futures.get(index)
            if future is not None and self.finish(future, value, error, self.is_cancelled):
                self.queue.post(future._invoke_callbacks)
        if was_interrupted:
            PyErr_SetInterrupt()
        return 0

    cdef object load(self, bytes records, Py_ssize_t* offset, bint* was_interrupted):
        """Ctrl-C is put off, since these results are nowhere else."""
        cdef Py_ssize_t start = offset[0]
        try:
            return next_result(records, offset, self.queue.packer)
        except KeyboardInterrupt:
            offset[0] = start
        value = next_result(records, offset, self.queue.packer)
        was_interrupted[0] = True
        return value

    cdef bint finish(self, object future, object value, object error, bint cancels) except -1:
        """Returns whether it has callbacks. With `cancels`, an error cancels it if it can."""
        with future._condition:
            del self.futures[future._index]
            self.queue.open_futures -= 1
            if cancels and future._state is PENDING and type(error) is CallCancelled:
                future._job, future._state = None, CANCELLED_AND_NOTIFIED
            else:
                future._result, future._exception = value, error
                future._job, future._state = None, FINISHED
            self.notify()
            for waiter in future._waiters:  # of `wait` and `as_completed`
                if future._state is not FINISHED:
                    waiter.add_cancelled(future)
                elif error is not None:
                    waiter.add_exception(future)
                else:
                    waiter.add_result(future)
            return bool(future._done_callbacks)


class TaskFuture(concurrent.futures.Future):
    """The standard future, with its own way to wait. So its `_condition` is a mere lock.

    A task that was sent ahead in a batch stays pending, and can still be cancelled.
    """

    def __init__(self):
        self._condition, self._state = new_lock(), PENDING
        self._job = self._index = self._result = self._exception = None
        self._waiters, self._done_callbacks = [], []

    def cancel(self):
        withdraw(self, False)
        return self.cancelled()

    def interrupt(self):
        """Cancel the task, or stop it if it is running."""
        withdraw(self, True)

    def exception(self, timeout=None):
        return error_of(self, timeout)

    def result(self, timeout=None):
        if (error := error_of(self, timeout)) is not None:
            raise error
        return self._result


cdef int withdraw(object future, bint stops) except -1:
    cdef SubmitJob job = future._job
    cdef bint has_callbacks = False
    if job is None:
        return 0
    error = CallCancelled("The task was interrupted.")
    with job.queue.lock:
        if not job.queue.is_running(job, future._index, error if stops else None):
            # One that waits to be run again has started, and so cannot be cancelled.
            if future._job is not None and (stops or future._state is PENDING):
                has_callbacks = job.finish(future, None, error, True)
    job.queue.dispatch()
    if has_callbacks:
        future._invoke_callbacks()
    return 0


cdef object error_of(object future, object timeout):
    cdef SubmitJob job = future._job
    cdef double deadline = INFINITY if timeout is None else now() + timeout
    try:
        if job is not None and not job.wait(future._index, deadline):
            raise TimeoutError(f"The task was not done after {timeout} s.")
    except KeyboardInterrupt:
        withdraw(future, True)
        raise
    if future._state is not FINISHED:
        raise CancelledError()
    return future._exception


def submit(Queue queue not None, function, tuple args, dict kwargs):
    cdef SubmitJob job = SubmitJob.__new__(SubmitJob)
    cdef Py_ssize_t size = 0
    job.prepare(queue, function)
    job.futures, job.loads_records, future = {}, True, TaskFuture()
    try:
        if is_definition(function):
            job.function = queue.capture(function)
            is_lone_scalar = len(args) == 1 and not kwargs and is_scalar(args[0])
            row = args[0] if is_lone_scalar else queue.capture((args, kwargs or None))
        else:  # its state may be among the arguments too
            job.function = queue.capture(partial(function, *args, **kwargs))
            row = queue.capture(((), None))
    except Exception as problem:
        queue.packer.name_argument(problem, function, args, kwargs)
        future._exception, future._state = problem, FINISHED
        return future
    with queue.lock:
        if queue.batches and is_alike(job, (<Batch>queue.batches[-1]).job):
            job = (<Batch>queue.batches[-1]).job
        else:
            size = size_of_row(job.function)
        future._job, future._index = job, job.pushed
        queue.push(job, [row], size + size_of_row(row))
        job.futures[future._index] = future
        queue.open_futures += 1
    queue.dispatch()
    return future


cdef bint is_alike(Job job, Job other) except -1:
    if type(other) is not SubmitJob or other.is_cancelled:
        return False
    if job.function is not other.function:
        if type(job.function) is not bytes or job.function != other.function:
            return False
    if job.folder != other.folder or len(job.context) != len(other.context):
        return False
    for variable, value in job.context.items():
        if other.context.get(variable, job) is not value:
            return False
    return True


@cython.final
cdef class MapJob(Job):
    """A task is no more than its row at first, and afterwards no more than its result."""

    cdef readonly Py_ssize_t done
    cdef readonly object total  # None until the input has ended
    cdef public object on_end  # may be called twice
    cdef object runs  # of (count, kind, content): by their first index, or as they come
    cdef Py_ssize_t taken

    cdef int deliver(self, Py_ssize_t first, Py_ssize_t count, int kind, object content) except -1:
        if type(self.runs) is dict:
            self.runs[first] = count, kind, content
        elif self.runs is not None:
            self.runs.append((count, kind, content))
        self.done += count
        if self.on_end is not None and self.done == self.total:
            self.queue.post(self.on_end)
        return self.notify() if self.is_ready(self.taken) else 0

    cdef bint is_ready(self, Py_ssize_t index) except -1:
        return index in self.runs if type(self.runs) is dict else self.runs is None or self.runs


@cython.final
cdef class MapResults:
    """The iterator of a `map`. When it ends early, so do the tasks.

    Dropping it counts as that only once it has been read from, since a map may be for its effects.
    """

    cdef readonly MapJob job
    cdef object source  # of the rows, until they have all been read
    cdef bint is_single  # whether the source gives lone arguments, and not tuples of them
    cdef Py_ssize_t rows_at_once
    cdef object function
    cdef object function_error
    cdef object make_room
    cdef double deadline
    cdef bint returns_exceptions
    cdef bint is_begun
    # The run of results that is being handed out
    cdef Py_ssize_t left
    cdef int kind
    cdef object content
    cdef Py_ssize_t offset

    def __init__(self, Queue queue not None, function, make_room, double deadline,
                 Py_ssize_t chunksize, bint ordered, bint return_exceptions):
        self.job = MapJob.__new__(MapJob)
        self.job.prepare(queue, function)
        self.job.chunksize, self.job.runs = chunksize, {} if ordered else deque()
        self.make_room, self.deadline = make_room, deadline
        self.function, self.returns_exceptions = function, return_exceptions
        try:
            self.job.function = queue.capture(function)
        except Exception as error:
            queue.packer.name_argument(error, function, (), None)
            self.function_error = error

    @classmethod
    def __class_getitem__(cls, item):
        return GenericAlias(cls, item)

    def __del__(self):
        if self.is_begun and self.end():
            self.job.queue.post(partial(self.job.queue.stop, self.job, closing_error()))

    def read(self, tuple iterables, buffersize):
        """Begin the tasks: `buffersize` of them, or with None all."""
        cdef MapJob job = self.job
        self.is_single = len(iterables) == 1
        # Any other may wait for its next item, and the tasks before that must not.
        is_at_hand = all([type(each) in (list, tuple, range) for each in iterables])
        self.rows_at_once = ROWS_AT_ONCE if is_at_hand else 1
        try:
            whole = iterables[0] if self.is_single and buffersize is None else None
            if type(whole) is range and self.function_error is None and not whole[2**62:]:
                job.total, self.make_room = len(whole), None
                self.push(whole, 0)
            else:
                self.source = rows_of(iterables)
                self.read_rows(-1 if buffersize is None else min(buffersize, 2**62))
        except BaseException:
            self.close()
            raise

    cdef int read_rows(self, Py_ssize_t most) except -1:
        cdef MapJob job = self.job
        cdef list rows = []
        cdef Py_ssize_t size = 0
        while most and self.source is not None:
            if not rows:
                PyErr_CheckSignals()
                if job.queue.queued_bytes > QUEUED_BYTES:
                    self.make_room()
            if (source := self.source) is None:  # another thread has closed the map
                break
            if (row := next_unlocked(source, rows)) is rows:
                self.source = self.make_room = None
                job.total = job.pushed + len(rows)
                break
            most -= 1
            error = self.function_error
            if error is None and not (self.is_single and is_scalar(row)):
                args = (row,) if self.is_single else row
                try:
                    row = job.queue.capture((args, None))
                except Exception as problem:
                    job.queue.packer.name_argument(problem, self.function, args, None)
                    error = problem
            if error is None:
                rows.append(row)
                size += size_of_row(row)
            if error is not None or len(rows) == self.rows_at_once or size > BATCH_BYTES:
                self.push(rows, size)
                rows, size = [], 0
            if error is not None:
                with job.queue.lock:
                    job.pushed += 1
                    job.deliver(job.pushed - 1, 1, ERROR, error)
        return self.push(rows, size) if rows else 0

    cdef int push(self, object rows, Py_ssize_t size) except -1:
        cdef Queue queue = self.job.queue
        with queue.lock:
            queue.push(self.job, rows, size)
        queue.dispatch()
        return 0

    def __iter__(self):
        return self

    def __next__(self):
        try:
            self.is_begun = True
            while self.left or self.take_run():
                if self.source is not None:
                    self.read_rows(1)
                if self.left:  # another thread may have closed the map meanwhile
                    return self.take_result()
        except BaseException:
            self.close()
            raise
        self.close()
        raise StopIteration

    cdef bint take_run(self) except -1:
        cdef MapJob job = self.job
        if job.taken < job.pushed and not job.wait(job.taken, self.deadline):
            raise TimeoutError(f"Result {job.taken} of the map was not ready in time.")
        if job.runs is None or job.taken == job.pushed:
            return False
        run = job.runs.pop(job.taken) if type(job.runs) is dict else job.runs.popleft()
        self.left, self.kind, self.content = <tuple>run
        self.offset = 0
        job.taken += self.left
        return True

    cdef object take_result(self):
        content = self.content
        self.left -= 1
        if not self.left:
            self.content = None
        if self.kind == VALUE:
            return content
        error = content
        try:
            if self.kind == RECORDS:
                return next_result(<bytes>content, &self.offset, self.job.queue.packer)
            if self.kind == CAPTURED:
                return self.job.queue.packer.restore(content)
        except Exception as problem:
            error = problem
        cdef bint is_shut_down = self.job.is_cancelled and type(error) is CancelledError
        if self.returns_exceptions and not is_shut_down:
            return error
        if isinstance(error, StopIteration):  # which would end the results without a word
            raise RuntimeError("A task of the map raised StopIteration.") from error
        raise error

    def close(self):
        """Cancel the tasks that wait, and stop those that run."""
        if self.end():
            self.job.queue.stop(self.job, closing_error())
        if self.job.on_end is not None:
            self.job.on_end()

    cdef bint end(self) except -1:
        """Whether there are tasks to stop. A finalizer calls this, so it takes no lock."""
        cdef MapJob job = self.job
        if job is None or job.runs is None:
            return False
        self.source = self.make_room = self.content = job.runs = None
        self.left, job.is_cancelled = 0, True
        job.notify()
        if job.on_end is not None:
            job.queue.post(job.on_end)
        return job.done < job.pushed


cdef object rows_of(tuple iterables):
    drop_lock()
    return iter(iterables[0]) if len(iterables) == 1 else zip(*iterables, strict=False)


cdef object closing_error():
    return CallCancelled("The task was stopped, since its map was closed.")
