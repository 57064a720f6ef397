from unittest import mock

import pytest
import torch

from runner import Failure
from runner.testing import faulty, run_check
from runner.worker.backends.op_trace import OpTrace
from runner.worker.checks.graph_replay.workload import CapturedWork, against_eager
from tests.worker.models import zoo


@pytest.mark.parametrize("capture", ["forward", "step"])
@pytest.mark.parametrize(
    "model",
    [{}, {"model": "mlp"}, {"model": "convnet"}, zoo.LSTM, zoo.ENCODER, zoo.TIED, zoo.custom("constant_item")],
)
def test_healthy_replays_match_eager(model, capture):
    values = run_check("graph-replay", capture=capture, **model)
    assert (values["mechanism"], values["replays"], values["error"]) == ("op-trace", 4, 0)


def test_a_stale_replay_fails():
    with mock.patch.object(OpTrace, "replay", lambda self: self._results), pytest.raises(Failure, match="replay 1"):
        run_check("graph-replay")


@pytest.mark.parametrize(("skipped", "named"), [("rand", "random numbers"), ("native_layer_norm", "output")])
def test_a_replay_that_leaves_out_one_op_fails(skipped, named):
    replay = OpTrace.replay

    def forgetful(self):
        self._steps = [step for step in self._steps if not str(step[0]).startswith(f"aten.{skipped}.")]
        return replay(self)

    with mock.patch.object(OpTrace, "replay", forgetful), pytest.raises(Failure, match=f"{named}: error"):
        run_check("graph-replay", model="feed-forward")


def test_a_graph_that_froze_its_weights_fails():
    record = OpTrace._record

    def freezing(self, op, args, kwargs):
        return record(self, op, (args[0].clone(), *args[1:]) if "addmm" in str(op) else args, kwargs)

    with mock.patch.object(OpTrace, "_record", freezing), pytest.raises(Failure, match="replay 2 differs"):
        run_check("graph-replay", model="feed-forward")


@pytest.mark.parametrize(("shift", "ok"), [(1e-5, True), (1e-3, False)])
def test_a_gradient_may_move_by_roundings_of_the_largest_one(shift, ok):
    eager = {"output": torch.tensor([0.0, 100.0]), "gradient of w": torch.tensor([0.0, 100.0])}
    assert against_eager(eager | {"gradient of w": eager["gradient of w"] + shift}, eager).ok == ok
    assert not against_eager(eager | {"output": eager["output"] + shift}, eager).ok


@pytest.mark.cuda
@pytest.mark.parametrize("model", [{}, {"model": "convnet"}, zoo.LSTM, zoo.ENCODER, zoo.TIED])
def test_a_whole_step_is_captured_in_a_cuda_graph(model):
    assert run_check("graph-replay", target="cuda", capture="step", **model)["mechanism"] == "cuda-graph"


def test_a_replay_runs_no_model_code():
    with pytest.raises(Failure, match="differs from eager"):
        run_check("graph-replay", **zoo.custom("remembers"))


def test_a_fault_that_replay_and_eager_share_fails():
    with pytest.raises(Failure, match="not with float64"):
        run_check("graph-replay", during=faulty("gelu"))


def test_a_step_that_does_not_move_the_weights_fails():
    with pytest.raises(Failure, match="updated "):
        run_check("graph-replay", capture="step", during=mock.patch("torch.Tensor.sub_", lambda self, *_, **__: self))


@pytest.mark.parametrize(
    ("how", "named"),
    [("item", "`item`"), ("branches", "`__bool__`"), ("mask_index", "mask indexing"), ("tolist", "`tolist`")],
)
def test_a_model_that_cannot_be_captured_fails_naming_the_op_and_its_line(how, named):
    with pytest.raises(Failure, match=rf"(?s)cannot be captured: .*{named}.*zoo\.py:\d+: return"):
        run_check("graph-replay", **zoo.custom(how))


def test_probes_are_recorded_in_the_graph_only_and_previewed(capsys):
    call, seen = CapturedWork.__call__, []

    def watched(self):
        results = call(self)
        seen.append(([name for name in results if "probe" in name], len(self._module.a._forward_hooks)))
        return results

    with mock.patch.object(CapturedWork, "__call__", watched):
        run_check("graph-replay", probes="a", preview=2, replays=2, **zoo.custom("twice"))
    assert seen[:3] == [([], 0), ([], 0), (["probe a", "probe a (call 2)"], 0)]
    first, _, second, _ = capsys.readouterr().out.splitlines()
    assert first.startswith("replay 1: probe a [32, 16]: ")
    assert first.split(": ")[-1].count(",") == 1
    assert first.split(": ")[-1] != second.split(": ")[-1]


def test_a_probe_that_never_fires_is_an_error():
    with pytest.raises(ValueError, match="probe 'b' never fired"):
        run_check("graph-replay", probes="b", **zoo.custom("half_used"))


def test_a_misspelt_probe_gets_a_suggestion():
    with pytest.raises(LookupError, match="fc1"):
        run_check("graph-replay", model="feed-forward", probes="fc_1")
