"""Plain pools: completions that another tool made."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from self_consistency import (
    FORMAT,
    MAX_POOL,
    Completion,
    Layout,
    Plan,
    Problem,
    Record,
    Request,
    Run,
    UserError,
    counted,
    read_cache,
    read_completion,
    tell,
)
from self_consistency_addons.files import read_records
from self_consistency_addons.problems import read_problems
from self_consistency_addons.records import field_names, from_cell, require


def listed_samples(record: Record, paths: str) -> list[object] | None:
    """A record's completions, or None if it holds just one, which is in no list."""
    items = [record.get(path) for path in paths.split(",")]
    for path, item in zip(paths.split(","), items, strict=True):
        if item is None and path.strip().casefold() not in field_names(record).casefold().split(", "):
            require(record, path)
    if len(items) == 1 and not isinstance(items := from_cell(items[0], record), list):
        return None
    while len(items) == 1 and isinstance(items[0], list):  # lm-evaluation-harness nests its list
        items = items[0]
    return items


def read_samples(record: Record, items: Sequence[object]) -> list[Completion]:
    finishes = from_cell(record.get("finish_reason") or record.get("finish"), record)
    if not isinstance(finishes, list):
        finishes = [finishes] * len(items)
    if len(finishes) != len(items):
        raise record.error("it must have one finish reason for each completion")
    return [read_item(record, item, finish) for item, finish in zip(items, finishes, strict=True)]


def read_item(record: Record, item: object, finish: object = None) -> Completion:
    """A null text, as a failed request leaves, abstains."""
    if isinstance(item, str) and finish is None:
        return Completion(item, finish=None)
    content = {"finish_reason": finish} | (item if isinstance(item, dict) else {"text": item})
    if "text" in content and (content["text"] is None or content["text"] != content["text"]):  # or NaN
        content["text"] = ""
    return read_completion(Record(record.where, content))


class Entry(NamedTuple):
    """One record of a pool."""

    problem: Problem
    record: Record
    samples: list[Completion]
    is_list: bool


def by_problem(path: Path, entries: Sequence[Entry]) -> list[list[Entry]]:
    """The records of each problem. A file may have a row for each sample, or repeat its problems."""
    groups: dict[tuple[Problem, str], list[Entry]] = {}
    for entry in entries:
        groups.setdefault((entry.problem, str(entry.record.get("doc_id"))), []).append(entry)
    all_repeat = len(groups) > 1 and all(len(group) > 1 for group in groups.values())
    is_log = entries[0].record.get("doc_id") is not None
    if not (all_repeat or is_log or not any(entry.is_list for entry in entries)):
        if repeats := len(entries) - len(groups):
            tell(f"warning: {path} repeats a question in {counted(repeats, 'row')}; each counts as a problem")
        return [[entry] for entry in entries]
    for group in groups.values():
        # lm-evaluation-harness writes every problem, with the same samples, once for each filter.
        first = group[0]
        is_whole_pool = first.is_list and (is_log or len(first.samples) > 1)
        if is_whole_pool and all(entry.samples == first.samples for entry in group):
            del group[1:]
    return list(groups.values())


def read_pool(path: Path, records: Sequence[Record], layout: Layout) -> Run:
    problems, answer_type = read_problems(records, layout)
    entries = []
    for problem, record in zip(problems, records, strict=True):
        listed = listed_samples(record, layout.completions_field)
        items = [record.get(layout.completions_field)] if listed is None else listed
        is_list = listed is not None
        entries.append(Entry(problem, record, read_samples(record, items), is_list))
    run = Run(str(path), answer_type, data=path.name)
    run.has_greedy = any(record.get("greedy") is not None for record in records)
    sizes = []
    for index, group in enumerate(by_problem(path, entries)):
        record, samples = group[0].record, [sample for entry in group for sample in entry.samples]
        if len(samples) > MAX_POOL:
            raise record.error(f"a problem may have at most {MAX_POOL:,} completions")
        run.problems.append(group[0].problem)
        sizes += [len(samples)] if samples else []
        for sample, completion in enumerate(samples):
            run.add(Request(index, sample), completion)
        if run.has_greedy:
            if "greedy" not in map(str.casefold, record.content):
                raise record.error("'greedy' is missing here, though other lines have it")
            run.add(Request(index, None), read_item(record, record.get("greedy")))
    if not any(completion.text for completion in run.completions.values()) or not sizes:
        raise UserError(f"{path} has no completions")
    # The usual size, so that one short pool cannot shorten the rest.
    run.plans = [Plan(size) for size in sorted(statistics.multimode(sizes))]
    return run


def run_from_records(path: Path, records: Sequence[Record], layout: Layout) -> Run:
    if records[0].get("format") == FORMAT:  # a cache that was saved again, as UTF-16 or as one array
        return read_cache(str(path), records)
    return read_pool(path, records, layout)


def load_pool(path: Path, layout: Layout) -> Run:
    return run_from_records(path, read_records(path, layout), layout)
