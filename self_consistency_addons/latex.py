"""The answer type `math`: how LaTeX is found in a reply, and which replies share a vote."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import chain

from self_consistency import (
    Analysis,
    AnswerType,
    Pools,
    Request,
    Result,
    Run,
    clip,
    closing_number,
    counted,
    first_sentence,
    last_sentence,
    literal,
    respell,
)
from self_consistency_addons.formulas import Formula, read_formula, require_latex
from self_consistency_addons.words import QUOTES


def stated_math(statement: str, question: str) -> str | None:
    """LaTeX as it was written. `one_spelling_each` finds the spellings of one expression."""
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


def one_spelling_each(answers: Sequence[str | None], gold: str | None) -> list[str | None]:
    """Equal expressions take the spelling seen first. The gold answer comes last: it only names its group."""
    groups: dict[str, Formula] = {}
    spellings: dict[str | None, str] = {}
    for answer in dict.fromkeys(filter(None, [*answers, gold])):
        formula = read_formula(answer)
        name = next((name for name, group in groups.items() if group.equals(formula)), answer)
        # A group with "x = 5" in it takes a bare "5", but no longer "y = 5".
        groups[name] = groups.get(name, formula).labelled_like(formula)
        spellings[answer] = name
    names = [spellings.get(answer) for answer in answers]
    return [gold if gold and name == spellings[gold] else name for name in names]


def math_answers(run: Run, requests: Sequence[Request]) -> list[str | None]:
    require_latex()
    gold = run.problems[requests[0].problem].gold if requests else None
    return one_spelling_each([run.read(request, "math") for request in requests], gold)


def add_figures(result: Result, pools: Pools, analysis: Analysis) -> None:
    if result["answer_type"] != "math":
        return
    answers = filter(None, {*chain(*pools.answers), *pools.greedy_answers, *pools.golds})
    if slow := sorted(answer for answer in answers if read_formula(answer).timed_out):
        result["notes"].append(
            f"{counted(len(slow), 'expression')} took too long to evaluate, and so matched only the same "
            f"spelling. The first is {literal(clip(slow[0], 40))}."
        )


MATH = AnswerType(
    r"the final answer in \boxed{}",
    stated_math,
    closing_math,
    respell=str,
    is_phrase=True,
    answers=math_answers,
)
