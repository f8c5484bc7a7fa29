"""Where autograd plugs into the tensor codec. It loads without torch."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from rpcfast._rpc.packing import Payload

# While this is set, it is offered each tensor that requires grad, and may return its reduction.
gradient_hook: ContextVar[Callable[[Any, Payload], Any] | None] = ContextVar(
    "rpcfast.gradient_hook", default=None
)
# Its one item stands in wherever that is not set.
default_hook: list[Callable[[Any, Payload], Any] | None] = [None]


def no_gradient(_tensor: Any, _payload: Payload) -> None:
    """The hook of calls that are no part of any graph, on purpose."""
