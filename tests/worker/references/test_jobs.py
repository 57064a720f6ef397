"""Kernels with references in real processes: under `runner watch`, under Triton's interpreter, and on a device."""

import subprocess
import sys

import pytest

from tests import standin

MODULE = "tests.worker.references.own_kernels"
JOB = f"""
    import sys, torch
    from {MODULE} import WRONG, Net
    def softmax(x):
        return x.exp() / (x.exp().sum(-1, keepdim=True) + WRONG.get("softmax", 0))
    def plain_softmax(x):
        return x.softmax(-1)
    WRONG.update(dict.fromkeys(sys.argv[1:], 0.9))
    for way in ("op", "apply", "function in place"):
        softmax(Net(way)(torch.randn(8, 24))).square().sum().backward()
"""
REFERENCES = {
    "own::rms": f"{MODULE}:plain_rms",
    f"{MODULE}:Rms.apply": f"{MODULE}:plain_rms",
    f"{MODULE}:scale_": f"{MODULE}:plain_scale_",
    "job:softmax": "job:plain_softmax",
}
TRITON = """
    import os, torch, triton, triton.language as tl
    @triton.jit
    def softmax_kernel(x, y, n, PAD: tl.constexpr):
        at = tl.program_id(0) * n + tl.arange(0, 64)
        values = tl.load(x + at, mask=tl.arange(0, 64) < n, other=PAD).to(tl.float32)
        terms = tl.exp(values - tl.max(values, 0))
        tl.store(y + at, terms / tl.sum(terms, 0), mask=tl.arange(0, 64) < n)
    def softmax(x):
        y = torch.empty_like(x)
        softmax_kernel[(len(x),)](x, y, x.shape[1], float(os.environ["PAD"]))
        return y
    def plain(x):
        return x.softmax(-1)
    class Net(torch.nn.Linear):
        def forward(self, x):
            return softmax(super().forward(x))
"""


def watch(project, references, *job):
    flags = [f"--reference={name}={reference}" for name, reference in references.items()]
    return project.command("watch", "--strict", "--json", "results.json", *flags, "--", sys.executable, "job.py", *job)


def test_a_job_with_right_kernels_is_verified_unless_a_name_is_never_called(project):
    project.write("job.py", JOB)
    done = project.run(f"""
        references: {REFERENCES | {"own::rsm": "job:plain_softmax", f"{MODULE}:by_pointer": f"{MODULE}:dubled"}}
        checks: [{{check: workload, command: ["{sys.executable}", job.py]}}]
    """)
    case = done.cases["workload"]
    assert (case["outcome"], case["values"]["coverage"], case["values"]["not_verified"]) == ("skipped", 1, {})
    undefined, mistyped = case["message"].splitlines()
    assert "own::rsm was not checked against its reference: the job never defined" in undefined
    assert "dubled cannot be found" in mistyped


@pytest.mark.slow
def test_wrong_kernels_are_found_in_compiled_code(project):
    project.write(
        "job.py",
        JOB.split("for way")[0]
        + """net = Net("op")
    net.compile(backend="aot_eager", fullgraph=True)
    head = torch.compile(lambda x: softmax(x * 2), backend="aot_eager", fullgraph=True)
    head(net(torch.randn(8, 24))).square().sum().backward()
    """,
    )
    done = watch(project, {name: REFERENCES[name] for name in ("own::rms", "job:softmax")}, "softmax", "term")
    case = done.cases["workload[cpu]"]
    assert (done.code, case["values"]["blame"]) == (1, "kernel")
    assert "backward of own.rms" in case["message"]
    assert "__main__:softmax" in case["message"]
    script = subprocess.run([sys.executable, *case["values"]["reproducers"]], capture_output=True, text=True)
    assert "relative error" in script.stdout, script.stderr


@pytest.mark.slow
@pytest.mark.triton
def test_a_wrong_triton_kernel_never_passes(project):
    project.write("kernels.py", TRITON)
    suite = """
        targets: [cpu]
        env: {TRITON_INTERPRET: "1", PAD: "0"}
        models: {net: {import: "kernels:Net", args: [16, 50], inputs: [{shape: [8, 16]}]}}
        checks: [{check: forward, model: net}]
        include: [alone.yaml]
    """
    project.write("alone.yaml", suite.replace("include", "#"))
    done = project.run(suite + '    references: {"kernels:softmax": "kernels:plain"}')
    assert done.outcomes == {"alone/forward[cpu,net,fp32]": "skipped", "forward[cpu,net,fp32]": "failed"}
    assert "Triton kernel softmax_kernel, the very kernel under test" in done.stdout
    assert 'references: {"kernels:softmax": "MODULE:FUNCTION"}' in done.stdout
    assert "it belongs to kernels, not to torch" in done.stdout
    command = [sys.executable, done.cases["forward[cpu,net,fp32]"]["values"]["reproducer"]]
    script = subprocess.run(command, env=project.environment({"PAD": "0"}), capture_output=True, text=True)
    assert (script.returncode, script.stderr) == (1, "")


@pytest.mark.standin
def test_another_implementation_on_the_cpu_is_the_reference(project):
    ops = """
        import torch
        def define(name, on_device, slope):
            def in_float32(x: torch.Tensor) -> torch.Tensor:
                return x.float().sin().to(x.dtype)
            op = torch.library.custom_op(f"mine::{name}", in_float32, mutates_args=(), device_types="cpu")
            op.register_kernel("cuda", on_device or in_float32)
            def keep(ctx, inputs, output):
                ctx.save_for_backward(*inputs)
            op.register_autograd(lambda ctx, grad: grad * ctx.saved_tensors[0].cos() * slope, setup_context=keep)
        define("right", lambda x: x.sin(), 1)
        define("wrong", lambda x: x.sin() * 1.001, 1)
        define("steep", lambda x: x.sin(), 1.1)
        define("same", None, 1)
        class Net(torch.nn.Linear):
            def __init__(self, name):
                super().__init__(16, 50)
                self.name = name
            def forward(self, x):
                return getattr(torch.ops.mine, self.name)(super().forward(x))
    """
    project.write("ops.py", ops)
    names = ["right", "wrong", "steep", "same"]
    models = {name: {"import": "ops:Net", "args": [name], "inputs": [{"shape": [8, 16]}]} for name in names}
    suite = {"targets": ["cuda"], "models": models, "checks": [{"check": "backward", "model": names}]}
    right, wrong, steep, same = project.run(str(suite), env=standin.environment("cuda")).cases.values()
    assert (right["outcome"], right["values"]["unchecked_ops"]) == ("passed", {})
    assert "it belongs to mine, not to torch, and differs from its kernel for the CPU" in wrong["message"]
    assert "reproducer" in wrong["values"]
    assert "the backward belongs to mine, and not to torch" in steep["message"]
    assert "inconclusive: the float64 reference would run the custom op mine::same" in same["message"]


@pytest.mark.parametrize("given", ["softmax=plain:softmax", "fused:softmax", "fused:softmax=plain"])
def test_a_malformed_reference_is_refused_before_the_job_runs(project, given):
    done = project.command("watch", "--reference", given, "--", sys.executable, "-c", "print('ran')")
    assert (done.code, done.stdout) == (2, "") and "fused:softmax=plain:softmax" in done.stderr


@pytest.mark.slow
@pytest.mark.triton
def test_a_graph_with_a_triton_kernel_does_not_verify_itself(project, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    # Dynamo traces a kernel only where there is a GPU, and only if it is not interpreted.
    job = """
        import torch, torch.utils._triton, triton, triton.language as tl
        from triton.runtime import interpreter, jit
        torch.utils._triton.has_triton = lambda *_, **__: True
        jit.JITFunction.run = lambda self, *a, **k: interpreter.InterpretedFunction(self.fn).run(*a, **k)
        @triton.jit
        def double(x, y):
            tl.store(y + tl.arange(0, 64), 2 * tl.load(x + tl.arange(0, 64)))
        @torch.compile(backend="eager", fullgraph=True)
        def doubled(x):
            y = torch.empty_like(x)
            double[(1,)](x + 1, y)
            return y
        doubled(torch.randn(64))
    """
    project.write("job.py", job)
    watch(project, {})
    assert "only compared with itself" in (project.folder / "results.json").read_text()
