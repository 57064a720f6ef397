"""What the gradient of a function is meant to be, where torch documents something other than its plain slope.

Each entry of `RESTATED` turns such a call into a `Claim` that finite differences can test. If a part of the call cannot
be tested, the claim names that part as left out.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.worker.pytorch import compat
from runner.worker.pytorch.modes import name_of

Arguments = dict[str, Any]  # by name
Function = Callable[..., Any]
TABLE_SIDE = 64  # the most rows and columns of an embedding's table that are checked


@dataclass(frozen=True)
class Claim:
    """A statement to test: autograd's gradient of `function` at `given` equals the slope of `slope_of` there.

    Without `slope_of`, it equals the slope of `function` itself.
    """

    function: Function
    given: Any  # positional arguments and keyword arguments
    slope_of: Function | None = None
    left_out: dict[str, str] = field(default_factory=dict)  # the part of the call that this does not cover, and why


def claim_of(function: Function, args: tuple[Any, ...], kwargs: Arguments) -> Claim:
    """Returns the claim that finite differences should test for this call."""
    if name_of(function) == "setitem":  # its result is the tensor that it writes to
        return Claim(lambda tensor, *rest: (function(tensor, *rest), tensor), (args, kwargs))
    restate = RESTATED.get(name_of(function))
    if not restate:
        return Claim(function, (args, kwargs))
    positional = _parameter_names(function, len(args))

    def by_name(**named: Any) -> Any:
        leading = [named.pop(name) for name in positional]
        return function(*leading, **named)

    return restate(by_name, dict(zip(positional, args, strict=True)) | kwargs)


def _parameter_names(function: Function, count: int) -> list[str]:
    """Returns the names of a function's first parameters. A built-in function has them only in its op's schema."""
    if inspect.isfunction(function):
        return list(inspect.signature(function).parameters)[:count]
    op = getattr(torch.ops.aten, function.__name__.partition(".")[0])
    schemas = (compat.schema_of(getattr(op, overload)) for overload in ("default", *op.overloads()))
    names = ([argument.name for argument in schema.arguments if not argument.kwarg_only] for schema in schemas)
    return next(enough for enough in names if len(enough) >= count)[:count]


# --- Embeddings, losses and straight-through estimators


def _embedding(function: Function, named: Arguments) -> Claim:
    """The padding row counts as a constant, so its gradient must be zero."""
    left_out = {}
    if named.get("scale_grad_by_freq"):
        named["scale_grad_by_freq"] = False
        left_out["with scale_grad_by_freq"] = "it scales the slope on purpose, so the call was checked without it"
    if named.get("max_norm") is not None:
        named["max_norm"] = None
        left_out["with max_norm"] = "it rescales the weight outside autograd, so the call was checked without it"

    # A corner of the table shows the formula as well as a whole vocabulary would.
    indices = "indices" if "indices" in named else "input"
    all_rows, rows = len(named["weight"]), min(len(named["weight"]), TABLE_SIDE)
    named |= {"weight": named["weight"][:rows, :TABLE_SIDE], indices: named[indices] % rows}
    if named.get("padding_idx") is None or (indices == "indices" and named["padding_idx"] == -1):  # the op's "none"
        return Claim(function, ((), named), left_out=left_out)
    named["padding_idx"] = named["padding_idx"] % all_rows % rows

    def with_constant_padding(weight: Tensor, **rest: Any) -> Any:
        return function(weight=weight.index_fill(0, torch.tensor(rest["padding_idx"]), 0), **rest)

    return Claim(function, ((), named), with_constant_padding, left_out)


def _ctc_loss(function: Function, named: Arguments) -> Claim:
    """The gradient of `ctc_loss` is right only once it has gone back through the log-softmax of its input."""
    return Claim(lambda log_probs, **rest: function(log_probs=log_probs.log_softmax(-1), **rest), ((), named))


def _gumbel_softmax(function: Function, named: Arguments) -> Claim:
    """A hard sample is differentiated as if it were the soft one."""
    return Claim(function, ((), named), lambda **moved: function(**moved | {"hard": False}))


def _fake_quantize(function: Function, named: Arguments) -> Claim:
    """The gradient goes straight through the rounding, and is zero for an element that is clamped."""

    def unrounded(**moved: Any) -> Tensor:
        wider = moved | {"quant_min": moved["quant_min"] - 1, "quant_max": moved["quant_max"] + 1}
        return moved[_first(moved)] * (function(**moved) == function(**wider))

    return Claim(function, ((), named), unrounded)


# --- Linear algebra
#
# These have a slope only at a matrix of full rank with distinct eigenvalues, and finite differences must keep some
# distance from any other. So each formula is checked on a well-conditioned matrix of the same shape and dtype.


def _on_matrix(
    function: Function, named: Arguments, key: str, form: Function = Tensor.clone, unique: Function | None = None
) -> Claim:
    """Returns a claim about the call with a well-conditioned matrix in the place of the argument `key`.

    `form` gives that matrix the structure that the function needs. `unique` removes what is arbitrary in the results.
    """

    def restricted(**moved: Any) -> Any:
        results = function(**moved | {key: form(moved[key])})
        return unique(*results) if unique and isinstance(results, tuple) else results

    like, generator = named[key], torch.Generator().manual_seed(0)
    rows, columns = like.shape[-2:]
    diagonal = torch.eye(rows, columns, dtype=like.dtype) * torch.linspace(1, 2, columns, dtype=torch.float64)
    noise = torch.randn(like.shape, generator=generator, dtype=like.dtype) / (5 * max(rows, columns, 1) ** 0.5)
    return Claim(restricted, ((), named | {key: (diagonal + noise).requires_grad_(like.requires_grad)}))


def _of_hermitian(function: Function, named: Arguments) -> Claim:
    """The function reads only one triangle, and its gradient holds for a step that keeps the matrix symmetric."""
    return _on_matrix(function, named, _first(named), _hermitian)


def _of_cholesky_factor(function: Function, named: Arguments) -> Claim:
    """The factor is triangular, with a real diagonal."""
    triangle = Tensor.triu if named.get("upper") else Tensor.tril
    key = "input2" if "input2" in named else _first(named)
    return _on_matrix(function, named, key, lambda matrix: triangle(_hermitian(matrix)))


def _eigh(function: Function, named: Arguments) -> Claim:
    return _on_matrix(function, named, _first(named), _hermitian, _unique_eigenpairs)


def _eig(function: Function, named: Arguments) -> Claim:
    """This also serves the functions that give only the eigenvalues or singular values of a general matrix."""
    return _on_matrix(function, named, _first(named), unique=_unique_eigenpairs)


def _svd(function: Function, named: Arguments, conjugated: bool = True) -> Claim:
    """`linalg.svd` gives the right singular vectors as conjugated rows, and `torch.svd` gives them as columns."""

    def unique(left: Tensor, values: Tensor, right: Tensor) -> list[Tensor]:
        if not named.get("compute_uv", True):
            return [values]
        rank = values.shape[-1]
        left, right = left[..., :rank], (right.mH if conjugated else right)[..., :rank]
        return [values, _without_phase(torch.cat([left, right], -2))]  # the two vectors of a pair share their phase

    claim, shape = _on_matrix(function, named, _first(named), unique=unique), named[_first(named)].shape
    if shape[-1] != shape[-2] and named.get("full_matrices", conjugated or not named.get("some", True)):
        claim.left_out["beyond the rank"] = "those singular vectors are an arbitrary basis, and torch ignores them"
    return claim


def _pseudoinverse(function: Function, named: Arguments) -> Claim:
    """A pseudoinverse or a least-squares solution is checked at full rank. At a lower rank it jumps with a step."""
    key = _first(named)
    cutoffs = {name: named[name] * 0 for name in ("rcond", "atol", "rtol") if named.get(name) is not None}
    claim = _on_matrix(function, named | cutoffs, key, _hermitian if named.get("hermitian") else Tensor.clone)
    matrix = named[key].detach()
    if cutoffs or (torch.linalg.matrix_rank(matrix) < min(matrix.shape[-2:])).any():
        claim.left_out["below full rank"] = "it jumps where the rank changes, so it was checked at full rank"
    return claim


def _hermitian(matrix: Tensor) -> Tensor:
    return (matrix + matrix.mH) / 2


def _unique_eigenpairs(values: Tensor, vectors: Tensor) -> list[Tensor]:
    return [values, _without_phase(vectors)]


def _without_phase(vectors: Tensor) -> Tensor:
    """Multiplies each column by the conjugate of its sum, which cancels its arbitrary sign or phase."""
    return vectors * vectors.sum(-2, keepdim=True).conj()


def _first(named: Arguments) -> str:
    """Returns the name under which the first tensor was given."""
    return next(name for name in ("self", "input", "A", "L") if name in named)


RESTATED: dict[str, Callable[..., Claim]] = {
    "embedding": _embedding,
    "embedding_bag": _embedding,
    "ctc_loss": _ctc_loss,
    "gumbel_softmax": _gumbel_softmax,
    "fake_quantize_per_tensor_affine": _fake_quantize,
    "fake_quantize_per_channel_affine": _fake_quantize,
    "cholesky": _of_hermitian,
    "linalg_cholesky": _of_hermitian,
    "linalg_cholesky_ex": _of_hermitian,
    "cholesky_solve": _of_cholesky_factor,
    "cholesky_inverse": _of_cholesky_factor,
    "linalg_eigh": _eigh,
    "linalg_eigvalsh": _of_hermitian,
    "linalg_eig": _eig,
    "linalg_eigvals": _eig,
    "linalg_svd": _svd,
    "linalg_svdvals": _eig,
    "svd": partial(_svd, conjugated=False),
    "linalg_pinv": _pseudoinverse,
    "pinverse": _pseudoinverse,
    "linalg_lstsq": _pseudoinverse,
}
