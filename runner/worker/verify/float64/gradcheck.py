"""Gradients against finite differences in float64, a call at a time.

float64 runs the same backward formulas as the target, so it shares their mistakes. Checking each call on its own inputs
names the function, and is not misled by a `detach` between two calls.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch import compat
from runner.worker.pytorch.modes import Run, name_of, tensors_in
from runner.worker.verify.float64.documented_gradients import Claim, claim_of

STEP = 1e-6  # of a typical value of each input
LIMIT = 1e-4
SMOOTH = 1e-3  # how closely the differences to either side must agree; they do not across a kink
LARGE, HUGE = 2**18, 2**24  # elements of an input; a comparison takes about ten float64 copies of it
SHORT = 64
MASKED = 1e4  # a value of this size is taken for a mask
DRAWS = 5  # of the weights of a result's elements, at most
POOL = 2**14 - 3  # a prime: random directions repeat with this period, as drawing millions takes seconds
# These only change the shape, the order or the dtype in which elements are seen. They have no backward formula of their
# own: autograd makes the opposite change to the gradient.
RELABELLING = frozenset(
    """view reshape transpose permute t flatten unflatten squeeze unsqueeze contiguous to double float clone type_as
    requires_grad""".split()  # noqa: SIM905
)


class Unjudged(Exception):
    """Finite differences say nothing of a call, for the reason given."""


@dataclass
class GradientCheck:
    compared: int = 0
    wrong: dict[str, float] = field(default_factory=dict)  # torch's own functions, with the relative error
    own: dict[str, float] = field(default_factory=dict)  # the model's own autograd Functions
    unchecked: dict[str, str] = field(default_factory=dict)
    _seen: set[Any] = field(default_factory=set)
    _busy: bool = False

    def narrowed(self, op: Any) -> None:
        """An op has been computed in float32, in which so small a step is lost."""
        if self._busy:
            raise NotImplementedError(f"{op} has no float64")

    def around(self, inner: Run) -> Run:
        """Runs each function through `inner`, and then checks it."""

        def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if self._busy:
                return function(*args, **kwargs)
            result = inner(function, args, kwargs)
            name = name_of(function)
            if name not in RELABELLING:
                with compat.without_function_modes():  # its arguments are float64 and on the host already
                    self._check(name, function, (args, kwargs), args[0] if name == "setitem" else result, self.wrong)
            return result

        return run

    @contextmanager
    def of_own_functions(self) -> Iterator[None]:
        def notice(kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not self._busy and kind.__module__.partition(".")[0] not in ("torch", "runner"):
                with torch.enable_grad():
                    self._check(kind.__name__, kind.apply, (args, kwargs), args, self.own)

        with compat.noticing_functions(notice):
            yield

    def _check(self, name: str, function: Any, given: Any, result: Any, mismatches: dict[str, float]) -> None:
        if not any(tensor.requires_grad for tensor in tensors_in(result)):
            return
        if compat.in_functorch():
            self.unchecked[f"gradient of {name} under torch.func"] = "a call cannot be repeated inside a transform"
            return
        self._busy = True
        try:
            if (key := (name, _signature(name, given))) not in self._seen:
                self._seen.add(key)
                self._compare(name, function, given, mismatches)
        finally:
            self._busy = False

    def _compare(self, name: str, function: Any, given: Any, mismatches: dict[str, float]) -> None:
        try:
            with torch.random.fork_rng(devices=[]), torch.autograd.graph.saved_tensors_hooks(_same, _same):
                claim = claim_of(function, *given)
                claim = replace(claim, given=_shrunk(claim.function, claim.given))
                error = _error(claim)
                if error is not None and error > LIMIT:
                    error = _error(claim, halving=True)
        except Exception as refusal:  # in float64 on the CPU, so this says nothing of the target
            why = str(refusal) if isinstance(refusal, Unjudged) else f"it cannot be repeated: {refusal}"
            self.unchecked[f"gradient of {name}"] = why.partition("\n")[0][:160]
            return
        self.unchecked |= {f"gradient of {name} {part}": why for part, why in claim.left_out.items()}
        self.compared += error is not None
        if error is not None and error > LIMIT:
            mismatches[name] = max(error, mismatches.get(name, 0))


def _shrunk(function: Any, given: Any) -> Any:
    """With the long axes of its large tensors cut short, if the function accepts that. Equal sizes stay equal."""
    tensors = [tensor for tensor in tensors_in(given) if tensor.layout is torch.strided and not tensor.is_nested]
    long = sorted({size for tensor in tensors if tensor.numel() > LARGE for size in tensor.shape if size > SHORT})
    if not long:
        return given
    sizes = {size: min(size, SHORT + 8 * rank) for rank, size in enumerate(long)}
    cut = {id(tensor): tensor[tuple(slice(sizes.get(size)) for size in tensor.shape)] for tensor in tensors}
    short = compat.tree_map_only(Tensor, lambda tensor: cut.get(id(tensor), tensor), given)
    try:
        args, kwargs = compat.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), short)
        function(*args, **kwargs)
    except Exception:
        if max(tensor.numel() for tensor in tensors) > HUGE:
            raise ValueError("it is too large, and does not run on a part of its inputs") from None
        return given
    return short


def _error(claim: Claim, halving: bool = False, still: list[Tensor] | None = None) -> float | None:
    """Returns how far the gradient is from the central difference, along random directions.

    It is None if no result has a gradient. `still` marks, for each input, the elements that are not to be moved.
    """
    given, tensors = claim.given, tensors_in(claim.given)
    if any(tensor.requires_grad and tensor.layout is not torch.strided for tensor in tensors):
        claim.left_out["for a sparse input"] = "finite differences move only dense tensors"
    inputs = {id(t): t.detach() for t in tensors if t.requires_grad and t.layout is torch.strided}
    generator, random_state = torch.Generator().manual_seed(len(inputs)), torch.get_rng_state()

    def call(function: Any, values: list[Tensor]) -> list[Tensor]:
        """On copies, since the function may work in place."""
        own = dict(zip(inputs, values, strict=True))
        copies = {id(tensor): own.get(id(tensor), tensor.detach()).clone() for tensor in tensors}
        args, kwargs = compat.tree_map_only(Tensor, lambda tensor: copies[id(tensor)], given)
        torch.set_rng_state(random_state)
        outputs = [t for t in tensors_in(function(*args, **kwargs)) if t.is_floating_point() or t.is_complex()]
        return [_real(output).flatten() for output in outputs]

    leaves = [tensor.requires_grad_() for tensor in inputs.values()]
    outputs = call(claim.function, leaves)
    live = [output.requires_grad for output in outputs]
    if not leaves or not any(live):
        return None

    def joined(results: list[Tensor]) -> Tensor:
        return torch.cat([result for result, wanted in zip(results, live, strict=True) if wanted])

    def moved(share: float) -> Tensor:
        values = [x + share * step for x, step in zip(leaves, steps, strict=True)]
        return joined(call(claim.slope_of or claim.function, values))

    output = joined(outputs)
    with torch.no_grad():
        steps = [_random_like(leaf, generator) * (STEP * _typical(leaf)) for leaf in leaves]
        # The step that is really taken: an attention mask of huge values absorbs it.
        steps = [((x + step) - x).nan_to_num(0, 0, 0) for x, step in zip(leaves, steps, strict=True)]
        if still:
            steps = [step.masked_fill(marked, 0) for step, marked in zip(steps, still, strict=True)]
        middle = moved(0) if claim.slope_of else output
        up, down = moved(1) - middle, middle - moved(-1)
        central = ((up + down) / 2).nan_to_num(0, 0, 0)
        size = central.abs() + central.abs().median()
        resolved = (middle.abs() * 1e-9 <= size) | ((size == 0) & (middle.abs() < MASKED))
        smooth = ((up - down).abs() <= SMOOTH * size) & resolved
        if halving:  # both sides also agree where a function bends within the step, as a norm of a row of zeros does
            smooth &= (moved(0.5) - moved(-0.5) - central).abs() <= LIMIT / 4 * size
        weights = _telling_weights(central * smooth, generator) * smooth
    if output.numel() and not smooth.any():
        raise Unjudged("no element of its result is smooth on these inputs")
    loss = (output.masked_fill(~smooth, 0) * weights).sum()
    gradients = [g.to_dense() for g in torch.autograd.grad(loss, leaves, materialize_grads=True)]
    if still:
        gradients = [gradient.masked_fill(marked, 0) for gradient, marked in zip(gradients, still, strict=True)]
    terms = torch.cat([(_real(g) * _real(step)).flatten() for g, step in zip(gradients, steps, strict=True)])
    if not terms.isfinite().all():
        # One such element, as of a square root at zero, must not keep the others from being checked.
        not_finite = [~gradient.isfinite() for gradient in gradients]
        if still or all(marked.all() for marked in not_finite):
            raise Unjudged("it is NaN or infinite on these inputs")
        claim.left_out["where it is not finite"] = "finite differences cannot confirm a NaN or an infinity"
        return _error(claim, halving, not_finite)
    scale = max(float(terms.norm()), float((central * weights).norm()))
    return abs(float(terms.sum() - (central * weights).sum())) / scale if scale else 0.0


def _telling_weights(changes: Tensor, generator: torch.Generator) -> Tensor:
    """Draws random weights under which the changes do not happen to cancel, as that would hide a wrong scale."""
    for _ in range(DRAWS):
        weights = _random_like(changes, generator)
        weighted = changes * weights
        if weighted.sum().abs() >= weighted.norm() / 4:
            break
    return weights


def _random_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    count = tensor.numel()
    narrow = torch.complex64 if tensor.is_complex() else torch.float32  # many times faster to draw than float64
    pool = torch.randn(min(count, POOL), generator=generator, dtype=narrow).to(tensor.dtype)
    return (pool.repeat(count // POOL + 1)[:count] if count > POOL else pool).view(tensor.shape)


def _typical(tensor: Tensor) -> float:
    """Not its root mean square, which a mask of huge values would decide."""
    sizes = tensor.flatten()[:: tensor.numel() // 1000 + 1].abs()
    sizes = sizes[(sizes > 0) & (sizes < MASKED)]
    return float(sizes.median()) if sizes.numel() else 1.0


def _real(tensor: Tensor) -> Tensor:
    return torch.stack([tensor.real, tensor.imag], -1) if tensor.is_complex() else tensor


def _same(tensor: Tensor) -> Tensor:
    return tensor.detach()


def _signature(name: str, given: Any) -> str:
    """A backward formula depends on the options and on what is broadcast, but not on sizes or on positions."""

    def sign(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return [size > 1 for size in leaf.shape], leaf.requires_grad, leaf.dtype
        if isinstance(leaf, slice):
            return slice, leaf.step
        is_position = name in ("getitem", "setitem") and isinstance(leaf, int)
        return leaf if isinstance(leaf, (int, float, str)) and not is_position else type(leaf)

    return repr(list(map(sign, compat.tree_leaves(given))))
