"""The `detect` check on its own, for the commands that describe the machine. It writes no report."""

from runner.accelerators.targets import read_target
from runner.core.documents.problems import Problem, Source, SuiteError
from runner.core.results import Results
from runner.core.results.listener import Listener
from runner.engine.interrupts import catching_interrupts
from runner.engine.supervisor import Supervisor
from runner.suite.plan import Case, Entry, Plan, Request
from runner.suite.registry import Registry


def survey(target: str) -> Results:
    try:
        target = read_target(target)
    except ValueError as error:
        raise SuiteError([Problem(Source("--target"), str(error))]) from None
    check = Registry().find("detect")
    assert check
    plan = Plan(Request(()), (Case(Entry("detect", "detect", check), target),))
    with catching_interrupts() as stop:
        return Supervisor(plan, Listener(), stop).run()
