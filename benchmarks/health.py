"""Measures the cost, the catches and the false alarms of `runner health`, on Linux.

    python benchmarks/health.py [PART ...]

speed    its time against `import torch`, and whether four stand-in devices are checked side by side
faults   each fault of `selftest` that the ready suite's ops meet, and the stand-in's faults, must be CRITICAL
healthy  no healthy run may be CRITICAL; each has its own seed, and one in ten shares a core with two busy loops
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from runner.core.process.faults import FAULTS, ONE_OP  # noqa: E402
from runner.core.results.listener import Listener  # noqa: E402
from runner.engine import selftest  # noqa: E402
from runner.engine.health.pool import Terms  # noqa: E402
from runner.engine.health.run import LEAST_PATIENCE  # noqa: E402
from runner.engine.health.supervisor import HealthSupervisor  # noqa: E402
from runner.engine.interrupts import Stop  # noqa: E402
from runner.machine import inventory  # noqa: E402
from runner.machine.device import devices_of  # noqa: E402
from runner.report.states import State, verdict  # noqa: E402
from runner.suite.plan import Request  # noqa: E402
from runner.suite.planner import make_plan  # noqa: E402
from tests import standin  # noqa: E402

TARGET = 2.0  # times `import torch`
DEVICE_FAULTS = [
    "flip:at=5",
    "copy:above=100000",
    "products:dtype=float16,factor=1.02",
    "crash:above=16",
    "hang:above=16",
]
WAITING = """
import time
from runner import check

@check("wait", schema={"x-runner": {"values": {"since": {"type": "number"}, "until": {"type": "number"}}}})
def wait(ctx):
    since = time.time()
    time.sleep(2)
    return {"since": since, "until": time.time()}
"""


def run(command: list[str], env: dict[str, str], **how: object) -> tuple[str, float, float]:
    """Runs Python, and returns its output, its wall time, and its processor time with that of its workers."""
    env = os.environ | env
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT)]))
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    started, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    printed = subprocess.run([sys.executable, *command], env=env, stdout=subprocess.PIPE, text=True, **how).stdout
    return printed.strip(), time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def health(env: dict[str, str], *flags: str, **how: object) -> tuple[str, float, float]:
    if not env and not devices_of(inventory()):  # neither the stand-in nor a real accelerator
        flags = (*flags, "--target", "cpu")
    return run(["-m", "runner", "health", "--lock", "lock", *flags], env, **how)


def speed(arguments: argparse.Namespace) -> bool:
    met = True
    for name, env in {"this machine": {}, "one stand-in GPU": standin.environment("cuda", 1)}.items():
        pairs = [(health(env), run(["-c", "import torch"], env)) for _ in range(1 + arguments.rounds)][1:]
        wall, processor = (statistics.median(ours[n] / theirs[n] for ours, theirs in pairs) for n in (1, 2))
        seconds = statistics.median(ours[2] for ours, _ in pairs)
        print(f"{name}: {wall:.2f} x import torch by the clock, {processor:.2f} x in processor time ({seconds:.1f} s)")
        met &= processor <= TARGET and all(ours[0].startswith(("OK", "WARNING")) for ours, _ in pairs)
    Path("waiting.py").write_text(WAITING)
    Path("waiting.yaml").write_text("{plugins: waiting, targets: ['cuda:*'], checks: [detect, wait]}")
    line, _, _ = health(standin.environment("cuda", 4), "waiting.yaml", "--json", "waits.json", "--deadline", "5m")
    waits = [case["values"] for case in json.loads(Path("waits.json").read_text())["cases"] if case["check"] == "wait"]
    span = max(wait["until"] for wait in waits) - min(wait["since"] for wait in waits)
    print(f"a case of 2 s on each of {len(waits)} stand-in GPUs: {span:.1f} s in all ({line})")
    return met and span < 4


def faults(arguments: argparse.Namespace) -> bool:
    """Plants the faults of `selftest`, but runs and judges the cases as a health check does."""
    struck = defaultdict(list)

    class Sorter(Listener):
        def finished(self, result):
            fault, planted, _ = result.name.partition(": ")
            struck[fault if planted else ""].append(result)

    with patch.object(selftest, "Supervisor", partial(HealthSupervisor, terms=Terms(patience=LEAST_PATIENCE))):
        selftest.run_trial(make_plan(Request(("health",))), Sorter(), Stop())
    verdicts = {fault: verdict(cases) for fault, cases in struck.items() if fault}
    ops = [found.state is State.CRITICAL for fault, found in verdicts.items() if fault.startswith(ONE_OP)]
    for fault in FAULTS:
        print(f"{fault:<36}{verdicts[fault].line if fault in verdicts else 'not met'}")
    print(f"{ONE_OP:<36}CRITICAL for {sum(ops)} of {len(ops)} ops")
    met = bool(verdicts) and all(found.state is State.CRITICAL for found in verdicts.values())
    for fault in DEVICE_FAULTS:
        line, seconds, _ = health(standin.environment("cuda", 1, fault))
        print(f"{fault:<36}{line} (stand-in, {seconds:.0f} s)")
        met &= line.startswith("CRITICAL")
    return met


def healthy(arguments: argparse.Namespace) -> bool:
    states: dict[str, Counter[str]] = defaultdict(Counter)
    one_core = partial(os.sched_setaffinity, 0, [min(os.sched_getaffinity(0))])
    for seed in range(arguments.runs):
        on_standin, loaded = seed % 4 == 0, seed % 10 == 0
        with ExitStack() as stack:
            for _ in range(2 if loaded else 0):
                loop = subprocess.Popen([sys.executable, "-c", "while True: pass"], preexec_fn=one_core)
                stack.enter_context(loop)
                stack.callback(loop.kill)
            env = standin.environment("cuda", 1) if on_standin else {}
            line, _, _ = health(env, "--seed", str(seed), preexec_fn=one_core if loaded else None)
        kind = "stand-in" if on_standin else "this machine"
        if loaded:
            kind += ", loaded"
        states[kind][line.partition(" ")[0]] += 1
        if not line.startswith("OK"):
            print(f"seed {seed}: {line}", flush=True)
    for kind, counts in sorted(states.items()):
        print(f"{kind}: {dict(counts)}")
    return all(counts["OK"] + counts["WARNING"] + counts["UNKNOWN"] == counts.total() for counts in states.values())


def main() -> None:
    parts = {"speed": speed, "faults": faults, "healthy": healthy}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", metavar="PART", nargs="*", help="default: all three")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--runs", type=int, default=200)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        missed = [name for name in arguments.parts or parts if not parts[name](arguments)]
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
