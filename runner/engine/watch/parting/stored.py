"""The files of a job's record: a JSON file with its versions, which names a compressed trace for each process."""

import gzip
import hashlib
import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.core.resources import read_schema
from runner.core.stored.reading import Limits
from runner.core.stored.trace import MAX_BYTES
from runner.engine.watch.parting.run import Trace
from runner.report.outputs import Output, why, write_new
from runner.report.records import JOB

FORMAT = 1
INDEX_LIMITS, TRACE_LIMITS = Limits(size=16 * 2**20, depth=8), Limits(size=MAX_BYTES)


class UnusableRecord(Exception):
    """A record cannot be compared with. The message continues the words "the record ..."."""


def write(path: str, steps: int, versions: dict[str, str], traces: dict[str, Path], overwrite: bool) -> None:
    """An earlier record stays whole until the new one is. Raises DestinationError or OSError."""
    index = Output(path, JOB)
    index.claim(overwrite)
    earlier: list[dict[str, str]] = []
    with suppress(UnusableRecord):
        earlier = list(read_index(path)["processes"].values())
    processes = {}
    for name, source in traces.items():
        data = gzip.compress(source.read_bytes(), compresslevel=3, mtime=0)
        digest = hashlib.sha256(data).hexdigest()
        file = write_new(f"{path.removesuffix('.json')}.{digest[:12]}.gz", data)
        processes[name] = {"file": Path(file).name, "sha256": digest}
    description = {"format": FORMAT, "kind": "job", "steps": steps, "versions": versions, "processes": processes}
    index.write(json.dumps(description, indent=1) + "\n")
    for entry in earlier:
        with suppress(UnusableRecord, OSError):
            if entry not in processes.values() and _compressed(path, entry):  # Its checksum shows that it is ours.
                Path(path).with_name(entry["file"]).unlink()


def read_index(path: str) -> dict[str, Any]:
    from jsonschema import Draft202012Validator

    try:
        index = INDEX_LIMITS.parse(INDEX_LIMITS.read(path))
    except FileNotFoundError:
        raise UnusableRecord("is missing") from None
    except OSError as error:
        raise UnusableRecord(f"cannot be read: {why(error)}") from None
    except ValueError as error:
        raise UnusableRecord(f"is damaged: {error}") from None
    if isinstance(index, dict) and type(version := index.get("format")) is int and version > FORMAT:
        raise UnusableRecord(f"has format {version}, and this version of runner reads {FORMAT}; upgrade it")
    for problem in Draft202012Validator(read_schema("job-record")).iter_errors(index):
        raise UnusableRecord(f"is damaged: {problem.json_path}: {problem.message[:100]}")
    return dict(index)


def read_trace(path: str, entry: dict[str, str]) -> Trace:
    try:
        unpacker = zlib.decompressobj(wbits=31)
        data = unpacker.decompress(_compressed(path, entry), MAX_BYTES + 1)
        if not unpacker.eof:
            raise ValueError("it is cut short, or too large")
        return Trace.parse(data)
    except (zlib.error, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UnusableRecord(f"is damaged: {entry['file']}: {error}") from None


def _compressed(path: str, entry: dict[str, str]) -> bytes:
    file = Path(path).with_name(entry["file"])
    try:
        TRACE_LIMITS.check(file)
        data = file.read_bytes()
    except (OSError, ValueError) as error:
        raise UnusableRecord(
            f"is damaged: {file.name}: {why(error) if isinstance(error, OSError) else error}"
        ) from None
    if hashlib.sha256(data).hexdigest() != entry["sha256"]:
        raise UnusableRecord(f"is damaged: {file.name} does not match its checksum")
    return data
