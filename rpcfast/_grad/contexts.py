"""One worker's autograd contexts, and their release on every worker that they reached.

A context opens on a worker with the first request that carries it. Each worker remembers whom it
called, and passes the release on to them. Three things keep a context from being left behind:

- A release can overtake a request that is still queued. Ended ids are remembered for a while, and
  a call that ends after its context did repeats the release.
- A worker that loses one of its callers asks the creator to release it directly.
- The loss of the creator releases the context everywhere.

Any thread may use the table, under `lock`. Notices and losses come on the keeper.
"""

import itertools
import os
import threading
from collections import OrderedDict
from typing import Any

from rpcfast._rpc.agent import AUTOGRAD, Agent, current_agent
from rpcfast._rpc.peer import Peer
from rpcfast.errors import RpcError

_PATIENCE_SECONDS = 0.05  # how long a release waits for a request that it can travel with
_REMEMBERED = 4096


class Context:
    def __init__(self, context_id: int, creator: int) -> None:
        self.id, self.creator = context_id, creator
        self.ended = False
        self.callers: set[Peer] = set()
        self.callees: set[Peer] = set()
        self.clock = itertools.count()  # numbers the tensors sent and received, in one series
        self.sends: dict[int, Any] = {}
        self.shares: dict[int, Any] = {}  # this worker's part in each backward pass under way
        self.called_off: set[int] = set()  # passes, since their requests may still come
        self.gradients: dict[Any, Any] = {}
        self.gradients_lock = threading.RLock()

    def clear(self) -> None:
        """Free the graph and the gradients, which can run finalizers."""
        self.sends, self.gradients = {}, {}


class Contexts:
    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.lock = threading.RLock()
        self.open: dict[int, Context] = {}
        # Ranks are reused in an elastic group, so ids start at random. They fit in an int64.
        self.ids = itertools.count(int.from_bytes(os.urandom(8)) >> 2)
        self._ended: OrderedDict[int, None] = OrderedDict()
        self._outbox: dict[Peer, list[int]] = {}
        self._flush_is_due = False

    def create(self) -> Context:
        context = Context(next(self.ids), self.agent.own.uid)
        with self.lock:
            self.open[context.id] = context
        return context

    def find(self, context_id: int) -> Context:
        try:
            return self.open[context_id]
        except (KeyError, TypeError):
            if not isinstance(context_id, int):
                raise TypeError(f"context_id must be an int, not {context_id!r}") from None
            raise RpcError(
                f"{self.agent.own.name!r} has no autograd context {context_id}. It has ended, or "
                "no call made inside it has reached this worker."
            ) from None

    def join(self, context_id: int, creator: int, caller: Peer) -> Context | None:
        """The context that a request carries, or None if it has ended."""
        with self.lock:
            context = self.open.get(context_id)
            if context is None:
                # Peers are marked lost before `peer_lost` takes the lock, so one of us sees it.
                maker = self.agent.peers.get(creator, caller)
                if context_id in self._ended or maker.lost_because or caller.lost_because:
                    return None
                context = self.open[context_id] = Context(context_id, creator)
            context.callers.add(caller)
        return context

    def end(self, context_id: int, why: str = "its `with` block ended") -> Context | None:
        """Release a context here and beyond. Returns it, for the caller to `clear`."""
        with self.lock:
            context = self.open.pop(context_id, None)
            self._ended[context_id] = None
            if len(self._ended) > _REMEMBERED:
                self._ended.popitem(last=False)
        if context is not None:
            context.ended = True
            for share in list(context.shares.values()):
                share.abort(RpcError(f"The autograd context was released in backward: {why}."))
            for peer in list(context.callees):
                self.release_at(peer, context_id)
        return context

    def release_at(self, peer: Peer, context_id: int) -> None:
        if peer is self.agent.own:
            return
        with self.lock:
            self._outbox.setdefault(peer, []).append(context_id)
        if not self._flush_is_due:
            keeper = self.agent.keeper
            self._flush_is_due = True
            # The mailbox is compiled, so Ctrl-C cannot fall between the flag and the post.
            keeper.mailbox.post(keeper.after, (_PATIENCE_SECONDS, self._flush))

    def releases_for(self, peer: Peer) -> list[int] | None:
        """Take the releases that are due to a peer. Riding on a request, they wake no thread."""
        with self.lock:
            return self._outbox.pop(peer, None)

    def close(self) -> None:
        for context in list(self.open.values()):
            context.callees.clear()
            self.end(context.id, "this worker shut down")
            context.clear()

    # The rest runs on the keeper.

    def _flush(self) -> None:
        self._flush_is_due = False
        with self.lock:
            batches, self._outbox = self._outbox, {}
        for peer, ids in batches.items():
            self.agent.caller.notify(peer, AUTOGRAD, ("release", ids))

    def notice(self, peer: Peer, kind: str, details: Any) -> None:
        if kind == "release":
            self._clear([self.end(context_id) for context_id in details])
        elif kind == "orphaned":
            context = self.open.get(details)
            if context is not None:
                context.callees.add(peer)
            if context is None or context.ended:
                self.release_at(peer, details)
        elif context := self.open.get(details[0]):
            context.called_off.add(details[1])
            if share := context.shares.get(details[1]):
                share.abort(RpcError(f"{peer.name!r} called off this backward pass."))

    def peer_lost(self, peer: Peer) -> None:
        with self.lock:
            contexts = list(self.open.values())
        ended = []
        for context in contexts:
            for share in list(context.shares.values()):
                if share.leader is peer:
                    share.abort(peer.lost_error("The backward pass"))
            creator = self.agent.peers.get(context.creator)
            if creator is peer or (creator is None and peer in context.callers):
                ended.append(self.end(context.id, f"{peer.name!r} was lost"))
            elif creator is not None and peer in context.callers:
                self.agent.caller.notify(creator, AUTOGRAD, ("orphaned", context.id))
        self._clear(ended)

    def _clear(self, ended: list[Context | None]) -> None:
        """Finalizers are user code, so they run on the pool."""
        if contexts := [each for each in ended if each and (each.sends or each.gradients)]:
            self.agent.loop.fork(_clear_all, (contexts,))


def _clear_all(contexts: list[Context]) -> None:
    for context in contexts:
        context.clear()


def current_contexts() -> Contexts:
    service: Any = current_agent().services[AUTOGRAD]
    return service.contexts
