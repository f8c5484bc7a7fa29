# The call layer's tuning constants.

cdef enum:
    CALL_OVERHEAD = 4096  # charged on top of a request's bytes, so that tiny ones are bounded too
    SMALL_CALL_BYTES = 65536  # calls up to this size may pass large ones that fill the window
    SMALL_CALLS_SHARE = 16  # and have one part in this many of the window to themselves
    # An asyncio loop's calls wait in memory, so that a burst needs no care but a flood is refused.
    BACKLOG_WINDOWS = 4
    LEAST_BACKLOG_BYTES = 256 << 20
    BACKLOG_OVERHEAD = 1024  # about what a call's own objects take
    # An asyncio loop polls for a reply if the last took no longer than this. It must cover a call
    # that was handed between threads, or a loop that once stopped polling would never start again.
    QUICK_REPLY_US = 500
    SWEEP_SPACING = 10  # times a sweep's own length, so that timeouts take a tenth of a core
    LONGEST_SWEEP_MS = 20  # one that took longer was held up, and must not delay the next by more
    VERDICT_MS = 50  # a timeout waits this long, at most, to hear whether the call had started
    CACHED_TARGETS = 4096  # a program that makes functions without end must not fill the memory
    COUNTED_FUNCTIONS = 256  # each is a label of 17 time series, which a metrics server must keep
    LONGEST_LABEL = 200  # a function's name is the user's text, and is kept for good

    MOST_AHEAD = 1 << 30  # a stream's credit travels in 32 bits
    QUICK_STEP_US = 20  # an item that took longer to make is worth a message of its own
    SHORT_ITEM = 1024  # strings up to this length are serialized together with their neighbours
    ITEMS_BYTES = 32768  # a message of items stays small enough for every channel's fast path
    SLICE_US = 2000  # a stream that always has credit lets other handlers run this often

    START_PAUSE_US = 20  # long enough for another thread to take the GIL
    HEAD_START_US = 100  # without the GIL: how long a handler computes before the next may start
    START_PATIENCE_MS = 1000  # a thread may also stand at its start while a finalizer blocks
