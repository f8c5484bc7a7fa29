"""Run by every Python process that a test starts, since this folder is on their PYTHONPATH."""

import error_log

error_log.install()
