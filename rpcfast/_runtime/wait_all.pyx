"""Waits for many futures at once, with no callback and one wake-up."""

cimport cython
from libc.math cimport INFINITY

from rpcfast._runtime.future cimport FAILED, PENDING, SUCCEEDED, Future, Waiter, adopt
from rpcfast._runtime.lock cimport list_unlocked


@cython.final
cdef class AllDone(Future):
    """Done when all of some futures have succeeded, or with the first that failed."""

    cdef Py_ssize_t left


@cython.final
cdef class AllDoneWaiter(Waiter):
    cdef AllDone all_done

    cdef int wake(self, Future future) except -1:
        self.all_done.left -= 1
        if future.state == FAILED:
            self.all_done.publish(SUCCEEDED, future)
        elif self.all_done.left == 0:
            self.all_done.publish(SUCCEEDED, None)
        return 0

    cdef bint feeds(self, Future other) noexcept:
        return other is self.all_done


def wait_all(futures):
    """Return the values of all the futures, or raise the first error as soon as it is known."""
    cdef list own = [adopt(each) for each in list_unlocked(futures)]
    cdef AllDone all_done = AllDone.__new__(AllDone)
    cdef AllDoneWaiter mark
    cdef Future future
    all_done.left = len(own)
    for future in own:
        mark = AllDoneWaiter.__new__(AllDoneWaiter)
        mark.all_done, mark.blocks = all_done, True
        if future.poller is not None:
            all_done.poller = future.poller
        future.add_waiter(mark)
    if own and all_done.state == PENDING:
        all_done.block(INFINITY)
    if all_done.outcome is not None:
        (<Future>all_done.outcome).unwrap()
    return [future.unwrap() for future in own]
