"""Sends torch's objects: each kind of tensor in terms of dense ones, operators and TorchScript.

A tensor is sent as what it shows, so views arrive with memory of their own. Device memory is
staged through the host: after the work of the current stream, and by copies that wait to finish.
"""

import io
import weakref
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import torch

from rpcfast._rpc.agent import Agent, Reducer, current_agent
from rpcfast._rpc.packing import Payload
from rpcfast._torch import internals
from rpcfast._torch.dense import (
    check_storage,
    offer,
    outside_inference,
    reduce_dense,
    reduce_tensor,
    set_state,
)
from rpcfast.errors import RpcError

_CPU = torch.device("cpu")
_COMPRESSED_BY_ROW = torch.sparse_csr, torch.sparse_bsr
_COMPRESSED_BY_COLUMN = torch.sparse_csc, torch.sparse_bsc
_saved_functions: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


class TensorCodec:
    """`keeps_devices` is for an Executor's processes, which have no map and need none."""

    def __init__(self, agent: Agent, keeps_devices: bool = False) -> None:
        self._keeps_devices = keeps_devices
        self._own_name, self._device_maps = agent.own.name, agent.device_maps

    def reducer_for(self, cls: Any) -> Reducer | None:
        if issubclass(cls, internals.OPERATOR_TYPES):
            return _reduce_operator
        if issubclass(cls, (torch.jit.ScriptFunction, torch.jit.ScriptModule)):
            return _reduce_script
        if not issubclass(cls, torch.Tensor):
            return None
        if cls is torch.Tensor:
            return partial(reduce_tensor, self._reduce_other)
        own_pickling = cls.__reduce_ex__ not in (
            torch.Tensor.__reduce_ex__,
            torch.nn.Parameter.__reduce_ex__,
        )
        wrapper = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        return offer if own_pickling or wrapper else self._reduce_subclass

    def _reduce_other(self, data: Any, requires_grad: bool, payload: Payload) -> Any:
        if data.is_meta or (data.is_cpu and not payload.maps_host):
            return _reduce_on_host(data, requires_grad)
        check_storage(data)
        return self._reduce_staged(data, requires_grad, payload)

    def _reduce_subclass(self, tensor: Any, payload: Payload) -> Any:
        if (carried := offer(tensor, payload)) is not NotImplemented:
            return carried
        with internals.without_subclass_overrides():
            data, requires_grad = tensor.detach(), tensor.requires_grad
            if type(data) is not torch.Tensor:
                data = data.as_subclass(torch.Tensor)
        arguments = type(tensor), data, requires_grad
        return _subclass, arguments, tensor.__getstate__(), None, None, set_state

    def _reduce_staged(self, tensor: Any, requires_grad: bool, payload: Payload) -> Any:
        device = str(tensor.device)
        # `cpu()` waits for the current stream. Another stream may hold a collective that waits for
        # this very message, so a wait for the whole device could last for ever.
        if self._keeps_devices:
            return _placed, (_OnHost(tensor.cpu()), device, requires_grad)
        if payload.is_reply and payload.peer.name != self._own_name:  # only the caller has the map
            return _placed_back, (_OnHost(tensor.cpu()), self._own_name, device, requires_grad)
        mapped = payload.per_peer(lambda peer: self._map(device, peer.name))
        return _placed, (_OnHost(tensor.cpu()), mapped, requires_grad)

    def _map(self, device: str, peer: str) -> str:
        mapped = device if peer == self._own_name else self._device_maps.get(peer, {}).get(device)
        if mapped is None and device != "cpu":
            raise _unmapped(f"A tensor on {device} cannot be sent to {peer!r}", peer)
        return mapped or device


class _OnHost:
    """A part of a tensor, or its staged copy. It loads in host memory, whatever the map says."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __reduce__(self) -> Any:
        return _reduce_on_host(self._tensor, False)


def _unmapped(what: str, peer: str) -> RpcError:
    return RpcError(
        f"{what}: no device map covers it. Call options.set_device_map({peer!r}, ...) on the "
        "caller before init_rpc, or move the tensor to the CPU."
    )


def _placed(tensor: Any, device: str, requires_grad: bool) -> Any:
    # A blocking copy has finished when it returns, so the result is ready on every stream.
    return tensor.to(device).requires_grad_(requires_grad)


def _placed_back(tensor: Any, callee: str, device: str, requires_grad: bool) -> Any:
    for ours, theirs in current_agent().device_maps.get(callee, {}).items():
        if theirs == device:
            return _placed(tensor, ours, requires_grad)
    if device == "cpu":
        return tensor.requires_grad_(requires_grad)
    raise _unmapped(f"A result on {device} cannot come back from {callee!r}", callee)


def _nested(parts: list[Any], requires_grad: bool) -> Any:
    return torch.nested.nested_tensor(parts, device=_CPU, requires_grad=requires_grad)


def _reduce_on_host(tensor: Any, requires_grad: bool) -> Any:
    if (dense := reduce_dense(tensor, requires_grad)) is not None:
        return dense
    if tensor.is_cpu and tensor.is_nested:
        return outside_inference, (_nested, list(map(_OnHost, tensor.unbind())), requires_grad)
    layout, shape = tensor.layout, tuple(tensor.shape)
    if tensor.is_cpu and layout is torch.sparse_coo:
        parts = map(_OnHost, internals.coordinates_and_values(tensor))
        details = shape, tensor.is_coalesced(), requires_grad
        return outside_inference, (_coordinates, *parts, *details)
    if tensor.is_cpu and layout in _COMPRESSED_BY_ROW:
        indices = tensor.crow_indices(), tensor.col_indices()
    elif tensor.is_cpu and layout in _COMPRESSED_BY_COLUMN:
        indices = tensor.ccol_indices(), tensor.row_indices()
    else:
        return _reduce_as_torch_does(tensor, requires_grad)
    parts, name = map(_OnHost, (*indices, tensor.values())), str(layout).removeprefix("torch.")
    return outside_inference, (_compressed, *parts, shape, name, requires_grad)


def _reduce_as_torch_does(tensor: Any, requires_grad: bool) -> Any:
    """For quantized and meta tensors and the like."""
    check_storage(tensor)
    cannot_be_cloned = tensor.is_quantized and (
        tensor.dtype in (torch.quint4x2, torch.quint2x4)
        or tensor.qscheme() == torch.per_channel_affine_float_qparams
    )
    if not cannot_be_cloned:  # the clone sheds storage that a view does not show
        tensor = tensor.clone()
    return tensor.requires_grad_(requires_grad).__reduce_ex__(2)


def _coordinates(
    indices: Any, values: Any, shape: Any, coalesced: bool, requires_grad: bool
) -> Any:
    return torch.sparse_coo_tensor(
        indices, values, shape, device=_CPU, check_invariants=False, is_coalesced=coalesced
    ).requires_grad_(requires_grad)


def _compressed(
    outer: Any, inner: Any, values: Any, shape: Any, layout: str, requires_grad: bool
) -> Any:
    return torch.sparse_compressed_tensor(
        outer,
        inner,
        values,
        shape,
        layout=getattr(torch, layout),
        device=_CPU,
        check_invariants=False,
    ).requires_grad_(requires_grad)


def _subclass(cls: Any, data: Any, requires_grad: bool) -> Any:
    return internals.make_subclass(cls, data, requires_grad)


def _reduce_operator(operator: Any, _payload: Payload) -> Any:
    return _operator, (str(operator),)


def _operator(name: str) -> Any:
    return attrgetter(name)(torch.ops)


def _save(script: Any) -> bytes:
    file = io.BytesIO()
    torch.jit.save(script, file)
    return file.getvalue()


def _reduce_script(script: Any, _payload: Payload) -> Any:
    if isinstance(script, torch.jit.ScriptModule):
        return _script_module, (_save(script),)
    if script not in _saved_functions:
        _saved_functions[script] = script.save_to_buffer()
    defaults = {
        position: (argument.name, argument.default_value)
        for position, argument in enumerate(script.schema.arguments)
        if argument.has_default_value()
    }
    return ScriptFunctionCopy, (_saved_functions[script], script.qualified_name, defaults)


def _script_module(saved: bytes) -> Any:
    return torch.jit.load(io.BytesIO(saved))


_load_function = lru_cache(maxsize=256)(_script_module)


class ScriptFunctionCopy:
    """A TorchScript function from another worker.

    torch can load one only as a module, and without the defaults of its arguments.
    """

    def __init__(
        self, saved: bytes, qualified_name: str, defaults: dict[int, tuple[str, Any]]
    ) -> None:
        self._saved, self.qualified_name, self._defaults = saved, qualified_name, defaults

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        omitted = dict(pair for position, pair in self._defaults.items() if position >= len(args))
        try:
            return _load_function(self._saved).forward(*args, **(omitted | kwargs))
        except torch.jit.Error as error:  # which is no RuntimeError, though callers expect one
            raise RuntimeError(*error.args) from None
