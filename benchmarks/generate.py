"""Checks that `generate` passes real checkpoints in bf16 when they are healthy, and catches each planted fault.

    python -m benchmarks.generate [--new-tokens N] [NAME ...]

It downloads about 750 MB. A fault strikes in bf16 alone, so that decoding in float64 cannot show it, and every op stays
right on its own inputs. The wrong position gets the default prompts, one of which is long; the others get short ones.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers

from runner import Failure, Skip
from runner.testing import run_check
from tests.worker.checks.generate import slips

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small", "openai/whisper-tiny")
PROMPTS = ["The capital of France is", "Write a long story about a lighthouse keeper who"]
Fault = AbstractContextManager[Any] | None


def trials(name: str) -> Iterator[tuple[str, dict[str, Any], Fault]]:
    """Yields the faults that apply to the model. Only a causal model takes positions, and speech has no padding."""
    config, default = transformers.AutoConfig.from_pretrained(name), {"huggingface": name}
    kind = getattr(transformers, config.architectures[0])
    reads_text = kind.main_input_name == "input_ids"
    short = default | {"prompts": PROMPTS} if reads_text else default
    yield "healthy", short, None
    yield "stale cache", short, slips.stale_cache(torch.bfloat16)
    if not config.model_type.endswith("t5"):  # which may compute its attention itself
        yield "wrong attention", short, slips.wrong_attention(torch.bfloat16)
    if reads_text:
        yield "leaking pad", short, slips.leaking_pad(kind, torch.bfloat16)
    if not config.is_encoder_decoder:
        yield "wrong position", default, slips.wrong_position(kind, torch.bfloat16)


def outcome(spec: dict[str, Any], new_tokens: int, fault: Fault) -> tuple[str, str]:
    try:
        values = run_check("generate", models={"m": spec}, model="m", dtype="bf16", new_tokens=new_tokens, during=fault)
    except (Failure, Skip) as ending:
        return "failed" if isinstance(ending, Failure) else "skipped", "\n  ".join(str(ending).splitlines()[:2])
    shown = ("error", "limit", "agreement", "kl_divergence", "cache_error", "padding_error")
    return "passed", ", ".join(f"{key} {values[key]:.2g}" for key in shown) + f", {len(values['too_loose'])} too loose"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--new-tokens", type=int, default=4)
    arguments, wrong = parser.parse_args(), 0
    for name in arguments.names:
        for what, spec, fault in trials(name):
            began = time.process_time()
            ending, words = outcome(spec, arguments.new_tokens, fault)
            wrong += ending != ("failed" if fault else "passed")
            print(f"{name} {what}: {ending} in {time.process_time() - began:.0f} s of CPU\n  {words}", flush=True)
    print(f"{wrong} wrong verdicts")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
