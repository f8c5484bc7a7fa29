"""Where one worker's part of a graph ends: at edges to other workers, and at leaves.

An edge has a Send where a tensor left, and a Recv where it came. Each tensor has a pair of its own,
so backward visits just what a local graph would. The nodes only name the edge. What they do in
backward is up to the pass that is running on this thread.

Backward is torch's ordinary one, so hooks and checkpointing behave as they do locally. A hook just
before each leaf's accumulation takes the gradient into the context of the running pass, which lets
many contexts share a parameter. Only DDP must see `.grad`: its parameters lend theirs to one pass.

A LeafGradients belongs to the thread that runs its pass. `grad_lock` guards every borrowed `.grad`.
"""

cimport cython
from cpython.contextvars cimport get_value

from rpcfast._autograd.contexts cimport Context, current_contexts
from rpcfast._rpc.grad_modes cimport is_recording
from rpcfast._rpc.packing cimport Payload
from rpcfast._torch.dense cimport dense_fields, make_dense

import threading
from contextvars import ContextVar
from functools import partial

import torch

from rpcfast._autograd.ddp import any_replicas, replicated_parameters
from rpcfast._serialize.plain import plain_loader
from rpcfast._torch import internals
from rpcfast.errors import RpcError


cdef enum:
    PREVIEW_NODES = 48

cdef object Tensor = torch.Tensor
cdef object Parameter = torch.nn.Parameter
cdef str SET_SEQUENCE_NUMBER = internals.SET_SEQUENCE_NUMBER
cdef object strided = torch.strided
cdef str HOOK_TABLE = internals.POST_ACCUMULATE_HOOK_TABLE
cdef str HOOKED = "rpcfast.intercept"
cdef str HIDES = "rpcfast.hide"

running = ContextVar("rpcfast.backward", default=None)
grad_lock = threading.RLock()
cdef set lent = set()

with torch.inference_mode(False):
    # A node exists only if one of its inputs requires grad. This one never gets a gradient.
    ANCHOR = torch.empty(0, device="cpu", requires_grad=True)
    NOTHING = ANCHOR.detach()


@cython.final
cdef class RemoteEdge:
    """An edge, as its receiver knows it."""

    cdef tuple reached(self, bint with_preview):
        """How the edge is reported to the leader of a pass."""
        return self.sender, self.sent, self.received, self.preview if with_preview else None


def running_pass():
    return get_value(running)


cdef object required_pass():
    local_pass = get_value(running)
    if local_pass is None:
        raise RpcError(
            "This graph has a tensor that came from another worker, which torch's own backward "
            "cannot reach. Use rpcfast.autograd.backward inside the context, or detach the tensor."
        )
    return local_pass


class Send(torch.autograd.Function):
    @staticmethod
    def forward(node, tensor, number):
        node.number, node.device = number, None if tensor.is_cpu else tensor.device
        return NOTHING.detach()

    @staticmethod
    def backward(node, _token):
        gradient = required_pass().gradient_of(node.number)
        if gradient is None or (node.device is None and gradient.is_cpu):
            return gradient, None
        return gradient.to(node.device or "cpu"), None


class Recv(torch.autograd.Function):
    @staticmethod
    def forward(node, _anchor, list boxed, remote_edge):
        # An input that is returned would become a view, and refuse changes in place.
        node.remote_edge = remote_edge
        node.materialize_grads = False
        return boxed[0]

    @staticmethod
    def backward(node, gradient):
        required_pass().ship(node.remote_edge, gradient)
        return None, None, None


# Function.apply, less its Python layer for functorch, which costs as much as the rest.
cdef object apply_send = super(torch.autograd.Function, Send).apply
cdef object apply_recv = super(torch.autograd.Function, Recv).apply
RecvNode = internals.node_class_of(Recv)
# The engine calls a node's `apply`, whose only work is to find `backward`.
internals.node_class_of(Send).apply, RecvNode.apply = Send.backward, Recv.backward


cdef object record(apply, tuple arguments):
    """Messages are packed and loaded on any thread, whose grad mode says nothing about them."""
    if is_recording():
        return apply(*arguments)
    with torch.inference_mode(False), torch.enable_grad():
        return apply(*arguments)


cdef tuple preview_of(send, Context context):
    """The edges behind a Send, if its graph is so small that asking later would cost more."""
    cdef RemoteEdge remote_edge
    if any_replicas():
        return None
    cdef list nodes = [send], edges = []
    for node in nodes:
        if type(node) is RecvNode:
            remote_edge = node.remote_edge
            if remote_edge.context_id != context.id or remote_edge.sender == context.own_uid:
                return None
            edges.append(remote_edge.reached(False))
            continue
        for child, _ in <tuple>node.next_functions:
            if child is not None and child not in nodes:
                nodes.append(child)
                if len(nodes) > PREVIEW_NODES:
                    return None
    return tuple(edges)


def new_edge(Context context not None, tensor, bint is_reply, _peer=None):
    """Record a Send, and describe it for the receiver."""
    number = context.tick()
    token = context.sends[number] = record(apply_send, (tensor, number))
    send = token.grad_fn
    getattr(send, SET_SEQUENCE_NUMBER)(number)  # see passes.pyx
    preview = preview_of(send, context) if is_reply else None
    is_parameter = (type(tensor) is not Tensor or tensor.__dict__) and isinstance(tensor, Parameter)
    return context.id, context.own_uid, number, preview, bool(is_parameter)


def reduce_sent(Context context not None, tensor, Payload payload not None, bint records):
    """How a tensor that requires grad travels inside a context; None for the ordinary way."""
    if not records:
        return None if tensor.is_leaf else (_untracked, (tensor.detach(),))
    if payload.peers is not None:  # each receiver sends back a gradient, so each needs an edge
        edge = payload.per_peer(partial(new_edge, context, tensor, False))
        return _received, (tensor.detach(), edge)
    edge = new_edge(context, tensor, payload.is_reply)
    kind = type(tensor)
    cdef bint is_ordinary = (kind is Tensor or kind is Parameter) and not payload.maps_host
    cdef tuple fields = dense_fields(tensor) if is_ordinary else None
    if fields is None:
        return _received, (tensor.detach(), edge)
    return _received_dense, fields + (edge,)


def _untracked(tensor):
    return tensor


def _received(data, tuple edge):
    with torch.inference_mode(False):
        tensor = data.clone() if data.is_inference() else data
    return connect(tensor, edge)


@plain_loader
def _received_dense(memory, dtype_name, tuple shape, strides, tuple edge):
    return connect(make_dense(memory, dtype_name, shape, strides), edge)


cdef object connect(tensor, tuple edge):
    cdef RemoteEdge remote_edge = RemoteEdge.__new__(RemoteEdge)
    remote_edge.context_id, remote_edge.sender, remote_edge.sent = edge[0], edge[1], edge[2]
    remote_edge.preview, is_parameter = edge[3], edge[4]
    cdef Context context = current_contexts().open.get(remote_edge.context_id)
    if context is None:
        tensor.requires_grad_()
    else:
        remote_edge.received = context.tick()
        tensor = record(apply_recv, (ANCHOR, [tensor], remote_edge))
    if is_parameter:
        internals.pass_for_parameter(tensor)
    return tensor


def reduce_unconnected(tensor, tuple context_ids):
    """A tensor that arrives as a leaf, as usual, which the passes of these contexts refuse."""
    return _unconnected, (type(tensor), tensor.detach(), context_ids)


def _unconnected(cls, data, tuple context_ids):
    with torch.inference_mode(False):
        is_made = type(data) is cls
        leaf = data.requires_grad_() if is_made else internals.make_subclass(cls, data, True)
        leaf.register_hook(torch.utils.hooks.unserializable_hook(partial(_refuse, context_ids)))
    return leaf


def _refuse(tuple context_ids, _gradient):
    local_pass = get_value(running)
    if local_pass is not None and local_pass.context.id in context_ids:
        raise RpcError(
            "Backward reached a tensor from a call that another thread made outside this autograd "
            "context, so its gradient would be lost. Start such work with rpcfast.futures.fork or "
            "contextvars.copy_context().run. If the tensor is meant to be a new leaf, make the "
            "call under torch.no_grad()."
        )


def _intercept(leaf, tuple gradients):
    local_pass = get_value(running)
    if local_pass is None or gradients[0] is None:
        return None
    cdef LeafGradients leaf_gradients = local_pass.leaf_gradients
    if leaf_gradients.left_alone and id(leaf) in leaf_gradients.left_alone:
        return None
    local_pass.check()
    leaf_gradients.add(leaf, gradients[0])
    return (None,)


def _hide(_inputs, _outputs):
    if (local_pass := get_value(running)) is not None:
        (<LeafGradients?>local_pass.leaf_gradients).hide()


cdef object own_copy(leaf, gradient):
    """The engine may give one tensor, or a view, to several leaves."""
    is_dense = gradient.layout is strided and leaf.layout is strided and not leaf.is_nested
    if is_dense and gradient.stride() != leaf.stride():
        return torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
    return gradient.clone()


@cython.final
cdef class LeafGradients:
    def __init__(self, Context context not None):
        self.context = context
        self.replicated, self.is_fsdps = replicated_parameters(), internals.fsdp_test()
        self.wanted, self.borrowed, self.unhooked, self.left_alone = {}, [], [], set()

    cdef int watch(self, accumulator) except -1:
        """Note a leaf that the pass reaches. `hook` must follow before the engine gets there."""
        leaf = accumulator.variable
        if self.left_alone and id(leaf) in self.left_alone:
            return 0
        if self.is_fsdps is not None and self.is_fsdps(leaf):
            raise RpcError(
                "Backward reached a parameter under FSDP, which would never see its gradient. "
                "Use DistributedDataParallel, or train that module with torch's own backward."
            )
        family = self.replicated.get(id(leaf)) if self.replicated else None
        if family is not None:
            self.wanted[id(family)] = family
            self.has_replicas = True
        self.unhooked.append((accumulator, leaf, family is None))
        return 0

    cdef int hook(self) except -1:
        while self.unhooked:
            accumulator, leaf, intercepts = <tuple>self.unhooked.pop()
            marks = accumulator.metadata
            if intercepts and HOOKED not in marks:
                accumulator.register_prehook(partial(_intercept, leaf))
                marks[HOOKED] = True
            if getattr(leaf, HOOK_TABLE, None) and HIDES not in marks:
                if intercepts:
                    internals.require(internals.POST_ACCUMULATE_HOOKS)
                accumulator.register_hook(_hide)
                marks[HIDES] = True
        return 0

    cdef int add(self, leaf, gradient) except -1:
        key = id(leaf)
        with self.context.gradients_lock:
            gradients = self.context.gradients
            earlier = gradients.get(key)
            if earlier is None:
                total = own_copy(leaf, gradient)
            elif earlier[1].layout is strided:
                total = earlier[1] + gradient
            else:
                total = gradient + earlier[1]
            gradients[key] = leaf, total
        if getattr(leaf, HOOK_TABLE, None):
            self.hide()
            # These run next, and expect the sum in `.grad`. `hide` follows them.
            grad_lock.acquire()
            self.shown = leaf, leaf.grad
            leaf.grad = total
        return 0

    cdef int hide(self) except -1:
        if self.shown is not None:
            (leaf, own), self.shown = self.shown, None
            total, leaf.grad = leaf.grad, own
            grad_lock.release()
            self.store(leaf, total)
        return 0

    cdef int store(self, leaf, gradient) except -1:
        with self.context.gradients_lock:
            if gradient is None:
                self.context.gradients.pop(id(leaf), None)
            else:
                self.context.gradients[id(leaf)] = leaf, gradient
        return 0

    cdef int borrow(self) except -1:
        """Put the context's gradients in `.grad`, for each DDP module that has been reached."""
        while self.wanted:
            family = [p for p in self.wanted.popitem()[1] if id(p) not in self.left_alone]
            with grad_lock:
                if not lent.isdisjoint(map(id, family)):
                    raise RpcError(
                        "Two backward passes reached one DistributedDataParallel module at once. "
                        "It can average only one at a time, so let each finish before the next."
                    )
                for parameter in family:
                    self.borrowed.append((parameter, parameter.grad))
                    lent.add(id(parameter))
                    self.left_alone.add(id(parameter))
                    earlier = self.context.gradients.get(id(parameter))
                    parameter.grad = None if earlier is None else earlier[1].clone()
        return 0

    cdef int give_back(self, bint averaged) except -1:
        """What a failed pass left in `.grad` may not be averaged, so it is dropped."""
        self.hide()  # in case a hook raised
        while self.borrowed:
            parameter, own = self.borrowed.pop()
            with grad_lock:
                gradient, parameter.grad = parameter.grad, own
                lent.discard(id(parameter))
            if averaged and gradient is not None:
                self.store(parameter, gradient.clone())  # it may be a view of DDP's bucket
        return 0
