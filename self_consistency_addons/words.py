"""Answers that are words: short text, an option's letter, and yes or no."""

from __future__ import annotations

import re
import unicodedata

from self_consistency import NUMBER, AnswerType, first_sentence, last_sentence, number_value

LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
QUOTES = " \t*_`\"'“”‘’"
MARKUP = QUOTES + "<>[]{}"
# An option that a question lists, as its letter and its words.
OPTION = re.compile(r"(?:^|\s|\\n)\(?([A-Za-z])[).:] ?((?:(?!\\n).){0,300})", re.MULTILINE)


OPTION_MARK = re.compile(
    r"(?:(?<![^\s?？:])|(?<=\\n))\(?([A-Za-z])[).:]"
)  # "(A)", "A)" or "A.", but not "P(A)"


def listed_options(question: str) -> dict[str, str]:
    """The text of each option that a question lists, by letter: A, then B, and so on."""
    marks: list[re.Match[str]] = []
    for mark in OPTION_MARK.finditer(question):
        if mark[1].upper() == LETTERS[len(marks) : len(marks) + 1]:
            marks.append(mark)
    ends = [mark.start() for mark in marks[1:]] + [len(question)]
    texts = [
        question[mark.end() : end].strip().partition("\n")[0] for mark, end in zip(marks, ends, strict=False)
    ]
    return dict(zip(LETTERS, texts, strict=False)) if len(texts) > 1 else {}


def is_multiple_choice(question: str) -> bool:
    """With no gold answer to go by, only options that follow the question and end it are certain."""
    options = listed_options(question)
    first = next((mark for mark in OPTION_MARK.finditer(question) if mark[1] in "Aa"), None)
    if not (options and first) or first[0].endswith(":") or "?" in question[first.end() :]:
        return False
    stem = question[: first.start()]
    return stem.rstrip().endswith(("?", "？")) or (first[1] == "A" and stem.rstrip(" ").endswith(("\n", ":")))


HEDGE = re.compile(
    r"^(?:(?:(?:al)?most|likely|probably|perhaps|certainly|clearly|definitely|therefore|thus),? )*"
)
STATED_LETTER = re.compile(
    r"""(?:[Oo]ption\ |[Cc]hoice\ )?
        (?: \(([A-Za-z])\)
          | ([A-Za-z]) (?:[).:,*}\]>"] | \s*$ | \ [-(] | \ (?:because|since|as|is|which)\b)
          | ([B-H])\b )                                    # a bare "A" or "I" may be a word
        (?!,?\ (?:or\ |and\ )?(?:\([A-Za-z]\)|[A-H]\b(?!\ [a-z])))  # "(A) or (B)" chooses neither""",
    re.VERBOSE,
)
MENTIONED_LETTER = re.compile(r"(?:(?<=\s)\(|\*\*|[Oo]ption |[Cc]hoice )([A-J]|[a-j](?=\)))(?!\w| [a-z]+\*)")


def plain_text(text: str) -> str | None:
    words = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    words = words.lstrip(QUOTES + ":").rstrip(QUOTES + ".,!。")
    words = re.sub(r"^[<\[{]([^,<>\[\]{}]*)[>\]}]$", r"\1", words).strip()  # but [2,5] is an interval
    words = words.removeprefix("the ").removesuffix("です").removesuffix("입니다")
    number = NUMBER.fullmatch(words.rstrip("%"))
    return (number and number_value(number)) or words or None


def stated_phrase(statement: str, question: str) -> str | None:
    quoted = re.match(r"[\s*]*[\"“`](.+?)[\"”`]|\s*(.+?)\*\*(?!\d)", statement)
    words = (quoted[1] or quoted[2]) if quoted else first_sentence(statement)
    phrase = re.sub(r"^\{(.*)\}$|</answer>.*|\$\.?$", r"\1", words)
    return phrase if plain_text(phrase) else None


def stated_text(statement: str, question: str) -> str | None:
    return plain_text(stated_phrase(statement, question) or "")


def closing_phrase(text: str, question: str) -> str | None:
    """A quoted or bold phrase in the last sentence, or a reply that is only a few words."""
    if marked := re.findall(r"(?:\"|“|\*\*)([^\"“”*]{1,80})(?:\"|”|\*\*)", last_sentence(text)):
        return str(marked[-1])
    return text.strip() or None if len(text.split()) <= 4 and len(text) <= 80 else None


def closing_text(text: str, question: str) -> str | None:
    return plain_text(closing_phrase(text, question) or "")


def stated_choice(statement: str, question: str) -> str | None:
    """A letter, or the exact words of one of the question's options."""
    found = STATED_LETTER.match(HEDGE.sub("", statement).lstrip(MARKUP + "$"))
    options = {plain_text(text): letter.upper() for letter, text in OPTION.findall(question)}
    if found and (letter := "".join(found.groups("")).upper()) in [*LETTERS[:10], *options.values()]:
        return letter
    return options.get(stated_text(statement, question) or "")


def closing_choice(text: str, question: str) -> str | None:
    """The one option named inside the last sentence, or a reply that is only an option."""
    sentence = last_sentence(text).strip()
    if named := set(MENTIONED_LETTER.findall(sentence)):
        return named.pop().upper() if len(named) == 1 else None
    alone = sentence == text.strip() or len(sentence) <= 4
    return stated_choice(sentence[:300], question) if alone else None


def stated_yes_or_no(statement: str, question: str) -> str | None:
    words = HEDGE.sub("", statement).lstrip(MARKUP + "(")
    if not (found := re.match(r"(?:(yes|true)|no|false)\b", words, re.IGNORECASE)):
        return None
    return "yes" if found[1] else "no"


def closing_yes_or_no(text: str, question: str) -> str | None:
    """A yes or no that stands alone at either end; "no one knows" is not an answer."""
    alone = r"\b(yes|no)\b(?=[*\"]{0,3}(?:[.,!:;\n]|$))"
    found = re.search("(?i)" + alone, last_sentence(text)) or re.match(r"(?i)[\s*]*" + alone, text)
    return found[1].lower() if found else None


CHOICE = AnswerType("the letter of the right option", stated_choice, closing_choice)
YES_OR_NO = AnswerType("yes or no", stated_yes_or_no, closing_yes_or_no)
TEXT = AnswerType("the final answer alone", stated_text, closing_text, is_phrase=True)
