"""Which launcher started this process, and as which rank, read from the environment."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from runner.core.documents import scalars
from runner.core.documents.problems import Problem, Source, SuiteError, quote

PATIENCE = "2m"
SLURM_PORTS = range(20000, 30000)  # below the ports that Linux hands out by itself
VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
Env = Mapping[str, str]


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    local_size: int
    bound: bool  # the rank sees only its own devices
    address: str  # of rank 0's host
    port: int
    store_exists: bool  # torchrun serves a store there; otherwise rank 0 must
    job: str
    patience: float  # seconds of silence after which a rank is lost


def detect(env: Env) -> Launch | None:
    """Returns the launch, or None for a process that is alone, as in an sbatch script or a step of one task."""
    if env.get("RUNNER_LAUNCHER") == "none":
        return None
    if "TORCHELASTIC_RUN_ID" in env:  # before Slurm, whose variables describe the torchrun above us
        return _torchrun(env) if _number(env, "WORLD_SIZE") > 1 else None
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PTY_PORT" not in env:  # with --pty, only one task has a user
        return _srun(env) if _number(env, "SLURM_STEP_NUM_TASKS") > 1 else None
    return None


def _torchrun(env: Env) -> Launch:
    size = _number(env, "WORLD_SIZE")
    return Launch(
        rank=_number(env, "RANK", below=size),
        size=size,
        local_rank=_number(env, "LOCAL_RANK"),
        local_size=max(1, _number(env, "LOCAL_WORLD_SIZE")),
        bound=_sees_one_device(env),
        address=_text(env, "MASTER_ADDR"),
        port=_number(env, "MASTER_PORT", below=2**16),
        store_exists=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        job=env["TORCHELASTIC_RUN_ID"],
        patience=_patience(env),
    )


def _srun(env: Env) -> Launch:
    size, job, step = (_number(env, f"SLURM_{name}") for name in ("STEP_NUM_TASKS", "JOB_ID", "STEP_ID"))
    layout = re.findall(r"(\d+)(?:\(x(\d+)\))?", _text(env, "SLURM_STEP_TASKS_PER_NODE"))  # such as 8(x3),4
    tasks = [int(count) for count, nodes in layout for _ in range(int(nodes or 1))]
    port = SLURM_PORTS[(job * 31 + step) % len(SLURM_PORTS)]  # steps that share a node must not share a port
    return Launch(
        rank=_number(env, "SLURM_PROCID", below=size),
        size=size,
        local_rank=_number(env, "SLURM_LOCALID"),
        local_size=tasks[_number(env, "SLURM_NODEID", below=len(tasks))],
        bound=_sees_one_device(env) or _slurm_binds(env),
        address=env.get("MASTER_ADDR") or ("127.0.0.1" if len(tasks) == 1 else _first_node(env)),
        port=_number(env, "MASTER_PORT", below=2**16) if env.get("MASTER_PORT") else port,
        store_exists=False,
        job=f"{job}.{step}",
        patience=_patience(env),
    )


def _first_node(env: Env) -> str:
    """Returns the host where task 0 runs, such as gpu07-ib for `gpu[07-09,12]-ib,login1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", _text(env, "SLURM_STEP_NODELIST")).partition(",")[0]


def _sees_one_device(env: Env) -> bool:
    """Returns whether a setting shows the rank one device. Counting would mistake a lost GPU for that."""
    return any(env.get(name) and "," not in env[name] for name in VISIBLE_DEVICES)


def _slurm_binds(env: Env) -> bool:
    """Returns whether Slurm hides the other tasks' GPUs, as `--gpus-per-task` does without `--gpu-bind=none`."""
    if binding := env.get("SLURMD_TRES_BIND") or env.get("SLURM_GPU_BIND") or env.get("SLURM_TRES_BIND"):
        return bool(re.search("per_task|single|map_gpu|mask_gpu", binding))
    return "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")


def _patience(env: Env) -> float:
    try:
        seconds = scalars.duration(env.get("RUNNER_RANK_TIMEOUT") or PATIENCE)
    except ValueError as error:
        raise _refusal("RUNNER_RANK_TIMEOUT", str(error)) from None
    if not 1 <= seconds <= 86400:
        raise _refusal("RUNNER_RANK_TIMEOUT", "must be between 1s and 24h")
    return seconds


def _text(env: Env, name: str) -> str:
    if not env.get(name):
        raise _refusal(name, "is not set, though a launcher's other variables are; RUNNER_LAUNCHER=none ignores them")
    return env[name]


def _number(env: Env, name: str, below: int = 2**32) -> int:
    text = _text(env, name)
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) >= below:
        raise _refusal(name, f"must be a whole number below {below}, not {quote(text)}")
    return int(text)


def _refusal(name: str, message: str) -> SuiteError:
    return SuiteError([Problem(Source(name), message)])
