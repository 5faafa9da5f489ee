"""A call that outlasts its limit ends, whatever it catches and on whichever thread it runs."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from horizonlm_base.watchdog import CallTimeout, call_within


def sleeps_and_swallows():
    while True:
        try:  # noqa: SIM105
            time.sleep(999)
        except:  # noqa: E722
            pass


def swallows_at_two_levels():
    while True:
        try:
            while True:
                try:
                    while True:
                        pass
                except BaseException:
                    continue
        except BaseException:
            continue


def swallows_in_a_helper():
    errors = []
    while True:
        try:
            sleeps_and_swallows()
        except BaseException as error:
            errors.append(error)


def tries_again_by_recursion():
    try:
        time.sleep(999)
    except BaseException:
        tries_again_by_recursion()


def falls_back_on_a_default():
    try:
        time.sleep(999)
    except BaseException:
        return 0


@pytest.mark.parametrize(
    "function",
    [
        sleeps_and_swallows,
        swallows_at_two_levels,
        swallows_in_a_helper,
        tries_again_by_recursion,
        falls_back_on_a_default,
    ],
)
def test_catching_everything_does_not_outlast_the_limit(function):
    tracer = sys.gettrace()
    with pytest.raises(CallTimeout):
        call_within(0.02, function)
    assert sys.gettrace() is tracer


def test_an_interrupted_call_cleans_up():
    lock, cleaned = threading.Lock(), []

    def hangs():
        try:
            with lock:
                time.sleep(999)
        finally:
            cleaned.append(True)

    with pytest.raises(CallTimeout):
        call_within(0.2, hangs)
    assert (lock.locked(), cleaned) == (False, [True])


def test_limits_lie_within_each_other():
    def goes_on(seconds):
        try:
            call_within(seconds, sleeps_and_swallows)
        except CallTimeout:
            return "went on"

    assert call_within(999, lambda: goes_on(0.02)) == "went on"
    with pytest.raises(CallTimeout):
        call_within(0.02, lambda: goes_on(999))


def test_a_library_can_still_set_an_alarm():
    assert call_within(999, lambda: signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))) is not None


def test_outside_the_main_thread_there_is_a_limit_too():
    release = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(call_within, 999, lambda: 3).result() == 3
        assert isinstance(pool.submit(call_within, 999, lambda: 1 / 0).exception(), ZeroDivisionError)
        assert isinstance(pool.submit(call_within, 0.02, release.wait).exception(), CallTimeout)
    release.set()
