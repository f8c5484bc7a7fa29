"""The progress bar of `Executor.map`."""

import threading
from collections.abc import Iterable

from rich import progress
from rich.console import Console, RenderableType

from rpcfast._executor.tasks import MapJob


class ProgressBar(progress.Progress):
    """Reads the job's count whenever it is drawn, so that it costs the tasks nothing."""

    def __init__(self, job: MapJob, label: str, items: int, chunksize: int) -> None:
        self._job, self._items, self._chunksize = job, items, chunksize
        self._ended = threading.Lock()
        # rich's own display in a notebook needs ipywidgets, but a cell can redraw one line.
        in_notebook = Console().is_jupyter
        super().__init__(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True, force_jupyter=False, force_terminal=in_notebook or None),
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self.add_task("".join(filter(str.isprintable, label)), total=items)

    def get_renderables(self) -> Iterable[RenderableType]:
        for task in self.task_ids:
            self.update(task, completed=min(self._job.done * self._chunksize, self._items))
        return super().get_renderables()

    def end(self) -> None:
        if self._ended.acquire(blocking=False):
            self.stop()
