import traceback
from dataclasses import replace

from torch import Tensor

from runner.core.contract import Context, Failure, Values, check
from runner.core.reasons.trouble import Trouble
from runner.worker.backends import Backend, Graph
from runner.worker.checks.graph_replay.capturable import as_if_traced, first_upload, require_capturable, source_line
from runner.worker.checks.graph_replay.probes import print_preview
from runner.worker.checks.graph_replay.workload import NOISE, Workload, against_eager, require_right
from runner.worker.models import Model
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.compare import Comparison, compare, same_bits
from runner.worker.verify.float64 import PassOptions
from runner.worker.verify.model import copied_to_host, on_device, run_observed, skip_if_trivial

WARM_UPS = 2


@check("graph-replay")
def graph_replay(ctx: Context, *, model: Model, replays: int, probes: list[str], preview: int, capture: str) -> Values:
    """Capture once, then replay with fresh inputs, weights and seeds, comparing each replay with eager."""
    backend, options, given = ctx.backend, PassOptions(PRECISIONS["fp32"]), ctx.tolerance()
    with backend.for_capture(), as_if_traced(), on_device(backend, model, options) as (module, inputs):
        require_capturable(model)
        work = Workload(backend, model, module, inputs, step=capture == "step")
        for _ in range(WARM_UPS):
            work()
            backend.synchronize()
        work.probes = probes
        graph = _captured(backend, model, work)
        ctx.report(mechanism=graph.mechanism)
        worst = Comparison(())
        previous: dict[str, Tensor] = {}
        for draw in range(1, replays + 1):
            variant = work.variant(draw)
            work.load(variant, draw)
            replayed = _copied(backend, graph.replay())
            work.load(variant, draw)
            eager = _copied(backend, graph.eager())
            comparison = against_eager(replayed, eager) if given is None else compare(replayed, eager, given)
            worst = Comparison((worst.worst, comparison.worst) if previous else (comparison.worst,))
            ctx.report(replays=draw, error=worst.error, limit=worst.limit)
            print_preview(f"replay {draw}", replayed, preview)
            repeated = {name for name, tensor in previous.items() if same_bits(replayed[name], tensor)}
            stale = any(mismatch.name in repeated for mismatch in comparison.mismatches)
            comparison.require_match(f"replay {draw} differs from eager{' and is stale' * stale}\n")
            if NOISE in repeated:
                raise Failure(f"replay {draw} is stale: it ignores its new seed, and so does the eager run")
            previous = replayed
        require_right(backend, variant, options, replayed)
    if not model.builtin:
        options = replace(options, gradients=capture == "step")
        skip_if_trivial(backend, model, options, run_observed(backend, model, options))
    return {}


def _captured(backend: Backend, model: Model, work: Workload) -> Graph:
    # Looked for beforehand, as nothing may run after a failed capture. Older torch does not say that it was a copy.
    upload = None if backend.device.type == "cpu" or backend.compiles_each_shape else first_upload(work)
    try:
        return backend.capture(work)
    except RuntimeError as error:
        refused = f"model {model.name!r} cannot be captured"
        if upload is not None:
            raise Failure(f"{refused}: it copies from the host{upload}", trouble=Trouble.SETUP) from error
        cause = error.__context__ or error  # CUDA raises again as it ends a broken capture
        reason, where = str(cause).partition("\n")[0], source_line(traceback.extract_tb(cause.__traceback__))
        raise Failure(f"{refused}: {reason}{where}", trouble=Trouble.SETUP) from cause


def _copied(backend: Backend, results: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in copied_to_host(backend, results).items()}
