"""The errors of one result against its float64 reference, and ways to leave some of its elements out."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from runner.worker.pytorch.tensors import finite
from runner.worker.verify.compare import Unequal, differing


@dataclass
class Errors:
    """The elements that are being judged. One that is left out is zero in both `expected` and `values`."""

    whole: tuple[Tensor, Tensor]  # The result and its reference with nothing left out, for messages.
    expected: Tensor
    values: Tensor  # The result minus its reference, in float64.
    norm: float  # The L2 norm of `expected`.
    kept: Tensor | None = None  # 0.0 for an element that is rightly not finite, excused or an outlier; otherwise 1.0.
    wrongly_not_finite: Unequal | None = None

    @classmethod
    def of(cls, actual: Tensor, expected: Tensor, left_out: Tensor | None, may_overflow_above: float) -> "Errors":
        """Subtracts the reference. An element may be infinite if its right value is over `may_overflow_above`."""
        values = actual.to(torch.float64, copy=True).sub_(expected)
        if left_out is not None:
            values.masked_fill_(left_out, math.nan)
        if math.isfinite(values.sum()):
            return cls((actual, expected), expected, values, l2_norm(expected))

        found = actual.double()
        kept = values.isfinite()
        overflows = found.isinf() & (expected * found.sign() > may_overflow_above)
        bad = ~kept & differing(found, expected) & ~overflows
        if left_out is not None:
            bad &= ~left_out
        wrong = Unequal.among(bad, found, expected) if bad.any() else None
        rest = expected.where(kept, 0)
        return cls((actual, expected), rest, finite(values), l2_norm(rest), kept.double(), wrong)

    @property
    def rms(self) -> float:
        """The RMS of the reference, not of the errors."""
        return self.norm / math.sqrt(self.expected.numel())

    @property
    def left_out(self) -> Tensor | None:
        return None if self.kept is None else self.kept == 0

    def drop_outliers(self, cutoff: float) -> None:
        """Leaves out, in place, the elements whose right value is `cutoff` or more in magnitude."""
        kept = self.expected.abs().lt_(cutoff)  # Multiplying by ones and zeros is faster than selecting.
        self.expected = self.expected * kept
        self.values.mul_(kept)
        self.kept = kept if self.kept is None else self.kept.mul_(kept)
        self.norm = l2_norm(self.expected)

    def without(self, marked: Tensor) -> "Errors":
        """Returns a copy in which the marked elements are zero."""
        expected = self.expected.masked_fill(marked, 0)
        return replace(self, expected=expected, values=self.values.masked_fill(marked, 0), norm=l2_norm(expected))

    def beyond(self, allowance: Tensor) -> "Errors":
        """Returns a copy that holds only the part of each error that exceeds an absolute allowance."""
        return replace(self, values=self.values - self.values.clamp(-allowance, allowance))


def l2_norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))
