"""The helper process that owns torch.distributed's store, so that a rank's own process never imports torch.

Lines on its input go to the store, as this rank's stream. Rank 0 reads every other stream and the others read rank
0's; those lines come out on its output. It outlives a rank that is killed just long enough to say so.
"""

import json
import os
import queue
import signal
import sys
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import timedelta
from typing import Any

from runner.core.process.protocol import CLOSE, LINGER, NEW_STORE
from runner.core.process.signals import STOPPING

CHUNK = 2**20  # the store refuses a value of more than 8 MiB
POLL = 0.1


def main() -> None:
    for number in STOPPING:  # Slurm signals every process of a step
        signal.signal(number, signal.SIG_IGN)
    launch = json.loads(sys.argv[1])
    outbox: queue.Queue[bytes] = queue.Queue()  # the timed `get` of a SimpleQueue can wait for ever
    threading.Thread(target=_read, args=(launch["rank"], outbox), daemon=True).start()
    try:
        _relay(launch, outbox)
    except Exception as error:
        _emit(_line(kind="broken", why=f"{type(error).__name__}: {error}".partition("\n")[0]))
    os._exit(0)


def _read(rank: int, outbox: queue.Queue[bytes]) -> None:
    for line in sys.stdin.buffer:
        if line == CLOSE:
            break
        if line.endswith(b"\n"):
            outbox.put(line)
    else:
        outbox.put(_line(kind="died", rank=rank))
    outbox.put(CLOSE)
    threading.Timer(LINGER, os._exit, [1]).start()  # the store may be out of reach


def _relay(launch: dict[str, Any], outbox: queue.Queue[bytes]) -> None:
    from torch.distributed import PrefixStore, TCPStore

    def connect(port: int, serve: bool) -> TCPStore:
        timeout = timedelta(seconds=launch["patience"])
        return TCPStore(launch["address"], port, is_master=serve, timeout=timeout, wait_for_workers=False)

    rank, prefix = launch["rank"], f"runner/{launch['job']}"
    shared = connect(launch["port"], serve=rank == 0 and not launch["store_exists"])
    # torchrun's store outlasts a run: a restart, or a script that runs two suites, finds the last one's keys in it.
    store = PrefixStore(f"{prefix}/{shared.add(f'{prefix}/visits/{rank}', 1)}", shared)
    _emit(_line(kind="open"))
    counts: Counter[int] = Counter()
    unfinished: dict[int, bytes] = defaultdict(bytes)
    while True:
        with suppress(queue.Empty):
            line = outbox.get(timeout=POLL)
            if line == CLOSE:
                store.check(["anything"])  # `set` waits for no answer, and this makes sure that it has arrived
                return
            if line == NEW_STORE:
                latest = connect(0, serve=True)
                _emit(_line(kind="store", port=latest.port))
                continue
            for start in range(0, len(line), CHUNK):
                store.set(f"{rank}/{counts[rank]}", line[start : start + CHUNK])  # type: ignore[arg-type]
                counts[rank] += 1
        for other in range(1, launch["size"]) if rank == 0 else [0]:
            while store.check([key := f"{other}/{counts[other]}"]):
                unfinished[other] += store.get(key)
                counts[other] += 1
                if rank == 0:
                    store.delete_key(key)
                if unfinished[other].endswith(b"\n"):
                    _emit(unfinished.pop(other))


def _line(**message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _emit(line: bytes) -> None:
    with suppress(OSError):  # the rank has died, and what it said last is still to be delivered
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
