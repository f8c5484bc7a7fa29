"""Times rpcfast beside its peers, and writes the figures in docs/performance.md and README.md.

It needs Linux and an idle machine. It fails if a ratio is well below its floor in tables.py.
"""

import argparse
import compileall
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

# Before numpy and torch are loaded.
os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
os.environ.setdefault("RPCFAST_SECRET", os.urandom(16).hex())

import large_groups
import libraries
import overhead
import pool_scenarios
import report
from tables import HEADLINE, MARGIN, TABLES
from timing import Clock, isolated

ROOT = Path(__file__).parents[1]
PAGE, README, CHART = "docs/performance.md", "README.md", "docs/speed.svg"
NAMES = [*(table.name for table in TABLES), "memory", "groups", "overhead"]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"only print these, of: {', '.join(NAMES)}")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="one short round with no gates, to try the benchmarks; it writes under build/bench",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(NAMES):
        parser.error(f"there is no table {min(unknown)!r}; choose from {', '.join(NAMES)}")
    return arguments


def measure(table, clock, rounds):
    """The table's rows, and a line for each that misses its gate.

    Contenders take turns, so that a slow minute of the machine is shared among them.
    """
    if table.needs_torch:
        libraries.load("rpcfast")
        libraries.load("torch")
    runs = {(part.scenario, each): [] for part in table.parts for each in part.contenders.values()}
    for _ in range(rounds):
        for (scenario, contender), figures in runs.items():
            figures.append(isolated(scenario, contender, clock))
    rows, failures = [], []
    for part in table.parts:
        for label, floor in part.floors.items():
            times = {
                column: statistics.median(each[label] for each in runs[part.scenario, contender])
                for column, contender in part.contenders.items()
            }
            rows.append(report.Row(label + part.suffix, times, table.rivals))
            gated = report.Row(label + part.suffix, times, part.floor_rivals or table.rivals)
            if gated.ratio() < floor * MARGIN:
                beside = f"{gated.show_ratio()} times as fast as {gated.best_rival}"
                failures.append(f"{gated.label}: {beside}, where the floor is {floor}")
    return rows, failures


def write(folder, blocks, rows):
    (folder / CHART).parent.mkdir(parents=True, exist_ok=True)
    headline = {"headline": report.headline(HEADLINE, rows)}
    for name, filling in (PAGE, blocks | {"machine": report.machine()}), (README, headline):
        text = report.fill((ROOT / name).read_text("utf-8"), filling)
        (folder / name).write_text(text, "utf-8")
    groups = {"Beside the best peer": rows["peers"], "Beside torch": rows["torch"]}
    report.draw(groups, folder / CHART)
    print(f"Wrote {PAGE}, {CHART} and {README} in {folder}")


def main():
    arguments, began = parse_arguments(), time.monotonic()
    quick, wanted = arguments.quick, arguments.tables or NAMES
    clock, rounds = (Clock(0.02, 1), 1) if quick else (Clock(0.2, 4), 3)
    compileall.compile_dir(ROOT / "rpcfast", quiet=1)  # as installing it would
    blocks, rows, failures = {}, {}, []

    def show(name, block):
        blocks[name] = block
        print(f"\n{name} (at {time.monotonic() - began:.0f} s)\n\n{block}\n", flush=True)

    # Those without torch come first, since each measurement is forked from this process.
    for table in sorted(TABLES, key=lambda table: table.needs_torch):
        if table.name in wanted:
            rows[table.name], missed = measure(table, clock, rounds)
            show(table.name, report.comparison(table.own + table.rivals, rows[table.name]))
            failures += missed
    if "memory" in wanted:
        peaks = [isolated(pool_scenarios.joblib_memory, each) for each in ("rpcfast", "loky")]
        line = ["Six joblib jobs on one 200 MB array", *(f"{peak / 1e6:.0f} MB" for peak in peaks)]
        show("memory", report.markdown(["Peak memory", "rpcfast", "loky"], [line]))
        failures += ["joblib: more memory than with loky"] * (peaks[0] > 1.1 * peaks[1])
    if "groups" in wanted:
        sizes = (2, 4) if quick else (4, 32, 200)
        figures = {size: isolated(large_groups.run_group, size) for size in sizes}
        show("groups", report.large_groups(figures))
    if "overhead" in wanted:
        block, passed = overhead.measure(quick)
        show("overhead", block)
        failures += [] if passed else ["overhead: see pytest's output above"]
    if not arguments.tables:
        write(ROOT / "build" / "bench" if quick else ROOT, blocks, rows)
    return "\n".join(["Below the gates:", *failures]) if failures and not quick else None


if __name__ == "__main__":
    # Killed measurements leave their sockets behind.
    with tempfile.TemporaryDirectory(dir="/tmp") as os.environ["TMPDIR"]:
        tempfile.tempdir = None
        sys.exit(main())
