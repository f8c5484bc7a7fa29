"""The constants of the Executor and of services."""

# A batch is sized to take this long: enough to hide its round trip, and too short to notice.
BATCH_SECONDS = 0.002
LARGEST_BATCH = 512
# A batch that is not back by then has a slow task, so those behind it go to other workers.
RECALL_SECONDS = 0.01
# Tasks and results beyond this size gain nothing from batches, and are copied less without.
SMALL_BYTES = 8192
JOURNAL_BYTES = 1 << 20
# After a batch that was cut short, this many tasks go alone, since packing the rest was wasted.
SOLO_TASKS = 16
# A task that is sent to this many workers, which all die before they start it, is the likely cause.
UNSTARTED_DEATHS = 5

# With this many futures queued, `submit` lets the workers catch up, for as long as they take so
# many tasks in so much time. Slower tasks never hold it up, so it cannot deadlock.
LONG_QUEUE = 4096
CATCH_UP_TASKS = 100
CATCH_UP_SECONDS = 0.1

# With no worker left, tasks wait this long for a launcher to bring one back.
REJOIN_SECONDS = 2
# A process that is killed at its start is replaced, up to this many times in a row for each.
KILLED_STARTS = 6
# How often a wait that no event ends looks again. It also bounds the delay of Ctrl-C.
POLL_SECONDS = 0.05
# Processes on one machine are lost only by exiting, and not by being stopped in a debugger.
HEARTBEAT_SECONDS = 20 * 24 * 3600
