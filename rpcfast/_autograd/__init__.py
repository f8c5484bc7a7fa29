"""Distributed autograd. `contexts` loads without torch, and the rest on first need."""

from typing import Any

from rpcfast._autograd.contexts import set_loader


def _load() -> tuple[Any, Any, Any]:
    from rpcfast._autograd.graph import reduce_sent, reduce_unconnected
    from rpcfast._autograd.passes import backward

    return reduce_sent, reduce_unconnected, backward


set_loader(_load)
