"""A rank's end of its helper process. Nothing here blocks, whatever becomes of the helper or the network."""

import json
import queue
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from typing import IO, Any

from runner.core.process.command import python_command
from runner.core.process.protocol import CLOSE, LINGER, NEW_STORE
from runner.engine.ranks.launcher import Launch

Message = dict[str, Any]
IMPORT_TIMEOUT = 60.0  # for the helper to import torch, on top of the patience


class Link:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._born = time.monotonic()
        self._why_broken = ""
        self.opened: float | None = None  # when the store was reached
        self._process = subprocess.Popen(
            python_command("from runner.worker.relay import main; main()", json.dumps(asdict(launch))),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # torchrun kills a rank's whole process group
        )
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True).start()
        threading.Thread(target=self._write, args=(self._process.stdin,), daemon=True).start()

    @property
    def broken(self) -> str:
        """Why nothing more will arrive, if that is so."""
        late = self.opened is None and time.monotonic() - self._born > self._launch.patience + IMPORT_TIMEOUT
        why = self._why_broken or ("no answer" if late else "")
        return why and f"the store at {self._launch.address}:{self._launch.port} is out of reach ({why})"

    def send(self, message: Message) -> None:
        self._outbox.put(json.dumps(message).encode() + b"\n")

    def request_store(self) -> None:
        """Asks for a new store. The answer is a message of kind `store`, with its port."""
        self._outbox.put(NEW_STORE)

    def receive(self) -> list[Message]:
        messages = []
        while not self._inbox.empty():
            message = self._inbox.get()
            if message["kind"] == "open":
                self.opened = time.monotonic()
            elif message["kind"] == "broken":
                self._why_broken = self._why_broken or message["why"]
            else:
                messages.append(message)
        return messages

    def close(self) -> None:
        """Delivers what has been sent, if that is possible, and ends the helper."""
        self._outbox.put(CLOSE)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(LINGER if self.opened else 0)
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(LINGER)

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                with suppress(ValueError):  # a start-up hook may have printed something
                    if isinstance(message := json.loads(line), dict) and "kind" in message:
                        self._inbox.put(message)
        self._inbox.put({"kind": "broken", "why": f"its helper process ended with code {self._process.wait()}"})

    def _write(self, pipe: IO[bytes]) -> None:
        line = b""
        with suppress(OSError), pipe:
            while line != CLOSE:
                pipe.write(line := self._outbox.get())
                pipe.flush()
