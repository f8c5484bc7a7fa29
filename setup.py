"""Builds every .pyx under rpcfast/ as its own extension. Metadata is in pyproject.toml.

One process for each core translates and compiles an extension at a time, largest first. Results
are kept in build/extensions, since pip builds an editable install in a fresh folder each time.
"""

import gc
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import Cython
from Cython.Build import cythonize
from Cython.Build.Dependencies import create_dependency_tree
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CACHE = Path("build", "extensions")
DIRECTIVES = {"language_level": 3, "auto_pickle": False, "cdivision": True}
# Cython's own support code, which each extension would otherwise repeat.
SHARED = "rpcfast._runtime._cython_support"
# Each operator, or each small call, runs through these: -O2 gains it 7%.
HOTTEST = re.compile(
    r"rpcfast\.(_core|_observe\.(observer|record)|_runtime\.(future|thread_pool)|_wire\.ring"
    r"|_rpc\.(call|caller|packing|request)|_serialize\.short_values|_transport\.(link|sequencer))"
)
# Time in these goes to the kernel or to a user's function. -O0 builds twice as fast.
COOLEST = re.compile(
    r"rpcfast\.(_pools\..*|_worker\..*|_rpc\.batches|_runtime\.collector"
    r"|_transport\.(authenticator|chunks|copying|mailbox|placement|segments|sharing))"
)
STRICT = "-Werror=incompatible-pointer-types"  # as in gcc 14, so that older ones catch it too
# Together these cut gcc's time by over a third, and a small call takes no longer.
GCC_FLAGS = [
    '-DCYTHON_SMALL_CODE=__attribute__((cold,optimize("O0")))',  # what runs once, at import
    "--param=ggc-min-heapsize=400000",  # KB that gcc may use before it collects garbage
    "-fno-dse",
    "-fno-expensive-optimizations",
    "-fno-gcse",
    "-fno-plt",
    "-fno-rerun-cse-after-loop",
    "-fno-schedule-insns2",
    "-fno-tree-dse",
    "-fno-tree-loop-optimize",
    "-fno-tree-pta",
    "-fno-tree-reassoc",
    "-fno-tree-slsr",
    "-fno-tree-vectorize",
    "-fno-tree-vrp",
]


def is_gcc(compiler: list[str]) -> bool:
    macros = subprocess.run([*compiler, "-dM", "-E", "-"], input=b"", capture_output=True).stdout
    return b"__GNUC__" in macros and b"__clang__" not in macros and b"__INTEL" not in macros


def size_of(extension: Extension) -> float:
    return sum(map(os.path.getsize, extension.sources)) or float("inf")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Build(build_ext):
    def build_extensions(self) -> None:
        if stale := sorted(self.find_stale(), key=size_of, reverse=True):
            self.gcc_flags = GCC_FLAGS if is_gcc(self.compiler.compiler_so) else []
            self.build_in_parallel(stale)
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(self.cached(extension), target)

    def cached(self, extension: Extension) -> Path:
        return CACHE / self.get_ext_filename(extension.name)

    def find_stale(self) -> list[Extension]:
        settings = repr([Cython.__version__, self.compiler.compiler_so, self.compiler.linker_so])
        stamp = CACHE / f"settings.{sysconfig.get_config_var('SOABI')}"
        if self.force or not stamp.exists() or stamp.read_text() != settings:
            CACHE.mkdir(parents=True, exist_ok=True)
            stamp.write_text(settings)
        tree = create_dependency_tree(quiet=True)

        def is_stale(extension: Extension) -> bool:
            inputs = [path for each in extension.sources for path in tree.all_dependencies(each)]
            newest = max(map(os.path.getmtime, [*inputs, stamp, "setup.py"]))
            built = self.cached(extension)
            return not built.exists() or built.stat().st_mtime <= newest

        return list(filter(is_stale, self.extensions))

    def build_in_parallel(self, stale: list[Extension]) -> None:
        """Not in a pool: pip runs this file as no module, so its functions cannot be pickled."""
        fork = multiprocessing.get_context("fork")
        started = fork.Value("i", 0)

        def work() -> None:
            gc.disable()  # it would take half of Cython's time; once for each module will do
            try:
                while True:
                    with started.get_lock():
                        number = started.value = started.value + 1
                    if number > len(stale):
                        return
                    print(f"[{number}/{len(stale)}] {stale[number - 1].name}", flush=True)
                    self.build_one(stale[number - 1])
                    gc.collect(0)
            finally:
                started.value = len(stale)  # after an error, the others start no more

        jobs = [fork.Process(target=work) for _ in range(min(self.parallel or cores(), len(stale)))]
        for job in jobs:
            job.start()
        for job in jobs:
            job.join()
        if any(job.exitcode for job in jobs):
            raise CompileError("An extension did not build. The cause is above.")

    def build_one(self, source: Extension) -> None:
        """In a forked process, since Cython translates one module at a time."""
        (extension,) = cythonize(
            [source],
            build_dir="build/cython",
            compiler_directives=DIRECTIVES,
            shared_utility_qualified_name=SHARED,
            force=True,
            quiet=True,
        )
        level = 2 if HOTTEST.fullmatch(source.name) else 0 if COOLEST.fullmatch(source.name) else 1
        flags = [f"-O{level}", "-g0", STRICT]
        self.compiler.force = True
        objects = self.compiler.compile(
            extension.sources,
            self.build_temp,
            include_dirs=extension.include_dirs,
            extra_postargs=[] if "CFLAGS" in os.environ else flags + self.gcc_flags,
        )
        # Renamed into place, so that an interrupted build leaves nothing that looks finished.
        draft = self.cached(extension).with_suffix(".draft")
        self.compiler.link_shared_object(objects, str(draft))
        draft.replace(self.cached(extension))


sources = sorted(Path("rpcfast").rglob("*.pyx"))
extensions = [Extension(".".join(each.with_suffix("").parts), [str(each)]) for each in sources]
setup(ext_modules=[*extensions, Extension(SHARED, [])], cmdclass={"build_ext": Build})
