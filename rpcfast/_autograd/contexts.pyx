"""One worker's autograd contexts, and their release on every worker that they reached.

A context opens on a worker with the first request that carries it. Each worker remembers whom it
called, and passes the release on to them. Three things keep a context from being left behind:

- A release can overtake a request that is still queued. Ended ids are remembered for a while, and
  a call that ends after its context did repeats the release.
- A worker that loses one of its callers asks the creator to release it directly.
- The loss of the creator releases the context everywhere.

Any thread may use the table, under `lock`. Notices and losses come on the control thread.
"""

cimport cython

import os
from _thread import RLock
from collections import OrderedDict

from rpcfast._rpc.agent import AUTOGRAD, current_agent
from rpcfast.errors import RpcError


cdef enum:
    ENDED_IDS_KEPT = 4096

cdef double RELEASE_DELAY_SECONDS = 0.05  # how long a release waits for a request to travel with


@cython.final
cdef class Context:
    cdef long long tick(self) noexcept:
        self.clock += 1
        return self.clock - 1

    cpdef object clear(self):
        """Free the graph and the gradients, which can run finalizers."""
        self.sends, self.gradients = {}, {}


cdef Context new_context(context_id, creator, own_uid):
    cdef Context context = Context.__new__(Context)
    context.id, context.creator, context.own_uid = context_id, creator, own_uid
    context.callers, context.callees, context.aborted = set(), set(), set()
    context.sends, context.passes, context.gradients = {}, {}, {}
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
        contexts = [each for each in ended if each is not None and (each.sends or each.gradients)]
        if contexts:
            self.agent.loop.spawn(_clear_all, (contexts,))
        return 0


def _clear_all(list contexts):
    for context in contexts:
        context.clear()


cpdef Contexts current_contexts():
    return current_agent().plugins[AUTOGRAD].contexts
