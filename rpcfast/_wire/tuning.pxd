# Sizes and times that pace a link.

cdef enum:
    # Unacknowledged bytes, on top of what the path itself holds. This much keeps both ends busy,
    # and is the most that a small message waits behind.
    BASE_WINDOW_BYTES = 4194304
    # Fills 10 Gbit/s at 100 ms, and bounds what is kept for sending again.
    MAX_WINDOW_BYTES = 134217728
    # Progress shows chunk by chunk, so on a slow link chunks are small: this long to send.
    CHUNK_MILLISECONDS = 50
    MIN_CHUNK_BYTES = 131072
    MAX_CHUNK_BYTES = 1048576  # larger ones fall out of the cache
    # Traffic in one direction gets an acknowledgement of its own after this many bytes.
    ACKNOWLEDGE_BYTES = 1048576
