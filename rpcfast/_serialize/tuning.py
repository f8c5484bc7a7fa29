"""The limits of the Python modules here. Those of the compiled ones are in tuning.pxd."""

# Deep recursion makes tracebacks of megabytes, whose middle says nothing.
LONGEST_TRACEBACK = 32_000
