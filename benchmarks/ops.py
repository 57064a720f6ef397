"""Measures what checking each op costs on real models, and how soon a wrong norm or attention kernel is caught.

python benchmarks/ops.py [--cases FOLDER]

FOLDER holds a folder for each known fault of torch, with a `suite.yaml`; each is run, and its verdict printed.
"""

import argparse
import itertools
import time
from pathlib import Path
from statistics import median

import torch

import runner
from runner.testing import faulty, run_check

SEEDS = 5  # each runs with and without ops, since the seed decides how often rounding must be simulated
NAMES = (f"m{number}" for number in itertools.count())  # under a new name, a model and its reference are made anew
TEXT = {"input_ids": {"shape": [2, 16], "int": [0, 30000]}, "use_cache": False}
LEFT_PADDED = {
    "input_ids": {"values": [[2] * 10 + [504, 3575, 282, 4649, 314], list(range(1000, 1015))]},
    "attention_mask": {"values": [[0] * 10 + [1] * 5, [1] * 15]},
    "use_cache": False,
}
MODELS = {
    "distilgpt2": {"huggingface": "distilbert/distilgpt2", "inputs": TEXT},
    "resnet-50": {"huggingface": "microsoft/resnet-50", "inputs": {"pixel_values": {"shape": [1, 3, 128, 128]}}},
    "smollm2": {"huggingface": "HuggingFaceTB/SmolLM2-135M-Instruct", "inputs": LEFT_PADDED, "output": "logits"},
    "norm": {"import": "torch.nn:LayerNorm", "args": [4096], "inputs": [{"shape": [2048, 4096]}]},
}


def timed(check, model, **entry):
    """Returns the processor time of the case, its model's loading included, and how the case ended."""
    name, started = next(NAMES), time.process_time()
    try:
        ending = f"passes, {run_check(check, models={name: MODELS[model]}, model=name, **entry)['ops']} ops"
    except (runner.Failure, runner.Skip) as verdict:
        ending = next((line for line in str(verdict).splitlines() if line.startswith("aten.")), str(verdict))[:70]
    return time.process_time() - started, ending


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=Path)
    arguments = parser.parse_args()
    timed("forward", "distilgpt2")  # imports transformers
    for model in ("distilgpt2", "resnet-50", "smollm2"):
        for check in ("forward", "backward"):
            pairs = [[timed(check, model, ops=ops, seed=seed) for ops in ("none", "distinct")] for seed in range(SEEDS)]
            without, seconds = (median(seconds for seconds, _ in runs) for runs in zip(*pairs, strict=True))
            ending = pairs[-1][-1][1]
            print(
                f"{check} {model}: {without:.1f} s, and with ops {seconds:.1f} s ({seconds / without:.2f}x); {ending}"
            )
    print(
        "one wrong norm over 8M values: {:.1f} s; {}".format(
            *timed("forward", "norm", during=faulty("native_layer_norm"))
        )
    )
    for name, change in (("healthy", torch.clone), ("zeros", torch.zeros_like), ("2% off", lambda out: out * 1.02)):
        during = faulty("_scaled_dot_product_flash_attention_for_cpu", change)
        print(
            "smollm2 in bf16, attention {}: {:.1f} s; {}".format(
                name, *timed("forward", "smollm2", dtype="bf16", during=during)
            )
        )
    for suite in sorted(arguments.cases.glob("*/suite.yaml")) if arguments.cases else ():
        results = runner.run(suite, junit=None, quiet=True)
        bad = [f"{case.name} in {case.seconds:.0f} s" for case in results.cases if case.outcome.bad]
        print(f"{suite.parent.name}: {'fails ' + ', '.join(bad) if bad else 'passes'}")


if __name__ == "__main__":
    main()
