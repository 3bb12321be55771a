"""Multiple choice: the options of a problem, and which of them its gold answer names."""

from __future__ import annotations

import re
from collections.abc import Sequence

from self_consistency import Record, respell
from self_consistency_addons.golds import gold_text
from self_consistency_addons.letters import LETTERS
from self_consistency_addons.records import from_cell, require
from self_consistency_addons.words import plain_text

Choices = list[tuple[str, str]]  # the label and text of each; a label is the file's own, or else the letter


def read_options(record: Record, paths: str | None) -> Choices:
    if paths == "" or (paths is None and not record.get("choices")):
        return []
    paths = paths or "choices"
    values = [require(record, path) for path in paths.split(",")]
    listed = from_cell(values[0], record) if len(values) == 1 else values
    if isinstance(listed, dict):  # parallel lists of labels and texts, or text by label
        labels, texts = (Record(record.where, listed).get(key) for key in ("label", "text"))
        pairs = zip(labels, texts, strict=False) if isinstance(labels, list) and texts else listed.items()
        listed = [{"label": label, "text": text} for label, text in pairs]
    if not isinstance(listed, list) or not 2 <= len(listed) <= len(LETTERS):
        raise record.error(f"{paths!r} must be a list of 2 to 26 options, or set --choices-field A,B,C,D")
    options = []
    for letter, item in zip(LETTERS, listed, strict=False):
        label, text = None, item
        if isinstance(item, dict):
            inner = Record(record.where, item)
            label, text = inner.get("label"), require(inner, "text")
        options.append((letter if label is None else str(label), str(text)))
    return without_own_letters(options)


def without_own_letters(options: Choices) -> Choices:
    """Only if every option opens with its letter: "C. difficile" is a name."""
    pairs = zip(LETTERS, options, strict=False)
    marks = [re.match(rf"(?i)\s*(?:\(?{letter}\)|{letter}[.:] )\s*", text) for letter, (_, text) in pairs]
    if not all(marks):
        return options
    return [(label, text[mark.end() :]) for (label, text), mark in zip(options, marks, strict=True) if mark]


def matching(gold: str, names: Sequence[str]) -> set[int]:
    """The names spelled as the gold answer is, or else those that differ only in case or punctuation."""
    for spelling in (str.strip, lambda text: plain_text(respell(text).strip("()."))):
        wanted = spelling(gold)
        if found := {index for index, name in enumerate(names) if spelling(name) == wanted}:
            return found
    return set()


def by_label(gold: object, options: Choices) -> set[int]:
    return matching(gold_text(gold), [label for label, _ in options])


def by_text(gold: object, options: Choices) -> set[int]:
    text = gold_text(gold)
    # A small integer could count from 0 or from 1, or be an option's text, so it is not guessed.
    could_be_position = text.isdecimal() and (not isinstance(gold, str) or float(text) <= len(options))
    return set() if could_be_position else matching(text, [option for _, option in options])


def gold_letters(golds: Sequence[object], options: Sequence[Choices], first: int | None) -> list[str | None]:
    """For each problem, the letter of the one option that its gold answer can mean."""
    pairs = list(zip(golds, options, strict=True))
    if first is not None:
        meant = [matching(gold_text(gold), [str(first + n) for n in range(len(own))]) for gold, own in pairs]
    else:
        labels, texts = ([read(gold, own) for gold, own in pairs] for read in (by_label, by_text))
        # "A" can be a label or a blood type. A column in which only one reading always works has that one.
        if all(labels) != all(texts):
            meant = labels if all(labels) else texts
        else:
            meant = [label | text for label, text in zip(labels, texts, strict=True)]
    return [LETTERS[min(found)] if len(found) == 1 else None for found in meant]
