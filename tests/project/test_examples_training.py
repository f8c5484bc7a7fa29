import re
from pathlib import Path

import pytest

pytest.importorskip("torch")

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(launch, name):
    output = launch.script(EXAMPLES / name).finish(seconds=90)
    assert "Traceback" not in output
    first, last = map(float, re.search(r"([\d.]+) -> ([\d.]+)", output).groups())
    return output, first, last


def test_the_parameter_server_batches_and_learns(launch):
    output, first, last = run(launch, "parameter_server.py")
    assert "60 updates from 120 gradients" in output
    assert last < first / 1000


def test_the_split_model_learns_as_one_process_does(launch):
    output, first, last = run(launch, "split_model.py")
    assert float(re.search(r"one process: ([\d.]+)", output)[1]) < 1e-5
    assert last < first / 4


def test_the_learner_outlives_an_actor(launch):
    output, first, last = run(launch, "actor_learner.py")
    assert re.search(r"lost worker1 after \d+ updates; 1 left", output)
    assert first < 0.5 < 0.9 < last
