"""The constants that time a worker's shutdown and its exit."""

# A long wait for an Executor's tasks should not look like a hang.
TASKS_REPORT_SECONDS = 10
# A signal that lands on another thread does not end a wait, so waits are this short.
POLL_SECONDS = 0.05
# A closed stream's last step gets this long to end by itself. It may be waiting for ever.
LAST_STEP_SECONDS = 5
# Then an exception ends it as soon as it is back from compiled code.
INTERRUPTED_SECONDS = 1
