"""Servers add sampling settings of their own, and differ in how a request turns them off."""

from __future__ import annotations

import json
from typing import NamedTuple

from self_consistency import Json, Run, Settings

# For each field, the values that mean "off", in the order that they are tried. SGLang wants -1.
OFF = {"top_k": (0, -1), "min_p": (0,), "repetition_penalty": (1,), "repeat_penalty": (1,)}
SENT = "fields sent to turn off its own sampling"  # a part of a cache's identity


class Dialect(NamedTuple):
    """What a server accepts. It is learnt from the server's complaints, and kept only once it has worked."""

    off: Json
    limit_field: str = "max_tokens"

    def after(self, complaint: str, is_chat: bool) -> Dialect | None:
        """What to try next, if the complaint names a field that has another spelling or can be left out."""
        for name, value in self.off.items():
            if name in complaint:
                others = {other: self.off[other] for other in self.off if other != name}
                if later := OFF[name][OFF[name].index(value) + 1 :]:
                    others[name] = later[0]
                return self._replace(off=others)
        # /completions has no such field, and would fall back on a limit of 16 tokens.
        if is_chat and self.limit_field == "max_tokens" and "max_completion_tokens" in complaint:
            return self._replace(limit_field="max_completion_tokens")
        return None


def first_dialect(settings: Settings) -> Dialect:
    """What the user has set, by a flag or in --extra, is sent as it is."""
    chosen = {name for name in OFF if getattr(settings, name, 0) or name in (settings.extra or ())}
    if chosen & {"repetition_penalty", "repeat_penalty"}:
        chosen |= {"repetition_penalty", "repeat_penalty"}
    return Dialect({name: values[0] for name, values in OFF.items() if name not in chosen})


def left_to_the_server(run: Run) -> list[str]:
    """The sampling settings that a run's requests did not set."""
    unset = (
        first_dialect(run.settings or Settings()).off.keys() - json.loads(run.identity.get(SENT, "{}")).keys()
    )
    names = [name.replace("_", "-") for name in ("top_k", "min_p") if name in unset]
    return names + ["repetition penalty"] * ({"repetition_penalty", "repeat_penalty"} <= unset)
