"""Gradients of computations that span workers. Replaces `torch.distributed.autograd`."""

from collections.abc import Iterable
from typing import Any

import torch

from rpcfast._autograd import passes
from rpcfast._autograd.contexts import current_contexts
from rpcfast._autograd.plugin import Scope, current_context
from rpcfast._torch.gradient_hook import gradient_hook
from rpcfast.errors import RpcError

__all__ = ["backward", "context", "get_gradients"]


class context:
    """Records the calls made in a `with` block, and holds their gradients. It yields its id.

    When the block ends, the context is released on every worker that it reached.
    """

    def __enter__(self) -> int:
        if (current := current_context()) is not None:
            raise RpcError(
                f"Autograd contexts do not nest, and this code already runs in {current.id}."
            )
        self._contexts = current_contexts()
        self._context = self._contexts.create()
        self._outer = gradient_hook.set(Scope(self._context))
        return self._context.id

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._contexts.end(self._context.id)
        self._context.clear()
        gradient_hook.reset(self._outer)


def backward(context_id: int, roots: Iterable[Any], retain_graph: bool = False) -> None:
    """Run backward from scalar tensors, and return when every worker has finished.

    Gradients add up in the context, on the worker that has each leaf. `.grad` is left as it was.
    """
    found = current_contexts().find(context_id)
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
    passes.backward(found, roots, bool(retain_graph))


def get_gradients(context_id: int) -> dict[Any, Any]:
    """Map each leaf of this worker that has a gradient in the context to that gradient."""
    return dict(list(current_contexts().find(context_id).gradients.values()))
