from rpcfast._runtime.lock cimport FREE_THREADED
from rpcfast._runtime.tuning cimport RARE_FREEING_MS


cdef extern from "Python.h":
    object PyContext_CopyCurrent()
    object PyContext_Copy(object context)
    int PyContext_Enter(object context) except -1
    int PyContext_Exit(object context) except -1

cdef enum:
    PENDING = 0
    SUCCEEDED = 1
    FAILED = 2

cdef enum:
    NO_WAIT = 0  # a deadline that has always passed

cdef class Future
cdef class Step


cdef class Waiter:
    cdef Waiter next
    cdef bint blocks  # whether a thread sleeps until this is woken
    cdef int wake(self, Future future) except -1
    cdef bint feeds(self, Future other) noexcept


cdef class Latch(Waiter):
    cdef void* lock
    cdef bint is_open
    cdef void open(self) noexcept
    cdef bint pass_through(self, double seconds) except -1


cdef class Scheduler:
    cdef int will_block(self) except -1
    cdef int sleep_on(self, Future future, Latch latch, double seconds) except -1
    cdef int did_block(self) except -1
    cdef int wait_for(self, Future future, double deadline) except -1


cdef class Step:
    cdef Step next
    cdef Future source
    cdef Future child
    cdef object function
    cdef object context
    cdef int kind


cdef class Future:
    cdef int state
    cdef bint started  # whether the callback that will complete it has begun
    cdef int pollers  # threads that read messages while they wait for it
    cdef object outcome
    cdef Waiter waiters
    cdef Step first
    cdef Step last
    cdef Scheduler poller
    cdef object standard_state
    cdef object __weakref__

    cdef bint succeed(self, object value) except -1
    cdef bint fail(self, object error) except -1
    cdef Step publish(self, int state, object outcome)
    cdef Step publish_error(self, object error)
    cdef object unwrap(self)
    cdef object error(self, bint seen)
    cdef bint block(self, double deadline) except -1
    cdef int add_waiter(self, Waiter waiter) except -1
    cdef int remove_waiter(self, Waiter waiter) except -1
    cdef int add_step(self, int kind, object function, Future child) except -1
    cdef bint is_awaited(self) except -1
    cdef int awaiter_cancelled(self) except -1


cdef inline double longest_sleep() noexcept:
    return RARE_FREEING_MS * 1e-3 if FREE_THREADED else 3600


cdef void set_thread_scheduler(Scheduler scheduler) noexcept
cdef bint is_thread_of(Scheduler scheduler) noexcept
cdef int run_steps(Step steps) except -1
cdef int free_abandoned() except -1
cpdef Future adopt(object future)
