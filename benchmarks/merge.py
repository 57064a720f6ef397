"""Time `runner report` on simulated results of a large cluster: python benchmarks/merge.py [--keep FOLDER]

Each rank has this machine's real facts. One rank fails, one is slow, one has another torch and one is missing.
Then come many separate runs of one host, at two counts, to show that the time is linear.
"""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from runner.core.results import CaseResult, Diagnosis, Host, Outcome, Results
from runner.machine import inventory
from runner.report.saved import render

CHECKS = ("forward", "backward", "autocast", "graph-replay", "kernels", "train")
SECONDS, MEGABYTES = 10, 1000
GROWTH = 6  # of the time, for four times the runs; comparing them in pairs would give 16
REPORTS = {"--junit": "junit.xml", "--json": "merged.json", "--html": "report.html", "--markdown": "summary.md"}
WRONG = {
    "message": "logits: relative error 3.1e-04, limit 1.0e-05; worst at [1, 7, 42]",
    "diagnoses": (Diagnosis("tf32", "float32 products run in TF32", "unset NVIDIA_TF32_OVERRIDE"),),
}


def simulated(rank: int, ranks: int, cases: int, facts: dict) -> Results:
    chance = random.Random(rank)
    faulty, slow, stale = (rank == ranks * share // 10 for share in (5, 3, 7))
    device = f"cuda:{rank % 8}"

    def case(check: str, parts: str, values: dict, outcome: Outcome = Outcome.PASSED, **rest) -> CaseResult:
        name = f"{check}[cuda,{parts},rank{rank}]"
        return CaseResult(name, "cluster", check, outcome, "cuda", device, rank, chance.random(), values=values, **rest)

    rate = chance.gauss(400 if slow else 700, 8)
    samples = [{"seconds": second, "tflops": chance.gauss(rate, 4), "clock": 1755} for second in range(1, 201)]
    found = [
        case("throughput", "bf16", {"tflops": rate, "bandwidth": chance.gauss(3000, 20)}),
        case("soak", "bf16", {"tflops": rate, "samples": samples}),
    ]
    for index in range(cases - len(found)):
        wrong = faulty and index % len(CHECKS) < 2
        error = 3.1e-4 if wrong else chance.uniform(1e-7, 9e-7)
        values = {"shapes": [[2, 12, 128]], "dtypes": ["fp32"], "error": error, "limit": 1e-5}
        ending = {"outcome": Outcome.FAILED, **WRONG} if wrong else {}
        found.append(case(CHECKS[index % len(CHECKS)], f"model{index // len(CHECKS)},fp32", values, **ending))
    packages = facts["packages"] | ({"torch": "2.4.0"} if stale else {})
    host = Host(f"node-{rank // 8:03}", rank, facts | {"packages": packages, "world_size": ranks}, {device: "H100"})
    return Results(tuple(found), (host,), "2026-01-01T00:00:00+00:00", 240.0)


def nightly(number: int, facts: dict) -> Results:
    """Simulates one of many runs of one host, with no launcher."""
    ranked = simulated(number, 10**9, 8, facts)
    cases = (replace(case, name=case.common_name, rank=None) for case in ranked.cases if case.check != "soak")
    return replace(ranked, cases=tuple(cases), hosts=(Host("node", facts=facts, devices=ranked.hosts[0].devices),))


def report(folder: Path, parts: Iterable[Results]) -> tuple[float, float, float]:
    """Merge the parts into all four reports. Returns the seconds, those of CPU, and the peak megabytes so far."""
    folder.mkdir(parents=True, exist_ok=True)
    names = []
    for number, part in enumerate(parts):
        names.append(f"{number}.json")
        (folder / names[-1]).write_text(render(part))
    command = [sys.executable, "-m", "runner", "report", *names, *map("=".join, REPORTS.items())]
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True)
    wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    (folder / "console.txt").write_text(done.stdout)
    if done.returncode not in (0, 1) or not done.stdout:
        sys.exit(f"runner report exited with {done.returncode}")
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return wall, cpu, after.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--cases", type=int, default=50)
    parser.add_argument("--runs", type=int, default=4000, help="of one host")
    parser.add_argument("--keep", type=Path, help="leave the inputs and reports in this folder")
    arguments = parser.parse_args()
    facts, size = inventory(), arguments.ranks
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        ranks = (simulated(rank, size, arguments.cases, facts) for rank in range(size) if rank != size * 9 // 10)
        wall, cpu, megabytes = report(folder, ranks)
        print(f"{size} ranks of {arguments.cases} cases: {wall:.1f} s, {cpu:.1f} s of CPU, {megabytes:.0f} MB")
        print(", ".join(f"{name} {(folder / name).stat().st_size / 1e6:.2f} MB" for name in REPORTS.values()))
        counts = arguments.runs // 4, arguments.runs
        few, many = (report(folder / f"runs-{n}", (nightly(i, facts) for i in range(n)))[1] for n in counts)
    print(
        f"{counts[0]} runs of one host: {few:.1f} s of CPU; {counts[1]}: {many:.1f} s, {many / few:.1f} times as long"
    )
    return int(wall >= SECONDS or megabytes >= MEGABYTES or many / few >= GROWTH)


if __name__ == "__main__":
    sys.exit(main())
