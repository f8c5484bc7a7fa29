"""The limits and waits of status, stacks, metrics and forwarded logs, each with its reason."""

# Rates and processor use are measured over this long, as is whether a cycle of waits lasts.
RATE_SECONDS = 0.5
# For the way to the group and back, on top of the wait for its workers.
QUERY_SECONDS = 3

# A worker may have millions of calls in flight, and a person reads these.
LONGEST_CALLS = 10
LARGEST_MAKERS = 5
# The waits that one worker reports for each peer, oldest first, in the search for deadlocks.
WAITS_PER_PEER = 2000
# An asyncio loop that runs no callback for this long is blocked, as in asyncio's debug mode.
BLOCKED_LOOP_SECONDS = 0.1
# The search of RRefs' values for arrays holds the GIL, so it ends after this long.
SIZING_SECONDS = 0.25

# Log records that wait at a worker. More than this is a flood, and is dropped.
QUEUED_RECORDS = 10_000
QUEUED_CHARACTERS = 16 << 20
# A flood of chatter must not crowd out the warning that explains it.
RESERVED_FOR_WARNINGS = 0.1
# Any text of a record is cut to this, and a batch ends there too: both must fit in a message.
RECORD_CHARACTERS = 256 << 10
# A worker that has not begun to forward by then is stuck. It begins when it can.
SUBSCRIBE_SECONDS = 2.0
# The end of the block waits while records keep coming, and this long for a silent worker.
FLUSH_SECONDS = 5.0
