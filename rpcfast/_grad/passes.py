"""A whole backward pass, led by the worker that has the roots.

1. *Mark.* The leader follows the graph from the roots, asking each worker that it leads to for the
   next edges. Unused results and calls still in flight are never reached, so nobody waits for them.
2. *Run.* The leader has one call open to each of those workers while they run their shares.
   Gradients go straight from worker to worker.

Any failure or loss ends one of the leader's calls. It then calls the pass off everywhere, and
raises that first error without waiting for the others to stop.

The thread that called backward owns the Lead. Any thread may abort it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from rpcfast._core import record_function
from rpcfast._future import Future, try_set_result
from rpcfast._grad.contexts import Context, current_contexts
from rpcfast._grad.edges import ANCHOR, Crossing, running
from rpcfast._grad.harvest import Harvest
from rpcfast._grad.service import Scope
from rpcfast._grad.shares import Reached, Share, find_share
from rpcfast._rpc.agent import AUTOGRAD
from rpcfast._rpc.peer import Peer
from rpcfast._torch.finder import gradient_carrier
from rpcfast.errors import RpcError

_SCOPE_NAME = "autograd.backward"


class Lead(Share):
    def __init__(self, context: Context, harvest: Harvest, retain_graph: bool) -> None:
        contexts = current_contexts()
        self._retain_graph = retain_graph
        self._bounds: dict[Peer, float] = {}  # has every other worker of the pass
        self._receivers: dict[int, tuple[Peer, int]] = {}  # of our Sends, and when they received
        self._fed: set[Peer] = set()  # those that we have a gradient for
        self._unstarted: set[Peer] = set()
        self._runs: dict[Peer, Future[dict[int, Any]]] = {}
        self._awaited: Future[None] | None = None
        agent = contexts.agent
        super().__init__(agent, context, next(contexts.ids), agent.own, harvest, _prepare)

    def perform(self, roots: Sequence[Any], gradients: Sequence[Any]) -> None:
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
        while found:
            asked: dict[Peer, list[int]] = {}
            for receiver, reached in found:
                for uid, sent, received in reached:
                    sender = self._peer(uid)
                    asked.setdefault(sender, []).append(sent)
                    if sender is own:
                        self._receivers[sent] = receiver, received
                    elif receiver is own:
                        self._fed.add(sender)
            ours = asked.pop(own, None)
            self._bounds.update(dict.fromkeys(asked, -1))
            calls = [(peer, self.call(peer, _mark, own.uid, asked[peer])) for peer in asked]
            found = [(own, self.mark(ours))] if ours else []
            for peer, call in calls:
                reached, self._bounds[peer] = self.await_call(call)
                found.append((peer, reached))

    def _peer(self, uid: int) -> Peer:
        if uid not in self.agent.peers:
            raise RpcError("The graph leads to a worker that was lost before this one joined.")
        return self.agent.peers[uid]

    def _start(self, peer: Peer, gradients: dict[int, Any]) -> None:
        self._unstarted.remove(peer)
        self._runs[peer] = self.call(peer, _run, gradients, self._retain_graph, label="backward")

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
    harvest, succeeded = Harvest(context), False
    outer = gradient_carrier.set(Scope(context))
    try:
        with record_function(_SCOPE_NAME):
            Lead(context, harvest, retain_graph).perform(roots, [None] * len(roots))
        succeeded = True
    finally:
        gradient_carrier.reset(outer)
        harvest.give_back(succeeded)


def _mark(
    context_id: int, pass_id: int, leader: int, sends: list[int]
) -> tuple[list[Reached], float]:
    contexts = current_contexts()
    agent, context = contexts.agent, contexts.find(context_id)
    share = context.shares.get(pass_id)
    if share is None:
        share = Share(agent, context, pass_id, agent.peers[leader], Harvest(context), _prepare)
    return share.mark(sends), share.reply_bound()


def _run(
    context_id: int, pass_id: int, gradients: dict[int, Any], retain_graph: bool
) -> dict[int, Any]:
    share, succeeded = find_share(context_id, pass_id), False
    if share is None:
        raise RpcError("The backward pass was called off, or its context was released.")
    try:
        for number, gradient in gradients.items():
            share.deliver(number, gradient)
        with record_function(_SCOPE_NAME):
            share.run((), (), retain_graph)
        succeeded = True
    finally:
        share.context.shares.pop(pass_id, None)
        share.harvest.give_back(succeeded)
    return share.for_reply


# A reentrant checkpoint builds its graph during backward, and runs torch's backward on it. To see
# that graph's leaves and calls, we hand it stand-ins whose backward is a nested pass of ours.


def _prepare(node: Any) -> None:
    function = getattr(node, "run_function", None)
    if callable(function) and getattr(function, "func", None) is not _recompute:
        node.run_function = partial(_recompute, function)


def _recompute(function: Callable[..., Any], *inputs: Any, **keywords: Any) -> Any:
    result = function(*inputs, **keywords)
    if running.get() is None or not torch.is_grad_enabled():
        return result
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    places = [i for i, each in enumerate(outputs) if torch.is_tensor(each) and each.requires_grad]
    if not places:
        return result
    stand_ins = _Recomputed.apply(ANCHOR, [outputs[i] for i in places], inputs)
    for place, stand_in in zip(places, stand_ins, strict=True):
        outputs[place] = stand_in
    return tuple(outputs) if isinstance(result, tuple | list) else outputs[0]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, _anchor: Any, outputs: list[Any], inputs: tuple[Any, ...]) -> Any:
        node.recomputed = outputs, inputs
        node.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(node: Any, *gradients: Any) -> Any:
        (outputs, inputs), outer = node.recomputed, running.get()
        given = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None]
        # The checkpoint reads the gradients of its inputs from their `.grad`.
        private = {id(each) for each in inputs if torch.is_tensor(each)} - outer.harvest.left_alone
        outer.harvest.left_alone |= private
        try:
            if given:
                Lead(outer.context, outer.harvest, False).perform(*zip(*given, strict=True))
        finally:
            outer.harvest.left_alone -= private
        return None, None, None
