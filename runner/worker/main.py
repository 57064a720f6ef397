"""The worker: reads requests, runs them one by one, and answers each with a record."""

import ctypes
import faulthandler
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from runner.core.contract import REGISTERED, Blaming, CannotCheck, Context, Failure, Handover, Skip, Values
from runner.core.encoding import json_safe
from runner.core.process.capture import unlink_while_open
from runner.core.process.collector import uncollected
from runner.core.process.known_failure import sending_failures
from runner.core.process.protocol import MARK, Ending
from runner.core.reasons.trouble import Trouble
from runner.core.resources import PACKAGE
from runner.worker.health.heartbeat import sending_heartbeats
from runner.worker.isolation.case_state import isolated
from runner.worker.isolation.reuse import Declined, WorkerReuse
from runner.worker.pytorch.device_errors import trouble_of
from runner.worker.user_modules import import_check

if TYPE_CHECKING:
    from runner.worker.backends import Backend

MAX_TEXT = 8000
GO_BETWEENS = ("contextlib.py", "functools.py")
PR_SET_PDEATHSIG = 1


class NoValues(BaseException):
    """Not an ordinary error, so that `raises` cannot turn it into a pass."""


class Session:
    def __init__(self, replies: BinaryIO) -> None:
        self._replies = replies
        self._lock = threading.Lock()
        self._backend: Backend | None = None  # of the request at hand
        self._opened: dict[str, Backend] = {}  # one, unless a single process holds all the devices
        self._machine: dict[str, Any] = {}
        self._reuse = WorkerReuse()

    def send(self, message: dict[str, Any]) -> None:
        line = MARK + json.dumps(json_safe(message)).encode() + b"\n"
        with self._lock:
            self._replies.write(line)
            self._replies.flush()

    def serve(self, request: dict[str, Any]) -> None:
        # The supervisor holds the clock. This watchdog needs no GIL, so it shows the stack even in a deadlock.
        faulthandler.dump_traceback_later(request["timeout"], repeat=True, file=2)
        operations: dict[str, Callable[[dict[str, Any]], Values]] = {
            "describe": self._describe,
            "open": self._open,
            "run": self._run,
        }
        with sending_heartbeats(self.send) if request.get("patience") else nullcontext():
            record = _record(lambda: operations[request["op"]](request))
        if record["ending"] in (Ending.RAISED, Ending.FAILED):
            from runner.machine.libraries import loaded_note

            with suppress(OSError):  # the temporary folder may be full
                os.write(2, loaded_note().encode())  # a diagnosis names the libraries that were really loaded
            if not self._still_usable():
                record["spent"] = True
                if record.get("trouble") == Trouble.ERROR:  # whatever it was called, the device worked before it
                    record["trouble"] = Trouble.DEVICE_ERROR
        if self._reuse.spoiled:
            record["spent"] = True
        if sys.platform != "win32":
            ctypes.CDLL(None).fflush(None)  # what C code printed belongs to this case
        faulthandler.cancel_dump_traceback_later()
        self.send(record)

    def _describe(self, request: dict[str, Any]) -> Values:
        import_check(*request["origin"])
        return {name: registration.schema for name, registration in REGISTERED.items() if not registration.built_in}

    def _open(self, request: dict[str, Any]) -> Values:
        def report(**values: Any) -> None:
            self.send({"values": values} | ({"begun": True} if "device" in values else {}))

        self._backend = None
        self._backend = _opened(request, report)
        self._opened[_device_key(request["target"])] = self._backend
        return {}

    def _run(self, request: dict[str, Any]) -> Values:
        def backend() -> "Backend":
            if request.get("unusable") or not request["target"]:
                raise Failure(request.get("unusable") or "a check with scope `host` has no target")
            if self._backend is None:
                self._backend = _opened(request, lambda **facts: None)  # its facts are not this case's values
                self._backend.seed(request["seed"])
                stack.enter_context(_warning_of_fallbacks(ctx, self._backend))
            return self._backend

        deadline = time.monotonic() + request["timeout"]
        self._machine = request.get("machine", self._machine)
        self._reuse.admit(tuple(request["origin"]), request["options"].get("model"), request["seed"])
        seed, target, tolerances, asked = (request[key] for key in ("seed", "target", "tolerances", "asked"))
        broken = request["broken_devices"]
        ctx = Context(seed, target, self._machine, tolerances, backend, self.send, asked, broken, deadline)
        self._backend = self._opened.get(_device_key(target)) if target else None
        Handover.current = Handover(**request["handover"]) if request.get("handover") else None
        options = request["options"]
        with ExitStack() as stack:
            stack.enter_context(isolated(ctx.seed, self._backend))
            stack.enter_context(sending_failures(self.send))
            if self._backend:
                stack.enter_context(_warning_of_fallbacks(ctx, self._backend))
            if options.get("model"):
                from runner.core.process.progress import showing_progress
                from runner.worker.models.footprint import Demand
                from runner.worker.models.loading import load_model
                from runner.worker.verify.model import suite_references

                if target and not request.get("unusable"):
                    backend()  # a model that names its device as it is built must get this case's
                demand = Demand(request["check"], options.get("dtype"), self._backend)
                with self._reuse.loading("model"):
                    options["model"] = load_model(options["model"], ctx.seed, demand, ctx.progress)
                    stack.enter_context(suite_references(ctx, options["model"]))
                stack.enter_context(showing_progress(ctx.progress))
            stack.enter_context(self._reuse.running())
            if request.get("fault"):
                from runner.worker.faults.planting import planted

                stack.enter_context(planted(request["fault"], lambda: self._backend, ctx.report))
            work = partial(REGISTERED[request["check"]].function, ctx, **options)
            if request.get("recording") and request["check"] == "workload":  # Its job is traced as it runs.
                work = partial(work, recording=request["recording"])
            elif request.get("recording"):
                from runner.worker.record import Recording

                work = partial(Recording(**request["recording"]).around, ctx, options, work)
            if request.get("patience"):
                self.send({"begun": True})
            values = work()
        if not isinstance(values, Mapping):
            raise NoValues(f"check {request['check']!r} returned {values!r}, not a mapping of its values")
        return dict(values)

    def _still_usable(self) -> bool:
        return self._backend is None or _record(self._backend.probe)["ending"] is Ending.RETURNED


def _opened(request: dict[str, Any], report: Callable[..., None]) -> "Backend":
    with uncollected():
        from runner.worker.backends import open_backend

    if "sharing" not in request:
        return open_backend(request["target"], report)
    from runner.worker.health.sharing import open_politely

    return open_politely(request["target"], report, **request["sharing"])


def _device_key(target: str) -> str:
    """`cuda`, `cuda:*` and `cuda:0` all open the first device."""
    return target.removesuffix(":*").removesuffix(":0")


@contextmanager
def _warning_of_fallbacks(ctx: Context, backend: "Backend") -> Iterator[None]:
    with backend.host_fallbacks() as ops:
        yield
    if ops:
        ctx.warn(f"torch ran these on the CPU, so they are not verified on {backend.device}: {', '.join(sorted(ops))}")


def _record(work: Callable[[], Values | None]) -> dict[str, Any]:
    try:
        return {"ending": Ending.RETURNED, "values": json_safe(work() or {})}
    except Failure as failure:
        details = _traceback(failure.__cause__) if failure.__cause__ else ""
        message = _shortened(str(failure)) or "the check failed"
        return {"ending": Ending.FAILED, "message": message, "details": details, **_culprits(failure)}
    except Skip as skip:
        return {"ending": Ending.SKIPPED, "message": _shortened(str(skip)), "applicable": skip.applicable}
    except Declined:
        return {"ending": Ending.DECLINED, "message": "the worker holds other code of yours", "spent": True}
    except BaseException as error:
        ordinary = isinstance(error, Exception)
        return {
            "ending": Ending.RAISED if ordinary else Ending.DIED,
            "message": _shortened(f"{type(error).__name__}: {error}"),
            "details": _traceback(error),
            "spent": not ordinary,
            "trouble": trouble_of(error),
            **(_culprits(error) if isinstance(error, Blaming) else {}),
        }


def _culprits(error: Blaming) -> dict[str, Any]:
    culprits = {"devices": error.devices, "values": {"blame": error.blame} if error.blame else {}}
    return culprits | ({"trouble": error.trouble} if error.trouble else {})


def _traceback(error: BaseException) -> str:
    """Nothing for an error that this package raises on purpose: its message says it all."""
    if isinstance(error, CannotCheck):
        return ""
    # A decorator or a cached property of the standard library may lie between two frames of ours.
    frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).name not in GO_BETWEENS]
    own = all(Path(frame.filename).resolve().is_relative_to(PACKAGE) for frame in frames)
    if own and frames and (frames[-1].line or "").startswith("raise ") and not error.__cause__:
        return ""
    return _shortened("".join(traceback.format_exception(error)))


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT // 2]}\n[...]\n{text[-MAX_TEXT // 2 :]}"


def _die_with(parent: int) -> None:
    """Have the kernel end this process with its parent: a watchdog thread cannot run in a deadlock."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)


def main() -> None:
    parent, stdout = sys.argv[1:]
    del sys.argv[1:]
    _die_with(int(parent))
    # The pipes move to private descriptors, so that nothing a model reads or prints can touch them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(stdout, os.O_WRONLY | os.O_APPEND), 1)
    unlink_while_open(Path(stdout))
    faulthandler.enable(2)
    session = Session(replies)
    for line in requests:
        session.serve(json.loads(line))
    os._exit(0)
