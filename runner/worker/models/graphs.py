"""Models that are graphs rather than Python: the files of `torch.export`, and TorchScript, frozen or not.

A graph names the device on which it was made, and a frozen one has its weights as constants. Here each becomes an
ordinary module, which can be copied, cast and moved.
"""

import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from runner.core.contract import CannotCheck
from runner.worker.models.inputs import Arguments
from runner.worker.pytorch import compat

# This names an empty buffer that moves with the module, so that the graph can read its device from it.
ANCHOR = "device_anchor"
# TorchScript knows the float dtypes by these numbers.
FLOATS = {5: torch.float16, 6: torch.float32, 15: torch.bfloat16}
# These nodes reach into the module itself, so the weights of a graph that has one cannot be made its arguments.
UNLIFTABLE = re.compile(r"prim::(SetAttr|CallMethod|ModuleContainerIndex|fork)")


def load_graph(path: str) -> tuple[nn.Module, Arguments | None]:
    """Returns the model in a file, and the inputs with which it was exported if the file has those."""
    try:
        with zipfile.ZipFile(path) as archive:
            scripted = any(re.fullmatch(r"[^/]+/constants\.pkl", name) for name in archive.namelist())
        if scripted:
            return torch.jit.load(path, map_location="cpu"), None
        program = torch.export.load(path)
        examples = program.example_inputs
        return program.module(), examples and Arguments(*examples).map(lambda tensor: _plain(tensor.detach().cpu()))
    except Exception as error:
        reason = str(error).partition("\n")[0][:200]
        raise CannotCheck(
            f"{path} is not a model that torch {torch.__version__} can load ({reason}); "
            "`exported` takes a file of `torch.export.save` or `torch.jit.save`, and a state dict goes under `weights`"
        ) from None


def _plain(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def movable(module: nn.Module, from_file: bool) -> nn.Module:
    """Returns a module that can be copied, cast and moved. A scripted one from the user's code stays, unless frozen."""
    if isinstance(module, torch.jit.ScriptModule) and (from_file or not list(module.parameters())):
        if not hasattr(module, "forward") or not hasattr(module.forward, "graph"):
            raise CannotCheck("this TorchScript module has no `forward`; call its method from a module of your own")
        return module if UNLIFTABLE.search(text_of_graphs(module)) else Scripted(module)
    if isinstance(module, GraphModule) and hasattr(module, "_in_spec"):
        _tie(module)
        for part in [part for part in module.modules() if isinstance(part, GraphModule)]:
            _unpin(part)
        if isinstance(guards := getattr(module, "_guards_fn", None), nn.Module):
            guards.forward = partial(_guarded, guards.forward)
    return module


def _tie(module: nn.Module) -> None:
    """Ties weights again. A tied weight loads as two parameters over one memory, and the graph reads only one."""
    first: dict[Any, nn.Parameter] = {}
    for part in module.modules():
        for name, weight in list(part.named_parameters(recurse=False)):
            if type(weight) is nn.Parameter and weight.layout is torch.strided and weight.numel():
                place = weight.data_ptr(), weight.shape, weight.stride(), weight.dtype
                setattr(part, name, first.setdefault(place, weight))


def _guarded(guards: Callable[..., None], *inputs: Any) -> None:
    try:
        guards(*inputs)
    except AssertionError as error:
        raise CannotCheck(
            f"the `inputs` are not of the shapes for which this model was exported ({error}); "
            "leave them out, to use the file's own"
        ) from None


def is_scripted(module: nn.Module) -> bool:
    """Returns whether a part of the module runs as TorchScript, whose calls cannot be seen from Python."""
    return any(isinstance(part, (Scripted, torch.jit.ScriptModule)) for part in module.modules())


def text_of_graphs(module: nn.Module) -> str:
    return "".join(str(graph) for graph in _script_graphs(module))


def names_a_dtype(module: nn.Module) -> bool:
    """Returns whether the module is a graph that casts to a float dtype or creates one, and so runs only as saved."""
    if isinstance(module, Scripted):
        return any(_dtype_in(node) for node in _nodes(module.script.graph))
    parts = (part for part in module.modules() if isinstance(part, GraphModule) and hasattr(part, ANCHOR))
    values = (value for part in parts for node in part.graph.nodes for value in (*node.args, *node.kwargs.values()))
    return any(value in FLOATS.values() for value in values if isinstance(value, torch.dtype))


def _unpin(module: GraphModule) -> None:
    """Edits an exported graph to use the device that it has been moved to, and not the one that it was made on."""
    graph = module.graph
    module.register_buffer(ANCHOR, torch.empty(0, dtype=torch.int64), persistent=False)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        device = graph.call_function(getattr, (graph.get_attr(ANCHOR), "device"))
    for node in list(graph.nodes):
        if "_assert_tensor_metadata" in str(node.target):
            graph.erase_node(node)
        elif node.op == "call_function":
            node.target = _cond if node.target is torch.ops.higher_order.cond else node.target
            node.args = tuple(_or_device(value, device) for value in node.args)
            node.kwargs = {key: _or_device(value, device) for key, value in node.kwargs.items()}
    for part in module.modules():
        for name in [name for name, value in vars(part).items() if isinstance(value, Tensor)]:
            part.register_buffer(name, vars(part).pop(name), persistent=False)  # a constant
    module.recompile()


def _cond(holds: Any, then: Callable[..., Any], otherwise: Callable[..., Any], operands: Any) -> Any:
    """Does what `torch.cond` does in plain Python, where the ops of the branch can be seen."""
    return (then if holds else otherwise)(*operands)


def _or_device(value: Any, device: Node) -> Any:
    return device if isinstance(value, torch.device) else value


class Script:
    """What the copies of a `Scripted` share."""

    def __init__(self, module: Any) -> None:
        self.module, self.graph, self.names = module, module.inlined_graph, list[str]()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Script":
        return self


class Scripted(nn.Module):
    """A TorchScript module's own graph, called with its device and its tensors as further arguments."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.script = script = Script(module)
        self.register_buffer(ANCHOR, torch.empty(0, dtype=torch.int64), persistent=False)
        graph, twins = script.graph, dict[int, Tensor]()
        paths, trained = {next(graph.inputs()).unique(): ""}, dict(module.named_parameters(remove_duplicate=False))
        device, inputs = graph.addInput().setType(torch.DeviceObjType.get()), dict[str, Any]()

        def lifted(name: str, tensor: Tensor, parameter: bool) -> Any:
            if name not in inputs:
                twin = nn.Parameter(tensor.detach(), tensor.requires_grad) if parameter else tensor
                self._hold(name, twins.setdefault(id(tensor), twin))
                inputs[name] = graph.addInput().setType(torch.TensorType.get())
            return inputs[name]

        def constant(tensor: Tensor) -> Any:
            return lifted(f"constants.{len(inputs)}", tensor, tensor.is_floating_point())

        for node in list(_nodes(graph)):
            if node.kind() == "prim::GetAttr" and node.input().unique() in paths:
                path = paths[node.output().unique()] = f"{paths[node.input().unique()]}.{node.s('name')}".lstrip(".")
                value = _attribute(module, path)
                if isinstance(value, Tensor):
                    node.output().replaceAllUsesWith(lifted(path, value, path in trained))
                elif _is_tensor_list(value):  # a recurrent layer lists its parameters a second time
                    own = {id(tensor): name for name, tensor in trained.items()}
                    items = [lifted(own[id(t)], t, True) if id(t) in own else constant(t) for t in value]
                    node.output().replaceAllUsesWith(_listed(graph, node, items))
            elif node.kind() == "prim::Constant" and node.hasAttribute("value"):
                value = None
                with suppress(RuntimeError):  # a function
                    value = node.output().toIValue()
                if isinstance(value, torch.device):
                    node.output().replaceAllUsesWith(device)
                elif isinstance(value, Tensor) and value.ndim and not value.is_quantized:
                    node.output().replaceAllUsesWith(constant(value))
                elif _is_tensor_list(value):
                    node.output().replaceAllUsesWith(_listed(graph, node, list(map(constant, value))))
        script.names += inputs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        script = self.script
        parameters = script.module.forward.schema.arguments[1:]  # the first is `self`
        rest = parameters[len(args) :]
        missing = any(argument.name not in kwargs and not argument.has_default_value() for argument in rest)
        unknown = kwargs.keys() - {argument.name for argument in rest}
        if missing or unknown or len(args) > len(parameters):
            names = ", ".join(argument.name for argument in parameters)
            raise CannotCheck(f"this TorchScript model takes ({names}), which its `inputs` do not fit")
        values = [kwargs.get(argument.name, argument.default_value) for argument in rest]
        tensors = [_attribute(self, name) for name in script.names]
        return compat.run_graph(script.graph, script.module, *args, *values, self.get_buffer(ANCHOR).device, *tensors)

    def _hold(self, name: str, tensor: Tensor) -> None:
        *path, last = name.split(".")
        owner: nn.Module = self
        for step in path:
            if step not in dict(owner.named_children()):
                owner.add_module(step, nn.Module())
            owner = owner.get_submodule(step)
        if isinstance(tensor, nn.Parameter):
            owner.register_parameter(last, tensor)
        else:
            owner.register_buffer(last, tensor)


def _attribute(owner: Any, path: str) -> Any:
    for step in path.split("."):
        owner = getattr(owner, step, None)
    return owner


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, Tensor) for item in value)


def _listed(graph: Any, node: Any, items: list[Any]) -> Any:
    made = graph.create("prim::ListConstruct", items, 1).insertBefore(node)
    return made.output().setType(node.output().type())


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _dtype_in(node: Any) -> bool:
    if not node.kind().startswith("aten::") or node.schema() == "(no schema)":
        return False
    names = [argument.name for argument in compat.parsed_schema(node.schema()).arguments]
    given = [value for name, value in zip(names, node.inputs(), strict=False) if name == "dtype"]
    return any(value.node().kind() == "prim::Constant" and value.toIValue() in FLOATS for value in given)


def _script_graphs(module: nn.Module) -> Iterator[Any]:
    if isinstance(module, Scripted):
        yield module.script.graph
    elif isinstance(module, torch.jit.ScriptModule) and hasattr(getattr(module, "forward", None), "graph"):
        yield module.inlined_graph
    else:
        for part in module.children():
            yield from _script_graphs(part)
