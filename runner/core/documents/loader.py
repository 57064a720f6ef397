"""The YAML parser that every file is read with."""

from pathlib import Path
from typing import Any

import yaml

# The parser in C is several times faster, but a PyYAML that was built without libyaml lacks it.
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_shipped_yaml(path: Path) -> Any:
    """Returns the contents of one of this package's own files. A user's file goes through `read_document`."""
    return yaml.load(path.read_bytes(), LOADER)
