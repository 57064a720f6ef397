"""One rank's run, from joining the others to leaving with the whole run's exit code.

No rank leaves before rank 0 says that the report is safe, as torchrun ends them all when one exits with a failure.
"""

import re
import socket
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from runner.core.documents.problems import SuiteError
from runner.core.results import CaseResult, ExitCode, Outcome, Results
from runner.core.results.listener import Forwarder, Listener
from runner.engine.checkpoint import Checkpoint, Recorder, begin, end, unfinished
from runner.engine.interrupts import Stop
from runner.engine.ranks.launcher import Launch
from runner.engine.ranks.leader import GRACE, Leader
from runner.engine.ranks.link import Link
from runner.engine.ranks.member import UNHEARD, Member
from runner.report import kinds, saved
from runner.report.destinations import DEFAULT_JUNIT, Destinations
from runner.report.outputs import DestinationError, Output
from runner.suite.plan import Request

Work = Callable[[Recorder], tuple[Results, SuiteError | None]]


def run_as_rank(
    launch: Launch, request: Request, work: Work, destinations: Destinations, listener: Listener, stop: Stop
) -> Results:
    with closing(Link(launch)) as link:
        if launch.rank == 0:
            return _lead(Leader(launch, link, stop), request, work, destinations, listener)
        return _follow(Member(launch, link, stop), request, work, destinations)


def _lead(leader: Leader, request: Request, work: Work, destinations: Destinations, listener: Listener) -> Results:
    def so_far() -> Results:
        return unfinished(leader.so_far(), leader)

    verdict, folder = ExitCode.BAD_INPUT, _folder(destinations)
    try:
        begin(destinations, request.suites, so_far())
        leader.stop.watchers.append(destinations.restore)
        with Checkpoint(leader.finished_cases, lambda: destinations.write_so_far(so_far())).active(leader.stop):
            refusal = _take_part(leader, request, work, folder, listener)[1]
            results = leader.gather(listener)
        _discard_earlier(folder, heard={peer.rank for peer in leader.roster.peers if peer.heard})
        results = end(destinations, results, refusal, listener, leader.stop)
        verdict = results.exit_code
        return results
    finally:
        leader.dismiss(verdict)


def _follow(member: Member, request: Request, work: Work, destinations: Destinations) -> Results:
    """Runs as a rank other than 0. Returns its own results, with the exit code of the whole run."""

    def over() -> object:
        return member.verdict is not None or member.leader_lost() or member.stopped_for(GRACE + 10)

    folder = _folder(destinations)
    own = _take_part(member, request, work, folder, Listener())[0]
    if any(host.facts["run_id"] == UNHEARD for host in own.hosts):  # a short suite ends before rank 0 is heard
        member.wait_until(lambda: member.facts["run_id"] != UNHEARD or over())
        own = replace(own, hosts=tuple(map(member.host, own.hosts)))
        _save(folder, member.rank, own)
    member.wait_until(over)
    member.tell("bye")
    if member.verdict is not None:
        return replace(own, stopped=member.verdict)
    if why := member.leader_lost():  # so nobody else will say it
        kept = f"; `runner report` merges the files that each rank saved in {folder}" if folder else ""
        print(f"rank {member.rank} on {socket.gethostname()}: {why}{kept}", file=sys.stderr, flush=True)
    return replace(own, stopped=member.stop.code or ExitCode.FAILED)


def _take_part(
    member: Member, request: Request, work: Work, folder: Path | None, shown: Listener
) -> tuple[Results, SuiteError | None]:
    sender = _CaseSender(member, shown)
    recorder = Recorder(sender, member, request.strict, partial(_save, folder, member.rank))
    _save(folder, member.rank, recorder.so_far())
    member.join()
    own, refusal = work(recorder)
    if refusal:
        sender.forward(own.cases[0])
    _save(folder, member.rank, own)
    member.tell("done", results=saved.render(replace(own, cases=())))
    return own, refusal


class _CaseSender(Forwarder):
    """Sends each case to rank 0 as it finishes, so that it is kept even if this rank dies in the next."""

    def __init__(self, member: Member, shown: Listener) -> None:
        super().__init__(shown)
        self._member = member

    def started(self, name: str) -> None:
        self._member.tell("started", name=name)
        super().started(name)

    def finished(self, result: CaseResult) -> None:
        if not self.forward(result):  # what an interruption means is known only once every rank is accounted for
            super().finished(result)

    def amended(self, position: int, result: CaseResult) -> None:
        self._member.tell("amended", position=position, results=saved.render(Results((result,))))
        super().amended(position, result)

    def forward(self, result: CaseResult) -> bool:
        """Returns whether the case was interrupted."""
        interrupted = self._member.stop.code is not None and result.outcome is Outcome.ERROR
        self._member.tell("case", results=saved.render(Results((result,))), interrupted=interrupted)
        return interrupted


def _folder(destinations: Destinations) -> Path | None:
    """Returns the folder for each rank's own results: beside the JUnit report or another, or None without any."""
    if not destinations.outputs:
        return None
    first = sorted(destinations.outputs.items(), key=lambda item: item[0] != "junit")
    return Path(next((output.path for _, output in first if not output.is_stream), DEFAULT_JUNIT)).parent / "ranks"


def _save(folder: Path | None, rank: int, results: Results) -> None:
    if folder:
        with suppress(DestinationError):  # a rank needs no disk: this copy only matters if rank 0 is lost
            output = Output(str(folder / f"rank{rank}.json"), kinds.RESULTS)
            output.claim()
            output.write(saved.render(results))


def _discard_earlier(folder: Path | None, heard: set[int]) -> None:
    """Removes the files of ranks that took no part. On a shared disk, those are an earlier launch's."""
    with suppress(OSError):
        for path in list(folder.iterdir()) if folder else ():
            if (match := re.fullmatch(r"rank(\d+)\.json", path.name)) and int(match[1]) not in heard:
                Output(str(path), kinds.RESULTS).discard()
