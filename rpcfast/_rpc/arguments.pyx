"""Checks of what users pass to a call."""

from libc.math cimport INFINITY

import numbers


cpdef double seconds_from(timeout, double default) except -1:
    """A call's timeout as a positive number: -1 is the default, and 0 is infinity."""
    if type(timeout) is not float and type(timeout) is not int:
        if not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    cdef double seconds = timeout
    if seconds == -1:
        seconds = default
    if not seconds >= 0:
        raise ValueError(f"timeout must be positive, 0 for none or -1 for the default: {timeout}")
    return seconds or INFINITY


cdef tuple as_arguments(args):
    if args is None:
        return ()
    if not isinstance(args, (tuple, list)):
        raise TypeError(
            f"args must be a tuple or a list, not {type(args).__name__}. "
            "For one argument, write args=(value,)."
        )
    return tuple(args)


cdef dict as_keywords(kwargs):
    if not hasattr(kwargs, "keys"):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    return dict(kwargs)
