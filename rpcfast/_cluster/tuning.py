"""The waits and limits of joining, membership, barriers and shutdown."""

# Joining
MIN_INIT_SECONDS = 5  # a short rpc_timeout must not leave the others too little time to start
FIRST_RETRY_SECONDS = 0.002  # workers that start together find rank 0 within milliseconds
LONGEST_RETRY_SECONDS = 0.25  # and a thousand that wait for minutes must not flood it
CHECK_SECONDS = 0.1  # how soon a waiting init_rpc notices Ctrl-C or a dead child
REFUSAL_GRACE_SECONDS = 2  # for a cause that may pass, such as a rank whose holder has just died
WRONG_SECRET_TRIES = 3  # a server that is closing also fails a handshake
PROGRESS_SECONDS = 0.25  # sending progress is also how rank 0 notices those who gave up
REPORTS_PER_SECOND = 100  # of progress, to all who wait together
FAILURE_GRACE_SECONDS = 5  # a failed start-up waits this long for the rest, to tell them why
LEAST_CONNECT_SECONDS = 2  # for each step of `connect`, once it has found the group

# A running group
REVIEW_SECONDS = 0.25  # between looks at whether an earlier group still lives
# The first worker of an elastic group listens this long for a sign of one that is running:
LOCAL_REDIRECT_SECONDS = REVIEW_SECONDS
REMOTE_REDIRECT_SECONDS = 1.5  # with time for a standing connection to find its old end dead
CATCH_UP_SECONDS = 0.3  # for the group's verdict, before we accuse a peer that holds us lost
DEPARTED_MEMBERS = 64  # remembered by name, for `rpcfast status` and for their old ranks
MONITORED_STEPS = 16  # how many of a Slurm job's steps a monitor tries, each on its own port

# Barriers
LEADER_GRACE_SECONDS = 2  # how long past its timeout a participant waits for the leader's reply
WITHDRAWALS = 1024  # remembered, since one can overtake its arrival

# Shutdown
WAIT_REPORT_SECONDS = 10  # between messages that say what shutdown is waiting for
DESCRIBE_SECONDS = 0.5  # for members to say what they are busy with
CLIENT_NOTICE_SECONDS = 1  # for a client's calls that were on their way to a member that leaves
TRANSFER_SECONDS = 1  # for what is still being sent
BARRIER_REPLY_SECONDS = 10  # a barrier's members count on the leader's replies, however it ends
GOODBYE_SECONDS = 0.5  # a frozen peer must not hold up the exit
THREAD_SECONDS = 0.5  # a handler that is still running after this is left to end by itself
