"""One profile of scopes, operators and calls, across workers."""

from rpcfast._core import record_function
from rpcfast.profiler._group import profile_group
from rpcfast.profiler._profile import profile

__all__ = ["profile", "profile_group", "record_function"]
