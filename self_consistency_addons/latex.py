"""The answer type `math`: LaTeX expressions, which Math-Verify compares."""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from self_consistency import (
    AnswerType,
    Request,
    Run,
    UserError,
    closing_number,
    first_sentence,
    last_sentence,
    respell,
)
from self_consistency_addons.extras import require_extra
from self_consistency_addons.words import QUOTES

MATH_SECONDS = 2  # for one parse or comparison


def stated_math(statement: str, question: str) -> str | None:
    """LaTeX as it was written. `merge_equal_math` finds the spellings of one expression."""
    if statement.startswith("{"):  # a box
        return " ".join(statement[1:-1].split()) or None
    latex = re.sub(r"^(?:\$+|\\[(\[])", "", statement.strip(QUOTES))
    latex = re.split(r"(?<!\\)\$|\\[)\]]|\*\*(?!\d)|</answer>", first_sentence(latex))[0]
    is_prose = re.match(r"[A-Za-z]{2,} [A-Za-z]+ ", latex)
    return None if is_prose else " ".join(latex.split()).rstrip(".") or None


def closing_math(text: str, question: str) -> str | None:
    """The last formula of the last sentence, or else the last number."""
    formulas = re.findall(r"\$([^$]{1,200})\$|\\\((.{1,200}?)\\\)", last_sentence(text)[-2000:])
    if formulas:
        return stated_math("".join(formulas[-1]), question)
    return closing_number(respell(text), question)


class Formula(NamedTuple):
    parsed: list[object]  # empty if it is beyond Math-Verify, or too slow
    values: list[complex]  # of its parts, with a fixed number for each letter; empty if that says nothing


def values_of(expression: Any) -> list[complex]:
    from sympy import Expr, FiniteSet, Interval, MatrixBase, Tuple

    if isinstance(expression, Interval):
        expression = Tuple(expression.start, expression.end)
    if isinstance(expression, Tuple | FiniteSet | MatrixBase):
        return [value for part in expression for value in values_of(part)]
    if not isinstance(expression, Expr) or expression.is_Symbol:  # an equation, or a word
        raise TypeError
    point = {symbol: ord(symbol.name.lower()) / 97.3 for symbol in expression.free_symbols}
    return [complex(expression.evalf(subs=point))]


@cache
def read_formula(latex: str) -> Formula:
    from math_verify import LatexExtractionConfig, parse
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    parsed: list[object] = []
    try:  # only the LaTeX reader: Math-Verify's other one passes text to eval
        box = rf"\boxed{{{latex}}}"
        parsed = parse(box, [LatexExtractionConfig()], parsing_timeout=MATH_SECONDS, raise_on_error=True)
        values = timeout(MATH_SECONDS)(values_of)(parsed[0])
        return Formula(parsed, [] if "%" in latex else values)  # Math-Verify lets 9% equal 9
    except (TimeoutException, MemoryError, OverflowError):
        return Formula([], [])
    except Exception:  # sympy raises many kinds
        return Formula(parsed, [])


@cache
def same_math(first: str, second: str) -> bool:
    from math_verify import verify

    if first == second or (first.isdecimal() and second.isdecimal()):
        return first.lstrip("0") == second.lstrip("0")
    a, b = read_formula(first), read_formula(second)
    if a.values and len(a.values) == len(b.values):  # proving two expressions different is slow
        matches = np.isclose(np.array(a.values)[:, None], b.values, atol=1e-5, equal_nan=True)
        if not matches.any(axis=1).all():
            return False
    return bool(verify(a.parsed, b.parsed, timeout_seconds=MATH_SECONDS))


def merge_equal_math(answers: Sequence[str | None], gold: str | None) -> list[str | None]:
    """Equal expressions take one spelling: the gold answer's, or else the first seen."""
    require_extra("the answer type math", "math_verify", "math")
    if threading.current_thread() is not threading.main_thread():
        raise UserError("the answer type math works only in the main thread, where it can time out")
    distinct = [gold] if gold else []
    spellings: dict[str | None, str] = {}
    for answer in dict.fromkeys(filter(None, answers)):
        spellings[answer] = next((seen for seen in distinct if same_math(seen, answer)), answer)
        if spellings[answer] not in distinct:
            distinct.append(answer)
    return [spellings.get(answer) for answer in answers]


def math_answers(run: Run, requests: Sequence[Request]) -> list[str | None]:
    gold = run.problems[requests[0].problem].gold if requests else None
    return merge_equal_math([run.read(request, "math") for request in requests], gold)


MATH = AnswerType(
    r"the final answer in \boxed{}",
    stated_math,
    closing_math,
    respell=str,
    is_phrase=True,
    answers=math_answers,
)
