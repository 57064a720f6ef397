"""The command that starts a second Python which imports what this one does."""

import sys
from collections.abc import Sequence

from runner.core.resources import PACKAGE


def python_command(code: str, *arguments: object, flags: Sequence[str] = ()) -> list[str]:
    """Returns the command that runs `code` in a new process, with this package and this process's `sys.path`.

    The working folder is left off the path. `arguments` become `sys.argv[1:]`, and `flags` go to the interpreter.
    """
    # This package's folder comes first only until `runner` is imported, as a user's folder may hold a `runner.py`.
    paths = [str(path) for path in (PACKAGE.parent, *sys.path, PACKAGE.parent) if path]
    setup = f"import sys; sys.path[:] = {paths!a}; import runner; del sys.path[0]"
    return [sys.executable, *flags, "-c", f"{setup}; {code}", *map(str, arguments)]
