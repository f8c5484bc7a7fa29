"""The part that RRefs play in calls: reaching a value at its owner, and storing a result there.

A request's data is (subject, action, creation):

- `subject` is the id of the value to act on, or None for a plain `remote`;
- `action` is FETCH, or APPLY to hand the value to a function, or METHOD for the one that the
  request's label names;
- `creation` is the copy that the caller holds of a new RRef for the result, or None.
"""

cimport cython

from rpcfast._runtime.future cimport PENDING
from rpcfast._rpc.plugins cimport CallInfo

from functools import partial

from rpcfast._rpc.agent import RREF
from rpcfast.errors import CallTimeout, RpcError

cdef int key = RREF


cdef class RegistryState:
    """The part of the registry that is on the path of calls. `dead` has the uids of lost peers."""

    def __init__(self, agent, Outbox outbox not None):
        self.agent = agent
        self.own, self.uid, self.caller = agent.own, agent.own.uid, agent.caller
        self.outbox, self.slots, self.dead = outbox, SlotTable(agent.loop), set()

    cpdef int check_open(self) except -1:
        if self.closed:
            raise RpcError("This RRef cannot be used: its group has shut down, or this is a fork.")
        return 0

    cpdef object next_number(self):
        self.numbers += 1
        return self.numbers - 1

    cpdef Slot slot(self, ref):
        cdef Slot slot = self.slots.get(ref)
        if self.dead and ref[0] in self.dead:
            self.orphan(ref, slot)
        return slot

    def orphan(self, ref, Slot slot not None):
        """Its creator is lost, so the request that creates it has come by now or never will."""
        if not slot.is_claimed:
            creator = self.agent.peer_or_lost(ref[0], "unknown", -1)
            slot.settle(None, creator.lost_error("Creating the RRef's value"))


@cython.final
cdef class Asking(Interceptor):
    cdef RegistryState registry
    cdef object subject

    cpdef object ended(self, CallInfo info, object data):
        creation = self.data[2]
        if creation is not None and isinstance(info.error, CallTimeout) and not info.arrived:
            # The owner is told, so that every user sees the same error.
            notice = "timed_out", creation[:2], str(info.error)
            self.registry.caller.notify(info.peer, key, notice)


cdef Interceptor asking(RegistryState registry, subject, tuple data):
    """At the caller. It keeps `subject`, the RRef that it is about, until the owner answers."""
    cdef Asking interceptor = Asking.__new__(Asking)
    interceptor.key, interceptor.data = key, data
    interceptor.registry, interceptor.subject = registry, subject
    return interceptor


@cython.final
cdef class Serving(Interceptor):
    cdef int action
    cdef Slot subject
    cdef Slot result

    cpdef bint admit(self, CallInfo info, object request) except -1:
        info.turns = self.subject
        return self.subject is None or self.subject.take_turn(info, request)

    cpdef tuple held_by(self, CallInfo info):
        cdef Slot subject = self.subject
        if subject is None or not subject.queue or info not in subject.queue:
            return None
        return subject.obstacle(), subject.holder if subject.creator is None else subject.creator

    cpdef object target(self, CallInfo info, object function):
        if self.subject is None:
            return function
        value = self.subject.future.unwrap()
        if self.action == METHOD:
            return getattr(value, info.label)
        return partial(function if self.action == APPLY else _itself, value)

    cpdef object started(self, CallInfo info):
        if self.subject is None or self.subject.pin is not None:
            return None
        cdef Slot subject = self.subject
        self.subject = None
        return subject.pass_turn(info)

    cpdef object conclude(self, CallInfo info):
        if self.result is None:
            return
        error = info.error
        if info.is_unwanted:
            # Only a timeout withdraws a creation, and that can overtake the caller's notice.
            error = CallTimeout(
                f"{info.name()} timed out before it could create this RRef's value."
            )
        self.result.settle(info.value, error, info)
        if info.error is None and not info.is_unwanted:
            info.error = self.result.future.error(True)  # storing the value can fail too
        self.result = info.value = None

    cpdef object replied(self, CallInfo info):
        if self.subject is not None:
            self.subject.leave(info)
            self.subject = None


cdef class ServingPlugin(Plugin):
    """The part of the plugin that is on the path of calls."""

    def __init__(self, RegistryState registry not None):
        self.key, self.registry = key, registry

    cpdef Interceptor serving(self, CallInfo info, object data):
        cdef Serving interceptor = Serving.__new__(Serving)
        cdef RegistryState registry = self.registry
        subject, interceptor.action, creation = <tuple?>data
        if subject is not None:
            interceptor.subject = registry.slot(subject)
        if creation is not None:
            ref = (<tuple?>creation)[:2]
            interceptor.result = registry.slots.get(ref, True)
            if interceptor.result.future.state == PENDING:
                interceptor.result.creator = info
            registry.outbox.announce(registry.uid, ref, creation, +1, interceptor.result)
        return interceptor


def _itself(value):
    return value
