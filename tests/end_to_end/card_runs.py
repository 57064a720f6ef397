"""The commands that a user runs on a new GPU, each with a fault that it must find on an imitated card.

test_on_cards.py runs each on one card, and benchmarks/cards.py runs each on every card.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.standin import CARDS, environment
from tests.support import ROOT, Finished, Project

JOBS = ROOT / "benchmarks" / "jobs"
CARD_JOB = Path(__file__).with_name("card_job.py")
# torchrun's store listens on every interface, so it gets a network of its own.
APART = ["unshare", "-rnu", "sh", "-c", 'ip link set lo up && hostname localhost && exec "$@"', "-"]
# Each card has its own ops for attention in float16, for batch norm and for an RNN.
_CUDNN = {"batch_norm": "cudnn_batch_norm", "rnn": "_cudnn_rnn"}
OPS = {
    "T4": {"attention": "_scaled_dot_product_efficient_attention", **_CUDNN},
    "A100": {"attention": "_scaled_dot_product_flash_attention", **_CUDNN},
    "H100": {"attention": "_scaled_dot_product_cudnn_attention", **_CUDNN},
    "MI250": {
        "attention": "_scaled_dot_product_flash_attention",
        "batch_norm": "miopen_batch_norm",
        "rnn": "miopen_rnn",
    },
}


@dataclass(frozen=True)
class Run:
    """`fault` and `named` may use the keys of `OPS`. `named` is what the report of the fault must mention."""

    start: Callable[[Project, dict], Finished]
    fault: str
    named: str
    devices: int = 1

    def on(self, card, project, faulty):
        """Runs the command, and returns what is wrong with its verdict, or nothing."""
        faults = self.fault.format(**OPS[card]) if faulty else ()
        # On a GPU, transformers would fetch kernels that the stand-in cannot run.
        variables = environment(CARDS[card][0], self.devices, faults, card=card) | {"USE_HUB_KERNELS": "NO"}
        done = self.start(project, variables)
        report = f"exit {done.code}\n{done.stdout[-6000:]}{done.stderr[-6000:]}"
        if not faulty:
            verified = done.code == 0 and any(case["device"] == "cuda:0" for case in _with(done, "passed"))
            return None if verified else f"the healthy {card} did not pass: {report}"
        found = done.code in (1, 2) and self.named.format(**OPS[card]) in json.dumps(_with(done, "failed"))
        return None if found else f"{faults} was not found on the {card}: {report}"


def _with(done, outcome):
    saved = (done.folder / "results.json").exists()
    return [case for case in done.cases.values() if case["outcome"] == outcome] if saved else []


def _command(command, *arguments):
    return lambda project, env: project.command(command, "--json", "results.json", *arguments, env=env, timeout=3600)


def _suite(text):
    return lambda project, env: _command("run", project.write("suite.yaml", text))(project, env)


def _watch(*job):
    return _command("watch", "--", sys.executable, *job)


def _readme(project, env):
    suite = (ROOT / "README.md").read_text().split("```yaml\n")[1].split("```")[0]
    return _suite(suite)(project, env)


def _generate(project, env):
    from tests.worker.models.architectures import saved

    folder = saved("llama", project.folder / "model", max_position_embeddings=64)["huggingface"]
    settings = f"model={folder}", "new_tokens=3", "dtype=fp16"
    return _command("run", "llm", *(f"--set={setting}" for setting in settings))(project, env)


def _replay(project, env):
    """The workload is saved on the healthy card, once for a project."""
    if not (project.folder / "workload.json").exists():
        healthy = json.dumps(json.loads(env["STANDIN_DEVICE"]) | {"faults": []})
        job = "--", sys.executable, CARD_JOB
        project.command("watch", "--save-workload", "workload.json", *job, env=env | {"STANDIN_DEVICE": healthy})
    return _suite("checks: [{check: kernels, workload: workload.json}]")(project, env)


RUNS = {
    "readme": Run(_readme, "scale:op={rnn}_backward,dtype=float16,factor=1.1", "{rnn}_backward"),
    "colab": Run(_command("run", "colab"), "scale:op={batch_norm},factor=1.01", "{batch_norm}"),
    "health": Run(
        _command("health", "--lock", "lock", "--deadline", "9m"),
        "scale:op={attention},dtype=float16,factor=1.05",
        "{attention}",
    ),
    "sweep": Run(
        _suite("checks: [{check: kernels, family: [attention, norm, recurrent], dtype: fp16}]"),
        "scale:op={attention}_backward,factor=1.05",
        "attention",
    ),
    "generate": Run(_generate, "products:factor=1.05,above=16", "cuda:0"),
    "replay": Run(_replay, "scale:op={rnn}_backward,factor=1.05", "{rnn}_backward"),
    "watch-attention": Run(
        _watch(CARD_JOB), "scale:op=_scaled_dot_product_efficient_attention_backward", "efficient_attention_backward"
    ),
    "watch-rnn": Run(_watch(CARD_JOB), "scale:op={rnn}_backward,factor=1.05", "{rnn}_backward"),
    "watch-language": Run(
        _watch(JOBS / "language.py", "--bf16", "--steps=3"), "scale:op=_foreach_addcdiv_,factor=1.001", "addcdiv"
    ),
    "watch-convnet": Run(
        _watch(JOBS / "convnet.py"), "scale:op={batch_norm}_backward,factor=1.01", "{batch_norm}_backward"
    ),
    "watch-accelerate": Run(_watch(JOBS / "accelerated.py"), "products:factor=1.05,above=16", "mm"),
    # The runs below take minutes, or download a model.
    "watch-ddp": Run(
        _command(
            "watch", "--", *APART, sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", JOBS / "ddp.py"
        ),
        "products:factor=1.01,device=1",
        "cuda:1",
        devices=2,
    ),
    "watch-trainer": Run(_watch(JOBS / "trainer.py"), "scale:op=native_layer_norm_backward,factor=1.01", "layer_norm"),
    "watch-generate": Run(_watch(JOBS / "generating.py"), "products:factor=1.05,above=16", "mm"),
    "node": Run(_command("run", "node", "--set=soak=2s"), "scale:op={rnn}_backward,factor=1.05", "kernels"),
}
