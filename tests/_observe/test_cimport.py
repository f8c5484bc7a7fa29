import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rpcfast
from rpcfast.profiler import profile, record_function


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    pytest.importorskip("Cython")
    folder = tmp_path_factory.mktemp("extension")
    shutil.copy(Path(__file__).with_name("cimport_example.pyx"), folder)
    env = {**os.environ, "PYTHONPATH": str(Path(rpcfast.__file__).parents[1]), "CFLAGS": "-O0"}
    command = [sys.executable, "-m", "Cython.Build.Cythonize", "-3", "-i", "cimport_example.pyx"]
    subprocess.run(command, cwd=folder, env=env, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("cimport_example")


def test_marks_from_cython_reach_a_profile(extension):
    extension.repeat(5)
    with profile(torch_ops=False) as prof, record_function("outer"):
        extension.repeat(2)
        extension.double(1)
    children = [(each.name, each.overload_name) for each in prof.events()[0].cpu_children]
    assert children == [("ext::step", ""), ("ext::step", ""), ("ext::double", "long")]


def test_c_functions_observe_and_are_not_observed(extension):
    with extension.observe(1.0), record_function("not an operator"):
        assert (extension.double(4), extension.double(5)) == (8, 10)
    extension.double(6)
    assert extension.log == [
        ("ext::double", "long", (4,), (8,), 1),
        ("ext::double", "long", (5,), (10,), 2),
    ]
    with pytest.raises(ValueError, match="sampling_prob"):
        extension.observe(2.0)
