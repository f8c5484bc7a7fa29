"""torch, for the public modules that cannot do without it."""

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "Training needs torch 2.8 or later. Install it, or rpcfast with its extra 'torch'.",
        name="torch",
    ) from None

__all__ = ["torch"]
