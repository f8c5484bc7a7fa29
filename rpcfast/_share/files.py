"""The files in memory that hold shared arrays and tensors, and their mappings.

Python's `mmap` keeps a descriptor for each mapping, and a model has a thousand tensors. So this
calls the C library's.
"""

import ctypes
import mmap
import os
import weakref
from functools import cached_property
from typing import Any

from rpcfast._runtime.files import anonymous_file
from rpcfast._share.descriptors import Descriptor

_ALIGNMENT = 64  # what torch gives its own tensors
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
# An entry of /proc/self/pagemap ends in a byte of flags: 0x80 present, 0x40 swapped, 0x20 a file's.
_UNTOUCHED = bytes(flags for flags in range(256) if flags & 0x20 or not flags & 0xC0)


class SharedFile(Descriptor):
    """It is filled once, before any other process has it."""

    number: int
    size: int

    def __init__(self, number: int | None = None, id: bytes | None = None, size: int = 0) -> None:
        self.size = size
        super().__init__(anonymous_file("rpcfast-share", 0) if number is None else number, id)

    def append(self, data: Any) -> int:
        """Returns the offset of the data."""
        offset = self.size + -self.size % _ALIGNMENT
        self.size = write(self.number, offset, data)
        return offset

    @cached_property
    def address(self) -> int:
        """Of its one read-only mapping, which lasts so that later tasks have no page faults."""
        return _map(self, self.number, 0, self.size, mmap.PROT_READ, mmap.MAP_SHARED)


class FileMapping:
    """Part of a file in memory, for an array or a tensor to be made on.

    `mode` is as for `numpy.memmap`: "r" is read-only, "r+" writes to the file, and "c" keeps its
    writes to itself.
    """

    def __init__(self, file: SharedFile, mode: str, start: int, end: int) -> None:
        self.file, self.mode, self.size = file, mode, end - start
        if mode == "r":
            self.origin = file.address  # where the file's first byte is, or would be
        else:
            first = start - start % mmap.PAGESIZE
            access = mmap.PROT_READ | mmap.PROT_WRITE
            kind = mmap.MAP_PRIVATE if mode == "c" else mmap.MAP_SHARED
            self.origin = _map(self, file.number, first, end - first, access, kind) - first
        self.address = self.origin + start

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = self.address, self.mode == "r"
        return {"version": 3, "data": data, "shape": (self.size,), "typestr": "|u1"}

    def buffer(self) -> Any:
        """Its bytes, which keep it alive."""
        memory: Any = (ctypes.c_char * self.size).from_address(self.address)
        memory.mapping = self
        return memory


def has_written(address: int, size: int) -> bool:
    """Whether this process has changed these bytes of a mapping in mode "c", or their pages."""
    first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
    with open("/proc/self/pagemap", "rb", buffering=0) as pages:
        entries = os.pread(pages.fileno(), 8 * (last - first + 1), 8 * first)
    return bool(entries[7::8].translate(None, _UNTOUCHED))


def write(number: int, offset: int, data: Any) -> int:
    """Returns the offset of the end."""
    left = memoryview(data).cast("B")
    while left:
        written = os.pwrite(number, left, offset)
        left, offset = left[written:], offset + written
    return offset


def _map(owner: object, number: int, start: int, size: int, access: int, kind: int) -> int:
    address: int = _libc.mmap(None, size, access, kind, number, start)
    if address == ctypes.c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot map {size:,} bytes of shared memory: {os.strerror(code)}")
    weakref.finalize(owner, _libc.munmap, address, size).atexit = False
    return address
