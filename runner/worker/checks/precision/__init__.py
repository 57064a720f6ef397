import os

import torch

from runner.core.contract import Context, Failure, Values, check
from runner.worker.backends.refusal import is_refusal
from runner.worker.checks.precision.bits import PRODUCTS, effective_bits, format_of
from runner.worker.pytorch.dtypes import PRECISIONS

# Each of these variables makes a library compute float32 in a lower precision, whatever torch asks for.
OVERRIDES = (
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "DNNL_DEFAULT_FPMATH_MODE",
    "XLA_USE_BF16",
    "XLA_DOWNCAST_BF16",
)
SUPPORT = {True: "native", False: "emulated", None: "unknown"}
BITS_LOST_IN_SUMS = 2  # A half-precision product may lose this many bits by rounding its partial sums.


@check("precision")
def precision(ctx: Context) -> Values:
    """Measures the precision of float32 products, by default and when IEEE is asked for, and of bf16 and fp16."""
    faults = [fault for product in PRODUCTS for fault in _float32_faults(ctx, product)]
    faults += [fault for name in ("bf16", "fp16") for fault in _half_faults(ctx, name)]
    if faults:
        settings = [f"{name}={os.environ[name]} is set" for name in OVERRIDES if os.environ.get(name, "0") != "0"]
        raise Failure("\n".join([*faults, *settings]))
    return {}


def _float32_faults(ctx: Context, product: str) -> list[str]:
    # The two batch sizes differ, or XLA would reuse the first graph, which was compiled in the other precision.
    default = effective_bits(ctx.backend, product, torch.float32, ctx.seed, batches=3)
    with ctx.backend.float32():
        ieee = effective_bits(ctx.backend, product, torch.float32, ctx.seed, batches=4)
    ctx.report(**{product: format_of(default), f"{product}_bits": default, f"ieee_{product}_bits": ieee})
    ieee_format = format_of(ieee)
    if ieee_format is None or format_of(default) is None:
        return [f"float32 {product} is wrong: {min(default, ieee):g} bits are right, fewer than even bf16 gives"]
    if ieee_format != "fp32":
        name = ieee_format.upper()
        return [f"float32 {product} runs in {name} even when IEEE is asked for: {ieee:g} effective bits of 24"]
    return []


def _half_faults(ctx: Context, name: str) -> list[str]:
    half = PRECISIONS[name]
    native = ctx.backend.native(name)
    try:
        bits = effective_bits(ctx.backend, "matmul", half.dtype, ctx.seed)
    except Exception as error:
        if not is_refusal(error, bool(native)):
            raise
        ctx.report(**{name: "absent"})
        return []
    ctx.report(**{name: SUPPORT[native], f"{name}_bits": bits})
    expected = ctx.backend.product_bits(name) or half.bits
    if bits < expected - BITS_LOST_IN_SUMS:
        return [f"{name} matmul is wrong: {bits:g} bits are right, of {expected}"]
    return []
