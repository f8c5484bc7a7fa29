"""The tuning constants of remote references."""

# ADDs and DROPs are gathered for this long, so that a burst of them costs one notice.
BATCH_SECONDS = 0.005

# A one_at_a_time object moves when the handler that built it keeps calls from their thread at two
# looks in a row. They are this far apart, which is longer than most handlers take to return.
BUILDER_SECONDS = 1.0
