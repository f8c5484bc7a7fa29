# The call layer's tuning constants.

cdef enum:
    CALL_OVERHEAD = 4096  # charged on top of a request's bytes, so that tiny ones are bounded too
    SMALL_CALL_BYTES = 65536  # calls up to this size may pass large ones that fill the window
    CACHED_TARGETS = 4096  # a program that makes functions without end must not fill the memory
    COUNTED_FUNCTIONS = 256  # each is a label of 17 time series, which a metrics server must keep
    LONGEST_LABEL = 200  # a function's name is the user's text, and is kept for good
