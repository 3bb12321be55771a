import json
from pathlib import Path

import pytest

import self_consistency as sc

ROWS = [{"question": "卵は\u2028いくつ?", "answer": "18"}, {"question": "몇 개?", "answer": "3"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(content, name="data.json", **layout):
    if not isinstance(content, str | bytes):
        content = json.dumps(content, indent=1)
    data = content.encode() if isinstance(content, str) else content
    layout = sc.Layout(**layout)
    return sc.read_problems(sc.read_records(Path(name), data, layout.question_field), layout)


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.rstrip(),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n\r\n"),
        LINES.replace("question", "Question").replace("answer", "ANSWER"),
        ROWS,
        {"name": "set", "tags": ["a"], "examples": ROWS},
    ],
)
def test_files_as_people_save_them(content):
    assert read(content) == ([(row["question"], row["answer"]) for row in ROWS], "number")


@pytest.mark.parametrize(
    "gold, expected",
    [
        ("2 + 3 = <<2+3=5>>5\n#### 1,005", ("1005", "number")),
        (51.0, ("51", "number")),
        (0, ("0", "number")),
        (1e-5, ("0.00001", "number")),
        ([39.0], ("39", "number")),
        (False, ("no", "yesno")),
        ("Yes", ("yes", "yesno")),
        ("(c)", ("C", "choice")),
        ("Yajo", ("yajo", "text")),
    ],
)
def test_gold_answers(gold, expected):
    [problem], answer_type = read([{"question": "q", "answer": gold}])
    assert (problem.gold, answer_type) == expected


@pytest.mark.parametrize(
    "choices, gold",
    [
        (["red", "blue"], "B"),
        (["red", "blue"], "blue"),
        (["A)red", "B)blue"], "b"),
        ([{"label": "1", "text": "red"}, {"label": "2", "text": "blue"}], "2"),
        ({"label": ["A", "B"], "text": ["red", "blue"]}, "B"),
        ({"x": "red", "y": "blue"}, "y"),
    ],
)
def test_the_model_sees_the_options_under_letters(choices, gold):
    row = {"q": {"body": "Look up.", "stem": "Sky?", "choices": choices}, "key": gold}
    fields = {"question_field": "q.body,q.stem", "choices_field": "q.choices", "answer_field": "key"}
    assert read(json.dumps(row), **fields) == ([("Look up. Sky?\n(A) red\n(B) blue", "B")], "choice")


def test_a_few_words_that_look_like_another_type_stay_text():
    rows = [{"question": "q", "answer": gold} for gold in ("yes", "yajo", "aank")]
    assert read(rows)[1] == "text"


def test_data_may_have_no_gold_answers():
    assert read([{"question": "1 + 1?", "id": 4}]) == ([("1 + 1?", None)], "number")


@pytest.mark.parametrize(
    "content, message",
    [
        (LINES + '\n{"text": "q", "answer": 1}', r"line 4: .*'question'.*: text, answer"),
        (ROWS + [{"question": "q"}], r"line 10: .*'answer'.*: question"),
        ({"examples": ROWS + [{"answer": 1}]}, r"line 11: .*'question'"),
        ([{"question": "q", "answerKey": "A"}], "'answer'.*answerKey"),
        (LINES + '{"question": "q", "answer": "n/a"}', "line 3: cannot read the gold answer 'n/a'"),
        (LINES + '{"question": "q", "answer": [1, 2]}', "line 3: cannot read"),
        (LINES + '{"question": "q", "answer": NaN}', "line 3: cannot read"),
        ([{"question": "q", "choices": ["1", "2"], "answer": 1}], "label or text"),
        ([{"question": {"stem": "q"}, "answer": 1}], "holds stem: set --question-field"),
        (LINES + '{"question": "q"\n' + LINES, "line 3: .*not valid JSON"),
        (LINES + "5", "line 3: expected a JSON object"),
        ("[" * 10**5, "not valid JSON"),
        (LINES.encode() + b'{"question": "\x93"}', "line 3: .*UTF-8"),
        ("question,answer\nq,1\n", "CSV"),
        (b"PAR1\x15\x04", "Parquet"),
        ("", "is empty"),
        ("[]", "no problems"),
    ],
)
def test_bad_files_are_named_with_their_line(content, message):
    with pytest.raises(sc.UserError, match=message):
        read(content)


def test_an_overlong_line_is_refused(monkeypatch):
    monkeypatch.setattr(sc, "MAX_LINE", 20)
    with pytest.raises(sc.UserError, match="more than 20 characters"):
        read(LINES)


def test_only_the_question_is_special_in_a_prompt_file(cli, run_args, server, jsonl):
    Path("prompt.txt").write_bytes("Use \\boxed{} {0}.\r\n{question}\r\nA:\r\n".encode("utf-16"))
    data = jsonl([{"question": "{question} {x}?", "answer": 1}])
    assert cli(*run_args, "--prompt", "prompt.txt", "--data", data).status == 0
    assert server.bodies[0]["messages"][0]["content"] == "Use \\boxed{} {0}.\n{question} {x}?\nA:"


def test_bad_input_stops_before_any_request(cli, run_args, server, jsonl):
    Path("prompt.txt").write_text("No slot")
    assert "{question}" in cli(*run_args, "--prompt", "prompt.txt").error
    assert "--choices-field" in cli(*run_args, "--data", jsonl([{"question": "q", "answer": "B"}])).error
    assert "nowhere.jsonl" in cli(*run_args, "--data", "nowhere.jsonl").error
    assert not server.requests and not Path("cache.jsonl").exists()
