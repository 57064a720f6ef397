"""torch's process-wide settings, which a model or a check may change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch

from runner.worker.pytorch import compat

Flag = tuple[Callable[[], Any], Callable[[Any], Any]]

# Under torch.backends. The per-operator `fp32_precision` comes last, as the older switches overwrite it.
ATTRIBUTES = (
    *(f"cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *(f"cuda.matmul.allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")),
    "mkldnn.enabled",
    "fp32_precision",
    *(f"{owner}.fp32_precision" for owner in ("cudnn", "cuda.matmul", "cudnn.conv", "cudnn.rnn")),
    *(f"mkldnn.{op}.fp32_precision" for op in ("matmul", "conv", "rnn")),
)
# Also under torch.backends. These are only watched and not put back, as the others are around single ops too.
RARE_ATTRIBUTES = (
    "cuda.matmul.allow_fp16_accumulation",
    "cuda.fp16_bf16_reduction_math_sdp_allowed",
    "mkldnn.deterministic",
    "opt_einsum.enabled",
    "quantized.engine",
)
ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


@contextmanager
def preserved_flags() -> Iterator[None]:
    saved = [(read, write, _value(read)) for read, write in _flags()]
    try:
        yield
    finally:
        for read, write, value in saved:
            if value is not None and _value(read) != value:
                write(value)


def flag_values() -> list[Any]:
    return [_value(read) for read, _ in _flags()]


def rare_values() -> list[Any]:
    found = (_value(partial(attrgetter(path), torch.backends)) for path in RARE_ATTRIBUTES)
    return [value() if callable(value) else value for value in found]


def _value(read: Callable[[], Any]) -> Any:
    with suppress(AttributeError, RuntimeError):  # this torch lacks it, or its old and new TF32 switches were mixed
        return read()


@cache
def _flags() -> list[Flag]:
    backends = torch.backends
    return [
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_default_device, lambda _: torch.set_default_device(None)),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
        *(
            (getattr(backends.cuda, f"{name}_sdp_enabled"), getattr(backends.cuda, f"enable_{name}_sdp"))
            for name in ATTENTION_KERNELS
        ),
        *((partial(attrgetter(path), backends), partial(_assign, path)) for path in ATTRIBUTES),
        *((table.copy, partial(_refill, table)) for table in compat.global_hook_tables()),
    ]


def _assign(path: str, value: Any) -> None:
    owner, _, name = f"backends.{path}".rpartition(".")
    setattr(attrgetter(owner)(torch), name, value)


def _refill(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    table.clear()
    table.update(contents)
