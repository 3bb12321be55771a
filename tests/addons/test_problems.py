"""Questions, gold answers and prompts, as `run` puts them to a model."""

from pathlib import Path

import pytest
from samples import released_cache

import self_consistency as sc


@pytest.fixture
def read(jsonl):
    return lambda rows, **layout: sc.load_problems(jsonl(rows), sc.Layout(**layout))


@pytest.mark.parametrize(
    "gold, expected",
    [
        ("2 + 3 = <<2+3=5>>5\n#### 1,005", ("1005", "number")),
        (51.0, ("51", "number")),
        (0, ("0", "number")),
        (1e-5, ("0.00001", "number")),
        ([39.0], ("39", "number")),
        ("025", ("25", "number")),
        ("1.2345E+03", ("1234.5", "number")),
        ("1\xa0234,5", ("1234.5", "number")),
        ("2,5", ("2.5", "number")),
        ("9 pears", ("9", "number")),
        ("9 (apples)", ("9", "number")),
        ("$9.50 per hour", ("9.5", "number")),
        ("9個", ("9", "number")),
        (r"4 + 5 makes $\boxed{9}$.", ("9", "number")),
        ("4 + 5 makes 9. The answer is 9.", ("9", "number")),
        ("4 + 5 = 9\n答えは９個です。", ("9", "number")),
        (r"\frac{1}{2}", ("0.5", "number")),
        (False, ("no", "yesno")),
        ("Yes", ("yes", "yesno")),
        ("It is odd. The answer is no.", ("no", "yesno")),
        ("(b)", ("B", "choice")),
        ("Yajo", ("yajo", "text")),
        ("# 18", ("18", "number")),
        ("12 square feet", ("12", "number")),
        ("H2O", ("h2o", "text")),
        ("05/01/2021", ("05/01/2021", "text")),
        (r"Thus $\boxed{2\sqrt{3}}$.", (r"2\sqrt{3}", "math")),
    ],
)
def test_gold_answers(read, gold, expected):
    [problem], answer_type = read([{"question": "q (A) (B)", "answer": gold}])
    assert (problem.gold, answer_type) == expected


@pytest.mark.parametrize(
    "choices, gold, first",
    [
        (["red", "blue"], "B", None),
        (["red", "blue"], "blue", None),
        (["A)red", "B)blue"], "b", None),
        ([{"label": "1", "text": "red"}, {"label": "2", "text": "blue"}], "2", None),
        ({"label": ["A", "B"], "text": ["red", "blue"]}, "B", None),
        ({"x": "red", "y": "blue"}, "y", None),
        (["red", "blue"], 1, 0),
        (["red", "blue"], "2", 1),
    ],
)
def test_the_model_sees_the_options_under_letters(read, choices, gold, first):
    row = {"q": {"body": "Look up.", "stem": "Sky?", "choices": choices}, "key": gold}
    fields = {"question_field": "q.body,q.stem", "choices_field": "q.choices", "answer_field": "key"}
    expected = ([("Look up. Sky?\n(A) red\n(B) blue", "B")], "choice")
    assert read([row], **fields, answer_index=first) == expected


@pytest.mark.parametrize(
    "gold",
    [
        "She has 9 pears.",
        "(7)",
        "7-",
        "3 pm",
        "44 BC",
        "1 in 4",
        "4 July",
        "30 degrees north",
        "2 thirds",
        "~18",
        "3 Musketeers",
    ],
)
def test_gold_answers_that_hold_a_number_never_silently_become_text(read, gold):
    with pytest.raises(sc.UserError, match="--answer-type"):
        read([{"question": "q", "answer": gold}])


def test_a_few_words_that_look_like_another_type_stay_text(read):
    rows = [{"question": "q", "answer": gold} for gold in ("yes", "yajo", "aank", "3 Musketeers")]
    assert read(rows)[1] == "text"


@pytest.mark.parametrize(
    "row, flags, message",
    [
        ({"answer": "n/a"}, [], "line 3: cannot read the gold answer 'n/a'"),
        ({"answer": [1, 2]}, [], "line 3: cannot read"),
        ({"answer": float("nan")}, [], "line 3: cannot read"),
        (
            {"answer": "4-Mar"},
            ["--answer-type", "number"],
            "line 3: the gold answer '4-Mar' looks like a fraction",
        ),
        ({"answer": "and so on " * 30}, ["--answer-type", "text"], "line 3: cannot read"),
        ({"answer": None, "key": 1}, [], "line 3: the field 'answer' is missing"),
        ({"question": {"stem": "q"}}, [], "holds stem: set --question-field"),
        ({"Body": "Once upon a time"}, [], "--question-field Body,question"),
        ({"context": "Once upon a time"}, [], "--question-field context,question"),
        ({"options": ["x", "y"]}, [], "--choices-field"),
        ({"A": "x", "B": "y"}, [], "--choices-field"),
        ({}, ["--answer-index", 0], "--answer-index needs the options"),
    ],
)
def test_a_bad_problem_stops_the_run_before_any_request(cli, run_args, server, jsonl, row, flags, message):
    good = {"question": "q", "answer": 1}
    assert message in cli(*run_args, "--data", jsonl([good, good, good | row]), *flags).error
    assert not server.requests and not Path("cache.jsonl").exists()


@pytest.mark.parametrize("gold, flags", [(1, []), ("1", []), (3, ["--answer-index", 0])])
def test_a_position_is_never_guessed(cli, run_args, jsonl, gold, flags):
    data = jsonl([{"question": "q", "choices": ["1", "2", "3"], "answer": gold}])
    assert "--answer-index" in cli(*run_args, "--data", data, *flags).error


def test_the_flags_say_what_becomes_of_other_fields(read):
    row = {"Body": "Ann has 2.", "Question": "How many?", "options": ["2", "3"], "Answer": 2}
    [(whole, _)], _ = read([row], question_field="Body,Question", choices_field="")
    [(bare, _)], _ = read([row], question_field="question", choices_field="")
    assert (whole, bare) == ("Ann has 2. How many?", "How many?")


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


def test_a_run_names_its_data_and_shows_its_first_prompt(cli, run_args, server, jsonl):
    data = jsonl([{"question": "How many pears?", "answer": "18 pears"}], "fruit.jsonl")
    _, out, err = cli(*run_args, "--data", data)
    assert "Data: fruit.jsonl, 1 problem. Answer type: number." in err and "    How many pears?" in err
    assert "Data: fruit.jsonl. Answer type: number." in " ".join(out.split())


@pytest.mark.parametrize(
    "gold, stored",
    [
        ({"answer": "5 pears"}, {"ending": "the final answer alone", "type": "text", "answer": "5 pears"}),
        ({}, {"answer": None}),
    ],
)
def test_a_released_cache_keeps_its_samples_when_its_type_is_read_anew(cli, tiny, jsonl, gold, stored):
    file = released_cache(tiny(), **stored)
    data = jsonl([{"question": "What is 2 + 3?"} | gold])
    result = cli("run", "--model", tiny(), "--max-tokens", 8, "--samples", 2, "--data", data, "--json").json
    [problem] = result["per_problem"]
    assert (result["file"], problem["answers"], problem["gold"]) == (
        str(file),
        [None, "5"],
        "5" if gold else None,
    )


def test_a_file_with_no_gold_answers_never_blanks_a_caches(cli, run_args, jsonl):
    cli(*run_args, "--data", jsonl([{"question": "q", "answer": 18}]))
    before = Path("cache.jsonl").read_bytes()
    assert "gold answers" in cli(*run_args, "--data", jsonl([{"question": "q"}])).error
    assert Path("cache.jsonl").read_bytes() == before


def golds(read, *answers, **layout):
    return [
        problem.gold
        for problem in read([{"question": "q", "answer": answer} for answer in answers], **layout)[0]
    ]


def test_a_declared_type_settles_what_the_words_are(read):
    assert golds(read, "3 red Apples", answer_type="number") == ["3"]
    assert golds(read, "3 pm", answer_type="text") == ["3 pm"]


def test_a_column_has_one_decimal_mark(read):
    assert golds(read, "1,125", "2,5", "1.234", 1.5, "1.234,50") == ["1.125", "2.5", "1234", "1.5", "1234.5"]
    assert golds(read, "1,125", "2.5", "1.234", "1,20,000") == ["1125", "2.5", "1.234", "120000"]
    with pytest.raises(sc.UserError, match="'2.5' has a decimal point, and '1,5' a decimal comma"):
        golds(read, "1,5", "2.5")


def test_options_keep_their_case_and_their_names(read):
    rows = [{"question": "q", "choices": ["AA", "Aa", "aa"], "answer": "aa"}]
    rows.append({"question": "r", "choices": ["S. aureus", "H. pylori", "C. difficile"], "answer": "C"})
    first, second = read(rows)[0]
    assert (first.gold, second.gold) == ("C", "C") and second.question.endswith("(C) C. difficile")


def test_a_gold_answer_that_is_one_options_label_and_anothers_text(read):
    blood = [{"question": "q", "choices": ["O", "A", "B", "AB"], "answer": gold} for gold in ("A", "O", "D")]
    assert [problem.gold for problem in read(blood[:2])[0]] == ["B", "A"]
    assert [problem.gold for problem in read(blood[::2])[0]] == ["A", "D"]
    with pytest.raises(sc.UserError, match="just one option"):
        read(blood[:1])


def test_any_letter_that_the_question_lists_is_a_gold_answer(read):
    question = "Which?\n" + "\n".join(f"({letter}) x" for letter in "ABCDEFGHIJKL")
    assert read([{"question": question, "answer": "L"}]) == ([(question, "L")], "choice")


def test_it_says_before_sampling_that_there_are_no_gold_answers(cli, run_args, server, jsonl):
    data = jsonl([{"question": "q", "Expected": 5}])
    assert (
        "The fields are: question, Expected" in cli(*run_args, "--data", data).error and not server.requests
    )
    assert "no gold answers" in cli(*run_args, "--data", data, "--answer-field", "").err
