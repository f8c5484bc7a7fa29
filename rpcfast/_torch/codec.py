"""Sends a tensor's memory beside the pickle, and TorchScript by its own serialization.

A tensor is sent as what it shows, so views arrive with memory of their own. Device memory is
staged through the host: after all work on its device, and by copies that wait to finish.
"""

import io
import weakref
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from pickle import PickleBuffer
from typing import Any

import torch

from rpcfast._net.blocks import Block, memory_at, view_of
from rpcfast._rpc.agent import Agent, Reducer, current_agent
from rpcfast._rpc.packing import Parcel
from rpcfast._torch.carrier import gradient_carrier
from rpcfast.errors import RpcError

# Smaller tensors are copied into torch's own memory, which costs little and can be resized.
_ADOPT_BYTES = 128 << 10
_CPU = torch.device("cpu")
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_COMPRESSED_BY_ROW = torch.sparse_csr, torch.sparse_bsr
_COMPRESSED_BY_COLUMN = torch.sparse_csc, torch.sparse_bsc
_saved_functions: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


class Codec:
    def __init__(self, agent: Agent) -> None:
        self._own_name, self._device_maps = agent.own.name, agent.device_maps

    def reducer_for(self, cls: Any) -> Reducer | None:
        if issubclass(cls, (torch._ops.OpOverloadPacket, torch._ops.OpOverload)):
            return _reduce_operator
        if not issubclass(cls, torch.Tensor):
            return _reduce_script
        if cls is torch.Tensor:
            return self._reduce_tensor
        own_pickling = cls.__reduce_ex__ not in (
            torch.Tensor.__reduce_ex__,
            torch.nn.Parameter.__reduce_ex__,
        )
        wrapper = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        return _offer if own_pickling or wrapper else self._reduce_subclass

    def _reduce_tensor(self, tensor: Any, parcel: Parcel) -> Any:
        requires_grad = tensor.requires_grad
        if requires_grad and (carried := _offer(tensor, parcel)) is not NotImplemented:
            return carried
        data = tensor.detach()  # it keeps the memory, should another thread assign to `.data`
        if (fields := dense_fields(data)) is not None:
            reduced = load_dense, (*fields, requires_grad)
        elif data.is_cpu or data.is_meta:
            reduced = _reduce_unusual(data, requires_grad)
        else:
            reduced = self._reduce_staged(data, requires_grad, parcel)
        if tensor.__dict__ and len(reduced) == 2:
            return *reduced, tensor.__dict__, None, None, _set_state
        return reduced

    def _reduce_subclass(self, tensor: Any, parcel: Parcel) -> Any:
        if (carried := _offer(tensor, parcel)) is not NotImplemented:
            return carried
        with torch._C.DisableTorchFunctionSubclass():
            data, requires_grad = tensor.detach(), tensor.requires_grad
            if type(data) is not torch.Tensor:
                data = data.as_subclass(torch.Tensor)
        arguments = type(tensor), data, requires_grad
        return _subclass, arguments, tensor.__getstate__(), None, None, _set_state

    def _reduce_staged(self, tensor: Any, requires_grad: bool, parcel: Parcel) -> Any:
        device, peer = str(tensor.device), parcel.peer.name
        if torch.cuda.is_initialized() and tensor.is_cuda:
            torch.cuda.synchronize(device)  # we cannot know which stream made it
        if peer == self._own_name:
            return _placed, (tensor.cpu(), device, requires_grad)
        if parcel.is_reply:  # only the caller has the map
            return _placed_back, (tensor.cpu(), self._own_name, device, requires_grad)
        mapped = self._device_maps.get(peer, {}).get(device)
        if mapped is None:
            raise _unmapped(f"A tensor on {device} cannot be sent to {peer!r}", peer)
        return _placed, (tensor.cpu(), mapped, requires_grad)


def _offer(tensor: Any, parcel: Parcel) -> Any:
    """The gradient carrier's reduction of a tensor, or NotImplemented."""
    carrier = gradient_carrier.get()
    if carrier is None or not tensor.requires_grad or (carried := carrier(tensor, parcel)) is None:
        return NotImplemented
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.__dict__ and not is_wrapper:  # a wrapper's fields are its data, and travel as that
        return *carried, tensor.__getstate__(), None, None, _set_state
    return carried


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
    raise _unmapped(f"A result on {device} cannot come back from {callee!r}", callee)


def _is_dense(tensor: Any) -> bool:
    """Whether it shows each element of one unbroken stretch of memory exactly once."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def dense_fields(tensor: Any) -> tuple[Any, ...] | None:
    """What `load_dense` needs, if this is an ordinary tensor in host memory."""
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        return None
    if tensor.is_quantized or tensor.is_nested:
        return None
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    strides = None
    if not tensor.is_contiguous():
        if _is_dense(tensor):
            strides = tensor.stride()
        else:
            tensor = tensor.contiguous()
    size, address = tensor.nbytes, tensor.data_ptr()
    if size and not address:
        if not tensor._is_zerotensor():  # autograd's, which have no memory
            raise RpcError("A tensor whose storage has been freed cannot be sent.")
        tensor = torch.zeros_like(tensor)
        address = tensor.data_ptr()
    memory = PickleBuffer(memory_at(tensor, address, size))
    return memory, _DTYPE_NAMES[tensor.dtype], (*tensor.shape,), strides


def _outside_inference(load: Callable[..., Any], *args: Any) -> Any:
    """A result must not depend on which thread loads it."""
    with torch.inference_mode(False):
        return load(*args)


def load_dense(
    memory: Any, dtype_name: str, shape: tuple[int, ...], strides: Any, requires_grad: bool = False
) -> Any:
    if torch.is_inference_mode_enabled():
        return _outside_inference(load_dense, memory, dtype_name, shape, strides, requires_grad)
    dtype, block = _DTYPES[dtype_name], view_of(memory)
    if len(block) >= _ADOPT_BYTES and type(memory) is Block:
        tensor = torch.frombuffer(block, dtype=dtype)
        # In place, since a view could not be detached or restrided in place later.
        if strides is not None:
            tensor.as_strided_(shape, strides)
        elif len(shape) != 1:
            tensor.resize_(shape)
    else:
        if strides is None:
            tensor = torch.empty(shape, dtype=dtype, device=_CPU)
        else:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
        block.copy_to(tensor.data_ptr())
    return tensor.requires_grad_() if requires_grad else tensor


def _nested(parts: list[Any], requires_grad: bool) -> Any:
    return torch.nested.nested_tensor(parts, device=_CPU, requires_grad=requires_grad)


def _reduce_unusual(tensor: Any, requires_grad: bool) -> Any:
    if tensor.is_cpu and tensor.is_nested:
        return _outside_inference, (_nested, list(tensor.unbind()), requires_grad)
    layout, shape = tensor.layout, tuple(tensor.shape)
    if tensor.is_cpu and layout is torch.sparse_coo:
        parts = tensor._indices(), tensor._values()
        return _outside_inference, (
            _coordinates,
            *parts,
            shape,
            tensor.is_coalesced(),
            requires_grad,
        )
    if tensor.is_cpu and layout in _COMPRESSED_BY_ROW:
        parts = tensor.crow_indices(), tensor.col_indices()
    elif tensor.is_cpu and layout in _COMPRESSED_BY_COLUMN:
        parts = tensor.ccol_indices(), tensor.row_indices()
    else:  # quantized, meta and the like; the clone sheds storage that a view does not show
        return tensor.clone().requires_grad_(requires_grad).__reduce_ex__(2)
    name = str(layout).removeprefix("torch.")
    return _outside_inference, (_compressed, *parts, tensor.values(), shape, name, requires_grad)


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
    return torch.Tensor._make_subclass(cls, data, requires_grad)


def _set_state(tensor: Any, state: Any) -> None:
    if type(tensor).__setstate__ is not torch.Tensor.__setstate__:
        tensor.__setstate__(state)
        return
    for fields in state if isinstance(state, tuple) else (state,):
        for name, value in (fields or {}).items():
            setattr(tensor, name, value)


def _reduce_operator(operator: Any, _parcel: Parcel) -> Any:
    return _operator, (str(operator),)


def _operator(name: str) -> Any:
    return attrgetter(name)(torch.ops)


def _save(script: Any) -> bytes:
    file = io.BytesIO()
    torch.jit.save(script, file)
    return file.getvalue()


def _reduce_script(script: Any, _parcel: Parcel) -> Any:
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
