# The tuning constants of futures and of the thread pool.

cdef enum:
    MAX_CALLBACK_NESTING = 32  # callbacks that complete futures nest this deep, and then queue
    SIGNAL_CHECK_MS = 100  # a signal that lands on another thread does not end a user's sleep
    # Without the GIL, threads wake to free what others have abandoned: see `free_abandoned`.
    FREEING_MS = 200  # the two that read messages and stand by
    RARE_FREEING_MS = 5000  # the others, of which there can be thousands

    SYSTEM_LIMIT = 32  # the library's own tasks are short, so more threads would only contend
    CALLBACK_LIMIT = 1024  # callbacks may block on each other
    OUTER_BLOCKED_LIMIT = 1024  # with this many threads blocked, only nested calls add more
    BLOCKED_LIMIT = 4096  # endless nesting gets an error before the system runs out of threads
    IDLE_MS = 5000  # a spare thread ends after this long
    SLOW_US = 300  # a task this long is worth waking another thread for
    BRIEF_US = 50  # a task this short is worth running before the socket is read to its end

    # A handler that waits for a permit may hold a lock that those with permits want.
    STALL_MS = 1000  # longer than most handlers take; it halves while stalls follow each other
    SHORTEST_STALL_MS = 1
    COMPUTING_STALLS = 10  # handlers that compute get this many periods, as they may be spinning

    PINNED_LIMIT = 8192  # threads of objects and generators, well within Linux's usual limits
    UNPINNED_THREADS = 2  # one reads messages, and one stands by
    UNRELATED_NESTING = 16  # tasks inside each other's waits, other than deeper calls
