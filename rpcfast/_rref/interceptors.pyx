"""The part that RRefs play in calls: reaching a value at its owner, and storing a result there.

A request's data is (subject, action, creation):

- `subject` is the id of the value to act on, or None for a plain `remote`;
- `action` is the name of a method to call, or FETCH, or APPLY to hand the value to a function;
- `creation` is the fork that the caller holds of a new RRef for the result, or None.
"""

cimport cython

from rpcfast._rpc.plugins cimport Interceptor, CallInfo
from rpcfast._runtime.future cimport PENDING
from rpcfast._rref.slot cimport Slot

from functools import partial

from rpcfast._rpc.agent import RREF
from rpcfast.errors import CallTimeout

FETCH, APPLY = 0, 1


@cython.final
cdef class Asking(Interceptor):
    cdef object registry
    cdef object pinned

    cpdef object ended(self, CallInfo info, object data):
        creation = self.data[2]
        if creation is not None and isinstance(info.error, CallTimeout) and not info.arrived:
            self.registry.fail(info.peer, creation[:2], info.error)


cpdef Interceptor asking(registry, pinned, tuple data):
    """At the caller. It keeps `pinned`, the RRef that it is about, until the owner has answered."""
    cdef Asking interceptor = Asking.__new__(Asking)
    interceptor.key, interceptor.data, interceptor.registry, interceptor.pinned = RREF, data, registry, pinned
    return interceptor


@cython.final
cdef class Serving(Interceptor):
    cdef object action
    cdef Slot subject
    cdef Slot result
    cdef CallInfo info

    cpdef bint admit(self, CallInfo info, object request) except -1:
        self.info = info
        return self.subject is None or self.subject.take_turn(self, request)

    cpdef tuple held_by(self, CallInfo info):
        cdef Slot subject = self.subject
        if subject is None or self not in subject.queue:
            return None
        if subject.future.state == PENDING or type(subject.turn) is not Serving:
            return "its RRef's value", None
        cdef CallInfo holder = (<Serving>subject.turn).info
        if subject.future.error(False) is None and subject.is_serial():
            return f"the one_at_a_time object {type(subject.future.outcome).__name__}", holder
        return "an earlier call", holder

    cpdef object target(self, CallInfo info, object function):
        if self.subject is None:
            return function
        value = self.subject.future.value()
        if type(self.action) is str:
            return getattr(value, self.action)
        return partial(function if self.action == APPLY else _itself, value)

    cpdef object started(self, CallInfo info):
        if self.subject is None or self.subject.is_serial():
            return None
        cdef Slot subject = self.subject
        self.subject = None
        return subject.pass_turn(self)

    cpdef object conclude(self, CallInfo info):
        if self.result is None:
            return
        error = info.error
        if info.is_unwanted:
            # Only a timeout withdraws a creation, and that can overtake the caller's notice.
            error = CallTimeout(
                f"{info.name()} timed out before it could create this RRef's value."
            )
        self.result.maker = info.name()
        self.result.settle(info.value, error)
        self.result = info.value = None

    cpdef object replied(self, CallInfo info):
        if self.subject is not None:
            self.subject.leave(self)
            self.subject = None


def serving(registry, tuple data):
    """At the owner."""
    cdef Serving interceptor = Serving.__new__(Serving)
    subject, interceptor.action, creation = data
    if subject is not None:
        interceptor.subject = registry.slot(subject)
    if creation is not None:
        ref = creation[:2]
        interceptor.result = registry.slot(ref, True)
        registry.outbox.announce(registry.uid, ref, creation, +1, interceptor.result)
    return interceptor


def _itself(value):
    return value
