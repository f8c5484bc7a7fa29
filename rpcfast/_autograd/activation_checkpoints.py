"""Brings reentrant activation checkpoints into a distributed pass.

Such a checkpoint builds its graph during backward, and runs torch's backward on it. To see that
graph's leaves and calls, we hand it stand-ins whose backward is a nested pass of ours.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rpcfast._autograd.graph import ANCHOR, running_pass


def take_over_checkpoint(node: Any) -> None:
    function = getattr(node, "run_function", None)
    if callable(function) and getattr(function, "func", None) is not _recompute:
        node.run_function = partial(_recompute, function)


def _recompute(function: Callable[..., Any], *inputs: Any, **keywords: Any) -> Any:
    result = function(*inputs, **keywords)
    if running_pass() is None or not torch.is_grad_enabled():
        return result
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    places = [i for i, each in enumerate(outputs) if torch.is_tensor(each) and each.requires_grad]
    if not places:
        return result
    stand_ins = _Recomputed.apply(ANCHOR, [outputs[i] for i in places], inputs)
    for place, stand_in in zip(places, stand_ins, strict=True):
        outputs[place] = stand_in
    return tuple(outputs) if isinstance(result, tuple | list) else outputs[0]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, _anchor: Any, outputs: list[Any], inputs: tuple[Any, ...]) -> Any:
        node.recomputed = outputs, inputs
        node.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(node: Any, *gradients: Any) -> Any:
        (outputs, inputs), outer = node.recomputed, running_pass()
        given = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None]
        # The checkpoint reads the gradients of its inputs from their `.grad`.
        private = {
            id(each) for each in inputs if torch.is_tensor(each)
        } - outer.leaf_gradients.left_alone
        outer.leaf_gradients.left_alone |= private
        try:
            if given:
                outer.nest(outer, *zip(*given, strict=True))
        finally:
            outer.leaf_gradients.left_alone -= private
        return None, None, None
