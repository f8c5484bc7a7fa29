"""Where libzmq's I/O thread runs during a burst of calls through ZeroMQ. Rings need none of this.

Every message wakes the I/O thread twice. To run at once on a busy core, it has the kernel interrupt
that core, which in a virtual machine can cost a third of a round trip. A polling thread yields
anyway. So during a *burst*, a long run of polls in quick succession, the I/O thread is scheduled as
SCHED_BATCH, which interrupts nobody, and is kept off the polling thread's core. It would then wait
behind real work, so the burst ends as soon as any thread sees that the polling has paused. If the
other cores have real work, keeping it there stalls the burst, and is tried ever more rarely.

The kernel also lets two workers poll on one core, in turns, while another core has only their I/O
threads. A pool thread that sees this moves to another. The user's own threads are never moved.

Each of the three pays. On two virtual cores a small call over TCP takes 59 us with all of them, 108
without SCHED_BATCH, 76 without keeping the I/O thread off the core, and 80 without the move.

Threads call in without the GIL, and may overlap. A lost update can only misjudge one poll, except
in setting up the I/O thread, which they do one at a time.
"""

cimport cython

from rpcfast._transport.polling.affinity cimport (
    change_core,
    keep_off_core,
    present_core,
    schedule_as_batch,
    take_displacements,
)
from rpcfast._transport.tuning cimport (
    BURST_SCORE,
    DISPLACEMENTS_PER_POLL,
    POLL_TIME,
    POLLS_PER_COUNT,
    QUICK_POLL_TIME,
    SETTLE_TIME,
    SLOW_POLL_PENALTY,
    STALLED_BURST_TIME,
)
from rpcfast._wire.atomics cimport load, swap


@cython.final
cdef class Placement:
    """`io_thread` is the id of libzmq's thread, or 0 to leave its scheduling alone."""

    def __cinit__(self):
        self.core = NO_BURST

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
