"""Runs the pytest benchmarks in this folder, and tabulates the cost of observation."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from report import markdown, show_time

_WAYS = {
    "decorated": "Decorator",
    "block": "`with` block",
    "dispatched": "Through `ops`",
    "cython": "Mark in Cython",
}
_STATES = {
    "idle": "No observer",
    "ten_disabled": "Ten disabled observers",
    "sampled": "One Python observer, sampled at 0.1%",
    "always_on": "One Python observer, always on",
    "inputs_outputs": "The same, with inputs and outputs",
    "profiled": "`profile()`",
    "aggregated": "`profile(aggregate=True)`",
}
_OTHERS = {
    "test_bare": "The one-line function by itself",
    "test_torch[idle]": "The block in torch's `record_function`, idle",
    "test_torch[profiled]": "The same, under torch's profiler",
    "test_opentelemetry[0.001]": "The block as an OpenTelemetry span, sampled at 0.1%",
    "test_opentelemetry[1]": "The same, always on",
}


def measure(quick):
    """The tables, and whether every test passed."""
    from test_overhead import LOOPS  # and with it pytest, which forked measurements do without

    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "benchmarks.json")
        command = [sys.executable, "-m", "pytest", "-q", Path(__file__).parent]
        command += ["--benchmark-quiet", f"--benchmark-json={output}"]
        status = subprocess.run(command + ["--benchmark-only"] * quick).returncode
        results = json.loads(output.read_text())["benchmarks"]
    best = {each["name"]: each["stats"]["min"] for each in results}
    operators = [
        [words, *(show_time(best[f"test_operator[{way}-{state}]"] / LOOPS) for way in _WAYS)]
        for state, words in _STATES.items()
    ]
    others = [[words, show_time(best[name] / LOOPS)] for name, words in _OTHERS.items()]
    others += [
        [info["label"], show_time(best[each["name"]] / info["count"])]
        for each in results
        if "label" in (info := each["extra_info"])
    ]
    tables = markdown(["State", *_WAYS.values()], operators), markdown(["Work", "Time"], others)
    return "\n\n".join(tables), status == 0
