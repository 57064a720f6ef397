"""Measures the host memory and the time that checking a language model takes, at 135M and 1.1B parameters, in bf16.

    python -m benchmarks.size [--only 135M] [--checks forward ...] [--rounds N] [--folder DIR]

It runs on Linux only, downloads 270 MB and writes 2.2 GB. The larger model has TinyLlama's sizes and random weights,
and its float64 pass needs about 13 GB of memory. Each case runs on the CPU, with one thread, in a process of its own.

Memory is the peak resident set during the case, mapped files included, less that of a process that has imported torch
and transformers and loaded the tokenizer. Time is processor time from the end of loading. It is compared with one plain
float64 pass of the same model on the same inputs: a forward pass, a forward and a backward pass, or the generation of
as many tokens. The exit code is 1 if a case takes more memory than its aim.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
PROMPTS = ["The capital of France is", "Write a long story about a lighthouse keeper who"]
NEW_TOKENS = 16
MOST_MEMORY = {"forward": 1.5, "generate": 1.5, "backward": 3.0}  # times the checkpoint
FLOAT64_PASSES = 3  # the median of these is the time of one pass


@dataclass(frozen=True)
class Cost:
    checkpoint_bytes: int
    case_bytes: int
    library_bytes: int  # of transformers and the tokenizer
    case_seconds: float
    float64_seconds: float


def write_large(folder: Path) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    torch.manual_seed(0)
    with torch.device("meta"):
        model: Any = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LARGE, vocab_size=len(tokenizer)))
    model = model.bfloat16().to_empty(device="cpu").requires_grad_(False)
    for weight in model.parameters():
        weight.copy_(torch.randn(weight.shape) * 0.02 if weight.ndim > 1 else torch.ones(weight.shape))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


@contextmanager
def timed(seconds: list[float]) -> Iterator[None]:
    """Appends the processor time of the block to `seconds`."""
    began = time.process_time()
    yield
    seconds.append(time.process_time() - began)


def float64_seconds(model: Any, batch: Any, check: str) -> float:
    """Returns the time of the check's work in plain torch, with no part of `runner` involved."""
    import torch

    for weight in model.parameters():
        # Keeping the gradients would double the memory, which is 9 GB for the larger model's weights alone.
        weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    seconds: list[float] = []
    for _ in range(FLOAT64_PASSES):
        with timed(seconds), torch.set_grad_enabled(check == "backward"):
            if check == "generate":
                model.generate(**batch, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
            elif check == "backward":
                model(**batch).logits.square().mean().backward()
            else:
                model(**batch)
    return statistics.median(seconds)


def measure(source: str, check: str) -> Cost:
    import torch

    from runner.testing import run_check

    with_torch = resident("VmRSS")
    from transformers import AutoTokenizer, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    before = resident("VmRSS")

    seconds: list[float] = []
    options = {"new_tokens": NEW_TOKENS} if check == "generate" else {}
    models = {"m": {"huggingface": source, "prompts": PROMPTS}}
    run_check(check, models=models, model="m", dtype="bf16", during=timed(seconds), **options)
    peak = resident("VmHWM")

    model: Any = LlamaForCausalLM.from_pretrained(source, dtype=torch.float64)
    return Cost(
        checkpoint_bytes=model.num_parameters() * torch.bfloat16.itemsize,
        case_bytes=peak - before,
        library_bytes=before - with_torch,
        case_seconds=seconds[0],
        float64_seconds=float64_seconds(model, tokenizer(PROMPTS, padding=True, return_tensors="pt"), check),
    )


def in_a_process(*arguments: str) -> str:
    command = [sys.executable, "-m", "benchmarks.size", *arguments]
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def report(size: str, source: str, check: str, rounds: int) -> bool:
    """Prints the medians of the rounds, and returns whether the case kept within its aim for memory."""
    costs = [Cost(**json.loads(in_a_process("--measure", source, check).splitlines()[-1])) for _ in range(rounds)]
    memory = statistics.median(cost.case_bytes for cost in costs)
    checkpoints = memory / costs[0].checkpoint_bytes
    seconds = statistics.median(cost.case_seconds for cost in costs)
    one_pass = statistics.median(cost.float64_seconds for cost in costs)
    passes = [cost.case_seconds / cost.float64_seconds for cost in costs]
    line = (
        f"{size} {check}: {memory / 1e9:.2f} GB, {checkpoints:.2f} times the checkpoint "
        f"(and {costs[0].library_bytes / 1e9:.2f} GB for transformers); "
        f"{seconds:.1f} s, {statistics.median(passes):.1f} times a float64 pass of {one_pass:.2f} s"
    )
    if rounds > 1:
        line += f" (from {min(passes):.1f} to {max(passes):.1f} times)"
    within = checkpoints <= MOST_MEMORY[check]
    print(line if within else f"{line}; TOO MUCH MEMORY", flush=True)
    return within


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["135M", "1.1B"])
    parser.add_argument("--checks", nargs="+", choices=list(MOST_MEMORY), default=list(MOST_MEMORY))
    parser.add_argument("--rounds", type=int, default=1, help="how often each case runs (default: %(default)s)")
    parser.add_argument("--folder", type=Path, help="keep the larger checkpoint here, for the next run")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write:
        write_large(arguments.write)
        return 0
    if arguments.measure:
        print(json.dumps(asdict(measure(*arguments.measure))))
        return 0
    results = []
    if arguments.only != "1.1B":
        results += [report("135M", SMALL, check, arguments.rounds) for check in arguments.checks]
    if arguments.only != "135M":
        with tempfile.TemporaryDirectory() as temporary:
            folder = arguments.folder or Path(temporary)
            if not (folder / "tokenizer.json").exists():
                in_a_process("--write", str(folder))
            results += [report("1.1B", str(folder), check, arguments.rounds) for check in arguments.checks]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
