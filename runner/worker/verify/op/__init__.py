"""Checks one call of one ATen op against float64, on the inputs that the call really had.

Start at `CallCheck` in `check.py`. It cuts a large call into `pieces/`, and `call.py` judges each piece against its
reference, within the `limits/`. Whatever is special about a particular op is in `table.py`, and reaches the rest of the
code as fields of `OpTraits`.
"""

from runner.worker.verify.op.call import Excuses, Mismatch
from runner.worker.verify.op.check import CallCheck, Place, Sampling
from runner.worker.verify.op.custom import UPSTREAM, FunctionOp, copy_with_layout, traits_of_custom_op, traits_on
from runner.worker.verify.op.evidence import (
    ChecksumEvidence,
    DeviceCall,
    Evidence,
    Layout,
    PieceEvidence,
    RepeatEvidence,
    screen_for,
)
from runner.worker.verify.op.flops import flops_of, is_matmul, is_product
from runner.worker.verify.op.limits.allowances import Allowance, Shortcuts
from runner.worker.verify.op.limits.formula import measure_op
from runner.worker.verify.op.limits.sensitivity import Kind, OpReference, Results, error_of_squaring
from runner.worker.verify.op.pieces.cutting import Pieces
from runner.worker.verify.op.pieces.piece import Piece
from runner.worker.verify.op.table import approximation_error, row_of
from runner.worker.verify.op.traits import OpTraits, Role, traits_of
