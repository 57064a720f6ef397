"""Hold the definitions of fused ops against torch's float64 kernels, on torch's own OpInfo samples, and time them.

python benchmarks/definitions.py [--speed] [part of an OpInfo's name ...]

It needs `pip install expecttest`. A disagreement is a mistake in a definition or a fault of torch.
"""

import argparse
import sys
import time
import timeit
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional as F

from runner.worker.pytorch.modes import Ops
from runner.worker.verify.references.definitions import definition_of

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.worker.verify.references.defined import Compared, backward


def agreement(names: list[str]) -> int:
    from torch.testing._internal.common_methods_invocations import op_db

    compared, wrong = Compared(1e-7), Counter()  # a few float64 kernels have float32 constants
    for info in op_db:
        if (names and not any(name in info.name for name in names)) or not info.supports_dtype(torch.float64, "cpu"):
            continue
        before = compared.calls.total()
        for number, sample in enumerate(info.sample_inputs("cpu", torch.float64, requires_grad=info.supports_autograd)):
            with compared, suppress(Exception):  # torch refuses some of its own samples, or their backward
                backward(info(sample.input, *sample.args, **sample.kwargs))
            for op, message in compared.disagreements:
                wrong[op] += 1
                if wrong[op] <= 3:
                    print(f"{op} on sample {number} of {info.name}: {message}", flush=True)
            compared.disagreements.clear()
            if number > 5 and before == compared.calls.total() and not info.name.startswith("nn."):
                break
    for op, count in sorted(compared.calls.items()):
        print(f"{count:6} calls {wrong[op]:4} wrong  {op}")
    print(f"{compared.calls.total()} calls of {len(compared.calls)} ops; {wrong.total()} disagree")
    print("no reference:", dict(compared.refusals))
    return bool(wrong)


def speed() -> int:
    layers = {
        "layer norm": lambda x: F.layer_norm(x, x.shape[-1:], x[0, 0, 0], x[0, 0, 1]),
        "batch norm": lambda x: F.batch_norm(x, *torch.ones(2, x.shape[1], dtype=x.dtype), training=True),
        "softmax": lambda x: x.softmax(-1),
        "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        "average pool": lambda x: F.avg_pool2d(x, 2),
        "max pool": lambda x: F.max_pool2d(x, 3, 2),
        "resize": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        "gelu": F.gelu,
    }
    times: dict[str, list[str]] = {}

    def timed(op, args, kwargs, number):
        if definition := definition_of(op):
            dense = [arg.contiguous() if isinstance(arg, torch.Tensor) else arg for arg in args]
            runs = partial(definition, dense, kwargs, "cpu"), partial(op, *dense, **kwargs)
            best = [
                min(timeit.repeat(run, timer=time.process_time, number=number, repeat=5)) / number * 1e3 for run in runs
            ]
            times.setdefault(op.overloadpacket.__name__, []).append("{:8.2f} ({:6.2f})".format(*best))
        return op(*args, **kwargs)

    for shape, number in (((2, 4, 16, 16), 100), ((4, 16, 256, 256), 1)):
        for layer in layers.values():
            with Ops(partial(timed, number=number)):
                layer(torch.randn(shape, dtype=torch.float64, requires_grad=True)).sum().backward()
    print("milliseconds for the definition (and torch's float64 kernel), on 2,048 and on 4 million elements")
    for name, row in times.items():
        print(*row, name)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    sys.exit(speed() if options.speed else agreement(options.names))
