"""Measures the check `function`: what it finds, and whether it raises false alarms.

python benchmarks/functions.py planted --target cuda    # Triton kernels, beside opcheck and assert_close
python benchmarks/functions.py liger --liger FOLDER     # liger-kernel, installed or unpacked in that folder
python benchmarks/functions.py healthy --seeds 20       # torch's own functions against hand-written references

On the CPU, Triton's interpreter runs the kernels, in fp32 and fp16. It exits 1 on a missed fault or a false alarm.
"""

import argparse
import importlib
import os
import sys
import time
from collections import Counter
from pathlib import Path

import torch

from runner.core.contract import Failure, Skip
from runner.testing import run_check
from runner.worker.pytorch.dtypes import DTYPES

FOLDER = str(Path(__file__).with_name("kernels"))
USUAL_SIZE = 128  # `opcheck` and `assert_close` get one shape, in which every axis has this size.
# torch's default tolerances fail a healthy kernel's sums, so these are the looser ones that kernel tests tend to use.
USUAL_TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}


def ours(options, **entry):
    """Returns the outcome of the check, and its values or its message."""
    started = time.monotonic()
    try:
        outcome, said = "pass", run_check("function", target=options.target, path=[FOLDER], **entry)
    except Failure as failure:
        outcome, said = "FAIL", str(failure)
    except Skip as skip:
        outcome, said = "inconclusive", str(skip)
    if options.verbose:
        seconds = time.monotonic() - started
        print(f"{entry['function']} {entry['dtype']} in {seconds:.1f} s: {said}", file=sys.stderr, flush=True)
    return outcome, said


def outcome_of(test, *arguments):
    try:
        test(*arguments)
    except Exception:
        return "FAIL"
    return "pass"


def assert_close(op, reference, inputs, tolerance):
    """Compares outputs and gradients on one shape, as a kernel's own test usually does."""
    results = []
    for function in (op, reference):
        leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
        results.append((output, *torch.autograd.grad(output, leaves, upstream)))
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def planted(options):
    kernels = importlib.import_module("planted_kernels")
    wrong = 0
    print("| Kernel | Fault | dtype | `function` | `opcheck` | `assert_close` | It fails with |\n" + "|---" * 7 + "|")
    for name, kernel in chosen(kernels.KERNEL_OF, options):
        fault = kernels.FAULTS[kernel].get(name)
        for dtype in (dtype for dtype in options.dtype if dtype != "fp32" or name not in kernels.HALF_ONLY):
            entry = {"reference": f"planted_kernels:plain_{kernel}", "inputs": kernels.INPUTS[kernel]}
            outcome, said = ours(options, function=f"planted::{name}", dtype=dtype, **entry)
            wrong += outcome != ("FAIL" if fault else "pass")
            torch.manual_seed(0)
            shapes = [[USUAL_SIZE] * len(spec["shape"]) for spec in entry["inputs"]]
            inputs = [torch.randn(shape).to(options.target, DTYPES[dtype]).requires_grad_() for shape in shapes]
            op, reference = getattr(torch.ops.planted, name).default, getattr(kernels, f"plain_{kernel}")
            close = outcome_of(assert_close, op, reference, inputs, USUAL_TOLERANCE[dtype])
            opcheck = outcome_of(torch.library.opcheck, op, tuple(inputs))
            call = "" if outcome == "pass" else said.splitlines()[0].partition(" with ")[2]
            print(f"| {kernel} | {fault or f'none ({name})'} | {dtype} | {outcome} | {opcheck} | {close} | {call} |")
    return wrong


def liger(options):
    table = importlib.import_module("liger_entries")
    alarms = 0
    for name, entry in chosen(table.ENTRIES, options):
        for dtype in [entry["dtype"]] if "dtype" in entry else options.dtype:
            outcome, said = ours(options, **entry | {"dtype": dtype})
            alarms += outcome != "pass" and name not in table.REAL_FAULTS
            if outcome == "pass":
                said = "\n".join([f"{said['samples']} calls, speedup {said.get('speedup')}", *said["warnings"]])
            print(f"{name} {dtype}: {outcome}, {said}")
    return alarms


def healthy(options):
    entries = importlib.import_module("torch_entries").ENTRIES
    counts = Counter()
    for name, entry in chosen(entries, options):
        for dtype in options.dtype:
            closest, excused = 0.0, 0
            for seed in range(options.first_seed, options.first_seed + options.seeds):
                outcome, said = ours(options, dtype=dtype, seed=seed, **entry)
                counts[outcome] += 1
                if outcome != "pass":
                    print(f"ALARM {name} {dtype}, seed {seed}: {said}")
                    continue
                closest = max(closest, said["error"] / said["limit"] if said["limit"] else 0)
                excused += len(said["excused"])
                counts["calls"] += said["samples"]
            counts["excused"] += excused
            print(f"{name} {dtype}: at most {closest:.2f} of a limit, {excused} results excused")
    print(dict(counts))
    return counts["FAIL"] + counts["inconclusive"]


def chosen(table, options):
    return [(name, value) for name, value in table.items() if not options.only or name in options.only]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", default="planted", choices=["planted", "liger", "healthy"])
    parser.add_argument("--target", default=os.environ.get("JOB_DEVICE", "cpu"))
    parser.add_argument("--dtype", nargs="+", choices=list(USUAL_TOLERANCE))
    parser.add_argument("--only", nargs="+", help="the names of the kernels or functions to run")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--liger", help="a folder that holds the package liger_kernel")
    parser.add_argument("--verbose", action="store_true", help="print each message in full")
    options = parser.parse_args()
    if options.target == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    usual = ["fp32", "fp16" if options.target == "cpu" else "bf16"]
    options.dtype = options.dtype or (list(USUAL_TOLERANCE) if options.part == "healthy" else usual)
    sys.path[:0] = filter(None, [FOLDER, options.liger])
    sys.stdout.reconfigure(line_buffering=True)
    return int({"planted": planted, "liger": liger, "healthy": healthy}[options.part](options) > 0)


if __name__ == "__main__":
    sys.exit(main())
