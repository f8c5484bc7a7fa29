"""A whole backward pass, led by the worker that has the roots.

1. *Mark.* The leader follows the graph from the roots, asking each worker that it leads to for the
   next edges. Unused results and calls still in flight are never reached, so nobody waits for them.
   A result with a small graph has brought a preview of those edges, which saves the question.
2. *Run.* The leader has one call open to each of those workers while they run their parts.
   Gradients go straight from worker to worker.

Any failure or loss ends one of the leader's calls. It then calls the pass off everywhere, and
raises that first error without waiting for the others to stop.

Each worker's part is a LocalPass. It makes one call to torch's engine, from the Sends that the pass
reaches, so each node runs once with its whole gradient. A Recv ships its gradient at once, and a
Send waits for its own.

No set of workers can wait in a circle. The engine takes the ready node with the highest sequence
number, and Sends are numbered by the context's clock, below all other nodes. So a worker waits only
when it has nothing else to do, and for its newest Send. Take the newest Send of all that is still
unanswered. Its Recv is newer, and leads only to Sends that are newer still, which have their
gradients. So that Recv has run.

A pass's *key* is the ids of its context and of itself, and its leader's uid. One thread at a time
marks or runs a LocalPass. Any thread may complete an `arrival`, and `abort`.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY

from rpcfast._runtime.future cimport PENDING, Future
from rpcfast._runtime.lock cimport list_unlocked
from rpcfast._autograd.contexts cimport Context, Contexts, current_contexts
from rpcfast._autograd.graph cimport NOTHING, LeafGradients, RecvNode, RemoteEdge, running
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport CallInfo, Interceptor

from collections.abc import Iterable
from functools import partial

import torch

from rpcfast._autograd import saved_parameters
from rpcfast._autograd.activation_checkpoints import take_over_checkpoint
from rpcfast._core import record_function
from rpcfast._rpc.agent import AUTOGRAD
from rpcfast._rpc.call import detach
from rpcfast._runtime.future import try_set_result
from rpcfast._torch import internals
from rpcfast.errors import RpcError


cdef str SCOPE_NAME = "autograd.backward"
cdef object ones_like = torch.ones_like
cdef object Accumulator = internals.Accumulator
cdef object CustomNode = torch.autograd.function.BackwardCFunction
cdef object uses_device_threads = internals.uses_device_threads
cdef object use_device_threads = internals.use_device_threads
cdef object run_backward = internals.run_backward
cdef str GET_SEQUENCE_NUMBER = internals.GET_SEQUENCE_NUMBER


@cython.final
cdef class AbortOnFailure(Interceptor):
    """Aborts the local pass when one of its calls fails."""

    cdef LocalPass local_pass

    cpdef object ended(self, CallInfo info, object data):
        if info.error is not None:
            self.local_pass.abort(info.error)


cdef class LocalPass:
    cdef Contexts contexts
    cdef readonly Context context
    cdef object id
    cdef readonly Peer leader
    cdef readonly LeafGradients leaf_gradients
    cdef readonly object nest  # leads a pass through a graph that is made during this one
    cdef object error
    cdef dict tokens  # of the Sends that the pass reaches
    cdef dict for_reply
    cdef double bound  # the `reply_bound` that the leader goes by
    cdef dict arrivals
    cdef list deliveries
    cdef set seen
    cdef set unshipped
    cdef bint has_custom_nodes
    cdef double oldest_send
    cdef unsigned long long floor  # above every Send that the pass can reach
    cdef readonly Future unprotected  # while it reads parameters that no step may change

    cdef int prepare(self, Contexts contexts, Context context, pass_id, Peer leader,
                     LeafGradients leaf_gradients) except -1:
        self.contexts, self.context, self.id = contexts, context, pass_id
        self.leader, self.leaf_gradients = leader, leaf_gradients
        self.tokens, self.for_reply, self.arrivals, self.deliveries = {}, {}, {}, []
        self.seen, self.unshipped = set(), set()
        self.bound, self.oldest_send, self.floor = -1, INFINITY, context.tick()
        return 0

    cdef double reply_bound(self) noexcept:
        """Gradients for the leader that were received before this time travel in our reply.

        No Send here can depend on them, so holding them until the end stalls nobody for good. DDP
        ends by waiting for other workers, so it holds nothing back.
        """
        return -1 if self.leaf_gradients.has_replicas else self.oldest_send

    cdef list mark(self, sends, list stack):
        """Add what these Sends and nodes lead to, and return the new edges to other workers."""
        cdef list reached = []
        cdef RemoteEdge remote_edge
        cdef unsigned long long order
        for number in sends:
            stack.append(self.reach_send(number))
        while stack:
            node = stack.pop()
            if node is None or node in self.seen:
                continue
            self.seen.add(node)
            if type(node) is Accumulator:
                self.leaf_gradients.watch(node)
                continue
            order = getattr(node, GET_SEQUENCE_NUMBER)()
            if order < self.floor:
                getattr(node, internals.SET_SEQUENCE_NUMBER)(order + self.floor)
            if type(node) is not RecvNode:
                if issubclass(type(node), CustomNode):
                    take_over_checkpoint(node)
                    self.has_custom_nodes = True
                for child, _ in <tuple>node.next_functions:
                    stack.append(child)
                continue
            remote_edge = node.remote_edge
            if remote_edge.context_id != self.context.id:
                raise RpcError(
                    f"Backward reached a tensor that {self.contexts.own.name!r} received in "
                    "another autograd context. Detach what you keep from one context to the next."
                )
            self.unshipped.add(remote_edge)
            if remote_edge.sender == self.context.own_uid:
                stack.append(self.reach_send(remote_edge.sent))
            else:
                reached.append(remote_edge.reached(True))
        return reached

    cdef object reach_send(self, number):
        token = self.context.sends.get(number)
        if token is None:
            raise RpcError(f"The autograd context has been released on {self.contexts.own.name!r}.")
        self.tokens[number] = token
        self.oldest_send = min(self.oldest_send, <double>number)
        return token.grad_fn.next_functions[0][0]

    cdef int run(self, tuple roots, tuple gradients, retain_graph) except -1:
        self.check()
        self.leaf_gradients.borrow()
        if self.has_custom_nodes:  # their own backward calls may reach any leaf, at any time
            self.leaf_gradients.hook()
        tensors = roots + tuple(self.tokens.values())
        seeds = gradients + (NOTHING,) * len(self.tokens)
        cdef bint recomputes = False
        used = uses_device_threads()
        outer = running.set(self)
        # Device threads are shared by all passes, so a Send must never wait on one.
        use_device_threads(False)
        # Set before the look at other contexts: a trainer that comes later finds it, and waits.
        self.unprotected = Future.__new__(Future)
        try:
            if self.context.stepped or len(self.contexts.open) > 1:
                recomputes = saved_parameters.protect(self.seen)
                self.unprotected.succeed(None)
            run_backward(tensors, seeds, retain_graph, False, (),
                         allow_unreachable=True, accumulate_grad=True)
        finally:
            self.unprotected.succeed(None)
            use_device_threads(used)
            running.reset(outer)
        if recomputes:
            saved_parameters.check_unchanged(self.context, self.leaf_gradients.left_alone)
        # If one failed after we had reported success, its Send would wait for ever.
        for delivery in self.deliveries:
            self.await_call(delivery)
        return 0

    cdef Future call(self, Peer peer, function, tuple args, str label):
        """A system call, since all the handlers that may run at once can be waiting for this."""
        cdef AbortOnFailure interceptor = AbortOnFailure.__new__(AbortOnFailure)
        interceptor.key, interceptor.local_pass = AUTOGRAD, self
        args = ((self.context.id, self.id, self.leader.uid),) + args
        call = self.contexts.caller.call(peer, None, function, args, None, 0, interceptor, label)
        detach(call)
        return call

    cdef object await_call(self, Future call):
        call.block(INFINITY)
        self.check()  # the first error is the cause, and others follow from it
        return call.unwrap()

    def ship(self, RemoteEdge remote_edge not None, gradient):
        self.check()
        if remote_edge not in self.unshipped:
            raise RpcError(
                "A backward pass of torch's own, nested in a distributed one, reached a tensor "
                "from another worker. Only torch.utils.checkpoint can recompute calls."
            )
        self.unshipped.remove(remote_edge)
        if remote_edge.sender == self.context.own_uid:
            self.arrival(remote_edge.sent).succeed(gradient)
            return
        if gradient is not None and not gradient.is_cpu:
            gradient = gradient.cpu()  # the Send knows its device, so no map is needed
        self.ship_to(peer_of(self.contexts, remote_edge.sender), remote_edge, gradient)

    cdef int ship_to(self, Peer peer, RemoteEdge remote_edge, gradient) except -1:
        if peer is self.leader and remote_edge.received < self.bound:
            self.for_reply[remote_edge.sent] = gradient
        else:
            self.deliveries.append(self.call(peer, _deliver, (remote_edge.sent, gradient), None))
        return 0

    cdef Future arrival(self, number):
        """The future of a Send's gradient."""
        return self.arrivals.get(number) or self.arrivals.setdefault(number, Future.__new__(Future))

    cpdef object gradient_of(self, number):
        self.leaf_gradients.hook()  # for the leaves behind Sends, while there is nothing else to do
        cdef Future arrival = self.arrival(number)
        self.check()  # after that, so an abort either shows here or finds the future
        arrival.block(INFINITY)
        del self.arrivals[number]
        self.check()
        return arrival.unwrap()

    cpdef object check(self):
        PyErr_CheckSignals()  # a whole pass may run no Python code that would
        if self.error is not None:
            raise self.error

    cpdef object abort(self, error):
        if self.error is None:
            self.error = error
        self.context.aborted.add(self.id)
        self.context.passes.pop(self.id, None)
        for arrival in list(self.arrivals.values()):
            (<Future>arrival).succeed(None)


cdef Peer peer_of(Contexts contexts, uid):
    return contexts.peers.get(uid) or contexts.agent.peer_or_lost(uid, "unknown", -1)


cdef LocalPass local_pass_for(tuple key):
    """This worker's part, made by whichever request comes first. None once the pass has failed."""
    context_id, pass_id, leader_uid = key
    cdef Contexts contexts = current_contexts()
    cdef Context context = contexts.open.get(context_id)
    if context is None:
        return None
    cdef LocalPass local_pass = context.passes.get(pass_id)
    if local_pass is None:
        local_pass = LocalPass.__new__(LocalPass)
        leader = peer_of(contexts, leader_uid)
        local_pass.prepare(contexts, context, pass_id, leader, LeafGradients(context))
        local_pass = context.passes.setdefault(pass_id, local_pass)
    # Tested last: whoever sets one of these looks for the pass afterwards.
    if context.ended or pass_id in context.aborted or local_pass.leader.lost_because is not None:
        context.passes.pop(pass_id, None)
        return None
    return local_pass


def _deliver(tuple key, number, gradient):
    cdef LocalPass local_pass = local_pass_for(key)
    # A pass that is gone has failed, and its own error is the one to report.
    if local_pass is not None:
        local_pass.arrival(number).succeed(gradient)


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
    roots = list_unlocked(roots)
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
