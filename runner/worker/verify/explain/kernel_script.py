"""Writes the parts of a reproducer that call a user's kernel. Such a script imports the kernel and its reference."""

from typing import Any

from runner.worker.verify.explain.script_arguments import variable_name
from runner.worker.verify.op import UPSTREAM, FunctionOp, OpTraits
from runner.worker.verify.references import kernel_of

BACKWARD = """from torch.utils._pytree import tree_leaves
ends = zip([*tree_leaves(result), {tensors}], {upstream})
outputs, gradients = zip(*[pair for pair in ends if pair[1] is not None and pair[0].requires_grad])
[{names}] = torch.autograd.grad(outputs, leaves, gradients, materialize_grads=True)"""


def kernel_call(traits: OpTraits, args: list[Any], passed: list[str]) -> str:
    """Returns the statements that call the kernel or, if the script's `upcast` is true, its reference."""
    op: Any = traits.op
    if not (kernel := kernel_of(op)):
        return f"result = torch.ops.{op}({', '.join(passed)})"
    modules = [name.partition(":")[0] for name in (kernel.name, kernel.reference_name) if "::" not in name]
    own, reference = (
        "torch.ops." + name.replace("::", ".") if "::" in name else name.replace(":", ".")
        for name in (kernel.name, kernel.reference_name)
    )
    lines = [f"import {module}" for module in dict.fromkeys(modules)]
    if not isinstance(op, FunctionOp):
        return "\n".join([*lines, f"result = ({reference} if upcast else {own})({', '.join(passed)})"])

    passed = [f"tuple({variable_name(name)})" if name in op.tuples else variable_name(name) for name in op.names]
    passed[op.positional :] = [f"{name}={value}" for name, value in zip(op.names, passed, strict=True)][op.positional :]
    tensors = [
        variable_name(name.partition("[")[0]) + "".join(name.partition("[")[1:]) for name in op.tensor_names(args)
    ]
    if op.gradients:
        lines.append(f"leaves = [{', '.join(f'{tensors[first]}.requires_grad_()' for first, *_ in op.gradients)}]")
        for at, positions in enumerate(op.gradients):
            copy = f"leaves[{at}].clone() if leaves[{at}].is_contiguous() else leaves[{at}]"
            lines.append(" = ".join([*(tensors[position] for position in positions), copy]))
    call = f"result = ({reference} if upcast else {own})({', '.join(passed)})"
    if op.autocast:
        call = f"with torch.autocast({op.autocast[0]!r}, {op.autocast[1]}, enabled=not upcast):\n    {call}"
    lines.append(call)
    if op.gradients:
        lines.append(
            BACKWARD.format(tensors=", ".join(tensors), upstream=UPSTREAM, names=", ".join(op.gradient_names(args)))
        )
    else:
        lines.append("result = result if torch.is_tensor(result) else torch.utils._pytree.tree_leaves(result)")
    return "\n".join(lines)
