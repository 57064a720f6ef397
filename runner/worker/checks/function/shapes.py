"""Chooses the sizes of the named axes.

One choice, the base, is small and awkward, and gets every layout and range of values. The other choices each change
one axis of it, so that their number grows with the sum of the sizes and not with their product.
"""

import itertools
import math
from collections.abc import Iterable, Iterator

from runner.core.contract import CannotCheck
from runner.worker.checks.function.inputs import Inputs, Sizes

# An axis that is last in some matrix is usually cut into blocks, and the others get a program for each index. In the
# base the axes take these primes in turn, so that a kernel which confuses two axes is wrong.
BASE_OF_LAST = (67, 37, 43, 19)
BASE_OF_OTHERS = (5, 7, 3)
AWKWARD = (1, 63, 64, 65, 257)
LONG_LAST, LONG_OTHER = 4099, 1031
# The search for the smallest failure tries these sizes, which are the powers of two and the sizes just past them.
LADDER = sorted({2**power + past for power in range(13) for past in (0, 1)})
MAX_COMBINATIONS = 32  # Up to this number, every combination of the suite's own sizes is tried.
MAX_WORK = 2**19  # The product of the sizes that are chosen here stays under this.
MAX_ELEMENTS = 2**23  # A combination of sizes that gives the inputs more elements is left out, if that loses no size.
TOO_MANY_ELEMENTS = 2**26  # The reference needs some 100 bytes for each, so the case is refused.


class Shapes:
    def __init__(self, inputs: Inputs, listed: dict[str, list[int]]) -> None:
        """`listed` has the suite's own sizes, for the axes that it gives any."""
        self._inputs = inputs
        self.listed = {name: sorted(set(sizes)) for name, sizes in listed.items()}
        self._free = [name for name in inputs.axes if name not in listed]
        for sizes in self.around(self.bases()[0]):
            if (count := inputs.elements(sizes)) > TOO_MANY_ELEMENTS:
                raise CannotCheck(
                    f"with {describe(sizes)} the inputs have {count:,} elements, and the float64 reference takes "
                    f"{TOO_MANY_ELEMENTS:,} at most; use smaller sizes"
                )

    def bases(self) -> list[Sizes]:
        """Returns the candidates for the base. The later ones are for a function that refuses awkward sizes."""
        last, others = itertools.cycle(BASE_OF_LAST), itertools.cycle(BASE_OF_OTHERS)
        if not any(self._inputs.axes.values()):
            others = last
        awkward = {name: next(last if is_last else others) for name, is_last in self._inputs.axes.items()}
        for name, sizes in self.listed.items():
            awkward[name] = next((size for size in sizes if size > 2), sizes[-1])
        aligned = awkward | {name: 64 if self._inputs.axes[name] else 4 for name in self._free}
        square = [awkward | dict.fromkeys(self._free, size) for size in (16, 64, 128)]
        return _distinct(self._fitted(sizes) for sizes in [awkward, aligned, *square, *self.around(awkward)])

    def around(self, base: Sizes) -> list[Sizes]:
        """Returns all the sizes to try, from the smallest up."""
        chosen = [base, base | {name: self._sizes_of(name)[0] for name in base}]
        chosen += [self._fitted(base | dict.fromkeys(self._free, size)) for size in (16, 65)]
        chosen += [self._fitted(base | {name: size}, name) for name in base for size in self._sizes_of(name)]
        combinations: Iterable[Iterable[int]] = itertools.product(*self.listed.values())
        if math.prod(map(len, self.listed.values())) > MAX_COMBINATIONS:
            ranks = range(max(map(len, self.listed.values())))
            combinations = ([sizes[rank % len(sizes)] for sizes in self.listed.values()] for rank in ranks)
        chosen += [self._fitted(base | dict(zip(self.listed, sizes, strict=True))) for sizes in combinations]
        return sorted(_distinct(chosen), key=self._inputs.elements)

    def smaller(self, sizes: Sizes, name: str) -> Iterator[Sizes]:
        """Yields the sizes in which this axis is smaller, from the smallest up."""
        return (sizes | {name: size} for size in self.listed.get(name, LADDER) if size < sizes[name])

    def near(self, sizes: Sizes) -> list[Sizes]:
        """Returns the sizes that differ from these in one axis, from the nearest on."""
        steps = [(name, size) for name in sizes for size in self.listed.get(name, LADDER) if size != sizes[name]]
        steps.sort(key=lambda step: abs(math.log(step[1] / sizes[step[0]])))
        others = (sizes | {name: size} for name, size in steps)
        return [other for other in others if self._inputs.elements(other) <= MAX_ELEMENTS]

    def _sizes_of(self, name: str) -> list[int]:
        is_last = self._inputs.axes[name] or len(self._inputs.axes) == 1
        return self.listed.get(name) or [*AWKWARD, LONG_LAST if is_last else LONG_OTHER]

    def _fitted(self, sizes: Sizes, kept: str = "") -> Sizes:
        """Makes the axes other than `kept` smaller until the sizes are within the bounds, or can shrink no more."""
        sizes = dict(sizes)
        while math.prod(sizes[name] for name in self._free) > MAX_WORK:
            shrinkable = [name for name in self._free if name != kept and sizes[name] > 1]
            name = max(shrinkable, key=lambda name: sizes[name] / (16 if self._inputs.axes[name] else 1))
            sizes[name] = (sizes[name] + 1) // 2
        for name in sorted(sizes.keys() - {kept}, key=lambda name: (-sizes[name], name)):
            while self._inputs.elements(sizes) > MAX_ELEMENTS and (smaller := list(self.smaller(sizes, name))):
                sizes = smaller[-1]
        return sizes


def describe(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items()) or "the given shapes"


def _distinct(choices: Iterable[Sizes]) -> list[Sizes]:
    return list({describe(sizes): sizes for sizes in choices}.values())
