"""Sends a numpy array's memory beside the pickle. Loaded when the first array is sent."""

from pickle import PickleBuffer
from typing import Any

import numpy

from rpcfast._serialize.plain import plain_loader
from rpcfast._transport.blocks import Block, view_of

_HOOKS = "__reduce__", "__reduce_ex__", "__setstate__"  # a subclass with its own keeps them


def reduce_array(array: Any, _payload: object) -> Any:
    dtype = array.dtype
    if isinstance(array, numpy.memmap):  # its file stays behind
        array = numpy.asarray(array)
    if type(array) is not numpy.ndarray:
        if any(getattr(type(array), hook) is not getattr(numpy.ndarray, hook) for hook in _HOOKS):
            return NotImplemented
        return _subclass, (numpy.asarray(array), type(array), getattr(array, "__dict__", {}))
    if dtype.hasobject:
        return array.__reduce__()
    if not array.nbytes:
        return numpy.empty, (array.shape, dtype)
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    memory = PickleBuffer(view_of(array.ravel(order).view(numpy.uint8)))
    if dtype.kind in "biufc" and dtype.isbuiltin == 1:
        return _numbers, (memory, dtype.char, array.shape, order)
    return _rebuild, (memory, dtype, array.shape, order)


def _subclass(base: Any, cls: type, attributes: dict[str, Any]) -> Any:
    array = base.view(cls)
    if attributes:
        vars(array).update(attributes)
    return array


def _rebuild(memory: Block, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    return numpy.ndarray(shape, dtype, memory, order=order)


@plain_loader
def _numbers(memory: Block, type_code: str, shape: tuple[int, ...], order: Any) -> Any:
    return numpy.ndarray(shape, type_code, memory, order=order)
