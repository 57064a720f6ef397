"""A busy host causes no timeout, and a container gets no more threads than it has cores."""

import os
import sys

import pytest

from runner.core.process import cpu


def rounds_until_spent(monkeypatch, share_waiting):
    clock = {"now": 0}
    monkeypatch.setattr(cpu, "seconds_kept_waiting", lambda pid: {"1": 500 + share_waiting * clock["now"], "2": 7})
    allowance = cpu.Allowance(1, 100)
    while not allowance.is_spent(clock["now"]):
        clock["now"] += 1
    return clock["now"], str(allowance)


@pytest.mark.parametrize(
    ("share", "expected"),
    [
        (0, (101, "100 s")),
        (0.75, (401, "100 s (400 s in all, as the host is busy)")),
        (1, (1001, "100 s (1000 s in all, as the host is busy)")),
    ],
)
def test_time_spent_waiting_for_a_core_does_not_count(monkeypatch, share, expected):
    assert rounds_until_spent(monkeypatch, share) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has control groups")
@pytest.mark.parametrize(
    ("group", "files", "threads"),
    [
        ("0::/pod/job", {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000"}, "3"),
        ("2:cpu,cpuacct:/job", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, "1"),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("0::/", {"cpu.max": "6400000 100000"}, None),
    ],
)
def test_threads_follow_the_quota_of_a_container(monkeypatch, tmp_path, group, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    for name, text in {"proc/self/cgroup": group, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu.thread_settings(tmp_path).get("OMP_NUM_THREADS") == threads
