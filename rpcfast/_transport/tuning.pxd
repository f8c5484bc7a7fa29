# Sizes and times of the compiled parts of the transport. Times are in microseconds.

cdef enum:
    # Messages
    INLINE_BYTES = 131072  # a segment costs more than two copies of this
    SMALL_PART_BYTES = 1048576  # smaller arrays are copied out, so as not to hold a segment
    SEAL_AFTER_BYTES = 4194304  # sent on a link; less does not pay for a key and a connection

    # Rings. A worker's first few neighbours get ones that take frames of up to 128 KiB.
    RING_AFTER_FRAMES = 4  # a link that carries only membership needs none
    LARGE_RINGS = 8
    LARGE_RING_BYTES = 262144
    SMALL_RING_BYTES = 32768

    # Segments
    MAX_SEGMENTS = 128  # they are searched one by one
    MAX_MAPPINGS = 256  # each costs a descriptor
    SEGMENT_IDLE_TIME = 10000000  # an unused one is given back after this
    SEGMENT_HELD_TIME = 1000000  # a reader that holds one for this long may be left to keep it
    # A segment is sparse once over half of it holds no array any more. Trimming it rules out its
    # reuse, so that waits for this long, or until so many bytes lie unused in sparse segments.
    SPARSE_TIME = 1000000
    SPARSE_BYTES = 134217728
    SHARE_RETRY_TIME = 10000000  # after a peer could not map one

    # Copies
    COPY_WITHOUT_GIL_BYTES = 524288
    COPY_THREAD_BYTES = 4194304  # the least that pays for starting a thread
    COPY_THREADS = 4  # enough to fill the memory bus
    GIL_TURN_TIME = 5000  # Python's default switch interval

    # Reading
    BATCH_FRAMES = 64  # read before tasks get their turn
    BATCH_TIME = 200  # reading, and working through the queue, take turns this often
    SOCKET_TIME = 100  # the longest that rings keep the socket unread; a look is a system call
    DRAIN_TIME = 50000
    REJECTION_TIME = 250000  # between answers to a peer that counts as lost

    # The loop's role
    LONGEST_DRIVE_TIME = 10000  # then a pool thread drives for the waiting one
    SHARED_TIME = 2000  # after others needed the loop, a waiting thread hands it on at once
    STANDBY_TIME = 700  # between the standby's looks, and so what a slow handler delays others
    # A look can cost a virtual core 40 us, so a worker that runs no tasks looks less often.
    STANDBY_IDLE_TIME = 3000
    STANDBY_IDLE_AFTER = 50000
    STALL_TIME = 100  # the loop has stood still, though there is work
    QUIET_TIME = 3000  # it has stood still with no work, and the driver should go to sleep

    # Polling
    POLL_TIME = 500  # covers a round trip through ZeroMQ with a small handler
    BRIEF_POLL_TIME = 40  # on a busy host, or under a quota: covers one through a ring
    HOT_POLL_TIME = 4  # between yields, while frames come by ring and the core is ours alone
    SWITCH_TIME = 2  # a yield that takes longer ran another thread
    # One that takes this long went to someone's real work. It must be less than a time slice, which
    # Linux makes as short as 1400 on two cores, and 700 on one.
    CROWDED_TIME = 1200
    CROWDED_TIME_ON_ONE_CORE = 600
    LONGEST_CALM_TIME = 1000000
    SHARED_POLLS = 16  # in a row on a shared core, which cost about as much as a move to another
    POLL_CREDIT = 8  # misses in a row after which polling stops
    POLL_RETRY = 8  # it is then tried once in this many times

    # Bursts of calls through ZeroMQ. One lasts from when its score is full until it is empty.
    BURST_SCORE = 12  # a quick poll scores one
    SLOW_POLL_PENALTY = 4
    QUICK_POLL_TIME = 400  # from the start of one poll to the next
    STALLED_BURST_TIME = 4000  # one that ends this soon was stalled by pinning the I/O thread
    SETTLE_TIME = 2000  # between moves, since every core may be as full
    POLLS_PER_COUNT = 8  # counting displacements is a system call
    DISPLACEMENTS_PER_POLL = 4  # one round trip's I/O threads cause no more
