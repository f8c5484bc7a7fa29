"""Sends a numpy array's memory beside the pickle. Loaded when the first array is sent."""

from pickle import PickleBuffer
from typing import Any

import numpy

from rpcfast._serialize.plain import plain_loader
from rpcfast._transport.shared_memory.blocks import Block, view_of


def pickles_itself(cls: type) -> bool:
    """Whether a subclass of `ndarray` has hooks of its own, which it then keeps."""
    hooks = "__reduce__", "__reduce_ex__", "__setstate__"
    return any(getattr(cls, hook) is not getattr(numpy.ndarray, hook) for hook in hooks)


def reduce_array(array: Any, _payload: object) -> Any:
    dtype = array.dtype
    if isinstance(array, numpy.memmap):  # its file stays behind
        array = numpy.asarray(array)
    if type(array) is not numpy.ndarray:
        if pickles_itself(type(array)):
            return NotImplemented
        # The base is reduced here, since a reducer in copyreg is for `ndarray` itself alone.
        base = _Base(numpy.asarray(array))
        return as_subclass, (base, type(array), getattr(array, "__dict__", {}))
    if dtype.hasobject:
        return array.__reduce__()
    if not array.nbytes:
        return numpy.empty, (array.shape, dtype)
    strides = None
    if array.flags.c_contiguous:
        flat = array
    else:
        by_stride = sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True)
        flat = array.transpose(by_stride)
        if flat.flags.c_contiguous:  # it shows one unbroken stretch of memory
            strides = array.strides
        else:
            flat = array.copy("C")
    if dtype.isbuiltin == 1 and dtype.kind in "biufc":
        return _numbers, (PickleBuffer(view_of(flat)), dtype.char, array.shape, strides)
    memory = PickleBuffer(view_of(flat.ravel().view(numpy.uint8)))
    return _rebuild, (memory, dtype, array.shape, strides)


class _Base:
    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        return reduce_array(self._array, None)


def as_subclass(base: Any, cls: type, attributes: dict[str, Any]) -> Any:
    array = base.view(cls)
    if attributes:
        vars(array).update(attributes)
    return array


def _rebuild(memory: Block, dtype: Any, shape: tuple[int, ...], strides: Any) -> Any:
    return numpy.ndarray(shape, dtype, memory, 0, strides)


@plain_loader
def _numbers(memory: Block, type_code: str, shape: tuple[int, ...], strides: Any) -> Any:
    return numpy.ndarray(shape, type_code, memory, 0, strides)
