"""Converts between the bytes of a file and text, and between Python's values and strict JSON."""

import json
import math
from collections.abc import Mapping
from typing import Any


class NotText(ValueError):
    """The bytes cannot be decoded. The message completes "the file is ..."."""


def decode(data: bytes | bytearray, errors: str = "strict") -> str:
    """Returns the text of a file in UTF-8 or UTF-16, with or without a byte order mark. Raises NotText.

    PowerShell's `>` writes UTF-16. The parsers of JSON and YAML take bytes too, but the callers need the text itself:
    to quote a line in an error, to search it for secrets, or to recognise the file by its start.
    """
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        raise NotText(f"not valid {error.encoding}; save it as UTF-8") from None


def json_safe(value: Any) -> Any:
    """Returns the value as strict JSON can hold it: NaN and the infinities become None, and tensors become lists."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else str(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [json_safe(item) for item in value]
    return json_safe(value.tolist()) if hasattr(value, "tolist") else str(value)
