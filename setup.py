"""Builds every .pyx under rpcfast/ as its own extension. Metadata is in pyproject.toml."""

import os
import runpy
import sys
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

# Cython's own support code, which each extension would otherwise repeat.
SHARED = "rpcfast._runtime._cython_support"
# Mismatched pointers are errors from gcc 14 on, and older compilers should catch them too.
FLAGS = [] if "CFLAGS" in os.environ else ["-O2", "-g0", "-Werror=incompatible-pointer-types"]
# Some Pythons ask for link-time optimization, which doubles the time and has one file to work on.
FLAGS.append("-fno-lto")
JOBS = os.cpu_count() or 1
# Named, or pip would compile everything again in a fresh folder for each editable install.
BUILT = f"build/lib.{sysconfig.get_config_var('SOABI')}"
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
DIRECTIVES = {
    "language_level": 3,
    "auto_pickle": False,
    "cdivision": True,
    "freethreading_compatible": True,
}

sources = {
    ".".join(path.with_suffix("").parts): [str(path)]
    for path in sorted(Path("rpcfast").rglob("*.pyx"))
}
sources[SHARED] = []

# Where Cython's processes are spawned, each of them imports this file.
if __name__ == "__main__":
    if FREE_THREADED and sys.version_info < (3, 14):
        raise SystemExit("On free-threaded Python, rpcfast needs 3.14 or later.")
    extensions = cythonize(
        [Extension(name, files, extra_compile_args=FLAGS) for name, files in sources.items()],
        build_dir="build/cython",
        compiler_directives=DIRECTIVES,
        shared_utility_qualified_name=SHARED,
        nthreads=JOBS,
    )
    if FREE_THREADED:
        add_lock = runpy.run_path("build_support/runtime_lock.py")["add_lock"]
        for extension in extensions:
            if extension.name != SHARED:
                add_lock(extension)
    setup(
        ext_modules=extensions,
        options={
            "build": {"build_lib": BUILT},
            "build_ext": {"build_lib": BUILT, "parallel": JOBS},
        },
    )
