"""Files as people save them, and as other tools write them."""

import json
import os
import sys
from pathlib import Path

import pytest

import self_consistency as sc

ROWS = [{"question": '卵は\u2028"いくつ",\nかな;', "answer": "18"}, {"question": "몇 개?", "answer": "3"}]
PROBLEMS = [(row["question"], row["answer"]) for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SHEET = 'question{0}answer\n"卵は\u2028""いくつ"",\nかな;"{0}18\n몇 개?{0}3\n'
CSV = SHEET.format(",")


def read(name, content, **layout):
    if not isinstance(content, str | bytes):
        content = json.dumps(content, indent=1)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return sc.load_problems(Path(name), sc.Layout(**layout))[0]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.json", LINES),
        ("a.jsonl", LINES.rstrip()),
        ("a.jsonl", LINES.encode("utf-8-sig")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.txt", LINES.replace("\n", "\r\n\r\n")),
        ("a.jsonl", LINES.replace("question", "Question").replace("answer", "ANSWER")),
        ("a.json", ROWS),
        ("a.json", {"name": "set", "tags": ["a"], "examples": ROWS}),
        ("a.json", json.dumps({"examples": ROWS})),
        ("a.csv", CSV),
        ("a.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", "sep=;\n" + SHEET.format(";")),
        ("a.csv", "Our questions, 2027\n,\n" + CSV.replace("18\n", "18\n,\n\n") + ",\n"),
        ("a.csv", CSV.replace("question,answer", '"Question", Answer ,')),
        ("a.tsv", SHEET.format("\t").encode("utf-16")),
    ],
)
def test_files_as_people_save_them(name, content):
    assert read(name, content) == PROBLEMS


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", LINES + '\n{"text": "q", "answer": 1}', r"line 4: .*'question'.*: text, answer"),
        ("a.json", ROWS + [{"question": "q"}], r"record 3: .*'answer'.*: question"),
        ("a.json", {"examples": ROWS + [{"answer": 1}]}, r"record 3: .*'question'"),
        ("a.json", [{"question": "q", "answerKey": "A"}], "'answer'.*answerKey"),
        ("a.jsonl", LINES + '{"question": "q"\n' + LINES, "line 3: .*not valid JSON"),
        ("a.json", '[\n{"question": "q"},\n]', "line 3: .*not valid JSON"),
        ("a.jsonl", LINES + "5", "line 3: expected a JSON object"),
        ("a.json", "[" * 10**5, "not valid JSON"),
        ("a.jsonl", LINES.encode() + b'{"question": "\x93"}', "line 3: .*UTF-8"),
        ("a.txt", CSV, r"line 1: .*\.csv"),
        ("a.jsonl", "", "is empty"),
        ("a.json", "[]", "no problems"),
        ("a.csv", "question,answer\n", "no problems"),
        ("a.csv", "problem,answer\nq,1\n", "--question-field.*problem,answer"),
        ("a.csv", CSV + "one, two,3\n", "line 5: it has more cells"),
        ("a.csv", CSV + '"one,3\nq,4\n', "line 5: its quotation marks"),
        ("a.csv", CSV + "q,\n", "line 5: the field 'answer' is missing"),
        ("a.csv", "question;answer\nq;1.234\n", "line 2: '1.234' may be thousands or a decimal"),
        ("a.tsv", "question\tanswer\nq\t1,125\n", "line 2: '1,125' may be thousands or a decimal"),
        ("a.csv", CSV + "Total,12\n", "line 5: this looks like a row of totals"),
        ("a.csv", "question,answer,Answer\nq,1,2\n", "two columns"),
        ("a.parquet", b"PAR1\x15\x04", "cannot load a.parquet"),
    ],
)
def test_bad_files_are_named_with_their_line(name, content, message):
    with pytest.raises(sc.UserError, match=message):
        read(name, content)


def test_a_spreadsheet_can_hold_options_or_completions(cli):
    sheet = "question;A;B;answer\nSky?;red;blue;1\n"
    assert read("a.csv", sheet, choices_field="A,B", answer_index=0) == [("Sky?\n(A) red\n(B) blue", "B")]
    Path("pool.csv").write_text("question;answer;one;two\nHalf of 5?;2,5;#### 2.5;#### 3\n")
    result = cli("analyze", "pool.csv", "--completions-field", "one,two", "--json").json
    assert result["majority"]["1"]["accuracy"] == 0.5


@pytest.fixture
def data_set(monkeypatch, tmp_path):
    """A folder laid out as on the hub, with two configurations."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    counted = []
    monkeypatch.setattr(datasets.load, "get_session", lambda: counted.append(1))
    parts = {"main/train": ROWS[:1], "main/test": ROWS, "other/dev": ROWS[1:]}
    for name, rows in parts.items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        datasets.Dataset.from_list(rows).to_parquet(f"set/{name}.parquet")
    configs = [{"config_name": name, "data_dir": name} for name in ("main", "other")]
    Path("set/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    yield lambda name="set", **layout: sc.load_problems(Path(name), sc.Layout(**layout))[0]
    assert not counted  # a local load is reported to no one


def test_parquet_and_data_sets(data_set, cli, run_args):
    assert data_set("set/main/test.parquet") == data_set(data_config="main") == PROBLEMS
    assert data_set(data_config="main", data_split="train") == PROBLEMS[:1]
    assert data_set(data_config="other") == PROBLEMS[1:]
    run = [*run_args, "--data", "set"]
    assert "--data-config" in cli(*run).error
    assert "train, test" in cli(*run, "--data-config", "main", "--data-split", "dev").error
    assert cli(*run, "--data-config", "main", "--json").json["data"] == "set main"


def test_without_the_extra_it_says_what_to_install(cli, run_args, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert "pip install datasets" in cli(*run_args, "--data", "openai/gsm8k").error


def test_a_parquet_file_is_read_as_it_is_now():
    import pyarrow as pa
    from pyarrow import parquet

    for name, gold in (("set 1.parquet", 1), ("set [1].parquet", 2), ("set [1].parquet", 99.95)):
        parquet.write_table(pa.table({"question": ["q"], "answer": pa.array([gold], pa.float32())}), name)
        os.utime(name, (1, 1))
        assert sc.load_problems(Path(name))[0] == [("q", str(gold))]


def test_folders_with_brackets_and_from_save_to_disk(data_set):
    import datasets

    rows = datasets.Dataset.from_list(ROWS)
    rows.save_to_disk("one")
    datasets.DatasetDict(train=rows.select([0]), test=rows).save_to_disk("both")
    Path("set").rename("set [1]")
    assert data_set("one") == data_set("both") == PROBLEMS
    with pytest.raises(sc.UserError, match="rename the folder"):
        data_set("set [1]", data_config="main")
