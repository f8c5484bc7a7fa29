"""Polls the socket's descriptor in place of sleeping on it, for as long as that pays.

Every message also wakes libzmq's I/O thread, twice. To run at once on a busy core, that thread has
the kernel interrupt the core, which in a virtual machine can cost a third of a round trip. A
spinning thread gives its core up anyway. So during a *rally*, a long run of spins in quick
succession, the I/O thread is scheduled as SCHED_BATCH, which interrupts nobody. It would then
wait behind real work, so the rally ends as soon as any thread sees that the spinning has paused.
A rally also keeps the I/O thread off the spinning thread's core. Each of the two can then go on at
once with what the other hands it, and need not wait until that one has finished its turn.
If the other cores have real work, this stalls the rally, and is then tried ever more rarely.

The kernel also lets two workers spin on one core, in turns, while another core has only their I/O
threads and must be woken for each message. A pool thread that sees this, or finds real work on its
core, moves to another. The user's own threads are never moved.

Threads call in without the GIL, and may overlap. A lost update can only misjudge one spin, except
in setting up the I/O thread, which they do one at a time.
"""

cimport cython

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport PENDING
from rpcfast._transport.polling cimport POLLIN, load, poll, pollfd, sched_yield, swap
from rpcfast._transport.scheduler cimport (
    change_core,
    keep_off_core,
    present_core,
    schedule_as_batch,
    take_displacements,
)


cdef enum:
    # Spinning stops after this many misses in a row, and is then tried once in PROBE_EVERY times.
    SPIN_CREDIT = 8
    PROBE_EVERY = 8
    # A rally lasts from when its score is full until it is empty. A quick spin scores one.
    RALLY_SCORE = 12
    SLOW_PENALTY = 4
    ANY_CORE = -2
    SPINS_PER_COUNT = 8
    DISPLACEMENTS_PER_SPIN = 4  # one round trip's I/O threads cause no more

cdef double SPIN_SECONDS = 500e-6
cdef double CROWDED_SECONDS = 1.5e-3  # a yield that takes this long went to someone's real work
cdef double QUICK_SECONDS = 400e-6  # from the start of one spin to the next
cdef double STALLED_SECONDS = 4e-3  # a rally that ends this soon after the I/O thread was moved
cdef double SETTLE_SECONDS = 2e-3  # between moves, since every core may be as full


@cython.final
cdef class Spinner:
    """`io_thread` is the id of libzmq's thread, or 0 to leave its scheduling alone."""

    def __init__(self, int signal_fd):
        self.signal_fd = signal_fd
        self.rally_core = NO_RALLY
        self.patience[0] = self.patience[1] = Patience(SPIN_CREDIT, 0)

    cdef bint may_spin(self, Token token, double time) noexcept:
        """`time` is any recent one."""
        cdef Patience* patience = &self.patience[token & 1]
        if time < self.calm_until and now() < self.calm_until:
            return False
        if patience.credit > 0:
            return True
        patience.skipped += 1
        return patience.skipped % PROBE_EVERY == 0

    cdef bint spin(self, Token* driver, Token token, int* state) noexcept nogil:
        """Poll for a message, a new driver or a future's end. False if the time ran out."""
        cdef pollfd fd = pollfd(self.signal_fd, POLLIN, 0)
        cdef Patience* patience = &self.patience[token & 1]
        cdef double before, after = now(), until = after + SPIN_SECONDS
        self.score_rally(after)
        if token & 1 == POOL_THREAD:
            self.avoid_other_spinners(after)
        while after < until:
            before = after
            sched_yield()
            after = now()
            if after - before > CROWDED_SECONDS:
                self.give_way(token, after)
            if poll(&fd, 1, 0) > 0:
                patience.credit = SPIN_CREDIT
                return True
            if load(driver) != token or (state != NULL and load(state) != PENDING):
                return True
        patience.credit = max(0, patience.credit - 1)
        return False

    cdef void give_way(self, Token token, double time) noexcept nogil:
        """Real work took the core. A sleeper would be woken ahead of it, so sleep for a while."""
        if time - self.calm_until > 0.05:
            self.calm_seconds = 0.001
        self.calm_seconds = min(1.0, self.calm_seconds * 2)
        self.calm_until = time + self.calm_seconds
        if token & 1 == POOL_THREAD:
            change_core()

    cdef void avoid_other_spinners(self, double time) noexcept nogil:
        self.spins += 1
        if self.spins % SPINS_PER_COUNT:
            return
        if take_displacements() > SPINS_PER_COUNT * DISPLACEMENTS_PER_SPIN:
            if time - self.changed_at > SETTLE_SECONDS:
                change_core()
                self.changed_at = time

    cdef void score_rally(self, double time) noexcept nogil:
        cdef int core
        self.check_rally(time)
        if time - self.spun_at < QUICK_SECONDS:
            self.rally = min(self.rally + 1, <int>RALLY_SCORE)
        else:
            self.rally -= SLOW_PENALTY
        self.spun_at = time
        if self.rally <= 0:
            self.end_rally()
        elif self.rally == RALLY_SCORE:
            if self.rally_core == NO_RALLY or time - self.set_up_at > SETTLE_SECONDS:
                self.set_up_at = time
                if self.rally_core < 0:
                    self.parted_at = time
                core = max(present_core(), 0) if time > self.part_after else <int>ANY_CORE
                self.set_up_io_thread(core)

    cdef void check_rally(self, double time) noexcept nogil:
        if time - self.spun_at > SPIN_SECONDS:
            self.end_rally()

    cdef void end_rally(self) noexcept nogil:
        self.rally = 0
        if self.rally_core >= 0:
            if self.spun_at - self.parted_at < STALLED_SECONDS:
                self.part_pause = min(1.0, max(self.part_pause * 4, STALLED_SECONDS))
            else:
                self.part_pause = 0
            self.part_after = self.spun_at + self.part_pause
        self.set_up_io_thread(NO_RALLY)

    cdef void set_up_io_thread(self, int core) noexcept nogil:
        cdef int thread = self.io_thread
        if thread == 0 or <int>swap(&self.rally_core, core) == core:
            return
        # Whoever is at it already looks at `rally_core` again afterwards.
        while not swap(&self.is_setting_up, 1):
            core = <int>load(&self.rally_core)
            if schedule_as_batch(thread, core != NO_RALLY) != 0:
                self.io_thread = 0  # a sandbox forbids it, or the user has chosen a policy
                keep_off_core(thread, NO_RALLY, &self.io_cores)
                return
            keep_off_core(thread, core, &self.io_cores)
            swap(&self.is_setting_up, 0)
            if <int>load(&self.rally_core) == core:
                return
