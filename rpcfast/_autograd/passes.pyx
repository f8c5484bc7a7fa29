"""A whole backward pass, led by the worker that has the roots.

1. *Mark.* The leader follows the graph from the roots, asking each worker that it leads to for the
   next edges. Unused results and calls still in flight are never reached, so nobody waits for them.
   A result with a small graph has brought a preview of those edges, which saves the question.
2. *Run.* The leader has one call open to each of those workers while they run their parts.
   Gradients go straight from worker to worker.

Any failure or loss ends one of the leader's calls. It then calls the pass off everywhere, and
raises that first error without waiting for the others to stop.

The thread that called backward owns the LeaderPass. Any thread may abort it.
This module and `local_pass` are compiled since a small training step takes a tenth longer without.
"""

cimport cython
from libc.math cimport INFINITY

from rpcfast._runtime.future cimport PENDING, Future
from rpcfast._autograd.contexts cimport Context, Contexts, current_contexts
from rpcfast._autograd.edges cimport RemoteEdge
from rpcfast._autograd.leaf_gradients cimport LeafGradients
from rpcfast._autograd.local_pass cimport LocalPass, local_pass_for
from rpcfast._rpc.peer cimport Peer

from collections.abc import Iterable
from functools import partial

import torch

from rpcfast._core import record_function
from rpcfast._runtime.future import try_set_result
from rpcfast._rpc.agent import AUTOGRAD
from rpcfast.errors import RpcError


cdef str SCOPE_NAME = "autograd.backward"
cdef object ones_like = torch.ones_like


@cython.final
cdef class LeaderPass(LocalPass):
    cdef object retain_graph
    cdef dict bounds  # has every other worker of the pass
    cdef dict receivers  # of our Sends, and when they received
    cdef dict previewed  # Sends that their workers have yet to mark
    cdef set fed  # workers that we have a gradient for
    cdef set unstarted
    cdef dict runs
    cdef Future awaited

    def __init__(self, Context context not None, LeafGradients leaf_gradients not None,
                 retain_graph):
        cdef Contexts contexts = current_contexts()
        self.prepare(contexts, context, contexts.new_id(), contexts.own, leaf_gradients)
        self.retain_graph, self.nest = retain_graph, _nest
        self.bounds, self.receivers, self.previewed, self.runs = {}, {}, {}, {}
        self.fed = set()

    cdef int perform(self, tuple roots, tuple gradients) except -1:
        self.context.passes[self.id] = self
        try:
            self.mark_all(roots)
            # The others start with their first gradient, which saves a message.
            self.unstarted = set(self.bounds)
            for peer in self.bounds:
                if peer not in self.fed:
                    self.start(peer, {})
            self.run(roots, gradients, self.retain_graph)
            self.start_the_rest()
            for call in self.runs.values():
                self.await_call(call)
        except BaseException:
            self.abort(RpcError("The backward pass failed."))
            raise
        finally:
            self.context.passes.pop(self.id, None)
        return 0

    cdef int mark_all(self, tuple roots) except -1:
        cdef Peer own = self.leader
        cdef list nodes = [
            root.grad_fn or torch.autograd.graph.get_gradient_edge(root).node for root in roots
        ]
        cdef list found = [(own, self.mark((), nodes))]
        cdef set known = set()  # previews overlap
        cdef dict asked
        self.leaf_gradients.hook()
        while found:
            asked = {}
            while found:
                receiver, reached = found.pop()
                for uid, sent, received, preview in reached:
                    if (uid, sent) in known:
                        continue
                    known.add((uid, sent))
                    sender = self.contexts.peers.get(uid)
                    if sender is None:
                        raise RpcError(
                            "The graph leads to a worker that was lost before this one joined."
                        )
                    if sender is own:
                        self.receivers[sent] = receiver, received
                        found.append((own, self.mark((sent,), [])))
                        continue
                    if receiver is own:
                        self.fed.add(sender)
                    self.bounds[sender] = min(self.bounds.get(sender, sent), sent)
                    if preview is None:
                        asked.setdefault(sender, []).append(sent)
                    else:
                        self.previewed.setdefault(sender, []).append(sent)
                        found.append((sender, preview))
            calls = [(peer, self.call(peer, _mark, (asked[peer],), None)) for peer in asked]
            for peer, call in calls:
                reached, bound = self.await_call(call)
                self.bounds[peer] = min(self.bounds[peer], bound)
                found.append((peer, reached))
        return 0

    cdef int start(self, Peer peer, dict gradients) except -1:
        self.unstarted.remove(peer)
        details = self.previewed.get(peer, ()), self.bounds[peer], gradients, self.retain_graph
        self.runs[peer] = self.call(peer, _run, details, "backward")
        return 0

    cdef int start_the_rest(self) except -1:
        if self.unstarted:
            for peer in list(self.unstarted):
                self.start(peer, {})
        return 0

    cdef int ship_to(self, Peer peer, RemoteEdge remote_edge, gradient) except -1:
        if peer in self.unstarted:
            return self.start(peer, {remote_edge.sent: gradient})
        return LocalPass.ship_to(self, peer, remote_edge, gradient)

    cpdef object gradient_of(self, number):
        self.start_the_rest()
        peer, received = self.receivers.get(number, (None, 0))
        if peer is not None and received < self.bounds[peer]:
            self.leaf_gradients.hook()
            return self.await_call(self.runs[peer]).pop(number)
        return LocalPass.gradient_of(self, number)

    cdef object await_call(self, Future call):
        cdef Future either
        # A worker that is stuck in a collective with one that failed would never answer.
        if len(self.bounds) > 1 and call.state == PENDING:
            either = self.awaited = Future.__new__(Future)
            call.add_done_callback(partial(try_set_result, either))
            self.check()
            either.block(INFINITY)
            self.check()
        return LocalPass.await_call(self, call)

    cpdef object abort(self, error):
        is_first = self.error is None
        LocalPass.abort(self, error)
        if self.awaited is not None:
            self.awaited.succeed(None)
        if is_first:
            for peer in list(self.bounds):
                self.contexts.caller.notify(peer, AUTOGRAD, ("abort", (self.context.id, self.id)))


cdef list checked(roots):
    if type(roots) is not list and (torch.is_tensor(roots) or not isinstance(roots, Iterable)):
        raise TypeError(f"roots must be a list of tensors, not {type(roots).__name__}")
    roots = list(roots)
    if not roots:
        raise RpcError("backward needs at least one root.")
    for index, root in enumerate(roots):
        if not isinstance(root, torch.Tensor):
            raise TypeError(f"roots[{index}] must be a tensor, not {type(root).__name__}")
        if not root.requires_grad:
            raise RpcError(f"roots[{index}] does not require grad, so it has no graph to follow.")
        if root.numel() != 1:
            raise RpcError(f"roots[{index}] must be a scalar, but has shape {tuple(root.shape)}.")
        if root.is_complex():
            raise RpcError(f"roots[{index}] must be real, but is {root.dtype}.")
    return roots


def backward(Context context not None, roots, retain_graph):
    roots = checked(roots)
    cdef LeaderPass leader_pass = LeaderPass(context, LeafGradients(context), retain_graph)
    cdef bint succeeded = False
    try:
        with record_function(SCOPE_NAME):
            leader_pass.perform(tuple(roots), tuple([ones_like(root) for root in roots]))
            succeeded = True
    finally:
        leader_pass.leaf_gradients.give_back(succeeded)


def _nest(LocalPass outer not None, tuple roots, tuple gradients):
    LeaderPass(outer.context, outer.leaf_gradients, False).perform(roots, gradients)


cdef LocalPass joined(tuple key):
    cdef LocalPass local_pass = local_pass_for(key)
    if local_pass is None:
        raise RpcError("The backward pass was called off, or its context was released.")
    return local_pass


def _mark(tuple key, sends):
    cdef LocalPass local_pass = joined(key)
    return local_pass.mark(sends, []), local_pass.reply_bound()


def _run(tuple key, previewed, double bound, dict gradients, retain_graph):
    cdef LocalPass local_pass = joined(key)
    cdef bint succeeded = False
    try:
        with record_function(SCOPE_NAME):
            local_pass.mark(previewed, [])
            local_pass.bound, local_pass.nest = bound, _nest
            for number, gradient in gradients.items():
                local_pass.arrival(number).succeed(gradient)
            try:
                local_pass.run((), (), retain_graph)
                succeeded = True
            finally:
                local_pass.leaf_gradients.give_back(succeeded)
    except BaseException:
        local_pass.abort(RpcError("The backward pass failed."))
        raise
    local_pass.context.passes.pop(local_pass.id, None)
    return local_pass.for_reply
