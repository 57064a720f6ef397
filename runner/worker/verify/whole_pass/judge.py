"""Is a pass on the target as close to the reference as its precision allows?"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter

from torch import Tensor

from runner.core.contract import ModelError
from runner.core.trusted import trusted
from runner.worker.models.computation import Computation
from runner.worker.pytorch.dtypes import Precision
from runner.worker.verify.compare import (
    MASK_SIZE,
    MAX_LIMIT,
    Comparison,
    Measure,
    Size,
    Tolerance,
    compare,
    measure_each,
    measure_exactly,
    same_values,
    sizes_of,
    worst,
)
from runner.worker.verify.float64 import BUFFER, Pass, PassOptions, Rounding, coarsest, float64_reference, in_float64

GRADIENT = "gradient of "
ZERO = 1e-9  # a float64 gradient this far below the others is zero in exact arithmetic
DRAWS = 2  # of simulated rounding, which set a limit
MORE_DRAWS = 8  # at most, to be sure that a result over that limit is wrong
SEEDS_TO_TRY = 8  # runs of a model that draws random numbers, to see whether they matter
FEW_ELEMENTS = 64  # the error of so small a tensor varies a great deal from one draw to the next
AMPLE = 2  # times its error: a limit that need not be known to be any wider
HOPELESS = 3  # times its limit: no more draws are needed, for a larger tensor

# A tensor's name, and which of its `sizes_of` it is measured by: 0 is the whole, and the others leave out outliers.
Part = tuple[str, int]


@dataclass(frozen=True)
class Limits:
    """A tensor's limit is `tolerance`, or `margin` times its error under simulated rounding if that is more.

    A suite's `own` tolerance is never widened for a whole tensor. It is for the elements under a tensor's outliers,
    which whoever chose it could not see.
    """

    tolerance: Tolerance
    margin: float = 0.0
    in_advance: bool = False  # simulate even if every tensor is within `tolerance`
    rounding: type[Rounding] = Rounding
    default: Callable[[Precision], float] | None = None  # the tolerance in each precision, unless a suite gave one
    own: bool = False

    @classmethod
    def for_model(cls, model: Computation, options: PassOptions, given: Tolerance | None = None) -> "Limits":
        default = attrgetter("builtin_limit" if model.builtin else "limit")
        return cls(default(options.precision), 5.0, default=default) if given is None else cls(given, 5.0, own=True)

    @classmethod
    def for_layer(cls, options: PassOptions) -> "Limits":
        return cls(options.precision.layer_limit, 2.5, default=attrgetter("layer_limit"))


def gradient_name(parameter: str) -> str:
    return GRADIENT + parameter


@trusted()
def judge_pass(
    model: Computation, options: PassOptions, actual: Pass, limits: Limits, other: Pass | None = None
) -> Comparison:
    """A tensor that is too far off for any limit that means something, but no further than rounding explains, is
    `inconclusive`. `other` is the pass in the other grad mode, whose outputs are held against the same reference.
    """
    expected = float64_reference(model, options, actual)
    asked = expected.asked.union(() if actual.decisions is None else actual.decisions.asked.dtypes)
    if (precision := coarsest(options.precision, asked)) is not options.precision:
        options = replace(options, precision=precision)
        limits = replace(limits, tolerance=limits.default(precision)) if limits.default else limits
        if actual.decisions:
            actual = replace(actual, decisions=actual.decisions.within(options.slack))
            expected = float64_reference(model, options, actual)
    wanted = _named(expected, actual, options.gradients)
    found, sizes = _named(actual, actual, options.gradients), _gradient_sizes(expected)
    found |= _without_padding(actual, expected)
    for name in {*found, *wanted} if actual.buffers is not None else ():
        if name.startswith(BUFFER) and (first := dict(model.held.named_buffers()).get(name[len(BUFFER) :])) is not None:
            found.setdefault(name, first), wanted.setdefault(name, first)  # one side has left it as it was
    diverged = {} if expected.drew_random_numbers else expected.diverged  # random numbers rightly differ
    for name, pair in diverged.items():
        found[name], wanted[name] = pair
    sources = {name: name for name in (*wanted, *found)}  # the reference's tensor for each
    for name, tensor in (_without_padding(other, expected) if other else {}).items():
        twin = f"{name} {other_grad_mode(options)}"
        sources[twin], found[twin] = name, tensor
    for name, tensor in wanted.items():
        if name not in sizes and (tensor.is_floating_point() or tensor.is_complex()):
            sizes[name] = sizes_of(tensor)
    measures: dict[Part, Measure] = {}
    for name, source in sources.items():
        # A suite's own tolerance is not meant for what lies inside the model.
        tolerance = math.inf if name in diverged and (limits.own or not limits.margin) else limits.tolerance
        parts = _measures(name, found.get(name), wanted.get(source), tolerance, sizes.get(source, []))
        measures |= {(name, number): part for number, part in enumerate(parts)}
    if not all(m.ok for m in measures.values()):
        for name in _unrepeatable(model, options, actual, expected):
            measures = {part: m for part, m in measures.items() if part[0] != name}
            measures[name, 0] = Measure(name, 0, inconclusive=True)
    fixed = {part: m for part, m in measures.items() if not limits.margin or (limits.own and not part[1])}
    if widening := {part: m for part, m in measures.items() if part not in fixed}:
        if diverged and actual.decisions:
            actual = replace(actual, decisions=actual.decisions.noting(diverged))
        simulation = _Simulation(model, options, actual, wanted, sizes, limits.margin, limits.rounding)
        measures |= simulation.applied(widening, sources, limits.in_advance and not limits.own)
    measures |= {part: _held_tighter(m, found, wanted, sources, sizes) for part, m in fixed.items()}
    return Comparison(_by_tensor(measures, sources, sizes), precision.name)


def _by_tensor(
    measures: dict[Part, Measure], sources: dict[str, str], sizes: dict[str, list[Size]]
) -> tuple[Measure, ...]:
    """One measure for each tensor: its first mismatch, else what shows it to be inconclusive, else its worst."""
    parts: dict[str, list[Measure]] = {}
    for (name, number), part in measures.items():
        # A tensor's smaller elements can fail it. Otherwise they speak for it only if they are the bulk of it.
        if not number or not part.ok or sizes[sources[name]][number].bulk:
            parts.setdefault(name, []).append(part)
    chosen = []
    for own in parts.values():
        telling = [m for m in own if not m.ok] or [m for m in own if m.inconclusive] or [worst(*own)]
        chosen.append(telling[0])
    return tuple(chosen)


def other_grad_mode(options: PassOptions) -> str:
    return "under no_grad" if options.gradients else "with grad enabled"


def _named(result: Pass, asked: Pass, gradients: bool) -> dict[str, Tensor]:
    """The tensors of `result`, of the kinds that `asked` has."""
    named = dict(result.outputs)
    named |= (result.discrete or {}) if asked.discrete is not None else {}
    named |= (result.buffers or {}) if asked.buffers is not None else {}
    return named | {gradient_name(name): gradient for name, gradient in result.gradients.items() if gradients}


def _measures(
    name: str, found: Tensor | None, wanted: Tensor | None, tolerance: Tolerance, sizes: list[Size]
) -> list[Measure]:
    if found is None or wanted is None or wanted.is_floating_point() or wanted.is_complex():
        return measure_each(name, found, wanted, tolerance, sizes)
    return [replace(measure_exactly(found, wanted), name=name, elements=wanted.numel())]


def _without_padding(result: Pass, expected: Pass) -> dict[str, Tensor]:
    """Its outputs, with the reference's values at the positions that torch's nested-tensor path leaves out."""
    outputs = result.outputs | (result.discrete or {} if result.padding else {})
    for kept in result.padding:
        for name, tensor in outputs.items():
            right = (expected.outputs | (expected.discrete or {})).get(name)
            if right is not None and right.shape == tensor.shape and (mask := _aligned(kept, tensor)) is not None:
                outputs[name] = tensor.to(right.dtype).where(mask, right)
    return outputs


def _aligned(kept: Tensor, output: Tensor) -> Tensor | None:
    """A [batch, length] mask as it lies in an output, if that has such axes."""
    (batch, length), shape = kept.shape, tuple(output.shape)
    if shape[:2] == (batch, length) or shape[:1] == (batch * length,):
        leading = kept if shape[:2] == (batch, length) else kept.flatten()
    elif shape[:2] == (length, batch):
        leading = kept.T
    elif len(shape) == 3 and shape[::2] == (batch, length):
        leading = kept.unsqueeze(1)
    else:
        return None
    return leading[(..., *[None] * (output.ndim - leading.ndim))]


def _gradient_sizes(expected: Pass) -> dict[str, list[Size]]:
    """Each gradient's own sizes or, for one that is zero (an attention key's bias), that of all together."""
    wholes = [sizes[0] for sizes in expected.sizes.values()]
    together = Size(math.hypot(*(size.norm for size in wholes)), max((size.peak for size in wholes), default=0))
    zero = ZERO * min(together.peak, MASK_SIZE)  # one huge gradient must not make zeros of the others
    return {gradient_name(name): [together] if own[0].peak <= zero else own for name, own in expected.sizes.items()}


def _unrepeatable(model: Computation, options: PassOptions, actual: Pass, expected: Pass) -> set[str]:
    """A model that disagrees with itself says nothing of the machine, and would widen its limits without end.

    Returns the integer outputs and the buffers that it draws at random beside outputs that do repeat.
    """
    if any(output.isnan().any() for output in expected.outputs.values()):
        raise ModelError(f"model {model.name!r} gives NaN even in float64 on the CPU; check its inputs and weights")
    random: set[str] = set()
    if actual.repeats and not expected.drew_random_numbers and not (expected.discrete or expected.buffers):
        return random
    for seed in range(SEEDS_TO_TRY):
        again = in_float64(model, options, actual, seed=seed)
        same = compare(again.outputs, expected.outputs, 1e-7)
        if expected.outputs and not same.ok:
            raise ValueError(
                f"model {model.name!r} is random: two float64 runs on the CPU differ in {same.worst.name}. "
                "Turn off its sampling, its dropout or what it carries from call to call, "
                "or select an `output` that does not depend on it"
            )
        first, second = (_named(result, actual, False) for result in (expected, again))
        others = first.keys() - expected.outputs.keys()
        random |= {name for name in others if name not in second or not same_values(first[name], second[name])}
        if not again.drew_random_numbers:
            break
    return random


def _held_tighter(
    own: Measure,
    found: dict[str, Tensor],
    wanted: dict[str, Tensor],
    sources: dict[str, str],
    sizes: dict[str, list[Size]],
) -> Measure:
    """Under a suite's own tolerance, which may be so wide that being within it proves nothing."""
    if not own.ok or not own.elements or own.l2_limit is None:
        return own
    source = sources[own.name]
    error = own.l2
    if own.l2_limit == math.inf:  # `rtol` and `atol` give no relative error
        error = measure_each("", found[own.name], wanted[source], 0, sizes[source][:1])[0].l2
    return replace(own, inconclusive=error > MAX_LIMIT)


@dataclass
class _Simulation:
    """Limits from the error that rounding alone causes in this model. The target's results never widen one."""

    model: Computation
    options: PassOptions
    actual: Pass
    wanted: dict[str, Tensor]
    sizes: dict[str, list[Size]]
    margin: float
    rounding: type[Rounding]

    def applied(self, measures: dict[Part, Measure], sources: dict[str, str], in_advance: bool) -> dict[Part, Measure]:
        widened = dict(measures)
        limited = measures
        for draw in range(MORE_DRAWS):
            bad = [m for m in widened.values() if not m.ok]
            # A draw only ever widens a limit, so once all is within them another cannot change the verdict.
            if any(m.defect for m in bad) or (not bad and (draw >= DRAWS or not in_advance)):
                break
            if draw >= DRAWS and any(m.elements > FEW_ELEMENTS and m.severity > HOPELESS for m in bad):
                break
            # Reading a large gradient takes as long as the pass. What is within its limit has no use for a wider one.
            wanting = bad if draw >= (DRAWS if in_advance else 1) else widened.values()
            # Nor has a tensor any use for a limit that is over the cap, and far over its error.
            enough: dict[str, float] = {}
            for found in wanting:
                if (source := sources[found.name]) in self.wanted:
                    ample = max(MAX_LIMIT, AMPLE * found.l2, AMPLE * found.peak) / self.margin
                    enough[source] = max(ample, enough.get(source, 0))
            healthy = self._draw(draw, enough)
            widened = {(name, n): self._widened(m, healthy.get((sources[name], n))) for (name, n), m in widened.items()}
            limited = dict(widened) if draw < DRAWS else limited
        return {part: self._verdict(measures[part], limited[part], widened[part]) for part in measures}

    @staticmethod
    def _verdict(plain: Measure, limited: Measure, widest: Measure) -> Measure:
        if not widest.ok or plain.l2_limit is None or not plain.elements:
            return plain
        capped = replace(
            limited, l2_limit=min(limited.l2_limit or 0, MAX_LIMIT), peak_limit=min(limited.peak_limit, MAX_LIMIT)
        )
        return capped if capped.ok else replace(widest, inconclusive=True)

    def _widened(self, found: Measure, healthy: Measure | None) -> Measure:
        if healthy is None or found.l2_limit is None:
            return found
        l2_limit, peak_limit = self.margin * healthy.l2, self.margin * healthy.peak
        return replace(found, l2_limit=max(found.l2_limit, l2_limit), peak_limit=max(found.peak_limit, peak_limit))

    def _draw(self, draw: int, enough: dict[str, float]) -> dict[Part, Measure]:
        measures: dict[Part, Measure] = {}

        def note(name: str, tensor: Tensor) -> None:
            if name in enough and name in self.sizes:
                sizes = [replace(size, allowed=0) for size in self.sizes[name]]  # all of the error earns its margin
                parts = measure_each(name, tensor, self.wanted[name], math.inf, sizes, enough[name])
                measures.update({(name, number): part for number, part in enumerate(parts)})

        rounding = self.rounding(self.options, draw, self.actual.arithmetic)
        # The backward pass can end at the last gradient that is wanted, unless it may yet change a buffer that is.
        last = {name.removeprefix(GRADIENT) for name in enough if name.startswith((GRADIENT, BUFFER))}
        receive = (lambda name, gradient: note(gradient_name(name), gradient)) if last else None
        result = in_float64(self.model, self.options, self.actual, receive, rounding, until=last)
        deciding = {name: own for name, (_, own) in result.diverged.items()}
        for name, tensor in (result.outputs | (result.buffers or {}) | deciding).items():
            note(name, tensor)
        return {part: m for part, m in measures.items() if math.isfinite(m.l2 + m.peak)}
