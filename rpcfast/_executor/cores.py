"""How many cores this process may use, and how its children share them."""

import math
import os

from rpcfast._runtime import cgroup

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


def usable_cores() -> int:
    """The least of the machine's cores, this process's affinity, and its cgroup's quota."""
    return max(1, math.ceil(min(cgroup.usable_cores(), cgroup.cpu_quota())))


def environment_for(processes: int) -> dict[str, str]:
    """This process's environment, with a share of the cores for each numerical library."""
    environment = dict(os.environ)
    # The other libraries fall back on this variable, so setting theirs would override the user.
    if not environment.get("OMP_NUM_THREADS"):
        threads = str(max(1, usable_cores() // processes))
        environment |= {name: environment.get(name) or threads for name in _THREAD_VARIABLES}
    return environment
