"""Questions with no gold answer: the replies give the type, and the report lists the winners."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from self_consistency import (
    AnswerType,
    Request,
    Result,
    Run,
    clip,
    find_statements,
    literal,
    numbers_in,
    percent,
    respell,
    table,
)
from self_consistency_addons.golds import read_gold
from self_consistency_addons.units import quantity
from self_consistency_addons.words import TEXT, closing_phrase, plain_text, stated_phrase


def typed(phrase: str, question: str) -> tuple[str, str | None]:
    """The type that takes the whole of a stated answer, and the answer in that type."""
    opening, comma, _ = phrase.partition(",")
    if answer := read_gold(opening if comma else phrase.rstrip("!"), "yesno"):  # "No, it is odd"
        return "yesno", answer
    if answer := quantity(phrase.rpartition("=")[2].lstrip(), question):
        return "number", answer
    return "text", plain_text(phrase)


def closing_type(run: Run, request: Request) -> str | None:
    """For a reply that states no answer."""
    question = run.problems[request.problem].question
    if phrase := run.read(request, "phrase"):
        return typed(phrase, question)[0]
    if run.read(request, "yesno"):
        return "yesno"
    number = run.read(request, "number")
    return "number" if number and number not in numbers_in(question) else None


def untyped_answers(run: Run, requests: Sequence[Request]) -> list[str | None]:
    """A stated answer votes as what it is. The other replies are read as the commonest type."""
    stated = {}
    for request in requests:
        if any(find_statements(respell(run.completions[request].text))) and (
            phrase := run.read(request, "phrase")
        ):
            stated[request] = typed(phrase, run.problems[request.problem].question)
    types = Counter[str | None](kind for kind, _ in stated.values())
    types = types or Counter(closing_type(run, request) for request in requests)
    commonest = max(("yesno", "number", "text"), key=lambda name: types[name])
    return [stated[request][1] if request in stated else run.read(request, commonest) for request in requests]


PHRASE = AnswerType(TEXT.ending, stated_phrase, closing_phrase, is_phrase=True)  # text, as it was written
UNTYPED = TEXT._replace(answers=untyped_answers)


def winners_section(result: Result) -> Iterator[str]:
    rows = []
    for problem in result["per_problem"]:
        names = ("tie: " if len(problem["winners"]) > 1 else "") + ", ".join(problem["winners"])
        if (
            len(problem["answers"]) > 1
            and problem["winners"]
            and problem["answers"].count(problem["winners"][0]) < 2
        ):
            names = "no agreement"
        rows.append([problem["id"], literal(clip(names, 40)) or "no answer", percent(problem["agreement"])])
    yield "## Winners (there are no gold answers)"
    yield table(["Problem", "Winner", "Agreement, %"], rows)
