"""The reading side that one profile and the profile of a whole group share.

The modules that it needs are imported on first use, to keep a worker's start quick.
"""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rpcfast.profiler._events import Averages, FunctionEvent, Grouping
    from rpcfast.profiler._timelines import Timeline


class Report:
    _wants = 0
    _listed: "tuple[list[Timeline], list[FunctionEvent]] | None" = None

    def _timelines(self) -> "list[Timeline]":
        """The events so far. The same list comes back while nothing has changed."""
        raise NotImplementedError

    @property
    def dropped(self) -> int:
        """How many events did not fit within `max_events`."""
        raise NotImplementedError

    @property
    def function_events(self) -> "list[FunctionEvent]":
        """The finished events, in order of start."""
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

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a trace for Perfetto or chrome://tracing, gzipped if `path` ends in .gz."""
        from rpcfast.profiler._trace import write_trace

        write_trace(path, self._timelines(), self._wants, self.dropped)

    def _repr_html_(self) -> str:
        return self.key_averages()._repr_html_()
