"""A `concurrent.futures.Future` that raises every error."""

import concurrent.futures
from typing import Any


class StandardFuture(concurrent.futures.Future[Any]):
    """The standard `result` returns None for an error that is false, like an empty list."""

    def result(self, timeout: float | None = None) -> Any:
        error = self.exception(timeout)
        try:
            if error is not None:
                raise error
            return super().result(0)
        finally:
            del self, error  # or the error's traceback would close a cycle
