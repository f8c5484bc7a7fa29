"""The library's threads take nothing from whoever starts them."""

import contextvars

import pytest

from rpcfast._runtime.threads import OwnThread, OwnTimer


@pytest.mark.parametrize(
    "make", [lambda run: OwnThread("test", run), lambda run: OwnTimer("test", 0, run)]
)
def test_a_thread_begins_with_no_context_variable_set(make):
    seen = []

    def start():
        contextvars.ContextVar("call").set("the caller's")
        thread = make(lambda: seen.append(dict(contextvars.copy_context())))
        thread.start()
        thread.join()

    contextvars.Context().run(start)
    assert seen == [{}]
