# What threads use to watch a descriptor, and each other's fields, without the GIL.

ctypedef unsigned long long Token


cdef extern from "<poll.h>" nogil:
    struct pollfd:
        int fd
        short events
        short revents
    int poll(pollfd* fds, unsigned long count, int milliseconds)
    short POLLIN

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from * nogil:
    """
    #define rpcfast_load(place) __atomic_load_n(place, __ATOMIC_SEQ_CST)
    #define rpcfast_swap(place, value) __atomic_exchange_n(place, value, __ATOMIC_SEQ_CST)
    """
    Token load "rpcfast_load"(void* place)
    Token swap "rpcfast_swap"(void* place, Token value)
    bint replace "__sync_bool_compare_and_swap"(void* place, Token old, Token value)
