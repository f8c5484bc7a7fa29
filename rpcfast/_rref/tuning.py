"""The tuning constants of remote references."""

# ADDs and DROPs are gathered for this long, so that a burst of them costs one notice.
BATCH_SECONDS = 0.005
