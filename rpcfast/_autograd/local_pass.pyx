"""One worker's part of a backward pass: finding its part of the graph, and running it.

It makes one call to torch's engine, from the Sends that the pass reaches, so each node runs
once with its whole gradient. A Recv ships its gradient at once, and a Send waits for its own.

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

from rpcfast._runtime.future cimport Future
from rpcfast._autograd.contexts cimport Context, Contexts, current_contexts
from rpcfast._autograd.edges cimport NOTHING, RemoteEdge, RecvNode, running
from rpcfast._autograd.leaf_gradients cimport LeafGradients
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport Interceptor, CallInfo

import torch

from rpcfast._autograd.activation_checkpoints import take_over_checkpoint
from rpcfast._rpc.agent import AUTOGRAD
from rpcfast._rpc.call import detach
from rpcfast._torch import internals
from rpcfast.errors import RpcError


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
        used = uses_device_threads()
        outer = running.set(self)
        # Device threads are shared by all passes, so a Send must never wait on one.
        use_device_threads(False)
        try:
            run_backward(tensors, seeds, retain_graph, False, (),
                         allow_unreachable=True, accumulate_grad=True)
        finally:
            use_device_threads(used)
            running.reset(outer)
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
