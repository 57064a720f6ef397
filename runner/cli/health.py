"""`runner health`: one line and one exit code, whatever happens."""

import threading
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from runner.cli.arguments import DEFAULT_DEADLINE, Refusal, build_parser
from runner.cli.conventions import CONVENTIONS, meant
from runner.core.reasons.trouble import Trouble
from runner.core.resources import SUITES
from runner.engine.deadline import Deadline, backstop, briefly
from runner.engine.health.run import HealthRun
from runner.engine.interrupts import Stop, catching_interrupts
from runner.report.destinations import FORMATS, Destinations
from runner.report.outputs import DestinationError
from runner.report.states import verdict
from runner.report.streams import standard_outlets, write_all

if TYPE_CHECKING:
    from runner.suite.plan import Request


def main(words: list[str], began: float) -> int:
    with standard_outlets() as outlets, catching_interrupts() as stop:
        try:
            arguments, refusal = build_parser(words, quiet=True).parse_args(words), ""
        except Refusal as error:
            arguments, refusal = _salvaged(words), str(error)
        except SystemExit:  # it has printed the help
            outlets[0].drain()
            return 0
        stop.deadline = Deadline(arguments.deadline, began)
        check = _Check(arguments, stop.deadline, stop)
        with backstop(stop.deadline, check.cut_short, lambda: stop.code):
            check.run(refusal)
            return check.conclude()


class _Check:
    def __init__(self, arguments: Namespace, deadline: Deadline, stop: Stop) -> None:
        self._arguments, self._stop, self._run = arguments, stop, HealthRun(deadline, stop)
        self._speaking = threading.Lock()
        self._code: int | None = None

    def run(self, refusal: str) -> None:
        arguments, run = self._arguments, self._run
        try:
            if refusal:
                run.note("command-line", Trouble.USAGE, refusal)
            try:
                paths = {name: getattr(arguments, name) for name in FORMATS}
                run.claim(Destinations.of(arguments.baseline, arguments.overwrite, **paths), tuple(arguments.suites))
            except DestinationError as error:
                run.note("report", Trouble.USAGE, str(error))
            if not refusal:
                run.run(partial(_request, arguments), arguments.busy == "share", arguments.lock)
        except Exception as error:
            self._own_error(error)

    def conclude(self) -> int:
        try:
            self._run.destinations.write(self._run.results(), self._stop)
        except DestinationError as error:
            self._run.note("report", Trouble.USAGE, str(error))
        except Exception as error:
            self._own_error(error)
        return self._speak()

    def cut_short(self) -> int:
        """Reports what has been found so far, when the run is stuck and the process is about to end."""
        run, moment = self._run, self._run.deadline.reserve / 8
        if self._stop.code:
            run.note("unfinished", Trouble.INTERRUPTED, "interrupted")
        else:
            run.note("unfinished", Trouble.DEADLINE, "not finished by the deadline")
        if self._code is None:
            briefly(lambda: run.destinations.write(run.results()), 2 * moment)
        briefly(self._speak, moment)
        return self._speak() if self._code is None else self._code

    def _speak(self) -> int:
        with self._speaking:
            if self._code is not None:
                return self._code
            found = verdict(self._run.results().cases)
            self._code = CONVENTIONS[self._arguments.convention][found.state]
        with suppress(OSError):  # the exit code still says it
            write_all(2 if self._run.destinations.use_stdout else 1, f"{found.line}\n".encode())
        return self._code

    def _own_error(self, error: Exception) -> None:
        import traceback

        message = f"runner cannot run: {type(error).__name__}: {error}"
        self._run.note("runner", Trouble.SETUP, message, traceback.format_exc())


def _request(arguments: Namespace) -> "Request":
    from runner.cli.shared import request_from

    # By its path: a file named `health` in the working folder must not be run in its place.
    return request_from(Namespace(**vars(arguments) | {"suites": arguments.suites or [str(SUITES / "health.yaml")]}))


def _salvaged(words: list[str]) -> Namespace:
    """Returns what can be read of a refused command line, so that no report goes on saying OK."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in FORMATS:
        parser.add_argument(f"--{name}", nargs="?")
    known, rest = parser.parse_known_args(words)
    fixed = {"baseline": None, "overwrite": False, "deadline": DEFAULT_DEADLINE, "convention": meant(words)}
    return Namespace(**vars(known), **fixed, suites=rest)
