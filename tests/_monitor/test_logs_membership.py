"""Forwarded logs while workers come and go."""

from groups import Member, form, local_url
from support import eventually

KEEP = (
    "import logging, logging.handlers ;; kept = logging.handlers.BufferingHandler(100) ;; "
    "job = logging.getLogger('job') ;; job.addHandler(kept) ;; "
    "block = rpc.forward_logs() ;; bool(block.__enter__())"
)
KEPT = "[(record.worker, record.msg) for record in kept.buffer]"


def test_a_worker_that_joins_forwards_and_a_lost_subscriber_is_forgotten(launch):
    url = local_url()
    driver, late, doomed = (Member(launch) for _ in range(3))
    form([driver, doomed], url, elastic=True)
    driver(KEEP)
    late.join(url, "late").result()
    driver.sees("w0", "w1", "late")
    driver("rpc.rpc_sync('late', job.info, ('first call',))")
    doomed.kill()
    assert driver(f"block.__exit__(None, None, None) ;; {KEPT}") == [("late", "first call")]

    level = "import logging ;; int(logging.getLogger().level)"
    driver("bool(block.__enter__())")
    assert late(level) == 20
    driver.kill()
    eventually(lambda: late(level) == 30)
