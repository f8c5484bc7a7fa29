from rpcfast._code.references cimport Hold
from rpcfast._runtime.pinning cimport Turns
from rpcfast._rpc.peer cimport Peer

cdef enum:
    # Kinds of message
    REQUEST = 16
    REPLY = 17
    CANCEL = 18  # stop the call if it has not started
    STARTED = 19  # answers CANCEL and its like for a call that has; and opens a stream
    NOTICE = 20
    GAVE_UP = 21  # CANCEL, and a running handler sees `interrupted`
    INTERRUPT = 22  # GAVE_UP, and a coroutine is cancelled or a stream is closed
    ITEMS = 23  # a stream's plain items, as a marshalled list; a tuple holds one item's own bytes
    ITEM = 24  # one item of a stream, packed like a reply
    CREDIT = 25  # the reader has taken `depth` more items
    DELIVERY = 26  # code, ahead of the messages that use it

cdef enum:
    # Flags of a message
    PICKLED = 1  # otherwise the body is in marshal's format
    ERROR = 2
    URGENT = 4
    BODY_HAS_FUNCTION = 8
    WITHDRAWN = 16  # the call was stopped before it started
    HAS_ATTACHMENTS = 32
    OUTLINE = 64  # see plain.pyx

cdef enum:
    # Keys in a message's meta that no plugin may use
    ATTACHMENTS = 0
    ERROR_REPORT = -1
    STREAM_AHEAD = -10


cdef class CallInfo:
    cdef readonly Peer peer
    cdef readonly object id  # the caller's number for the call
    cdef readonly unsigned int depth  # how many calls led to it
    cdef readonly str mode
    cdef readonly bint is_system
    cdef readonly bint is_unwanted  # at the callee: the caller has asked to withdraw it
    cdef bint is_interrupted  # at the callee: the caller interrupted it, or gave up
    cdef readonly bint is_stopping  # at the callee: its coroutine or its stream must end
    cdef readonly bint was_awaited  # at the caller, in `ended`: a thread or a task waited for it
    cdef readonly bint had_callbacks  # likewise
    cdef public str label
    cdef readonly object function
    cdef readonly tuple args
    cdef readonly dict kwargs
    cdef readonly double began
    cdef readonly double sent
    cdef readonly double arrived
    cdef readonly double started
    cdef readonly double finished
    cdef readonly size_t request_bytes
    cdef readonly size_t reply_bytes
    cdef public object value
    cdef public object error
    cdef readonly unsigned long thread  # at the callee: the one that runs it now, or 0
    cdef public object task  # at the callee: the asyncio task that runs it now
    cdef readonly Py_ssize_t batch_size  # at the callee: how many calls its batch had
    cdef list members  # the calls of a batch, for which this stands
    cdef readonly Hold hold  # at the callee: the mirrored code that it uses
    cdef Turns turns  # at the callee: of the object that it is about
    cdef list interceptors
    cpdef str name(self)


cdef class Interceptor:
    cdef public int key
    cdef public object data
    cdef public bint watches
    cdef public object on_sent
    cdef public bint is_brief
    cdef object graph  # the autograd context in which its call records, if any
    cpdef object ended(self, CallInfo info, object data)
    cpdef bint admit(self, CallInfo info, object request) except -1
    cpdef tuple held_by(self, CallInfo info)
    cpdef object enter(self, CallInfo info)
    cpdef object target(self, CallInfo info, object function)
    cpdef object started(self, CallInfo info)
    cpdef object leave(self, CallInfo info)
    cpdef object batch_target(self, object function)
    cpdef object resumed(self, CallInfo info)
    cpdef object suspended(self, CallInfo info)
    cpdef object conclude(self, CallInfo info)
    cpdef object reply_data(self, CallInfo info)
    cpdef object replied(self, CallInfo info)


cdef class Plugin:
    cdef public int key
    cdef public object follows
    cdef public object on_exported
    cdef public bint sees_every_request
    cpdef Interceptor calling(self, CallInfo info)
    cpdef Interceptor serving(self, CallInfo info, object data)


cdef object served_call

cpdef CallInfo call_being_served()
cdef bint is_interrupted(CallInfo info) except -1
cdef unsigned int deepest_waiter_for(CallInfo info) noexcept
cpdef str name_of(object function)
