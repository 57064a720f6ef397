"""Finds the Linux control groups that limit this process, as in a container or a scheduler's job."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def control_groups(controller: str, root: Path) -> Iterator[tuple[int, Path]]:
    """Yields the cgroup version and the folder of this process's group, and of each group above it.

    `controller` is `cpu` or `memory`. A container may see only the topmost of these folders.
    """
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:
                yield 2, root / "sys/fs/cgroup" / group
            elif controller in controllers.split(","):
                yield 1, root / "sys/fs/cgroup" / controller / group


def read_or_empty(path: Path) -> str:
    """Returns the text of one of the kernel's files, or an empty string if it is missing or forbidden."""
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
