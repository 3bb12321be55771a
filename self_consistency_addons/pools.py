"""Plain pools: completions that another tool made."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path

from self_consistency import (
    FORMAT,
    MAX_POOL,
    Completion,
    Layout,
    Plan,
    Record,
    Request,
    Run,
    UserError,
    read_cache,
    read_completion,
)
from self_consistency_addons.files import read_records, require
from self_consistency_addons.problems import read_problems


def read_samples(record: Record, paths: str) -> list[Completion]:
    items = [require(record, path) for path in paths.split(",")]
    while len(items) == 1 and isinstance(items[0], list):  # lm-evaluation-harness nests its list
        items = items[0]
    if len(items) > MAX_POOL:
        raise record.error(f"{paths!r} must be a list of at most {MAX_POOL:,}")
    finishes = record.get("finish_reason") or record.get("finish")
    if not isinstance(finishes, list):
        finishes = [finishes] * len(items)
    if len(finishes) != len(items):
        raise record.error("it must have one finish reason for each completion")
    return [read_item(record, item, finish) for item, finish in zip(items, finishes, strict=True)]


def read_item(record: Record, item: object, finish: object = None) -> Completion:
    if isinstance(item, str) and finish is None:
        return Completion(item, finish=None)
    content = item if isinstance(item, dict) else {"text": item}
    return read_completion(Record(record.where, {"finish_reason": finish} | content))


def read_pool(path: Path, records: Sequence[Record], layout: Layout) -> Run:
    if "doc_id" in records[0].content:  # lm-evaluation-harness writes every problem once for each filter
        records = [record for record in records if record.get("filter") == records[0].get("filter")]
    problems, answer_type = read_problems(records, layout)
    run = Run(str(path), answer_type, problems, data=path.name)
    run.has_greedy = any(record.get("greedy") is not None for record in records)
    sizes = []
    for problem, record in enumerate(records):
        samples = read_samples(record, layout.completions_field)
        if samples:
            sizes.append(len(samples))
        for sample, completion in enumerate(samples):
            run.add(Request(problem, sample), completion)
        if run.has_greedy:
            if record.get("greedy") is None:
                raise record.error("'greedy' is missing here, though other lines have it")
            run.add(Request(problem, None), read_item(record, record.get("greedy")))
    if not sizes:
        raise UserError(f"{path} has no completions")
    # The usual size, so that one short pool cannot shorten the rest.
    run.plans = [Plan(size) for size in sorted(statistics.multimode(sizes))]
    return run


def load_pool(path: Path, layout: Layout) -> Run:
    records = read_records(path, layout)
    if records[0].get("format") == FORMAT:  # a cache that was saved again, as UTF-16 or as one array
        return read_cache(str(path), records)
    return read_pool(path, records, layout)
