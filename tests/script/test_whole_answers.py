"""A stated answer is read whole or not at all, and thinking never votes."""

import pytest
from samples import assert_is_read_rightly, misreads

import self_consistency as sc

UNREADABLE = {
    "roots and powers": [r"5\sqrt2", r"\sqrt{5}", "3√2", r"1 - \sqrt{2}", "10²", "10⁻³"],
    "symbols": ["2π", r"\frac{\pi}{2}", r"3\pi/4", "3x", "2r", "2 + x", "x^2+1", "n-1", "5-x", "60/x", "5<x"],
    "several numbers": ["3:30", "(3, 4)", "5 or 6", "5-7", "3–4 hours", "5 to 7", "3 out of 4", "2(3)"],
    "two units": ["4 hours 48 minutes", "5 dollars and 20 cents", "3 lb 4 oz", "2h30", "5'3", "2時間30分"],
    "other notations": ["0,125", "1'234", "4分之3", r"0.\overline{3}"],
    "other scales": ["5k", "1.2 bn", "2 Millionen", "5 mil", "3 тысячи", "1兆2000億", "3割", "2千500万"],
    "words": ["unknown", "seven"],
}
THINKING = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("<seed:think>", "</seed:think>"),
    ("<longcat_think>", "</longcat_think>"),
    ("<|think:start|>", "<|think:end|>"),
    ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
]


@pytest.mark.parametrize("case", misreads("number"))
def test_kinds_of_misreading(case):
    assert_is_read_rightly(case)


@pytest.mark.parametrize("frame", ["7 + 1 = 8\n#### {}", r"7 + 1 = 8, so \boxed{{{}}}", "The answer is {}."])
@pytest.mark.parametrize(
    "stated, expected",
    [
        ("3億5000万", "350000000"),
        ("2万5千", "25000"),
        ("1만 2000원", "12000"),
        ("5千米", "5"),
        ("2.5 Million dollars", "2500000"),
        ("3 hundred thousand", "300000"),
        ("٤٢", "42"),
        ("negative 5", "-5"),
        (r"90^\circ", "90"),
        ("12 cm²", "12"),
        ("18 (9 * 2)", "18"),
        ("3 dozen", "36"),
        ("١٢٫٥", "12.5"),
        ("12 cm2", "12"),
        ("5m", "5"),
        ("$5/h", "5"),
        ("5 miles", "5"),
        ("5 milliamps", "5"),
        ("60 in 3 days", "60"),
        ("60 within 3 days", "60"),
        ("- $ 12.50", "-12.5"),
        ("7 100-page books", "7"),
        ("12 boxes of 6 eggs", "12"),
        ("17% of 300 is 0.17 * 300 = 51", "51"),
        *[(stated, None) for kind in UNREADABLE.values() for stated in kind],
    ],
)
def test_a_stated_number_is_never_some_of_its_digits(frame, stated, expected):
    assert sc.extract_answer(frame.format(stated)) == expected


@pytest.mark.parametrize(
    "text",
    [
        r"So the side is $2\sqrt{3}$.",
        "That gives 2^10",
        "It comes to 7,25 euros.",
        r"First \boxed{2}. No: \boxed{2\pi}",
        "The answer is not 5.",
        "So she has 84 - x cards.",
        "She has 4 shelves. The answer cannot be determined.",
        "She has 4 shelves.\n**Answer:** unknown",
    ],
)
def test_a_reply_that_ends_on_no_number_abstains(text):
    assert sc.extract_answer(text) is None


@pytest.mark.parametrize("text", ["It takes 5 to 7 days.", "It is between 5 and 7."])
def test_a_range_that_ends_on_a_number_of_the_question_abstains(text):
    assert sc.extract_answer(text, question="A week has 7 days. How long does it take?") is None


@pytest.mark.parametrize("question", ["How many million people?", "What is it, in millions?"])
def test_a_scale_that_the_question_asks_for_is_a_unit(question):
    assert sc.extract_answer("#### 6 million", question=question) == "6"


@pytest.mark.parametrize("opens, closes", THINKING)
def test_drafts_never_vote(opens, closes):
    draft = "The answer is 3.\nQ: or is it? Well"
    assert sc.extract_answer(f"{opens}{draft}{closes}She has 4.<|return|>") == "4"
    assert sc.extract_answer(f"{draft}{closes}She has 4.") == "4"
    assert sc.extract_answer(opens + draft, finish="length") is None
    assert sc.before_new_question(opens + draft) == opens + draft
    assert sc.opened_thinking("assistant\n" + opens) == "<think>"
    assert sc.opened_thinking(f"assistant\n{opens}{closes}") == ""


@pytest.mark.parametrize(
    "text, expected",
    [
        ("12 - 19 = -7 kg.", "-7"),
        ("50 / 8 = 6.25\nSince 6.25 is not whole, she needs 7 crates.", "7"),
        ("8 x 2 = 16\nShe has 16. Let me know if my answer is clear.", "16"),
        ("8 x 2 = 16\nI hope the answer is useful, and that it answers the question.", "16"),
        ("8 x 2 = 16\nThe answer is unclear.", None),
        ("8 x 2 = 16\n答えは不明です。", None),
        ("8 x 2 = 16\nAntwort: Keine Lösung.", None),
        ("8 x 2 = 16\nLa réponse est 16 pommes pour 3 enfants.", "16"),
        ("8 x 2 = 16\n答えは【16】個です。", "16"),
        ("8 x 2 = 16\n答えは、マイナス16です。", "-16"),
        ("8 x 2 = 16\n答案为：16。", "16"),
        ("答えは7です。\n\n質問：9 - 4は？\n答えは5です。", "7"),
        ("700 + 800 = 1.500\nEs sind 1.500 Kisten.", "1500"),
        ("25 / 8 = 3.125\n#### 3.125", "3.125"),
        ("1.125 + 2.250 = 3.375\n#### 3.375", "3.375"),
        ("2,5 x 450 = 1.125\n0,5 mehr.\n#### 1.125", "1125"),
        ("600 x 2 = 1,200\nAntwort: 1,200", "1200"),
        ("9 / 8 = 1,125 und 2,5 + 0,5 = 3\n#### 1,125", "1.125"),
        (r"So \boxed 42 in all 3 rooms.", "42"),
        (r"So \boxed{3} or \boxed{4}.", None),
        (r"So \boxed{3}, \boxed{3}.", "3"),
        ("<|im_start|>assistant\n#### 4<|im_end|>", "4"),
        ("#### 4<|eot_id|><|start_header_id|>user<|end_header_id|>\n#### 5", "4"),
        ("#### 4</s>[INST] And? [/INST] #### 5", "4"),
        ("analysisThe answer is 30. But wait", None),
        ("#### 9\nHalf of 24 is 12.\nThe final answer is that she has 12 hens.", "12"),
        ("The final answer is $-15.", "-15"),
        ("She buys:\n- $18 of hats", "18"),
        ("The answer is - 7", None),
        ("The answer isn't 5.", None),
        ("9 x 2 = 18\n#### 18.000", "18"),
        ("3 x 12.000 = 36.000\n#### 36.000", "36000"),
    ],
)
def test_other_replies_of_the_same_kinds(text, expected):
    assert sc.extract_answer(text) == expected
