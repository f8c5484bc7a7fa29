"""The constants that time child processes."""

# A worker that keeps dying at its start must not take a core for itself.
FIRST_RESTART_DELAY_SECONDS = 0.2
LONGEST_RESTART_DELAY_SECONDS = 10
# Long enough for the links to report a death themselves, after the dead worker's last replies.
LAST_REPLIES_SECONDS = 0.25
# After an error in a cluster's block, a worker that is still busy by then is killed.
ABORT_SECONDS = 0.3
# The same after a `shutdown` inside the block, which may have been graceful.
CLOSED_EARLIER_SECONDS = 2
# A long wait for a worker's start or exit should not look like a hang.
START_REPORT_SECONDS = 5
EXIT_REPORT_SECONDS = 10
# A signal that lands on another thread does not end a wait, so waits are this short.
POLL_SECONDS = 0.05
# Output with no end of line is passed on when this much of it is held.
LONGEST_LINE = 1 << 20

# For the hosts of a Cluster.
PROBE_SECONDS = 10  # for a host to connect back to the driver
FURTHER_PROBES_SECONDS = 0.3  # for its other tries, once one has worked
# The least silence after which a launcher is given up, since it is slower than a worker's link.
HOST_SECONDS = 3
ORPHAN_SECONDS = 0.5  # for idle workers to run their exit handlers, when the driver has gone
HOST_CLOSE_SECONDS = 3  # for a host to reap the workers that it has killed
