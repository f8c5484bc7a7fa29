"""Builds every .pyx under rpcfast/ as its own extension. Metadata is in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        extra_compile_args=["-O2", "-g0"] if "CFLAGS" not in os.environ else [],
    )
    for source in sorted(Path("rpcfast").rglob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "auto_pickle": False, "cdivision": True},
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
