"""Short names for runs, made from what differs between them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from self_consistency import Json, Run, clip, differences

SYMBOLS = {"temperature": "T=", "samples": "N=", "early_stop": "stop at ", "max_tokens": "limit "}
# These go with the data or the machine, so they name a run only if nothing else does.
INCIDENTAL = ("prompt", "answer_type", "device", "base_url")


def trait(name: str, value: object, values: Sequence[object]) -> str:
    """How one run differs in one respect. Empty where it has that setting off."""
    if name == "model" or (name == "adapter_path" and value):
        return clip(Path(str(value)).name, 32)
    if value is None or value is False:
        return ""
    label = SYMBOLS.get(name, name.replace("_", "-") + " ")
    if value is True:
        return label.strip()
    if isinstance(value, int | float):
        return f"{label}{value:.10g}"
    distinct = list(dict.fromkeys(str(each) for each in values if each is not None))
    return label + str(1 + distinct.index(str(value)))  # a text is too long to show, so it is numbered


def file_names(runs: Sequence[Run]) -> list[str]:
    """Without the words that all of them open with, such as "paper-"."""
    stems = [Path(run.name).stem for run in runs]
    shared = re.sub(r"[^-_ ]*$", "", os.path.commonprefix(stems)) if len(set(stems)) > 1 else ""
    return [clip(stem.removeprefix(shared), 32) or stem for stem in stems]


def short_names(runs: Sequence[Run], conditions: Sequence[Json]) -> list[str]:
    """Each is different. A plain pool records nothing of its making, so it has the name of its file."""
    files = file_names(runs)
    differing = differences(*(known for run, known in zip(runs, conditions, strict=True) if run.settings))

    def traits(index: int, names: Iterable[str]) -> list[str]:
        known = conditions[index]
        return [trait(name, known.get(name), differing.get(name, ())) for name in names]

    telling = [name for name in differing if name not in INCIDENTAL] or ["model"]
    parts = []
    for index, run in enumerate(runs):
        parts.append(traits(index, telling) if run.settings else [files[index]])
    data = [
        [Path(run.data or "").stem] * (len({other.data for other in runs}) > 1 and bool(run.settings))
        for run in runs
    ]
    incidental = [
        [traits(index, [name]) for index in range(len(runs))] for name in INCIDENTAL if name in differing
    ]
    numbers = [[f"#{index + 1}"] for index in range(len(runs))]
    for more in (data, *incidental, numbers):
        names = [", ".join(filter(None, own)) for own in parts]
        for index, name in enumerate(names):
            if names.count(name) > 1:
                parts[index] += more[index]
    return [", ".join(filter(None, own)) or "default" for own in parts]
