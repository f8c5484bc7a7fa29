"""The limits of sending code."""

# A snapshot that compares more pointers than this is timed by itself, like a pickle.
QUICK_CHECKS = 4000
# A check of one global that takes longer than this, twice in a row, is logged.
SLOW_CHECK_SECONDS = 0.001
# Up to this size an array is compared in place. A larger one would be held a third time.
WATCHED_ARRAY_BYTES = 64 << 10
# How often the caller looks for what it has dropped. With many globals it looks less often, so
# that looking takes at most one part in SWEEP_SPACING of its time.
SWEEP_SECONDS = 1.0
SWEEP_SPACING = 200
# Classes are cycles, so an idle worker must collect them itself: after this many bytes of them.
COLLECT_BYTES = 1 << 20
# A reference keeps its target alive, so the table is emptied when it is this full.
CACHED_REFERENCES = 4096
# Fewer classes that reach each other are cheap to search for one by one, and then go by name.
FAMILY_CLASSES = 16
# A closure brings its code with each call, and loading that again is most of its cost.
CACHED_CODE = 256
# Peers compare this many objects in a definition's closure and defaults, and the types of the rest.
COMPARED_OBJECTS = 1000
# How often a call that waits for another's global asks whether its own caller still wants it.
WAIT_SECONDS = 0.1
