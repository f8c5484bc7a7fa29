"""Run by every Python process that a test starts, since this folder is on their PYTHONPATH."""

import sys

import error_log

error_log.install()
# Unbuffered, `print` writes each word by itself, and the lines of ranks that share a pipe mingle.
if sys.stdout is not None and sys.stdout.write_through:
    sys.stdout.reconfigure(write_through=False, line_buffering=True)
