"""torch, for the public modules that cannot do without it."""

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "Training needs the extra 'torch'. In rpcfast's checkout, run: pip install \".[torch]\"",
        name="torch",
    ) from None

__all__ = ["torch"]
