"""The event loop, as a role that threads take in turn.

Waking a thread costs about as much as a whole round trip, so a message is handled by the thread
that reads it wherever that is safe:

- The *driver* reads frames. A pool thread drives until there is a task, then gives up the
  role and runs the task itself. It spins briefly after work, and otherwise sleeps in poll().
- A thread that waits for a reply takes the role for a few milliseconds. It runs nobody else's
  tasks, since it may hold locks; for those it summons a pool thread.
- The *standby* looks in at intervals, without the GIL, and takes over if the role is vacant,
  nothing has moved and there is work. It dozes while the driver sleeps or keeps the role, and looks
  less often on a worker that has run no task of late.

The runtime lock guards all state. Fields that are also read without it go through atomic
operations there.
"""

cimport cython
from cpython.pythread cimport (
    NOWAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_get_thread_ident,
    PyThread_release_lock,
)
from posix.unistd cimport close, read, write

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport NO_WAIT, PENDING, Latch, Waiter, free_abandoned
from rpcfast._runtime.lock cimport FREE_THREADED
from rpcfast._runtime.tuning cimport FREEING_MS
from rpcfast._transport.shared_memory.blocks cimport pause_collector, resume_collector
from rpcfast._transport.polling.spinner cimport (
    POOL_THREAD, SOCKET_READABLE, TIMED_OUT, WAITING_THREAD
)
from rpcfast._transport.polling.system cimport POLLIN, is_readable, poll, pollfd, sched_yield
from rpcfast._transport.tuning cimport (
    BATCH_FRAMES,
    BATCH_TIME,
    DRAIN_TIME,
    LONGEST_DRIVE_TIME,
    QUIET_TIME,
    SHARED_TIME,
    STALL_TIME,
    STANDBY_IDLE_AFTER,
    STANDBY_IDLE_TIME,
    STANDBY_TIME,
)
from rpcfast._wire.atomics cimport load, replace, swap

import os


cdef extern from "pythread.h":
    int PyThread_acquire_lock_timed(void* lock, long long microseconds, int interruptible) nogil
    int PY_LOCK_ACQUIRED

cdef enum:
    NOBODY = 0


cdef inline long long in_microseconds(double seconds) noexcept nogil:
    return <long long>(seconds * 1e6)


cdef inline bint must_read(Loop loop) noexcept:
    """Whether there may be frames of which neither the doorbell nor the socket will tell."""
    return loop.pumping or loop.reader.has_input()


cdef inline bint is_part_of(Future future, Future awaited) noexcept:
    return future is awaited or (future.waiters is not None and future.waiters.feeds(awaited))


@cython.final
cdef class Kick(Waiter):
    """Wakes a thread that sleeps as the driver, when its future is completed some other way."""

    cdef Loop loop
    cdef Token token

    cdef int wake(self, Future future) except -1:
        if self.loop.driver == self.token:
            self.loop.depose()
        return 0


@cython.final
cdef class Loop(Pool):
    def __cinit__(self):
        self.kick_fds[0] = self.kick_fds[1] = -1
        self.bell = PyThread_allocate_lock()
        if self.bell == NULL:
            raise MemoryError()
        PyThread_acquire_lock(self.bell, NOWAIT_LOCK)

    def __dealloc__(self):
        if self.bell != NULL:
            PyThread_free_lock(self.bell)

    def __init__(self, Reader reader not None, int handler_limit, bint polls, bint has_quota):
        super().__init__("rpcfast-pool", handler_limit)
        self.reader = reader
        self.spinner = Spinner(reader.signal_fd, reader.doorbell, polls, has_quota)
        self.trash = []
        self.kick_fds[0], self.kick_fds[1] = os.pipe()

    def start(self):
        self.reader.start()
        self.add_thread()

    def drain(self):
        """Read what has arrived, whoever drives."""
        cdef double until = now() + DRAIN_TIME / 1e6
        self.reader.is_armed = False
        self.reader.find_unread()
        self.pump(None)
        while must_read(self):
            if now() > until:
                self.depose()  # nothing will signal what is left, so no driver may sleep on
                self.expect_traffic()
                break
            self.pump(None)
        self.dispatch_queued()

    def read_unannounced(self):
        """Read frames whose writer died, or was stopped, before it could wake us."""
        if self.sleeper and self.reader.find_unread():
            self.drain()

    cdef int submit(self, Task task) except -1:
        self.enqueue(task)
        return 0 if self.is_reading_here() else self.dispatch_queued()

    cdef int settle(self, Future future, object value, object error) except -1:
        self.note_sleeper(future)
        return Pool.settle(self, future, value, error)

    cdef int note_sleeper(self, Future future) except -1:
        """A thread that sleeps until its reply comes is likely to do so again."""
        if type(future.waiters) is Latch and self.is_reading_here():
            self.expect_traffic()
        return 0

    cdef bint is_reading_here(self) noexcept:
        return self.pumping and self.pumping_thread == <unsigned long>PyThread_get_thread_ident()

    cdef int free_later(self, object value) except -1:
        """Hold a value until the batch is read, since its finalizer may wait for a reply."""
        self.trash.append(value)
        return 0

    cdef int dispatch_queued(self) except -1:
        """See to it that queued tasks get a thread."""
        if self.next_lane() >= 0:
            self.summon()
        return 0

    def detach(self):
        """In a forked child: forget the socket and the threads, which are the parent's."""
        self.reader.detach()
        self.closed = True
        self.spinner.placement.io_thread = 0
        self.driver = self.sleeper = NOBODY
        self.close_pipes()

    def close_pipes(self):
        self.reader.close_wake_pipe()
        if self.kick_fds[0] >= 0:
            close(self.kick_fds[0])
            close(self.kick_fds[1])
            self.kick_fds[0] = self.kick_fds[1] = -1

    def close(self, error, double patience):
        self.reader.detach()
        self.closed = True
        self.depose()
        swap(&self.called, 1)
        self.ring()
        super().close(error, patience)
        while self.in_poll or self.pumping:
            with nogil:
                sched_yield()
        self.spinner.placement.io_thread = 0
        self.close_pipes()

    cdef int pump(self, Future until) except -1:
        """Read a batch, and return how many frames it had."""
        cdef Reader reader = self.reader
        cdef int count = 0
        cdef double began = now()
        if self.pumping:  # another thread is in the middle of a large copy or a finalizer
            with nogil:
                sched_yield()
            self.pumped_at = now()
            return 0
        # Reading on to the end takes system calls, which can wait until a quick answer has gone.
        cdef bint may_stop_early = self.has_waited
        self.pumping, self.pumping_for, self.has_waited = True, until, False
        self.pumping_thread = PyThread_get_thread_ident()
        self.pumped_at = began
        reader.refresh(began)
        pause_collector()
        try:
            while count < BATCH_FRAMES and reader.read_one():
                count += 1
                if reader.since_ring or count % 8 == 0:  # a ring's frames are all quick to read
                    self.pumped_at = now()
                if until is not None and (until.state != PENDING or self.reply_task is not None):
                    break
                if may_stop_early and not reader.ready and self.has_brief_task():
                    break
                if self.pumped_at - began > BATCH_TIME / 1e6:
                    break
        finally:
            self.pumping, self.pumping_for = False, None
            resume_collector()
            while self.trash and not self.pumping:
                self.trash.pop()  # a finalizer may wait for a reply, so it must not run sooner
        return count

    cdef bint has_brief_task(self) noexcept:
        cdef int lane = self.next_lane()
        cdef TaskTiming timing = None if lane < 0 else (<Task>self.firsts[lane]).timing
        return timing is not None and timing.brief

    cdef int hand_over(self, Future future, Task task) except -1:
        """Queue the task that will complete a future, or keep it if this thread waits for that."""
        if self.reply_task is None and is_part_of(future, self.pumping_for):
            self.reply_task = task
            return 0
        self.note_sleeper(future)
        return self.submit(task)

    # Pool threads

    cdef bint attend(self) except -1:
        self.looks += 1
        if self.driver == NOBODY:
            self.drive()
        elif not self.has_standby:
            self.stand_by()
        else:
            return False
        return True

    cdef int take_over_reading(self) except -1:
        if self.driver != NOBODY and self.driver & 1 == WAITING_THREAD:
            return 0
        self.depose()
        return self.drive()

    cdef int drive(self) except -1:
        self.tokens += 2
        cdef Token token = self.tokens + POOL_THREAD
        cdef bint warm = self.worked_at > 0, is_first = True
        self.worked_at = 0
        self.driver, self.driver_thread = token, PyThread_get_thread_ident()
        while self.driver == token and not self.closed:
            if not (is_first and warm) or must_read(self):
                warm |= self.pump(None) > 0
            is_first = False
            self.looks += 1
            if self.next_lane() >= 0 or self.driver != token:
                break
            if not must_read(self):
                if not (warm and self.spin(token, NULL)):
                    self.sleep(token, FREEING_MS if FREE_THREADED else -1)
                warm = False
            free_abandoned()
        if self.driver == token:
            self.driver = NOBODY
        self.moved_at = in_microseconds(self.pumped_at)
        return 0

    cdef int before_task(self, Task task) except -1:
        self.looks += 1
        self.last_timing = task.timing
        self.worked_at = now()
        self.moved_at = self.task_at = in_microseconds(self.worked_at)
        if swap(&self.napping, 0):
            self.ring()
        if self.driver == NOBODY and self.worked_at - self.pumped_at > BATCH_TIME / 1e6:
            self.pump(None)
        return self.cover_for(task)

    cdef int cover_for(self, Task task) except -1:
        """See that the reader and the queue are looked after while this thread runs a task."""
        if self.driver != NOBODY or (task.timing is not None and task.timing.slow):
            if self.next_lane() >= 0:
                return self.summon()
        return self.keep_standby()

    cdef int will_block(self) except -1:
        Pool.will_block(self)
        return self.expect_traffic()

    cdef int summon(self) except -1:
        if self.driver != NOBODY and self.driver & 1 == POOL_THREAD:
            self.depose()
        elif self.has_standby:
            if not swap(&self.called, 1):
                self.ring()
        else:
            self.add_thread()
        return 0

    cdef void depose(self) noexcept:
        swap(&self.driver, NOBODY)
        if swap(&self.sleeper, NOBODY):
            write(self.kick_fds[1], b"!", 1)

    cdef bint spin(self, Token token, int* state) noexcept:
        """Poll, if that is likely to pay. False if the driver should sleep now."""
        cdef bint by_ring = self.reader.since_ring <= 2  # a few frames take the socket even so
        cdef int outcome
        if not self.spinner.may_spin(token, self.pumped_at, by_ring):
            return False
        self.in_poll += 1
        with nogil:
            outcome = self.spinner.spin(&self.driver, token, state, by_ring)
        self.in_poll -= 1
        self.has_waited = True
        if outcome == SOCKET_READABLE:
            self.reader.is_armed = False
        # Another thread may have read meanwhile, and left frames that nothing will signal.
        return outcome != TIMED_OUT or must_read(self)

    cdef void sleep(self, Token token, int milliseconds) noexcept:
        cdef pollfd fds[3]
        cdef char byte
        cdef int wake_fd = -1 if self.reader.wake_pipe is None else self.reader.wake_pipe.descriptor
        fds[0] = pollfd(self.reader.signal_fd, POLLIN, 0)
        fds[1] = pollfd(self.kick_fds[0], POLLIN, 0)
        fds[2] = pollfd(wake_fd, POLLIN, 0)
        if self.driver == token:
            self.reader.empty_wake_pipe()
        if self.reader.doorbell.begin_sleep():
            self.in_poll += 1
            with nogil:
                self.spinner.placement.end_burst()
                if replace(&self.sleeper, NOBODY, token):
                    # `depose` writes `driver` and then reads `sleeper`: one of us sees the other.
                    if load(&self.driver) == token:
                        poll(fds, 3, milliseconds)
                    if not replace(&self.sleeper, token, NOBODY):
                        while read(self.kick_fds[0], &byte, 1) < 0:
                            pass
            self.in_poll -= 1
        self.reader.doorbell.end_sleep()
        self.has_waited = True
        self.reader.was_woken |= fds[2].revents != 0
        if fds[0].revents:
            self.reader.is_armed = False

    # Waiting threads

    cdef int wait_for(self, Future future, double deadline) except -1:
        if deadline == NO_WAIT:
            return self.expect_traffic()
        deadline = min(deadline, now() + LONGEST_DRIVE_TIME / 1e6)
        while self.take_turn(future, deadline) and future.state == PENDING:
            if now() > deadline:  # it waits for more replies than the one just loaded
                return self.expect_traffic()
        return 0

    cdef bint take_turn(self, Future future, double deadline) except -1:
        """Drive for a future, and say whether that ended in loading a reply."""
        if self.closed or self.awaited is not None:
            self.expect_traffic()
            return False
        cdef Task reply_task = None
        self.depose()
        self.tokens += 2
        cdef Token token = self.tokens + WAITING_THREAD
        self.driver, self.driver_thread = token, PyThread_get_thread_ident()
        try:
            self.keep_standby()
            reply_task = self.drive_for(future, token, deadline)
        finally:
            if self.driver == token:
                self.driver = NOBODY
            self.moved_at = in_microseconds(self.pumped_at)
        if (future.state == PENDING and reply_task is None) or self.pumped_at < self.shared_until:
            self.expect_traffic()
        else:
            self.keep_standby()
        if reply_task is not None:
            try:
                reply_task.run(self)
            finally:
                self.dispatch_queued()
        return reply_task is not None

    cdef Task drive_for(self, Future future, Token token, double until):
        """Read until the future is done, or return the task that will complete it."""
        cdef bint warm = True, must_sleep, is_first = True
        cdef Task reply_task
        while self.driver == token:
            self.awaited = future
            try:
                if not is_first or must_read(self):
                    self.pump(future)
                is_first = False
                reply_task = self.reply_task
                if self.queued:
                    self.shared_until = self.pumped_at + SHARED_TIME / 1e6
                    self.dispatch_queued()
                    return reply_task
                if future.state != PENDING or reply_task is not None or self.pumped_at > until:
                    return reply_task
                must_sleep = not (must_read(self) or (warm and self.spin(token, &future.state)))
            finally:
                self.awaited = self.reply_task = None
            if must_sleep:
                if until - now() < 1e-3:  # the shortest sleep would overrun
                    return None
                warm = False
                self.sleep_for(future, token, until)
        return None

    cdef int sleep_for(self, Future future, Token token, double until) except -1:
        """Sleep as the driver. Another waiting thread may take the role meanwhile."""
        cdef Kick kick = Kick.__new__(Kick)
        kick.loop, kick.token = self, token
        future.add_waiter(kick)
        if not must_read(self):
            self.sleep(token, <int>(max(0.0, until - now()) * 1000) + 1)
        return future.remove_waiter(kick)

    cdef int expect_traffic(self) except -1:
        if self.driver != NOBODY and not self.pumping:
            if self.driver_thread == <unsigned long>PyThread_get_thread_ident():
                self.driver = NOBODY  # a finalizer is about to wait, on the thread that drives
        if self.driver == NOBODY:
            self.summon()
        elif self.driver & 1 == WAITING_THREAD:
            self.shared_until = now() + SHARED_TIME / 1e6
        return 0

    # The standby

    cdef int keep_standby(self) except -1:
        if not self.has_standby:
            return self.add_thread()
        if swap(&self.dozing, 0):
            self.ring()
        return 0

    cdef void ring(self) noexcept:
        if not swap(&self.rung, 1):
            PyThread_release_lock(self.bell)

    cdef int stand_by(self) except -1:
        cdef bint stalled
        cdef Token looks
        self.has_standby = True
        with nogil:
            stalled = self.watch()
            looks = load(&self.looks)
        self.has_standby = self.reader.is_armed = False
        self.called = self.dozing = self.napping = 0
        if stalled and looks == self.looks and self.last_timing is not None:
            if self.running[0] + self.running[1]:
                self.last_timing.slow = True
        return 0

    cdef long long next_look(self) noexcept nogil:
        swap(&self.napping, 1)  # `before_task` writes `task_at`, and then reads this
        if in_microseconds(now()) - <long long>load(&self.task_at) > STANDBY_IDLE_AFTER:
            return STANDBY_IDLE_TIME
        swap(&self.napping, 0)
        return STANDBY_TIME

    cdef bint watch(self) noexcept nogil:
        """Return when called (False), or when the loop has stood still and is needed (True)."""
        cdef long long wait, still
        cdef Token driver = NOBODY, last_driver
        cdef double until = now() + FREEING_MS * 1e-3
        while not load(&self.called):
            # Whoever ends the driver's turn reads `dozing` afterwards, in `keep_standby`. A turn
            # that outlasts a look may be waiting for a core, and looking on would take it from it.
            swap(&self.dozing, 1)
            last_driver, driver = driver, load(&self.driver)
            if load(&self.sleeper) or (driver != NOBODY and driver == last_driver):
                wait = FREEING_MS * 1000 if FREE_THREADED else -1
            else:
                wait = self.next_look()
                swap(&self.dozing, 0)
            if PyThread_acquire_lock_timed(self.bell, wait, 0) == PY_LOCK_ACQUIRED:
                swap(&self.rung, 0)
                continue
            self.spinner.placement.check_burst(now())
            if FREE_THREADED and now() > until:
                return False
            still = in_microseconds(now()) - <long long>load(&self.moved_at)
            if load(&self.driver) != NOBODY or still < STALL_TIME:
                continue
            # With nothing to do, taking over would only take the GIL from a short handler.
            if load(&self.queued) or self.reader.has_input() or self.reader.doorbell.has_rung():
                return True
            if still > QUIET_TIME or is_readable(self.reader.signal_fd):
                return True
        return False
