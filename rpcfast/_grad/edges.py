"""The two ends of a graph's edge between workers: a Send where a tensor left, a Recv where it came.

Each tensor has a pair of its own, so backward visits just what a local graph would. The nodes only
name the edge. What they do in backward is up to the pass that is running on this thread.
"""

from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from rpcfast._grad.contexts import Context, current_contexts
from rpcfast._grad.replicas import any_replicas
from rpcfast._rpc.agent import current_agent
from rpcfast._torch.codec import dense_fields, load_dense
from rpcfast.errors import RpcError

_PREVIEW_NODES = 48

# An edge as its receiver reports it: the sender's uid, the time on the sender's clock, the time on
# the receiver's, and the sender's preview (the edges behind this one), if it gave one.
Reached = tuple[int, int, int, Any]

running: ContextVar[Any] = ContextVar("rpcfast.backward", default=None)

with torch.inference_mode(False):
    # A node exists only if one of its inputs requires grad. This one never gets a gradient.
    ANCHOR = torch.empty(0, device="cpu", requires_grad=True)
    NOTHING = ANCHOR.detach()


class Crossing(NamedTuple):
    context_id: int
    sender: int  # its uid
    sent: int  # on the sender's clock
    received: int  # on this worker's
    preview: tuple[Reached, ...] | None


def _share() -> Any:
    share = running.get()
    if share is None:
        raise RpcError(
            "This graph has a tensor that came from another worker, which torch's own backward "
            "cannot reach. Use rpcfast.autograd.backward inside the context, or detach the tensor."
        )
    return share


class Send(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, tensor: Any, number: int) -> Any:
        node.number, node.device = number, tensor.device
        return NOTHING.detach()

    @staticmethod
    def backward(node: Any, _token: Any) -> Any:
        gradient = _share().gradient_of(node.number)
        if gradient is not None and gradient.device != node.device:
            gradient = gradient.to(node.device)
        return gradient, None


class Recv(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, _anchor: Any, boxed: list[Any], crossing: Crossing) -> Any:
        # An input that is returned would become a view, and refuse changes in place.
        node.crossing = crossing
        node.set_materialize_grads(False)
        return boxed[0]

    @staticmethod
    def backward(node: Any, gradient: Any) -> Any:
        _share().ship(node.crossing, gradient)
        return None, None, None


# Function.apply, less its Python layer for functorch, which costs as much as the rest.
_apply_send = super(torch.autograd.Function, Send).apply
_apply_recv = super(torch.autograd.Function, Recv).apply
RecvNode = Recv._backward_cls
# The engine calls a node's `apply`, whose only work is to find `backward`.
Send._backward_cls.apply, RecvNode.apply = Send.backward, Recv.backward


def _record(apply: Any, *arguments: Any) -> Any:
    """Messages are packed and loaded on any thread, whose grad mode says nothing about them."""
    if torch.is_grad_enabled():
        return apply(*arguments)
    with torch.inference_mode(False), torch.enable_grad():
        return apply(*arguments)


def _preview(send: Any, context: Context, own: int) -> tuple[Reached, ...] | None:
    """The edges behind a Send, if its graph is so small that asking later would cost more."""
    if any_replicas():
        return None
    nodes, edges = [send], []
    for node in nodes:
        if type(node) is RecvNode:
            context_id, sender, sent, received, _ = node.crossing
            if context_id != context.id or sender == own:
                return None
            edges.append((sender, sent, received, None))
            continue
        for child, _ in node.next_functions:
            if child is not None and child not in nodes:
                nodes.append(child)
                if len(nodes) > _PREVIEW_NODES:
                    return None
    return tuple(edges)


def reduce_sent(context: Context, tensor: Any, is_reply: bool, records_reply: bool) -> Any:
    """How a tensor that requires grad travels inside a context; None for the ordinary way."""
    if not (records_reply if is_reply else torch.is_grad_enabled()):
        return None if tensor.is_leaf else (_untracked, (tensor.detach(),))
    number, own = next(context.clock), current_agent().own.uid
    token = context.sends[number] = _record(_apply_send, tensor, number)
    send = token.grad_fn
    send._set_sequence_nr(number)  # see shares.py
    preview = _preview(send, context, own) if is_reply else None
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    data = tensor.detach()
    if type(data) is torch.Tensor:  # spare pickle a second object, and its function's look-up
        data = dense_fields(data) or data
    return _received, (data, context.id, own, number, preview, is_parameter)


def _untracked(tensor: Any) -> Any:
    return tensor


def _received(
    data: Any, context_id: int, sender: int, sent: int, preview: Any, is_parameter: bool
) -> Any:
    context = current_contexts().open.get(context_id)
    if type(data) is tuple:
        tensor = load_dense(*data)
    else:
        with torch.inference_mode(False):
            tensor = data.clone() if data.is_inference() else data
    if context is None:
        tensor.requires_grad_()
    else:
        crossing = Crossing(context_id, sender, sent, next(context.clock), preview)
        tensor = _record(_apply_recv, ANCHOR, [tensor], crossing)
    if is_parameter:
        tensor._is_param = True  # isinstance honours this; a real Parameter would have to be a leaf
    return tensor
