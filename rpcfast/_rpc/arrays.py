"""Sends a numpy array's memory beside the pickle. Loaded when the first array is sent."""

from pickle import PickleBuffer
from typing import Any

import numpy

from rpcfast._net.blocks import Block, view_of


def reduce_array(array: Any, _parcel: object) -> Any:
    dtype = array.dtype
    if dtype.hasobject or not array.nbytes:
        # Pickle would give back a read-only array if this one is.
        return array.__reduce__()
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    memory = PickleBuffer(view_of(array.ravel(order).view(numpy.uint8)))
    plain = dtype.kind in "biufc" and dtype.isbuiltin == 1
    return _rebuild, (memory, dtype.char if plain else dtype, array.shape, order)


def _rebuild(memory: Block, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    return numpy.ndarray(shape, dtype, memory, order=order)
