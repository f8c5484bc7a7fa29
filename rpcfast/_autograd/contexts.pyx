"""One worker's autograd contexts: how they follow calls, and are released wherever they reached.

A context opens on a worker with the first request that carries it. Each worker remembers whom it
called, and passes the release on to them. Three things keep a context from being left behind:

- A release can overtake a request that is still queued. Ended ids are remembered for a while, and
  a call that ends after its context did repeats the release.
- A worker that loses one of its callers asks the creator to release it directly.
- The loss of the creator releases the context everywhere.

A request's data is (context id, creator's uid, the caller's modes, ids of earlier contexts to
release). For a call outside any context it is (None, the ids of an `Outside`, modes, None).

Any thread may use the table, under `lock`. Notices and losses come on the control thread. Nothing
here loads torch until a tensor is sent.
"""

cimport cython
from cpython.contextvars cimport get_value

from rpcfast._rpc.grad_modes cimport enter_callers_modes, is_recording, leave_modes, present_modes
from rpcfast._rpc.packing cimport Payload
from rpcfast._rpc.plugins cimport CallInfo, Interceptor, Plugin, call_being_served

import os
import sys
from _thread import RLock
from collections import OrderedDict
from functools import partial

from rpcfast._rpc.agent import AUTOGRAD, current_agent
from rpcfast._rpc.grad_modes import Modes
from rpcfast._runtime.future import wrap_callbacks
from rpcfast._torch.gradient_hook import default_hook, gradient_hook
from rpcfast.errors import RpcError


cdef enum:
    ENDED_IDS_KEPT = 4096

cdef double RELEASE_DELAY_SECONDS = 0.05  # how long a release waits for a request to travel with
cdef object loader = None, reduce_sent = None, reduce_unconnected = None, run_backward = None


@cython.final
cdef class Context:
    cdef long long tick(self) noexcept:
        self.clock += 1
        return self.clock - 1

    cpdef object clear(self):
        """Free the graph and the gradients, which can run finalizers."""
        self.sends, self.gradients, self.stepped = {}, {}, {}

    def activity(self):
        """A number that stays the same while none of its code runs here, or None while some may."""
        return None if self.handlers or self.creator == self.own_uid else self.answered


cdef Context new_context(context_id, creator, own_uid):
    cdef Context context = Context.__new__(Context)
    context.id, context.creator, context.own_uid = context_id, creator, own_uid
    context.callers, context.callees, context.aborted = set(), set(), set()
    context.sends, context.passes, context.gradients, context.stepped = {}, {}, {}, {}
    context.gradients_lock = RLock()
    return context


@cython.final
cdef class Contexts:
    def __init__(self, agent):
        self.agent, self.caller, self.own, self.peers = agent, agent.caller, agent.own, agent.peers
        self.lock = RLock()
        self.open = {}
        # Ranks are reused in an elastic group, so ids start at random. They fit in an int64.
        self.last_id = int.from_bytes(os.urandom(8)) >> 2
        self.ended = OrderedDict()
        self.outbox = {}

    cdef object new_id(self):
        self.last_id += 1
        return self.last_id

    def create(self):
        context = new_context(self.new_id(), self.own.uid, self.own.uid)
        with self.lock:
            self.open[context.id] = context
        return context

    def find(self, context_id):
        try:
            return self.open[context_id]
        except (KeyError, TypeError):
            if not isinstance(context_id, int):
                raise TypeError(f"context_id must be an int, not {context_id!r}") from None
            raise RpcError(
                f"{self.own.name!r} has no autograd context {context_id}. It has ended, or "
                "no call made inside it has reached this worker."
            ) from None

    cdef Context join(self, context_id, creator, Peer caller):
        """The context that a request carries, or None if it has ended."""
        cdef Peer maker
        cdef Context context
        with self.lock:
            context = self.open.get(context_id)
            if context is None:
                # Peers are marked lost before `peer_lost` takes the lock, so one of us sees it.
                maker = self.peers.get(creator, caller)
                if context_id in self.ended or maker.lost_because or caller.lost_because:
                    return None
                context = self.open[context_id] = new_context(context_id, creator, self.own.uid)
            context.callers.add(caller)
        return context

    cpdef Context end(self, context_id, str why="its `with` block ended"):
        """Release a context here and beyond. Returns it, for the caller to `clear`."""
        cdef Context context
        with self.lock:
            context = self.open.pop(context_id, None)
            self.ended[context_id] = None
            if len(self.ended) > ENDED_IDS_KEPT:
                self.ended.popitem(False)
        if context is not None:
            context.ended = True
            if context.passes:
                for local_pass in list(context.passes.values()):
                    error = RpcError(f"The autograd context was released in backward: {why}.")
                    local_pass.abort(error)
            for peer in list(context.callees):
                self.release_at(peer, context_id)
        return context

    cdef int release_at(self, Peer peer, context_id) except -1:
        if peer is self.own:
            return 0
        with self.lock:
            (<list>self.outbox.setdefault(peer, [])).append(context_id)
        if not self.flush_is_due:
            control = self.agent.control
            self.flush_is_due = True
            # The mailbox is compiled, so Ctrl-C cannot fall between the flag and the post.
            control.mailbox.post(control.after, (RELEASE_DELAY_SECONDS, self._flush))
        return 0

    cdef list releases_for(self, Peer peer):
        """Take the releases that are due to a peer. Sent with a request, they wake no thread."""
        if not self.outbox:
            return None
        with self.lock:
            return self.outbox.pop(peer, None)

    def close(self):
        cdef Context context
        for context in list(self.open.values()):
            context.callees.clear()
            self.end(context.id, "this worker shut down")
            context.clear()

    # The rest runs on the control thread.

    def _flush(self):
        self.flush_is_due = False
        with self.lock:
            batches, self.outbox = self.outbox, {}
        for peer, ids in batches.items():
            self.caller.notify(peer, AUTOGRAD, ("release", ids))

    def notice(self, Peer peer not None, kind, details):
        cdef Context context
        if kind == "release":
            self.clear_later([self.end(context_id) for context_id in details])
        elif kind == "orphaned":
            context = self.open.get(details)
            if context is not None:
                context.callees.add(peer)
            if context is None or context.ended:
                self.release_at(peer, details)
        elif (context := self.open.get(details[0])) is not None:
            context.aborted.add(details[1])
            if (local_pass := context.passes.get(details[1])) is not None:
                local_pass.abort(RpcError(f"{peer.name!r} called off this backward pass."))

    def peer_lost(self, Peer peer not None):
        cdef Context context
        with self.lock:
            contexts = list(self.open.values())
        ended = []
        for context in contexts:
            for local_pass in list(context.passes.values()):
                if local_pass.leader is peer:
                    local_pass.abort(peer.lost_error("The backward pass"))
            creator = self.peers.get(context.creator)
            if creator is peer or (creator is None and peer in context.callers):
                ended.append(self.end(context.id, f"{peer.name!r} was lost"))
            elif creator is not None and peer in context.callers:
                self.caller.notify(creator, AUTOGRAD, ("orphaned", context.id))
        self.clear_later(ended)

    cdef int clear_later(self, list ended) except -1:
        """Finalizers are user code, so they run on the pool."""
        cdef Context each
        contexts = [
            each for each in ended
            if each is not None and (each.sends or each.gradients or each.stepped)
        ]
        if contexts:
            self.agent.loop.spawn(_clear_all, (contexts,))
        return 0


def _clear_all(list contexts):
    for context in contexts:
        context.clear()


cpdef Contexts current_contexts():
    return current_agent().plugins[AUTOGRAD].contexts


@cython.final
cdef class Scope:
    """The value of `gradient_hook` for code that runs inside a context."""

    cdef Context context
    cdef bint records_reply
    cdef readonly object opener  # the thread whose `with` block it is, if it is one's

    def __init__(self, Context context not None, bint records_reply=True, opener=None):
        self.context, self.records_reply, self.opener = context, records_reply, opener

    def __call__(self, tensor, Payload payload not None):
        if self.context.ended:
            return None if default_hook[0] is None else default_hook[0](tensor, payload)
        records = self.records_reply if payload.is_reply else is_recording()
        load()
        return reduce_sent(self.context, tensor, payload, records)


@cython.final
cdef class Outside:
    """The value of `gradient_hook` for a call that is made outside the contexts with these `ids`.

    They were open in its caller's process, so it may come from a thread that one of them started.
    Nothing can tell which, so their passes refuse the tensors that it moves.
    """

    cdef tuple ids
    cdef bint carries_modes

    def __init__(self, tuple ids, bint carries_modes=False):
        self.ids, self.carries_modes = ids, carries_modes

    def __call__(self, tensor, _payload):
        if not self.ids:
            return None
        load()
        return reduce_unconnected(tensor, self.ids)


def set_loader(function):
    """It gives the functions that need torch, and is called when the first of them is needed."""
    global loader
    loader = function


cdef inline int load() except -1:
    global reduce_sent, reduce_unconnected, run_backward
    if run_backward is None:
        reduce_sent, reduce_unconnected, run_backward = loader()
    return 0


cdef tuple ids_beside(Contexts contexts, scope):
    """The contexts that a call from the running code could be meant for, though it is in none."""
    if type(scope) is Outside:
        return (<Outside>scope).ids
    # A handler works for its own caller, and under no_grad there is no gradient to lose.
    if scope is not None or not contexts.open or call_being_served() is not None:
        return None
    return tuple(contexts.open) if is_recording() else None


def call_in_modes(function, tuple args not None, dict kwargs not None):
    """Call a function whose own calls take this thread's modes along, as they do in a context."""
    if current_context() is not None or present_modes() is None:
        return function(*args, **kwargs)
    ids = ids_beside(current_contexts(), get_value(gradient_hook))
    outer = gradient_hook.set(Outside(ids, True))
    try:
        return function(*args, **kwargs)
    finally:
        gradient_hook.reset(outer)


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
    cdef Context context
    cdef object context_id
    cdef object creator
    cdef tuple modes
    cdef tuple entered
    cdef list released

    cpdef object enter(self, CallInfo info):
        if self.context is None and self.context_id is not None:
            self.context = self.contexts.join(self.context_id, self.creator, info.peer)
            if self.context is not None:
                self.context.handlers += 1
                gradient_hook.set(Scope(self.context, self.modes is None or self.modes[0]))

    cpdef object target(self, CallInfo info, object function):
        if self.modes is not None:  # they cover the function, as they would a local one
            self.entered = enter_callers_modes(self.modes)
        return function

    cpdef object leave(self, CallInfo info):
        if self.entered is not None:
            entered, self.entered = self.entered, None
            leave_modes(entered)

    cpdef object replied(self, CallInfo info):
        cdef Context context
        if self.context is not None:
            self.context.answered += 1
            self.context.handlers -= 1
        for context in self.released or ():  # freeing their graphs need not delay the reply
            if context is not None:
                context.clear()


@cython.final
cdef class AutogradPlugin(Plugin):
    cdef readonly Contexts contexts

    def __init__(self, agent):
        self.key, self.follows = AUTOGRAD, True
        self.contexts = Contexts(agent)
        wrap_callbacks(gradient_hook, _in_present_modes)
        default_hook[0] = self._reduce_outside

    def _reduce_outside(self, tensor, Payload payload not None):
        ids = None if payload.is_reply else ids_beside(self.contexts, None)
        return Outside(ids)(tensor, payload)

    cpdef Interceptor calling(self, CallInfo info):
        scope = get_value(gradient_hook)
        if type(scope) is not Scope:
            return None if scope is None and not self.contexts.open else self.calling_outside(scope)
        cdef Context context = (<Scope>scope).context
        if context.ended:  # a thread may have inherited it, and work for a later one by now
            return self.calling_outside(None)
        context.callees.add(info.peer)
        cdef Outbound interceptor = Outbound.__new__(Outbound)
        interceptor.key, interceptor.watches = self.key, True
        interceptor.contexts, interceptor.context = self.contexts, context
        releases = self.contexts.releases_for(info.peer)
        interceptor.data = context.id, context.creator, present_modes(), releases
        return interceptor

    cdef Interceptor calling_outside(self, scope):
        ids = ids_beside(self.contexts, scope)
        cdef bint carries_modes = type(scope) is Outside and (<Outside>scope).carries_modes
        modes = present_modes() if carries_modes else None
        if not ids and modes is None:
            return None
        cdef Interceptor interceptor = Interceptor.__new__(Interceptor)
        interceptor.key, interceptor.data = self.key, (None, ids, modes, None)
        return interceptor

    cpdef Interceptor serving(self, CallInfo info, object data):
        cdef Inbound interceptor = Inbound.__new__(Inbound)
        interceptor.contexts = self.contexts
        interceptor.context_id, interceptor.creator, interceptor.modes, releases = data
        interceptor.graph = interceptor.context_id
        if interceptor.context_id is None:
            gradient_hook.set(Outside(data[1]))
        if releases is not None:
            interceptor.released = [self.contexts.end(context_id) for context_id in releases]
        return interceptor

    def backward(self, context_id, roots, retain_graph):
        load()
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
        default_hook[0] = None
        self.contexts.close()
        if (ddp := sys.modules.get("rpcfast._autograd.ddp")) is not None:
            ddp.stop_listing()
