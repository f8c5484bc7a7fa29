# The wire format. Each message is one ZeroMQ frame, in little-endian order:
#
#     Header | meta | target | Part * part_count | inline parts | SegmentRef, if any is IN_SEGMENT

from libc.stdint cimport uint8_t, uint32_t, uint64_t

cdef enum:
    # Kinds that a link handles itself. `id` names a transfer or a segment.
    CHUNK = 1  # the bytes after the header continue a transfer
    CHUNKS_TAKEN = 2  # `id` more bytes have been received
    TRANSFER_ABORTED = 3
    SEGMENT_MAPPED = 4
    SEGMENT_REFUSED = 5  # send its content in chunks instead
    SEGMENT_RELEASED = 6
    SEGMENT_KEPT = 7  # a forked child may still read it, so never write to it again
    SEGMENT_DROPPED = 8
    FIRST_UPPER_KIND = 16

cdef enum:
    INLINE = 0
    IN_CHUNKS = 1
    IN_SEGMENT = 2

cdef enum:
    INLINE_BYTES = 131072
    CHUNK_BYTES = 1048576
    WINDOW_BYTES = 4194304  # chunks on their way, and so the most that a small message waits for
    MAX_FRAME_BYTES = 268435456

cdef packed struct Header:
    uint64_t sequence
    uint64_t id
    uint64_t released  # a segment, to save a SEGMENT_RELEASED frame; or 0
    uint32_t thread
    uint32_t depth
    uint32_t meta_size
    uint32_t target_size
    uint32_t part_count
    uint8_t kind
    uint8_t flags

cdef packed struct Part:
    uint64_t size
    uint8_t form
    uint8_t place

cdef packed struct SegmentRef:
    uint64_t id
    uint64_t size
    uint64_t inode
    uint32_t pid
    uint32_t descriptor
