"""Draws rows of sums as text that fits a terminal, or as HTML."""

import html
import io
import shutil
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rpcfast.profiler._output import printable
from rpcfast.profiler._tuning import LEAST_NAME_WIDTH

_GAP = 2
_SORT_KEYS = [
    "key",
    "count",
    "cpu_time_total",
    "self_cpu_time_total",
    "cpu_time",
    "p50_us",
    "p99_us",
    "min_us",
    "max_us",
    "flops",
    "cpu_memory_usage",
    "self_cpu_memory_usage",
    "errors",
    "unfinished",
    "batch_size",
    "node_id",
]


class Column(NamedTuple):
    title: str
    cells: list[str]
    is_text: bool
    rank: int  # where room is short, the highest rank goes first and rank 0 never


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    index = 0
    while abs(value) >= 999.5 and index + 1 < len(units):
        value, index = value / step, index + 1
    return (f"{value:.3g}" if abs(value) < 999.5 else f"{value:.0f}") + units[index]


def show_time(us: float) -> str:
    return _scaled(round(us * 1e3), 1000, ("ns", "us", "ms", "s")) if us else "-"


def _size(count: float) -> str:
    return _scaled(count, 1000, ("B", "kB", "MB", "GB", "TB")) if count else "-"


def _name(row: Any) -> str:
    return printable(f"{row.key}.{row.overload_name}" if row.overload_name else row.key)


def _main_columns(rows: list[Any], by_node: bool) -> list[Column]:
    def column(title: str, rank: int, field: str, show: Callable[[Any], str]) -> list[Column]:
        values = [getattr(row, field) for row in rows]
        is_text = field in ("input_shapes", "module_hierarchy")
        return [Column(title, list(map(show, values)), is_text, rank)] if any(values) else []

    nodes = [str(row.node_id) if row.node_id >= 0 else "-" for row in rows]
    return [
        Column("Name", [_name(row) for row in rows], True, 0),
        *([Column("Node", nodes, False, 0 if by_node else 4)] * (by_node or len(set(nodes)) > 1)),
        *column("Count", 0, "count", str),
        *column("Total", 0, "cpu_time_total", show_time),
        *column("Self", 2, "self_cpu_time_total", show_time),
        *column("Mean", 6, "cpu_time", show_time),
        *column("p50", 3, "p50_us", show_time),
        *column("p99", 5, "p99_us", show_time),
        *column("Errors", 1, "errors", lambda count: str(count or "-")),
        *column("Unfinished", 0, "unfinished", lambda count: str(count or "-")),
        *column("Batch", 1, "batch_size", lambda size: f"{size:.1f}" if size else "-"),
        *column("FLOPs", 1, "flops", lambda n: _scaled(n, 1000, ("", *"kMGTP")) if n else "-"),
        *column("Memory", 1, "cpu_memory_usage", _size),
        *column("Input shapes", 0, "input_shapes", lambda shapes: str(shapes or "")),
        *column("Module", 0, "module_hierarchy", printable),
    ]


def _call_columns(rows: list[Any]) -> list[Column]:
    calls = [row for row in rows if row.call is not None and any(row.call[:4])]
    if not calls:
        return []
    columns = [Column("Mean per call", [_name(row) for row in calls], True, 0)]
    for index, title in enumerate(("Serialize", "Transit", "Queued", "Running", "Sent", "Back")):
        show = show_time if index < 4 else _size
        # A call that got no reply has only the size of its request.
        counts = [row.count if title == "Sent" else row.answered or row.count for row in calls]
        cells = [show(row.call[index] / count) for row, count in zip(calls, counts, strict=True)]
        columns.append(Column(title, cells, False, int(index >= 4)))
    return columns


def _choose(rows: Any, sort_by: str | None, row_limit: int) -> tuple[list[Any], list[str]]:
    """Return the rows to show, and the lines to go beneath them."""
    if sort_by is not None and sort_by not in _SORT_KEYS:
        raise ValueError(f"sort_by must be one of {', '.join(_SORT_KEYS)}, not {sort_by!r}")
    chosen = list(rows)
    if sort_by is not None:
        chosen.sort(key=attrgetter(sort_by), reverse=sort_by not in ("key", "node_id"))
    notes = [] if rows else ["No events were recorded."]
    if 0 <= row_limit < len(chosen):
        notes.append(f"{len(chosen) - row_limit} more rows; row_limit=-1 shows all.")
        del chosen[row_limit:]
    return chosen, notes + rows.footer.splitlines()


def _shorten(text: str, width: int) -> str:
    """Cut the middle out. The end of a remote name or a module path says most, so it keeps more."""
    if cell_len(text) <= width:
        return text
    keep = width - 3
    while keep > 0:
        short = text[: keep // 3] + "..." + text[len(text) - (keep - keep // 3) :]
        if cell_len(short) <= width:
            return short
        keep -= 1
    return "." * width


def _draw(columns: list[Column], width: int, name_limit: int | None) -> list[str]:
    widths = {each.title: max(map(cell_len, [each.title, *each.cells])) for each in columns}
    if name_limit is not None:
        widths[columns[0].title] = min(name_limit, widths[columns[0].title])

    def needed(text_limit: int) -> int:
        sizes = (
            min(widths[each.title], text_limit) if each.is_text else widths[each.title]
            for each in columns
        )
        return sum(sizes) + _GAP * (len(columns) - 1)

    while needed(LEAST_NAME_WIDTH) > width and any(each.rank for each in columns):
        columns.remove(max(reversed(columns), key=attrgetter("rank")))
    while needed(max(widths.values())) > width:
        widest = max((each.title for each in columns if each.is_text), key=widths.__getitem__)
        if widths[widest] <= 4:
            break
        widths[widest] -= 1

    table = Table.grid(padding=(0, _GAP, 0, 0))
    for column in columns:
        table.add_column(justify="left" if column.is_text else "right", no_wrap=True)
    fitted = [
        [_shorten(cell, size) for cell in (column.title, "-" * size, *column.cells)]
        for column in columns
        for size in [widths[column.title]]
    ]
    for row in zip(*fitted, strict=True):
        table.add_row(*map(Text, row))  # as Text, a name is never read as markup
    # The columns have been fitted. If they are still too wide, rich must not cut figures short.
    room = needed(max(widths.values())) + _GAP
    console = Console(file=io.StringIO(), width=room, height=24, force_jupyter=False)
    lines = console.render_lines(table, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def draw_text(
    tables: list[list[Column]],
    notes: list[str],
    width: int | None,
    name_limit: int | None = None,
    header: str | None = None,
) -> str:
    for limit in name_limit, width:
        if limit is not None and limit < 1:
            raise ValueError(f"A width must be at least 1, not {limit!r}")
    width = width or shutil.get_terminal_size((160, 24)).columns
    blocks = [_draw(columns, width, name_limit) for columns in tables if columns]
    return "\n\n".join("\n".join(each) for each in ([header or ""], *blocks, notes) if any(each))


def draw_html(tables: list[list[Column]], notes: list[str]) -> str:
    parts = []
    for columns in filter(None, tables):
        cells = [_html_cells(column) for column in columns]
        lines = "".join(f"<tr>{''.join(line)}</tr>" for line in zip(*cells, strict=True))
        parts.append(f"<table>{lines}</table>")
    return "".join(parts + [f"<p>{html.escape(note)}</p>" for note in notes])


def _html_cells(column: Column) -> list[str]:
    style = f'style="text-align: {"left" if column.is_text else "right"}"'
    body = [f"<td {style}>{html.escape(cell)}</td>" for cell in column.cells]
    return [f"<th {style}>{column.title}</th>", *body]


def tables_of_averages(
    rows: Any, sort_by: str | None, row_limit: int
) -> tuple[list[list[Column]], list[str]]:
    chosen, notes = _choose(rows, sort_by, row_limit)
    return [_main_columns(chosen, rows.by_node), _call_columns(chosen)] if chosen else [], notes
