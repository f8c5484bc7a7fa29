"""Keeps torch's per-thread settings apart on threads that run many callers' code.

One handler's `no_grad` would otherwise cut another's gradients without a word. Nothing here
imports torch: until someone has, there is nothing to keep apart.

*Modes* are a plain value that can travel: None for torch's defaults, or (grad mode, inference mode,
autocast). *Autocast* is None when it is not in use, or (how many blocks are open, whether cast
weights are cached, (device, is on, dtype) for each device).
"""

cimport cython

import sys
import threading


cdef extern from *:
    "static _Thread_local int thread_knows_torch;"
    bint thread_knows_torch

cdef dict modules = sys.modules
cdef object torch = None
cdef object is_grad_enabled, set_grad_enabled, is_inference_mode_enabled
cdef object is_autocast_enabled, open_autocast, close_autocast
cdef tuple devices
cdef object here = threading.local()
cdef tuple DEFAULTS = (True, False, None)


cdef bint has_torch() except -1:
    global torch, is_grad_enabled, set_grad_enabled, is_inference_mode_enabled
    global is_autocast_enabled, open_autocast, close_autocast, devices
    if torch is None and "torch" in modules:
        found = modules.get("torch")
        if hasattr(found, "inference_mode"):  # not yet, early in its import
            is_grad_enabled, set_grad_enabled = found.is_grad_enabled, found.set_grad_enabled
            is_inference_mode_enabled = found.is_inference_mode_enabled
            is_autocast_enabled = found.is_autocast_enabled
            open_autocast = found.autocast_increment_nesting
            close_autocast = found.autocast_decrement_nesting
            devices = ("cpu", "mps" if sys.platform == "darwin" else "cuda")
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
    # An earlier handler may have left any mode on, as a generator does that waits in a `with`.
    if is_inference_mode_enabled():
        here.block = None  # freeing one restores what it found, so that must come first
        here.block = torch.inference_mode(False)
        here.block.__enter__()
    if is_autocast_enabled(devices[0]) or is_autocast_enabled(devices[1]):
        set_autocast(None)
    if not is_grad_enabled():
        set_grad_enabled(True)
    return 0


cdef bint is_recording() except -1:
    """Whether torch would record gradients on this thread."""
    return not has_torch() or is_grad_enabled()


cdef tuple present_autocast():
    open_autocast()
    cdef int depth = close_autocast()  # torch has no other way to read it
    if not depth and not is_autocast_enabled(devices[0]) and not is_autocast_enabled(devices[1]):
        return None
    settings = [
        (each, is_autocast_enabled(each), str(torch.get_autocast_dtype(each)).partition(".")[2])
        for each in devices
    ]
    return depth, torch.is_autocast_cache_enabled(), tuple(settings)


cdef int set_autocast(tuple wanted) except -1:
    off = ("cpu", False, "bfloat16"), (devices[1], False, "float16")
    depth, caches, settings = wanted or (0, True, off)
    for device, is_on, dtype in settings:
        if device in devices:
            torch.set_autocast_enabled(device, is_on)
            torch.set_autocast_dtype(device, getattr(torch, dtype))
    torch.set_autocast_cache_enabled(caches)
    while open_autocast() <= depth:
        pass
    while close_autocast() > depth:
        pass
    torch.clear_autocast_cache()  # the next to run may cast to another type, or follow a step
    return 0


cdef tuple present_modes():
    if not has_torch():
        return None
    cdef bint records = is_grad_enabled(), infers = is_inference_mode_enabled()
    autocast = present_autocast()
    return None if records and not infers and autocast is None else (records, infers, autocast)


cdef int switch_modes(tuple present, tuple wanted) except -1:
    """All but the inference mode, which only a `with` can set."""
    present, wanted = present or DEFAULTS, wanted or DEFAULTS
    set_grad_enabled(wanted[0])
    return set_autocast(wanted[2]) if wanted[2] != present[2] else 0


cdef tuple enter_modes(tuple wanted, bint is_isolated):
    """Put this thread in these modes, and return what `leave_modes` takes.

    Unless `is_isolated`, a coroutine that waits inside its own `inference_mode` leaves the thread
    in that mode, and the next one overrides it. That spares each step a `with`.
    """
    cdef tuple outer = present_modes()
    if torch is None or (outer is None and wanted is None and not is_isolated):
        return None
    block, infers = None, (wanted or DEFAULTS)[1]
    if is_isolated or infers != (outer or DEFAULTS)[1]:
        block = torch.inference_mode(infers)
        block.__enter__()
    switch_modes(outer, wanted)
    return outer, block


cdef tuple enter_callers_modes(tuple modes):
    if modes is not None and modes[2] is not None:
        # Threads share torch's cache of cast weights, and their callers' modes may differ.
        modes = modes[0], modes[1], (modes[2][0], False, modes[2][2])
    return enter_modes(modes, False)


cdef tuple leave_modes(tuple entered):
    """Return the modes that the work had come to."""
    cdef tuple reached = present_modes()
    if reached is None and entered is None:
        return None
    outer, block = entered or (None, None)
    switch_modes(reached, outer)
    if block is not None:
        block.__exit__(None, None, None)
    return reached


@cython.final
cdef class Modes:
    """The modes of one piece of work. They begin as this thread's."""

    def __cinit__(self):
        self.value = present_modes()

    def run(self, function, *args):
        """Call the function in these modes, and remember those in which it ends."""
        return self.call(function, args, False)

    cdef object run_isolated(self, function):
        """`run` for work that goes on elsewhere, like a generator that yields inside a `with`."""
        return self.call(function, (), True)

    cdef object call(self, function, tuple args, bint is_isolated):
        cdef tuple entered = enter_modes(self.value, is_isolated)
        try:
            return function(*args)
        finally:
            self.value = leave_modes(entered)


cdef object run_apart(object function):
    """Call a function in the default modes, on a thread that is in the middle of other work."""
    cdef Modes modes = Modes.__new__(Modes)
    modes.value = None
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
