"""From how a check ended to the case's outcome: `expect`, `raises`, `xfail` and `severity`."""

from dataclasses import replace

from runner.core.process.protocol import Ending, Reply
from runner.core.reasons.trouble import Trouble
from runner.core.results import CaseResult, Outcome
from runner.suite.conditions import unmet
from runner.suite.plan import Entry

OUTCOMES = {
    Ending.RETURNED: Outcome.PASSED,
    Ending.FAILED: Outcome.FAILED,
    Ending.SKIPPED: Outcome.SKIPPED,
    Ending.RAISED: Outcome.ERROR,
    Ending.DIED: Outcome.ERROR,
    Ending.DECLINED: Outcome.ERROR,
}


def judge(entry: Entry, reply: Reply) -> tuple[Outcome, str]:
    if entry.raises and reply.ending is Ending.RAISED:
        if entry.raises in reply.message:
            return Outcome.PASSED, f"raised {reply.message}"
        return Outcome.FAILED, f"expected an error containing {entry.raises!r}, but got {reply.message}"
    if reply.ending is Ending.RETURNED:
        if entry.raises:
            return Outcome.FAILED, f"expected an error containing {entry.raises!r}, but none was raised"
        if lines := unmet(entry.expect, reply.values):
            return Outcome.FAILED, "\n".join(lines)
    return OUTCOMES[reply.ending], reply.message


def soften(entry: Entry, result: CaseResult) -> CaseResult:
    """Applies the entry's own view of a failure. An error is never softened."""
    if entry.xfail and result.outcome is Outcome.PASSED:
        message = f"passed, but is expected to fail ({entry.xfail}); remove `xfail`"
        return replace(result, outcome=Outcome.FAILED, message=message, trouble=Trouble.USAGE)
    if result.outcome is not Outcome.FAILED:
        return result
    if entry.xfail:
        return replace(result, outcome=Outcome.SKIPPED, message=f"expected to fail ({entry.xfail}): {result.message}")
    if entry.severity == "warn":
        warnings = (*result.warnings, "failed, but its severity is warn")
        return replace(result, outcome=Outcome.SKIPPED, warnings=warnings)
    return result
