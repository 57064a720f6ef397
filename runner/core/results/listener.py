"""What a run tells its audience while it goes on."""

from collections.abc import Callable

from runner.core.results import CaseResult, Results


class Listener:
    """Ignores everything. `started` and `progress` may be called from several threads."""

    def planned(self, cases: int) -> None:
        pass

    def started(self, name: str) -> None:
        pass

    def progress(self, name: str, text: str) -> None:
        pass

    def finished(self, result: CaseResult) -> None:
        pass

    def amended(self, position: int, result: CaseResult) -> None:
        """The case that finished at this position now has its reproducer, or a last warning that says why not."""

    def ended(self, results: Results) -> None:
        pass

    def delivered(self, stopped: Callable[[], object]) -> None:
        """Waits until the audience has heard it all or, once `stopped()` holds, only briefly."""


class Forwarder(Listener):
    """Passes what it hears of the cases on to another listener."""

    def __init__(self, audience: Listener) -> None:
        self._audience = audience

    def planned(self, cases: int) -> None:
        self._audience.planned(cases)

    def started(self, name: str) -> None:
        self._audience.started(name)

    def progress(self, name: str, text: str) -> None:
        self._audience.progress(name, text)

    def finished(self, result: CaseResult) -> None:
        self._audience.finished(result)

    def amended(self, position: int, result: CaseResult) -> None:
        self._audience.amended(position, result)
