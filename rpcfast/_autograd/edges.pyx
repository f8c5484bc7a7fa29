"""The two ends of a graph's edge between workers: a Send where a tensor left, a Recv where it came.

Each tensor has a pair of its own, so backward visits just what a local graph would. The nodes only
name the edge. What they do in backward is up to the pass that is running on this thread.
"""

cimport cython
from cpython.contextvars cimport get_value

from rpcfast._autograd.contexts cimport Context, current_contexts
from rpcfast._rpc.grad_modes cimport is_recording
from rpcfast._rpc.packing cimport Payload
from rpcfast._torch.dense cimport dense_fields, make_dense

from contextvars import ContextVar
from functools import partial

import torch

from rpcfast._autograd.ddp import any_replicas
from rpcfast._serialize.plain import plain_loader
from rpcfast._torch.internals import SET_SEQUENCE_NUMBER, node_class_of, pass_for_parameter
from rpcfast.errors import RpcError


cdef enum:
    PREVIEW_NODES = 48

cdef object Tensor = torch.Tensor
cdef object Parameter = torch.nn.Parameter

running = ContextVar("rpcfast.backward", default=None)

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
RecvNode = node_class_of(Recv)
# The engine calls a node's `apply`, whose only work is to find `backward`.
node_class_of(Send).apply, RecvNode.apply = Send.backward, Recv.backward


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
    getattr(send, SET_SEQUENCE_NUMBER)(number)  # see local_pass.pyx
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
        pass_for_parameter(tensor)
    return tensor
