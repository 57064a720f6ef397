"""Compares one tensor with another on the CPU, and returns the result as data."""

from runner.worker.verify.compare.approximate import (
    MAX_LIMIT,
    USELESS_LIMIT,
    compare,
    error_size,
    garbage_among,
    measure,
    measure_each,
    measure_exactly,
)
from runner.worker.verify.compare.exact import Unequal, differing, same_bits, same_tensors, same_values, unequal
from runner.worker.verify.compare.excuses import Excuse, apply_excuses
from runner.worker.verify.compare.measures import Comparison, Excused, Measure, defect, within, worst
from runner.worker.verify.compare.outliers import MASK_SIZE, OUTLIER_RATIO, outlier_cutoffs
from runner.worker.verify.compare.sizes import Size, size_of, sizes_of
