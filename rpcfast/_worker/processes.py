"""Goes when services import this from `_processes.restarts`."""


def restart_delay(failed_starts: int) -> float:
    return min(0.2 * 2.0 ** min(failed_starts - 1, 32), 10) if failed_starts else 0
