"""The profiler's limits and rates, each with its reason."""

# The most that one reply carries. A profile must never make a reply too large to send.
REPLY_EVENTS = 1_000_000
REPLY_BYTES = 128 << 20

# Each name's counters take up to 6 kB, and `aggregate=True` may be left on for good.
AGGREGATE_NAMES = 4096

# A worker forgets a capture this long after it should have been collected.
CAPTURE_GRACE_SECONDS = 300.0
# A capture may be large, so collecting it may take this long whatever the timeout.
COLLECT_SECONDS = 60
# The quickest of these round trips bounds the offset between two clocks.
CLOCK_PROBES = 5

# A sample takes the GIL from a running thread twice, which can cost it 0.5 ms on a virtual core.
# 33 a second keep that under 2%.
SAMPLE_SECONDS = 0.03
# With many threads or deep stacks, samples are spaced out to take this part of a core at most.
SAMPLING_LOAD = 0.01
# The sampler outlives a profiled call by this long, so that a run of calls starts one thread.
SAMPLER_IDLE_SECONDS = 1.0
# How long the sampler and a monitor's questions wait for the GIL. A timed wait is hardly shorter.
SHORT_SWITCH_SECONDS = 1e-4

# Marking the critical path in a trace takes an object for each event, where the rest is streamed.
MARKED_EVENTS = 100_000
# A call that nobody was waiting for may have been polled, if the next work began this soon after.
POLLING_US = 2000

# Minor columns give way before a table's names get shorter than this.
LEAST_NAME_WIDTH = 36
