import json

import pytest
from samples import DATA, assert_parser_never_raises

import self_consistency as sc

CASES = DATA / "extraction-cases.jsonl"


@pytest.mark.parametrize("line", CASES.read_text().splitlines(), ids=lambda x: json.loads(x)["kind"])
def test_kinds_of_ending(line):
    case = json.loads(line)
    assert sc.extract_answer(case["text"], finish=case.get("finish", "stop")) == case["expected"]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("#### 2,400", "2400"),
        ("#### $2400", "2400"),
        ("#### 2400.00", "2400"),
        ("#### 2\u202f400", "2400"),
        ("#### 2.4e3", "2400"),
        ("#### 1,20,000", "120000"),
        ("#### -0.0", "0"),
        ("#### 1/3", "0.333333"),
        ("#### 0.33333333", "0.333333"),
        ("#### 1/30", "0.0333333"),
        ("#### -1.6e-19", "-0.00000000000000000016"),
        ("#### 0.09999999", "0.1"),
        ("#### 1/0", None),
        ("Total: 595\n#### = 595", "595"),
        ('#### Answer: she has 70 coins.\nI used the "####" sign as asked.', "70"),
        ("Answer:" + " " * 30 + "= 7", "7"),
        ("#### " + "9" * 150, "9" * 150),
        ("#### " + "9" * 300, None),
        ("The answer is 3½ cups.", "3.5"),
        (r"\boxed{-\dfrac{1}{4}}", "-0.25"),
        (r"\boxed{2\frac{1}{2}}", "2.5"),
        (r"$\boxed{#### 40,000}$ .", "40000"),
        (r"\boxed{x = 12}", "12"),
        ("The floor is 24 m^2", "24"),
        ("The floor is 24 m².", "24"),
        ("####\n18\n\nThat took 2 steps.", "18"),
        ("#### Step 2: add\nThey have 9.", "9"),
        ("#### 20\nWait, I slipped. The final answer is 22.", "22"),
        ("The answer is 5, since 20 - 5 = 15.", "5"),
        ("The answer is 3 boxes x 4 pens = 12 pens.", "12"),
        ("#### 200 GB / (2 GB/minute)\nIt takes 100 minutes.", None),
        ("#### 3 boxes * $4\nThat is $12.", None),
        ("#### 20 * (1 + 2)\nThat is 60.", None),
        ("#### 60 miles / 1 hour", "60"),
        ("**Final Answer**\n\n18\n\nIt took 2 steps.", "18"),
        ("Final answer: she has 18 eggs.\nIt took 2 steps.", "18"),
        ('{"answer": "She has 18 eggs",\n"steps": 2}', "18"),
        ("<answer>7</answer> in 2 steps", "7"),
        ("The answer is 40, or not.</think>It makes 45.", "45"),
        ("Let me restate.\nQuestion: how many?\nThe answer is 6.", "6"),
        ("The answer is 6.\nQuestion: and 4 * 2?\nThe answer is 8.", "6"),
        ("So 22 are left.\n\nQ: And 4 * 2?\nA: The answer is 8.", "22"),
        ("<think>Hmm.\nQ: is it 3?</think>The answer is 4.", "4"),
    ],
)
def test_numbers(text, expected):
    assert sc.extract_answer(text) == expected


@pytest.mark.parametrize(
    "text, expected",
    [
        ("#### 12\n\nA day costs 2 * $1.25 = $2.50.\n30 * $2.50 = $75.\nSo it is $75 in 30 days.", "75"),
        ("#### 12\n\n360 / 12 = 45\nThat makes 45.", "45"),
        # The stated number stands when the rest only explains, checks or adds to it.
        ("#### 221\n\n1. Price the buns.\n2. Add it all up.", "221"),
        ("#### 75\n\n30 * 2.5 = 75\nTwice as long would cost 75 * 2 = 150.\nThat is 150.", "75"),
        ("#### 75\n\nCheck: 75 / 2.5 = 30.\nThat matches the 30 days.", "75"),
        ("The answer is 75.\nA day costs 2 * 1.25 = 2.5, so he pays 75, or 2.5 a day.", "75"),
        ("30 * 2.5 = 75\n#### 75\n\nA week would be 7 * 2.5 = 17.5.\nSo 17.5.", "75"),
        ("#### 7.25\n\nThe answer is rounded to 2 places.", "7.25"),
        ("4 - 9\n#### -5\n\nAnswer: a loss of $5.", "-5"),
        ("#### 70\n\nFinal answer: she has 70 gold coins and 40 silver ones.", "70"),
    ],
)
def test_a_reply_may_go_on_to_another_answer(text, expected):
    assert sc.extract_answer(text, question="What do 30 days cost?") == expected


@pytest.mark.parametrize(
    "text, expected",
    [
        ("1. Double it: 40.\n2. Add: 20 + 40 = 60.\n3. Write the final number as ####:\n\n####", "60"),
        ("Step 1: 520 - 480 = 40\n\nStep 2: Write it down.\nFinal number: ####", "40"),
        ("**Step 1**\nShe has 40.\n**Step 2**\nThat is all.", "40"),
        ("### 1) Add\nShe has 40.\n### 2) Conclude\nThat is all.", "40"),
        ("To find the answer:\n1. Count the hens.\n2. Add the ducks, which gives 18.", "18"),
        ("1. Count the hens.\n2. Add the ducks.", None),
        # These only look like steps.
        ("18. That is how many she has.", "18"),
        ("1. Count the hens.\n2. Add the ducks.\n#### 18. That is all.", "18"),
        ("1. Count the hens.\n2. Add the ducks.\nFinal answer:\n3.\n", "3"),
        ("Step 1: right.\nStep 2: wrong.\nThe slip is in Step 2.", "2"),
    ],
)
def test_the_number_of_a_step_is_no_answer(text, expected):
    assert sc.extract_answer(text) == expected


def test_cut_off_working_does_not_replace_a_stated_answer():
    assert sc.extract_answer("#### 12\n\n3 * 7 = 21\nThen we", finish="length") == "12"


def test_an_unmarked_answer_is_not_a_number_repeated_from_the_question():
    question = "What does she earn in 3 days?"
    assert sc.extract_answer("She earns $60 in 3 days.", question=question) == "60"
    assert sc.extract_answer("It is 9 - 6 = 3.", question=question) == "3"


@pytest.mark.parametrize(
    "text, expected",
    [
        ("#### 12", None),
        ("#### 3.1", None),
        ("The answer is 15 + 8", None),
        ("The answer is 15 + ", None),
        ("The answer is 12.", "12"),
        ("The final number is 12.\nLet me", "12"),
        ("The answer is 12 since we", "12"),
        (r"So \boxed{12}", "12"),
        (r"So \boxed{12", None),
        ("So 22 are left.\n\nQ: And what is", "22"),
    ],
)
def test_a_cut_off_reply_votes_only_for_a_whole_stated_answer(text, expected):
    assert sc.extract_answer(text, finish="length") == expected


def test_a_prompts_own_label_starts_a_new_question():
    label = sc.question_label(sc.Settings(prompt="問題：1+1\n答え：2\n\n問題：{question}\n答え："))
    assert sc.before_new_question("四つ。\n\n問題：次", label) == "四つ。\n"


@pytest.mark.parametrize("unit", ["7", "{", "#", " ", "1,", r"\boxed{", "answer:", "<think>", "\nQ", "\n1.*"])
def test_a_megabyte_of_one_thing_parses(unit):
    """A quadratic pattern would never finish this."""
    flood = unit * (10**6 // len(unit))
    assert sc.extract_answer(flood + "</think>\n\n#### 5") == "5"
    assert sc.extract_answer(flood) in (None, "1")


@pytest.mark.parametrize("unit", ["7", "=", "=7", "= 7 + ", "7."])
def test_a_megabyte_after_a_stated_answer_parses(unit):
    assert sc.extract_answer("#### 5\n" + unit * (10**6 // len(unit)) + "\nThat took 2 steps.") == "5"


def test_the_parser_never_raises():
    assert_parser_never_raises("number")
