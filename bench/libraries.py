"""rpcfast and torch's RPC, which run the same programs by a change of import."""

import contextlib
import importlib
import warnings
from types import SimpleNamespace
from typing import NamedTuple

from timing import free_ports, start

_PARTS = "rpc", "futures", "profiler", "autograd", "optim", "nn"
_MODULES = {
    "rpcfast": ["rpcfast", *(f"rpcfast.{part}" for part in _PARTS[1:])],
    "torch": [
        "torch.distributed.rpc",
        "torch.futures",
        "torch.profiler",
        *(f"torch.distributed.{part}" for part in _PARTS[3:]),
    ],
}


def load(name):
    modules = map(importlib.import_module, _MODULES[name])
    torch = importlib.import_module("torch")
    return SimpleNamespace(name=name, torch=torch, **dict(zip(_PARTS, modules, strict=True)))


class Library(NamedTuple):
    name: str
    options: tuple = ()  # as pairs

    def _join(self, rank, size, port, own_options):
        rpc = load(self.name).rpc
        warnings.filterwarnings("ignore", module="torch.distributed")  # it uses deprecated names
        options = {"init_method": f"tcp://127.0.0.1:{port}", **dict(self.options), **own_options}
        settings = rpc.TensorPipeRpcBackendOptions(**options)
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=size, rpc_backend_options=settings)
        return rpc

    def _serve(self, *where):
        self._join(*where).shutdown()

    @contextlib.contextmanager
    def group(self, size=2, options_by_rank=None, port=None):
        """This process is w0. It yields the library's modules."""
        port, own = port or free_ports(1)[0], options_by_rank or [{}] * size
        others = [start(self._serve, rank, size, port, own[rank]) for rank in range(1, size)]
        rpc = self._join(0, size, port, own[0])
        yield load(self.name)
        rpc.shutdown()
        for process in others:
            process.join()


RPCFAST = Library("rpcfast")
RPCFAST_PLAIN = Library("rpcfast", (("transport", "tcp"), ("encrypt", False)))
RPCFAST_ENCRYPTED = Library("rpcfast", (("transport", "tcp"), ("encrypt", True)))
TORCH = Library("torch")
TORCH_PLAIN = Library("torch", (("_transports", ("uv",)), ("_channels", ("basic",))))
