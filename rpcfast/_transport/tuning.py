"""Limits and times of the transport's parts that run on the control thread."""

TICK_SECONDS = 0.25
LINKS_PER_SECOND = 200  # that ticks look at, in a large group
LEAST_TICKS = 30  # in one heartbeat_timeout, however large the group
REPAIR_TICK_SECONDS = 0.025  # while a connection is being replaced
CHANNELS_PER_TICK = 8  # besides those watched, so that timing and probing links stays cheap
LATENESS_SECONDS = 0.05  # of a turn of the control thread; beyond it, this process was starved
OVERLOAD_THREADS = 8  # that want each of the host's cores; with more, every answer comes late
HANDSHAKE_TIMEOUTS = 10  # before libzmq drops a newcomer; whoever connects keeps a time of its own
FIRST_POLL_SECONDS = 0.001  # an idle group ends at once
LONGEST_POLL_SECONDS = 0.25  # and a busy one is hardly disturbed
SPARE_BLOCK_SECONDS = 1  # how long freed blocks are kept for the next large message
LINGER_MILLISECONDS = 500  # for the last frames to a peer
KEEPALIVE_SECONDS = 60  # below the idle limits of common NATs and load balancers
REJECTED_PEERS = 256  # lost peers that are still told so; older ones find out by timeout
CHUNKS_PER_KEY = 1 << 14  # 16 GiB at most, a twentieth of what TLS lets one AES-GCM key seal
DESCRIPTORS_PER_LINK = 6  # at most: for data, heartbeats and sealed chunks, each way
# libzmq aborts the process if it cannot accept a same-host connection, so stay far from the limit.
LEAST_DESCRIPTORS = 65536
UNSTATED_DESCRIPTORS = 10240
RECONNECTION_WARNING_SECONDS = 10  # on a flapping link, further ones are logged as information
