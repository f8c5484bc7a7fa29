"""Polls the doorbell and the socket's descriptor in place of sleeping, for as long as that pays.

A poller yields its core between looks, so that the worker it waits for can run there. Beside
someone's real work a yield costs a whole time slice. After one such yield, and always under a CPU
quota, it is *calm*: it polls only for frames that come by ring, briefly, and without yielding.

Threads call in without the GIL, and may overlap. A lost update can only misjudge one poll.
"""

cimport cython

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport PENDING
from rpcfast._transport.polling.affinity cimport (
    change_core,
    has_core_for_each,
    keep_off_core,
    present_core,
    schedule_as_batch,
    take_displacements,
)
from rpcfast._transport.polling.system cimport is_readable, sched_yield
from rpcfast._transport.tuning cimport (
    BRIEF_POLL_TIME,
    BURST_SCORE,
    CROWDED_TIME,
    CROWDED_TIME_ON_ONE_CORE,
    DISPLACEMENTS_PER_POLL,
    HOT_POLL_TIME,
    LONGEST_CALM_TIME,
    POLL_CREDIT,
    POLL_RETRY,
    POLL_TIME,
    POLLS_PER_COUNT,
    QUICK_POLL_TIME,
    SETTLE_TIME,
    SHARED_POLLS,
    SLOW_POLL_PENALTY,
    STALLED_BURST_TIME,
    SWITCH_TIME,
)
from rpcfast._wire.atomics cimport load, pause, swap

import os


@cython.final
cdef class Spinner:
    def __init__(self, int signal_fd, Doorbell doorbell not None, bint is_enabled, bint has_quota):
        self.signal_fd, self.doorbell = signal_fd, doorbell
        self.is_enabled, self.has_quota = is_enabled, has_quota
        self.crowded_time = CROWDED_TIME_ON_ONE_CORE if os.cpu_count() == 1 else CROWDED_TIME
        self.placement = Placement()
        self.patience[0] = self.patience[1] = Patience(POLL_CREDIT, 0)

    cdef bint may_spin(self, Token token, double time, bint by_ring) noexcept:
        """`time` is any recent one. `by_ring` is how frames have come of late."""
        cdef Patience* patience = &self.patience[token & 1]
        if not self.is_enabled:
            return False
        if not by_ring and (self.has_quota or (time < self.calm_until and now() < self.calm_until)):
            return False
        if patience.credit > 0:
            return True
        patience.skipped += 1
        return patience.skipped % POLL_RETRY == 0

    cdef int spin(self, Token* driver, Token token, int* state, bint by_ring) noexcept nogil:
        """Poll for a frame, a new driver or a future's end."""
        cdef Patience* patience = &self.patience[token & 1]
        cdef double before, after = now()
        cdef bint is_calm = self.has_quota or after < self.calm_until
        cdef double until = after + (BRIEF_POLL_TIME if is_calm else POLL_TIME) / 1e6
        cdef int outcome = TIMED_OUT
        if not by_ring:
            self.placement.note_poll(after, token & 1 == POOL_THREAD)
        elif token & 1 == POOL_THREAD:
            self.placement.note_ring_poll(after, self.shares_core and not is_calm)
        while outcome == TIMED_OUT and after < until:
            if is_calm or (by_ring and not self.shares_core):
                if rings_soon(self.doorbell, after + HOT_POLL_TIME / 1e6):
                    outcome = WOKEN
                    break
                after = now()
            if not is_calm:
                before = after
                sched_yield()
                after = now()
                self.shares_core = after - before > SWITCH_TIME / 1e6
                if after - before > self.crowded_time / 1e6:
                    calm_down(self, after)
            if self.doorbell.has_rung():
                outcome = WOKEN
            elif is_readable(self.signal_fd):
                outcome = SOCKET_READABLE
            elif load(driver) != token or (state != NULL and load(state) != PENDING):
                return WOKEN
        patience.credit = max(0, patience.credit - 1) if outcome == TIMED_OUT else POLL_CREDIT
        return outcome


cdef inline bint rings_soon(Doorbell doorbell, double until) noexcept nogil:
    cdef int _i
    while True:
        for _i in range(16):  # a look costs less than reading the clock
            if doorbell.has_rung():
                return True
            pause()
        if now() > until:
            return False


cdef void calm_down(Spinner spinner, double time) noexcept nogil:
    """For twice as long as the last time, if the host was busy again at once."""
    if time - spinner.calm_until > 0.05:
        spinner.calm_seconds = 0.001
    spinner.calm_seconds = min(LONGEST_CALM_TIME / 1e6, spinner.calm_seconds * 2)
    spinner.calm_until = time + spinner.calm_seconds


@cython.final
cdef class Placement:
    """On which cores libzmq's I/O thread and a polling pool thread run, during a burst of calls.

    A message through ZeroMQ wakes the I/O thread twice. To run at once on a busy core, it has the
    kernel interrupt that core, which in a virtual machine can cost a third of a round trip. A
    poller yields anyway. So during a *burst*, a long run of polls in quick succession, the I/O
    thread is scheduled as SCHED_BATCH, which interrupts nobody, and is kept off the polling
    thread's core. It would then wait behind real work, so the burst ends as soon as any thread sees
    that the polling has paused. If the other cores have real work, keeping it there stalls the
    burst, and is tried ever more rarely.

    The kernel also lets two workers poll on one core, in turns, while another core has only their
    I/O threads. A pool thread that sees this moves to another. The user's own threads are never
    moved.

    Each of the three pays. On two virtual cores a small call over TCP takes 59 us with all of them,
    108 without SCHED_BATCH, 76 without keeping the I/O thread off the core, and 80 without the
    move.

    Rings need only the move. The kernel wakes a reader on its writer's core, and takes tens of
    milliseconds to part them. Meanwhile a small call takes 7 us in place of 2.7.

    Threads set the I/O thread up one at a time. `io_thread` is its id, or 0 to leave it alone.
    """

    def __cinit__(self):
        self.core = NO_BURST

    cdef void note_ring_poll(self, double time, bint shares_core) noexcept nogil:
        self.shared_polls = self.shared_polls + 1 if shares_core else 0
        if self.shared_polls >= SHARED_POLLS and time - self.moved_at > SETTLE_TIME / 1e6:
            self.shared_polls, self.moved_at = 0, time
            if has_core_for_each():
                change_core()

    cdef void note_poll(self, double time, bint may_move) noexcept nogil:
        cdef int core
        self.check_burst(time)
        if time - self.polled_at < QUICK_POLL_TIME / 1e6:
            self.score = min(self.score + 1, <int>BURST_SCORE)
        else:
            self.score -= SLOW_POLL_PENALTY
        self.polled_at = time
        if self.score <= 0:
            self.end_burst()
        elif self.score == BURST_SCORE:
            if self.core == NO_BURST or time - self.set_up_at > SETTLE_TIME / 1e6:
                self.set_up_at = time
                if self.core < 0:
                    self.pinned_at = time
                core = max(present_core(), 0) if time > self.pin_after else <int>ANY_CORE
                self.set_up_io_thread(core)
        self.polls += may_move
        if may_move and self.polls % POLLS_PER_COUNT == 0:
            if take_displacements() > POLLS_PER_COUNT * DISPLACEMENTS_PER_POLL:
                if time - self.moved_at > SETTLE_TIME / 1e6:
                    change_core()
                    self.moved_at = time

    cdef void check_burst(self, double time) noexcept nogil:
        if time - self.polled_at > POLL_TIME / 1e6:
            self.end_burst()

    cdef void end_burst(self) noexcept nogil:
        self.score = 0
        if self.core >= 0:
            if self.polled_at - self.pinned_at < STALLED_BURST_TIME / 1e6:
                self.pin_pause = min(1.0, max(self.pin_pause * 4, STALLED_BURST_TIME / 1e6))
            else:
                self.pin_pause = 0
            self.pin_after = self.polled_at + self.pin_pause
        self.set_up_io_thread(NO_BURST)

    cdef void set_up_io_thread(self, int core) noexcept nogil:
        cdef int thread = self.io_thread
        if thread == 0 or <int>swap(&self.core, core) == core:
            return
        # Whoever is at it already looks at `core` again afterwards.
        while not swap(&self.is_setting_up, 1):
            core = <int>load(&self.core)
            if schedule_as_batch(thread, core != NO_BURST) != 0:
                self.io_thread = 0  # a sandbox forbids it, or the user has chosen a policy
                keep_off_core(thread, NO_BURST, &self.io_cores)
                return
            keep_off_core(thread, core, &self.io_cores)
            swap(&self.is_setting_up, 0)
            if <int>load(&self.core) == core:
                return
