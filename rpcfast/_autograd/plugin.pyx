"""Makes an autograd context follow calls. Nothing here loads torch until a tensor is sent.

A request's data is (context id, creator's uid, whether the caller records gradients, ids of
earlier contexts to release).
"""

cimport cython
from cpython.contextvars cimport get_value

from rpcfast._autograd.contexts cimport Context, Contexts
from rpcfast._rpc.grad_modes cimport is_recording, set_recording
from rpcfast._rpc.packing cimport Payload
from rpcfast._rpc.plugins cimport Interceptor, Plugin, CallInfo

from functools import partial

from rpcfast._runtime.future import wrap_callbacks
from rpcfast._rpc.agent import AUTOGRAD
from rpcfast._rpc.grad_modes import Modes
from rpcfast._torch.gradient_hook import gradient_hook


# These two load torch, so they are imported on first use.
cdef object reduce_sent = None
cdef object run_backward = None


@cython.final
cdef class Scope:
    """The value of `gradient_hook` for code that runs inside a context."""

    cdef Context context
    cdef bint records_reply

    def __init__(self, Context context not None, bint records_reply=True):
        self.context, self.records_reply = context, records_reply

    def __call__(self, tensor, Payload payload not None):
        global reduce_sent
        if self.context.ended:
            return None
        if reduce_sent is None:
            from rpcfast._autograd import edges
            reduce_sent = edges.reduce_sent
        records = self.records_reply if payload.is_reply else is_recording()
        return reduce_sent(self.context, tensor, payload, records)


cpdef Context current_context():
    scope = get_value(gradient_hook)
    if type(scope) is not Scope or (<Scope>scope).context.ended:
        return None
    return (<Scope>scope).context


def _in_present_modes(callback):
    """Whoever completes the future may be serving another caller, under that one's `no_grad`."""
    return partial(Modes().run, callback)


@cython.final
cdef class Outbound(Interceptor):
    cdef Contexts contexts
    cdef Context context

    cpdef object ended(self, CallInfo info, object data):
        if info.error is not None:  # the request may never have arrived
            for context_id in self.data[3] or ():
                self.contexts.release_at(info.peer, context_id)
        if self.context.ended:
            self.contexts.release_at(info.peer, self.context.id)


@cython.final
cdef class Inbound(Interceptor):
    cdef Contexts contexts
    cdef object context_id
    cdef object creator
    cdef bint records
    cdef list released

    cpdef object enter(self, CallInfo info):
        context = self.contexts.join(self.context_id, self.creator, info.peer)
        if context is not None:
            gradient_hook.set(Scope(context, self.records))

    cpdef object target(self, CallInfo info, object function):
        if not self.records:  # the caller's no_grad covers the function, as it would a local one
            set_recording(False)
        return function

    cpdef object leave(self, CallInfo info):
        if not self.records:
            set_recording(True)

    cpdef object replied(self, CallInfo info):
        cdef Context context
        for context in self.released or ():  # freeing their graphs need not delay the reply
            if context is not None:
                context.clear()


@cython.final
cdef class AutogradPlugin(Plugin):
    cdef readonly Contexts contexts

    def __init__(self, agent):
        self.key = AUTOGRAD
        self.follows = gradient_hook
        self.contexts = Contexts(agent)
        wrap_callbacks(gradient_hook, _in_present_modes)

    cpdef Interceptor calling(self, CallInfo info):
        cdef Context context = current_context()
        if context is None:
            return None
        context.callees.add(info.peer)
        cdef Outbound interceptor = Outbound.__new__(Outbound)
        interceptor.key, interceptor.watches = self.key, True
        interceptor.contexts, interceptor.context = self.contexts, context
        releases = self.contexts.releases_for(info.peer)
        interceptor.data = context.id, context.creator, is_recording(), releases
        return interceptor

    cpdef Interceptor serving(self, CallInfo info, object data):
        cdef Inbound interceptor = Inbound.__new__(Inbound)
        interceptor.contexts = self.contexts
        interceptor.context_id, interceptor.creator, interceptor.records, releases = data
        if releases is not None:
            interceptor.released = [self.contexts.end(context_id) for context_id in releases]
        return interceptor

    def backward(self, context_id, roots, retain_graph):
        global run_backward
        if run_backward is None:
            from rpcfast._autograd import passes
            run_backward = passes.backward
        context = self.contexts.find(context_id)
        outer = gradient_hook.set(Scope(context))
        try:
            run_backward(context, roots, bool(retain_graph))
        finally:
            gradient_hook.reset(outer)

    def notice(self, peer, data):
        self.contexts.notice(peer, *data)

    def peer_lost(self, peer):
        self.contexts.peer_lost(peer)

    def close(self):
        self.contexts.close()
