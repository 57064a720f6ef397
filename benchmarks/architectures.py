"""Builds architectures of transformers small from their configs, with no `inputs`. Each must pass in fp32 and
bf16, and must fail once one of its ops is 2% off.

    python -m benchmarks.architectures [--seed N] [NAME ...]

The op is drawn from those that the healthy case ran. The verdict says whether the failure names it.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from functools import cache, partial
from typing import Any

from runner import Failure, Skip
from runner.core.process.faults import EXERCISED_OPS
from runner.testing import run_check
from runner.worker.backends import open_backend
from runner.worker.faults.one_op import spoiling
from tests.worker.models.architectures import ARCHITECTURES, saved

CHECKS: dict[str, dict[str, Any]] = {"forward": {}, "backward": {}, "generate": {"new_tokens": 4}}
backend = cache(partial(open_backend, "cpu"))


def trial(check: str, spec: dict[str, Any], dtype: str, seed: int, draw: random.Random) -> tuple[str, str]:
    """Runs the case healthy and then with one wrong op. Returns the verdict, and the op or the reason."""
    case = partial(run_check, check, models={"m": spec}, model="m", dtype=dtype, seed=seed, **CHECKS[check])
    survey: dict[str, list[str]] = {}
    try:
        if warnings := case(during=spoiling(None, backend, survey.update))["warnings"]:
            return "FALSE ALARM", warnings[0]
    except Skip as skip:
        return "INCONCLUSIVE" if skip.applicable else "not applicable", str(skip)
    except Failure as failure:
        return "FALSE ALARM", str(failure)
    op = draw.choice(sorted(survey[EXERCISED_OPS]))
    try:
        case(during=spoiling(op, backend, survey.update))
    except Failure as failure:
        return ("named", op) if op in str(failure) else ("caught end to end", f"{op}: {failure}")
    except Skip as skip:
        return "MISSED", f"{op}: {skip}"
    return "MISSED", op


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES), help=", ".join(ARCHITECTURES))
    parser.add_argument("--seed", type=int, default=0, help="of the inputs, and of the choice of ops")
    arguments = parser.parse_args()
    verdicts: Counter[str] = Counter()
    for name in arguments.names:
        draw = random.Random(f"{name} {arguments.seed}")
        with tempfile.TemporaryDirectory() as folder:
            spec = saved(name, folder)
            for check in CHECKS:
                for dtype in ("fp32", "bf16"):
                    verdict, words = trial(check, spec, dtype, arguments.seed, draw)
                    verdicts[verdict] += 1
                    print(f"{name:9} {check:9} {dtype}  {verdict}: {words}", flush=True)
    print(*(f"{count} {verdict}" for verdict, count in verdicts.items()), sep=", ")
    print(f"{len(arguments.names)} architectures in {time.process_time():.0f} s of CPU")
    return any(map(str.isupper, verdicts))


if __name__ == "__main__":
    sys.exit(main())
