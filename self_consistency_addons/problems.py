"""Records to problems: which fields hold the question, its options and its gold answer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from self_consistency import Layout, Problem, Record, UserError, clip
from self_consistency_addons.files import read_records
from self_consistency_addons.formulas import require_latex
from self_consistency_addons.golds import (
    FRACTION_AS_DATE,
    gold_text,
    infer_type,
    read_gold,
    with_decimal_points,
)
from self_consistency_addons.letters import LETTERS, listed_options
from self_consistency_addons.options import Choices, gold_letters, read_options
from self_consistency_addons.records import field_names, from_cell, require

STORY_FIELD = re.compile(
    r"(?i)\W*(?:body|context|passage|paragraph|story|premise|article|background|scenario|table|text|input)s?"
)
OPTIONS_FIELD = re.compile(r"(?i)\W*(?:\w*(?:option|choice)s?[_ ]?\w?|endings?\d?|candidates|(?:op)?[a-b])")


NOT_GOLD = {"id", "greedy", "finish", "finish_reason"}


def read_question(record: Record, paths: str | None, options: Choices) -> str:
    parts = [require(record, path) for path in (paths or "question").split(",")]
    if inner := next((part for part in parts if not isinstance(part, str | int | float)), None):
        names = ", ".join(inner) if isinstance(inner, dict) else "a list"
        raise record.error(f"the question is not text but holds {names}: set --question-field")
    lines = [f"({letter}) {text}" for letter, (_, text) in zip(LETTERS, options, strict=False)]
    return "\n".join([" ".join(str(part).strip() for part in parts), *lines])


def read_golds(records: Sequence[Record], layout: Layout) -> list[object]:
    """There are none only if the flag says so, or if no field is left that could hold them."""
    if not layout.answer_field:
        return []
    if layout.answer_field == Layout.answer_field and all(record.get("answer") is None for record in records):
        paths = (
            layout.question_field or "question",
            layout.choices_field or "choices",
            layout.completions_field,
        )
        used = ",".join(paths)
        known = {path.split(".")[0].strip().casefold() for path in used.split(",")} | NOT_GOLD
        if not (record := next((r for r in records if {*map(str.casefold, r.content)} - known), None)):
            return []
        raise record.error(
            f"there are no gold answers in a field 'answer'. The fields are: {field_names(record)}. "
            "Name the right one with --answer-field, or give --answer-field '' if there is none"
        )
    return [from_cell(require(record, layout.answer_field), record) for record in records]


def read_problems(records: Sequence[Record], layout: Layout) -> tuple[list[Problem], str]:
    """The problems and their answer type. Gold answers are all there or all absent."""
    options = [read_options(record, layout.choices_field) for record in records]
    questions = [read_question(r, layout.question_field, o) for r, o in zip(records, options, strict=True)]
    if layout.answer_index is not None and not all(options):
        raise UserError("--answer-index needs the options of every problem: set --choices-field")
    golds = read_golds(records, layout)
    texts = [gold_text(gold) for gold in golds]
    answer_type = layout.answer_type or ("choice" if any(options) else infer_type(questions, texts))
    if answer_type == "math":
        require_latex()
    if not golds:
        return [Problem(question, None) for question in questions], answer_type
    if answer_type == "number":
        texts = with_decimal_points(records, golds, texts)
    letters = (
        gold_letters(golds, options, layout.answer_index) if answer_type == "choice" and any(options) else []
    )
    problems = []
    for index, (record, question, text) in enumerate(zip(records, questions, texts, strict=True)):
        if answer_type in ("number", "math") and FRACTION_AS_DATE.fullmatch(text):
            raise record.error(
                f"the gold answer {text!r} looks like a fraction that a spreadsheet made a date"
            )
        if letters and options[index]:
            canonical = letters[index]
            advice = "the label or text of just one option. If it is a position, set --answer-index 0 or 1"
        else:
            canonical = read_gold(text, answer_type, question, is_declared=bool(layout.answer_type))
            advice = f"{answer_type}. Correct it, or set --answer-field or --answer-type"
            if answer_type == "number":
                advice += ": number if its words are only a unit, or text if they are part of the answer"
        if canonical is None:
            raise record.error(f"cannot read the gold answer {clip(repr(golds[index]), 80)} as {advice}")
        problems.append(Problem(question, canonical))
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
    if answer_type == "choice" and not all(listed_options(problem.question) for problem in problems):
        raise UserError(
            "the answers are letters, but the model would see no options: "
            "set --choices-field, or --answer-type text"
        )
    return problems, answer_type
