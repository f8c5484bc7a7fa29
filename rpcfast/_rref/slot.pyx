"""An RRef's value at its owner, and how calls reach it or store their result there.

A request's data is (subject, action, creation):

- `subject` is the id of the value to act on, or None for a plain `remote`;
- `action` is FETCH, or APPLY to hand the value to a function, or METHOD for the one that the
  request's label names;
- `creation` is the copy that the caller holds of a new RRef for the result, or None.

The runtime lock guards all state.
"""

cimport cython
from cpython.weakref cimport PyWeakref_NewRef

from rpcfast._runtime.future cimport PENDING
from rpcfast._runtime.pinning cimport pin_if_marked

import traceback
from functools import partial

from rpcfast._rpc.agent import RREF
from rpcfast._torch.lazy_codec import finish_device_work
from rpcfast.errors import CallTimeout, RpcError

cdef int key = RREF
cdef object CREATION = object()


@cython.final
cdef class Slot(Turns):
    """The value's creation has the first turn, so requests that had to wait still start in order.

    A request keeps the turn until it starts. A `one_at_a_time` object has turns of its own, which
    all its slots share, and there a request keeps the turn until its reply.
    """

    cpdef object settle(self, value, error, CallInfo call=None):
        """The first outcome stands. `call` is the one that made the value."""
        if error is None:
            try:
                finish_device_work()
                pinned = pin_if_marked(value, self.pool)
                if self.future.state == PENDING:
                    self.pinned = pinned
            except Exception as problem:
                error = problem
        if error is None:
            if call is not None:
                self.maker = call.name()
            first = self.future.succeed(value)
        else:
            traceback.clear_frames(error.__traceback__)  # or it would keep the arguments alive
            first = self.future.fail(error)
            self.future.error(True)  # it is raised at each use, so it need not be logged too
        self.creator = None
        if first and self.pinned is None:
            self.leave(CREATION)
        elif first:
            self.hand_over_queue()

    cdef int hand_over_queue(self) except -1:
        cdef CallInfo info
        while self.queue:
            info = next(iter(self.queue), None)  # making the iterator can switch threads
            if info is not None:
                request, info.turns = self.queue.pop(info), self.pinned.turns
                if info.turns.take_turn(info, request):
                    request.resume()
        self.holder = None
        return 0

    cdef str obstacle(self):
        return "its RRef's value" if self.holder is CREATION else Turns.obstacle(self)


@cython.final
@cython.no_gc
cdef class Entry:
    """Only its slot refers to it, and so it takes the slot's name out of the table."""

    cdef dict entries
    cdef object ref
    cdef object weak

    def __dealloc__(self):
        if self.weak is not None and self.entries.get(self.ref) is self.weak:
            del self.entries[self.ref]


cdef inline Slot alive(weak):
    return None if weak is None else <Slot>weak()


@cython.final
cdef class SlotTable:
    """A slot lives while the ledger keeps it, or an RRef or a request here refers to it."""

    def __init__(self, Pool pool not None):
        self.pool, self.entries = pool, {}

    def __len__(self):
        return len(self.entries)

    cpdef Slot get(self, ref, bint claim=False):
        """Requests for a value can arrive before the one that creates it, which claims it."""
        cdef Slot fresh, slot = alive(self.entries.get(ref))
        cdef Entry entry
        if slot is None:
            fresh, entry = Slot.__new__(Slot), Entry.__new__(Entry)
            fresh.future, fresh.holder = Future.__new__(Future), CREATION
            fresh.pool, fresh.entry = self.pool, entry
            entry.entries, entry.ref, entry.weak = self.entries, ref, PyWeakref_NewRef(fresh, None)
            slot = alive(self.entries.get(ref))  # allocating can switch threads
            if slot is None:
                slot = fresh
                self.entries[ref] = entry.weak
        slot.is_claimed |= claim
        return slot

    def items(self):
        found = [(ref, alive(weak)) for ref, weak in self.entries.copy().items()]
        return [item for item in found if item[1] is not None]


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
        cdef Slot subject = self.subject
        if subject is None:
            return True
        is_shared = subject.pinned is not None and subject.holder is not CREATION
        info.turns = subject.pinned.turns if is_shared else subject
        return info.turns.take_turn(info, request)

    cpdef tuple held_by(self, CallInfo info):
        cdef Turns turns = info.turns
        if turns is None or not turns.queue or info not in turns.queue:
            return None
        return turns.obstacle(), self.subject.creator if turns.holder is CREATION else turns.holder

    cpdef object target(self, CallInfo info, object function):
        if self.subject is None:
            return function
        value = self.subject.future.unwrap()
        if self.action == METHOD:
            return getattr(value, info.label)
        return partial(function if self.action == APPLY else _itself, value)

    cpdef object started(self, CallInfo info):
        if self.subject is None or self.subject.pinned is not None:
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
            if self.subject.pinned is not None:
                self.subject.pinned.turns.leave(info)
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
