"""Measures what `runner watch --against` finds, and what `--record` costs.

python benchmarks/parting.py [causes] [healthy] [sensitive] [cost] [--old-python PYTHON] [--target cuda]

`causes` plants one change at a time, which must be named with its kind at its line. `healthy` and `sensitive` must
raise no alarm. PYTHON has another version of torch, and needs nothing else. Without `--target`, the stand-in takes the
place of a GPU. It exits with 1 if a result is not as it should be.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT)

from tests import standin  # noqa: E402

JOBS = ROOT / "benchmarks" / "jobs"
CAPTIONS, SENSITIVE = JOBS / "captions.py", JOBS / "sensitive.py"
PARTS = ("causes", "healthy", "sensitive", "cost")
CAUSES = {  # For each change, this has the kind of cause, the step, and what else both runs are given.
    "permuted": ("data", 3, []),
    "set": ("data", 1, ["set"]),
    "worker": ("data", 1, ["worker"]),
    "draw": ("random", 4, ["dropout"]),
    "weights": ("weights", 1, []),
    "resume": ("weights", 6, []),
    "epsilon": ("option", 1, []),
    "schedule": ("option", 5, []),
    "tf32": ("option", 1, []),
    "path": ("path", 1, []),
    "kernel": ("result", 1, []),
}
# The job prints the time of its first ten steps. On the CPU that is CPU time, which a loaded machine does not change.
TIMED = """
import runpy, sys, time, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
times = []
def note(*_):
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    times.append(time.perf_counter() if torch.cuda.is_initialized() else time.process_time())
register_optimizer_step_post_hook(note)
sys.argv, sys.path[0] = sys.argv[1:], sys.argv[1].rpartition("/")[0]
runpy.run_path(sys.argv[0], run_name="__main__")
print("seconds", times[-1] - times[0])
"""


class Bench:
    def __init__(self, folder: Path, target: str | None) -> None:
        self.folder, self.target, self.wrong = folder, target, 0
        self.cpu = {"JOB_DEVICE": "cpu", "OMP_NUM_THREADS": "1"}
        self.gpu = {"JOB_DEVICE": target} if target else standin.environment("cuda", card="H100")
        self._records: dict[str, str] = {}

    def run(self, command: list, variables: dict) -> subprocess.CompletedProcess:
        words = list(map(str, command))
        return subprocess.run(words, cwd=self.folder, env=os.environ | variables, capture_output=True, text=True)

    def watch(self, flags: list, job: list, variables: dict) -> dict:
        """Returns the case of the record."""
        command = [sys.executable, "-m", "runner", "watch", "--json", "results.json", *flags, "--", *job]
        done = self.run(command, variables)
        case = json.loads((self.folder / "results.json").read_text())["cases"][-1]
        if flags[0] == "--record" and done.returncode:
            sys.exit(done.stderr)
        return case

    def compare(self, first: tuple[list, dict], second: tuple[list, dict], steps: int = 10) -> dict:
        """Records the first job, unless that has been done, and compares the second with it."""
        if repr(first) not in self._records:
            self._records[repr(first)] = f"record-{len(self._records)}"
            self.watch(["--record", self._records[repr(first)], "--steps", steps], *first)
        return self.watch(["--against", self._records[repr(first)]], *second)

    def tell(self, name: str, right: bool, text: str) -> None:
        self.wrong += not right
        print(f"{'ok' if right else 'WRONG':<6}{name:<55}{text}", flush=True)

    def no_alarm(self, name: str, case: dict) -> None:
        values = case["values"]
        first = values.get("first_differs", {})
        text = f"{values.get('against')} {first.get('op', '')}; lined up {values.get('lined_up')}"
        self.tell(name, case["outcome"] == "passed", text if case["outcome"] == "passed" else case["message"])


def job(*changes: str, script: Path = CAPTIONS, python: str = sys.executable) -> list:
    return [python, script, *changes]


def causes(bench: Bench) -> None:
    """Each is planted in a run that is otherwise the same, and then in one whose bits differ from the start."""
    marks = {
        change: number
        for number, line in enumerate(CAPTIONS.read_text().splitlines()[5:], 6)
        for change in line.partition("# shows:")[2].split()
    }
    for other_bits in ({}, {"ATEN_CPU_CAPABILITY": "default"}):
        for change, (kind, step, both) in CAUSES.items():
            before = after = bench.gpu if change == "tf32" else bench.cpu
            if change == "kernel" and bench.target:
                continue  # Only the stand-in has faults to plant.
            if change == "kernel":
                before, after = (standin.environment("cuda", faults=f) for f in ([], ["scale:op=tanh,factor=1.001"]))
            if change == "set":
                before, after = (before | {"PYTHONHASHSEED": seed} for seed in "12")
            case = bench.compare((job(*both), before), (job(*both, change), after | other_bits))
            parted = case["values"].get("parted", {})
            found = parted.get("cause"), parted.get("step"), parted.get("line")
            text = f"{found[0]} in step {found[1]}, {parted.get('op')} at {Path(found[2] or '').name}"
            name = change + ", with other vector instructions" * bool(other_bits)
            bench.tell(name, found == (kind, step, f"{CAPTIONS}:{marks[change]}"), text)


def healthy(bench: Bench, old_python: str | None) -> None:
    cpu, gpu = bench.cpu, bench.gpu
    plain = job(), cpu
    pairs = {
        "a rerun": (plain, plain),
        "a rerun with dropout": ((job("dropout"), cpu), (job("dropout"), cpu)),
        "another number of threads": (plain, (job(), cpu | {"OMP_NUM_THREADS": "2"})),
        "other vector instructions": (plain, (job(), cpu | {"ATEN_CPU_CAPABILITY": "default"})),
        "fused against plain attention": (plain, (job("plain"), cpu)),
        "a foreach optimizer": (plain, (job("foreach"), cpu)),
        "a fused optimizer": (plain, (job("fused"), cpu)),
        "compiled against eager": (plain, (job("compiled"), cpu)),
        "the CPU against the GPU": (plain, (job(), gpu)),
        "the CPU against the GPU, in bf16": ((job("bf16"), cpu), (job("bf16"), gpu)),
        "a rerun on the GPU": ((job(), gpu), (job(), gpu)),
    }
    if bench.target:
        pairs["compiled against eager on the GPU"] = (job(), gpu), (job("compiled"), gpu)
    for name, pair in pairs.items():
        bench.no_alarm(name, bench.compare(*pair))
    for changes in ([], ["dropout"], ["bf16"]) if old_python else ():
        case = bench.compare((job(*changes, python=old_python), cpu), (job(*changes), cpu))
        bench.no_alarm(" ".join(["another version of torch", *changes]), case)
        print(re.sub("(?m)^", "        ", case["message"]))


def sensitive(bench: Bench) -> None:
    for dtype in ([], ["bf16"]):
        first = job(*dtype, script=SENSITIVE), bench.cpu
        others = {
            "other instructions": (first[0], bench.cpu | {"ATEN_CPU_CAPABILITY": "avx2", "OMP_NUM_THREADS": "2"}),
            "other kernels on the GPU": (job(*dtype, "plain", script=SENSITIVE), bench.gpu),
        }
        for name, second in others.items():
            bench.no_alarm(" ".join(["seven sensitive models,", name, *dtype]), bench.compare(first, second, steps=60))


def cost(bench: Bench) -> None:
    """Times ten recorded steps. The first step is left out, as it has torch's warm-up and the watch's first checks."""
    sizes = {"small": (64, 16), "medium": (256, 64), "large": (512, 128)} | (
        {"huge": (2048, 1024)} if bench.target else {}
    )
    for name, (width, length) in sizes.items():
        timed = [
            sys.executable,
            "-c",
            TIMED,
            JOBS / "language.py",
            "--steps=11",
            f"--width={width}",
            f"--length={length}",
        ]
        watch = [sys.executable, "-m", "runner", "watch"]
        commands = timed, [*watch, "--", *timed], [*watch, "--record", "timed", "--steps=11", "--", *timed]
        variables = bench.gpu if bench.target else bench.cpu
        rounds = [[bench.run(command, variables).stdout.split()[-1] for command in commands] for _ in range(3)]
        alone, watched, recorded = (median(map(float, seconds)) for seconds in zip(*rounds, strict=True))
        size = sum(file.stat().st_size for file in (bench.folder / "timed").iterdir()) / 2**20
        text = f"recorded {recorded / alone:.2f} times, only watched {watched / alone:.2f}; {size:.1f} MiB"
        bench.tell(f"{name} ops, {100 * alone:.0f} ms a step", recorded <= 2 * alone, text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--old-python")
    parser.add_argument("--target", default=os.environ.get("JOB_DEVICE"))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), None if arguments.target == "cpu" else arguments.target)
        for part in arguments.parts or PARTS:
            print(f"--- {part}")
            healthy(bench, arguments.old_python) if part == "healthy" else globals()[part](bench)
    sys.exit(bool(bench.wrong))


if __name__ == "__main__":
    main()
