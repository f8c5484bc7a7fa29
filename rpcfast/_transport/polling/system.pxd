# The system calls with which a thread waits, without the GIL.

cdef extern from "<poll.h>" nogil:
    struct pollfd:
        int fd
        short events
        short revents
    int poll(pollfd* fds, unsigned long count, int milliseconds)
    short POLLIN

cdef extern from "<sched.h>" nogil:
    int sched_yield()


cdef inline bint is_readable(int descriptor) noexcept nogil:
    cdef pollfd fd = pollfd(descriptor, POLLIN, 0)
    return poll(&fd, 1, 0) > 0
