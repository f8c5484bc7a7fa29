"""The event loop, as a role that threads take in turn.

Waking a thread costs about as much as a whole round trip, so a message is handled by the thread
that reads it wherever that is safe:

- The *driver* reads the socket. A pool thread drives until there is a task, then gives up the
  role and runs the task itself. It spins briefly after work, and otherwise sleeps in poll().
- A thread that waits for a reply takes the role for a few milliseconds. It runs nobody else's
  tasks, since it may hold locks; for those it summons a pool thread.
- The *standby* looks in every TICK, without the GIL, and takes over if the role is vacant,
  nothing has moved and there is work. It dozes while the driver sleeps. A look can cost a virtual
  core 40 us, so on a worker that has run no task of late it naps for longer, until the next task.

The GIL guards the socket and all state. Fields that are also read without it go through atomic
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
from libc.string cimport memcmp
from posix.unistd cimport close, read, write

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport NO_WAIT, PENDING, Latch, Waiter
from rpcfast._transport.libzmq cimport DONTWAIT, SNDMORE, handle_of, receive, send_bytes, zmq, zmq_msg
from rpcfast._transport.polling cimport POLLIN, load, poll, pollfd, replace, sched_yield, swap
from rpcfast._transport.spinner cimport NO_RALLY, POOL_THREAD, WAITING_THREAD

import os

from zmq import FD


cdef extern from "pythread.h":
    int PyThread_acquire_lock_timed(void* lock, long long microseconds, int interruptible) nogil
    int PY_LOCK_ACQUIRED

cdef enum:
    NOBODY = 0
    BATCH = 64  # messages read before tasks get their turn
    TICK_MICROSECONDS = 700
    NAP_MICROSECONDS = 3000
    STALL_MICROSECONDS = 100
    QUIET_MICROSECONDS = 3000

cdef double LONGEST_POLL_SECONDS = 10e-3  # then a pool thread drives for the waiting one
cdef double PUMP_SECONDS = 200e-6  # reading, and working through the queue, take turns this often
cdef double DRAIN_SECONDS = 0.05
cdef double SHARED_SECONDS = 2e-3
cdef long long NAP_AFTER_MICROSECONDS = 50000


cdef inline long long in_microseconds(double seconds) noexcept nogil:
    return <long long>(seconds * 1e6)


@cython.final
cdef class Kick(Waiter):
    """Wakes a thread that sleeps on the socket, when its future is completed some other way."""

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

    def __init__(self, socket, Mailbox mailbox not None, int handler_limit):
        super().__init__("rpcfast-pool", handler_limit)
        self.socket = socket
        self.mailbox = mailbox
        self.senders = {}
        self.trash = []
        self.signal_fd = socket.getsockopt(FD)
        self.kick_fds[0], self.kick_fds[1] = os.pipe()
        self.spinner = Spinner(self.signal_fd)

    def start(self):
        """Begin to read. From now on only the loop may touch the socket."""
        self.handle = handle_of(self.socket)
        self.add_thread()

    def drain(self):
        """Read what has arrived, whoever drives."""
        cdef double until = now() + DRAIN_SECONDS
        while self.pump(None) == BATCH:
            if now() > until:
                self.depose()  # the socket will not signal what is left, so no driver may sleep on
                self.expect_traffic()
                break
        self.dispatch_queued()

    def send_back(self, bytes routing_id not None, bytes frame not None):
        """Send a frame against the flow, on a connection that a peer made, if it is still there."""
        if self.handle != NULL:
            send_bytes(self.handle, <char*>routing_id, len(routing_id), SNDMORE)
            send_bytes(self.handle, <char*>frame, len(frame), 0)
        self.drain()  # the send may have swallowed the socket's signal

    def route(self, bytes routing_id not None, sender):
        """Give frames with this routing id to a Link, to a function on the control thread, or to None."""
        self.senders.pop(routing_id, None)
        if sender is not None:
            self.senders[routing_id] = sender
        self.last_link = None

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
        self.handle = NULL
        self.closed = True
        self.spinner.io_thread = 0
        self.driver = self.sleeper = NOBODY
        self.close_kick_pipe()

    def close_kick_pipe(self):
        if self.kick_fds[0] >= 0:
            close(self.kick_fds[0])
            close(self.kick_fds[1])
            self.kick_fds[0] = self.kick_fds[1] = -1

    def close(self, error, double patience):
        self.handle = NULL
        self.closed = True
        self.depose()
        swap(&self.called, 1)
        self.ring()
        super().close(error, patience)
        while self.in_poll or self.pumping:
            with nogil:
                sched_yield()
        self.spinner.io_thread = 0
        self.close_kick_pipe()
        self.senders.clear()
        self.last_link = self.last_routing_id = None

    cdef int pump(self, Future until) except -1:
        """Read a batch. Less than BATCH means that the socket will signal its next message."""
        cdef zmq_msg routing_id, frame
        cdef int count = 0
        cdef double until_time = now() + PUMP_SECONDS
        if self.pumping:  # another thread is in the middle of a large copy or a finalizer
            with nogil:
                sched_yield()
            self.pumped_at = now()
            return BATCH
        # Reading on to the end takes system calls, which can wait until a quick answer has gone.
        cdef bint in_a_rally = self.is_armed and self.spinner.rally_core != NO_RALLY
        self.pumping, self.pumping_for = True, until
        self.pumping_thread = PyThread_get_thread_ident()
        self.is_armed = False
        zmq.msg_init(&routing_id)
        zmq.msg_init(&frame)
        try:
            while count < BATCH and self.handle != NULL:
                if receive(self.handle, &routing_id, DONTWAIT) < 0:
                    self.is_armed = True
                    break
                count += 1
                receive(self.handle, &frame, DONTWAIT)
                while zmq.msg_more(&frame) and receive(self.handle, &frame, DONTWAIT) == 0:
                    pass
                self.dispatch(<char*>zmq.msg_data(&routing_id), zmq.msg_size(&routing_id),
                              <char*>zmq.msg_data(&frame), zmq.msg_size(&frame))
                if until is not None and (until.state != PENDING or self.reply_task is not None):
                    return BATCH
                if now() > until_time or (in_a_rally and self.has_brief_task()):
                    return BATCH
        finally:
            zmq.msg_close(&routing_id)
            zmq.msg_close(&frame)
            self.pumping, self.pumping_for = False, None
            self.pumped_at = now()
            if self.trash:
                self.trash = []  # a finalizer may wait for a reply, so it must not run sooner
        return count

    cdef bint has_brief_task(self) noexcept:
        cdef int lane = self.next_lane()
        cdef TaskTiming timing = None if lane < 0 else (<Task>self.firsts[lane]).timing
        return timing is not None and timing.brief

    cdef int dispatch(self, const char* routing_id, size_t routing_id_size,
                      const char* data, size_t size) except -1:
        if (
            self.last_link is None
            or routing_id_size != <size_t>len(self.last_routing_id)
            or memcmp(routing_id, <char*>self.last_routing_id, routing_id_size)
        ):
            key = routing_id[:routing_id_size]
            sender = self.senders.get(key)
            if sender is None:
                return 0
            if type(sender) is not Link:
                return self.mailbox.post(sender, ())
            self.last_routing_id = key
            self.last_link = <Link>sender
        return self.last_link.receive(data, size)

    cdef int hand_over(self, Future future, Task task) except -1:
        """Queue the task that will complete a future, or keep it if this thread waits for that."""
        if future is self.pumping_for and self.reply_task is None:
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

    cdef int drive(self) except -1:
        self.tokens += 2
        cdef Token token = self.tokens + POOL_THREAD
        cdef bint warm = self.worked_at > 0, is_first = True
        cdef int count
        self.worked_at = 0
        self.driver, self.driver_thread = token, PyThread_get_thread_ident()
        while self.driver == token and not self.closed:
            count = 0 if is_first and warm and self.is_armed else self.pump(None)
            is_first = False
            self.looks += 1
            if self.next_lane() >= 0:
                break
            warm = (warm or count > 0) and self.spinner.may_spin(token, self.pumped_at)
            self.in_poll += 1
            with nogil:
                if count < BATCH:
                    if not (warm and self.spinner.spin(&self.driver, token, NULL)):
                        self.sleep(token, -1)
            self.in_poll -= 1
            warm = False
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
        if self.driver == NOBODY and self.worked_at - self.pumped_at > PUMP_SECONDS:
            self.pump(None)
        return self.cover_for(task)

    cdef int cover_for(self, Task task) except -1:
        """See that the socket and the queue are looked after while this thread runs a task."""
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

    cdef void sleep(self, Token token, int milliseconds) noexcept nogil:
        cdef pollfd fds[2]
        cdef char byte
        fds[0] = pollfd(self.signal_fd, POLLIN, 0)
        fds[1] = pollfd(self.kick_fds[0], POLLIN, 0)
        self.spinner.end_rally()
        if not replace(&self.sleeper, NOBODY, token):
            return
        # `depose` writes `driver` and then reads `sleeper`, so one of us sees the other.
        if load(&self.driver) == token:
            poll(fds, 2, milliseconds)
        if not replace(&self.sleeper, token, NOBODY):
            while read(self.kick_fds[0], &byte, 1) < 0:
                pass

    # Waiting threads

    cdef int wait_for(self, Future future, double deadline) except -1:
        if deadline == NO_WAIT or self.closed or self.awaited is not None:
            return self.expect_traffic()
        cdef Task reply_task = None
        self.depose()
        self.tokens += 2
        cdef Token token = self.tokens + WAITING_THREAD
        self.driver, self.driver_thread = token, PyThread_get_thread_ident()
        try:
            self.keep_standby()
            reply_task = self.drive_for(future, token, min(deadline, now() + LONGEST_POLL_SECONDS))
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
        return 0

    cdef Task drive_for(self, Future future, Token token, double until):
        """Read until the future is done, or return the task that will complete it."""
        cdef bint warm = self.spinner.may_spin(token, self.pumped_at), found, is_first = True
        cdef Task reply_task
        cdef int count
        while self.driver == token:
            self.awaited = future
            try:
                count = 0 if is_first and self.is_armed else self.pump(future)
                is_first = False
                reply_task = self.reply_task
                if self.queued:
                    self.shared_until = self.pumped_at + SHARED_SECONDS
                    self.dispatch_queued()
                    return reply_task
                if future.state != PENDING or reply_task is not None or self.pumped_at > until:
                    return reply_task
                self.in_poll += 1
                with nogil:
                    found = count >= BATCH or (
                        warm and self.spinner.spin(&self.driver, token, &future.state)
                    )
                self.in_poll -= 1
            finally:
                self.awaited = self.reply_task = None
            if not found:
                warm = False
                self.sleep_for(future, token, until)
        return None

    cdef int sleep_for(self, Future future, Token token, double until) except -1:
        """Sleep on the socket as its driver. Another waiting thread may take the role meanwhile."""
        cdef Kick kick = Kick.__new__(Kick)
        kick.loop, kick.token = self, token
        future.add_waiter(kick)
        self.in_poll += 1
        with nogil:
            self.sleep(token, <int>(max(0.0, until - now()) * 1000) + 1)
        self.in_poll -= 1
        return future.remove_waiter(kick)

    cdef int expect_traffic(self) except -1:
        if self.driver != NOBODY and not self.pumping:
            if self.driver_thread == <unsigned long>PyThread_get_thread_ident():
                self.driver = NOBODY  # a finalizer is about to wait, on the thread that drives
        if self.driver == NOBODY:
            self.summon()
        elif self.driver & 1 == WAITING_THREAD:
            self.shared_until = now() + SHARED_SECONDS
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
        self.has_standby = False
        self.called = self.dozing = self.napping = 0
        if stalled and looks == self.looks and self.last_timing is not None:
            if self.running[0] + self.running[1]:
                self.last_timing.slow = True
        return 0

    cdef long long next_look(self) noexcept nogil:
        swap(&self.napping, 1)  # `before_task` writes `task_at`, and then reads this
        if in_microseconds(now()) - <long long>load(&self.task_at) > NAP_AFTER_MICROSECONDS:
            return NAP_MICROSECONDS
        swap(&self.napping, 0)
        return TICK_MICROSECONDS

    cdef bint watch(self) noexcept nogil:
        """Return when called (False), or when the loop has stood still and is needed (True)."""
        cdef pollfd fd = pollfd(self.signal_fd, POLLIN, 0)
        cdef long long wait, still
        while not load(&self.called):
            # Whoever ends the driver's sleep reads `dozing` afterwards, in `keep_standby`.
            swap(&self.dozing, 1)
            if load(&self.sleeper):
                wait = -1
            else:
                wait = self.next_look()
                swap(&self.dozing, 0)
            if PyThread_acquire_lock_timed(self.bell, wait, 0) == PY_LOCK_ACQUIRED:
                swap(&self.rung, 0)
                continue
            self.spinner.check_rally(now())
            still = in_microseconds(now()) - <long long>load(&self.moved_at)
            if load(&self.driver) != NOBODY or still < STALL_MICROSECONDS:
                continue
            # With nothing to do, taking over would only take the GIL from a short handler.
            if load(&self.queued) or not load(&self.is_armed) or poll(&fd, 1, 0):
                return True
            if still > QUIET_MICROSECONDS:
                return True
        return False
