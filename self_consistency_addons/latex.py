"""The answer type `math`: how LaTeX is found in a reply, and which replies share a vote."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import chain

from self_consistency import (
    Analysis,
    AnswerType,
    Pools,
    Reply,
    Request,
    Result,
    Run,
    clip,
    closing_number,
    counted,
    last_sentence,
    literal,
    respell,
    sentences,
)
from self_consistency_addons.formulas import Formula, read_formula, require_latex
from self_consistency_addons.words import QUOTES

OPENING = re.compile(r"^(?:\$+|\\[(\[]) ?")
# Where a formula ends: at its closing delimiter, or where its sentence goes on in words.
FORMULA_END = re.compile(
    r"(?<!\\)\$|\\[)\]]|\*\*(?!\d)|, (?!and |or )[a-z]{2,} | (?:because|since|as|which|when|where|so) "
)
PROSE = re.compile(r"[A-Za-z]{2,} [A-Za-z]+ ")
# $$x$$, \[x\], $x$ or \(x\).
FORMULA = re.compile(
    r"\$\$([^$]{1,400})\$\$|\\\[(.{1,400}?)\\\]|\$([^$\n]{1,200})\$|\\\((.{1,200}?)\\\)", re.DOTALL
)


def whole_formula(latex: str) -> str | None:
    """LaTeX as it was written, unless it breaks off."""
    braces = re.sub(r"\\.", "", latex)
    is_whole = braces.count("{") == braces.count("}") and re.search(r"[\w√]", latex)
    return " ".join(latex.split()).rstrip(".") if is_whole else None


def stated_math(statement: str, reply: Reply) -> str | None:
    if f"{{{statement}}}" in reply.text or statement not in reply.text:  # all of a box, or of several
        return whole_formula(statement)
    latex = FORMULA_END.split(sentences(OPENING.sub("", statement.strip(QUOTES)))[0])[0]
    return None if PROSE.match(latex) else whole_formula(latex)


def closing_math(text: str, reply: Reply) -> str | None:
    """The last formula, if it reaches into the last sentence; or else the last number."""
    ending = text.rstrip()[-2000:]
    formulas = list(FORMULA.finditer(ending))
    if formulas and formulas[-1].end() > len(ending) - len(last_sentence(ending)):
        return whole_formula("".join(formulas[-1].groups("")))
    return None if ending.endswith("}") else closing_number(respell(text), reply)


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
