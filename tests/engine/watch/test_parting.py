"""`runner watch --record` and `--against`. One watched command traces every variant of the job, each in a fork."""

import base64
import gzip
import json
import math
import re
import shutil
import struct
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from jsonschema import Draft202012Validator

from runner.core.resources import read_schema
from runner.core.results import Outcome, Results
from runner.core.stored.trace import SUFFIX, Result
from runner.engine.watch.parting import Recording, stored
from runner.engine.watch.parting.limits import limit
from runner.engine.watch.parting.run import Trace, projections
from runner.engine.watch.parting.verdict import judge
from runner.report import html
from tests import standin
from tests.support import Project

JOB = Path(__file__).with_name("parting_job.py")
STEPS = 4
CAUSES = {
    "permuted": ("data", 2, "an input"),
    "slice": ("data", 2, "a part of a tensor"),
    "order": ("data", 1, "aten.cat"),
    "weights": ("weights", 1, "aten.normal_"),
    "resume": ("weights", 3, "Adam.step"),
    "epsilon": ("option", 1, "aten.native_layer_norm"),
    "path": ("path", 1, "aten.silu"),
    "frozen": ("path", 1, "the gradient"),
    "kept": ("path", 2, "the gradient"),
    "count": ("weights", 2, "aten.add_"),
    "average": ("option", 2, "aten.lerp_"),
}
HEALTHY = ["rounding", "rounding+plain", "rounding+foreach", "fused", "rounding+compiled"]
VARIANTS = [
    *("base", "again", "late", "short", "dropout", "dropout+draw", "bf16", "bf16+plain+rounding"),
    *HEALTHY,
    *(f"{change}+rounding" for change in CAUSES),
    *("epsilon+plain", "permuted+compiled", "schedule+rounding", "dry", "dry+again", "evaluated", "evaluated+again"),
    *("compiled", "epsilon+compiled", "ascent+rounding", "damped+rounding"),
    *("padded", "padded+by_hand", "padded+by_hand+scale", "padded+causal", "padded+causal+by_hand+scale"),
]
HAS_GROUPED_PRODUCT = torch.__version__ >= "2.10"  # The CPU has it from then on at the latest.
SECRET = "hunter2hunter2"
TINY = """
import os, sys, torch
torch.manual_seed(0)
weight = torch.randn(8, 8, requires_grad=True)
for step in range(3):
    (weight * float(os.environ.get("SCALE", 1))).sin().sum().backward()
sys.exit(int(os.environ.get("CODE", 0)))
"""


def record_each(folder, variants):
    """Returns the trace of each variant, and what the job printed."""
    project = Project(folder)
    job = [sys.executable, str(JOB), *variants]
    env = {"MY_TOKEN": SECRET, "OMP_NUM_THREADS": "1"}  # A fork cannot use its parent's threads.
    done = project.command("watch", "--record", "all", "--steps", str(STEPS), "--", *job, env=env)
    assert done.code == 0, done.stderr
    entries = json.loads(next(folder.glob("all/*.json")).read_text())["processes"].values()
    traces = [gzip.decompress((folder / "all" / entry["file"]).read_bytes()) for entry in entries]
    return dict(zip(variants, traces, strict=True))


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return record_each(tmp_path_factory.mktemp("training"), VARIANTS)


@pytest.fixture(scope="module")
def inferred(tmp_path_factory):
    changes = ["path", "more", "choice", "tokens", *["experts"] * HAS_GROUPED_PRODUCT]
    changes += ["padded", "padded+by_hand", "padded+by_hand+scale", "padded+counted", "padded+counted+by_hand"]
    return record_each(tmp_path_factory.mktemp("inference"), ["infer", *(f"infer+{one}" for one in changes)])


@pytest.fixture
def finish(tmp_path):
    """Does what follows a job whose processes have left these traces."""

    def run(*traces, record=False, against=False, healthy=True, versions=None):
        shutil.rmtree(session := tmp_path / "session", ignore_errors=True)
        session.mkdir()
        for at, trace in enumerate(traces):
            (session / f"{at}{SUFFIX}").write_bytes(trace)
        path = str(tmp_path / "good" / "watch.json")
        recording = Recording(path if record else None, path if against else None)
        return recording.case(session, STEPS, {"packages": versions or {}}, healthy)

    return run


@pytest.fixture
def compare(traces, finish):
    def run(first, second):
        assert finish(traces[first], record=True).outcome is Outcome.PASSED
        return finish(traces[second], against=True)

    return run


def line_of(change):
    lines = JOB.read_text().splitlines()
    return next(f"{JOB}:{n}" for n, line in enumerate(lines[3:], 4) if change in line.partition("# shows:")[2].split())


def edited(trace, change):
    """Returns a trace in which `change` has replaced each result."""
    lines = map(json.loads, trace.splitlines())
    return "".join(json.dumps(change(Result(*one)) if isinstance(one, list) else one) + "\n" for one in lines).encode()


def scaled(result, factor):
    numbers = [factor * number for number in projections(result)]
    sketch = base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()
    return result._replace(sketch=sketch, fingerprint="0" * len(result.fingerprint))


def test_a_rerun_has_the_same_bits_whatever_its_timers_and_overwritten_weights_hold(compare):
    case = compare("base", "again")
    assert (case.outcome, case.values["against"], case.values["lined_up"]) == (Outcome.PASSED, "same_bits", 1)
    assert case.warnings == ()
    assert [point["weights"] for point in case.values["distance_over_steps"]] == [0] * 6


@pytest.mark.parametrize(("first", "second"), [*(("base", one) for one in HEALTHY), ("bf16", "bf16+plain+rounding")])
def test_rounding_and_other_kernels_raise_no_alarm(compare, first, second):
    for case in (compare(first, second), compare(second, first)):
        assert (case.outcome, case.values["against"]) == (Outcome.PASSED, "rounding"), case.message
        assert case.values["first_differs"]["step"] == 1


def test_two_kernels_of_attention_may_differ_in_wholly_masked_rows_that_the_job_does_not_use(inferred):
    def verdicts(first, second):
        pair = [Trace.parse(inferred[f"infer+padded{one}"]) for one in (first, second)]
        return judge(*pair, STEPS), judge(*pair[::-1], STEPS)

    for verdict in verdicts("", "+by_hand"):
        assert (verdict.parting, verdict.doubt, "the rows that are used agree" in verdict.notes[0]) == (None, "", True)
        assert verdict.first_bits
    for verdict in (*verdicts("", "+by_hand+scale"), *verdicts("+counted", "+counted+by_hand")):
        assert verdict.parting or "use the same kernel in both runs" in verdict.doubt


def test_training_with_such_rows_is_inconclusive_as_only_its_loss_could_be_compared(compare):
    case = compare("padded", "padded+by_hand")
    assert (case.outcome, "use the same kernel in both runs" in case.message) == (Outcome.SKIPPED, True)
    assert compare("padded", "padded+by_hand+scale").outcome is not Outcome.PASSED


def test_a_mask_of_minus_a_billion_does_not_excuse_another_scale(compare):
    case = compare("padded+causal", "padded+causal+by_hand+scale")
    assert (case.outcome, "compare the scales and the masks" in case.message) == (Outcome.FAILED, True)


def test_a_later_update_that_differs_by_more_than_a_flip_would_is_inconclusive(compare):
    case = compare("base", "damped+rounding")
    assert (case.outcome, "in step 5 the weights are" in case.message) == (Outcome.SKIPPED, True)


def test_what_has_no_counterpart_is_reported(compare):
    case = compare("base", "rounding+plain")
    assert 0.5 < case.values["lined_up"] < 1
    assert case.values["not_lined_up"]["Model"] > 10
    assert "calls have no counterpart" in case.message


@pytest.mark.parametrize("change", CAUSES)
def test_each_cause_is_named_at_its_line_though_the_bits_differ_from_the_start(compare, change):
    case = compare("base", f"{change}+rounding")
    parted = case.values["parted"]
    assert (case.outcome, parted["cause"], parted["step"], parted["op"]) == (Outcome.FAILED, *CAUSES[change])
    assert parted["line"] == line_of(change)


@pytest.mark.parametrize(
    ("first", "second", "cause", "text"),
    [
        ("dropout", "dropout+draw", "random", "step 2, at aten.bernoulli_ in Model"),
        ("base", "bf16", "option", "it computes in bfloat16, and did in float32"),
        ("base", "epsilon+plain", "option", "eps is 1e-06, and was 1e-05"),
        ("base", "permuted+compiled", "data", "# shows: permuted"),
        ("base", "schedule+rounding", "option", "step 6, at Adam.step"),
        ("evaluated", "evaluated+again", "data", "an input in Linear"),
        ("base", "late", "unknown", "record and compare with --steps 6"),
        ("base", "ascent+rounding", "unknown", "the weights are"),
        ("base", "epsilon+compiled", "option", "it is given 1e-06, and was given 1e-05"),
        ("epsilon+compiled", "base", "option", "it is given 1e-05, and was given 1e-06"),
        ("compiled", "epsilon+compiled", "option", "# shows: epsilon"),
    ],
)
def test_more_causes(compare, first, second, cause, text):
    case = compare(first, second)
    assert case.values["parted"]["cause"] == cause
    assert text in case.message


@pytest.mark.parametrize(("op", "module"), [("aten.tanh", "Model"), ("aten.mm", "head (Linear)")])
def test_a_result_that_is_a_thousandth_off_is_another_result_from_the_same_inputs(traces, finish, op, module):
    finish(traces["base"], record=True, versions={"torch": "2.9"})
    wrong = edited(traces["rounding"], lambda one: scaled(one, 1.001) if (one.step, one.op) == (3, op) else one)
    case = finish(wrong, against=True, versions={"torch": "2.13"})
    parted = case.values["parted"]
    assert (parted["cause"], parted["step"], parted["op"], parted["module"]) == ("result", 3, op, module)
    assert "changed since the record: torch 2.9 -> 2.13" in case.message
    assert ("in the backward pass of" in case.message) == (op == "aten.mm")


def test_a_job_that_does_not_train_is_compared_to_its_last_op(inferred):
    base, path, more, choice = (Trace.parse(inferred[f"infer{one}"]) for one in ("", "+path", "+more", "+choice"))
    assert judge(base, choice, STEPS).parting.origin.result.op == "aten.argmin"
    same = judge(base, base, STEPS)
    assert (same.parting, same.doubt, same.first_bits) == (None, "", None)
    assert judge(base, path, STEPS).parting.origin.result.op == "aten.exp"
    assert "lines up with aten.mul" in judge(base, more, STEPS).doubt


@pytest.mark.skipif(not HAS_GROUPED_PRODUCT, reason="this torch has no grouped product for the CPU")
def test_a_grouped_product_is_joined_to_the_ops_before_and_after_it(inferred):
    results = Trace.parse(inferred["infer+experts"]).results
    (product,) = (results[at] for one in results if one.op == "aten.tanh" for at in one.inputs)
    assert product.op == "aten._grouped_mm"
    assert {results[at].op for at in product.inputs} == {"aten.sin", "aten.randn", "an input"}


def test_a_flipped_token_raises_no_alarm_if_a_short_fingerprint_after_it_agrees_by_chance(inferred):
    def flip(one):
        if one.op == "aten.argmax":
            return one._replace(fingerprint="zz")
        return scaled(one, {"aten.sin": 1 + 1e-6, "aten.embedding": -1}[one.op]) if one.op in moved else one

    moved, trace = ("aten.sin", "aten.embedding"), inferred["infer+tokens"]
    verdict = judge(Trace.parse(trace), Trace.parse(edited(trace, flip)), STEPS)
    assert (verdict.parting, verdict.first_bits.op) == (None, "aten.sin")


def test_the_cpu_may_sum_a_layer_norms_float32_gradients_in_the_dtype_of_its_activations():
    single = Result(1, 1, "op", "aten.native_layer_norm_backward", "output 1", "backward", "", "", 0, 0)
    single = single._replace(device="cpu", shape=[64], roundoff=2.0**-24, norm=1.0)
    half = single._replace(shape=[96, 64], roundoff=2.0**-8)
    assert limit(single, [(single, 0)], single.roundoff) < 1e-3 < 1.2e-2 < limit(single, [(half, 0)], single.roundoff)


def test_a_dry_run_whose_results_are_not_used_is_left_out_and_named(compare):
    case = compare("dry", "dry+again")
    assert (case.values["against"], "not compared: a dry run" in case.message) == ("same_bits", True)


def test_a_later_option_that_may_follow_from_a_loss_that_has_drifted_is_inconclusive(traces, finish):
    finish(traces["bf16"], record=True)

    def halve(one):
        return one._replace(options=one.options | {"lr": 5e-3}) if (one.step, one.role) == (6, "optimizer") else one

    drifted = edited(
        traces["bf16+plain+rounding"],
        lambda one: scaled(one, 1.001) if (one.step, one.role) == (5, "loss") else halve(one),
    )
    case = finish(drifted, against=True)
    assert (case.outcome, "in step 6, lr is 0.005, and was 0.01" in case.message) == (Outcome.SKIPPED, True)


def test_a_run_that_ends_early_or_a_trace_that_was_cut_off_is_no_pass(traces, finish, compare):
    assert "the job has made 2 steps, and the record has 6" in compare("base", "short").message
    assert compare("base", "short").outcome is Outcome.SKIPPED
    finish(traces["base"], record=True)
    assert finish(traces["base"].replace(b'"steps":6', b'"steps":5'), against=True).outcome is Outcome.SKIPPED
    assert compare("short", "base").warnings == ("the job has made 6 steps, and the record has 2",)
    full = traces["base"].replace(b'"complete":true', b'"complete":true,"full_at":3')
    assert "size limit in step 3" in finish(full, record=True).warnings[0]
    case = finish(traces["again"], against=True)
    assert (case.outcome, "give --steps 2" in case.message) == (Outcome.SKIPPED, True)
    for cut in (traces["base"][:5000], traces["base"][: traces["base"].index(b'{"rank"')]):
        assert finish(cut, against=True).outcome is Outcome.ERROR


def test_a_first_difference_after_the_detailed_steps_is_not_taken_for_rounding(traces, finish):
    finish(traces["base"], record=True)
    later = edited(
        traces["base"], lambda one: scaled(one, 1.0001) if (one.step, one.role) == (6, "all weights") else one
    )
    case = finish(later, against=True)
    assert (case.outcome, "with --steps 6" in case.message) == (Outcome.SKIPPED, True)


def test_a_record_that_is_missing_damaged_newer_or_of_other_ranks_fails(traces, finish, tmp_path):
    def message():
        case = finish(traces["base"], against=True)
        assert case.outcome is Outcome.FAILED
        return case.message

    assert "is missing" in message()
    finish(traces["base"], traces["again"], record=True)
    assert "does not fit: it is of process 2 of the job, the job" in message()
    finish(traces["base"], record=True)
    index, (file,) = tmp_path / "good" / "watch.json", (tmp_path / "good").glob("*.gz")
    text = index.read_text()
    index.write_text(text.replace('"format": 1', '"format": 2'))
    assert "has format 2" in message()
    index.write_text(text.replace(file.name, "../other.gz"))
    assert "is damaged: $.processes" in message()
    index.write_text(text)
    file.write_bytes(file.read_bytes()[:-9])
    assert "does not match its checksum" in message()


def test_only_a_healthy_run_that_has_not_parted_replaces_a_record_and_nothing_else(traces, finish, tmp_path):
    finish(traces["base"], record=True)
    (tmp_path / "good" / "notes.gz").write_text("mine")

    def files():
        return {file.name: file.read_bytes() for file in (tmp_path / "good").iterdir()}

    before = files()
    assert finish(traces["fused"], record=True, healthy=False).outcome is Outcome.SKIPPED
    assert finish(traces["path+rounding"], record=True, against=True).outcome is Outcome.FAILED
    assert files() == before
    assert "recorded" in finish(traces["fused"], record=True, against=True).values
    assert len(files()) == 3
    assert files().keys() & before.keys() == {"watch.json", "notes.gz"}


def test_a_trace_follows_its_schema_and_holds_no_data(traces):
    schema = read_schema("job-record")
    validator = Draft202012Validator({"$defs": schema["$defs"], "$ref": "#/$defs/line"})
    lines = traces["dropout"].splitlines()
    for line in [*lines[:400], *lines[-5:]]:
        validator.validate(json.loads(line))
    results = Trace.parse(traces["dropout"]).results
    assert not any(48213 in result.options.values() for result in results)
    assert SECRET.encode() not in traces["dropout"]
    for result in results:
        elements = max(1, math.prod(result.shape))
        assert len(projections(result)) <= (max(elements // 4, 1) if result.roundoff else 0)
        assert result.roundoff or elements > 16 or len(result.fingerprint) <= 2


def test_the_page_plots_the_distance_and_marks_where_the_runs_part(compare):
    case = compare("base", "resume+rounding")
    section = html.render(Results((case,))).partition('<section id="distance">')[2].partition("</section>")[0]
    assert 'points="40.0,0 40.0,100"' in section
    assert "the runs part in step 3" in section
    heights = re.search(r'points="([^"]*)"><title>weights', section)[1].split()
    assert float(heights[1].split(",")[1]) > float(heights[-1].split(",")[1]) + 20
    odd = replace(case, values={"distance_over_steps": [{"step": "x", "loss": None}, 3], "parted": 1})
    assert 'id="distance"' not in html.render(Results((odd,)))


def test_the_command_records_compares_and_keeps_the_record_of_a_job_that_then_fails(project):
    job = ["--", sys.executable, str(project.write("job.py", TINY))]
    assert project.command("watch", "--record", "good", *job).code == 0
    (index,) = project.folder.glob("good/*.json")
    before = index.read_bytes()
    assert project.command("watch", "--record", "good", *job, env={"CODE": "5", "SCALE": "2"}).code == 1
    assert index.read_bytes() == before
    done = project.command("watch", "--against", "good", *job, env={"SCALE": "1.00001"})
    assert done.code == 1
    assert "cause: another number or option: other is 1.00001, and was 1.0" in done.stderr
    project.write("job.py", TINY.replace("range(3)", "range(2)"))
    assert project.command("watch", "--against", "good", *job).code == 3


def test_a_bad_command_line_is_refused_before_the_job_starts(project):
    (project.folder / "taken").mkdir()
    mine = project.write("taken/watch.2cc7b888.json", "mine")
    for flags, text in {
        ("--against", "none"): "there is no folder none",
        ("--record", ""): "name a folder",
        ("--steps", "3"): "needs --record or --against",
        ("--record", "good", "--steps", "0"): "from 1 up",
        ("--record", "taken"): "which is not a record of a job",
    }.items():
        done = project.command("watch", *flags, "--", "touch", "started")
        assert (done.code, text in done.stderr) == (2, True), done.stderr
    assert (mine.read_text(), (project.folder / "started").exists()) == ("mine", False)


def test_the_check_workload_has_a_record_too(project):
    project.write("job.py", TINY)
    suite = f"checks: [{{check: workload, command: ['{sys.executable}', job.py], steps: 2}}]"
    (case,) = project.run(suite, "--record", "good").cases.values()
    assert stored.read_index(case["values"]["recorded"])["steps"] == 2
    (case,) = project.run(suite, "--against", "good", env={"SCALE": "3"}).cases.values()
    assert (case["outcome"], case["values"]["parted"]["op"]) == ("failed", "aten.mul")


RANKS = """
import os, sys, torch
from torch import distributed
def work(rank):
    distributed.init_process_group("gloo", f"file://{os.getcwd()}/store{os.getppid()}", rank=rank, world_size=2)
    torch.manual_seed(os.getpid() * rank)  # DDP replaces the weights of rank 1.
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(rank)
    for step in range(3):
        shift = float(sys.argv[1]) if (rank, step) == (1, 1) else 0.0
        model(torch.randn(4, 8) + shift).square().mean().backward()
        optimizer.step()
    distributed.destroy_process_group()
torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


@pytest.mark.slow
def test_the_rank_with_the_cause_is_named_and_not_one_that_received_its_effect(project):
    job, env = ["--", sys.executable, str(project.write("job.py", RANKS))], {"GLOO_SOCKET_IFNAME": "lo"}
    assert project.command("watch", "--record", "good", *job, "0", env=env).code == 0
    done = project.command("watch", "--against", "good", *job, "0.5", env=env)
    assert (done.code, "the runs part in step 2 of rank 1, at aten.add" in done.stderr) == (1, True), done.stderr


ON_DEVICE = """
import sys, torch
device = sys.argv[1]
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 64)).to(device)
torch.backends.cuda.matmul.allow_tf32 = "tf32" in sys.argv
batch = torch.randn(32, 64).to(device)
for step in range(8):
    if step == 3 and device == "cuda":
        import standin_device
        waits = standin_device.waits()
    loss = model(batch).square().mean()
    loss.backward()
    loss.detach().to("cpu", non_blocking=True)
print("waits", standin_device.waits() - waits if device == "cuda" else 0)
"""


@pytest.mark.standin
def test_a_gpu_lines_up_with_the_cpu_without_being_waited_for_and_tf32_parts_them(project):
    job, gpu = ["--", sys.executable, str(project.write("job.py", ON_DEVICE))], standin.environment("cuda")
    assert project.command("watch", "--record", "good", *job, "cpu").code == 0
    done = project.command("watch", "--against", "good", *job, "cuda", env=gpu)
    assert (done.code, done.stdout, "device cpu -> cuda" in done.stderr) == (0, "waits 0\n", True), done.stderr
    done = project.command("watch", "--against", "good", *job, "cuda", "tf32", env=gpu)
    assert "it computes in TF32, and did in float32" in done.stderr
