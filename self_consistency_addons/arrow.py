"""Parquet files and Hugging Face data sets, which are both Arrow tables."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from self_consistency import Layout, Record, UserError
from self_consistency_addons.extras import require_extra


def as_typed(value: Any, kind: Any) -> Any:
    """A float32 of 99.95 would otherwise become 99.94999694824219."""
    from pyarrow import types

    if isinstance(value, float) and kind.bit_width < 64:
        return float(str(np.dtype(f"float{kind.bit_width}").type(value)))
    if isinstance(value, dict) and types.is_struct(kind):
        return {name: as_typed(inner, kind.field(name).type) for name, inner in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [as_typed(item, kind.value_type) for item in value]
    return value


def table_to_records(path: Path, table: Any) -> list[Record]:
    kinds = dict(zip(table.schema.names, table.schema.types, strict=True))
    return [
        Record(
            f"{path}, record {number}", {name: as_typed(value, kinds[name]) for name, value in row.items()}
        )
        for number, row in enumerate(table.to_pylist(), 1)
    ]


def parquet_records(path: Path) -> list[Record]:
    require_extra(f"reading {path}", "pyarrow", "parquet")
    from pyarrow import ArrowException, parquet

    with path.open("rb") as file:
        try:
            return table_to_records(path, parquet.ParquetFile(file).read())
        except (ArrowException, OSError) as error:
            raise UserError(f"cannot load {path} as Parquet: {error}") from None


def load_folder(folder: Path, configuration: str | None) -> Any:
    import datasets

    if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():  # from `save_to_disk`
        saved = datasets.load_from_disk(str(folder), keep_in_memory=True)
        return saved if isinstance(saved, dict) else {"test": saved}
    if re.search(r"[\[*?]", str(folder.resolve())):
        raise ValueError("`datasets` takes [, * and ? in a path for a pattern, so rename the folder")
    counting, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, False
    try:
        with tempfile.TemporaryDirectory() as scratch:  # the usual cache can keep a replaced file's rows
            return datasets.load_dataset(str(folder), configuration, cache_dir=scratch, keep_in_memory=True)
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counting


def dataset_records(path: Path, layout: Layout) -> list[Record]:
    require_extra(f"reading {path} as a Hugging Face data set", "datasets", "datasets")
    from datasets import load_dataset

    try:
        splits = (
            load_folder(path, layout.data_config)
            if path.is_dir()
            else load_dataset(str(path), layout.data_config)
        )
    except Exception as error:  # the hub, datasets and Arrow each raise their own kinds
        cause = " ".join(str(error.__cause__ or error).split())
        raise UserError(f"cannot load {path} as a data set (check --data-config): {cause}") from error
    split = layout.data_split or ("test" if len(splits) > 1 else next(iter(splits)))
    if split not in splits:
        raise UserError(f"{path} has no split {split!r}: set --data-split to one of {', '.join(splits)}")
    return table_to_records(path, splits[split].with_format("arrow")[:])
