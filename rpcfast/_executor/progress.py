"""The progress bar of `Executor.map`."""

import threading
from collections.abc import Iterable, Sized
from typing import Any

from rich import progress
from rich.console import Console, RenderableType

from rpcfast._executor.jobs import MapJob


class ProgressBar(progress.Progress):
    """Reads the job's count whenever it is drawn, so that it costs the tasks nothing."""

    def __init__(self, job: MapJob, label: str, iterables: Iterable[Iterable[Any]]) -> None:
        self._job, self._ending = job, threading.Lock()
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
        total = min((len(each) for each in iterables if isinstance(each, Sized)), default=None)
        self.add_task("".join(filter(str.isprintable, label)), total=total)
        self.start()

    def get_renderables(self) -> Iterable[RenderableType]:
        for task in self.task_ids:
            self.update(task, completed=self._job.done, total=self._job.total)
        return super().get_renderables()

    def end(self) -> None:
        with self._ending:
            if self.live.is_started:
                self.stop()
