"""Memory for the parts of a message, and copying between them.

A part is a Block, a `bytes` or a `bytearray`. A Block is a writable run of bytes that either owns
aligned memory or keeps the owner of its memory alive.

A large copy runs without the GIL, and on several cores, since one core cannot fill the bus. It is
the one place where a thread that reads frames lets go of the GIL, so that thread's pause of the
cycle collector is kept here: other threads must never find the collector paused.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from cpython.object cimport Py_SIZE
from cpython.version cimport PY_VERSION_HEX
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy
from posix.mman cimport MAP_ANON, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap
from posix.stdlib cimport posix_memalign

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.lock cimport FREE_THREADED
from rpcfast._transport.tuning cimport (
    COPY_THREAD_BYTES,
    COPY_THREADS,
    COPY_WITHOUT_GIL_BYTES,
    GIL_TURN_TIME,
)

import os
from pickle import PickleBuffer


cdef extern from *:
    """
    #ifdef MADV_HUGEPAGE
    #define want_huge_pages(start, size) ((void)madvise(start, size, MADV_HUGEPAGE))
    #else
    #define want_huge_pages(start, size) ((void)0)
    #endif
    """
    void want_huge_pages(void* start, size_t size) nogil

cdef extern from "Python.h":
    const Py_buffer* PyPickleBuffer_GetBuffer(object buffer) except NULL

cdef size_t HUGE_PAGE = 2 << 20

# Large blocks that were freed a moment ago, since fresh pages must be zeroed before use.
cdef enum:
    SPARES = 4

cdef struct Spare:
    char* data
    size_t size
    double since

cdef Spare spares[SPARES]
cdef size_t SPARE_BYTES = 128 << 20  # the largest that is kept
cdef double spares_until = 0


@cython.final
@cython.no_gc_clear
cdef class Block:
    def __dealloc__(self):
        if self.mapped:
            if not keep_spare(self.data, self.mapped):
                munmap(self.data, self.mapped)
        elif self.owner is None:
            free(self.data)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    def __len__(self):
        return self.size


cdef void prefer_huge_pages(char* data, size_t size) noexcept:
    """Fresh huge pages fill about six times as fast as fresh small ones."""
    cdef size_t start = (<size_t>data + HUGE_PAGE - 1) & ~(HUGE_PAGE - 1)
    cdef size_t end = (<size_t>data + size) & ~(HUGE_PAGE - 1)
    if start < end:
        want_huge_pages(<void*>start, end - start)


cdef bint keep_spare(char* data, size_t size) noexcept:
    cdef int i
    for i in range(SPARES):
        if spares[i].data == NULL and size <= SPARE_BYTES and now() < spares_until:
            spares[i] = Spare(data, size, now())
            return True
    return False


def keep_spares(double seconds):
    """Keep freed blocks for this long from now, and release those that are older than that."""
    global spares_until
    cdef int i
    spares_until = now() + seconds
    for i in range(SPARES):
        if spares[i].data != NULL and spares[i].since <= now() - seconds:
            munmap(spares[i].data, spares[i].size)
            spares[i].data = NULL


cdef Block allocate(size_t size):
    cdef Block block = Block.__new__(Block)
    cdef void* data = NULL
    cdef int i
    if size >= 2 * HUGE_PAGE:
        for i in range(SPARES):
            if spares[i].data != NULL and size <= spares[i].size <= size + size // 8:
                block.data, block.mapped, block.size = spares[i].data, spares[i].size, size
                spares[i].data = NULL
                return block
        data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0)
        if data == MAP_FAILED:
            raise MemoryError(f"No room for a buffer of {size} bytes")
        block.mapped = size
        prefer_huge_pages(<char*>data, size)
    elif posix_memalign(&data, ALIGNMENT, size or 1):
        raise MemoryError(f"No room for a buffer of {size} bytes")
    block.data = <char*>data
    block.size = size
    return block


cdef Block window(object owner, char* data, size_t size):
    cdef Block block = Block.__new__(Block)
    block.owner = owner
    block.data = data
    block.size = size
    return block


cpdef Block view_of(object exporter):
    """A Block over a contiguous buffer, which cannot be resized while the Block lives."""
    if type(exporter) is Block:
        return <Block>exporter
    cdef const Py_buffer* wrapped
    if type(exporter) is PickleBuffer:
        wrapped = PyPickleBuffer_GetBuffer(exporter)
        if type(<object>wrapped.obj) is Block:
            return <Block>wrapped.obj
    view = PickleBuffer(exporter).raw()
    cdef Py_buffer* buffer = PyMemoryView_GET_BUFFER(view)
    return window(view, <char*>buffer.buf, buffer.len)


cdef object new_part(int form, size_t size):
    """A part with undefined content."""
    if form == AS_BYTES:
        part = PyBytes_FromStringAndSize(NULL, size)
    elif form == AS_BYTEARRAY:
        part = PyByteArray_FromStringAndSize(NULL, size)
    else:
        return allocate(size)
    prefer_huge_pages(data_of(part), size)
    return part


cdef char* data_of(object part) noexcept:
    if type(part) is bytes:
        return PyBytes_AS_STRING(part)
    if type(part) is bytearray:
        return PyByteArray_AS_STRING(part)
    return (<Block>part).data


cdef size_t size_of(object part) noexcept:
    return (<Block>part).size if type(part) is Block else <size_t>Py_SIZE(part)


cdef int form_of(object part) noexcept:
    """The form in which an outgoing part arrives. A bytearray is sent as a Block that pins it."""
    if type(part) is bytes:
        return AS_BYTES
    return AS_BYTEARRAY if type((<Block>part).owner) is Pinned else AS_BLOCK


@cython.final
cdef class Pinned:
    cdef Block block


def pin(bytearray array not None):
    """A part that arrives as a bytearray."""
    cdef Pinned pinned = Pinned.__new__(Pinned)
    pinned.block = view_of(array)
    return window(pinned, pinned.block.data, pinned.block.size)


# Copying

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    int pthread_create(pthread_t* thread, void* attributes, void* (*run)(void*) noexcept nogil,
                       void* argument)
    int pthread_join(pthread_t thread, void** result)

cdef extern from "Python.h":
    bint PyGC_Disable()
    bint PyGC_Enable()

cdef struct Piece:
    char* target
    const char* source
    size_t size

cdef size_t cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
cdef double keep_gil_until = 0
cdef bint has_paused_collector = False
cdef bint heap_is_warm = False
cdef void* (*opaque_malloc)(size_t) noexcept nogil


cdef void* copy_piece(void* piece) noexcept nogil:
    return memcpy((<Piece*>piece).target, (<Piece*>piece).source, (<Piece*>piece).size)


cdef void copy_in_parallel(char* target, const char* source, size_t size) noexcept nogil:
    cdef pthread_t threads[COPY_THREADS]
    cdef Piece pieces[COPY_THREADS]
    cdef size_t count = min(size // COPY_THREAD_BYTES, cores, <size_t>COPY_THREADS)
    cdef size_t started = 0, i
    while started + 1 < count:
        pieces[started] = Piece(target, source, size // (count - started) // 4096 * 4096)
        if pthread_create(&threads[started], NULL, copy_piece, &pieces[started]):
            break
        target += pieces[started].size
        source += pieces[started].size
        size -= pieces[started].size
        started += 1
    memcpy(target, source, size)
    for i in range(started):
        pthread_join(threads[i], NULL)


cdef bint pause_collector() noexcept:
    """Python 3.11 collects garbage inside any allocation, and a finalizer that waited for a reply
    there would stop the loop for good. Later versions collect only while Python code runs."""
    global has_paused_collector
    if PY_VERSION_HEX >= 0x030C0000 or not PyGC_Disable():
        return False
    has_paused_collector = True
    return True


cdef bint resume_collector() noexcept:
    global has_paused_collector
    if not has_paused_collector:
        return False
    has_paused_collector = False
    PyGC_Enable()
    return True


cdef void copy(char* target, const char* source, size_t size) noexcept:
    global keep_gil_until
    cdef double copied
    cdef bint was_paused
    if size >= COPY_WITHOUT_GIL_BYTES and (size > COPY_THREAD_BYTES or now() > keep_gil_until):
        was_paused = resume_collector()
        with nogil:
            copy_in_parallel(target, source, size)
            copied = now()
        if was_paused:
            pause_collector()
        if not FREE_THREADED and now() - copied > GIL_TURN_TIME / 2e6:
            # Busy Python code kept the GIL for a whole turn. Paying that for each chunk would
            # starve the transfer, so take a turn of our own.
            keep_gil_until = now() + GIL_TURN_TIME / 1e6
    elif size:
        memcpy(target, source, size)


cdef void keep_heap_warm() noexcept:
    """Stop glibc from handing each chunk's pages back to the kernel, to fault them in again.

    It keeps twice the largest block that was ever freed, as it would after any 8 MiB array. This
    takes a 64 MB transfer over TCP from 56 ms to 32.
    """
    global heap_is_warm
    if not heap_is_warm:
        heap_is_warm = True
        free(opaque_malloc(8 << 20))


opaque_malloc = malloc  # through a variable, or the compiler would drop a block that nobody uses
