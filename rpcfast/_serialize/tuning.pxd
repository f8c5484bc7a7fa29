cdef enum:
    # Marshal copies strings, where pickle lets a long one be a part of its own.
    PLAIN_LENGTH = 16384
    # Bounds the walk that finds out whether a value is plain, and with it cycles and depth.
    PLAIN_ITEMS = 256
    # Classes known to need no pickle. Finding that out costs more than writing an instance.
    SIMPLE_TAGS = 64
    # Pickle hands strings of bytes from this size on to its file uncopied.
    UNFRAMED_BYTES = 65536
    # This cache keeps its keys alive, and is emptied when full.
    CACHED_TYPES = 1024
    # Making a pickler takes about as long as a small call. Few threads pack at the same moment.
    SPARE_PICKLERS = 8
    # A short value is written on the stack, and a longer one wastes at most this much work.
    SHORT_BYTES = 4096
    # With its arrays and bytes, whose two further copies cost less than a reducer up to here.
    # A length must fit in two bytes.
    SHORT_CAPACITY = 49152
    # Each container of a short value is compared with those before it.
    SHORT_CONTAINERS = 32
