import pytest
import torch

from runner.core.contract import Failure
from runner.testing import faulty, run_check
from runner.worker.faults.replacing import replacing


def lowered(name, dtype, when=lambda: True):
    """float32 operands of this op are rounded to `dtype`. fp16 has the significand of TF32."""

    def wrong(op, *args, **kwargs):
        return op(*(operand.to(dtype).float() for operand in args[:2]), *args[2:], **kwargs)

    return replacing(name, wrong, lambda first, *_, **__: first.dtype == torch.float32 and when())


def refusing(error):
    def refuse(result):
        raise error

    return faulty("mm", refuse, torch.float16)


def test_a_cpu_computes_float32_in_full():
    values = run_check("precision")
    assert (values["matmul"], values["conv"]) == ("fp32", "fp32")
    assert all(19 <= values[f"{mode}{op}_bits"] <= 24 for mode in ("", "ieee_") for op in ("matmul", "conv"))
    assert {values["bf16"], values["fp16"]} <= {"native", "emulated"}
    assert (values["bf16_bits"], values["fp16_bits"]) == (pytest.approx(8.3, abs=0.5), pytest.approx(11.3, abs=0.5))


@pytest.mark.parametrize(("dtype", "name", "bits"), [(torch.float16, "tf32", 11), (torch.bfloat16, "bf16", 8)])
def test_a_coarse_default_is_reported_and_passes(dtype, name, bits):
    values = run_check("precision", during=lowered("convolution", dtype, lambda: torch.backends.cudnn.allow_tf32))
    assert (values["conv"], values["conv_bits"]) == (name, pytest.approx(bits, abs=0.2))
    assert values["matmul"] == "fp32"
    assert values["ieee_conv_bits"] > 19


@pytest.mark.parametrize(("kernel", "product"), [("mm", "matmul"), ("convolution", "conv")])
def test_float32_that_stays_coarse_fails_and_names_the_override(kernel, product, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    message = rf"^float32 {product} runs in TF32 even when IEEE is asked for: 11.*\nNVIDIA_TF32_OVERRIDE=1 is set$"
    with pytest.raises(Failure, match=message):
        run_check("precision", during=lowered(kernel, torch.float16))


@pytest.mark.parametrize("factor", [1.05, 0, torch.nan])
@pytest.mark.parametrize(("dtype", "name"), [(torch.float32, "float32"), (torch.bfloat16, "bf16")])
def test_a_wrong_product_fails(dtype, name, factor):
    with pytest.raises(Failure, match=f"^{name} matmul is wrong"):
        run_check("precision", during=faulty("mm", lambda result: result * factor, dtype))


def test_a_refused_dtype_is_absent():
    values = run_check("precision", during=refusing(RuntimeError("\"addmm_impl_cpu_\" not implemented for 'Half'")))
    assert values["fp16"] == "absent"
    assert "fp16_bits" not in values


def test_any_other_error_is_not_taken_for_an_absent_dtype():
    with pytest.raises(RuntimeError, match="illegal memory"):
        run_check("precision", during=refusing(RuntimeError("CUDA error: an illegal memory access")))


@pytest.mark.slow
def test_a_suite_can_expect_a_format(project):
    suite = """
        checks:
          - {check: precision, name: full, expect: {matmul: fp32, conv_bits: ">= 19"}}
          - {check: precision, name: fast, expect: {matmul: tf32}}
    """
    assert project.run(suite, "--target", "cpu").outcomes == {"full[cpu]": "passed", "fast[cpu]": "failed"}


@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("xla", "cuda", "mps", "tpu")]
)
def test_an_accelerator_gives_ieee_when_asked(target):
    assert run_check("precision", target=target)["ieee_matmul_bits"] > 19


@pytest.mark.cuda
def test_the_tf32_override_is_caught_and_explained(project):
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    case = project.run("checks: [precision]", "--target", "cuda", env={"NVIDIA_TF32_OVERRIDE": "1"}).cases
    assert case["precision[cuda]"]["outcome"] == "failed"
    assert "NVIDIA_TF32_OVERRIDE=1 is set" in case["precision[cuda]"]["message"]
