"""A queue of calls for the control thread.

Posting takes no lock and runs no Python code, so it is safe in a finalizer and in the event loop.
"""

from posix.unistd cimport close, read, write

import os
from collections import deque


cdef class Mailbox:
    def __init__(self):
        self.letters = deque()
        self.reading, self.writing = os.pipe()
        os.set_blocking(self.reading, False)

    cpdef int post(self, object function, tuple args) except -1:
        if self.writing < 0:
            return 0
        self.letters.append((function, args))
        if not self.rung and self.writing >= 0:
            self.rung = True
            write(self.writing, b"!", 1)
        return 0

    def fileno(self):
        return self.reading

    def take_all(self):
        cdef char byte
        if self.rung:
            read(self.reading, &byte, 1)
            self.rung = False
        return [self.letters.popleft() for _ in range(len(self.letters))]

    def close(self):
        if self.writing >= 0:
            close(self.reading)
            close(self.writing)
            self.reading = self.writing = -1
            self.letters.clear()
