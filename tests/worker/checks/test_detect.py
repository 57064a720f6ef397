import os
import sys

import pytest
import torch

from runner.core.contract import Failure
from runner.testing import faulty, run_check
from runner.worker.backends import BACKENDS
from runner.worker.backends.cpu import Cpu
from tests.environment import DEVICE_MASKS
from tests.machine.fake_hardware import T4, gpu, machine, with_nvml


@pytest.fixture(autouse=True)
def plain_cpu(monkeypatch, request):
    """Whatever this machine has, torch offers only its CPU, except to the tests that need the hardware."""
    if any(map(request.node.get_closest_marker, ("cuda", "mps", "tpu", "xla"))):
        return
    for family in set(BACKENDS) - {"cpu"}:
        monkeypatch.setattr(BACKENDS[family], "offered", classmethod(lambda cls: False))
    for name in (*DEVICE_MASKS, "PJRT_DEVICE", "ACCELERATOR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cards(monkeypatch):
    """Have torch offer so many T4s, whose kernels run on the CPU."""

    def offer(count):
        class Card(Cpu):
            family, families = "cuda", ("cuda", "accelerator")
            indexable = classmethod(lambda cls: count)

            def devices(self):
                return [self.device] * count

            def describe(self, device):
                return {"name": "Tesla T4", "memory": 14913 * 2**20, "capability": "7.5"}

            def native(self, dtype):
                return dtype != "bf16"

        monkeypatch.setitem(BACKENDS, "cuda", Card)

    return offer


def detect(*accelerators, target="auto", **facts):
    return run_check("detect", target=target, machine=machine(*accelerators, **facts))


def about_devices(values):
    return [warning for warning in values["warnings"] if "Accelerate" not in warning]


def test_a_healthy_cpu_machine_gets_no_warning():
    values = detect()
    assert (values["accelerator"], values["auto"], values["warnings"]) == ("cpu", "cpu", [])
    assert values["backends"].keys() == BACKENDS.keys()
    assert (values["backends"]["cpu"], values["backends"]["cuda"]) == ("available", "absent")


def test_a_wrong_kernel_fails():
    with pytest.raises(Failure, match="matrix product on cpu is wrong"):
        run_check("detect", machine=machine(), during=faulty("mm"))


def test_gpus_are_reported_with_the_inventorys_driver(cards):
    cards(2)
    values = detect(*[gpu(driver="550.54.15")] * 2)
    assert (values["accelerator"], values["count"], values["bf16"]) == ("t4x2", 2, "emulated")
    assert [device["driver"] for device in values["devices"]] == ["550.54.15"] * 2
    assert (values["auto"], values["backends"]["cuda"], about_devices(values)) == ("cuda", "available", [])


@pytest.mark.parametrize("device", [gpu(), gpu("AMD GPU gfx942", "rocm"), gpu("TPU v4", "tpu")], ids=str)
def test_under_auto_an_accelerator_that_torch_cannot_use_fails(device):
    with pytest.raises(Failure, match=f"torch cannot use .* devices .{device['name']}"):
        detect(device)
    values = detect(device, target="cpu")
    assert (values["backends"][device["family"]], values["warnings"]) == ("broken", [])


@pytest.mark.parametrize("target", ["auto:*", "auto:0", "accelerator", "accelerator:*"])
def test_every_form_of_auto_and_accelerator_answers_for_the_whole_machine(cards, target):
    cards(1)
    with pytest.raises(Failure, match="can use only 1 of"):
        detect(gpu(), gpu(), target=target)


@pytest.mark.skipif(bool(torch.version.cuda), reason="needs a CPU-only torch")
@pytest.mark.parametrize(
    ("suite", "failing"),
    [("checks: [detect, place]", "detect[auto:0]"), ("checks: [place]", "target[auto:0]")],
)
def test_a_cpu_build_beside_a_gpu_fails_with_or_without_detect(project, suite, failing):
    env = {"PYTHONPATH": with_nvml(project.folder / "site", cards=[T4])}
    done = project.run(suite, "--target", "auto:*", env=env)
    assert [name for name, outcome in done.outcomes.items() if outcome != "passed"] == [failing]
    assert [diagnosis["rule"] for diagnosis in done.cases[failing]["diagnoses"]] == ["cpu-build"]


def test_one_missing_card_fails_auto_and_warns_a_named_target(cards):
    cards(1)
    with pytest.raises(Failure, match=r"can use only 1 of .* .2 x Tesla T4"):
        detect(gpu(), gpu())
    assert "only 1 of" in about_devices(detect(gpu(), gpu(), target="cuda"))[0]


@pytest.mark.parametrize("value", ["1", "0,0", '"0"'])
def test_a_faulty_device_list_is_not_taken_for_hiding_on_purpose(monkeypatch, value):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    with pytest.raises(Failure, match="CUDA_VISIBLE_DEVICES="):
        detect(gpu())


@pytest.mark.parametrize(
    ("device", "env", "words"),
    [
        (gpu(), {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES='' hides 1 of 1"),
        (gpu(), {"CUDA_VISIBLE_DEVICES": "-1"}, "CUDA_VISIBLE_DEVICES=-1 hides"),
        (gpu("TPU v4", "tpu"), {"PJRT_DEVICE": "CPU"}, "PJRT_DEVICE=CPU hides"),
        (gpu(withheld=True), {}, "was given none"),
        (gpu("AMD GPU gfx1103", "rocm", integrated=True), {}, "cannot use the integrated"),
    ],
)
def test_a_hidden_or_integrated_device_only_warns(monkeypatch, device, env, words):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    values = detect(device)
    assert [words in warning for warning in values["warnings"]] == [True]
    assert values["backends"][device["family"]] == "absent"


def test_beside_a_working_gpu_nothing_fails_that_its_user_could_not_mend(cards):
    cards(1)
    assert about_devices(detect(gpu(mig=7), gpu(mig=7), gpu("AMD GPU gfx1036", "rocm", integrated=True))) == []
    assert about_devices(detect(*[gpu("NVIDIA GPU 0x1eb8", architecture=None)] * 8)) == []  # the host's bus
    assert "rocm devices" in about_devices(detect(gpu(), gpu("AMD GPU gfx1100", "rocm")))[0]
    assert "NVML does not work" in about_devices(detect(gpu(), nvidia={"error": "Unknown Error"}))[0]


@pytest.mark.parametrize(
    ("flavor", "count", "holds"),
    [("t4-small", 1, True), ("cpu-basic", 0, True), ("l4x1", 1, False), ("t4-small", 0, False)],
)
def test_a_spaces_flavor_is_the_expected_hardware(monkeypatch, cards, flavor, count, holds):
    monkeypatch.setenv("ACCELERATOR", flavor)
    if count:
        cards(count)
    assert detect()["platform"] == "linux"  # elsewhere the variable means nothing
    if holds:
        assert detect(platforms=["hf-spaces", "linux"])["platform"] == "hf-spaces"
    else:
        with pytest.raises(Failure, match=f"the flavor is {flavor}"):
            detect(platforms=["hf-spaces", "linux"])


def test_zerogpu_passes_only_on_a_gpu_that_is_really_lent(monkeypatch, cards):
    platforms = ["zerogpu", "hf-spaces", "linux"]
    monkeypatch.setenv("ACCELERATOR", "zero-a10g")
    with pytest.raises(Failure, match="lent this process no GPU"):
        detect(platforms=platforms)
    cards(1)
    assert detect(platforms=platforms)["accelerator"] == "t4"
    monkeypatch.setitem(sys.modules, "spaces", object())
    with pytest.raises(Failure, match="canned"):
        detect(platforms=platforms)


def test_accelerate_is_asked_alone_and_keeps_no_state(monkeypatch):
    from accelerate.state import AcceleratorState, PartialState

    env = {"LOCAL_RANK": "1", "WORLD_SIZE": "2", "ACCELERATE_USE_CPU": "true", "ACCELERATE_USE_FSDP": "true"}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    for precision in ("bf16", "no"):
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)
        assert detect()["accelerate"] == {"device": "cpu", "mixed_precision": precision}
    assert not (AcceleratorState._shared_state or PartialState._shared_state or torch.distributed.is_initialized())
    assert os.environ.items() >= env.items()


def test_accelerate_on_the_cpu_of_a_gpu_machine_or_not_starting_warns(monkeypatch, cards):
    cards(1)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert "Accelerate picks the CPU" in detect(gpu())["warnings"][0]
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "abacus")
    assert "Accelerate does not start" in detect(gpu())["warnings"][0]


def test_a_companion_conflict_warns_and_a_broken_numpy_fails(monkeypatch):
    assert "torchvision is built" in detect(conflicts=["torchvision is built for another"])["warnings"][0]

    def refuse(array):
        raise RuntimeError("Numpy is not available")

    monkeypatch.setattr(torch, "from_numpy", refuse)
    with pytest.raises(Failure, match="cannot exchange arrays with NumPy"):
        detect()


@pytest.mark.skipif(sys.platform != "linux" or bool(torch.version.cuda), reason="needs a CPU-only torch on Linux")
def test_a_gpu_with_a_cpu_only_torch_fails_and_says_so_in_every_report(project):
    env = {"PYTHONPATH": with_nvml(project.folder / "nvml", cards=[T4]), "HF_TOKEN": "hf_0123456789"}
    env["LD_PRELOAD_NOTE"], env["NCCL_SOCKET_IFNAME"] = "not-recorded", env["HF_TOKEN"]
    done = project.run("checks: [detect]", "--html", "page.html", env=env)
    assert (done.code, done.cases["detect[auto]"]["values"]["backends"]["cuda"]) == (1, "broken")
    reports = [done.junit, project.folder / "results.json", project.folder / "page.html"]
    for text in (done.stdout, *(path.read_text() for path in reports)):
        assert f"has Tesla T4, but torch {torch.__version__} is a CPU-only build" in text
        assert "hf_0123456789" not in text
        assert "not-recorded" not in text


@pytest.mark.xla
def test_xlas_cpu_runtime_is_available_and_is_no_accelerator(project):
    done = project.run("checks: [detect]", "--target", "xla", "--target", "auto")
    on_xla, on_cpu = (done.cases[f"detect[{target}]"]["values"] for target in ("xla", "auto"))
    assert (done.code, on_xla["count"], on_xla["accelerator"], on_xla["auto"]) == (0, 4, "cpu", "cpu")
    for values in (on_xla, on_cpu):
        assert (values["backends"]["xla"], values["accelerate"]["device"]) == ("available", "xla")


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "mps", "tpu")]
)
def test_real_hardware_agrees_with_the_inventory(project, family):
    done = project.run("checks: [{check: detect, expect: {accelerator: any}}]")
    state = done.cases["detect[auto]"]["values"]["backends"]["rocm" if torch.version.hip else family]
    assert (done.code, state) == (0, "available")
