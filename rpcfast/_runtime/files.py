"""Files that exist only as descriptors."""

import os
import tempfile


def anonymous_file(name: str, size: int) -> int:
    """The descriptor of a new file of zeros, which has no path."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create(name)
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor
