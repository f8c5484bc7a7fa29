"""Shares this process's cores among the numerical libraries of its children."""

import os

from rpcfast._runtime.cgroup import usable_cores

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


def chosen_limits() -> dict[str, str]:
    """Those that the user has set here."""
    return {name: os.environ[name] for name in _THREAD_VARIABLES if os.environ.get(name)}


def environment_for(processes: int) -> dict[str, str]:
    """This process's environment, with a share of the cores for each numerical library."""
    environment = dict(os.environ)
    # The other libraries fall back on this variable, so setting theirs would override the user.
    if not environment.get("OMP_NUM_THREADS"):
        threads = str(max(1, usable_cores() // processes))
        environment |= {name: environment.get(name) or threads for name in _THREAD_VARIABLES}
    return environment
