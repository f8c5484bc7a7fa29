"""Sends an ordinary tensor in host memory as a buffer, a type and a shape."""

from cpython.contextvars cimport get_value
from libc.string cimport memcpy

from rpcfast._rpc.packing cimport Payload
from rpcfast._transport.shared_memory.blocks cimport Block, allocate, copy, view_of, window

from pickle import PickleBuffer

import torch

from rpcfast._serialize.plain import plain_loader
from rpcfast._torch.gradient_hook import default_hook, gradient_hook
from rpcfast._torch.internals import is_zero_tensor
from rpcfast.errors import RpcError


cdef enum:
    COPY_BYTES = 16 << 10  # up to here a copy costs less than a `detach` to hold the memory
    ADOPT_BYTES = 128 << 10  # smaller ones arrive in torch's own memory, which can be resized

cdef object Tensor = torch.Tensor
cdef object strided = torch.strided
cdef object cpu = torch.device("cpu")
cdef object empty = torch.empty
cdef object is_overridden = torch.overrides.has_torch_function_unary
cdef object is_inference_mode_enabled = torch.is_inference_mode_enabled
cdef dict dtypes = {
    str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)
}
cdef dict dtype_names = {dtype: name for name, dtype in dtypes.items()}
cdef dict empty_keywords = {
    name: {"dtype": dtype, "device": cpu} for name, dtype in dtypes.items()
}
cdef dict elements_per_byte = {torch.quint4x2: 2, torch.quint2x4: 4}


def reduce_tensor(reduce_other, tensor, Payload payload not None):
    """For a `torch.Tensor` itself. `reduce_other` takes the data of one that needs more."""
    requires_grad = tensor.requires_grad
    if requires_grad and (carried := offer(tensor, payload)) is not NotImplemented:
        return carried
    reduced = None if payload.maps_host else reduce_dense(tensor, requires_grad)
    if reduced is None:
        reduced = reduce_other(tensor.detach(), requires_grad, payload)
    if tensor.__dict__ and len(reduced) == 2:
        return (*reduced, tensor.__dict__, None, None, set_state)
    return reduced


cpdef tuple reduce_dense(tensor, requires_grad):
    """None unless it is an ordinary tensor in host memory."""
    cdef tuple fields = dense_fields(tensor)
    return None if fields is None else (load_dense, fields + (requires_grad,))


cpdef object check_storage(tensor):
    """Raise if it shows more than its storage has, since torch would read that unchecked."""
    if tensor.layout is not strided or tensor.is_nested or tensor.is_meta or not tensor.numel():
        return
    end = tensor.storage_offset() + 1
    if tensor.is_contiguous():
        end += tensor.numel() - 1
    else:
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            end += (size - 1) * stride
    held = tensor.untyped_storage().nbytes() * elements_per_byte.get(tensor.dtype, 1)
    if end * tensor.element_size() > held and not is_zero_tensor(tensor):
        raise RpcError("A tensor whose storage has been freed or shrunk cannot be sent.")


def offer(tensor, Payload payload not None):
    """The gradient carrier's reduction of a tensor, or NotImplemented."""
    if payload.takes_no_gradients:
        return NotImplemented
    carrier = get_value(gradient_hook) or default_hook[0]
    carried = carrier(tensor, payload) if carrier is not None and tensor.requires_grad else None
    if carried is None:
        return NotImplemented
    # A wrapper's fields are its data, and travel as that.
    if tensor.__dict__ and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return (*carried, tensor.__getstate__(), None, None, set_state)
    return carried


def set_state(tensor, state):
    if type(tensor).__setstate__ is not Tensor.__setstate__:
        tensor.__setstate__(state)
        return
    for fields in state if isinstance(state, tuple) else (state,):
        for name, value in (fields or {}).items():
            setattr(tensor, name, value)


cdef bint has_no_gaps(tensor) except -1:
    """Whether it shows each element of one unbroken stretch of memory exactly once."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


cdef tuple copied_fields(tensor):
    """For a small tensor in one piece. Another thread may assign to its `.data` at any switch."""
    cdef size_t size = tensor.nbytes
    if size > COPY_BYTES or is_overridden(tensor) or tensor.is_neg():
        return None
    if tensor.dtype.is_complex and tensor.is_conj():
        return None
    cdef Block block = allocate(size)
    shape, storage = tensor.shape, tensor.untyped_storage()
    # From here to the copy, nothing can switch threads.
    dtype = tensor.dtype
    cdef size_t address = tensor.data_ptr()
    if not address or not tensor.is_contiguous() or <size_t>tensor.nbytes != size:
        return None
    cdef size_t start = storage.data_ptr()
    if address < start or address + size > start + <size_t>storage.nbytes():
        return None
    memcpy(block.data, <char*>address, size)
    return PickleBuffer(block), dtype_names[dtype], tuple(shape), None


cdef tuple dense_fields(tensor):
    """What `make_dense` needs, if this is an ordinary tensor in host memory."""
    if not tensor.is_cpu or tensor.layout is not strided:
        return None
    if tensor.is_quantized or tensor.is_nested:
        return None
    if (fields := copied_fields(tensor)) is not None:
        return fields
    tensor = tensor.detach()  # it keeps the memory, should another thread assign to `.data`
    check_storage(tensor)
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    strides = None
    if not tensor.is_contiguous():
        if has_no_gaps(tensor):
            strides = tensor.stride()
        else:
            tensor = tensor.contiguous()
    cdef size_t size = tensor.nbytes, address = tensor.data_ptr()
    if size and is_zero_tensor(tensor):  # autograd's, which have no memory
        tensor = torch.zeros_like(tensor)
        address = tensor.data_ptr()
    memory = PickleBuffer(window(tensor, <char*>address, size))
    return memory, dtype_names[tensor.dtype], tuple(tensor.shape), strides


def outside_inference(load, *args):
    """A result must not depend on which thread loads it."""
    with torch.inference_mode(False):
        return load(*args)


@plain_loader
def load_dense(memory, dtype_name, tuple shape, strides, requires_grad):
    tensor = make_dense(memory, dtype_name, shape, strides)
    return tensor.requires_grad_() if requires_grad else tensor


cdef object make_dense(memory, dtype_name, tuple shape, strides):
    if is_inference_mode_enabled():
        return outside_inference(load_dense, memory, dtype_name, shape, strides, False)
    cdef Block block = view_of(memory)
    if block.size >= ADOPT_BYTES and type(memory) is Block:
        tensor = torch.frombuffer(block, dtype=dtypes[dtype_name])
        # In place, since a view could not be detached or restrided in place later.
        if strides is not None:
            tensor.as_strided_(shape, strides)
        elif len(shape) != 1:
            tensor.resize_(shape)
        return tensor
    if strides is not None:
        tensor = torch.empty_strided(shape, strides, **empty_keywords[dtype_name])
    else:  # torch parses sizes faster when they are not in a tuple
        tensor = empty(*(shape or (shape,)), **<dict>empty_keywords[dtype_name])
    if <size_t>tensor.nbytes != block.size:
        raise RpcError("A tensor's shape was changed while it was being sent.")
    copy(<char*><size_t>tensor.data_ptr(), block.data, block.size)
    return tensor
