"""A whole backward pass, led by the worker that has the roots.

1. *Mark.* The leader follows the graph from the roots, asking each worker that it leads to for the
   next edges. Unused results and calls still in flight are never reached, so nobody waits for them.
   A result with a small graph has brought a preview of those edges, which saves the question.
2. *Run.* The leader has one call open to each of those workers while they run their shares.
   Gradients go straight from worker to worker.

Any failure or loss ends one of the leader's calls. It then calls the pass off everywhere, and
raises that first error without waiting for the others to stop.

The thread that called backward owns the Lead. Any thread may abort it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rpcfast._core import record_function
from rpcfast._future import Future, try_set_result
from rpcfast._grad.contexts import Context, current_contexts
from rpcfast._grad.edges import Crossing, Reached
from rpcfast._grad.harvest import Harvest
from rpcfast._grad.service import Scope
from rpcfast._grad.shares import PassKey, Share, share_for
from rpcfast._rpc.agent import AUTOGRAD
from rpcfast._rpc.peer import Peer
from rpcfast._torch.carrier import gradient_carrier
from rpcfast.errors import RpcError

_SCOPE_NAME = "autograd.backward"


class Lead(Share):
    def __init__(self, context: Context, harvest: Harvest, retain_graph: bool) -> None:
        contexts = current_contexts()
        self._retain_graph = retain_graph
        self._bounds: dict[Peer, float] = {}  # has every other worker of the pass
        self._receivers: dict[int, tuple[Peer, int]] = {}  # of our Sends, and when they received
        self._previewed: dict[Peer, list[int]] = {}  # Sends that their workers have yet to mark
        self._fed: set[Peer] = set()  # those that we have a gradient for
        self._unstarted: set[Peer] = set()
        self._runs: dict[Peer, Future[dict[int, Any]]] = {}
        self._awaited: Future[None] | None = None
        agent = contexts.agent
        super().__init__(agent, context, next(contexts.ids), agent.own, harvest)

    def perform(self, roots: Sequence[Any], gradients: Sequence[Any]) -> None:
        self.context.shares[self.id] = self
        try:
            self._mark_all(roots)
            # The others start with their first gradient, which saves a message.
            self._unstarted = set(self._bounds)
            for peer in self._unstarted - self._fed:
                self._start(peer, {})
            self.run(roots, gradients, self._retain_graph)
            self._start_the_rest()
            for call in self._runs.values():
                self.await_call(call)
        except BaseException:
            self.abort(RpcError("The backward pass failed."))
            raise
        finally:
            self.context.shares.pop(self.id, None)

    def _mark_all(self, roots: Sequence[Any]) -> None:
        own = self.agent.own
        nodes = [
            root.grad_fn or torch.autograd.graph.get_gradient_edge(root).node for root in roots
        ]
        found = [(own, self.mark((), nodes))]
        known: set[tuple[int, int]] = set()  # previews overlap
        while found:
            asked: dict[Peer, list[int]] = {}
            while found:
                receiver, reached = found.pop()
                for uid, sent, received, preview in reached:
                    if (uid, sent) in known:
                        continue
                    known.add((uid, sent))
                    sender = self._peer(uid)
                    if sender is own:
                        self._receivers[sent] = receiver, received
                        found.append((own, self.mark([sent])))
                        continue
                    if receiver is own:
                        self._fed.add(sender)
                    self._bounds[sender] = min(self._bounds.get(sender, sent), sent)
                    if preview is None:
                        asked.setdefault(sender, []).append(sent)
                    else:
                        self._previewed.setdefault(sender, []).append(sent)
                        found.append((sender, preview))
            calls = [(peer, self.call(peer, _mark, sends)) for peer, sends in asked.items()]
            for peer, call in calls:
                reached, bound = self.await_call(call)
                self._bounds[peer] = min(self._bounds[peer], bound)
                found.append((peer, reached))

    def _peer(self, uid: int) -> Peer:
        if uid not in self.agent.peers:
            raise RpcError("The graph leads to a worker that was lost before this one joined.")
        return self.agent.peers[uid]

    def _start(self, peer: Peer, gradients: dict[int, Any]) -> None:
        self._unstarted.remove(peer)
        details = self._previewed.get(peer, []), self._bounds[peer], gradients, self._retain_graph
        self._runs[peer] = self.call(peer, _run, *details, label="backward")

    def _start_the_rest(self) -> None:
        for peer in list(self._unstarted):
            self._start(peer, {})

    def ship_to(self, peer: Peer, crossing: Crossing, gradient: Any) -> None:
        if peer in self._unstarted:
            self._start(peer, {crossing.sent: gradient})
        else:
            super().ship_to(peer, crossing, gradient)

    def gradient_of(self, number: int) -> Any:
        self._start_the_rest()
        peer, received = self._receivers.get(number, (None, 0))
        if peer is not None and received < self._bounds[peer]:
            return self.await_call(self._runs[peer]).pop(number)
        return super().gradient_of(number)

    def await_call(self, call: Future[Any]) -> Any:
        # A worker that is stuck in a collective with one that failed would never answer.
        if len(self._bounds) > 1 and not call.done():
            either: Future[None] = Future()
            self._awaited = either
            call.add_done_callback(lambda _: try_set_result(either, None))
            self.check()
            either.wait()
            self.check()
        return super().await_call(call)

    def abort(self, error: BaseException) -> None:
        is_first = self.error is None
        super().abort(error)
        if self._awaited is not None:
            try_set_result(self._awaited, None)
        if is_first:
            for peer in list(self._bounds):
                self.agent.caller.notify(peer, AUTOGRAD, ("abort", (self.context.id, self.id)))


def backward(context: Context, roots: Sequence[Any], retain_graph: bool) -> None:
    lead = Lead(context, Harvest(context), retain_graph)
    outer = gradient_carrier.set(Scope(context))
    try:
        with record_function(_SCOPE_NAME):
            _finish(lead, lead.perform, roots, [torch.ones_like(root) for root in roots])
    finally:
        gradient_carrier.reset(outer)


def _joined(key: PassKey) -> Share:
    if (share := share_for(key)) is None:
        raise RpcError("The backward pass was called off, or its context was released.")
    return share


def _mark(key: PassKey, sends: list[int]) -> tuple[list[Reached], float]:
    share = _joined(key)
    return share.mark(sends), share.reply_bound()


def _run(
    key: PassKey, previewed: list[int], bound: float, gradients: dict[int, Any], retain_graph: bool
) -> dict[int, Any]:
    share = _joined(key)
    try:
        with record_function(_SCOPE_NAME):
            share.mark(previewed)
            share.bound = bound
            for number, gradient in gradients.items():
                share.deliver(number, gradient)
            _finish(share, share.run, (), (), retain_graph)
    except BaseException:
        share.abort(RpcError("The backward pass failed."))
        raise
    share.context.shares.pop(share.id, None)
    return share.for_reply


def _finish(share: Share, work: Callable[..., None], *args: Any) -> None:
    """Do the outermost work of a pass on this worker."""
    succeeded, share.nest = False, _nest
    try:
        work(*args)
        succeeded = True
    finally:
        share.harvest.give_back(succeeded)


def _nest(outer: Share, roots: Sequence[Any], gradients: Sequence[Any]) -> None:
    lead = Lead(outer.context, outer.harvest, False)
    lead.nest = _nest
    lead.perform(roots, gradients)
