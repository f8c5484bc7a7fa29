"""The part that RRefs play in calls: reaching a value at its owner, and storing a result there.

A request's data is (subject, action, creation):

- `subject` is the id of the value to act on, or None for a plain `remote`;
- `action` is the name of a method to call, or FETCH, or APPLY to hand the value to a function;
- `creation` is the fork that the caller holds of a new RRef for the result, or None.
"""

cimport cython

from rpcfast._rpc.seams cimport Rider, Trip
from rpcfast._rref.slot cimport Slot

from functools import partial

from rpcfast._rpc.agent import RREF
from rpcfast.errors import CallTimeout

FETCH, APPLY = 0, 1


@cython.final
cdef class Asking(Rider):
    cdef object registry
    cdef object pinned

    cpdef object ended(self, Trip trip, object data):
        creation = self.data[2]
        if creation is not None and isinstance(trip.error, CallTimeout) and not trip.arrived:
            self.registry.fail(trip.peer, creation[:2], trip.error)


cpdef Rider asking(registry, pinned, tuple data):
    """At the caller. It keeps `pinned`, the RRef that it is about, until the owner has answered."""
    cdef Asking rider = Asking.__new__(Asking)
    rider.key, rider.data, rider.registry, rider.pinned = RREF, data, registry, pinned
    return rider


@cython.final
cdef class Serving(Rider):
    cdef object action
    cdef Slot subject
    cdef Slot result

    cpdef bint admit(self, Trip trip, object request) except -1:
        return self.subject is None or self.subject.take_turn(self, request)

    cpdef object target(self, Trip trip, object function):
        if self.subject is None:
            return function
        value = self.subject.future.value()
        if type(self.action) is str:
            return getattr(value, self.action)
        return partial(function if self.action == APPLY else _itself, value)

    cpdef object started(self, Trip trip):
        if self.subject is None or self.subject.is_serial():
            return None
        cdef Slot subject = self.subject
        self.subject = None
        return subject.pass_turn(self)

    cpdef object conclude(self, Trip trip):
        if self.result is None:
            return
        error = trip.error
        if trip.is_unwanted:
            # Only a timeout withdraws a creation, and that can overtake the caller's notice.
            error = CallTimeout(
                f"{trip.name()} timed out before it could create this RRef's value."
            )
        self.result.settle(trip.value, error)
        self.result = trip.value = None

    cpdef object replied(self, Trip trip):
        if self.subject is not None:
            self.subject.leave(self)
            self.subject = None


def serving(registry, tuple data):
    """At the owner."""
    cdef Serving rider = Serving.__new__(Serving)
    subject, rider.action, creation = data
    if subject is not None:
        rider.subject = registry.slot(subject)
    if creation is not None:
        ref = creation[:2]
        rider.result = registry.slot(ref, True)
        registry.outbox.announce(registry.uid, ref, creation, +1, rider.result)
    return rider


def _itself(value):
    return value
