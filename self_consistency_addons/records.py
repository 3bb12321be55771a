"""The fields of a record."""

from __future__ import annotations

import ast
import json
import re
from contextlib import suppress
from typing import Any

from self_consistency import Record, clip


def require(record: Record, path: str) -> Any:
    if (value := record.get(path)) is None or (isinstance(value, str) and not value.strip()):
        raise record.error(f"the field {path!r} is missing or empty. The fields are: {field_names(record)}")
    return value


def field_names(record: Record) -> str:
    names = []
    for key, value in record.content.items():
        names += [f"{key}.{inner}" for inner in value] if isinstance(value, dict) else [key]
    return ", ".join(names)


def from_cell(value: Any, record: Record) -> Any:
    """A list of texts that was saved in one cell, as JSON or as Python prints it. Anything else is itself."""
    if not (
        isinstance(value, str)
        and re.fullmatch(r"""\[[\s\[]*(?:["']|\{["']|None|null).*\]""", value.strip(), re.DOTALL)
    ):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        # NumPy prints no commas, and Python would join such strings into one.
        if repr(listed := ast.literal_eval(value.strip())).replace(" ", "") == value.strip().replace(" ", ""):
            return listed
    raise record.error(f"{clip(value, 40)!r} looks like a list, but is not one: save it as JSON")
