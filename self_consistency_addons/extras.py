"""Optional libraries, which are imported where they are used."""

from __future__ import annotations

from importlib.util import find_spec

from self_consistency import UserError


def require_extra(feature: str, module: str, extra: str) -> None:
    if not find_spec(module):
        package = module.replace("_", "-")
        raise UserError(f"{feature} needs {package}: pip install {package}, or uv run --extra {extra}")
