"""Makes an autograd context follow calls. Nothing here loads torch until a tensor is sent.

A request's data is (context id, creator's uid, whether the caller records gradients, ids of
earlier contexts to release).
"""

cimport cython
from cpython.contextvars cimport get_value

from rpcfast._grad.contexts cimport Context, Contexts
from rpcfast._rpc.modes cimport is_recording, set_recording
from rpcfast._rpc.packing cimport Parcel
from rpcfast._rpc.seams cimport Rider, Service, Trip

from functools import partial

from rpcfast._future import wrap_callbacks
from rpcfast._rpc.agent import AUTOGRAD
from rpcfast._rpc.modes import Modes
from rpcfast._torch.carrier import gradient_carrier


cdef object reduce_sent = None


@cython.final
cdef class Scope:
    """The value of `gradient_carrier` for code that runs inside a context."""

    def __init__(self, Context context not None, bint records_reply=True):
        self.context, self.records_reply = context, records_reply

    def __call__(self, tensor, Parcel parcel not None):
        global reduce_sent
        if self.context.ended:
            return None
        if reduce_sent is None:
            from rpcfast._grad import edges
            reduce_sent = edges.reduce_sent
        records = self.records_reply if parcel.is_reply else is_recording()
        return reduce_sent(self.context, tensor, parcel.is_reply, records)


cpdef Context current_context():
    scope = get_value(gradient_carrier)
    if type(scope) is not Scope or (<Scope>scope).context.ended:
        return None
    return (<Scope>scope).context


def _in_present_modes(callback):
    """Whoever completes the future may be serving another caller, under that one's `no_grad`."""
    return partial(Modes().run, callback)


@cython.final
cdef class Outbound(Rider):
    cdef Contexts contexts
    cdef Context context

    cpdef object ended(self, Trip trip, object data):
        if trip.error is not None:  # the request may never have arrived
            for context_id in self.data[3] or ():
                self.contexts.release_at(trip.peer, context_id)
        if self.context.ended:
            self.contexts.release_at(trip.peer, self.context.id)


@cython.final
cdef class Inbound(Rider):
    cdef Contexts contexts
    cdef object context_id
    cdef object creator
    cdef bint records
    cdef list released

    cpdef object enter(self, Trip trip):
        context = self.contexts.join(self.context_id, self.creator, trip.peer)
        if context is not None:
            gradient_carrier.set(Scope(context, self.records))

    cpdef object target(self, Trip trip, object function):
        if not self.records:  # the caller's no_grad covers the function, as it would a local one
            set_recording(False)
        return function

    cpdef object leave(self, Trip trip):
        if not self.records:
            set_recording(True)

    cpdef object replied(self, Trip trip):
        cdef Context context
        for context in self.released or ():  # freeing their graphs need not delay the reply
            if context is not None:
                context.clear()


@cython.final
cdef class AutogradService(Service):
    cdef readonly Contexts contexts

    def __init__(self, agent):
        self.key = AUTOGRAD
        self.follows = gradient_carrier
        self.contexts = Contexts(agent)
        wrap_callbacks(gradient_carrier, _in_present_modes)

    cpdef Rider calling(self, Trip trip):
        cdef Context context = current_context()
        if context is None:
            return None
        context.callees.add(trip.peer)
        cdef Outbound rider = Outbound.__new__(Outbound)
        rider.key, rider.watches = self.key, True
        rider.contexts, rider.context = self.contexts, context
        releases = self.contexts.releases_for(trip.peer)
        rider.data = context.id, context.creator, is_recording(), releases
        return rider

    cpdef Rider serving(self, Trip trip, object data):
        cdef Inbound rider = Inbound.__new__(Inbound)
        rider.contexts = self.contexts
        rider.context_id, rider.creator, rider.records, releases = data
        if releases is not None:
            rider.released = [self.contexts.end(context_id) for context_id in releases]
        return rider

    def notice(self, peer, data):
        self.contexts.notice(peer, *data)

    def peer_lost(self, peer):
        self.contexts.peer_lost(peer)

    def close(self):
        self.contexts.close()
