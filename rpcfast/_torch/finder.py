"""Recognises torch's types without importing torch, and loads the codec on first need."""

import sys

from rpcfast._rpc.agent import Agent, Reducer, ReducerFinder


def tensor_reducer_finder(agent: Agent) -> ReducerFinder:
    def find(cls: type) -> Reducer | None:
        torch = sys.modules.get("torch")
        if torch is None or not hasattr(torch, "jit"):
            return None
        scripts = torch._C.ScriptFunction, torch.jit.ScriptModule
        operators = torch._ops.OpOverloadPacket, torch._ops.OpOverload
        if not issubclass(cls, (torch.Tensor, scripts, operators)):
            return None
        from rpcfast._torch.codec import Codec

        return Codec(agent).reducer_for(cls)

    return find


def finish_device_work() -> None:
    """Make what this thread has computed on a GPU ready for readers on any stream."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and getattr(cuda, "_initialized", False):
        for device in range(cuda.device_count()):
            if cuda.memory_allocated(device):  # asking an unused device would set it up
                cuda.current_stream(device).synchronize()
