"""Tests `runner` on this machine's device, and prints its row for the table of backends in docs/measurements.md.

    python benchmarks/qualify.py [--target cuda] [--minutes 10] [--keep FOLDER]

Runs each ready suite that applies, `selftest` and the tests marked for the device, the most useful first. A step that
the time does not allow is named as not finished, and the exit code is 0 only if every step passed.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from runner.accelerators.targets import UNNUMBERED, WHOLE_MACHINE, families

ROOT = Path(__file__).resolve().parents[1]
RUNNER = [sys.executable, "-m", "runner"]
GRACE = 10  # seconds for a step to write its report once it is told to stop
OWN_SUITES = {"mps": "mac", "tpu": "tpu"}
MARKERS = {"cuda": "cuda", "rocm": "cuda", "mps": "mps", "tpu": "tpu", "xla": "xla"}
STANDIN = json.loads(os.environ.get("STANDIN_DEVICE", "{}")).get("slot")


class Steps:
    def __init__(self, folder, minutes):
        self.folder, self.deadline = folder, time.monotonic() + 60 * minutes - GRACE
        self.outcomes = {}

    def run(self, name, command, env=None):
        started, outcome = time.monotonic(), "not finished"
        if started < self.deadline:
            with (self.folder / f"{name}.log").open("w") as log:
                process = subprocess.Popen(command, cwd=ROOT, env=os.environ | (env or {}), stdout=log, stderr=log)
                try:
                    outcome = "failed" if process.wait(self.deadline - started) else "passed"
                except subprocess.TimeoutExpired:
                    stop(process)
        self.outcomes[name] = outcome
        print(f"{outcome:<13}{name}  {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)

    def runner(self, name, *arguments):
        """Runs a `runner` command. Returns the JSON that it saves, or nothing if it did not get that far."""
        saved = self.folder / f"{name}.json"
        saved.unlink(missing_ok=True)
        reports = ["--junit", str(self.folder / f"{name}.xml")] if arguments[0] == "run" else []
        self.run(name, [*RUNNER, *arguments, "--json", str(saved), *reports])
        return json.loads(saved.read_bytes()) if saved.exists() else {}


def stop(process):
    process.terminate()
    try:
        process.wait(GRACE)
    except subprocess.TimeoutExpired:
        process.kill()


def marked_tests(steps, marker):
    report = steps.folder / "tests.xml"
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-m", marker, f"--junitxml={report}"]
    real = {"RUNNER_TEST_TPU": "1"} if marker == "tpu" else {}
    steps.run("tests", command, {"RUNNER_TEST_STANDIN": STANDIN} if STANDIN else real)
    if not report.exists():
        return None
    totals = ElementTree.parse(report).getroot()[0].attrib
    passed = int(totals["tests"]) - sum(int(totals[key]) for key in ("failures", "errors", "skipped"))
    if not passed:
        steps.outcomes["tests"] = "failed"
    return f"{passed} of the {totals['tests']} tests marked `{marker}` pass, and {totals['skipped']} skip."


def qualify(steps, target):
    found = steps.runner("detect", "detect", "--target", target)
    if steps.outcomes["detect"] != "passed":
        sys.exit((steps.folder / "detect.log").read_text())
    family = found["auto"] if target in WHOLE_MACHINE else target
    target = family if family in families() else "accelerator"  # a type that we have not heard of is no target by name
    each = target if target in UNNUMBERED else f"{target}:*"
    steps.runner("colab", "run", "colab", "--target", target)
    node = steps.runner("node", "run", "node", "--target", each, "--set", "soak=15s")
    faults = steps.runner("selftest", "selftest", "--target", target).get("faults", [])
    for suite in filter(None, ["full", OWN_SUITES.get(family), "hf-spaces"]):
        steps.runner(suite, "run", suite, "--target", target)
    steps.runner("accelerators", "run", "accelerators")
    offline = not find_spec("transformers") or os.environ.get("HF_HUB_OFFLINE") == "1"
    steps.runner("models", "run", "models", "--target", target, *(["--tag", "torch"] if offline else []))
    # The tests come last, as they take as long as all the rest. Those for a TPU need a real one.
    notes = [marked_tests(steps, MARKERS[family]) if family in MARKERS and STANDIN != "tpu" else None]
    if offline and steps.outcomes["models"] != "not finished":
        notes.append("`models` ran without the Hub's.")
    if faults:
        notes.append(f"`selftest` catches {sum(fault['verdict'] == 'caught' for fault in faults)} of {len(faults)}.")
    if ratios := [case["values"]["ratio"] for case in node.get("cases", ()) if "ratio" in case["values"]]:
        notes.append(f"The soak ratio is {min(ratios):.2f}.")
    return family, found, list(filter(None, notes))


def row(family, found, outcomes, notes):
    real = f"yes, {found['count']} x {found['name']}"
    if STANDIN:
        real = "no: a stand-in"
    elif found["name"] == "XLA CPU":
        real = "no: its CPU runtime only"
    ran = [
        f"{outcome.capitalize()}: {', '.join(names)}."
        for outcome in ("passed", "failed", "not finished")
        if (names := [f"`{name}`" for name, ended in outcomes.items() if ended == outcome])
    ]
    cells = [f"`{family}`", real, " ".join([f"torch {found['packages']['torch']}.", *ran, *notes])]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--target", default="auto", choices=[*WHOLE_MACHINE, *families()], help="(default: %(default)s)"
    )
    parser.add_argument("--minutes", type=float, default=10, help="for everything (default: %(default)s)")
    parser.add_argument("--keep", type=Path, default=ROOT / "runner-results" / "qualify", help="where the logs go")
    arguments = parser.parse_args()
    arguments.keep.mkdir(parents=True, exist_ok=True)
    steps = Steps(arguments.keep.resolve(), arguments.minutes)
    family, found, notes = qualify(steps, arguments.target)
    print(f"logs and reports are in {steps.folder}", file=sys.stderr)
    print(row(family, found, steps.outcomes, notes))
    return 0 if set(steps.outcomes.values()) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
