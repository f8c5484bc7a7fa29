from rpcfast._runtime.pinning cimport PinnedThread
from rpcfast._runtime.thread_pool cimport Task
from rpcfast._transport.message cimport Lease, Message
from rpcfast._rpc.continuation cimport CalleeState, Continuation
from rpcfast._rpc.plugins cimport CallInfo
from rpcfast._rpc.targets cimport Counters, StartOrder, Target

cdef enum:
    QUEUED, OPENING, HELD, RUNNING, DEFERRED, DONE

cdef class Request


cdef class RequestTable(CalleeState):
    cdef public tuple plugins
    cdef StartOrder start_order
    cdef Counters counts
    # Requests with the same meta are about the same object, and so need the same thread.
    cdef bytes last_meta
    cdef PinnedThread last_home
    cdef readonly unsigned long long served
    cdef readonly unsigned long long failed

    cdef int note_coroutine(self, Request request) except -1


cdef class Request(Task):
    cdef RequestTable callee
    cdef CallInfo info
    cdef Message message
    cdef Lease lease  # kept until the reply, which can then release it
    cdef Target target
    cdef dict meta
    cdef tuple body
    cdef object context
    cdef int state
    cdef int obstacles  # the earlier request of its series, and parts that have not arrived
    cdef Request successor
    cdef object series
    cdef PinnedThread pinned_thread
    cdef Continuation continuation
    cdef bint is_for_asyncio  # it was handed to the asyncio thread, in the hope of an `async def`
    cdef bint cancelled
    cdef bint loaded
    cdef bint counted
    cdef int entered

    cdef int clear_obstacle(self) except -1
    cdef bint queue_successor(self) except -1
    cdef int let_successor_go(self) except -1
    cdef void set_state(self, int state) noexcept
    cdef bint leave_hold(self) noexcept
    cdef int perform(self, bint dismissed) except -1
    cdef int open(self) except -1
    cdef bint admit(self) except -1
    cdef int note_home(self, PinnedThread thread) except -1
    cdef object call(self)
    cdef object defer(self, object future)
    cdef int announce_start(self) except -1
    cdef int load(self) except -1
    cdef int leave(self) except -1
    cdef int reply(self, object value, object error) except -1
    cdef int count(self) except -1
