"""Answers to multiple choice: the letter of one of the question's options."""

from __future__ import annotations

import re
from functools import lru_cache

from self_consistency import LONGEST, AnswerType, Reply, last_sentence, respell
from self_consistency_addons.words import QUOTES, plain_text, stated_phrase, without_hedge

LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"


# "(A)", "A)" or "A.", but not "P(A)"
OPTION_MARK = re.compile(r"(?:(?<![^\s?？:])|(?<=\\n))\(?([A-Za-z])[).:]")


@lru_cache(maxsize=4)
def listed_options(question: str) -> dict[str, str]:
    """The text of each option that a question lists, by letter: A, then B, and so on."""
    by_style: dict[str, list[re.Match[str]]] = {}  # so that "(D) E. coli" is one option
    for mark in OPTION_MARK.finditer(question):
        alike = by_style.setdefault(mark[0].replace(mark[1], ""), [])
        if mark[1].upper() == LETTERS[len(alike) : len(alike) + 1]:
            alike.append(mark)
    marks = max(by_style.values(), key=len, default=[])
    ends = [mark.start() for mark in marks[1:]] + [len(question)]
    texts = [
        question[mark.end() : end].strip().partition("\n")[0].removesuffix("\\n")
        for mark, end in zip(marks, ends, strict=False)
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


OPENING_LETTER = re.compile(
    r"""(?:[Oo]ption\ |[Cc]hoice\ |选项|選択肢)?
        (?: \(([A-Za-z])\)       # "(b)"
          | ([B-HJ-Z])\b(?!-)    # "B then", where "A" or "I" may be a word
          | ([A-Za-z]) (?= [).:,*}\]>"'$] | \s*$ | \ [-(] | [^\x00-\x7f]  # "A." or "Aです"
                         | \ (?:because|since|as|is|which)\b ) )""",
    re.VERBOSE,
)
# "(A) or (B)"
SECOND_LETTER = re.compile(r"(?:,? (?:or|and) |, |/|[、或和と]|または)(?:\([A-Za-z]\)|[A-H](?! ?[a-z]))")
MENTIONED_LETTER = re.compile(
    r"""\s\(([A-Za-z])\)                                                  # "so (B) fits"
      | (?:\*\* | [Oo]ption\  | [Cc]hoice\ ) ([A-Z]) (?!\w | \ [a-z]+\*)  # "**B**", "option B"
      | (?: \b(?:is|be|it's|with|leaves|choose|pick|select)\  | [选是は] )
        ([A-Z]) [.。]?$                                                   # "it must be B." """,
    re.VERBOSE,
)
DENIAL = re.compile(r"\b(?:not|cannot|neither|none|incorrect|wrong|except)\b|n't|不")


def as_option(letter: str, reply: Reply) -> str | None:
    """If the question's options cannot be seen, A to J are taken to be there."""
    letter = letter.upper()
    is_listed = f"\n({letter}) " in reply.question or letter in (
        listed_options(reply.question) or LETTERS[:10]
    )
    return letter if is_listed else None


@lru_cache(maxsize=4)
def plain_options(question: str) -> dict[str, str | None]:
    return {letter: plain_text(respell(text)) for letter, text in listed_options(question).items()}


def named_by_text(statement: str, reply: Reply) -> str | None:
    """The one option whose words these are. Case counts only where it tells options apart."""
    phrase, options = stated_phrase(statement, reply) or "", listed_options(reply.question)
    plain = plain_text(phrase)
    alike = [letter for letter, text in plain_options(reply.question).items() if text == plain]
    if len(alike) > 1:
        alike = [letter for letter in alike if options[letter] == phrase.strip(QUOTES + ".")]
    return alike[0] if phrase and len(alike) == 1 else None


def stated_choice(statement: str, reply: Reply) -> str | None:
    text = without_hedge(statement)
    if not (found := OPENING_LETTER.match(text)):
        return named_by_text(statement, reply)
    letter = "".join(found.groups(""))
    if SECOND_LETTER.match(text, found.end()):
        return None
    # "E. coli" is an option's name, where "E." and "E" are letters.
    is_name = re.match(r"\w\.? ?\w", text) and named_by_text(statement, reply)
    return is_name or as_option(letter, reply) or named_by_text(statement, reply)


def option_line(line: str, reply: Reply) -> str | None:
    """A line that is only an option: "B", "nitrogen" or "B. nitrogen"."""
    if len(line) > LONGEST or not (letter := stated_choice(line, reply)):
        return None
    words = re.sub(r"^\W*\w\b\W*", "", line.strip(QUOTES))
    return (
        letter if not words or letter in (named_by_text(words, reply), named_by_text(line, reply)) else None
    )


def closing_choice(text: str, reply: Reply) -> str | None:
    """An option on a last line of its own, or the one that the last sentence names and does not deny."""
    before, last = ["", "", *filter(None, map(str.strip, text[-2000:].split("\n")))][-2:]
    is_listing = OPTION_MARK.match(before) or before.lower().endswith(("choices:", "options:"))
    if not is_listing and (letter := option_line(last, reply)):
        return letter
    sentence, named = last_sentence(text), set()
    for found in MENTIONED_LETTER.finditer(sentence):
        around = (
            sentence[: found.start()][-12:].rpartition(",")[2] + sentence[found.start() : found.end() + 16]
        )
        named.add("" if DENIAL.search(around) else "".join(found.groups("")).upper())
    return as_option(named.pop(), reply) if len(named) == 1 and all(named) else None


CHOICE = AnswerType("the letter of the right option", stated_choice, closing_choice)
