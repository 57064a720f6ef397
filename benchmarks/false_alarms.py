"""Runs suites over many seeds on a healthy machine, and prints how often each check fails and how near it comes.

python benchmarks/false_alarms.py --seeds 100 --target cpu colab node
"""

import argparse
import sys
from collections import defaultdict
from dataclasses import replace

from runner.core.documents.problems import SuiteError
from runner.core.results import CaseResult, Outcome
from runner.core.results.listener import Listener
from runner.engine.interrupts import catching_interrupts
from runner.engine.selftest import shortened
from runner.engine.supervisor import Supervisor
from runner.suite.plan import Case, Request
from runner.suite.planner import make_plan


class Alarms(Listener):
    def finished(self, result: CaseResult) -> None:
        if result.outcome.bad or result.message.startswith("inconclusive"):
            print(f"ALARM {result.name}: {result.message}", flush=True)


def seeded(case: Case, seed: int) -> Case:
    entry, prefix = case.entry, f"seed {seed}: "
    needs = tuple(prefix + name for name in entry.needs)
    return replace(case, entry=replace(entry, name=prefix + entry.name, needs=needs, seed=seed))


def closeness(result: CaseResult) -> float:
    """Returns the largest error as a share of its limit, over the case and its layers."""
    pairs = [(part.get("error"), part.get("limit")) for part in (result.values, *result.values.get("layers", ()))]
    return max((error / limit for error, limit in pairs if error is not None and limit), default=-1.0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", default=["colab", "node"])
    parser.add_argument("--seeds", type=int, default=100, help="how many (default: %(default)s)")
    parser.add_argument("--first", type=int, default=0, help="the first seed, to share the work between processes")
    parser.add_argument("--target", default="auto")
    parser.add_argument("-k", action="append", default=[], help="only cases with this text in their name")
    parser.add_argument("--duration", type=float, default=0.2, help="seconds for each soak and throughput case")
    arguments = parser.parse_args()
    try:
        plan = make_plan(Request(tuple(arguments.suites), (arguments.target,), tuple(arguments.k)))
    except SuiteError as error:
        parser.error(str(error))
    # One run, so one worker. A case's seeds follow one another, and reuse whatever the first had to compile.
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    cases = [seeded(shortened(case, arguments.duration), seed) for case in plan.cases for seed in seeds]
    with catching_interrupts() as stop:
        results = Supervisor(replace(plan, cases=tuple(cases)), Alarms(), stop).run()

    by_check = defaultdict(list)
    for result in results.cases:
        if result.outcome is not Outcome.SKIPPED:
            by_check[result.check].append(result)
    print(f"{'check':<14}{'cases':>7}{'alarms':>8}{'warned':>8}{'seconds':>9}  worst error/limit")
    for check, ran in by_check.items():
        worst = max(ran, key=closeness)
        alarms, warned = sum(r.outcome.bad for r in ran), sum(bool(r.warnings) for r in ran)
        nearest = f"{closeness(worst):.2f} in {worst.name}" if closeness(worst) >= 0 else "-"
        print(f"{check:<14}{len(ran):>7}{alarms:>8}{warned:>8}{sum(r.seconds for r in ran):>9.0f}  {nearest}")
    return results.exit_code


if __name__ == "__main__":
    sys.exit(main())
