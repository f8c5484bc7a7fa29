"""Gradients of computations that span workers. Replaces `torch.distributed.autograd`."""

import threading
from collections.abc import Iterable
from typing import Any, cast

from rpcfast._autograd.contexts import Scope, current_context, current_contexts
from rpcfast._rpc.agent import AUTOGRAD, current_agent
from rpcfast._torch.gradient_hook import gradient_hook
from rpcfast.errors import RpcError

__all__ = ["backward", "context", "get_gradients"]


class context:
    """Records the calls made in a `with` block, and holds their gradients. It yields its id.

    When the block ends, the context is released on every worker that it reached.
    """

    def __enter__(self) -> int:
        # A thread that was started inside a block may have inherited it, and can have its own.
        thread, outer = threading.get_ident(), gradient_hook.get(None)
        current = current_context()
        if current is not None and cast(Scope, outer).opener in (None, thread):
            raise RpcError(
                f"Autograd contexts do not nest, and this code already runs in {current.id}."
            )
        self._contexts = current_contexts()
        self._context = self._contexts.create()
        self._outer = gradient_hook.set(Scope(self._context, opener=thread))
        return self._context.id

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._contexts.end(self._context.id)
        self._context.clear()
        gradient_hook.reset(self._outer)


def backward(context_id: int, roots: Iterable[Any], retain_graph: bool = False) -> None:
    """Run backward from scalar tensors, and return when every worker has finished.

    Gradients add up in the context, on the worker that has each leaf. `.grad` is left as it was.
    """
    plugin: Any = current_agent().plugins[AUTOGRAD]
    plugin.backward(context_id, roots, retain_graph)


def get_gradients(context_id: int) -> dict[Any, Any]:
    """Map each leaf of this worker that has a gradient in the context to that gradient."""
    return dict(list(current_contexts().find(context_id).gradients.values()))
