"""The limits of the Python modules here. Those of the compiled ones are in tuning.pxd."""

# A definition that holds more objects than this is not compared, and goes by value. Looking at
# one object takes about a microsecond.
COMPARED_OBJECTS = 10_000
# Beyond this many, watching what a class's methods read costs more than sending it again.
WATCHED_OBJECTS = 2_000
# Classes that are made inside functions can be made without end, so only the latest are kept.
KEPT_LOCAL_CLASSES = 256
# Changed class attributes travel in a request's first frame, whose size is limited.
LONGEST_SETTING = 16_384
# Deep recursion makes tracebacks of megabytes, whose middle says nothing.
LONGEST_TRACEBACK = 32_000
