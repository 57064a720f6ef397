"""A reproducer is short, needs only torch, and exits 1 just while its fault is there."""

import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from runner.testing import faulty
from runner.worker.verify.explain import reproducer


def exit_code(script):
    with pytest.raises(SystemExit) as ended:
        exec(script, {})
    return ended.value.code


def script_for(watched, job, fault):
    with fault():
        (found,) = watched(job).faults
        reproducer.main(found.saved_call, str(found.error))
        script = Path(found.saved_call).with_suffix(".py").read_text(encoding="utf-8")
        assert exit_code(script) == 1
    assert exit_code(script) == 0
    assert set(re.findall(r"^(?:import|from) (\w+)", script, re.MULTILINE)) <= {"sys", "math", "torch"}
    assert len(script.splitlines()) < 60
    return script


def in_float32(name, change=lambda result: result.mul_(1.1)):
    return lambda: faulty(name, change, torch.float32)


def test_shapes_shrink_to_where_the_fault_begins_on_made_up_values(watched, capsys):
    left, right = torch.randn(100, 48), torch.randn(48, 70)
    script = script_for(watched, lambda: left @ right, in_float32("mm", lambda out: out * (1 + (len(out) > 20))))
    assert script.startswith('"""aten.mm(fp32[21, 1] strides [1, 1], fp32[1, 1] strides [1, 1]) is wrong on cpu')
    assert "Its values are made up" in script
    assert re.match(r"right \[.*\ngot +\[", capsys.readouterr().out)


def test_a_layout_that_the_fault_needs_is_kept(watched):
    fault = in_float32("sin", lambda out: out * (2 - out.is_contiguous()))
    assert "fp32[2, 2] strides [1, 2]" in script_for(watched, lambda: torch.randn(30, 40).T.sin(), fault)


def test_a_fault_that_needs_the_jobs_values_says_so_and_keeps_few_of_them(watched):
    values = torch.randn(3000)
    values[1234] = 0.4375
    script = script_for(watched, values.neg, in_float32("neg", lambda out: out.where(out != -0.4375, 9)))
    assert "needs the job's own values" in script
    assert "0.4375" in script


def test_a_sum_that_only_terms_of_one_sign_show_is_still_made_up(watched):
    values, groups = (torch.randn(2048, 8) * 0.6 + torch.linspace(-0.6, 0.6, 8)).bfloat16(), torch.arange(2048) % 2

    def fault():
        return faulty("index_add", lambda sums: sums.clamp(-400, 400), torch.bfloat16)

    script = script_for(watched, lambda: values.new_zeros(2, 8).index_add(0, groups, values), fault)
    assert "Its values are made up" in script


def test_it_names_the_variables_that_choose_kernels(watched, monkeypatch):
    monkeypatch.setattr("runner.worker.verify.explain.blame._blame_variable", lambda _: None)  # that starts processes
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    monkeypatch.setenv("MKL_PASSWORD", "hunter2")
    monkeypatch.setenv("CUDNN_MIRROR", "https://me:swordfish@example.org")
    script = script_for(watched, torch.randn(4).sin, in_float32("sin"))
    assert "NVIDIA_TF32_OVERRIDE=1" in script
    assert "hunter2" not in script and "swordfish" not in script


def test_made_up_values_are_not_the_jobs_own(watched):
    script = script_for(watched, torch.tensor([739173]).neg, lambda: faulty("neg", lambda out: out + 1))
    assert "Its values are made up" in script and "739173" not in script


def test_a_complex_result_of_real_arguments(watched):
    script_for(watched, lambda: torch.fft.rfft(torch.randn(16)), lambda: faulty("_fft_r2c", torch.conj_physical))


def layer_norm():
    F.layer_norm(torch.randn(12, 20, requires_grad=True), [20]).sin().sum().backward()


def in_place():
    torch.randn(12, 20).addcdiv_(torch.randn(12, 20), torch.rand(12, 20) + 1, value=-0.5)


def into_out():
    torch.mm(torch.randn(12, 20), torch.randn(20, 5), out=torch.empty(12, 5))


def attention():
    F.scaled_dot_product_attention(*torch.randn(3, 2, 2, 12, 8), is_causal=True)


@pytest.mark.parametrize(
    ("job", "op"),
    [
        (layer_norm, "native_layer_norm_backward"),
        (in_place, "addcdiv_"),
        (into_out, "mm"),
        (lambda: (torch.eye(4) + 1).inverse(), "linalg_inv_ex"),  # its argument is named A
        (attention, "_scaled_dot_product_flash_attention_for_cpu"),
    ],
)
def test_other_kinds_of_op(watched, job, op):
    assert f"torch.ops.aten.{op}." in script_for(watched, job, in_float32(op))
