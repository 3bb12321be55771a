"""Questions with no gold answer: the replies give the type, and the report lists the winners."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from self_consistency import STATEMENT, Request, Result, Run, clip, literal, numbers_in, percent, table
from self_consistency_addons.golds import read_gold
from self_consistency_addons.words import TEXT


def type_of_reply(run: Run, request: Request) -> str | None:
    if run.read(request, "yesno"):
        return "yesno"
    if words := run.read(request, "text"):
        return "number" if read_gold(words, "number") else "text"
    number = run.read(request, "number")
    return "number" if number and number not in numbers_in(run.problems[request.problem].question) else None


def answers_of_commonest_type(run: Run, requests: Sequence[Request]) -> list[str | None]:
    stating = [request for request in requests if STATEMENT.search(run.completions[request].text)]
    types = Counter(type_of_reply(run, request) for request in stating or requests)
    answer_type = max(("yesno", "number", "text"), key=lambda name: types[name])
    return [run.read(request, answer_type) for request in requests]


UNTYPED = TEXT._replace(answers=answers_of_commonest_type)


def winners_section(result: Result) -> Iterator[str]:
    if result["per_problem"][0]["gold"] is not None:
        return
    rows = []
    for problem in result["per_problem"]:
        names = ("tie: " if len(problem["winners"]) > 1 else "") + ", ".join(problem["winners"])
        rows.append([problem["id"], literal(clip(names, 40)) or "no answer", percent(problem["agreement"])])
    yield "## Winners (there are no gold answers)"
    yield table(["Problem", "Winner", "Agreement, %"], rows)
