"""When the wait for a worker ends, and with what. The clock and the worker's signs of life are made up."""

import math
from types import SimpleNamespace

import pytest

from runner.core.process import watchdog
from runner.core.process.protocol import Ending, Reply
from runner.core.process.watchdog import Patience, Watchdog
from runner.core.reasons.trouble import Trouble

FOR_EVER = math.inf


@pytest.fixture
def watch(monkeypatch):
    """Gives the second at which the watchdog gives up, or None if it waits until `ends`, and the reply."""

    def run(timeout, patience=None, stall=(0, 0), computing=False, ends=1000, messages=None):
        now, reply = 0, Reply(begun=True)
        silence = SimpleNamespace(seconds=0, stopped=0, computing=computing, look=bool, moved=bool)
        monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: now))
        monkeypatch.setattr(watchdog, "SilenceTimer", lambda pid: silence)
        monkeypatch.setattr("runner.core.process.cpu.seconds_kept_waiting", lambda pid: {})
        dog = Watchdog(0, timeout, patience)
        for now in range(1, ends):
            silence.seconds = now - stall[0] if stall[0] < now <= stall[1] else 0
            if now in (messages or {}):
                dog.hear(messages[now])
            if dog.gives_up(reply):
                return now, reply
        return None, reply

    return run


@pytest.mark.parametrize("computing", [False, True])
def test_a_slow_op_is_waited_for_and_its_stall_is_noted(watch, computing):
    when, reply = watch(300, Patience(31), stall=(2, 32), computing=computing, ends=40)
    assert (when, reply.longest_stall) == (None, 30)


@pytest.mark.parametrize(
    ("on_cpu", "computing", "when", "trouble"),
    [
        (False, False, 33, Trouble.HANG),
        (False, True, 33, Trouble.HANG),  # a process that waits for a GPU spins
        (True, False, 33, Trouble.HANG),
        (True, True, 301, Trouble.TIMEOUT),
    ],
)
def test_an_op_that_never_returns_hangs_unless_the_cpu_is_computing_it(watch, on_cpu, computing, when, trouble):
    found, reply = watch(300, Patience(31, on_cpu), stall=(2, FOR_EVER), computing=computing)
    assert (found, reply.trouble) == (when, trouble)


@pytest.mark.parametrize(("until", "when", "trouble"), [(14, 15, Trouble.TIMEOUT), (FOR_EVER, 33, Trouble.HANG)])
def test_a_short_timeout_does_not_make_a_slow_op_a_hang(watch, until, when, trouble):
    found, reply = watch(5, Patience(31), stall=(2, until))
    assert (found, reply.trouble) == (when, trouble)


@pytest.mark.parametrize(
    ("stall", "ends", "when", "ending"),
    [
        ((0, 0), 170, None, Ending.DIED),  # it finishes after the case's timeout, but within its own
        ((0, 0), 1000, 181, Ending.SKIPPED),
        ((85, FOR_EVER), 1000, 181, Ending.DIED),
    ],
    ids=["slow", "too slow", "hung"],
)
def test_a_step_gets_a_whole_timeout_and_running_out_of_it_is_no_pass(watch, stall, ends, when, ending):
    found, reply = watch(100, stall=stall, ends=ends, messages={80: {"step": "the second way"}})
    assert (found, reply.ending, "the second way" in reply.message) == (when, ending, bool(when))
