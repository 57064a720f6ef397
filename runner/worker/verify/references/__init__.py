"""Finds the code that computes what an op should give, in float64 on the CPU."""

from runner.worker.verify.references.definitions import NoReference, by_definition, definition_of
from runner.worker.verify.references.definitions.optimizers import adam_update
from runner.worker.verify.references.definitions.tools import IN_FLOAT32
from runner.worker.verify.references.no_float64 import run_in_float64
from runner.worker.verify.references.quantised import is_quantised_op, nearest_quantised, run_quantised
from runner.worker.verify.references.sparse import MEANINGS

__all__ = [
    "IN_FLOAT32",
    "MEANINGS",
    "NoReference",
    "adam_update",
    "by_definition",
    "definition_of",
    "is_quantised_op",
    "nearest_quantised",
    "run_in_float64",
    "run_quantised",
]
