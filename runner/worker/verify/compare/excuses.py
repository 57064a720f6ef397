"""Withdraws a measured mismatch that something other than a fault explains. No other code does so.

An excuse explains some elements of one result, or an error of all of them up to a stated size. The elements that it
does not explain are judged again by themselves. Each excuse that was used stays on the measure, and so is reported.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from runner.core.reasons.excuses import ErrorSize, WhyNot
from runner.worker.verify.compare.measures import Excused, Measure, within


@dataclass(frozen=True)
class Excuse:
    """A reason why some of a result's error is no fault.

    With neither `elements` nor `up_to` it explains any mismatch, as for inputs that changed or a known exception.
    """

    why: WhyNot
    elements: Tensor | None = None  # Marks each element whose error the excuse explains.
    up_to: ErrorSize | None = None  # The largest error of the whole result that the excuse explains.

    def explains_all_of(self, wrong: Measure) -> bool:
        if self.elements is not None:
            return False
        return self.up_to is None or (wrong.size is not None and self.up_to.covers(wrong.size))


def apply_excuses(
    measure: Measure, excuses: Iterable[Excuse], judge_without: Callable[[Tensor], Measure] | None = None
) -> Measure:
    """Returns the measure of what no excuse explains. `judge_without` measures the result without the marked elements.

    `excuses` is read only while a mismatch remains, so a generator can put off computing the costly ones.
    """
    if measure.ok:
        return measure
    left_out: Tensor | None = None
    for excuse in excuses:
        if excuse.explains_all_of(measure):
            used = Excused(excuse.why, str(measure), share=1.0)
            rest = replace(within("it is excused", 0, 0), elements=0)
        elif excuse.elements is not None and judge_without and excuse.elements.any():
            left_out = excuse.elements if left_out is None else left_out | excuse.elements
            used = Excused(excuse.why, str(measure), share=int(left_out.count_nonzero()) / left_out.numel())
            rest = judge_without(left_out)
        else:
            continue
        measure = replace(rest, name=measure.name, excused=(*measure.excused, used))
        if measure.ok:
            break
    return measure
