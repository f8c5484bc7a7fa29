import concurrent.futures
from collections import deque
from collections.abc import Callable, Iterable
from threading import RLock
from typing import Any, Generic, Self, TypeVar, final

_T = TypeVar("_T")

class Queue:
    lock: RLock
    batches: deque[Any]
    queued_bytes: int
    open_futures: int
    post: Callable[[Callable[[], object] | None], None]
    def capture(self, value: object) -> object: ...
    def dispatch(self) -> None: ...
    def stop(self, job: Job | None, error: BaseException | None) -> None: ...

class Job: ...

class TaskFuture(concurrent.futures.Future[Any]):
    def interrupt(self) -> None: ...

def submit(queue: Queue, function: Any, args: Any, kwargs: Any) -> TaskFuture: ...

@final
class MapJob(Job):
    done: int
    total: int | None
    on_end: Callable[[], None] | None

@final
class MapResults(Generic[_T]):
    job: MapJob
    def __init__(
        self,
        queue: Queue,
        function: Callable[..., _T],
        make_room: Callable[[], None],
        deadline: float,
        chunksize: int,
        ordered: bool,
        return_exceptions: bool,
    ) -> None: ...
    def read(self, iterables: tuple[Iterable[Any], ...], buffersize: int | None) -> None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> _T: ...
    def close(self) -> None: ...
