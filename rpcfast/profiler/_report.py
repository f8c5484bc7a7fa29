"""The reading side that one profile and the profile of a whole group share.

The modules that it needs are imported on first use, to keep a worker's start quick.
"""

import os
from typing import TYPE_CHECKING

from rpcfast.errors import RpcError
from rpcfast.profiler._sinks import WANTS
from rpcfast.profiler._tuning import MARKED_EVENTS

if TYPE_CHECKING:
    from rpcfast.profiler._critical_path import CriticalPath
    from rpcfast.profiler._events import Averages, FunctionEvent, Grouping, Listing
    from rpcfast.profiler._timelines import Timeline


class Report:
    _wants = 0
    _listed: "tuple[list[Timeline], Listing] | None" = None

    def _timelines(self) -> "list[Timeline]":
        """The events so far. The same list comes back while nothing has changed."""
        raise NotImplementedError

    @property
    def dropped(self) -> int:
        """How many events did not fit within `max_events`."""
        raise NotImplementedError

    @property
    def function_events(self) -> "list[FunctionEvent]":
        """The events, in order of start."""
        return self._listing().events

    def _listing(self) -> "Listing":
        from rpcfast.profiler._events import list_events

        timelines = self._timelines()
        if self._listed is None or self._listed[0] is not timelines:
            self._listed = timelines, list_events(timelines, self._wants)
        return self._listed[1]

    def events(self) -> "list[FunctionEvent]":
        return self.function_events

    def key_averages(
        self,
        group_by_input_shape: bool = False,
        *,
        group_by_overload_name: bool = False,
        group_by_node: bool = False,
        group_by_module: bool = False,
    ) -> "Averages":
        """Sum the events by name, and by whatever else is asked for."""
        from rpcfast.profiler._events import Grouping

        rows = self._averages(
            Grouping(group_by_input_shape, group_by_overload_name, group_by_node, group_by_module)
        )
        rows.by_node = group_by_node
        if self.dropped:
            rows.footer += f"{self.dropped} events were dropped; raise max_events to keep them.\n"
        return rows

    def _averages(self, grouping: "Grouping") -> "Averages":
        from rpcfast.profiler._events import list_averages, sum_timelines

        return list_averages(
            sum_timelines(self._timelines(), grouping, self._wants), self._wants, 1
        )

    def critical_path(self) -> "CriticalPath":
        """The events, in order of start, whose time decided when the profiled work ended.

        The list prints as a table of where that time went.
        """
        from rpcfast.profiler._critical_path import find_critical_path

        return find_critical_path(self._listing())

    def export_stacks(self, path: str | os.PathLike[str]) -> None:
        """Write the sampled stacks as lines of `worker;outer;inner COUNT`, for a flame graph."""
        from rpcfast.profiler._output import write_stacks

        if not self._wants & WANTS["stacks"]:
            raise RpcError("This profile has no stacks. Make it with sample_stacks=True.")
        write_stacks(path, self._timelines())

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a trace for Perfetto or chrome://tracing, gzipped if `path` ends in .gz."""
        from rpcfast.profiler._critical_path import critical_indexes
        from rpcfast.profiler._output import replacing
        from rpcfast.profiler._trace import write_trace

        timelines = self._timelines()
        with replacing(path, "trace") as file:
            critical = set()
            if self._listed or sum(len(each.buffer) for each in timelines) <= MARKED_EVENTS:
                listing = self._listing()
                timelines, critical = list(listing.by_timeline), critical_indexes(listing)
            write_trace(file, timelines, self._wants, self.dropped, critical)

    def _repr_html_(self) -> str:
        return self.key_averages()._repr_html_()
