"""A script that shows a fault with nothing but torch. This runs in a process of its own."""

import math
import os
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.core.secrets.redaction import Redactor
from runner.core.trusted import trusted
from runner.core.watching import DECLINED
from runner.worker.pytorch.switches import VARIABLES
from runner.worker.verify.compare import as_real, worst
from runner.worker.verify.explain import shrink
from runner.worker.verify.explain.saved_call import SavedCall, load_calls
from runner.worker.verify.op import (
    CONDITIONS,
    OpCall,
    Record,
    describe_call,
    draw_tensors,
    is_sparse,
    named_results,
    split_arguments,
    tensor_records,
    tensors_among,
    traits_of_record,
)
from runner.worker.verify.references import NoReference

SPELLED = 16  # made-up values up to this many are written out
MOST_SPELLED = 2**18
MOST_COMPARED = 8  # elements, where the right ones must be written out
LINE = 116
CLEARLY_WRONG = 1e-3  # an error that float32 does not give a solver, unless its matrix is ill-conditioned
WIDEST = 10  # times the op's own limit

SCRIPT = '''"""{call} is wrong on {device}.

{story}
"""

import sys
{special}
import torch
{setup}

def run(device, wide=False):
    def put(values, strides=None, offset=0, device=device):
        if wide:
            return values.double() if values.is_floating_point() else values.clone()
{put}

{arguments}
    {call_line}
    return {result}


{values}

got = run("{device}")
{right}
gap = (got - right).where((got != right) & ~(got.isnan() & right.isnan()), 0)
error = (gap.{norm}() / right.nan_to_num(0, 0, 0).{norm}().clamp_min(1e-300)).item()
worst = gap.abs().nan_to_num(float("inf")).argsort(descending=True)[:6]
print("right", right[worst].tolist())
print("got  ", got[worst].tolist())
print(f"relative error {{error:.2g}}, limit {limit:.2g}")
sys.exit(0 if error <= {limit:.2g} else 1)
'''
PUT = "        return values.to(device, copy=True)"
PUT_STRIDED = """        strides = strides or values.stride()
        memory = values.new_zeros(offset + 1 + sum((size - 1) * step for size, step in zip(values.shape, strides)))
        once = tuple(slice(None if step else 1) for step in strides)
        memory.as_strided(values.shape, strides, offset)[once] = values[once]
        return memory.to(device).as_strided(values.shape, strides, offset)"""
NORMAL = """def normal(shape, seed, std, mean, low, high):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * std + mean).clamp(low, high)

"""


@dataclass(frozen=True)
class Finding:
    """One result of the call, flattened, and what it should be."""

    name: str
    part: tuple[slice, ...]
    got: Tensor
    right: Tensor
    limit: float
    is_complex: bool
    is_sparse: bool


def main(path: str, error: str) -> int:
    """Writes a script beside the saved examples, and each better one in its place."""
    (whole, piece), switches = load_calls(Path(path))

    def write(example: SavedCall, fails: bool = True) -> None:
        draft = Path(path).with_suffix(".draft")
        draft.write_text(script(example, switches, None if fails else error), encoding="utf-8")
        draft.replace(Path(path).with_suffix(".py"))

    try:
        if not (shrink.made_up(whole, write) or shrink.own_values(piece, write) or shrink.own_values(whole, write)):
            write(piece, fails=False)
    except NoReference:  # no script can show this fault, which is no failure of ours
        Path(path).with_suffix(DECLINED).touch()
    return 0


def script(example: SavedCall, switches: dict[str, Any], error_in_job: str | None = None) -> str:
    """`error_in_job` is given for a call that is right in this process."""
    traits, arguments = traits_of_record(example.record), example.arguments()
    tensors = [tensor.detach().cpu().clone() for tensor in tensors_among(arguments.values())]
    finding, (args, kwargs) = _finding(example), split_arguments(traits, arguments)
    lines, values = _arguments(example, arguments, tensors)
    some = f"[{', '.join(f'{part.start}:{part.stop}' for part in finding.part)}]" * bool(finding.part)
    result = f"{_expression(finding.name)}.cpu(){'.to_dense()' * finding.is_sparse}{some}"
    result = f"torch.view_as_real({result}.resolve_conj())" if finding.is_complex else result
    given = [*traits.arguments[: len(args)], *(f"{name}={_variable(name)}" for name in kwargs)]
    body = "\n".join(lines)
    fields = {
        "call": describe_call(traits, tuple(args), kwargs),
        "device": example.device,
        "story": _story(example, error_in_job is not None),
        "special": "from math import inf, nan\n" * any(word in body + values for word in ("inf", "nan")),
        "setup": "".join(f"\ntorch.{path} = {value}" for path, value in switches.items()) + "\n" * bool(switches),
        "put": PUT_STRIDED if "strides=" in body or "offset=" in body else PUT,
        "arguments": textwrap.indent(body, "    "),
        "call_line": f"{'result = ' * finding.name.startswith('output')}torch.ops.{traits.op}"
        f"({', '.join(name if '=' in name else _variable(name) for name in given)})",
        "result": f"{result}.double().flatten()",
        "values": values,
        "right": 'right = run("cpu", wide=True)',
    }
    norm, error = _clearest(finding.got, finding.right)
    with suppress(ValueError):  # a NaN has no size
        error = float(error_in_job) if error_in_job else error
    limit = min(error / 2 if error > 0 else 1, WIDEST * finding.limit)
    if not _float64_shows(SCRIPT.format(**fields, norm=norm, limit=limit), finding, limit):
        at = _gaps(finding.got, finding.right).argsort(descending=True)[:MOST_COMPARED].sort().values
        chosen = f"got = got[{at.tolist()}]\n" * (len(at) < len(finding.got))
        fields["right"] = f"{chosen}right = {_literal(finding.right[at])}  # by the op's definition, in float64"
        fields["special"] = fields["special"] or "from math import inf, nan\n" * (
            not finding.right[at].isfinite().all()
        )
        norm, fewer = _clearest(finding.got[at], finding.right[at])
        limit = limit if error_in_job or not fewer > 0 else min(fewer / 2, WIDEST * finding.limit)
    return SCRIPT.format(**fields, norm=norm, limit=limit)


def _finding(example: SavedCall) -> Finding:
    check, returned = example.checked()
    if not check.measures:
        raise ValueError(f"the call cannot be judged in a new process: {check.why_not}")
    results, piece = named_results(check.traits, check.args, check.kwargs, returned), check.piece
    measure = worst(*check.measures)
    if not measure.name or (piece.stored and piece.place("", results)):
        raise NoReference("its result is sparse, and is malformed or too large to be made dense")
    parts, by_residuals = piece.results(results), check.traits.name in CONDITIONS
    with trusted():
        call = OpCall(check.traits, piece.args, piece.kwargs, check.device.type, piece.stored)
        expected = call.expected(parts, check.arithmetic)
    if by_residuals:
        name = _furthest(parts, expected, measure.limit)
    else:
        name = max((name for name in parts if measure.name.startswith(name)), key=len)
    whole = name if piece.item is None else name.replace("[0]", f"[{piece.item}]")
    part = piece.part(name, results[whole]) or () if piece.cuts else ()
    got, right = (as_real(tensor).double().flatten() for tensor in (parts[name], expected[name]))
    if got.shape != right.shape:
        raise ValueError("its result has the wrong shape, which the fault's own message shows")
    exact = not parts[name].is_floating_point() or not measure.limit
    fallback = 0 if exact and not parts[name].is_floating_point() else torch.finfo(as_real(parts[name]).dtype).eps
    limit = 1 if by_residuals else measure.limit or fallback  # a residual's limit says nothing of the result's error
    return Finding(whole, part, got, right, limit, parts[name].is_complex(), is_sparse(results[whole]))


def _furthest(results: dict[str, Tensor], expected: dict[str, Tensor], limit: float) -> str:
    """Of a solver's or a factorisation's results that have only one right value, the one that is most clearly wrong."""
    errors = {
        name: _clearest(as_real(results[name]).double(), as_real(right).double())[1]
        for name, right in expected.items()
        if right.numel() and right.shape == results[name].shape
    }
    if not errors or not max(errors.values()) > max(WIDEST * limit, CLEARLY_WRONG):
        raise NoReference("the result that is wrong has several right values")
    return max(errors, key=errors.__getitem__)


def _clearest(got: Tensor, right: Tensor) -> tuple[str, float]:
    """The norm in which the error stands out more. Rounding is about three times as large in the maximum."""
    gaps, sizes = _gaps(got, right), right.nan_to_num(0, 0, 0).abs()
    whole, peak = (float(size(gaps) / size(sizes).clamp_min(1e-300)) for size in (Tensor.norm, Tensor.max))
    return ("abs().max", peak) if peak > 3 * whole else ("norm", whole)


def _gaps(got: Tensor, right: Tensor) -> Tensor:
    same = (got == right) | (got.isnan() & right.isnan())
    return (got - right).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _float64_shows(text: str, finding: Finding, limit: float) -> bool:
    """The CPU may lack the op, or share its fault."""
    names: dict[str, Any] = {}
    with suppress(Exception):
        exec(text.partition("\ngot = run(")[0], names)
        return _clearest(names["run"]("cpu", wide=True), finding.right)[1] <= limit / 8
    return False


def _arguments(example: SavedCall, arguments: dict[str, Any], tensors: list[Tensor]) -> tuple[list[str], str]:
    """The lines that make each argument, and those that give the tensors' values."""
    remaining, values = iter(tensors), []
    records = {id(record): (at, record) for at, record in enumerate(tensor_records(example.record))}
    made_up = draw_tensors(example.record) if example.values is None else []

    def code(name: str, value: Any, record: Any) -> str:
        if isinstance(value, list):
            items = enumerate(zip(value, record, strict=True))
            return f"[{', '.join(code(f'{name}{at}', item, its) for at, (item, its) in items)}]"
        if isinstance(value, Tensor):
            tensor, (at, record) = next(remaining), records.get(id(record), (None, {}))
            seeded = made_up and at is not None and made_up[at].shape == tensor.shape and made_up[at].equal(tensor)
            values.append(f"{name.upper()} = {_drawing(tensor, record, at) if seeded else _literal(tensor)}")
            layout = {
                "strides": not value.is_contiguous() and list(value.stride()),
                "offset": value.storage_offset() % 16,
                "device": value.is_cpu and example.device != "cpu" and '"cpu"',
            }
            return f"put({name.upper()}{''.join(f', {key}={given}' for key, given in layout.items() if given)})"
        if isinstance(value, torch.device):
            return '"cpu"' if value.type == "cpu" and example.device != "cpu" else "device"
        floating = isinstance(value, torch.dtype) and value.is_floating_point
        return f"torch.float64 if wide else {value}" if floating else repr(value)

    given = example.record["arguments"]
    lines = [f"{_variable(name)} = {code(name, value, given[name])}" for name, value in arguments.items()]
    text = "\n".join(values)
    return lines, (NORMAL + "\n") * ("normal(" in text) + text


def _drawing(tensor: Tensor, record: Record, seed: Any) -> str:
    """Code that gives what `draw_tensors` does, where that is shorter than the values themselves."""
    values, shape = record.get("values", {}), list(tensor.shape)
    if tensor.numel() > SPELLED and values.keys() == {"std", "mean", "low", "high"} and not tensor.is_complex():
        return f"normal({shape}, {seed}, {', '.join(f'{key}={values[key]}' for key in values)}).to({tensor.dtype})"
    if tensor.numel() > SPELLED and values.keys() == {"low", "high"}:
        bounds = values["low"], min(values["high"] + 1, 2**63 - 1)
        if torch.randint(*bounds, shape, generator=torch.Generator().manual_seed(seed)).to(tensor.dtype).equal(tensor):
            generator = f"torch.Generator().manual_seed({seed})"
            return f"torch.randint({bounds[0]}, {bounds[1]}, {shape}, generator={generator}).to({tensor.dtype})"
    return _literal(tensor)


def _literal(tensor: Tensor) -> str:
    if tensor.numel() > MOST_SPELLED:
        raise ValueError(f"it needs {tensor.numel():,} of the job's own values, which no script can hold")
    flat = tensor.flatten()
    if tensor.is_floating_point() and tensor.dtype is not torch.float64:
        digits = 9 if tensor.dtype is torch.float32 else 5  # the fewest that tell every two values apart
        numbers = ", ".join(f"{value:.{digits}g}" for value in flat.double().tolist())
    else:
        numbers = repr(flat.tolist())[1:-1]
    if len(numbers) > LINE // 2:
        numbers = f"\n{textwrap.indent(textwrap.fill(numbers, LINE, break_on_hyphens=False), '    ')}\n"
    return f"torch.tensor([{numbers}], dtype={tensor.dtype})" + f".view({list(tensor.shape)})" * (tensor.ndim != 1)


def _expression(result: str) -> str:
    """For a result that the checker names `output`, `output 1[2]` or `self[2]`."""
    name, bracket, item = result.partition("[")
    if name.startswith("output"):
        return f"result{''.join(f'[{number}]' for number in name.split()[1:])}{bracket}{item}"
    return f"{_variable(name)}{bracket}{item}"


def _variable(argument: str) -> str:
    """A tensor's values have its name in capitals, which an argument such as `A` would hide."""
    taken = argument.isupper() or argument in ("device", "wide", "put", "from", "result", "lambda")
    return f"{argument}_" if taken else argument


def _story(example: SavedCall, only_in_job: bool) -> str:
    values = "Its values are made up." if example.values is None else "It needs the job's own values, which are below."
    rare = " It failed only inside the job, and passed in a new process." * only_in_job
    device = torch.device(example.device)
    with suppress(Exception):
        rare += f" The device is: {getattr(torch, device.type).get_device_name(device.index)}.".replace('"', "")
    redact, names = Redactor(), sorted(filter(VARIABLES.fullmatch, os.environ))
    if variables := [f"{name}={redact.variable(name, os.environ[name])}" for name in names]:
        rare += f" It ran with {' '.join(variables)} in the environment.".replace('"', "")
    text = f"Found by `runner watch`, with torch {torch.__version__}. {values}{rare} "
    text += "It exits 1 while the fault is there, and 0 once it is gone."
    return textwrap.fill(text, LINE, break_long_words=False, break_on_hyphens=False).replace("\\", "/")
