"""Recognises torch's types without importing torch, and loads the codec on first need."""

import sys

from rpcfast._rpc.agent import Agent, Reducer, ReducerFinder


def tensor_reducer_finder(agent: Agent, keeps_devices: bool) -> ReducerFinder:
    def find(cls: type) -> Reducer | None:
        torch = sys.modules.get("torch")
        if torch is None or not any(_is_torchs(base) for base in cls.__mro__):
            return None
        from rpcfast._torch.codec import TensorCodec

        return TensorCodec(agent, keeps_devices).reducer_for(cls)

    return find


def _is_torchs(cls: type) -> bool:
    return str(getattr(cls, "__module__", "")).partition(".")[0] == "torch"


def finish_device_work() -> None:
    """Make what this thread has computed on a GPU ready for readers on any stream.

    It raises the error of a kernel that has failed.
    """
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and hasattr(cuda, "is_initialized") and cuda.is_initialized():
        from rpcfast._torch.internals import has_cuda_context

        for device in range(cuda.device_count()):
            if has_cuda_context(device):  # asking an unused device would set it up
                cuda.current_stream(device).synchronize()
