from rpcfast._runtime.future cimport Future
from rpcfast._runtime.thread_pool cimport Task
from rpcfast._transport.loop cimport Loop
from rpcfast._transport.message cimport Message, Transfer
from rpcfast._rpc.packing cimport Packer, Payload
from rpcfast._rpc.plugins cimport CallInfo

cdef enum:
    # What the caller knows of a call's progress
    UNKNOWN, HAS_STARTED, NEVER_STARTED

cdef class Call


cdef class HeldCalls(Task):
    cdef object calls  # an OrderedDict with no values
    cdef size_t size


cdef class CallTable:
    cdef object control
    cdef Loop loop
    cdef Packer packer
    cdef dict pending
    cdef size_t window
    cdef unsigned long control_thread
    cdef double next_sweep
    cdef bint replies_are_quick  # as the last one that asyncio awaited was
    cdef public object runs_handlers_loop

    cdef bint is_on_handlers_loop(self) except -1
    cdef int time(self, Call call) except -1
    cdef int dispose(self, object value) except -1


cdef class Call(Future):
    cdef CallTable caller
    cdef CallInfo info
    cdef CallInfo parent
    cdef object id
    cdef size_t charge
    cdef double timeout
    cdef double deadline
    cdef int progress
    cdef bint ended
    cdef bint has_expired
    cdef bint is_interrupted
    cdef bint is_waited_for
    cdef bint holds_shutdown
    cdef bint held_up_asyncio
    cdef bint found_no_room
    cdef unsigned int series
    cdef HeldCalls backlog  # while it waits there, with the two below
    cdef Payload payload
    cdef bytes target
    cdef Transfer transfer
    cdef Future verdict

    cdef int end(self, object value, object error, dict meta) except -1
    cdef int end_later(self, object error) except -1
    cdef int release(self) except -1
    cdef int leave_backlog(self) except -1
    cdef int withdraw(self, int kind) except -1
    cdef bint expire(self) except -1
    cdef object timeout_error(self, str what=*)
    cdef int heard_of_start(self) except -1
    cdef int reply_arrived(self, Message message) except -1
    cdef str stage(self)


cpdef object wait_or_give_up(Call call)
cpdef object detach(Call call)
cpdef object tie(Call call, Call earlier)
