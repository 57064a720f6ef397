"""The contract between the engine and a check, built in or plugged in.

A check is a function and a JSON schema::

    @check("trace", schema={"description": "...", "properties": {"size": {"type": "integer", "default": 8}}})
    def trace(ctx: Context, *, size: int) -> Values:
        found = torch.eye(size, device=ctx.backend.device).trace().item()
        if found != size:
            raise Failure(f"the trace is {found}, not {size}")
        return {"trace": found}

It runs in a worker, seeded, under a clock and with its output captured. It gets each of the schema's properties
by keyword; `model` arrives built. Returning a mapping of values is a pass, subject to the entry's `expect`.
`Failure` is a wrong result, `Skip` a reason not to judge, and any other exception an error.
"""

import inspect
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from runner.core.reasons.blame import Blame
from runner.core.resources import SCHEMAS

if TYPE_CHECKING:
    from runner.worker.backends import Backend

BUILT_IN = "runner.worker.checks."  # the start of their modules' names
# A case that has saved a wrong call reports its `path` and `error` under this name. The engine takes the value out.
SAVED_CALL = "_saved_call"
Values = dict[str, Any]
# A number bounds both the relative L2 error and the largest error over the largest reference value. A dict gives `rtol`
# and `atol` for each element.
Tolerance = float | dict[str, float]
CheckFunction = TypeVar("CheckFunction", bound=Callable[..., Values])


class Blaming(BaseException):
    def __init__(self, *message: object, devices: Iterable[object] = (), blame: str = "", trouble: str = "") -> None:
        """`devices` are those at fault, where that is not the target's own. `blame` becomes that value.

        `trouble` is a `Trouble`, for a check that knows the machine is not at fault.
        """
        super().__init__(*message)
        self.devices, self.blame, self.trouble = list(dict.fromkeys(map(str, devices))), blame, trouble


class Failure(Blaming):
    """A wrong result. Not an Exception, so that a broad `except` in a model or a check cannot swallow it."""


class DeviceError(Blaming, RuntimeError):
    """An error, a crash or a hang on particular devices."""


class ModelError(Blaming, ValueError):
    """The model cannot be judged, through a fault of its own."""

    def __init__(self, message: str) -> None:
        super().__init__(message, blame=Blame.MODEL)


class CannotCheck(ValueError):
    """This case cannot be run or judged here. The message says all there is to say, so no traceback is shown."""


class Skip(BaseException):
    """Nothing can be judged here. `applicable=False` says that nothing should be, so `--strict` accepts it."""

    def __init__(self, reason: str, *, applicable: bool = True) -> None:
        super().__init__(reason)
        self.applicable = applicable


@dataclass(frozen=True)
class Context:
    """What a check knows of its case, and how it speaks before it returns."""

    seed: int
    target: str | None  # as written in the suite
    machine: dict[str, Any]  # the facts that need no torch
    _tolerances: dict[str, Any] = field(repr=False)
    _open: Callable[[], "Backend"] = field(repr=False)
    _send: Callable[[dict[str, Any]], None] = field(repr=False)
    asked: dict[str, list[str]] = field(default_factory=dict)  # for each mapping under `expect`, the keys it names
    broken_devices: dict[str, str] = field(default_factory=dict)  # with `all_devices`: why each other one does not work
    _deadline: float = field(default=math.inf, repr=False)  # by `time.monotonic`

    @property
    def backend(self) -> "Backend":
        """The target's device. In a `fresh` or `exclusive` check, torch is untouched until this is read."""
        return self._open()

    def tolerance(self, dtype: str = "fp32") -> Tolerance | None:
        """The suite's limit for this dtype: a number, `{rtol, atol}`, or None where it leaves that to the check."""
        return self._tolerances.get("*", self._tolerances.get(dtype))

    def report(self, **values: Any) -> None:
        """Report values now, so that they are kept even if the case then fails, crashes or hangs."""
        self._send({"values": values})

    def warn(self, text: str) -> None:
        self._send({"warning": text})

    def progress(self, text: str) -> None:
        self._send({"progress": text})

    def time_left(self) -> float:
        """The seconds until the case times out."""
        return self._deadline - time.monotonic()

    @contextmanager
    def optional(self, what: str) -> Iterator[None]:
        """Work that the verdict can do without. A timeout within it is a warning, and the values reported stand."""
        self._send({"optional": what})
        try:
            yield
        finally:
            self._send({"optional": ""})

    def restart_timeout(self, step: str) -> None:
        """Give the step that begins now a whole timeout of its own. `time_left` goes on counting down the first one.

        If the step runs out of time, the case is inconclusive while the worker still works, and an error if it hangs.
        """
        self._send({"step": step})


@dataclass(frozen=True)
class Handover:
    """Tells a worker where to save a wrong call, so that the engine can make a reproducer of it after the case."""

    folder: str  # The first worker that saves a call creates this folder, and the engine removes it.
    key: str = field(repr=False)  # This encrypts the environment that is saved beside a call.

    # In a worker this is the handover of the running case. It is None wherever no reproducer is wanted.
    current: ClassVar["Handover | None"] = None


@dataclass(frozen=True)
class Registration:
    function: Callable[..., Values]
    schema: dict[str, Any]

    @property
    def built_in(self) -> bool:
        return self.function.__module__.startswith(BUILT_IN)


REGISTERED: dict[str, Registration] = {}


def check(name: str, schema: dict[str, Any] | str | Path | None = None) -> Callable[[CheckFunction], CheckFunction]:
    """Register a check. `schema` is a mapping, or a JSON file beside the module: by default `NAME.json`."""
    if not isinstance(name, str):
        raise TypeError('@check takes the name of the check: @check("my-check", schema=...)')

    def register(function: CheckFunction) -> CheckFunction:
        built_in = function.__module__.startswith(BUILT_IN)
        folder = SCHEMAS / "checks" if built_in else Path(inspect.getfile(function)).parent
        found = schema if isinstance(schema, dict) else json.loads((folder / (schema or f"{name}.json")).read_bytes())
        options = found.get("properties", {})
        try:
            inspect.signature(function).bind(None, **dict.fromkeys(options))
        except TypeError as error:
            wanted = ", ".join(["ctx", "*", *options] if options else ["ctx"])
            raise TypeError(f"check {name!r} must take ({wanted}) to match its schema: {error}") from None
        if name in REGISTERED and REGISTERED[name].function.__module__ != function.__module__:
            raise ValueError(f"check {name!r} is already defined in {REGISTERED[name].function.__module__}")
        REGISTERED[name] = Registration(function, found)
        return function

    return register
