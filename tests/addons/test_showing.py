"""`show`."""

from samples import path

ESCAPE = "\x1b]0;title\x07\x9b2J\u202e"


def test_show_groups_completions_under_their_answers(cli, jsonl):
    samples = ["One.\n#### 1", "Two.\n#### 2", path("Three", 3, finish="length"), "Four.\n#### 2"]
    file = jsonl([{"question": "How many?", "answer": 1, "completions": samples}])
    text = cli("show", file, 0).out
    parts = [
        "How many?",
        "Gold answer: 1",
        "2 " + "█" * 4 + " 2",
        "## 2: 2 of 4",
        "Two.",
        "Four.",
        "## 1:",
        "CUT OFF",
    ]
    assert [text.index(part) for part in parts] == sorted(text.index(part) for part in parts)
    assert "problems 0 to 0" in cli("show", file, 1).error


def test_model_text_stays_text(cli, jsonl):
    file = jsonl([{"question": ESCAPE, "completions": [f"#### <b>|{ESCAPE}x"]}], f"{ESCAPE}.jsonl")
    for args in (["show", file, 0], ["analyze", file], ["analyze", file, "--json"], ["show", file, 9]):
        _, out, err = cli(*args, "--answer-type", "text")
        assert (out + err).replace("\n", "").isprintable()
    assert r"b>\|" in cli("analyze", file, "--answer-type", "text").out
