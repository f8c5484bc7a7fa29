cimport cython

from rpcfast._runtime.future cimport Future
from rpcfast._runtime.thread_pool cimport Pool, Task, TaskTiming
from rpcfast._transport.reader cimport Reader
from rpcfast._transport.polling.spinner cimport Spinner, Token


@cython.final
cdef class Loop(Pool):
    cdef Reader reader
    cdef readonly Spinner spinner
    cdef int kick_fds[2]
    cdef bint pumping
    cdef unsigned long pumping_thread
    cdef Future pumping_for
    cdef bint has_waited  # since the last batch, so the next is likely to be one frame
    cdef list trash
    cdef double pumped_at

    cdef unsigned long long looks  # how often a pool thread has looked at the queue
    cdef Token tokens
    cdef Token driver
    cdef Token sleeper
    cdef int in_poll
    cdef unsigned long driver_thread
    cdef Future awaited
    cdef Task reply_task
    cdef double shared_until
    cdef double worked_at
    cdef long long moved_at
    cdef TaskTiming last_timing

    cdef bint has_standby
    cdef void* bell
    cdef int rung
    cdef int called
    cdef int dozing
    cdef int napping
    cdef long long task_at

    cdef int pump(self, Future until) except -1
    cdef bint has_brief_task(self) noexcept
    cdef int hand_over(self, Future future, Task task) except -1
    cdef int dispatch_queued(self) except -1
    cdef int expect_traffic(self) except -1
    cdef int note_sleeper(self, Future future) except -1
    cdef bint is_reading_here(self) noexcept
    cdef int free_later(self, object value) except -1
    cdef int cover_for(self, Task task) except -1
    cdef int drive(self) except -1
    cdef void depose(self) noexcept
    cdef bint spin(self, Token token, int* state) noexcept
    cdef void sleep(self, Token token, int milliseconds) noexcept
    cdef bint take_turn(self, Future future, double deadline) except -1
    cdef Task drive_for(self, Future future, Token token, double until)
    cdef int sleep_for(self, Future future, Token token, double until) except -1
    cdef int stand_by(self) except -1
    cdef long long next_look(self) noexcept nogil
    cdef bint watch(self) noexcept nogil
    cdef void ring(self) noexcept
    cdef int keep_standby(self) except -1
