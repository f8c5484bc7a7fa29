"""Copies each error that rpcfast logs, in any process, to a file that the test run reads."""

import logging
import os
import sys

VARIABLE = "TEST_ERROR_LOG"
END = b"\0"


def install():
    """A record factory, unlike a handler, leaves what the process prints as it was."""
    path, make_record = os.environ.get(VARIABLE), logging.getLogRecordFactory()
    formatter = logging.Formatter("process %(process)d: %(message)s")

    def make_and_copy(*args, **kwargs):
        record = make_record(*args, **kwargs)
        if (record.name or "").partition(".")[0] == "rpcfast" and record.levelno >= logging.ERROR:
            try:
                with open(path, "ab", buffering=0) as file:
                    file.write(formatter.format(record).encode(errors="replace") + END)
            except OSError as error:  # a test may have used up the descriptors
                print(f"Could not copy a logged error: {error}", file=sys.stderr)
        return record

    if path:
        logging.setLogRecordFactory(make_and_copy)


class Reader:
    def __init__(self, path):
        self._path, self._offset = path, 0

    def new_errors(self):
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            *whole, unfinished = file.read().split(END)
            self._offset = file.tell() - len(unfinished)
        return [each.decode() for each in whole]
