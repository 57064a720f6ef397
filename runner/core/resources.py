"""Where the ready suites and the schemas are: inside the package in a wheel, beside it in a checkout."""

import json
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = PACKAGE / "shipped" if (PACKAGE / "shipped").is_dir() else PACKAGE.parent

SCHEMAS = _ROOT / "schemas"
SUITES = _ROOT / "suites"


def read_schema(name: str) -> dict[str, Any]:
    return json.loads((SCHEMAS / f"{name}.schema.json").read_bytes())


def ready_suites() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SUITES.glob("*.yaml"))}
