"""`profile`: checks its settings, and opens and closes a sink. Any thread may stop or read it."""

import logging
import sys
import time
from typing import TYPE_CHECKING, Any, Self

from rpcfast._config.checks import check_count
from rpcfast.errors import RpcError
from rpcfast.profiler._interceptors import close_with_unfinished
from rpcfast.profiler._report import Report
from rpcfast.profiler._sampler import start_sampler
from rpcfast.profiler._samples import Samples
from rpcfast.profiler._sinks import WANTS, Recorder, Totals, update_identity
from rpcfast.profiler._tuning import AGGREGATE_NAMES, REPLY_EVENTS

if TYPE_CHECKING:
    from rpcfast._torch.profiler_bridge import Listener
    from rpcfast.profiler._events import Averages, Grouping
    from rpcfast.profiler._timelines import Timeline

log = logging.getLogger("rpcfast")


class profile(Report):
    """Record scopes, operators and calls, and what those calls cause on other workers.

    `all_threads=False` records only what the starting context causes. `torch_ops` adds torch's
    operators; None means "if torch has been imported". Events past `max_events` are counted in
    `dropped`. `aggregate=True` keeps only sums and percentiles per name, in constant memory, and
    may look at a random fraction `sampling_prob` of the events. `sample_stacks=True` samples
    Python stacks, for `export_stacks`.
    """

    _listens_on_starting_thread = True

    def __init__(
        self,
        *,
        record_shapes: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        profile_memory: bool = False,
        all_threads: bool = True,
        torch_ops: bool | None = None,
        max_events: int = 10_000_000,
        aggregate: bool = False,
        sampling_prob: float = 1.0,
        seed: int | None = None,
        sample_stacks: bool = False,
    ) -> None:
        max_events = check_count("max_events", max_events, bits=63)
        if not hasattr(sampling_prob, "__float__"):
            raise TypeError(f"sampling_prob must be a number, not {sampling_prob!r}")
        if not 0 < sampling_prob <= 1:
            raise ValueError(f"sampling_prob must be above 0 and at most 1, not {sampling_prob}")
        if sampling_prob < 1 and not aggregate:
            raise ValueError("sampling_prob needs aggregate=True")
        if aggregate and any(
            (torch_ops, record_shapes, with_modules, profile_memory, sample_stacks)
        ):
            raise ValueError(
                "aggregate=True keeps sums per name only, so it cannot be combined with "
                "torch_ops, record_shapes, with_modules, profile_memory or sample_stacks"
            )
        chosen = {
            "shapes": record_shapes or (with_flops and not aggregate),
            "flops": with_flops,
            "modules": with_modules,
            "memory": profile_memory,
            "stacks": sample_stacks,
            "remote_events": True,
        }
        self._wants = sum(WANTS[name] for name, wanted in chosen.items() if wanted)
        self._torch_ops = False if aggregate else torch_ops
        self._all_threads, self._aggregate = all_threads, aggregate
        self._limit = min(max_events, sys.maxsize // 2)
        self._sampling_prob, self._seed = sampling_prob, seed
        self._recorder: Recorder | None = None
        self._listener: Listener | None = None
        self._start_ns = 0
        self._read: tuple[Any, list[Timeline]] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.stop()

    def start(self) -> None:
        if self._recorder is not None:
            raise RpcError("This profile has been started before. Make a new one.")
        if self._torch_ops or (self._torch_ops is None and "torch" in sys.modules):
            self._wants |= WANTS["torch"]
            if self._torch_ops:
                import importlib.util

                # Without torch here there may still be torch on the workers that we call.
                if "torch" not in sys.modules and importlib.util.find_spec("torch"):
                    importlib.import_module("torch")
        if self._aggregate:
            from rpcfast.profiler._timelines import fold_reply

            recorder = Recorder(self._wants, REPLY_EVENTS, Totals(AGGREGATE_NAMES), fold_reply)
        else:
            recorder = Recorder(self._wants, self._limit, None, None)
        self._start_ns = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        recorder.open(self._all_threads, self._sampling_prob, self._seed)
        self._recorder = recorder
        if self._wants & WANTS["stacks"]:
            recorder.samples = Samples()
            if self._all_threads:
                recorder.samples.follow_all_threads(recorder)
            else:
                recorder.samples.follow_context()
            start_sampler()
        if self._wants & WANTS["torch"] and self._listens_on_starting_thread:
            self._listener = recorder.listen(awaits_torch=True)

    def stop(self) -> None:
        """Stop recording. A second stop does nothing.

        Calls that are still running become unfinished events. Other open spans are left out.
        """
        recorder = self._started()
        if not recorder.enabled:
            return
        update_identity()
        self._close(recorder)
        recorder.remove()
        if recorder.samples is not None:
            recorder.samples.close()
        if self._listener is not None:
            self._listener.finish()
        if recorder.dropped:
            log.warning(
                "The profile dropped %d events past max_events=%d", recorder.dropped, self._limit
            )

    def _close(self, recorder: Recorder) -> None:
        close_with_unfinished(recorder)

    @property
    def dropped(self) -> int:
        """How many events did not fit within `max_events`."""
        return self._started().dropped

    def _started(self) -> Recorder:
        if self._recorder is None:
            raise RpcError("This profile has not been started. Use it in a with block.")
        return self._recorder

    def _timelines(self) -> "list[Timeline]":
        from rpcfast.profiler._timelines import Timeline, expand, with_torch_ops

        recorder = self._started()
        if self._aggregate:
            raise RpcError("A profile with aggregate=True keeps no events. Use key_averages().")
        if self._listener is not None:
            self._listener.catch_up()
        update_identity()
        operators = list(recorder.torch_ops or ())
        stacks = {} if recorder.samples is None else recorder.samples.counts.copy()
        version = len(recorder.buffer), len(operators), sum(stacks.values())
        if self._read is None or self._read[0] != version:
            buffer = recorder.buffer
            # Reading changes the self time of calls, and must not see a buffer grow. Without the
            # GIL, a thread may still be appending when the profile has stopped.
            if recorder.enabled or len(buffer.details) > 1 or "t" in sys.abiflags:
                buffer = buffer.copy()
            buffer = with_torch_ops(buffer, operators, self._wants)
            root = Timeline(buffer, recorder.node, recorder.worker, -self._start_ns)
            root.stacks = stacks
            self._read = version, expand(root, self._wants)
        return self._read[1]

    def _averages(self, grouping: "Grouping") -> "Averages":
        from rpcfast.profiler._events import list_averages

        totals = self._started().totals
        if totals is None:
            return super()._averages(grouping)
        if grouping.shape or grouping.module or grouping.overload:
            raise ValueError("A profile with aggregate=True groups by name and node only")
        rows = list_averages(totals, self._wants, self._sampling_prob)
        if self._sampling_prob < 1:
            rows.footer = f"Estimated from a sample of {self._sampling_prob * 100:g}%.\n"
        return rows
