"""What a selftest found, as lines of text and as JSON."""

from typing import Any

from runner.core.process.faults import FAULTS, ONE_OP, ONE_OP_DESCRIPTION
from runner.core.results import ExitCode
from runner.engine.selftest import FaultOutcome, FaultResult, Trial
from runner.report.text import VERDICTS, tally

# What a suite lacks if no case of it meets the fault.
REMEDIES = {
    "half-nan": "add `autocast`, or a case with `dtype: bf16`",
    "dropped-write": "add `graph-replay` with `capture: step`, or `kernels`",
    "wrong-gradient": "add `backward`",
    "silent-tf32": "add `forward` in fp32",
    "stale-replay": "add `graph-replay`",
    "bit-flip": "add `soak`",
    ONE_OP: "set `ops: all`",
}
DESCRIPTIONS = FAULTS | {ONE_OP: ONE_OP_DESCRIPTION}
ANY_REMEDY = "add `forward`"


def lines(trial: Trial) -> list[str]:
    text = [f"with no fault: {tally(trial.healthy)}"]
    for case in trial.healthy.cases:
        if case.outcome.bad:
            text.append(f"  {case.outcome.value.upper()} {case.name}: {case.message.partition(chr(10))[0]}")
            if case.rerun:
                text.append(f"    rerun {case.rerun}")
    for finding in trial.findings:
        caught = finding.outcome is FaultOutcome.CAUGHT
        label = finding.outcome.value if caught else finding.outcome.value.upper()
        text += ["", f"{label}  {finding.fault} on {finding.target}: {DESCRIPTIONS[finding.fault]}"]
        if finding.fault == ONE_OP:
            text.append(f"  named      {len(finding.caught_by)} of {len(finding.caught_by | finding.missed_by)} ops")
        else:
            text += [f"  caught by  {name}" for name in finding.caught_by]
        if not caught:
            text += [f"  missed by  {name} ({outcome})" for name, outcome in finding.missed_by.items()]
            text.append(f"  fix        {_fix(finding)}")
    return [*text, "", f"{VERDICTS[trial.exit_code]}  {_conclusion(trial)}"]


def data(trial: Trial) -> dict[str, Any]:
    return {
        "ok": trial.exit_code is ExitCode.OK,
        "exit_code": int(trial.exit_code),
        "healthy": {case.name: case.outcome.value for case in trial.healthy.cases},
        "faults": [
            {
                "fault": finding.fault,
                "description": DESCRIPTIONS[finding.fault],
                "target": finding.target,
                "verdict": finding.outcome.value,
                "caught_by": finding.caught_by,
                "missed_by": finding.missed_by,
            }
            for finding in trial.findings
        ],
    }


def _fix(finding: FaultResult) -> str:
    remedy = REMEDIES.get(finding.fault, ANY_REMEDY)
    if finding.outcome is FaultOutcome.NOT_EXERCISED:
        return f"no passing case does the work that this fault spoils; {remedy}"
    return f"tighten or remove the `tolerance` of these cases; if they have none, {remedy}"


def _conclusion(trial: Trial) -> str:
    if trial.stopped is not None:
        return "before every fault was tried"
    if not trial.findings:
        return "no case passes on a device, so no fault was tried"
    outcomes = [finding.outcome for finding in trial.findings]
    parts = [f"{outcomes.count(FaultOutcome.CAUGHT)} of {len(outcomes)} faults caught"]
    parts += [
        f"{outcomes.count(v)} {v.value}" for v in (FaultOutcome.ESCAPED, FaultOutcome.NOT_EXERCISED) if v in outcomes
    ]
    return ", ".join(parts) + ("" if trial.healthy.ok else "; the suite does not pass even with no fault")
