"""A slow worker must not pass for a stuck one. The clock and the kernel's files are made up."""

import os
from types import SimpleNamespace

import pytest

from runner.core.process import silence


@pytest.mark.parametrize(
    ("each_look", "stuck"),
    [
        ({}, True),
        ({"waited": 0.1}, True),
        ({"faults": 100}, False),
        ({"read": 10**6}, False),
        ({"waited": 0.24}, False),
        ({"state": "T"}, False),
        ({"child": 0.2}, False),
        ({"child": 0.001}, True),
        ({"used": 25}, True),
    ],
    ids=["idle", "busy machine", "allocating", "reading", "starved", "stopped", "compiler", "idle child", "spinning"],
)
def test_only_a_worker_that_could_run_and_does_nothing_is_stuck(monkeypatch, each_look, stuck):
    looks = 0

    def read(_, name):
        faults, read, waited, used = (looks * each_look.get(key, 0) for key in ("faults", "read", "waited", "used"))
        return {
            "stat": f"1 (a) b) {each_look.get('state', 'R')} 0 0 0 0 0 0 {faults} 0 0 0 {used} 0",
            "io": f"rchar: {read} wchar: 0 syscr: 0 syscw: 0 read_bytes: 0",
            "schedstat": f"0 {int(waited * 1e9)} 0",
        }[name]

    monkeypatch.setattr(silence, "time", SimpleNamespace(monotonic=lambda: looks / 4))
    monkeypatch.setattr(silence.SilenceTimer, "_read", read)
    child = SimpleNamespace(cpu_times=lambda: (looks * each_look.get("child", 0), 0, 0, 0))
    monkeypatch.setattr("psutil.Process.children", lambda _, recursive: [child])
    still = silence.SilenceTimer(os.getpid())
    while (looks := looks + 1) <= 80:
        still.look()
    assert (still.seconds >= 10) is stuck
    assert still.computing is ("used" in each_look)
