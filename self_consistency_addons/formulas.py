"""When two LaTeX expressions are equal.

Each is evaluated once, to 40 digits, at three fixed points. What cannot be evaluated with certainty
equals only its own spelling.
"""

from __future__ import annotations

import re
import signal
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from self_consistency import PLAIN_NUMBER, UserError
from self_consistency_addons.extras import require_extra
from self_consistency_addons.units import is_unit

CPU_SECONDS = 5  # for one expression; a machine that sleeps or is busy uses none of them
DIGITS = 40
# What the parser would drop or misread: dots, primes, repeating decimals, bases, times, and "2 3".
UNSAFE = re.compile(
    r"\\[lc]?dots|\.\.|\\approx|'|\\overline|\\dot|[\d)}]_|:|\d +\d|\\text\{(?! ?(?:and|or) ?\})"
)
TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|rm|it)?|math(?:rm|bf)|mbox) ?\{")
UNIT = re.compile(r"(?:\\text\{([^{}]*)\}(\^\{?[23]\}?)?|( [a-z]{2,}|(?<=\d)[a-z]{4,})|\\?(%))$")


class Formula(NamedTuple):
    value: object  # the same for equal expressions
    variable: str | None = None  # the x of "x = 5"
    unit: str | None = None
    equation: object = None  # the same for "y = 2x" and "2x - y = 0"
    timed_out: bool = False

    def equals(self, other: Formula) -> bool:
        """A variable or a unit may be left out, but not changed."""
        if self.equation and self.equation == other.equation:
            return self.unit == other.unit
        labels = (self.variable, other.variable), (self.unit, other.unit)
        return self.value == other.value and all(a == b or not (a and b) for a, b in labels)

    def labelled_like(self, other: Formula) -> Formula:
        return self._replace(variable=self.variable or other.variable, unit=self.unit or other.unit)


def require_latex() -> None:
    require_extra("the answer type math", "latex2sympy2_extended", "math")
    if threading.current_thread() is not threading.main_thread():
        raise UserError("the answer type math works only in the main thread, where it can time out")


class TooSlow(BaseException):
    """Not an Exception, which the parser would catch."""


@contextmanager
def cpu_time_limit() -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise TooSlow

    previous = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def values_at_points(expression: Any) -> list[Any]:
    """Each letter has values of its own, of either sign, so that |x| is not x."""
    from sympy import I, Rational

    values = []
    for point in range(3 if expression.free_symbols else 1):
        letters = {}
        for symbol in expression.free_symbols:
            size = Rational(500 + zlib.crc32(f"{symbol} {point}".encode()) % 2003, 1009)
            letters[symbol] = I if str(symbol) == "i" else -size if point == 2 else size
        values.append(expression.evalf(DIGITS + 20, subs=letters))
    return values


def rounded(value: Any) -> tuple[str, ...]:
    """The real and imaginary parts. One that cancelled to no significant digit is 0."""
    parts = value.as_real_imag()
    if not all(part.is_Number for part in parts) or "nan" in str(parts):
        raise ValueError
    return tuple(
        "0" if part == 0 or getattr(part, "_prec", 99) < 9 else str(part.evalf(DIGITS)) for part in parts
    )


def relation_value(relation: Any) -> object:
    """The same whichever side its terms are on, and at any scale."""
    first, *others = values_at_points(relation.lhs - relation.rhs)
    is_order = relation.rel_op not in ("==", "!=")
    if not others:
        raise ValueError
    direction = bool(first > 0) == (">" in relation.rel_op) if is_order else None
    return (
        relation.rel_op.replace(">", "<"),
        direction,
        *(rounded((other / first).evalf(DIGITS + 20)) for other in others),
    )


def value_of(expression: Any) -> object:
    from sympy import And, FiniteSet, Interval, MatrixBase, Tuple, Union

    if isinstance(expression, Interval):  # "(1, 2)" is parsed as one, though it may be a point
        brackets = "(" if expression.left_open else "[", ")" if expression.right_open else "]"
        return brackets, value_of(expression.start), value_of(expression.end)
    if isinstance(expression, Tuple):
        return ("(", ")"), *map(value_of, expression)
    if isinstance(expression, MatrixBase):
        return expression.shape, *map(value_of, expression)
    if isinstance(expression, FiniteSet):
        members = [as_formula(member) for member in expression.args]
        if len({member.variable for member in members}) == 1:  # "x = 1, x = 2" is "1, 2"
            return frozenset(member.value for member in members)
        return frozenset((member.variable, member.value) for member in members)
    if isinstance(expression, Union | And):
        return type(expression).__name__, frozenset(map(value_of, expression.args))
    if expression.is_Relational:
        return relation_value(expression)
    points = tuple(map(rounded, values_at_points(expression)))
    return points[0] if len(set(points)) == 1 else points


def as_formula(expression: Any) -> Formula:
    from sympy import And, Equality, Expr, Tuple
    from sympy.core.function import AppliedUndef

    if isinstance(expression, Equality):
        name, value = expression.args
        if (name.is_Symbol or isinstance(name, AppliedUndef | Tuple)) and not value.has(name):
            is_line = name.is_Symbol and isinstance(value, Expr) and value.free_symbols
            return Formula(
                value_of(value), str(name), equation=relation_value(expression) if is_line else None
            )
        return Formula(value := relation_value(expression), equation=value)
    is_inequality = isinstance(expression, And) or getattr(expression, "is_Relational", False)
    if is_inequality and len(expression.free_symbols) == 1:  # "1 < x < 2" is "(1, 2)"
        return Formula(value_of(expression.as_set()), str(*expression.free_symbols))
    return Formula(value_of(expression))


def parse(latex: str) -> Any:
    from latex2sympy2_extended import NormalizationConfig, latex2sympy
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig

    def exact(decimal: re.Match[str]) -> str:
        return rf"({int(decimal[0].replace('.', ''))}/{10 ** len(decimal[1])})"

    tidying = NormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none"
    )
    latex = re.sub(r"\d*\.(\d+)", exact, latex)
    return latex2sympy(
        latex, normalization_config=tidying, conversion_config=ConversionConfig(lowercase_symbols=False)
    )


def spelling(latex: str) -> str:
    """The text, less what only affects how it is set."""
    text = re.sub(r"\\text\{([^{}]*)\}|\{(\w)\}", r"\1\2", latex)
    return re.sub(r"\\left|\\right|\s", "", text).replace("\\dfrac", "\\frac").replace("\\cdots", "\\ldots")


@cache
def read_formula(latex: str) -> Formula:
    latex = re.sub(
        r"\\! *|\\[,; ]|\\\$|~",
        lambda mark: " " * (mark[0] in (r"\ ", "~")),
        TEXT_COMMAND.sub(r"\\text{", latex),
    )
    latex = re.sub(r"^\\text\{([-\d., ]+)\}$", r"\1", latex.replace("{,}", ",").strip())
    if letter := re.fullmatch(r"\(?([A-Za-z])\)?", spelling(latex)):
        latex = letter[1]
    elif re.fullmatch(r"[A-Za-z.]{3,}", spelling(latex)):  # "east" is no product, or it would equal "seat"
        return Formula(spelling(latex).casefold())
    unit = None
    if (
        (found := UNIT.search(latex))
        and found.start()
        and is_unit(name := found[1] or found[3] or found[4] or "")
    ):
        unit, latex = (
            name.strip().removesuffix("s") + spelling(found[2] or ""),
            latex[: found.start()].strip(),
        )
    if PLAIN_NUMBER.fullmatch(latex):
        latex = latex.replace(",", "")
    if latex.count("=") > 1 and not re.search(r",|and|or|\\[lg]e|[<>]", latex):  # "x = 2 + 3 = 5"
        latex = f"{latex.partition('=')[0]}={latex.rpartition('=')[2]}"
    if not UNSAFE.search(latex):
        import latex2sympy2_extended  # noqa: F401  (so that the time limit does not include this)

        try:
            with cpu_time_limit():
                return as_formula(parse(latex))._replace(unit=unit)
        except (TooSlow, MemoryError):
            return Formula(spelling(latex), unit=unit, timed_out=True)
        except Exception:  # the parser and sympy raise many kinds
            pass
    return Formula(spelling(latex), unit=unit)
