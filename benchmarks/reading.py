"""Show which replies a git revision and the working tree read differently.

uv run benchmarks/reading.py REVISION POOL... [--show "made wrong"]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import self_consistency as sc

ROOT = Path(__file__).parents[1]
CHANGES = ("made right", "made wrong", "made to abstain", "wrong either way")


class Reading(NamedTuple):
    request: sc.Request
    answer: str | None
    gold: str | None

    @property
    def is_right(self) -> bool:
        return self.answer is not None and self.answer == self.gold


def readings(tree: Path, pool: Path) -> Iterator[Reading]:
    """Through `analyze --json`, whose keys every revision has."""
    command = [sys.executable, tree / "self_consistency.py", "analyze", pool, "--json", "--trials", "1"]
    for problem in json.loads(subprocess.check_output(list(map(str, command))))["per_problem"]:
        for sample, answer in enumerate(problem["answers"]):
            yield Reading(sc.Request(problem["id"], sample), answer, problem["gold"])


def change(before: Reading, after: Reading) -> str | None:
    if before.answer == after.answer or (before.is_right and after.is_right):
        return None
    if after.is_right:
        return "made right"
    if after.answer is None:
        return "made to abstain"
    return "made wrong" if before.is_right or before.answer is None else "wrong either way"


def compare(old_tree: Path, pool: Path, args: argparse.Namespace) -> list[object]:
    run, counts = sc.load(pool), Counter[str | None]()
    for before, after in zip(readings(old_tree, pool), readings(ROOT, pool), strict=True):
        kind = change(before, after)
        counts.update([kind, "replies", "before" * before.is_right, "after" * after.is_right])
        if kind in args.show and counts[kind] <= args.most:
            problem, sample = after.request
            ending = run.completions[after.request].text.rstrip()[-args.characters :]
            verdict = f"{before.answer} to {after.answer}, gold {after.gold}"
            print(sc.printable(f"{pool.stem} {problem}/{sample}, {kind}: {verdict}\n    {ending!r}"))
    return [
        sc.literal(pool.stem),
        *(f"{counts[name]:,}" for name in ("replies", "before", "after", *CHANGES)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("revision")
    parser.add_argument("pools", type=Path, nargs="+", help="plain pools or caches, with gold answers")
    parser.add_argument("--show", nargs="*", choices=CHANGES, default=CHANGES, help="the changes to print")
    parser.add_argument("--most", type=int, default=10, help="replies printed for each pool and change")
    parser.add_argument("--characters", type=int, default=200, help="of the end of each")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as old_tree:
        archive = subprocess.check_output(["git", "archive", args.revision], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old_tree], input=archive, check=True)
        rows = [compare(Path(old_tree), pool, args) for pool in args.pools]
    header = ["Pool", "Replies", "Right before", "Right now", *map(str.capitalize, CHANGES)]
    print(sc.table(header, rows))


if __name__ == "__main__":
    main()
