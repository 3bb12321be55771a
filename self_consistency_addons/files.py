"""A problem file of any format, as records. JSON and spreadsheets are read here."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from self_consistency import Layout, Record, UserError, clip, decode, json_lines, parse_json
from self_consistency_addons.arrow import dataset_records, parquet_records
from self_consistency_addons.golds import check_marks_are_clear

FORMATS = "This reads JSON Lines, JSON, .csv, .tsv and .parquet"


TOTALS = re.compile(r"(?i)\s*(?:(?:grand )?totals?|sum):?\s*")


def json_records(path: Path, text: str, question_field: str) -> list[Record]:
    """The objects of JSON Lines, of a JSON array, or of the one array that an object holds."""
    first_line = text.lstrip().partition("\n")[0].rstrip()
    line_is_object = first_line.startswith("{") and first_line.endswith("}")
    if not first_line or (line_is_object and first_line != text.strip()):
        return json_lines(path, text)
    whole = parse_json(text, path)
    if isinstance(whole, dict) and Record("", whole).get(question_field) is None:
        arrays = [value for value in whole.values() if isinstance(value, list) and value]
        arrays = [array for array in arrays if isinstance(array[0], dict)]
        whole = arrays[0] if len(arrays) == 1 else whole
    if not isinstance(whole, list):
        return [Record(f"{path}, line 1", whole)]
    return [Record(f"{path}, record {number}", value) for number, value in enumerate(whole, 1)]


def find_header(lines: list[str], question_field: str) -> tuple[int, list[str], str] | None:
    """The first row that has the question's column: its index, its cells and its delimiter."""
    for start, line in enumerate(lines[:100]):
        for delimiter in ",;\t|":
            header = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
            if question_field.casefold() in map(str.casefold, header):
                return start, header, delimiter
    return None


def table_records(path: Path, text: str, question_field: str, answer_field: str) -> list[Record]:
    """The rows of a spreadsheet, below its header."""
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text).readlines()
    if not (found := find_header(lines, question_field)):
        opening = clip(text.strip().partition("\n")[0], 200)
        raise UserError(f"{path} has no column {question_field!r}: set --question-field. It opens: {opening}")
    start, header, delimiter = found
    records = list(table_rows(path, lines, start, header, delimiter))
    check_marks_are_clear(records, answer_field, delimiter)
    if records and TOTALS.fullmatch(str(records[-1].get(question_field))):
        raise records[-1].error("this looks like a row of totals, not a problem: delete it")
    return records


def table_rows(
    path: Path, lines: list[str], start: int, header: list[str], delimiter: str
) -> Iterator[Record]:
    if twice := [name for name, times in Counter(map(str.casefold, header)).items() if name and times > 1]:
        raise UserError(f"{path}, line {start + 1}: two columns are named {twice[0]!r}")
    rows = csv.reader(lines[start + 1 :], delimiter=delimiter, strict=True, skipinitialspace=True)
    where = f"{path}, line {start + 2}"
    try:
        for cells in rows:
            record = Record(where, {name: cell for name, cell in zip(header, cells, strict=False) if name})
            if "".join(cells[len(header) :]).strip():
                raise record.error(f"it has more cells than the header: quote any text with {delimiter!r}")
            if "".join(cells).strip():
                yield record
            where = f"{path}, line {start + 2 + rows.line_num}"
    except csv.Error as error:
        raise UserError(f"{where}: its quotation marks do not pair up ({error})") from None


def read_records(path: Path, layout: Layout) -> list[Record]:
    suffix = path.suffix.lower()
    question_field = (layout.question_field or "question").split(",")[0].strip()
    is_hub_name = not path.exists() and suffix not in (".json", ".jsonl", ".csv", ".tsv", ".parquet")
    if path.is_dir() or is_hub_name:
        records = dataset_records(path, layout)
    elif suffix == ".parquet":
        records = parquet_records(path)
    elif suffix in (".csv", ".tsv"):
        records = table_records(path, decode(path, path.read_bytes()), question_field, layout.answer_field)
    else:
        try:
            records = json_records(path, decode(path, path.read_bytes()), question_field)
        except UserError as error:
            raise UserError(f"{error}. {FORMATS}") from None
    for record in records:
        if not isinstance(record.content, dict):
            raise record.error("expected a JSON object")
    if not records:
        raise UserError(f"{path} is empty: it holds no problems")
    return records
