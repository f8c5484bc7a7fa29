"""The constants of the Executor."""

import signal

# A batch is sized to take this long: enough to hide its round trip, and too short to notice.
BATCH_SECONDS = 0.002
LARGEST_BATCH = 8192
BATCH_GROWTH = 8  # from one to the next, since the part that is not run was sent in vain
BATCH_BYTES = 1 << 17  # larger arguments take longer to copy than a round trip
# A batch that is not back by then has a slow task, so those behind it go to other workers.
RECALL_SECONDS = 0.01
# Results beyond this size gain nothing from batches, and are copied less without.
SMALL_BYTES = 8192
JOURNAL_BYTES = 1 << 20
# A task that is sent to this many workers, which all die before they start it, is the likely cause.
UNSTARTED_DEATHS = 5

# With this much queued in copies of arguments, `submit` and `map` wait for the workers.
QUEUED_BYTES = 256 << 20
WAIT_REPORT_SECONDS = 10
# With this many futures queued, `submit` lets the workers catch up, for as long as they take so
# many tasks in so much time. Slower tasks never hold it up.
LONG_QUEUE = 4096
CATCH_UP_TASKS = 100
CATCH_UP_SECONDS = 0.1

# Its default is to be ignored, so it does no harm in a task that has reset its handlers.
STOP_SIGNAL = signal.SIGURG
GRACE_SECONDS = 2  # for a stopped task to clean up
# The Executor acts a little later than the worker, which cannot if the task holds its GIL.
LAST_GRACE_SECONDS = GRACE_SECONDS + 1

# With no worker left, tasks wait this long for a launcher to bring one back,
REJOIN_SECONDS = 2
REPLACEMENT_SECONDS = 120  # and this long for one whose supervisor is known to be replacing it.
# A process that is killed at its start is replaced, up to this many times in a row for each.
KILLED_STARTS = 6
# How often a wait that no event ends looks again. It also bounds the delay of Ctrl-C.
POLL_SECONDS = 0.05
# Processes on one machine are lost only by exiting, and not by being stopped in a debugger.
HEARTBEAT_SECONDS = 20 * 24 * 3600
# Profiles tell processes apart by rank, so those of Executors have ranks that no group has.
FIRST_RANK = 1_000_000
IDLE_JOBLIB_SECONDS = 300  # as for loky's processes
