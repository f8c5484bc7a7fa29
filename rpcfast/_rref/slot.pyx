"""An RRef's value at its owner, and the queue of requests that wait their turn at it."""

cimport cython

from rpcfast._runtime.future cimport Future

import traceback
from collections import OrderedDict

from rpcfast._torch.finder import finish_device_work

SERIAL_MARK = "_rpcfast_one_at_a_time"

cdef object CREATION = object()


@cython.final
cdef class Slot:
    """Any thread may use a slot. The GIL guards it.

    One request at a time has the turn, so that those which had to wait still start in order. It
    keeps the turn until it starts or, for a `one_at_a_time` object, until it has been answered.
    """

    def __cinit__(self):
        self.future = Future.__new__(Future)
        self.turn = CREATION  # the value's creation has the first turn
        self.queue = OrderedDict()

    cpdef object settle(self, value, error):
        """The first outcome stands."""
        if error is None:
            finish_device_work()
            first = self.future.succeed(value)
        else:
            traceback.clear_frames(error.__traceback__)  # or it would keep the arguments alive
            first = self.future.fail(error)
            self.future.error(True)  # it is raised at each use, so it need not be logged too
        if first:
            self.leave(CREATION)

    cdef bint is_serial(self) except -1:
        return hasattr(type(self.future.unwrap()), SERIAL_MARK)

    cdef bint take_turn(self, visitor, request) except -1:
        if self.turn is None:
            self.turn = visitor
            return True
        self.queue[visitor] = request
        return False

    cdef object pass_turn(self, visitor):
        """Give up the turn, or the place in the queue. Returns the request to resume, if any."""
        if self.turn is not visitor:
            self.queue.pop(visitor, None)
            return None
        if not self.queue:
            self.turn = None
            return None
        # Making the iterator can switch threads, but the turn is ours until after that.
        self.turn = next(iter(self.queue), None)
        return self.queue.pop(self.turn, None)

    cdef int leave(self, visitor) except -1:
        if (request := self.pass_turn(visitor)) is not None:
            request.resume()
        return 0
