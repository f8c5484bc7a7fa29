from rpcfast._runtime.future cimport Future
from rpcfast._transport.message cimport Message
from rpcfast._rpc.call cimport Call


cdef class StreamCall(Call):
    cdef long long ahead
    cdef long long owed
    cdef object arrivals
    cdef list items
    cdef Py_ssize_t index
    cdef Future news
    cdef bint is_closed

    cdef int item_arrived(self, Message message) except -1
    cdef int tell_readers(self) except -1
    cdef object take(self)
    cdef int count_taken(self) except -1
    cdef Future next_news(self)
    cdef list close(self)


cdef int item_completed(Message message) except -1
cdef StreamCall stream_call(object ahead)
cdef object reader_of(StreamCall call, object mailbox)
