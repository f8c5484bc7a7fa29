"""A module that lives on another worker. Replaces `torch.distributed.nn.RemoteModule`."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

from rpcfast._torch.torch_or_error import torch  # isort: skip

from rpcfast._autograd.contexts import call_in_modes
from rpcfast._config.worker_info import WorkerInfo
from rpcfast._rpc.agent import current_agent
from rpcfast._rpc.caller import rpc_sync
from rpcfast._rref.rref import RRef
from rpcfast._runtime.future import Future
from rpcfast._torch.gradient_hook import gradient_hook, no_gradient
from rpcfast._torch.internals import map_tensors
from rpcfast._worker.api import broadcast, get_worker_info

__all__ = ["RemoteModule"]


def _unsupported(name: str) -> Callable[..., NoReturn]:
    def refuse(self: "RemoteModule", *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            f"{name}() would act on this handle, not on the module at {self.on!r}. Use "
            "remote_parameters() or remote_state_dict(), or reach it through get_module_rref()."
        )

    return refuse


class RemoteModule(torch.nn.Module):
    """Makes `module_cls(*args, **kwargs)` on a worker, and runs it there when called.

    `remote_device` is "worker/device" or "rank:1/device"; the device defaults to the CPU.
    """

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        owner, device = _place(remote_device)
        if not callable(module_cls):
            raise TypeError(f"module_cls must be a class, not {module_cls!r}")
        if args is not None and not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple or a list, not {type(args).__name__}")
        outer = gradient_hook.set(no_gradient)  # parameters among the arguments arrive as leaves
        try:
            rref = rpc_sync(owner, _create, (module_cls, args or (), kwargs or {}, device))
        finally:
            gradient_hook.reset(outer)
        self._refer_to(rref, device)

    def _refer_to(self, module_rref: RRef[Any], device: str) -> None:
        torch.nn.Module.__init__(self)
        self.module_rref, self.on, self.device = module_rref, module_rref.owner_name(), device

    @staticmethod
    def init_from_module_rref(remote_device: str, module_rref: RRef[Any]) -> "RemoteModule":
        """A handle for a module that already exists, on that worker and device."""
        owner, device = _place(remote_device)
        if not isinstance(module_rref, RRef):
            raise TypeError(f"module_rref must be an RRef, not {type(module_rref).__name__}")
        if module_rref.owner_name() != owner.name:
            raise ValueError(f"The module is on {module_rref.owner_name()!r}, not {owner.name!r}.")
        handle = RemoteModule.__new__(RemoteModule)
        handle._refer_to(module_rref, device)
        return handle

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module on its worker, in this thread's `no_grad`, inference and autocast."""
        if self.device == "cpu":
            return call_in_modes(self.module_rref.rpc_sync(), args, kwargs)
        return self.forward_async(*args, **kwargs).wait()

    def forward_async(self, *args: Any, **kwargs: Any) -> Future[Any]:
        """Like `forward`, but return a future."""
        if self.device == "cpu":
            return call_in_modes(self.module_rref.rpc_async(), args, kwargs)
        return call_in_modes(self._apply_there, self._for_device(args, kwargs), {})

    def _for_device(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        is_mapped = bool(current_agent().device_maps.get(self.on))
        return _forward_on_device, self.device, is_mapped, args, kwargs

    def _apply_there(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Unlike `local_value`, this takes the turn of a `one_at_a_time` module, on its thread."""
        return broadcast([self.module_rref], function, args)[0]

    def remote_parameters(self, recurse: bool = True) -> list[RRef[Any]]:
        """RRefs of the module's parameters, for a DistributedOptimizer."""
        return rpc_sync(self.on, _parameter_rrefs, (self.module_rref, recurse))

    def remote_state_dict(self) -> dict[str, Any]:
        """A copy of the module's state on the CPU, whichever device it is on."""
        return self._apply_there(_state_on_host).wait()

    def load_remote_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Call the module's `load_state_dict`. No device map is needed."""
        return self.module_rref.rpc_sync().load_state_dict(_on_host(state_dict), strict)

    def get_module_rref(self) -> RRef[Any]:
        return self.module_rref

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._apply_there(_train, mode).wait()
        return self

    def extra_repr(self) -> str:
        return f"{self.on}/{self.device}"

    # A parent module does not call these on its children, except for state_dict, where leaving the
    # remote weights out of a checkpoint must not pass unseen.
    parameters = _unsupported("parameters")
    named_parameters = _unsupported("named_parameters")
    buffers = _unsupported("buffers")
    named_buffers = _unsupported("named_buffers")
    state_dict = _unsupported("state_dict")
    load_state_dict = _unsupported("load_state_dict")
    requires_grad_ = _unsupported("requires_grad_")
    to = _unsupported("to")
    cpu = _unsupported("cpu")
    cuda = _unsupported("cuda")
    type = _unsupported("type")
    float = _unsupported("float")
    double = _unsupported("double")
    half = _unsupported("half")
    bfloat16 = _unsupported("bfloat16")


def _place(remote_device: str) -> tuple[WorkerInfo, str]:
    if not isinstance(remote_device, str):
        raise TypeError(f"remote_device must be a str like 'worker1/cpu', not {remote_device!r}")
    worker, slash, device = remote_device.partition("/")
    if not worker or (slash and not device) or "/" in device:
        raise ValueError(
            f"remote_device must look like 'worker1/cpu' or 'rank:1/cuda:0', not {remote_device!r}"
        )
    rank = worker.removeprefix("rank:")
    owner = get_worker_info(int(rank) if rank != worker and rank.isdecimal() else worker)
    return owner, str(torch.device(device or "cpu"))


def _create(module_cls: Callable[..., Any], args: Any, kwargs: Any, device: str) -> RRef[Any]:
    module = module_cls(*args, **kwargs)
    if not isinstance(module, torch.nn.Module):
        raise ValueError(f"module_cls must make a torch.nn.Module, not {type(module).__name__}")
    module.to(device)
    return RRef(module)


def _forward_on_device(module: Any, device: str, is_mapped: bool, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
    result = module(*args, **kwargs)
    return result if is_mapped else map_tensors(torch.Tensor.cpu, result)


def _parameter_rrefs(module_rref: RRef[Any], recurse: bool) -> list[RRef[Any]]:
    return [RRef(parameter) for parameter in module_rref.local_value().parameters(recurse)]


def _on_host(state: Any) -> Any:
    moved = copy.copy(state)  # with the attribute in which torch keeps the modules' versions
    for key, value in state.items():
        moved[key] = map_tensors(lambda tensor: tensor.detach().cpu(), value)
    return moved


def _state_on_host(module: Any) -> Any:
    return _on_host(module.state_dict())


def _train(module: Any, mode: bool) -> None:
    module.train(mode)
