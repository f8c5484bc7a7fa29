"""Keeps torch's per-thread settings apart on threads that run many callers' code.

One handler's `no_grad` would otherwise cut another's gradients without a word. Nothing here
imports torch: until someone has, there is nothing to keep apart.
"""

cimport cython

import sys


cdef extern from *:
    "static _Thread_local int thread_knows_torch;"
    bint thread_knows_torch

cdef dict modules = sys.modules
cdef object torch = None
cdef object is_grad_enabled, set_grad_enabled, is_inference_mode_enabled


cdef bint has_torch() except -1:
    global torch, is_grad_enabled, set_grad_enabled, is_inference_mode_enabled
    if torch is None and "torch" in modules:
        found = modules.get("torch")
        if hasattr(found, "inference_mode"):  # not yet, early in its import
            is_grad_enabled, set_grad_enabled = found.is_grad_enabled, found.set_grad_enabled
            is_inference_mode_enabled = found.is_inference_mode_enabled
            torch = found
    return torch is not None


cdef int reset_for_handler() except -1:
    global thread_knows_torch
    if not has_torch():
        return 0
    if not thread_knows_torch:
        # Until it is told, a new thread multiplies matrices on every core, whatever the user set.
        thread_knows_torch = True
        torch.init_num_threads()
    if not is_grad_enabled():
        set_grad_enabled(True)
    return 0


cpdef bint is_recording() except -1:
    """Whether torch would record gradients on this thread."""
    return not has_torch() or is_grad_enabled()


cpdef object set_recording(bint wanted):
    if has_torch() and <bint>is_grad_enabled() != wanted:
        set_grad_enabled(wanted)


@cython.final
cdef class Modes:
    """The grad mode and the inference mode of one piece of work. They begin as this thread's."""

    def __cinit__(self):
        self.read()

    cdef int read(self) except -1:
        self.records = is_recording()
        self.infers = torch is not None and is_inference_mode_enabled()
        return 0

    def run(self, function, *args):
        """Call the function in these modes, and remember those in which it ends."""
        # Only a `with` can set the inference mode. So a coroutine that waits inside its own leaves
        # the thread in that mode, and the next one overrides it here.
        if has_torch() and <bint>is_inference_mode_enabled() != self.infers:
            with torch.inference_mode(self.infers):
                return self.call(function, args)
        return self.call(function, args)

    cdef object call(self, function, tuple args):
        cdef bint outer = is_recording()
        set_recording(self.records)
        try:
            return function(*args)
        finally:
            self.read()
            set_recording(outer)

    cdef object run_isolated(self, function):
        """`run` for work that goes on elsewhere, like a generator that yields inside a `with`.

        This thread is left as it was found, in its inference mode and its autocast too.
        """
        if not has_torch():
            try:
                return function()
            finally:
                self.read()
        with torch.inference_mode(self.infers):
            outer = swap_autocast(self.autocasts)
            base = shift_autocast_depth(self.autocast_depth) - self.autocast_depth
            try:
                return self.call(function, ())
            finally:
                self.autocasts = swap_autocast(outer)
                self.autocast_depth = shift_autocast_depth(0) - base
                if self.autocast_depth:
                    shift_autocast_depth(-self.autocast_depth)
                    torch.clear_autocast_cache()


cdef list swap_autocast(list wanted):
    """Each is a list of (device, dtype) for the devices on which autocast is on."""
    cdef list found = []
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            found.append((device, torch.get_autocast_dtype(device)))
            torch.set_autocast_enabled(device, False)
    for device, dtype in wanted or ():
        torch.set_autocast_enabled(device, True)
        torch.set_autocast_dtype(device, dtype)
    return found


cdef int shift_autocast_depth(int change) except? -1:
    """torch counts this thread's open autocasts, to know when its cast weights are stale."""
    for _ in range(max(change, 0) + 1):
        torch.autocast_increment_nesting()
    for _ in range(max(-change, 0)):
        torch.autocast_decrement_nesting()
    return torch.autocast_decrement_nesting()


cdef object run_apart(object function):
    """Call a function in the default modes, on a thread that is in the middle of other work."""
    cdef Modes modes = Modes.__new__(Modes)
    modes.records, modes.infers = True, False
    return modes.run_isolated(function)


@cython.final
cdef class InModes:
    """A coroutine, each of whose steps runs in the modes that the one before it left."""

    cdef object coroutine
    cdef object run

    def __init__(self, coroutine, Modes modes not None):
        self.coroutine, self.run = coroutine, modes.run

    def send(self, value):
        return self.run(self.coroutine.send, value)

    def throw(self, *error):
        return self.run(self.coroutine.throw, *error)

    def close(self):
        return self.run(self.coroutine.close)

    def __await__(self):
        return self.coroutine.__await__()  # as a part of another task, it is in that one's modes

    def __getattr__(self, name):
        return getattr(self.coroutine, name)
