"""Hands an Executor's tasks to its workers, on whichever thread finds a task and a worker free.

    submit, map -> queue -> one call for each worker -> its task thread
    job <------ the thread that waits for the job, or else one of the pool's <- the call's reply

A worker gets its next call only when it has answered the last, so a slow task holds up nothing and
a death can cost only one task. Quick tasks would then spend their time on round trips. So a call to
a worker on this host may carry a batch of one job's tasks, and its journal keeps both promises.

`lock` guards the queue and the lanes, and is never held while a call is sent. What is rare or may
block is left to the manager thread, which also calls `look`.
"""

cimport cython
from libc.math cimport INFINITY

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport Future, PyContext_Copy, PyContext_Enter, PyContext_Exit, Waiter
from rpcfast._runtime.thread_pool cimport SYSTEM, Pool, Task
from rpcfast._rpc.call cimport Call
from rpcfast._rpc.caller cimport Caller
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport CANCEL, Interceptor
from rpcfast._executor.jobs cimport CAPTURED, RECORDS, VALUE, Batch, Job, Queue
from rpcfast._executor.journal cimport BUSY, RAISED, RETURNED, Journal
from rpcfast._executor.task_thread cimport task_error, unpack_error, with_cause

import os
from collections import deque
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from threading import RLock

from rpcfast._executor import tuning
from rpcfast._rpc.agent import TASKS
from rpcfast.errors import CallTimeout, WorkerLost

cdef Py_ssize_t LARGEST_BATCH = tuning.LARGEST_BATCH, BATCH_GROWTH = tuning.BATCH_GROWTH
cdef Py_ssize_t BATCH_BYTES = tuning.BATCH_BYTES, SMALL_BYTES = tuning.SMALL_BYTES
cdef double BATCH_SECONDS = tuning.BATCH_SECONDS, RECALL_SECONDS = tuning.RECALL_SECONDS
cdef Py_ssize_t ANY_BYTES = 1 << 62
cdef Interceptor for_task_thread = Interceptor()
for_task_thread.key, for_task_thread.data = TASKS, True


@cython.final
cdef class Lane(Waiter):
    """One worker, as the scheduler sees it. It hangs on that worker's call."""

    cdef Scheduler scheduler
    cdef readonly Peer peer
    cdef public bint is_attached
    cdef public bint is_local
    cdef public Journal journal
    cdef public object supervised_pid
    cdef readonly double tasks_left
    cdef Batch batch  # what has been sent, and is neither delivered nor taken back
    cdef Call call
    cdef Py_ssize_t sent  # tasks in this call
    cdef Py_ssize_t delivered  # of those
    cdef bint is_observed  # by a profile or a trace
    cdef bint is_timed  # whether its running task has been seen to start
    cdef double look_at
    cdef readonly object stop_error

    def __init__(self, Scheduler scheduler, Peer peer, double tasks_left):
        self.scheduler, self.peer, self.tasks_left = scheduler, peer, tasks_left

    cpdef bint is_gone(self):
        return self.peer.lost_because is not None or self.peer.leaving

    cdef bint feeds(self, Future other) noexcept:
        return other is not None and other is self.batch.job.changed

    cdef int wake(self, Future future) except -1:
        cdef Answer answer
        cdef Job job = self.batch.job
        cdef list answered = job.answered or []  # allocating can switch threads, so it comes first
        cdef bint is_safe_anywhere = self.sent == 1 or not job.loads_records
        if job.changed is not None and job.changed.pollers and is_safe_anywhere:
            job.answered = job.answered or answered
            job.answered.append(self)
            return job.notify()
        answer = Answer.__new__(Answer)
        answer.of, answer.lane = self, SYSTEM
        return self.scheduler.caller.loop.submit(answer)


@cython.final
cdef class Answer(Task):
    cdef Lane of

    cdef int run(self, Pool pool) except -1:
        return self.of.scheduler.answered(self.of)

    cdef int discard(self, object error) except -1:
        self.of.scheduler.post(self.run_late)
        return 0

    def run_late(self):
        self.run(None)


@cython.final
cdef class Scheduler(Queue):
    """The manager thread is given `on_unready(lane, error)` for a lane that cannot take its next
    batch: it is lost, with that error, or used up, or must wait for its thread."""

    cdef readonly object token  # names this Executor to its workers
    cdef readonly set lanes
    cdef public bint is_closing
    cdef public bint wants_workers  # whether the manager is to hear that tasks are waiting
    cdef public object broken
    cdef Caller caller
    cdef list idle  # the last to answer is the first to be used, since it is still polling
    cdef object on_unready
    cdef int retries
    cdef double task_timeout
    cdef double next_look

    def __init__(self, post, on_unready, retries, double task_timeout):
        self.post, self.on_unready = post, on_unready
        self.retries, self.task_timeout = min(retries, 2**30), task_timeout
        self.lock, self.batches, self.idle, self.lanes = RLock(), deque(), [], set()
        self.token, self.wants_workers = int.from_bytes(os.urandom(7)), True

    def open(self, agent):
        self.caller, self.packer, self.poller = agent.caller, agent.packer, agent.loop

    cpdef object check_open(self):
        if self.broken is not None:
            raise BrokenProcessPool(*self.broken.args) from self.broken.__cause__
        if self.is_closing:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def has_tasks(self):
        with self.lock:
            return bool(self.batches) or any([(<Lane>each).batch for each in self.lanes])

    def demand(self):
        """About how many workers could be kept busy."""
        with self.lock:
            busy = sum([(<Lane>each).batch is not None for each in self.lanes])
            first = len((<Batch>self.batches[0]).rows) if self.batches else 1
            return busy + len(self.batches) + first - 1

    cdef int push(self, Job job, object rows, Py_ssize_t size) except -1:
        """Under the lock. `dispatch` must follow."""
        self.check_open()
        cdef Batch batch = self.batches[-1] if job.pushed and self.batches else None
        if batch is not None and can_extend(batch, job):
            batch.rows += rows
        elif rows:
            batch = Batch.__new__(Batch)
            batch.job, batch.first, batch.rows = job, job.pushed, rows
            self.batches.append(batch)
        else:
            return 0
        batch.size += size
        job.pushed += len(rows)
        self.queued_bytes += size
        return 0

    def add_idle(self, Lane lane not None):
        with self.lock:
            self.idle.append(lane)
        self.dispatch()

    cpdef object dispatch(self):
        cdef Lane lane
        while self.batches:
            with self.lock:
                lane = self.assign()
            if lane is None:
                break
            self.send(lane)

    cdef Lane assign(self):
        """Give the next batch to a free worker, if there are both."""
        cdef Batch batch
        cdef Lane lane
        cdef Py_ssize_t count
        while self.batches:
            batch = self.batches[0]
            if batch.job.is_cancelled or not batch.rows:
                self.drop(self.batches.popleft(), CancelledError())
            elif not batch.job.wanted(batch.first, 1):
                self.queued_bytes -= batch.split(1, 0).size
            elif not self.idle:
                if self.wants_workers:
                    self.wants_workers = False
                    self.post(None)
                break
            elif (<Lane>self.idle[-1]).is_gone():
                lane = self.idle.pop()
                self.post(partial(self.on_unready, lane, lane.peer.lost_error()))
            else:
                lane = self.idle.pop()
                count = <Py_ssize_t>min(self.batch_size(lane, batch.job), lane.tasks_left)
                count = batch.job.wanted(batch.first, count)
                if count >= len(batch.rows) and (count == 1 or batch.size <= BATCH_BYTES):
                    lane.batch = self.batches.popleft()
                else:
                    lane.batch = batch.split(count, BATCH_BYTES)
                self.queued_bytes -= lane.batch.size
                lane.sent, lane.delivered = len(lane.batch.rows), 0
                lane.is_timed, lane.look_at = False, INFINITY
                if lane.journal is not None:
                    lane.journal.open(lane.sent)
                if lane.sent > 1 or self.task_timeout != INFINITY:
                    self.look_again(lane, now() + RECALL_SECONDS)
                batch.job.start(lane.batch.first)
                return lane
        return None

    cdef double batch_size(self, Lane lane, Job job) noexcept:
        if lane.journal is not None:
            return job.batch_size
        return job.chunksize if self.task_timeout == INFINITY else 1

    cdef int look_again(self, Lane lane, double when) except -1:
        lane.look_at = when
        if when < self.next_look:
            self.next_look = when
            self.post(None)
        return 0

    cdef int send(self, Lane lane) except -1:
        cdef Job job = lane.batch.job
        cdef Call call
        # The rows are packed without the lock, while a recall may take some from the batch's list.
        rows = []  # allocating can switch threads, so it comes before the copy
        if type(lane.batch.rows) is list:
            (<list>rows).extend(lane.batch.rows)
        else:
            rows = lane.batch.rows
        args = self.token, job.folder if lane.is_local else None, job.label, job.function, rows
        context = PyContext_Copy(job.context)  # so that profiles and traces follow the task
        PyContext_Enter(context)
        try:
            call = self.caller.call(lane.peer, "rpc_async", job.full_name, args, None, 0,
                                    for_task_thread, job.label, False)
        except BaseException as error:
            with self.lock:
                if lane.stop_error is not None or (isinstance(error, Exception) and lane.sent == 1):
                    lane.batch.fail(error)
                else:  # it was Ctrl-C, or it is not known which task is to blame
                    job.batch_size = job.chunksize = 1
                    self.keep_only(lane, 0)
                self.release(lane)
            self.post(partial(self.add_idle, lane))
            if not isinstance(error, Exception):
                raise
            return 0
        finally:
            PyContext_Exit(context)
        lane.is_observed = len(call.info.interceptors or ()) != 1
        lane.call = call
        if lane.stop_error is not None:
            (<object>call).interrupt()
        return call.add_waiter(lane)

    cdef int release(self, Lane lane) except -1:
        lane.batch = lane.call = lane.stop_error = None
        if self.is_closing:
            self.post(None)
        return 0

    cdef int collect(self, Lane lane, Py_ssize_t keep) except -1:
        """Deliver the journal's results, and take back the unstarted tasks, but for `keep`."""
        cdef Py_ssize_t limit = lane.journal.recall(keep)
        cdef tuple found = lane.journal.read()
        cdef Batch done
        if found is not None:
            done = lane.batch.split(found[1], ANY_BYTES)
            lane.delivered += found[1]
            done.job.deliver(done.first, found[1], RECORDS, found[0])
        self.keep_only(lane, limit - lane.delivered)
        return lane.batch.job.start(lane.batch.first) if lane.batch.rows else 0

    cdef int keep_only(self, Lane lane, Py_ssize_t count) except -1:
        """Put a lane's other tasks back at the head of the queue. They must not be running."""
        cdef Batch rest = lane.batch
        if len(rest.rows) > count:
            lane.batch = rest.split(count, ANY_BYTES)
            self.queued_bytes += rest.size
            if rest.job.is_cancelled:
                self.drop(rest, CancelledError())
            elif self.broken is not None:
                self.drop(rest, self.broken)
            else:
                self.batches.appendleft(rest)
        return 0

    cdef int answered(self, object its_lane) except -1:
        cdef Lane lane = its_lane
        cdef Call call = lane.call
        cdef int kind = RAISED
        cdef double seconds = 0
        value = earlier = None
        if (error := call.error(True)) is None:
            kind, value, seconds, earlier = <tuple>call.outcome
        elif isinstance(error, WorkerLost) and not call.info.arrived:
            self.post(partial(self.on_unready, lane, error))
            return 0
        if error is None and kind == RAISED:
            error = unpack_error(self.packer, value, lane.peer.name)
        with self.lock:
            if kind == BUSY and lane.stop_error is None:
                self.keep_only(lane, 0)
            else:
                self.take_back_unstarted(lane, earlier, error is not None)
                self.resize(lane, seconds, error is None and kind == RETURNED)
                self.deliver_last(lane, value, error)
            self.release(lane)
            # A call that ended with no reply has left its worker busy.
            if kind == BUSY or lane.tasks_left <= 0 or not call.info.arrived:
                self.post(partial(self.on_unready, lane, None))
            else:
                self.idle.append(lane)
        self.dispatch()
        return 0

    cdef int take_back_unstarted(self, Lane lane, list earlier, bint has_failed) except -1:
        if lane.journal is not None:
            # An error from before the first task, as in loading the call, counts as that task's.
            return self.collect(lane, has_failed or lane.stop_error is not None)
        for captured in earlier or ():
            lane.batch.job.deliver(lane.batch.split(1, ANY_BYTES).first, 1, CAPTURED, captured)
            lane.delivered += 1
        # Without a reply nobody knows how far it has come.
        return self.keep_only(lane, 1) if lane.call.info.arrived else 0

    cdef int deliver_last(self, Lane lane, object value, object error) except -1:
        cdef Batch batch = lane.batch
        if not batch.rows:
            return 0
        if lane.stop_error is not None:
            if error is not None and error is not lane.stop_error:
                # It shows where the task was.
                return batch.fail(with_cause(lane.stop_error, error.__cause__))
            return batch.fail(lane.stop_error)
        if error is not None:
            return batch.fail(task_error(error))
        return batch.job.deliver(batch.first, 1, VALUE, value)

    cdef int resize(self, Lane lane, double seconds, bint has_returned) except -1:
        """Choose the size of the job's next batch."""
        cdef Py_ssize_t started = lane.delivered + len(lane.batch.rows)
        cdef double size = started
        lane.tasks_left -= started
        if lane.is_observed or <Py_ssize_t>lane.call.info.reply_bytes > SMALL_BYTES:
            size = 1
        elif started == lane.sent and has_returned:
            size *= min(<double>BATCH_GROWTH, BATCH_SECONDS / (seconds + 1e-9))
        elif seconds > BATCH_SECONDS:
            size *= BATCH_SECONDS / seconds
        lane.batch.job.batch_size = max(1, min(<Py_ssize_t>size, LARGEST_BATCH))
        return 0

    cdef int drop(self, Batch batch, object error) except -1:
        """Fail a queued batch, which is then empty."""
        self.queued_bytes -= batch.size
        if self.is_closing:
            self.post(None)
        return batch.split(len(batch.rows), ANY_BYTES).fail(error)

    cdef bint is_running(self, Job job, Py_ssize_t index, object stop_error) except -1:
        """Under the lock. If not, the task is done or is in the queue. If so, an error stops it."""
        cdef Lane lane
        for lane in self.lanes:
            if lane.batch is None or lane.batch.job is not job:
                continue
            if lane.journal is not None and 0 <= index - lane.batch.first < len(lane.batch.rows):
                self.collect(lane, 1)
            if lane.batch.rows and lane.batch.first == index:
                if stop_error is not None:
                    self.stop_lane(lane, stop_error)
                return True
        return False

    cpdef object stop(self, Job job, object error):
        """Cancel the waiting tasks of one job, or of all. With an error, stop the running ones."""
        cdef Batch batch
        cdef Lane lane
        with self.lock:
            for batch in list(self.batches):
                if job is None or batch.job is job:
                    batch.job.is_cancelled = True
                    self.drop(batch, CancelledError())
            for lane in list(self.lanes):
                if lane.batch is not None and (job is None or lane.batch.job is job):
                    if error is not None:
                        lane.batch.job.is_cancelled = True
                        self.stop_lane(lane, with_cause(error, None))
                    elif lane.journal is not None and len(lane.batch.rows) > 1:
                        lane.batch.job.is_cancelled = True
                        self.collect(lane, 1)
        self.post(None)

    cdef int stop_lane(self, Lane lane, object error) except -1:
        if lane.journal is not None:
            self.collect(lane, 1)
        if lane.stop_error is None and lane.batch.rows:
            lane.stop_error = error
            self.look_again(lane, now() + tuning.LAST_GRACE_SECONDS)
            if lane.call is not None:
                (<object>lane.call).interrupt()
        return 0

    # For the manager thread

    def call_when_free(self, Lane lane not None, folder):
        """A call that ends when the worker's thread is free, and has run the initializer."""
        args = self.token, folder if lane.is_local else None, "initializer", None, None
        return self.caller.call(lane.peer, None, None, args, None, 0, for_task_thread,
                                "wait_for_worker", False)

    def withdraw(self, Call call not None):
        call.withdraw(CANCEL)

    def look(self):
        """Recall slow batches, and stop tasks that are out of time.

        Returns when to look again, and the lanes whose tasks have not stopped within the grace.
        """
        cdef Lane lane
        cdef list stuck = []
        cdef double moment = now()
        with self.lock:
            self.next_look = 0  # this thread is awake
            for lane in self.lanes:
                if lane.batch is None or lane.look_at > moment:
                    continue
                if lane.stop_error is not None:
                    lane.look_at = INFINITY
                    stuck.append(lane)
                elif lane.is_timed:
                    lane.look_at = INFINITY
                    self.stop_lane(lane, CallTimeout(
                        f"{lane.batch.job.label} on {lane.peer.name!r} was stopped, since it ran "
                        f"for longer than the task_timeout of {self.task_timeout:g} s."
                    ))
                else:
                    self.look_at_start(lane, moment)
            self.next_look = min(
                [lane.look_at for lane in self.lanes if lane.batch is not None], default=INFINITY
            )
            return self.next_look, stuck

    cdef int look_at_start(self, Lane lane, double moment) except -1:
        if lane.call is None:
            pass
        elif lane.journal is None:
            lane.is_timed = lane.call.stage() == "sent"
        else:
            lane.is_timed = lane.journal.started() > 0
            if lane.is_timed or self.idle:  # on a busy host it may only be waiting for a core
                self.collect(lane, 1)
        lane.look_at = moment + (self.task_timeout if lane.is_timed else RECALL_SECONDS)
        return 0

    def give_up(self, Lane lane not None):
        """End the call of a task that does not stop, on a worker that cannot be replaced."""
        with self.lock:
            call, error = lane.call, lane.stop_error
        if call is not None and error is not None:
            (<Call>call).end(None, error, None)

    def lose(self, Lane lane not None, error):
        """The task that the lane may still have was running, or was on its way."""
        cdef bint has_started = True
        with self.lock:
            self.lanes.discard(lane)
            if lane.batch is None:
                return
            if lane.journal is not None:
                self.collect(lane, 1)  # a worker that is only held to be lost may still run
                has_started = lane.journal.recall(0) > 0
            else:
                has_started = lane.call.info.id is not None  # one that is leaving takes no calls
            lane.batch.unstarted_deaths += not has_started
            has_started |= lane.batch.unstarted_deaths >= tuning.UNSTARTED_DEATHS
            lane.batch.deaths += has_started
            if lane.stop_error is not None:
                lane.batch.fail(lane.stop_error)
            elif lane.batch.deaths > self.retries:
                lane.batch.fail(error)
            else:
                self.keep_only(lane, 0)
            self.release(lane)

    def forget_lanes(self):
        with self.lock:
            self.lanes.clear()
            self.idle.clear()

    def fail_queued(self, error):
        with self.lock:
            while self.batches:
                self.drop(self.batches.popleft(), error)


cdef bint can_extend(Batch batch, Job job) except -1:
    if batch.job is not job or batch.deaths or batch.unstarted_deaths:
        return False
    return len(batch.rows) < LARGEST_BATCH and batch.first + len(batch.rows) == job.pushed
