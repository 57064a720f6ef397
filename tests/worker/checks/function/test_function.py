"""The check `function`, on functions in plain torch that have the faults of kernels."""

import functools
import subprocess
import sys
import time
from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional

from runner.core.contract import REGISTERED, SAVED_CALL, CannotCheck, Context, Failure, Handover, Skip
from runner.core.documents.problems import SuiteError
from runner.testing import faulty, run_check
from runner.worker.backends import open_backend
from runner.worker.checks.function.inputs import Inputs
from runner.worker.checks.function.shapes import MAX_ELEMENTS, Shapes
from tests.support import ROOT

HERE = "tests.worker.checks.function.subjects"
ROWS, WEIGHT = {"shape": ["rows", "width"]}, {"shape": ["width"]}
SMALL = {"rows": [1, 5], "width": [8, 19]}


def check(function, reference="rms_norm", inputs=(ROWS, WEIGHT), sizes=SMALL, **entry):
    function = function if "::" in function else f"{HERE}:{function}"
    inputs = inputs if isinstance(inputs, dict) else list(inputs)
    return run_check(
        "function", function=function, reference=f"{HERE}:{reference}", inputs=inputs, sizes=sizes, **entry
    )


def check_live(function, reference, inputs, values=None, **changes):
    """Calls the check itself, so that its values are kept if it fails."""
    values = {} if values is None else values
    backend = open_backend("cpu")
    ctx = Context(0, "cpu", {}, {}, lambda: backend, lambda message: values.update(message.get("values", {})))
    options = {"sizes": None, "layouts": "all", "mutates": [], "imports": [], "path": [], "dtype": "fp32"} | changes
    REGISTERED["function"].function(ctx, function=function, reference=reference, inputs=inputs, **options)
    return values


def check_objects(function, reference, **entry):
    return run_check("function", function=function, reference=reference, inputs=[ROWS], **entry)


def tensor(*names):
    return {"$tensor": {"shape": [{"$axis": name, "times": 1} for name in names]}}


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("function", ["in_float32", "in_its_dtype", "RmsNorm.apply", "tested::rms"])
def test_a_right_function_passes(function, dtype):
    values = check(function, dtype=dtype)
    assert (values["shapes"], values["gradients"], values["warnings"]) == (4, 2, [])
    assert values["speedup"] > 0 and values["training_speedup"] > 0


FAULTS = {
    "reads_past_the_end": r"rows=1, width=19\n  output: ",
    "writes_past_the_end": r"it writes past the end of 1 tensor",
    "writes_past_its_input": r"memory around x: ",
    "leaves_a_row_unwritten": r"rows=5, width=8\n  output: 8 of 40 elements are wrongly NaN",
    "assumes_a_layout": r"transposed inputs\n  output: (?s:.*)the same sizes pass in a plain call",
    "overwrites_its_input": r"x: was only to be read, .*list it under `mutates`",
    "caches_its_result": r"a second call on new values in the same memory\n  output: ",
    "reuses_its_buffer": r"first call's output: the second call has overwritten it",
    "lacks_its_epsilon": r"(tiny|zero) values in x",
    "drops_a_term": r"\n  gradient of x: ",
    "assumes_an_even_gradient": r"\n  gradient of x: ",
    "ignores_a_stride_of_zero": r"expanded gradient of sum\(0\)",
    "drops_a_gradient": r"gradient of weight: the device gave none; .*`grad: false`",
    "is_wrong_without_gradients": r"no gradients",
    "returns_half": r"output: dtype torch.float16, expected torch.float32",
    "returns_zeros": r"output: ",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails(fault):
    with pytest.raises(Failure, match=FAULTS[fault]) as failure:
        check(fault)
    assert "blame kernel: the fault is in the code of `tests`" in str(failure.value)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_a_softmax_without_its_maximum_fails_though_its_reference_has_none_either(dtype):
    with pytest.raises(Failure, match="large values in x"):
        check("naive_softmax", "another_naive_softmax", [ROWS], dtype=dtype)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_half_precision_accumulator_fails(dtype):
    options = {"inputs": [{"shape": [3, "width"]}], "sizes": {}, "dtype": dtype}
    assert check("sum_in_float32", "row_sum", **options)["shapes"] > 5
    with pytest.raises(Failure, match=r"width=\d{3,}"):
        check("sum_in_its_dtype", "row_sum", **options)


def test_one_percent_fails_in_bf16():
    with pytest.raises(Failure, match="times what it should be"):
        check("one_percent_off", sizes={"rows": [33], "width": [257]}, dtype="bf16")


def test_a_reference_that_casts_to_float32_is_still_float64():
    # In float32 this reference would give zeros.
    assert check("identity", "needs_float64", [ROWS])["gradients"] == 1


@pytest.mark.parametrize(
    ("function", "reference", "shared"),
    [
        ("drops_a_term", "drops_a_term", "drops_a_term"),
        ("one_percent_off", "calls_one_percent_off", "one_percent_off"),
        ("tested::rms", "calls_the_op", "the custom op tested::rms"),
        ("RmsNorm.apply", "calls_the_function", "the autograd Function RmsNorm"),
    ],
)
def test_a_reference_that_runs_the_function_is_inconclusive(function, reference, shared):
    with pytest.raises(Skip, match=f"inconclusive: the reference itself runs .*{shared}"):
        check(function, reference)


def test_two_functions_of_one_decorator_are_not_taken_for_the_same():
    def logged(function):
        return functools.wraps(function)(lambda x: function(x))

    assert check_live(logged(torch.tanh), logged(lambda x: x.sinh() / x.cosh()), [torch.randn(9)])["samples"]


@pytest.mark.parametrize(
    ("function", "reference", "reason"),
    [
        ("returns_zeros", "also_zeros", "only zeros"),
        ("refuses_everything", "rms_norm", "refuses every shape .* ValueError: no"),
        ("in_float32", "refuses_everything", "the reference raised ValueError: no"),
        ("has_a_broken_backward", "rms_norm", "its backward pass raised ZeroDivisionError"),
        ("needs_whole_blocks", "rms_norm", "`sizes` asks for width=19"),
        ("logarithm", "another_logarithm", "the reference gives NaN; give each input a `range`"),
    ],
)
def test_a_case_that_proves_nothing_is_inconclusive(function, reference, reason):
    with pytest.raises(Skip, match=f"inconclusive: .*{reason}"):
        check(function, reference)


def test_refused_layouts_and_shapes_are_reported():
    def short_and_contiguous(x):
        assert x.is_contiguous()
        assert x.shape[1] < 1024
        return x * 2

    values = check_objects(short_and_contiguous, lambda x: x + x, sizes={"rows": [3]})
    assert "AssertionError" in values["refused"]["rows=3, width=4099"]
    assert "AssertionError" in values["refused"]["rows=3, width=67, transposed inputs"]
    assert "calls were not compared" in values["warnings"][0]


def test_a_reference_that_returns_nothing_is_inconclusive():
    with pytest.raises(Skip, match="the reference returns no tensor"):
        check_objects(torch.sin, lambda x: None)


@pytest.mark.parametrize("faulty_call", [100, 199])
def test_each_of_many_allocations_has_a_guard(faulty_call):
    def in_many_parts(x):
        for call in range(200):
            part = torch.empty(4)
            if call == faulty_call and part.untyped_storage().nbytes() > 16:
                part.as_strided([5], [1]).zero_()
        return x.sin()

    with pytest.raises(Failure, match="writes past the end of 1 tensor"):
        check_objects(in_many_parts, torch.sin, sizes=SMALL)


def test_a_function_that_refuses_most_sizes_needs_a_list_of_them():
    with pytest.raises(Skip, match=r"sizes of width were not compared.*list the sizes"):
        check("needs_whole_blocks", sizes={"rows": [3]})
    assert check("needs_whole_blocks", sizes={"rows": [3], "width": [64, 128]})["shapes"] == 2


def test_layouts_can_be_left_out():
    assert check("assumes_a_layout", layouts="contiguous")["gradients"] == 2


def test_a_function_without_a_backward_pass_is_verified_forward():
    values = check("tested::forward_only")
    assert values["gradients"] == 0
    assert not values["warnings"]
    values = check("tested::forward_only", inputs=[ROWS | {"grad": True}, {"shape": ["width"]}])
    assert values["warnings"][0].startswith("no gradient is verified")


def test_the_kinds_of_input_reach_both_functions():
    inputs = {
        "logits": {"shape": ["rows", "2*width"]},
        "target": {"shape": ["rows"], "int": [0, "width"], "dtype": "int32"},
        "weights": [{"shape": ["rows"], "range": [0.5, 2], "dtype": "fp32"}, {"shape": ["rows"], "grad": False}],
        "keep": {"shape": ["rows"], "dtype": "bool"},
        "scale": {"values": [0.5]},
        "width": {"axis": "width"},
        "mode": "none",
    }
    assert check("checks_its_inputs", "weighted_loss", inputs, dtype="bf16")["gradients"] == 3


def test_a_wrong_second_output_fails():
    with pytest.raises(Failure, match=r"\n  output 1: "):
        check_live(lambda x: (x.exp(), x.argmin(-1)), lambda x: (x.exp(), x.argmax(-1)), [tensor("rows", "width")])


def test_ties_are_excused_and_reported():
    values = check("maximum", "another_maximum", [ROWS], {"rows": [33], "width": [8, 257]}, dtype="bf16")
    assert any(call.endswith("gradient of x") for call in values["excused"])
    assert not values["warnings"]


@pytest.mark.parametrize("fault", [lambda dx: dx.roll(1, 1), lambda dx: dx / 2], ids=["misplaced", "halved"])
def test_a_fault_does_not_hide_behind_ties(fault):
    def maximum(x):
        if x.requires_grad and x.shape[1] > 1024:
            x.register_hook(fault)
        return x.flip(-1).max(-1).values

    sizes = {"rows": [16], "width": [8, 4096]}
    with pytest.raises(Failure, match="gradient of x"):
        check_live(maximum, lambda x: x.max(-1).values, [tensor("rows", "width")], sizes=sizes, dtype="bf16")


def test_a_sort_may_order_equal_values_in_another_way():
    functions = lambda x: x.flip(-1).sort().values, lambda x: x.sort().values
    values = check_objects(*functions, sizes={"rows": [65], "width": [4, 65]}, dtype="bf16")
    assert values["excused"]
    assert not values["warnings"]


def test_numpy_is_compared_and_is_not_its_own_reference():
    def doubled(x):
        return x.detach().numpy() * 2

    inputs = [torch.randn(4, 9)]
    assert check_live(doubled, lambda x: x + x, inputs)["samples"]
    with pytest.raises(Failure, match="output 1"):
        check_live(lambda x: (x + 1, doubled(x)), lambda x: (x + 1, x.detach().numpy() * 3), inputs)
    with pytest.raises(Skip, match="the reference itself runs doubled"):
        check_live(lambda x: doubled(x) + 0, lambda x: doubled(x), inputs)


def test_what_a_function_writes_into_its_inputs_is_compared():
    assert check("scales_in_place", "also_in_place", mutates=["x"])["shapes"] == 4
    with pytest.raises(Failure, match=r"\n  x: "):
        check("adds_in_place", "also_in_place", mutates=[0])
    with pytest.raises(CannotCheck, match="the reference overwrites x; list it under `mutates`"):
        check("scales_in_place", "also_in_place")
    with pytest.raises(CannotCheck, match=r"`mutates` names 'y'.* they are x, weight"):
        check("scales_in_place", "also_in_place", mutates=["y"])
    assert check("overwrites_its_input", mutates=["x"])["gradients"] == 2


def test_live_functions_and_tensors_are_taken_as_they_are():
    given = torch.randn(4, 9)
    before = given.clone()
    assert check_live(functional.silu, lambda x: x * x.sigmoid(), [given], dtype="bf16")["gradients"] == 1
    with pytest.raises(Failure):
        check_live(lambda x: x.mul_(2), lambda x: x * 2, [given])
    assert given.equal(before)


def test_a_wrong_op_of_torchs_gets_the_blame():
    with pytest.raises(Failure, match=r"an op is wrong on its own inputs:\naten.rsqrt"):
        check("in_float32", during=faulty("rsqrt"))


def test_a_known_fault_of_torch_is_excused():
    values = check(
        "layer_norm",
        "layer_norm_by_hand",
        [{"shape": [1031, 8]}, {"shape": [8]}],
        {},
        dtype="bf16",
        layouts="contiguous",
    )
    assert any("cpu-layer-norm-sum" in why for why in values["excused"].values())


def test_a_python_number_among_the_results_is_compared():
    with pytest.raises(Failure, match=r"\n  output 1: "):
        check_live(lambda x: (x * 2, 0.5), lambda x: (x + x, x.detach().sum().item()), [torch.randn(5)])


@pytest.mark.slow
def test_a_compiled_function_stays_compiled_in_every_trial():
    def wrong_when_offset(graph, examples):
        return lambda x: [output + (x.storage_offset() == 1) for output in graph(x)]

    with (
        torch._dynamo.config.patch(cache_size_limit=2),
        pytest.raises(Failure, match=r"offset inputs(?s:.*)torch.compile"),
    ):
        check_live(torch.compile(lambda x: x * 2, backend=wrong_when_offset), lambda x: x + x, [torch.randn(3, 4)])


def test_an_error_that_breaks_the_device_fails_and_names_the_shape():
    with pytest.raises(Failure, match=r"leaves cpu unusable with rows=\d, width=19\n.*illegal memory access"):
        check("breaks_the_context")


def test_tf32_is_named_on_a_device_that_has_it(monkeypatch):
    monkeypatch.setattr(type(open_backend("cpu")), "native", lambda self, dtype: True)
    inputs = [torch.randn(9, 33), torch.randn(33, 9)]
    with pytest.raises(Failure, match="the error is what TF32 explains"):
        check_live(lambda a, b: a.half().float() @ b, torch.mm, inputs)


def test_a_slow_function_has_a_low_speedup():
    values = check_live(lambda x: time.sleep(0.005) or x * 2, lambda x: x + x, [torch.randn(3)], layouts="contiguous")
    assert values["speedup"] < 1


def test_the_shapes_of_many_axes_are_bounded():
    inputs = Inputs([tensor(*"abcdefghijkl")], torch.exp, 0)
    for listed in ({}, {name: [1, 2, 3, 1025] for name in "abcdef"}):
        shapes = Shapes(inputs, listed)
        chosen = shapes.around(shapes.bases()[0])
        assert len(chosen) < 100 and max(map(inputs.elements, chosen)) <= MAX_ELEMENTS
        assert all({sizes[name] for sizes in chosen} >= set(wanted) for name, wanted in listed.items())
    with pytest.raises(CannotCheck, match="use smaller sizes"):
        Shapes(inputs, {name: [100] for name in "abcdef"})


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ({"sizes": {"widht": [1]}}, "no input has an axis 'widht'"),
        ({"inputs": [{"shape": ["rows + 1"]}]}, "is no size"),
        ({"inputs": [ROWS | {"range": [1, 0]}]}, "high must be larger"),
        ({"inputs": [ROWS | {"dtype": "int64"}]}, "random integers need a range"),
        ({"inputs": [ROWS | {"lengths": [1]}]}, "can name no axis"),
        ({"inputs": [ROWS | {"gard": False}]}, "unknown key 'gard'"),
    ],
)
def test_a_bad_entry_is_refused(entry, complaint):
    with pytest.raises(SuiteError, match=complaint):
        check("in_float32", **entry)


def test_a_name_that_is_not_found_says_what_to_do():
    with pytest.raises(CannotCheck, match="list the module that registers it under `imports`"):
        check("tested::absent")
    with pytest.raises(CannotCheck, match=r"write .*RmsNorm\.apply"):
        check("RmsNorm")


@pytest.mark.slow
def test_each_reproducer_shows_its_fault_and_accepts_the_right_function(tmp_path, monkeypatch):
    monkeypatch.setattr(Handover, "current", Handover(str(tmp_path), ""))
    reference, scripts = {"import": f"{HERE}:rms_norm", "path": [str(ROOT)]}, {}
    for fault in FAULTS:
        values = {}
        with pytest.raises(Failure):
            function = reference | {"import": f"{HERE}:{fault}"}
            check_live(function, reference, [tensor("rows", "width"), tensor("width")], values, sizes=SMALL)
        scripts[fault] = values[SAVED_CALL]["path"]
    # One process runs them all, as importing torch is most of their time.
    driver = f"""if True:
        import sys, torch
        allocators = dict(vars(torch))
        for fault, path in {scripts}.items():
            for name in (fault, "in_float32"):
                try:
                    exec(open(path).read().replace(f":{{fault}}'", f":{{name}}'"), {{}})
                except SystemExit as exit:
                    print("exit", fault, name, exit.code)
                vars(torch).update(allocators)
                del torch.Tensor.new_empty, torch.Tensor.new_zeros
        assert "runner" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", driver], capture_output=True, text=True)
    codes = [line for line in done.stdout.splitlines() if line.startswith("exit")]
    expected = [line for fault in FAULTS for line in (f"exit {fault} {fault} 1", f"exit {fault} in_float32 0")]
    assert (codes, done.returncode) == (expected, 0), done.stdout + done.stderr


@pytest.mark.slow
def test_a_crash_names_its_shape(project):
    project.write(
        "mine.py",
        "import ctypes\nplain = lambda x: x * 2\nbad = lambda x: ctypes.string_at(0) if len(x) == 64 else x + x",
    )
    run = project.run(
        "checks: [{check: function, function: 'mine:bad', reference: 'mine:plain', inputs: {shape: [n]}}]"
    )
    (case,) = run.cases.values()
    assert run.code != 0
    assert "killed by SIGSEGV\nit was running mine:bad with n=64" in case["message"]


@pytest.mark.parametrize(("block", "sizes"), [(16, {}), (32, {}), (64, {"sizes": {"k": [16411]}})])
def test_a_product_that_is_summed_in_bf16_block_by_block_fails(block, sizes):
    def blockwise(a, b):
        total = torch.zeros(len(a), b.shape[1])
        for left, right in zip(a.split(block, 1), b.split(block), strict=True):
            total = (total + left.float() @ right.float()).to(a.dtype).float()
        return total.to(a.dtype)

    inputs = [{"shape": [3, "k"], "grad": False}, {"shape": ["k", 5], "grad": False}]
    with pytest.raises(Failure):
        run_check("function", function=blockwise, reference=torch.mm, inputs=inputs, dtype="bf16", **sizes)


@pytest.mark.parametrize("left", [5e-9, 1e-2])
def test_a_result_that_cancels_to_zero_may_keep_only_rounding(left):
    def loss(x):
        return x.logsumexp(-1) - x[:, 0] + (left if x.shape[-1] == 1 else 0)

    def reference(x):
        return -x.log_softmax(-1)[:, 0]

    with pytest.raises(Failure, match="width=1") if left > 1e-6 else nullcontext():
        run_check("function", function=loss, reference=reference, inputs=[{"shape": ["rows", "width"]}])
