"""Puts numpy arrays in shared files, and sends those that are there as a place in their file.

Each function gives a reduction, as `__reduce__` does, or None to leave the array to others.
"""

import mmap
import os
from typing import Any

import numpy

from rpcfast._serialize.arrays import as_subclass, pickles_itself
from rpcfast._share.files import FileMapping, SharedFile


def store(array: Any, file: SharedFile, mode: str = "r") -> Any:
    """Copy an array into the file."""
    if type(array) not in (numpy.ndarray, numpy.memmap):
        return _by_base(array)
    if array.dtype.hasobject or not array.nbytes:
        return None
    if not (array.flags.c_contiguous or array.flags.f_contiguous):
        array = array.copy("C")
    offset = file.append(numpy.asarray(array).ravel("A").view(numpy.uint8))
    return _load, (file, mode, offset, array.dtype, array.shape, array.strides)


def refer(array: Any) -> Any:
    """For an array that lies in a shared file."""
    mapping = array.base
    while mapping is not None and type(mapping) is not FileMapping:
        mapping = mapping.obj if type(mapping) is memoryview else getattr(mapping, "base", None)
    if mapping is None or mapping.mode != "r" or not array.nbytes:
        return None
    if type(array) is not numpy.ndarray:
        return _by_base(array)
    offset = array.__array_interface__["data"][0] - mapping.origin
    return _load, (mapping.file, "r", offset, array.dtype, array.shape, array.strides)


def _load(file: SharedFile, mode: str, offset: int, dtype: Any, shape: Any, strides: Any) -> Any:
    memory = numpy.asarray(FileMapping(file, mode, 0, file.size))
    return numpy.ndarray(shape, dtype, memory, offset, strides)


def refer_to_memmap(array: Any, is_local: bool) -> Any:
    """For an array in a `numpy.memmap`. One that is only read needs its file on this host alone."""
    whole = array
    while whole is not None and not isinstance(getattr(whole, "base", None), mmap.mmap):
        whole = getattr(whole, "base", None)
    # The file lacks what was written in mode "c".
    if not isinstance(whole, numpy.memmap) or whole.mode == "c" or not array.nbytes:
        return None
    has_path = whole.filename is not None and os.path.exists(whole.filename)
    if not array.flags.writeable and not (is_local and has_path):
        return None
    if not has_path:
        raise ValueError(
            "A writable memmap can be sent only if its file has a path, or the writes would be "
            "lost. Give it one, or send a copy: numpy.array(memmap)."
        )
    offset = array.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
    file = str(whole.filename), "r+" if array.flags.writeable else "r", whole.offset, whole.nbytes
    return _load_memmap, (file, offset, array.dtype, array.shape, array.strides)


def _load_memmap(file: Any, offset: int, dtype: Any, shape: Any, strides: Any) -> Any:
    path, mode, start, size = file
    whole = numpy.memmap(path, numpy.uint8, mode, start, (size,))
    array = numpy.ndarray.__new__(numpy.memmap, shape, dtype, whole, offset, strides)
    array.__array_finalize__(whole)  # which gives it the file, for `flush`
    return array


def _by_base(array: Any) -> Any:
    """A subclass goes as the plain arrays that it is made of."""
    cls = type(array)
    if cls.__name__ == "MaskedArray" and cls is numpy.ma.MaskedArray:
        return _masked, (array.data, numpy.ma.getmask(array), array.fill_value)
    if pickles_itself(cls):
        return None
    return as_subclass, (numpy.asarray(array), cls, getattr(array, "__dict__", {}))


def _masked(data: Any, mask: Any, fill_value: Any) -> Any:
    return numpy.ma.MaskedArray(data, mask, fill_value=fill_value)
