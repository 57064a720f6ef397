import json

import pytest

from runner.core.contract import Failure, Skip
from runner.testing import faulty, run_check
from runner.worker.checks.kernels.families import FAMILIES
from runner.worker.faults.replacing import replacing
from runner.worker.pytorch.modes import Ops
from tests.support import ROOT

DTYPES = ["fp32", "bf16", "fp16"]


def kernels(family="embedding", dtype="fp32", **entry):
    return run_check("kernels", family=family, dtype=dtype, **entry)


def raising(error, name=None):
    def wrong(*args, **kwargs):
        raise error

    return replacing(name, wrong)


def test_the_schema_offers_every_family_by_default():
    option = json.loads((ROOT / "schemas/checks/kernels.json").read_text())["properties"]["family"]
    assert option["items"]["enum"] == option["default"] == list(FAMILIES)


def test_there_is_a_case_for_each_family_and_dtype(project):
    assert len(project.plan("checks: [kernels]").cases) == len(FAMILIES) * len(DTYPES)
    cases = project.plan("checks: [{check: kernels, families: [matmul, conv], dtype: bf16}]").cases
    assert [case.name for case in cases] == ["kernels[auto,matmul,bf16]", "kernels[auto,conv,bf16]"]


def test_a_pass_says_how_much_was_compared():
    values = kernels("softmax")
    assert (values["ops"], values["unsupported"], values["warnings"]) == (2, {}, [])
    assert values["samples"] > 30
    assert 0 < values["error"] < values["limit"] < 1e-3


def test_a_failure_names_the_op_the_sample_and_the_seed_and_repeats_exactly():
    messages = []
    for seed in (7, 7, 8):
        with pytest.raises(Failure) as failure:
            kernels(seed=seed, during=faulty("embedding_dense_backward"))
        messages.append(str(failure.value).splitlines())
    assert messages[0] == messages[1]
    assert messages[0][0] == "embedding([4, 33] below 50, [50, 65]), contiguous, unit values, seed 7"
    assert messages[0][1].startswith("  gradient of operand 1: ")
    assert messages[0][1] != messages[2][1]


def test_an_op_that_the_device_lacks_is_unsupported_and_not_counted():
    values = kernels(during=raising(NotImplementedError("no such kernel"), "embedding"))
    assert values["ops"] == 1
    assert values["unsupported"] == {"embedding": "28 of 28 samples: no such kernel"}
    warning = "not verified, as cpu does not run them in fp32:\n  embedding: 28 of 28 samples: no such kernel"
    assert warning in values["warnings"]


def test_a_case_that_compared_nothing_is_no_pass():
    with pytest.raises(Skip, match="has no embedding op in bf16"):
        kernels(dtype="bf16", during=raising(RuntimeError("not implemented for 'BFloat16'")))


def test_a_replayed_call_that_returns_no_tensor_does_not_count_as_compared(tmp_path):
    tensor = {"dtype": "float32", "shape": [3]}
    call = {"op": "aten.equal.default", "arguments": {"self": tensor, "other": tensor}}
    (path := tmp_path / "workload.json").write_text(json.dumps({"format": 1, "kind": "workload", "calls": [call]}))
    with pytest.raises(Skip, match="none of the workload's 1 calls could be checked"):
        run_check("kernels", workload=str(path))


@pytest.mark.parametrize(
    "text", ["CUDA error: operation not supported", "GET was unable to find an engine", "no kernel image is available"]
)
def test_a_broken_op_is_an_error_that_names_its_sample(text):
    with pytest.raises(RuntimeError, match=rf"embedding\(\[4, 33\].*raised RuntimeError: {text}"):
        kernels(during=raising(RuntimeError(text), "embedding"))


def fused_sgd_does(wrong):
    def run(op, args, kwargs):
        return wrong(args[0][0], args[1][0]) if op.overloadpacket.__name__ == "_fused_sgd_" else op(*args, **kwargs)

    return Ops(run)


@pytest.mark.slow
def test_a_known_fault_of_torch_warns_or_fails_as_the_suite_says():
    values = kernels("optimizer", "bf16", during=fused_sgd_does(lambda *operands: None))
    assert values["known_faults"] == ["cpu-fused-sgd"]
    assert "foreach=True" in values["warnings"][0]
    with pytest.raises(Failure, match="known fault cpu-fused-sgd"):
        kernels("optimizer", "bf16", known_faults="fail", during=fused_sgd_does(lambda *operands: None))


@pytest.mark.parametrize(("dtype", "spoiled"), [("fp32", 0), ("bf16", 1)])
def test_a_known_fault_excuses_no_other_dtype_or_result(dtype, spoiled):
    def fill(*operands):
        operands[spoiled].zero_()

    with pytest.raises(Failure, match=r"sgd\[fused\]"):
        kernels("optimizer", dtype, during=fused_sgd_does(fill))


@pytest.mark.slow
def test_a_healthy_cpu_passes_the_whole_sweep(project):
    done = project.run("checks: [kernels]", "--target", "cpu", "--seed", "3")
    assert done.code == 0, done.stdout
    assert set(done.outcomes.values()) == {"passed"}


@pytest.mark.xla
@pytest.mark.parametrize("family", ["embedding", "softmax"])
def test_xla_passes_in_few_graphs(family):
    from runner.worker.backends import open_backend

    backend = open_backend("xla")
    before = backend.compilations()
    values = kernels(family, "bf16", target="xla")
    assert backend.compilations() - before < values["samples"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "mps", "tpu")]
)
def test_a_healthy_accelerator_passes(target, family, dtype):
    assert kernels(family, dtype, target=target)["samples"]
