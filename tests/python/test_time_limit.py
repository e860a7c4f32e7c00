import threading

import pytest

from tightkv._time_limit import TimeLimit


def test_results_and_errors_pass_through():
    limit = TimeLimit(60)
    with pytest.raises(ZeroDivisionError):
        limit.run(lambda: 1 / 0)
    assert limit.run(lambda: 7) == 7


def test_stalled_work_is_given_up_on_and_no_more_starts_meanwhile():
    limit, over, started = TimeLimit(0.01), threading.Event(), threading.Event()
    try:
        for work in (over.wait, started.set):
            with pytest.raises(TimeoutError, match=r"within 0\.01 s"):
                limit.run(work)
    finally:
        over.set()
    assert not started.is_set()
