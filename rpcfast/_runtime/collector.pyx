"""Keeps the finalizers of cyclic garbage off a thread that must never block.

Python collects on whichever thread allocates, and has no switch for one thread. So when a
collection starts on that thread, a callback holds every object that it will look at. It then finds
no garbage, and is repeated on another thread. The collector's settings are never touched.

The callback runs in every collection. It is compiled, since Python code there would lose a Ctrl-C.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident

from rpcfast._runtime.lock cimport FREE_THREADED

import _thread
import gc


@cython.final
cdef class NoCollection:
    """A context manager, for the thread that enters it."""

    cdef unsigned long thread
    cdef list held

    def __enter__(self):
        self.thread, self.held = PyThread_get_thread_ident(), []
        gc.callbacks.append(self)

    def __exit__(self, *error):
        if self in gc.callbacks:
            gc.callbacks.remove(self)

    def __call__(self, str phase, dict info):
        if self.thread != <unsigned long>PyThread_get_thread_ident():
            return
        cdef int oldest = info["generation"]
        if phase == "start":
            # Tuples have no finalizers, and one that is being built must have no second owner.
            self.held = [
                each
                for generation in ((None,) if FREE_THREADED else range(oldest + 1))
                for each in gc.get_objects(generation)
                if type(each) is not tuple
            ]
            return
        self.held.clear()  # it holds itself too
        try:
            # What was held has grown a generation older. A full collection is too dear to add.
            _thread.start_new_thread(gc.collect, (max(oldest, 1),))
        except RuntimeError:  # no thread is to be had, and a later collection finds the garbage
            pass
