"""Gold answers of any type, and which type a file's answers are."""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Decimal

from self_consistency import FROM_REPLIES, LONGEST, Record, find_statements, respell, sentences
from self_consistency_addons.letters import LETTERS, is_multiple_choice, listed_options
from self_consistency_addons.units import quantity
from self_consistency_addons.words import QUOTES, TRUTHS, plain_text

LATEX = re.compile(r"\\[a-zA-Z]{2}|[\w)]\^")
LONE_DIGIT = re.compile(r"(?<![A-Za-z\d])\d")  # as in "3 pm" or "~18", but not "H2O"
DATE_OR_TIME = re.compile(r"\d+([-/.])\d\d?\1\d+|\d\d?:\d\d")
MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
FRACTION_AS_DATE = re.compile(rf"\d\d?-{MONTH}(?:-\d+)?|{MONTH}-\d\d?")  # Excel saves 3/4 as 4-Mar
# Numbers that show their decimal mark, and those such as 1,125 and 1.234 that do not.
DECIMAL_COMMA = re.compile(r"\d,(?:\d\d?|\d{4,})(?![\d,])|\d\.\d{3},\d|\d\.\d{3}\.\d{3}|(?:\b0|\d{4}),\d")
DECIMAL_POINT = re.compile(r"\.(?:\d\d?|\d{4,})(?![\d.])|\d,\d{3}[.,]\d|(?:\b0|\d{4})\.\d")
EITHER_MARK = re.compile(r"\W*[1-9]\d{0,2}([.,])\d{3}\b\D*")


def gold_text(value: object) -> str:
    """The answer itself, from a worked solution or a list of one. Empty if there is none."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, str | int | float | Decimal):
        return ""
    if statement := next(find_statements(str(value)), None):
        return statement.text if statement.kind == "box" else sentences(statement.text)[0].removesuffix("。")
    return str(value).strip()


def with_decimal_points(
    records: Sequence[Record], golds: Sequence[object], texts: Sequence[str]
) -> list[str]:
    """A column has one decimal mark. Only text can show which: a JSON number has no such choice."""
    typed = [(r, text) for r, gold, text in zip(records, golds, texts, strict=True) if isinstance(gold, str)]
    comma = next((text for _, text in typed if DECIMAL_COMMA.search(text)), None)
    if not comma:
        return list(texts)
    for record, text in typed:
        if DECIMAL_POINT.search(text):
            raise record.error(f"{text!r} has a decimal point, and {comma!r} a decimal comma: use one in all")
    swapped = [re.sub(r"(?<=\d)[.,](?=\d)", lambda mark: "." * (mark[0] == ","), text) for text in texts]
    return [
        new if isinstance(gold, str) else old for gold, old, new in zip(golds, texts, swapped, strict=True)
    ]


def check_marks_are_clear(records: Sequence[Record], answer_field: str, delimiter: str) -> None:
    """Where a comma is the decimal mark, spreadsheets are saved with semicolons or tabs."""
    cells = [(record, str(record.get(answer_field)).strip()) for record in records]
    if any(DECIMAL_COMMA.search(cell) or DECIMAL_POINT.search(cell) for _, cell in cells):
        return
    unclear = [(record, found) for record, cell in cells if (found := EITHER_MARK.fullmatch(cell))]
    if unclear and (delimiter in ";\t" or len({found[1] for _, found in unclear}) > 1):
        record, found = unclear[0]
        raise record.error(f"{found[0]!r} may be thousands or a decimal: write it as in 1234 or 1.2340")


def read_gold(text: str, answer_type: str, question: str = "", is_declared: bool = False) -> str | None:
    """A gold answer in canonical form, or None if it is not of this type.

    Once the user has declared that the answers are numbers, any words after one are its unit.
    """
    if len(text) > LONGEST:  # a reply's answer is never read that far
        return None
    if answer_type == "math":
        return " ".join(re.sub(r"(?<!\\)\$", "", text).split()).removesuffix(".") or None
    text = respell(text).strip()
    if answer_type == "number":
        number = quantity(text, question)
        if number is None and is_declared:
            number = quantity(re.sub(r" [^\d]+$", "", text), question)
        return number
    if answer_type == "yesno":
        return TRUTHS.get(text.lower().strip(QUOTES + "."))
    if answer_type == "choice":
        letter = text.strip(QUOTES + "().").upper()
        return letter if letter in [*LETTERS[:10], *listed_options(question)] else None
    return plain_text(text)


def infer_type(questions: Sequence[str], golds: Sequence[str]) -> str:
    """The type that most gold answers have, so that a stray one is an error, not a new type."""
    if not golds:
        return "choice" if all(map(is_multiple_choice, questions)) else FROM_REPLIES
    unread = [gold for gold in golds if not gold.isdecimal() and quantity(gold) is None]
    if any(LATEX.search(respell(gold)) or "\\frac" in gold for gold in unread):
        return "math"
    # "3 pm" or "She has 9." is neither plainly a number nor plainly text, so the user must say.
    words = [gold for gold in unread if not LONE_DIGIT.search(gold) or DATE_OR_TIME.fullmatch(gold)]
    if 2 * len(words) <= len(golds):
        return "number"
    for answer_type in ("yesno", "choice"):
        read = [
            read_gold(gold, answer_type, question) for gold, question in zip(golds, questions, strict=True)
        ]
        if 2 * read.count(None) <= len(golds):
            return answer_type
    return "text"
