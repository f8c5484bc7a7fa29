"""A joblib backend, so that joblib and scikit-learn run on `rpcfast.Executor`."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

try:
    import joblib
    from joblib.parallel import AutoBatchingMixin, ParallelBackendBase
except ModuleNotFoundError as error:
    if error.name != "joblib":
        raise
    raise ImportError(
        'rpcfast.joblib needs the joblib extra. In the checkout, run: pip install ".[joblib]"'
    ) from error

from rpcfast._executor.executor import Executor, default_group
from rpcfast._runtime.cgroup import usable_cores

__all__ = ["register"]


def register() -> None:
    """Make `joblib.parallel_config(backend="rpcfast")` work.

    In a group the jobs run on the other workers, and otherwise on local processes.
    """
    joblib.register_parallel_backend("rpcfast", _Backend)


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """It keeps its Executor between calls of `Parallel`, since processes are slow to start."""

    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._executor: Executor | None = None
        self._chosen: object = None  # what the Executor was made for
        self._options: dict[str, Any] = {}

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        n_jobs = self.default_n_jobs if n_jobs is None else n_jobs
        if n_jobs > 0:
            return n_jobs
        if (worker := default_group()) is None:
            return max(usable_cores() + 1 + n_jobs, 1)
        # With one job, joblib would run everything in this process.
        return max(len(worker.agent.live_peers()) + n_jobs, 2 if n_jobs == -1 else 1)

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **settings: Any) -> int:
        settings = (
            {"retries": 0, "initializer": None, "initargs": ()} | self.backend_kwargs | settings
        )
        options = {name: settings[name] for name in ("retries", "initializer", "initargs")}
        self.parallel, count = parallel, self.effective_n_jobs(n_jobs)
        worker, workers = default_group(), None
        if worker is not None and n_jobs not in (None, -1):
            others = [
                peer.name for peer in worker.agent.live_peers() if peer is not worker.agent.own
            ]
            workers = others[:count] if count < len(others) else None
        chosen = (worker, workers) if worker else count, {k: id(v) for k, v in options.items()}
        if chosen != self._chosen:
            # The last one shuts down when it is dropped, as this one will.
            self._executor = Executor(workers if worker else count, **options)
            self._chosen, self._options = chosen, options
        return count

    def submit(self, func: Callable[[], Any], callback: Callable[..., Any] | None = None) -> Any:
        assert self._executor is not None
        future = self._executor.submit(func)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._executor is not None:
            self._executor._scheduler.abort()
        self._executor = self._chosen = None
        if ensure_ready:
            self.configure(self.parallel.n_jobs, self.parallel, **self._options)
