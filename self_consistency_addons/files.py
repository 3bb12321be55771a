"""Problem files of any format, as records: JSON, spreadsheets, Parquet and data sets."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from self_consistency import Layout, Record, UserError, clip, decode, json_lines, parse_json
from self_consistency_addons.extras import require_extra

FORMATS = "This reads JSON Lines, JSON, .csv, .tsv and .parquet"


TOTALS = re.compile(r"(?i)\s*(?:(?:grand )?totals?|sum):?\s*")


def require(record: Record, path: str) -> Any:
    if (value := record.get(path)) is None or (isinstance(value, str) and not value.strip()):
        raise record.error(f"the field {path!r} is missing or empty. The fields are: {field_names(record)}")
    return value


def field_names(record: Record) -> str:
    names = []
    for key, value in record.content.items():
        names += [f"{key}.{inner}" for inner in value] if isinstance(value, dict) else [key]
    return ", ".join(names)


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
    records = list(table_rows(path, lines, start, header, delimiter, answer_field))
    if records and TOTALS.fullmatch(str(records[-1].get(question_field))):
        raise records[-1].error("this looks like a row of totals, not a problem: delete it")
    return records


def table_rows(
    path: Path, lines: list[str], start: int, header: list[str], delimiter: str, answer_field: str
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
            gold = str(record.get(answer_field)).strip()
            if delimiter == ";" and re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", gold):
                raise record.error(f"{gold!r} may be thousands or a decimal: write it unmistakably")
            if "".join(cells).strip():
                yield record
            where = f"{path}, line {start + 2 + rows.line_num}"
    except csv.Error as error:
        raise UserError(f"{where}: its quotation marks do not pair up ({error})") from None


def dataset_records(path: Path, layout: Layout) -> list[Record]:
    """A Parquet file, or a Hugging Face data set by its name or folder."""
    require_extra(f"reading {path} as Parquet or a Hugging Face data set", "datasets", "datasets")
    from datasets import load_dataset

    try:
        if path.is_file():
            splits = load_dataset("parquet", data_files={layout.data_split or "test": str(path)})
        else:
            splits = load_dataset(str(path), layout.data_config)
    except Exception as error:  # the hub, datasets and Arrow each raise their own kinds
        cause = " ".join(str(error.__cause__ or error).split())
        raise UserError(f"cannot load {path} as a data set (check --data-config): {cause}") from error
    split = layout.data_split or ("test" if len(splits) > 1 else next(iter(splits)))
    if split not in splits:
        raise UserError(f"{path} has no split {split!r}: set --data-split to one of {', '.join(splits)}")
    return [Record(f"{path}, record {number}", row) for number, row in enumerate(splits[split], 1)]


def read_records(path: Path, layout: Layout) -> list[Record]:
    suffix = path.suffix.lower()
    question_field = (layout.question_field or "question").split(",")[0].strip()
    is_hub_name = not path.exists() and suffix not in (".json", ".jsonl", ".csv", ".tsv", ".parquet")
    if path.is_dir() or is_hub_name or (suffix == ".parquet" and path.exists()):
        records = dataset_records(path, layout)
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
