"""Choices, yes or no, and short text."""

import pytest
from samples import assert_is_read_rightly, assert_parser_never_raises, misreads

import self_consistency as sc

OPTIONS = "Where is money kept?\n(A) a bank\n(B) library\n(C) St. Louis"


@pytest.mark.parametrize(
    "answer_type, text, expected",
    [
        ("choice", "So the answer is (b).", "B"),
        ("choice", "#### C", "C"),
        ("choice", "**Answer: B) library**", "B"),
        ("choice", r"\boxed{\text{A}}", "A"),
        ("choice", "The answer is option B because books.", "B"),
        ("choice", "The answer is library.", "B"),
        ("choice", "The answer is a bank.", "A"),
        ("choice", "The answer is St. Louis.", "C"),
        ("choice", "(A) is wrong. I would pick (C).", "C"),
        ("choice", "B", "B"),
        ("choice", "A vault is safest, I think.", None),
        ("choice", "The answer is (x).", None),
        ("choice", "The answer is (a) or (b).", None),
        ("choice", "Is it one of these?\n(a) 4\n(b) 5", None),
        ("choice", "Hmm.\nA: The length was", None),
        ("yesno", "There is no doubt. The answer is yes.", "yes"),
        ("yesno", "#### **No**", "no"),
        ("yesno", "Answer: False", "no"),
        ("yesno", "Yes, since no one flipped it.", "yes"),
        ("yesno", "No one knows.", None),
        ("yesno", "The answer is not clear.", None),
        ("text", 'The answer is "Yajo".', "yajo"),
        ("text", "#### The Nile\n\nI hope that helps.", "nile"),
        ("text", "The answer is **New  York**, of course.", "new york"),
        ("text", "Joined, they make **yajo**.", "yajo"),
        ("text", "答えは東京です。", "東京"),
        ("text", "#### 4.0", "4"),
        ("text", "#### C++", "c++"),
        ("text", "I am afraid that I cannot say.", None),
    ],
)
def test_other_answer_types(answer_type, text, expected):
    assert sc.extract_answer(text, answer_type, question=OPTIONS) == expected


@pytest.mark.parametrize("stated", ["A is right", "A which burns", "almost certainly A", "perhaps A."])
def test_a_letter_among_words(stated):
    assert sc.extract_answer(f"Not (B). The answer is {stated}", "choice") == "A"


@pytest.mark.parametrize(
    "text, answer_type, expected",
    [
        ("The answer is New York", "text", None),
        ("The answer is New York. It", "text", "new york"),
        ("#### New York\nLet me", "text", "new york"),
        (r"The answer is $2 + \sqrt{3", "math", None),
        (r"So \boxed{2x} is what", "math", "2x"),
    ],
)
def test_a_phrase_that_is_cut_off_abstains(text, answer_type, expected):
    assert sc.extract_answer(text, answer_type, "length") == expected


def test_different_text_answers_stay_different():
    answers = ["x^2+1", "x+1", "x^3+1", "[2,5)", "(2,5)", "[2,5]", "2,5", r"\frac{x}{2}", "x^{2n}"]
    assert [sc.extract_answer(rf"\boxed{{{answer}}}", "text") for answer in answers] == answers
    assert sc.extract_answer("#### x²+1", "text") == "x^2+1"


@pytest.mark.parametrize("case", misreads("choice", "yesno", "text", "math"))
def test_kinds_of_misreading(case):
    assert_is_read_rightly(case)


@pytest.mark.parametrize("answer_type", ["choice", "yesno", "text", "math"])
def test_parsers_never_raise(answer_type):
    assert_parser_never_raises(answer_type)


@pytest.mark.parametrize(
    "answer_type, answer", [("choice", "B"), ("yesno", "no"), ("text", "oslo"), ("math", "5")]
)
@pytest.mark.parametrize("unit", ["{", " ", "$", "(a) ", r"\boxed{", "answer:", '"'])
def test_a_megabyte_of_one_thing_parses(unit, answer_type, answer):
    """A quadratic pattern would never finish this."""
    flood = unit * (10**6 // len(unit))
    assert sc.extract_answer(f"{flood}\n\n#### {answer}", answer_type) == answer
    assert sc.extract_answer(flood, answer_type) != answer


@pytest.mark.parametrize(
    "text, expected",
    [
        ("The answer is aa.", "C"),
        ("The answer is Aa.", "B"),
        ("The answer is E. coli.", "D"),
        ("Answer: it is not B", None),
        ("Answer: I would go with B.", "B"),
        ("Answer: it is either A or B.", None),
        ("Option A is wrong.", None),
        ("So my pick is\n\n**(C) aa**", "C"),
        ("正解は「B」です。", "B"),
        ("答えはAまたはBです。", None),
        ("所以选B。", "B"),
        ("#### E", None),
    ],
)
def test_a_choice_is_one_option_of_the_question(text, expected):
    assert (
        sc.extract_answer(text, "choice", question="Which?\n(A) AA\n(B) Aa\n(C) aa\n(D) E. coli") == expected
    )


@pytest.mark.parametrize(
    "answer_type, text, expected",
    [
        ("yesno", "The answer is no one knows.", None),
        ("yesno", "It could be yes, or no.", None),
        ("yesno", "#### Yes it is", "yes"),
        ("text", "答えはOsloです。", "oslo"),
        ("text", "The answer is ] >", "] >"),
        ("text", "<answer>Oslo</answer>", "oslo"),
        ("math", r"The roots are \boxed{3} and \boxed{5}.", "3, 5"),
        ("math", "It is\n$$\n(4, 9)\n$$", "(4, 9)"),
        ("math", "The answer is $x+1$, so we are done.", "x+1"),
        ("math", "The answer is 6 since both agree.", "6"),
        ("math", "So\n\\begin{align*}\nx &= (4, 9)\n\\end{align*}", None),
    ],
)
def test_other_replies_of_the_same_kinds(answer_type, text, expected):
    assert sc.extract_answer(text, answer_type) == expected
