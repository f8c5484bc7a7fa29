"""Counts the FLOPs of operators as `torch.utils.flop_counter` does, whose formulas it calls.

That counter is a dispatch mode, which would change what a profile measures. So its formulas get the
shapes that torch's profiler reports. Those do not describe a convolution, so that is counted where
Python calls it.
"""

import functools
import importlib
import math
import re
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch

CONVOLUTIONS = {"convolution", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in "123")}
CONVOLUTION_BACKWARD = "aten::convolution_backward"

# For each product, where its left factor is among the inputs.
_PRODUCTS = dict.fromkeys(("mm", "bmm", "mv", "dot", "_scaled_mm", "_int_mm"), 0)
_PRODUCTS |= dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), 1)
# The fused kernels. The one that ends in "_math" is made of products, which count by themselves.
_ATTENTION = re.compile(r"_scaled_dot_product_\w+_attention(_for_cpu|_overrideable)?(_backward)?")


@functools.cache
def load() -> Any:
    return importlib.import_module("torch.utils.flop_counter")


def from_shapes(name: str, shapes: list[Any]) -> int:
    """Two for each multiply-add of a product, and one for each element of an add or a mul."""
    kind = name.removeprefix("aten::").removesuffix("_") if name.startswith("aten::") else ""
    if kind in _PRODUCTS and len(shapes) > _PRODUCTS[kind] + 1:
        left, right = shapes[_PRODUCTS[kind] : _PRODUCTS[kind] + 2]
        return 2 * math.prod(left) * (right[-1] if len(right) > 1 else 1)
    if kind in ("add", "mul") and len(shapes) > 1:
        pairs = zip_longest(shapes[0][::-1], shapes[1][::-1], fillvalue=1)
        return math.prod(right if left == 1 else left for left, right in pairs)
    if attention := _ATTENTION.fullmatch(kind):
        return _of_attention(shapes[:4] if attention[2] else shapes[:3])
    return 0


def _of_attention(shapes: list[Any]) -> int:
    """From those of query, key and value, with that of the gradient before them in backward."""
    if len(shapes) < 3 or any(len(shape) != 4 for shape in shapes):  # a nested tensor shows none
        return 0
    *first, query, key, value = shapes
    # Heads and batches that share a key do the work of as many keys.
    key, value = query[:2] + key[2:], query[:2] + value[2:]
    formula = load().sdpa_backward_flop_count if first else load().sdpa_flop_count
    return formula(*first, query, key, value)


def of_convolution(
    kind: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    result: Any,
    note_backward: Callable[[int], None],
) -> int:
    """The FLOPs of a call that has returned. Each backward of it will `note_backward` its own."""
    names = "input", "weight", "bias", "stride", "padding", "dilation", "transposed"
    given = dict(zip(names, args, strict=False)) | kwargs
    source, weight = list(given["input"].shape), list(given["weight"].shape)
    transposed = given["transposed"] if kind == "convolution" else "transpose" in kind
    output, node = list(result.shape), result.grad_fn
    if len(source) < len(weight):  # torch adds a batch of one, and then takes it off
        source, output, node = [1, *source], [1, *output], node and node.next_functions[0][0]

    def count_backward(gradients: tuple[Any, ...], _given: Any) -> None:
        formula = load().flop_registry[torch.ops.aten.convolution_backward]
        computed = [gradient is not None for gradient in gradients]
        settings = None, None, None, None, transposed, None, None, computed
        note_backward(formula(output, source, weight, *settings, out_val=(source, weight)))

    if node is not None and node.name().startswith("ConvolutionBackward"):
        node.register_hook(count_backward)
    return load().conv_flop_count(source, weight, output, transposed)
