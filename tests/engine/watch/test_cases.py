"""From the journal of a job's processes to cases."""

import json

from runner.core.results import ExitCode, Results
from runner.engine.watch.cases import device_cases
from runner.engine.watch.findings import Findings

FAULT = {"device": "cuda:1", "op": "aten.mm", "message": "wrong", "blame": "device"}


def tally(rank, device, ops=5, **unverified):
    unverified = {what: entry | {"cause": "NO_REFERENCE"} for what, entry in unverified.items()}
    facts = {"counts": {"ops": ops}, "unverified": unverified}
    return {"rank": rank, "tally": {"seconds": 10, "watched": 1, "cost": 0, "devices": {device: facts}}}


def cases_of(tmp_path, *records, end=""):
    lines = (json.dumps(record | {"process": record["rank"]}) for record in records)
    (journal := tmp_path / "journal").write_text("\n".join(lines) + f"\n{end}")
    findings = Findings(journal)
    findings.read()
    return {(case.rank, case.device): case for case in device_cases(findings, {})}


def test_a_fault_fails_its_own_rank_even_if_the_process_died_in_the_middle_of_a_line(tmp_path):
    records = tally(0, "cuda:0"), tally(1, "cuda:1"), {"rank": 1, "fault": FAULT, "number": 0}
    cases = cases_of(tmp_path, *records, end='{"fault": nu')
    assert {place: case.outcome.value for place, case in cases.items()} == {
        (0, "cuda:0"): "passed",
        (1, "cuda:1"): "failed",
    }
    assert cases[1, "cuda:1"].values["blame"] == "device"


def test_a_device_that_only_ran_compiled_code_is_not_verified_and_says_for_what_share(tmp_path):
    compiled = {"torch.compile": {"why": "it is compiled", "seconds": 8, "region": True}}
    (case,) = cases_of(tmp_path, tally(0, "cuda:0", 0, **compiled)).values()
    assert (case.outcome.value, case.values["not_verified"]) == ("skipped", {"torch.compile": 0.8})
    assert case.warnings == ("not verified: torch.compile, 80% of the job's time: it is compiled",)


def test_ops_on_the_cpu_alone_do_not_verify_a_job_that_runs_on_an_accelerator(tmp_path):
    lazy = {"lazy ops": {"why": "they are lazy", "seconds": 1, "region": False}}
    for ops, code in ((0, ExitCode.NOTHING_VERIFIED), (1, ExitCode.OK)):
        cases = cases_of(tmp_path, tally(0, "cpu"), tally(0, "xla:0", ops, **lazy))
        assert Results(tuple(cases.values())).exit_code is code
