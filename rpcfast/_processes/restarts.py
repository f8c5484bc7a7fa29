"""Whether a process that has ended starts again, and when. No I/O, threads or clocks."""

import math
from collections import Counter

from rpcfast._processes import tuning


def restart_delay(failed_starts: int) -> float:
    """How long to wait before a new start, after so many in a row have failed."""
    if not failed_starts:
        return 0
    delay = tuning.FIRST_RESTART_DELAY_SECONDS * 2.0 ** min(failed_starts - 1, 32)
    return min(delay, tuning.LONGEST_RESTART_DELAY_SECONDS)


class RestartPolicy:
    """Allows `limit` restarts for each key, such as a rank. Its owner guards it."""

    def __init__(self, limit: float = math.inf) -> None:
        self.limit = limit
        self.restarts: Counter[int] = Counter()  # those granted so far
        self._failed_starts: Counter[int] = Counter()

    def may_restart(self, key: int) -> bool:
        return self.restarts[key] < self.limit

    def after_exit(self, key: int, had_started: bool) -> float | None:
        """Grant a restart and return the seconds until it, or None if there is none left."""
        if not self.may_restart(key):
            return None
        self.restarts[key] += 1
        self._failed_starts[key] = 0 if had_started else self._failed_starts[key] + 1
        return restart_delay(self._failed_starts[key])
