"""A team's plugin that can end a case in any way. It imports no torch, so its workers start at once."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

from runner import Failure, Skip, check

SCHEMA = {
    "properties": {"do": {"type": "string", "default": "nothing"}},
    "x-runner": {"scope": "host", "values": {"answer": {"type": "number"}, "text": {"type": "string"}}},
}


def throw(error):
    raise error


def swallow():
    try:
        raise Failure("must get through")
    except Exception:
        return


def hang():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    Path("pids.tmp").write_text(f"{os.getpid()} {child.pid}")
    Path("pids.tmp").rename("pids")
    time.sleep(600)


def fail_once():
    if not Path("tried").exists():
        Path("tried").touch()
        raise Failure("first try")


ACTS = {
    "nothing": lambda: None,
    "fail": lambda: throw(Failure("wrong result")),
    "raise": lambda: throw(ValueError("bad value")),
    "skip": lambda: throw(Skip("cannot judge")),
    "swallow": swallow,
    "abort": os.abort,
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(0),
    "sys-exit": lambda: sys.exit(0),
    "hang": hang,
    "deadlock": lambda: ctypes.PyDLL(None).sleep(600),
    "flood": lambda: print("\x1b[31m\0<&>" * 500_000),
    "read": input,
    "flaky": fail_once,
    "pollute": lambda: (os.environ.update(TEAM_SETTING="polluted"), os.chdir("/")),
}


@check("act", schema=SCHEMA)
def act(ctx, *, do):
    print(f"about to {do}", file=sys.stderr)
    if do == "warn":
        ctx.warn("look at this")
    elif do == "step-hangs":
        ctx.restart_timeout("the second step")
        time.sleep(600)
    elif do.startswith("optional"):
        ctx.report(answer=ctx.time_left())
        with ctx.optional("the extra"):
            time.sleep(600 * (do == "optional"))
        time.sleep(600)
    else:
        ACTS[do]()
    return {"answer": 42, "text": os.environ.get("TEAM_SETTING", "unset")}
