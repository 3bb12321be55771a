"""`--csv`: one row for each completion, for pandas or a spreadsheet."""

from __future__ import annotations

import csv
import re
from itertools import chain
from pathlib import Path

from self_consistency import PLAIN_NUMBER, Request, Result, Run, UserError

COLUMNS = ("problem", "question", "gold", "sample", "answer", "right", "tokens", "logprob", "finish", "text")
FORMULA_START = re.compile(r"\s*[=+@＝＋＠－-]|[\t\r]")


def as_text(cell: str | None) -> str | None:
    """A spreadsheet would run a cell that opens as a formula does, unless an apostrophe comes first."""
    if cell and FORMULA_START.match(cell) and not PLAIN_NUMBER.fullmatch(cell):
        cell = "'" + cell
    return cell and cell.replace("\0", r"\x00")  # at which pandas would end the cell


def check_csv(path: Path) -> None:
    if path.suffix.lower() != ".csv" or not path.parent.is_dir() or path.is_dir():
        raise UserError(f"--csv needs a .csv file in a folder that exists, not {path}")


def write_csv(path: Path, run: Run, result: Result) -> None:
    # The byte-order mark tells Excel that this is UTF-8.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for problem in result["per_problem"]:
            index, gold = problem["id"], problem["gold"]
            opening = index, as_text(run.problems[index].question), as_text(gold)
            greedy = [(None, problem["greedy"])] if run.has_greedy else []
            for sample, answer in chain(greedy, enumerate(problem["answers"])):
                text, tokens, logprob, finish = run.completions[Request(index, sample)]
                right = None if gold is None else int(answer == gold)
                writer.writerow(
                    [*opening, sample, as_text(answer), right, tokens, logprob, finish, as_text(text)]
                )
