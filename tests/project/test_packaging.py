"""The sdist builds a wheel, and the wheel works away from the checkout."""

import shutil
import sys
import zipfile

import pytest
from support import TESTS

pytest.importorskip("Cython")


@pytest.mark.unsanitized
@pytest.mark.timeout(900)
def test_sdist_to_wheel_to_a_call(launch, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(TESTS.parent / "rpcfast", source / "rpcfast")
    for built in list(source.rglob("*.so")):
        built.unlink()
    for name in "setup.py", "pyproject.toml", "MANIFEST.in", "README.md":
        shutil.copy(TESTS.parent / name, source)

    def build(kind, folder):
        program = (
            f"import os; os.chdir({str(folder)!r}); "
            f"from setuptools import build_meta; build_meta.build_{kind}({str(tmp_path)!r})"
        )
        env = {"PYTHONPATH": None, "CFLAGS": "-O0 -g0"}
        launch.command(sys.executable, "-c", program, env=env).finish(seconds=800)

    build("sdist", source)
    shutil.unpack_archive(next(tmp_path.glob("*.tar.gz")), tmp_path / "unpacked")
    build("wheel", next((tmp_path / "unpacked").iterdir()))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        shipped = set(wheel.namelist())
    assert {"rpcfast/py.typed", "rpcfast/_core.pxd", "rpcfast/_core.pyi"} <= shipped

    program = """
        import rpcfast as rpc
        with rpc.LocalCluster(1):
            print(rpc.rpc_sync(1, lambda: rpc.__file__))
    """
    output = launch.script(program, env={"PYTHONPATH": tmp_path / "site"}).finish()
    assert output.strip() == str(tmp_path / "site" / "rpcfast" / "__init__.py")
