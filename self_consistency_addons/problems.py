"""Records to problems: which fields hold the question, its options and its gold answer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from self_consistency import Layout, Problem, Record, UserError, clip
from self_consistency_addons.extras import require_extra
from self_consistency_addons.files import read_records, require
from self_consistency_addons.golds import gold_text, infer_type, lists_options, read_gold, read_gold_option
from self_consistency_addons.words import LETTERS

STORY_FIELD = re.compile(
    r"(?i)\W*(?:body|context|passage|paragraph|story|premise|article|background|scenario|table|text|input)s?"
)
OPTIONS_FIELD = re.compile(r"(?i)\W*(?:\w*(?:option|choice)s?[_ ]?\w?|endings?\d?|candidates|(?:op)?[a-b])")


def read_options(record: Record, paths: str | None) -> list[tuple[str, str]]:
    """The (label, text) of each option. Options that have no label get their letter."""
    if paths == "" or (paths is None and not record.get("choices")):
        return []
    paths = paths or "choices"
    options = [require(record, path) for path in paths.split(",")]
    listed = options[0] if len(options) == 1 else options
    if isinstance(listed, dict):  # parallel lists of labels and texts, or text by label
        labels, texts = (Record(record.where, listed).get(key) for key in ("label", "text"))
        pairs = zip(labels, texts, strict=False) if isinstance(labels, list) and texts else listed.items()
        listed = [{"label": label, "text": text} for label, text in pairs]
    if not isinstance(listed, list) or not 2 <= len(listed) <= len(LETTERS):
        raise record.error(f"{paths!r} must be a list of 2 to 26 options, or set --choices-field A,B,C,D")
    result = []
    for letter, item in zip(LETTERS, listed, strict=False):
        if isinstance(item, dict):
            inner = Record(record.where, item)
            label = inner.get("label")
            result.append((letter if label is None else str(label), str(require(inner, "text"))))
        else:
            result.append((letter, re.sub(rf"(?i)^\s*(?:\(?{letter}\)|{letter}[.:] )\s*", "", str(item))))
    return result


def read_question(record: Record, paths: str | None, options: Sequence[tuple[str, str]]) -> str:
    parts = [require(record, path) for path in (paths or "question").split(",")]
    if inner := next((part for part in parts if not isinstance(part, str | int | float)), None):
        names = ", ".join(inner) if isinstance(inner, dict) else "a list"
        raise record.error(f"the question is not text but holds {names}: set --question-field")
    lines = [f"({letter}) {text}" for letter, (_, text) in zip(LETTERS, options, strict=False)]
    return "\n".join([" ".join(str(part).strip() for part in parts), *lines])


def has_gold(records: Sequence[Record], answer_field: str) -> bool:
    """Under the default name, no field that could be a gold answer means that there are none."""
    if answer_field != Layout.answer_field:
        return bool(answer_field)
    likely = re.compile("(?i)answer|correct|solution|target|label|gold|truth")
    return any(likely.search(key) for record in records for key in record.content)


def read_problems(records: Sequence[Record], layout: Layout) -> tuple[list[Problem], str]:
    """The problems and their answer type. Gold answers are all there or all absent."""
    options = [read_options(record, layout.choices_field) for record in records]
    questions = [read_question(r, layout.question_field, o) for r, o in zip(records, options, strict=True)]
    if layout.answer_index is not None and not all(options):
        raise UserError("--answer-index needs the options of every problem: set --choices-field")
    golds = []
    if has_gold(records, layout.answer_field):
        golds = [require(record, layout.answer_field) for record in records]
    texts = [gold_text(gold) for gold in golds]
    answer_type = layout.answer_type or ("choice" if any(options) else infer_type(questions, texts))
    problems = [Problem(question, None) for question in questions]
    for index, gold in enumerate(golds):
        if answer_type == "choice" and options[index]:
            canonical = read_gold_option(gold, options[index], layout.answer_index)
            advice = "the label or text of an option. If it is a position, set --answer-index 0 or 1"
        else:
            canonical = read_gold(texts[index], answer_type, questions[index])
            advice = f"{answer_type}. Correct it, or set --answer-field or --answer-type"
        if canonical is None:
            raise records[index].error(f"cannot read the gold answer {clip(repr(gold), 80)} as {advice}")
        problems[index] = Problem(questions[index], canonical)
    if answer_type == "math":
        require_extra("the answer type math", "math_verify", "math")
    return problems, answer_type


def check_nothing_is_left_out(record: Record, layout: Layout) -> None:
    """Refuse a field that looks like part of the problem, unless the flags say what to do with it."""
    used = f"{layout.question_field},{layout.answer_field}".casefold().split(",")
    for name, value in record.content.items():
        if not value or name.casefold() in used:
            continue
        if layout.question_field is None and STORY_FIELD.fullmatch(name):
            raise record.error(
                f"the model would not see the field {name!r}. Set --question-field {name},question "
                "to send it, or --question-field question to leave it out"
            )
        if layout.choices_field is None and not record.get("choices") and OPTIONS_FIELD.fullmatch(name):
            raise record.error(
                f"the model would not see the field {name!r}. Set --choices-field to the field or fields "
                "with the options, or to '' to leave them out"
            )


def load_any_problems(path: Path, layout: Layout) -> tuple[list[Problem], str]:
    """The problems of a file, fit to put to a model, and their answer type."""
    records = read_records(path, layout)
    for record in records:
        require(record, (layout.question_field or "question").split(",")[0])
        check_nothing_is_left_out(record, layout)
    problems, answer_type = read_problems(records, layout)
    if answer_type == "choice" and not all(lists_options(problem.question) for problem in problems):
        raise UserError(
            "the answers are letters, but the model would see no options: "
            "set --choices-field, or --answer-type text"
        )
    return problems, answer_type
