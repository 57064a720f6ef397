"""Finds the code that computes what an op should return, in float64 on the CPU. Start at `lookup.py`."""

from runner.worker.verify.references.custom import (
    KERNELS,
    THREAD,
    TRAMPOLINE_FILE,
    Kernel,
    announcing_triton_launches,
    computing_reference,
    in_order_of_schema,
    inside_a_kernel,
    kernel_of,
    replacing_kernels,
)
from runner.worker.verify.references.definitions import by_definition
from runner.worker.verify.references.definitions.attention import MASKED_ROWS_ARE_ZERO
from runner.worker.verify.references.definitions.optimizers import adam_update
from runner.worker.verify.references.definitions.tools import IN_FLOAT32, in_float32
from runner.worker.verify.references.lookup import is_quantised_op, is_scaled_product, reference_of, run_in_float64
from runner.worker.verify.references.names import (
    defining_modules,
    differs_on_cpu,
    find,
    has_ops,
    is_custom,
    is_op,
    name_for,
)
from runner.worker.verify.references.registry import Context, NoReference, Reference, Source
