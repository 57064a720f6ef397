import itertools
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import is_torch_xla_available

from runner.core.contract import Failure, Skip
from runner.testing import faulty, run_check
from runner.worker.backends.cpu import Cpu
from runner.worker.checks.train import accelerator as starting
from runner.worker.checks.train.trainer import Trainer
from tests.worker.checks.train.trainees import TOKENS, described

SMALL = {"model": "small", "models": {"small": {"builtin": "transformer", "args": {"size": 8, "vocab": 16}}}}
SHORT = {"epochs": 2, "steps": 2}
ENCODER = described("torch.nn:TransformerEncoderLayer", args=[8, 2, 16])
OWN = {
    "zero-gradient": described("Attention"),
    "relu": ENCODER,
    "tied": described("Tied", TOKENS),
    "recurrent": described("torch.nn:LSTM", args=[8, 8]),
    "batch-norm": described("torch.nn:BatchNorm1d", args=[4], mode="train"),
    "sparse": described("torch.nn:Embedding", TOKENS, args={"num_embeddings": 16, "embedding_dim": 4, "sparse": True}),
}


def forget_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    is_torch_xla_available.cache_clear()


@pytest.fixture(autouse=True)
def own_accelerate_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setattr("accelerate.utils.imports._torch_xla_available", is_torch_xla_available())  # to restore it
    yield
    forget_accelerate()


def train(**entry):
    forget_accelerate()  # Outside the tests, each case has a new process.
    return run_check("train", **entry)


def tampered_steps(change):
    """Patches Adam to call `change` after each step, with the step's number, a parameter and its earlier value."""
    real, numbers = torch.optim.Adam.step, itertools.count(1)

    @torch.no_grad()
    def step(self, closure=None):
        before = {parameter: parameter.clone() for parameter in self.param_groups[0]["params"]}
        real(self, closure)
        number = next(numbers)
        for parameter, old in before.items():
            change(number, parameter, old)

    return mock.patch.object(torch.optim.Adam, "step", step)


@pytest.fixture
def fp16_on_the_cpu(monkeypatch):
    """Gives Accelerate autocast and torch's real loss scaler, as on a GPU. By itself it sets up neither on a CPU."""

    def start(backend, dtype, accumulation):
        accelerator = Accelerator(cpu=True, mixed_precision="fp16", gradient_accumulation_steps=accumulation)
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", init_scale=2.0**22)
        return accelerator

    monkeypatch.setattr("accelerate.utils.imports._torch_xla_available", False)
    monkeypatch.setattr("runner.worker.checks.train.start_accelerator", start)


def test_the_text_task_is_learnt_and_reported():
    values = train()
    assert (values["task"], values["device"], values["updates"]) == ("reverse-words", "cpu", 12)
    assert values["initial_loss"] > values["losses"][0] > values["losses"][1] > values["losses"][2]
    assert values["final_loss"] < 0.9 * values["initial_loss"]
    assert values["unmoved"] == values["warnings"] == []
    assert 0 < values["error"] < values["limit"] == 1e-5
    assert values["seconds"] > 0


def test_mixed_precision_with_accumulation_has_the_error_of_its_precision():
    values = train(**SMALL, **SHORT, mixed_precision="mixed", gradient_accumulation=3, batch_size=2)
    assert (values["dtype"], values["updates"]) == ("bf16", 4)
    assert 1e-4 < values["error"] < values["limit"]


@pytest.mark.slow
def test_the_environment_does_not_override_the_options(monkeypatch):
    plain = train(**SMALL, **SHORT)
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "5")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert train(**SMALL, **SHORT)["losses"] == plain["losses"]


@pytest.mark.parametrize("name", OWN)
@pytest.mark.slow
def test_a_teams_own_model_trains(name):
    values = train(**OWN[name], **SHORT, gradient_accumulation=2)
    assert values["task"] == "fit-outputs"
    assert values["final_loss"] < values["initial_loss"]


def test_a_parameter_may_stay_still_only_while_its_gradient_is_zero():
    values = train(**described("Adapter"), **SHORT)
    assert (values["moved"], values["unmoved"]) == (2, ["gate"])


@pytest.mark.slow
def test_a_parameter_with_no_gradient_fails_unless_it_is_listed():
    with pytest.raises(Failure, match=r"no gradient for spare\.weight, spare\.bias"):
        train(**described("SpareHead"), **SHORT)
    assert train(**described("SpareHead"), **SHORT, unused=["spare"])["unmoved"] == ["spare.weight", "spare.bias"]


@pytest.mark.slow
def test_a_rate_that_overshoots_is_lowered_unless_the_suite_chose_it():
    assert train(**described("Sensitive"), **SHORT)["learning_rate"] < 1e-4
    with pytest.raises(Failure, match=r"the loss does not fall: it goes from .* at a learning rate of 0\.01$"):
        train(**described("Sensitive"), **SHORT, learning_rate=0.01)


def test_a_wrong_gradient_fails_the_first_step():
    with pytest.raises(Failure, match=r"(?s)the first step differs.*gradient of .*first diverges in act"):
        train(model="mlp", during=faulty("gelu_backward"))


def test_gradients_that_are_summed_instead_of_averaged_fail():
    summed = mock.patch.object(Accelerator, "backward", lambda self, loss: loss.backward())
    with pytest.raises(Failure, match=r"(?s)the first step differs.*relative error 1\.0e\+00"):
        train(model="mlp", gradient_accumulation=2, during=summed)


def test_a_parameter_that_does_not_move_is_named():
    stuck = tampered_steps(lambda number, parameter, old: parameter.shape == (48, 12) and parameter.copy_(old))
    with pytest.raises(Failure, match=r"the first step did not move fc1\.weight, despite"):
        train(model="mlp", during=stuck)


def test_an_update_that_is_one_percent_too_large_fails():
    with pytest.raises(Failure, match="the first step is not Adam's update"):
        train(model="mlp", during=tampered_steps(lambda number, parameter, old: parameter.lerp_(old, -0.01)))


def test_an_optimizer_that_stops_after_the_first_step_fails():
    stops = tampered_steps(lambda number, parameter, old: number > 1 and parameter.copy_(old))
    with pytest.raises(Failure, match="the last step did not move"):
        train(model="mlp", during=stops)


@pytest.mark.slow
def test_a_loss_that_rises_fails_at_every_rate():
    climbs = tampered_steps(lambda number, parameter, old: number % 6 > 1 and parameter.lerp_(old, 2.0))
    with pytest.raises(Failure, match=r"the loss does not fall: .* 0\.0001; .* 1e-05; .* 1e-06$"):
        train(model="mlp", epochs=1, steps=6, during=climbs)


def test_a_nan_in_a_later_step_is_not_retried_away():
    once = tampered_steps(lambda number, parameter, old: number == 3 and parameter.fill_(torch.nan))
    with pytest.raises(Failure, match="the loss is nan in step 4"):
        train(model="mlp", during=once)


def test_mixed_precision_that_has_no_effect_fails():
    idle = mock.patch("accelerate.accelerator.get_mixed_precision_context_manager", lambda *_: torch.enable_grad())
    with pytest.raises(Failure, match="no op ran in bf16"):
        train(model="mlp", dtype="bf16", during=idle)


def test_fp16_is_skipped_where_accelerate_would_quietly_use_fp32():
    with pytest.raises(Skip, match="does not train in fp16 on cpu"):
        train(dtype="fp16")


def test_steps_that_fp16_skips_are_repeated(fp16_on_the_cpu):
    values = train(**ENCODER, **SHORT, dtype="fp16", gradient_accumulation=2)
    assert values["skipped_updates"] > 0
    assert values["updates"] == 4
    assert 1e-5 < values["error"] < values["limit"]


@pytest.mark.slow
def test_fp16_gradients_that_never_become_finite_fail(fp16_on_the_cpu):
    with pytest.raises(Failure, match=r"(?s)the first step differs.*NaN or wrongly infinite"):
        train(model="mlp", dtype="fp16", during=faulty("gelu_backward", lambda result: result * torch.inf))


@pytest.mark.slow
def test_fp16_gradients_that_stop_being_finite_fail(fp16_on_the_cpu):
    real = Trainer.step

    def step(self, number, *watch):
        with faulty("gelu_backward", lambda result: result * (torch.inf if number else 1)):
            return real(self, number, *watch)

    with pytest.raises(Failure, match="the gradients are not finite in step 2"):
        train(model="mlp", dtype="fp16", during=mock.patch.object(Trainer, "step", step))


def test_a_setting_that_sends_accelerate_elsewhere_is_named(monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
    with pytest.raises(Failure, match="is on meta, not on cpu\nACCELERATE_TORCH_DEVICE=meta is set"):
        train(model="mlp")


@pytest.mark.parametrize(
    ("variable", "config", "blamed"),
    [
        (None, "use_cpu: false", None),
        ("true", "", "ACCELERATE_USE_CPU=true is set"),
        (None, "use_cpu: true", "`use_cpu: true` is in .*default_config.yaml"),
    ],
)
def test_use_cpu_is_caught_on_a_machine_with_an_accelerator(tmp_path, monkeypatch, variable, config, blamed):
    """torch's `meta` device stands in for the absent GPU."""
    backend = Cpu()
    backend.device = torch.device("meta")
    monkeypatch.setattr(PartialState, "default_device", backend.device)
    monkeypatch.setenv("ACCELERATE_USE_CPU", variable or "false")
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").write_text(config)
    module = starting.start_accelerator(backend, "fp32", 1).prepare(torch.nn.Linear(2, 2))
    if blamed:
        with pytest.raises(Failure, match=f"(?s)weight is on cpu, not on meta.*{blamed}"):
            starting.require_on_target(backend, module)
    else:
        starting.require_on_target(backend, module)
        assert module.weight.is_meta


@pytest.mark.parametrize(
    ("entry", "message"),
    [({"model": "mlp", "batch_size": 4}, "is its `inputs`"), (described("torch.nn:GELU"), "no trainable parameter")],
)
def test_what_cannot_be_trained_is_a_clear_error(entry, message):
    with pytest.raises(ValueError, match=message):
        train(**entry)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["transformer", "convnet", "zero-gradient", "relu", "tied", "recurrent"])
def test_no_seed_raises_a_false_alarm(name, dtype):
    for seed in range(1, 7):
        values = train(**OWN.get(name, {"model": name}), dtype=dtype, seed=seed, epochs=1, steps=1 + seed % 3)
        assert values["final_loss"] < values["initial_loss"]


@pytest.mark.xla
@pytest.mark.parametrize("entry", [SMALL | {"dtype": "bf16"}, OWN["tied"]], ids=["bf16", "tied"])
def test_one_xla_device_of_several_trains_alone(entry):
    assert train(**entry, **SHORT, target="xla", gradient_accumulation=2)["device"] == "xla:0"


@pytest.mark.xla
def test_target_cpu_stays_on_the_cpu_beside_torch_xla():
    assert train(model="mlp", **SHORT)["device"] == "cpu"


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "mixed"])
def test_training_on_the_last_gpu(dtype):
    target = f"cuda:{torch.cuda.device_count() - 1}"
    assert train(target=target, dtype=dtype, gradient_accumulation=2)["device"] == target


@pytest.mark.cuda
def test_use_cpu_fails_target_cuda_but_not_target_cpu(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert train()["device"] == "cpu"
    with pytest.raises(Failure, match="ACCELERATE_USE_CPU=true is set"):
        train(target="cuda")


def test_a_model_may_change_its_own_state_and_weights():
    assert not train(**described("Stateful"), epochs=1, steps=2)["unmoved"]
    assert train(
        **described("torch.nn:Embedding", TOKENS, args={"num_embeddings": 16, "embedding_dim": 4, "max_norm": 1.0}),
        epochs=1,
        steps=2,
    )


def test_a_weight_that_only_the_target_writes_before_the_update_fails():
    real = Accelerator.backward

    def backward(self, loss):
        real(self, loss)
        self._models[0].bias.data[0] += 0.01

    with mock.patch.object(Accelerator, "backward", backward), pytest.raises(Failure, match="not Adam's update"):
        train(**described("torch.nn:Linear", args=[8, 8]), **SHORT)
