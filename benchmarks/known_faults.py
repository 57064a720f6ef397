"""How large are the errors that each known fault excuses here, and does anything else go wrong?

python benchmarks/known_faults.py --seeds 20 --target cpu norm pooling
"""

import argparse
import itertools
import sys
from collections import defaultdict

from runner.worker.backends import open_backend
from runner.worker.checks.kernels.families import FAMILIES, table
from runner.worker.checks.kernels.sweep import Sweep
from runner.worker.pytorch.dtypes import PRECISIONS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--seeds", type=int, default=20, help="how many (default: %(default)s)")
    parser.add_argument("--target", default="cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(FAMILIES):
        parser.error(f"no such family: {', '.join(sorted(unknown))}")
    backend, sizes, alarms = open_backend(arguments.target), defaultdict(list), 0
    for family, dtype, seed in itertools.product(arguments.families, ("fp32", "bf16", "fp16"), range(arguments.seeds)):
        backend.seed(seed)
        sweep = Sweep(backend, PRECISIONS[dtype], seed)
        sweep.run(table(family, backend, PRECISIONS[dtype]), lambda name: None)
        for name, finding in sweep.excused_findings:
            sizes[name, finding.call.partition("(")[0], finding.result, dtype].append(finding.size)
        if sweep.failures:
            alarms += 1
            print(f"ALARM in {dtype}: {sweep.verdict()}", flush=True)

    print(f"{'fault':<26}{'op':<22}{'result':<23}{'dtype':<6}{'times':>6}{'error':>9}{'garbage':>9}")
    for (name, op, result, dtype), found in sorted(sizes.items()):
        row = f"{name:<26}{op:<22}{result or 'raises':<23}{dtype:<6}{len(found):>6}"
        if all(found):
            row += f"{max(size.error for size in found):>9.2g}{max(size.garbage for size in found):>9.2g}"
        print(row)
    return int(alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
