"""The sdist builds a wheel, and the wheel works away from the checkout.

Compiling everything again would take long and show little, so most extensions are copied from the
checkout into the build's folder. With `--long`, none is.
"""

import os
import shutil
import sys
import sysconfig
import time
import zipfile

import pytest
from support import FREE_THREADED, TESTS

GENERATED_BY_MARKER = pytest.importorskip("Cython.Utils").GENERATED_BY_MARKER
ROOT = TESTS.parent
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
COMPILED_AGAIN = {"rpcfast/_rpc/peer", "rpcfast/_runtime/wait_all"}  # small, with cimports


def sources(root):
    paths = (root / "rpcfast").rglob("*")
    wanted = ".py", ".pyi", ".pyx", ".pxd", ".h", ".typed"
    return {str(path.relative_to(root)) for path in paths if path.suffix in wanted}


@pytest.mark.unsanitized
@pytest.mark.timeout(900)
def test_sdist_to_wheel_to_a_call(launch, tmp_path, long):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "rpcfast", source / "rpcfast", ignore=shutil.ignore_patterns("*.so"))
    shutil.copytree(ROOT / "build_support", source / "build_support")
    for name in "setup.py", "pyproject.toml", "MANIFEST.in", "README.md":
        shutil.copy(ROOT / name, source)

    def build(kind, folder):
        program = (
            f"import os; os.chdir({str(folder)!r}); "
            f"from setuptools import build_meta; build_meta.build_{kind}({str(tmp_path)!r})"
        )
        env = {"PYTHONPATH": None, "CFLAGS": "-O0 -g0"}
        return launch.command(sys.executable, "-c", program, env=env).finish(seconds=800)

    extensions = {name.removesuffix(".pyx") for name in sources(ROOT) if name.endswith(".pyx")}
    assert extensions > COMPILED_AGAIN

    def skip_most_of_the_build(folder):
        is_whole = long or FREE_THREADED  # that build edits the C, so it needs all of it
        for name in () if is_whole else extensions - COMPILED_AGAIN:
            built = folder / f"build/lib.{sysconfig.get_config_var('SOABI')}/{name}{SUFFIX}"
            translated = folder / f"build/cython/{name}.c"
            binary, marker = (ROOT / (name + SUFFIX)).read_bytes(), GENERATED_BY_MARKER.encode()
            for later, (path, content) in enumerate([(built, binary), (translated, marker)]):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                os.utime(path, (time.time() + 3600 - later,) * 2)

    skip_most_of_the_build(source)
    build("sdist", source)
    shutil.unpack_archive(next(tmp_path.glob("*.tar.gz")), tmp_path / "unpacked")
    unpacked = next((tmp_path / "unpacked").iterdir())
    assert sources(unpacked) == sources(ROOT)

    skip_most_of_the_build(unpacked)
    assert "building 'rpcfast._rpc.peer'" in build("wheel", unpacked)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        shipped = set(wheel.namelist())
    assert {name for name in sources(ROOT) if not name.endswith(".pyx")} <= shipped
    assert {name + SUFFIX for name in extensions} <= shipped

    program = """
        import rpcfast as rpc
        with rpc.LocalCluster(1):
            print(*rpc.futures.wait_all([rpc.rpc_async(1, lambda: rpc.__file__)]))
    """
    output = launch.script(program, env={"PYTHONPATH": tmp_path / "site"}).finish()
    assert output.strip() == str(tmp_path / "site" / "rpcfast" / "__init__.py")
