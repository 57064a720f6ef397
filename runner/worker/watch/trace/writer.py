"""Collects results while their folds are still on the device, and adds them to the trace's file in batches."""

import json
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from runner.core.stored.trace import FULL, MAX_BYTES, SUFFIX, Result
from runner.worker.pytorch.queues import current_stream, readable
from runner.worker.watch.trace.folds import Fold, finish

BATCH = 4096  # The job waits for its device once for this many results.
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Writer:
    def __init__(self, folder: Path) -> None:
        self._path = folder / f"{time.time_ns()}-{os.getpid()}{SUFFIX}"  # The names sort by the time of the start.
        self._pending: list[tuple[Result, Fold | None]] = []
        self._streams: set[tuple[torch.device, Any]] = set()
        self._note: dict[str, Any] = {}
        self._bytes = 0
        self.count = 0

    @property
    def is_full(self) -> bool:
        return self._bytes >= FULL

    def add(self, result: Result, fold: Fold | None) -> int:
        """Returns the result's number."""
        self._pending.append((result, fold))
        self.count += 1
        if fold and not fold.bits.is_cpu:
            self._streams.add((fold.bits.device, current_stream(fold.bits.device)))
        if len(self._pending) >= BATCH:
            self.flush()
        return self.count - 1

    def flush(self, **note: Any) -> None:
        """Writes the results that have been added, and then a note on the process, if one is given."""
        self._note |= note
        if not all(readable(device) for device, _ in self._streams):  # A wait would break the capture of a graph.
            return
        pending, note, self._pending, self._note = self._pending, self._note, [], {}
        for _, stream in self._streams:
            if stream is not None:
                stream.synchronize()
        self._streams.clear()
        results = [result for result, _ in pending]
        by_device: dict[torch.device, dict[int, Fold]] = defaultdict(dict)
        for at, (_, fold) in enumerate(pending):
            if fold:
                by_device[fold.bits.device][at] = fold
        for folds in by_device.values():
            for at, (fingerprint, norm, sketch) in zip(folds, finish(list(folds.values())), strict=True):
                results[at] = results[at]._replace(fingerprint=fingerprint, norm=norm, sketch=sketch)
        text = "".join(f"{_encode(line)}\n" for line in [*results, *([note] if note else [])])
        self._bytes += len(text)
        if self._bytes <= MAX_BYTES:
            with self._path.open("a") as file:  # It is opened each time, since a job may close every descriptor.
                file.write(text)
