"""Waits for many futures at once, with no callback and one wake-up."""

cimport cython
from libc.math cimport INFINITY

from rpcfast._future cimport FAILED, PENDING, SUCCEEDED, Future, Waiter, adopt


@cython.final
cdef class Tally(Future):
    """Done when all of some futures have succeeded, or with the first that failed."""

    cdef Py_ssize_t left


@cython.final
cdef class TallyMark(Waiter):
    cdef Tally tally

    cdef int wake(self, Future future) except -1:
        self.tally.left -= 1
        if future.state == FAILED:
            self.tally.publish(SUCCEEDED, future)
        elif self.tally.left == 0:
            self.tally.publish(SUCCEEDED, None)
        return 0


def wait_all(futures):
    """Return the values of all the futures, or raise the first error as soon as it is known."""
    cdef list own = [adopt(each) for each in futures]
    cdef Tally tally = Tally.__new__(Tally)
    cdef TallyMark mark
    cdef Future future
    tally.left = len(own)
    for future in own:
        mark = TallyMark.__new__(TallyMark)
        mark.tally = tally
        if future.poller is not None:
            tally.poller = future.poller
        future.add_waiter(mark)
    if own and tally.state == PENDING:
        tally.block(INFINITY)
    if tally.outcome is not None:
        (<Future>tally.outcome).unwrap()
    return [future.unwrap() for future in own]
