from runner.core.results import CaseResult, ExitCode, Host, Outcome, Results
from runner.core.results.rank_names import with_rank
from runner.engine.ranks.roster import Roster
from runner.report import saved


def roster_of(size, started=None):
    roster = Roster(size, patience=10)
    for rank in range(size) if started is None else started:
        tell(roster, rank, "hello", host=f"node{rank}")
    return roster


def tell(roster, rank, kind, now=1.0, **fields):
    roster.hear({"rank": rank, "kind": kind, **fields}, now)


def case(roster, rank, name, outcome=Outcome.PASSED, interrupted=False):
    result = CaseResult(with_rank(name, rank), "s", "forward", outcome, "auto", rank=rank)
    tell(roster, rank, "case", results=saved.render(Results((result,))), interrupted=interrupted)


def done(roster, rank, stopped=None):
    tell(roster, rank, "done", results=saved.render(Results((), (Host(f"node{rank}", rank),), stopped=stopped)))


def meet(roster, rank, position=0, family="cuda"):
    tell(roster, rank, "meet", position=[position, 1], name=f"case{position}", family=family)


def outcomes(results):
    return [(case.name, case.outcome.value) for case in results.cases]


def test_the_report_is_in_rank_order_whoever_finishes_first():
    roster = roster_of(3)
    for rank in (2, 0, 1):
        case(roster, rank, "forward[auto]")
        done(roster, rank)
    results = roster.results(None, {"world_size": 3})
    assert [case.name for case in results.cases] == [f"forward[auto,rank{rank}]" for rank in range(3)]
    assert [host.facts for host in results.hosts] == [{"world_size": 3}] * 3
    assert results.exit_code is ExitCode.OK


def test_ranks_stopped_because_one_died_are_not_blamed():
    roster = roster_of(2)
    case(roster, 0, "wrong", Outcome.ERROR)
    case(roster, 1, "place")
    tell(roster, 1, "died")
    case(roster, 0, "soak", Outcome.ERROR, interrupted=True)
    done(roster, 0, ExitCode.TERMINATED)
    results = roster.results(ExitCode.TERMINATED, {})
    assert outcomes(results) == [
        ("wrong[rank0]", "error"),
        ("soak[rank0]", "skipped"),
        ("place[rank1]", "passed"),
        ("rank[rank1]", "error"),
    ]
    assert results.exit_code is ExitCode.FAILED


def test_a_rank_that_alone_was_stopped_fails_the_run():
    roster = roster_of(2)
    case(roster, 0, "soak")
    case(roster, 1, "soak", Outcome.ERROR, interrupted=True)
    done(roster, 0)
    done(roster, 1, ExitCode.TERMINATED)
    assert roster.results(None, {}).exit_code is ExitCode.FAILED


def test_silence_counts_from_the_last_word_and_a_loss_stands():
    roster = roster_of(3)
    tell(roster, 1, "started", name="soak[auto]")
    tell(roster, 2, "beat", now=9)
    roster.check_silence(12, listening_since=0)
    done(roster, 1)
    assert [peer.rank for peer in roster.pending()] == [0, 2]
    assert roster.peers[1].loss.message == (
        "rank 1 on node1 hangs or is cut off: nothing came from it for 10 s; it was running soak[auto]"
    )
    assert roster.peers[1].summary is None


def test_a_missing_rank_is_waited_for_while_others_still_arrive():
    roster = roster_of(3, started=[0])
    tell(roster, 1, "hello", now=8, host="node1")
    roster.check_silence(15, listening_since=0)
    assert roster.peers[2].loss is None
    tell(roster, 1, "beat", now=15)
    roster.check_silence(19, listening_since=0)
    assert roster.peers[2].loss.message.startswith("rank 2 never started")


def test_a_meeting_waits_for_every_rank():
    roster = roster_of(2)
    meet(roster, 0)
    assert roster.decide_meeting() is None
    meet(roster, 1)
    assert roster.decide_meeting() == {"position": [0, 1], "name": "case0"}
    assert roster.decide_meeting() is None


def test_a_rank_that_skipped_a_case_does_not_hold_the_others_and_meets_them_at_the_next():
    roster = roster_of(2)
    meet(roster, 0, position=0)
    meet(roster, 1, position=1)
    assert roster.decide_meeting() == {
        "position": [0, 1],
        "name": "case0",
        "refusal": "not run: rank 1 cannot take part",
    }
    meet(roster, 0, position=1)
    assert roster.decide_meeting() == {"position": [1, 1], "name": "case1"}


def test_a_rank_that_has_finished_is_not_waited_for():
    roster = roster_of(3)
    done(roster, 2)
    for rank in (0, 1):
        meet(roster, rank)
        assert roster.decide_meeting()["refusal"] == "not run: rank 2 cannot take part"


def test_ranks_that_fell_back_to_the_cpu_are_the_odd_ones_even_as_a_majority():
    roster = roster_of(3)
    for rank, family in enumerate(["cpu", "cuda", "cpu"]):
        meet(roster, rank, family=family)
    assert roster.decide_meeting()["odd"] == [0, 2]
