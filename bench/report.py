"""Turns times into Markdown tables and a chart, and puts the tables in their pages."""

import os
import platform
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil
import zmq


def rounded(number, digits=3):
    return float(f"{number:.{digits}g}")


def show_number(number, digits=3):
    return f"{rounded(number, digits):,.9g}"


def show_time(seconds):
    units = ("s", 1), ("ms", 1e-3), ("µs", 1e-6)
    unit, size = next((each for each in units if rounded(seconds) >= each[1]), ("ns", 1e-9))
    return f"{show_number(seconds / size)} {unit}"


@dataclass
class Row:
    """Times are rounded as they are shown, so that a ratio is their quotient."""

    label: str
    times: dict[str, float]  # by column, ours first
    rivals: list[str]

    def __post_init__(self):
        self.times = {column: rounded(seconds) for column, seconds in self.times.items()}

    @property
    def best_rival(self):
        return min(self.times.keys() & self.rivals, key=lambda name: (self.times[name], name))

    def ratio(self, column=None):
        return self.times[self.best_rival] / self.times[column or next(iter(self.times))]

    def show_ratio(self, column=None):
        ratio = self.ratio(column)
        return show_number(ratio, 3 if ratio >= 100 else 2)


def markdown(header, lines):
    text = [f"| {' | '.join(map(str, line))} |" for line in (header, *lines)]
    return "\n".join([text[0], "|---" + "|--:" * (len(header) - 1) + "|", *text[1:]])


def comparison(columns, rows):
    """The best time of each row is bold, whoever has it."""

    def cell(row, column):
        if column not in row.times:
            return ""
        text = show_time(row.times[column])
        return f"**{text}**" if row.times[column] == min(row.times.values()) else text

    lines = [[row.label, *(cell(row, each) for each in columns), row.show_ratio()] for row in rows]
    return markdown(["Work", *columns, "Times as fast"], lines)


def headline(choices, rows_by_table):
    lines = []
    for table, label, column, words in choices:
        (row,) = (each for each in rows_by_table[table] if each.label == label)
        rival = f"{row.best_rival}: {show_time(row.times[row.best_rival])}"
        lines.append([words or label, show_time(row.times[column]), rival, row.show_ratio(column)])
    return markdown(["Work", "rpcfast", "Beside", "Times as fast"], lines)


def large_groups(figures_by_size):
    header = "Workers", "Start", "All to all", "Shutdown", "Memory", "Descriptors", "Threads"
    lines = [
        [
            size,
            *(show_time(each[stage]) for stage in ("start", "talk", "end")),
            f"{each['memory'] / 2**20:.0f} MB",
            *(f"{each[count]:.0f}" for count in ("fd", "task")),
        ]
        for size, each in figures_by_size.items()
    ]
    return markdown(header, lines)


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    software = [
        f"Linux {'.'.join(platform.release().split('.')[:2])}",
        f"Python {platform.python_version()}",
        f"libzmq {zmq.zmq_version()}",
        *(f"{name} {version(name)}" for name in ("pyzmq", "rpyc", "torch")),
    ]
    processor = model[1] if model else platform.machine()
    return f"- {cores} cores of {processor}, {memory:.0f} GiB\n- {', '.join(software)}"


def draw(groups, path):
    """One bar for each row, from 1 to its ratio. `groups` are lists of rows by title."""
    import matplotlib  # not before now, since each measurement is forked from this process
    from matplotlib.figure import Figure

    sizes = [len(rows) for rows in groups.values()]
    ratios = [row.ratio() for rows in groups.values() for row in rows]
    figure = Figure(figsize=(8, 1.2 + 0.26 * sum(sizes)), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, height_ratios=sizes, squeeze=False)[:, 0]
    for axes, (title, rows) in zip(panels, groups.items(), strict=True):
        for place, row in enumerate(rows):
            ratio = row.ratio()
            axes.barh(place, ratio - 1, 0.7, left=1, color="#2b6cb0" if ratio >= 1 else "#dd6b20")
            rival = f" ({row.best_rival})" if len(row.rivals) > 1 else ""
            axes.text(max(ratio, 1) * 1.06, place, row.show_ratio() + rival, va="center", size=9)
        axes.set_yticks(range(len(rows)), [row.label.replace("`", "") for row in rows], size=9)
        axes.set(xscale="log", ylim=(len(rows) - 0.4, -0.6))
        axes.set_xlim(min(0.8, min(ratios) * 0.9), max(ratios) * 3)
        axes.set_title(title, loc="left", size=11)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)
    panels[-1].set_xlabel("Times as fast. Left of the line, the other wins.")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rpcfast"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def fill(text, blocks):
    """Replace what stands between `<!-- bench:NAME -->` and `<!-- /bench:NAME -->`."""
    for name, block in blocks.items():
        opening, closing = f"<!-- bench:{name} -->", f"<!-- /bench:{name} -->"
        before, _, rest = text.partition(opening)
        _, found, after = rest.partition(closing)
        if not found:
            raise ValueError(f"The page has no block from {opening} to {closing}.")
        text = f"{before}{opening}\n\n{block}\n\n{closing}{after}"
    return text
