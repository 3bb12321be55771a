"""Gold answers of any type, and which type a file's answers are."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence

from self_consistency import FROM_REPLIES, STATEMENT, first_sentence, respell, stated_number
from self_consistency_addons.words import LETTERS, QUOTES, plain_text

MONTHS = "january|february|march|april|may|june|july|august|september|october|november|december"
NOT_A_UNIT = re.compile(rf"(?i)\b(?:is|are|was|were|not|{MONTHS})\b")
LATEX = re.compile(r"\\[a-zA-Z]{2}|[\w)]\^")
# Digits that cannot be read, such as "1.234,5" or "She has 9.", must not make a task text.
NUMBER_TO_CORRECT = re.compile(r"[-$€\d., ]+|\(\d+\)|(?s:(?=.*\d).*[a-z] .*\.)")


def lists_options(question: str) -> bool:
    return all(re.search(rf"(?i)(?:^|\W|\\n){letter}[).:]", question) for letter in "AB")


def gold_text(value: object) -> str:
    """The answer itself, from a worked solution or a list of one. Empty if there is none."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, str | int | float):
        return ""
    for found in deque(STATEMENT.finditer(str(value)), maxlen=1):
        return found["boxed"][1:-1] if found["boxed"] else first_sentence(found["rest"]).strip()
    return str(value).strip()


def read_gold(text: str, answer_type: str, question: str = "") -> str | None:
    """A gold answer in canonical form, or None if it is not of this type."""
    if len(text) > 200:  # a reply's answer is never read that far
        return None
    if answer_type == "math":
        return " ".join(re.sub(r"(?<!\\)\$", "", text).split()).removesuffix(".") or None
    text = respell(text).strip()
    if answer_type == "number":  # with a unit, perhaps, but not a date or a sentence
        text = re.sub(r"^(-?[\d ]+),(\d\d?)$", r"\1.\2", text)
        may_be_negative = re.fullmatch(r"\([$\d.,]+\)|[$\d.,]+-", text)  # as accountants write it
        if may_be_negative or len(text.split()) > 8 or NOT_A_UNIT.search(text):
            return None
        return stated_number(text, question)
    if answer_type == "yesno":
        return {"yes": "yes", "true": "yes", "no": "no", "false": "no"}.get(text.lower().strip(QUOTES + "."))
    if answer_type == "choice":
        letter = text.strip(QUOTES + "().").upper()
        return letter if letter in list(LETTERS[:10]) else None
    return plain_text(text)


def read_gold_option(
    value: object, options: Sequence[tuple[str, str]], first_index: int | None
) -> str | None:
    text = gold_text(value)
    label = text.strip("().").casefold()
    if first_index is not None:
        labels = [str(first_index + position) for position in range(len(options))]
        label = label.removesuffix(".0")
    else:
        labels = [name.casefold() for name, _ in options]
    if label in labels:
        return LETTERS[labels.index(label)]
    # A small integer could count from 0 or from 1, or be an option's text, so it is not guessed.
    could_be_index = label.isdecimal() and (not isinstance(value, str) or float(label) <= len(options))
    words = [plain_text(respell(option)) for _, option in options]
    if first_index is None and not could_be_index and plain_text(respell(text)) in words:
        return LETTERS[words.index(plain_text(respell(text)))]
    return None


def infer_type(questions: Sequence[str], golds: Sequence[str]) -> str:
    """The type that most gold answers have, so that a stray one is an error, not a new type."""
    if not golds:
        return "choice" if all(map(lists_options, questions)) else FROM_REPLIES
    unread = [gold for gold in golds if read_gold(gold, "number") is None]
    if any(LATEX.search(respell(gold)) or "\\frac" in gold for gold in unread):
        return "math"
    not_numbers = [gold for gold in unread if not NUMBER_TO_CORRECT.fullmatch(gold)]
    if 2 * len(not_numbers) <= len(golds):
        return "number"
    for answer_type in ("yesno", "choice"):
        if 2 * sum(read_gold(gold, answer_type) is not None for gold in golds) >= len(golds):
            return answer_type
    return "text"
