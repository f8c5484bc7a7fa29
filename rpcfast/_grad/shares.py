"""One worker's share of a backward pass: finding its part of the graph, and running it.

A share makes one call to torch's engine, from the Sends that the pass reaches, so each node runs
once with its whole gradient. A Recv ships its gradient at once, and a Send waits for its own.

No set of workers can wait in a circle. The engine takes the ready node with the highest sequence
number, and Sends are numbered by the context's clock, below all other nodes. So a worker waits only
when it has nothing else to do, and for its newest Send. Take the newest Send of all that is still
unanswered. Its Recv is newer, and leads only to Sends that are newer still, which have their
gradients. So that Recv has run.

One thread at a time marks or runs a share. Any thread may call `deliver` and `abort`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from rpcfast._future import Future, try_set_result
from rpcfast._grad.checkpoints import take_over_checkpoint
from rpcfast._grad.contexts import Context, current_contexts
from rpcfast._grad.edges import NOTHING, Crossing, Reached, RecvNode, running
from rpcfast._grad.harvest import Harvest
from rpcfast._rpc.agent import AUTOGRAD, Agent
from rpcfast._rpc.caller import detach
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.seams import Rider, Trip
from rpcfast.errors import RpcError

_Accumulator = torch._C._functions.AccumulateGrad
# torch.autograd.backward, less its Python layer: our roots and gradients are already checked.
_run_backward = torch.autograd.Variable._execution_engine.run_backward

PassKey = tuple[int, int, int]  # the ids of the context and the pass, and the leader's uid


class _Alarm(Rider):
    """Aborts a share when one of its calls fails."""

    def __init__(self, share: "Share") -> None:
        self.key = AUTOGRAD
        self._share = share

    def ended(self, trip: Trip, data: Any) -> None:
        if trip.error is not None:
            self._share.abort(trip.error)


class Share:
    nest: Callable[..., None]  # leads a pass through a graph that is made during this one

    def __init__(
        self, agent: Agent, context: Context, pass_id: int, leader: Peer, harvest: Harvest
    ) -> None:
        self.agent, self.context, self.id, self.leader = agent, context, pass_id, leader
        self.harvest = harvest
        self.error: BaseException | None = None
        self.tokens: dict[int, Any] = {}  # of the Sends that the pass reaches
        self.for_reply: dict[int, Any] = {}
        self.bound = -1.0  # the `reply_bound` that the leader goes by
        self._arrivals: dict[int, Future[Any]] = {}
        self._deliveries: list[Future[Any]] = []
        self._seen: set[Any] = set()
        self._unshipped: set[Crossing] = set()
        self._oldest_send = math.inf
        self._floor = next(context.clock)  # above every Send that the pass can reach

    def reply_bound(self) -> float:
        """Gradients for the leader that were received before this time travel in our reply.

        No Send here can depend on them, so holding them until the end stalls nobody for good. DDP
        ends by waiting for other workers, so it holds nothing back.
        """
        return -1 if self.harvest.has_replicas else self._oldest_send

    def mark(self, sends: Sequence[int], nodes: Sequence[Any] = ()) -> list[Reached]:
        """Add what these Sends and nodes lead to, and return the new edges to other workers."""
        stack = list(nodes)
        for number in sends:
            stack.append(self._reach_send(number))
        reached, seen, floor = [], self._seen, self._floor
        while stack:
            node = stack.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if type(node) is _Accumulator:
                self.harvest.watch(node)
                continue
            if (order := node._sequence_nr()) < floor:
                node._set_sequence_nr(order + floor)
            if isinstance(node, BackwardCFunction):
                if type(node) is RecvNode:
                    crossing = self._reach_recv(node.crossing)
                    if crossing.sender == self.agent.own.uid:
                        stack.append(self._reach_send(crossing.sent))
                    else:
                        reached.append(crossing[1:])
                    continue
                take_over_checkpoint(node)
            for child, _ in node.next_functions:
                stack.append(child)
        return reached

    def _reach_send(self, number: int) -> Any:
        token = self.context.sends.get(number)
        if token is None:
            raise RpcError(f"The autograd context has been released on {self.agent.own.name!r}.")
        self.tokens[number] = token
        self._oldest_send = min(self._oldest_send, number)
        return token.grad_fn.next_functions[0][0]

    def _reach_recv(self, crossing: Crossing) -> Crossing:
        if crossing.context_id != self.context.id:
            raise RpcError(
                f"Backward reached a tensor that {self.agent.own.name!r} received in another "
                "autograd context. Detach what you keep from one context to the next."
            )
        self._unshipped.add(crossing)
        return crossing

    def run(self, roots: Sequence[Any], gradients: Sequence[Any], retain_graph: bool) -> None:
        self.check()
        self.harvest.borrow()
        tensors = *roots, *self.tokens.values()
        seeds = *gradients, *[NOTHING] * len(self.tokens)
        outer = running.set(self)
        try:
            # Device threads are shared by all passes, so a Send must never wait on one.
            with torch.autograd.set_multithreading_enabled(False):
                _run_backward(
                    tensors,
                    seeds,
                    retain_graph,
                    False,
                    (),
                    allow_unreachable=True,
                    accumulate_grad=True,
                )
        finally:
            running.reset(outer)
        # If one failed after we had reported success, its Send would wait for ever.
        for delivery in self._deliveries:
            self.await_call(delivery)

    def call(
        self, peer: Peer, function: Callable[..., Any], *args: Any, label: str | None = None
    ) -> Future[Any]:
        """An errand, since every handler's place may be taken by one that waits for this pass."""
        args = (self.context.id, self.id, self.leader.uid), *args
        call = self.agent.caller.call(peer, None, function, args, None, 0, _Alarm(self), label)
        detach(call)
        return call

    def await_call(self, call: Future[Any]) -> Any:
        call.exception()
        self.check()  # the first error is the cause, and others follow from it
        return call.value()

    def ship(self, crossing: Crossing, gradient: Any) -> None:
        self.check()
        if crossing not in self._unshipped:
            raise RpcError(
                "A backward pass of torch's own, nested in a distributed one, reached a tensor "
                "from another worker. Only torch.utils.checkpoint can recompute calls."
            )
        self._unshipped.remove(crossing)
        if crossing.sender == self.agent.own.uid:
            self.deliver(crossing.sent, gradient)
            return
        if gradient is not None and not gradient.is_cpu:
            gradient = gradient.cpu()  # the Send knows its device, so no map is needed
        self.ship_to(self.agent.peers[crossing.sender], crossing, gradient)

    def ship_to(self, peer: Peer, crossing: Crossing, gradient: Any) -> None:
        if peer is self.leader and crossing.received < self.bound:
            self.for_reply[crossing.sent] = gradient
        else:
            self._deliveries.append(self.call(peer, _deliver, crossing.sent, gradient))

    def deliver(self, number: int, gradient: Any) -> None:
        try_set_result(self._arrivals.setdefault(number, Future()), gradient)

    def gradient_of(self, number: int) -> Any:
        arrival = self._arrivals.setdefault(number, Future())
        self.check()  # after that, so an abort either shows here or finds the future
        gradient = arrival.wait()
        del self._arrivals[number]
        self.check()
        return gradient

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def abort(self, error: BaseException) -> None:
        if self.error is None:
            self.error = error
        self.context.called_off.add(self.id)
        self.context.shares.pop(self.id, None)
        for arrival in list(self._arrivals.values()):
            try_set_result(arrival, None)


def share_for(key: PassKey) -> Share | None:
    """This worker's share, made by whichever request comes first. None once the pass has failed."""
    context_id, pass_id, leader_uid = key
    contexts = current_contexts()
    context = contexts.open.get(context_id)
    if context is None:
        return None
    share = context.shares.get(pass_id)
    if share is None:
        leader = contexts.agent.peers[leader_uid]
        share = Share(contexts.agent, context, pass_id, leader, Harvest(context))
        share = context.shares.setdefault(pass_id, share)
    # Tested last: whoever sets one of these looks for the share afterwards.
    if context.ended or pass_id in context.called_off or share.leader.lost_because is not None:
        context.shares.pop(pass_id, None)
        return None
    return share


def _deliver(key: PassKey, number: int, gradient: Any) -> None:
    # A share that is gone has failed, and its own error is the one to report.
    if (share := share_for(key)) is not None:
        share.deliver(number, gradient)
