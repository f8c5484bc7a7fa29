# The wire format, in little-endian order. A frame is one ZeroMQ message part, or one ring record:
#
#     Header | meta | target | Part * part_count | inline parts | SegmentRef, if any is IN_SEGMENT
#
# A sealed chunk, on a connection of its own, is SealedHeader | ciphertext | tag.

from libc.stdint cimport uint8_t, uint32_t, uint64_t

cdef enum:
    # Kinds without a sequence number. Losing one costs only time.
    ACKNOWLEDGE = 2  # `id` is the last sealed chunk received
    PROBE = 3  # answer with a Progress
    # Kinds that a link handles itself. `id` names a transfer or a segment.
    CHUNK = 4  # the bytes after the header continue a transfer
    TRANSFER_ABORTED = 5
    SEGMENT_MAPPED = 6
    SEGMENT_REFUSED = 7  # send its content in chunks instead
    SEGMENT_RELEASED = 8
    SEGMENT_KEPT = 9  # arrays in it are kept for good, so never write to it again
    SEGMENT_DROPPED = 10
    RING_OFFERED = 11  # a RingOffer follows the header
    RING_ANSWERED = 12  # `id` is 1 if it was mapped
    LINK_NOTICE = 13  # the bytes after the header are for the control thread
    SEGMENT_TRIMMED = 14  # the Spans after the header are kept for good, and the rest is released
    FIRST_UPPER_KIND = 16

cdef enum:
    INLINE = 0
    IN_CHUNKS = 1
    IN_SEGMENT = 2

cdef enum:
    MAX_FRAME_BYTES = 268435456
    SENDER_BYTES = 16
    NONCE_BYTES = 12
    TAG_BYTES = 16

# A connection's routing id.
cdef packed struct ConnectionId:
    char sender[SENDER_BYTES]  # derived from the secret
    uint32_t epoch  # how often the sender has replaced its connections
    uint8_t index

cdef packed struct Header:
    uint64_t sequence
    uint64_t acknowledged  # the last frame received from the other side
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
    uint64_t device
    uint64_t inode
    uint32_t pid
    uint32_t descriptor
    uint8_t copy_on_write  # it has several readers

cdef packed struct Span:
    uint64_t offset
    uint64_t size

cdef packed struct RingOffer:
    SegmentRef ring
    SegmentRef doorbell
    SegmentRef wake_pipe  # a byte there wakes the reader
    uint8_t slot

# Authenticated with the chunk. The sequence number is also its nonce.
cdef packed struct SealedHeader:
    uint64_t sequence
    uint64_t transfer_id
    uint64_t after  # the ordinary frame that must have been received first

# Travels against the flow of a connection, as does an empty frame, which asks for a new connection.
cdef packed struct Progress:
    uint64_t received
    uint64_t sealed_received
    uint8_t unused  # keeps its size apart from that of a rejection
