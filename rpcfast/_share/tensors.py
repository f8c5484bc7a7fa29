"""Puts tensors in shared files, and sends those that are there as a place in their file.

torch has no read-only tensors. So each gets a copy-on-write mapping of its own, which keeps a write
from everyone else, and sending looks for pages that were written to.
"""

import ctypes
import weakref
from typing import Any

import torch

from rpcfast._serialize.exceptions import Reduction
from rpcfast._share.files import FileMapping, SharedFile, has_written
from rpcfast._share.inherited import reduce_for_child
from rpcfast._torch.dense import check_storage, offer, set_state
from rpcfast.errors import RpcError

# By address.
_mappings: weakref.WeakValueDictionary[int, FileMapping] = weakref.WeakValueDictionary()


def is_ordinary(tensor: Any) -> bool:
    """Whether it is just the bytes that it shows in host memory."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.data_ptr() != 0
        and tensor.numel() > 0
    )


def store(tensor: Any, file: SharedFile) -> Any:
    """Copy a tensor into the file."""
    if not is_ordinary(tensor):
        return None
    check_storage(tensor)
    data = tensor.detach()
    if not data.permute(sorted(range(data.ndim), key=data.stride, reverse=True)).is_contiguous():
        data = data.contiguous()  # it has gaps or overlaps
    offset = file.append((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))
    return _reduction(tensor, data, file, offset)


def refer(tensor: Any, payload: Any) -> Any:
    """For a tensor that lies in a shared file."""
    if not _mappings or not is_ordinary(tensor):
        return None
    if (mapping := _mappings.get(tensor.untyped_storage().data_ptr())) is None:
        return None
    if has_written(tensor.data_ptr(), _span(tensor)):
        raise RpcError(
            "A tensor from share() has been changed in place, and no other process would see "
            "that. Change a clone() of it instead, and share that if it is large."
        )
    if (carried := offer(tensor, payload)) is not NotImplemented:
        return carried
    return _reduction(tensor, tensor, mapping.file, tensor.data_ptr() - mapping.origin)


def refer_to_torchs(tensor: Any) -> Any:
    """For a tensor after `share_memory_()`, whose writes are for all to see."""
    if not (is_ordinary(tensor) and tensor.is_shared() and tensor.is_leaf):
        return None
    storage = Reduction(reduce_for_child(tensor.untyped_storage()))
    layout = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    arguments = storage, *layout, tensor.requires_grad
    return _on_storage, arguments, vars(tensor) or None, None, None, set_state


def _on_storage(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any, grad: bool) -> Any:
    with torch.inference_mode(False):
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        return tensor.set_(storage, offset, shape, strides).requires_grad_(grad)


def _span(tensor: Any) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.element_size())


def _reduction(tensor: Any, data: Any, file: SharedFile, offset: int) -> Any:
    layout = _span(data), data.dtype, tuple(data.shape), data.stride(), tensor.requires_grad
    return _load, (file, offset, *layout), vars(tensor) or None, None, None, set_state


def _load(
    file: SharedFile, offset: int, span: int, dtype: Any, shape: Any, strides: Any, grad: bool
) -> Any:
    mapping = FileMapping(file, "c", offset, offset + span)
    _mappings[mapping.address] = mapping
    with torch.inference_mode(False):
        tensor = torch.frombuffer(mapping.buffer(), dtype=dtype)
        return tensor.as_strided_(shape, strides).requires_grad_(grad)
