"""Answers that are words: short text, and yes or no."""

from __future__ import annotations

import re
import unicodedata

from self_consistency import LONGEST, NUMBER, AnswerType, Reply, last_sentence, sentences, stated_number

QUOTES = " \t*_`\"'“”‘’「」『』"
HEDGE = re.compile(
    r"(?:(?:(?:al)?most|likely|probably|perhaps|certainly|clearly|definitely|therefore|thus),? )*"
)
# "Oslo", or the rest of **Oslo**
QUOTED = re.compile(r"""[\s*]*["“`「『](.+?)["”`」』]|\s*(.+?)\*\*(?!\d)""")
MARKED = re.compile(r"""(?:["“「]|\*\*)([^"“”*「」]{1,80})(?:["”」]|\*\*)""")  # the same, inside a sentence
BRACKETED = re.compile(r"[<\[{]([^,<>\[\]{}]*\w[^,<>\[\]{}]*)[>\]}]")  # <Oslo>, but [2,5] is an interval
# A yes or no that stands alone: "No one knows" is no answer.
YES_OR_NO_WORD = re.compile(
    r"""(?i)\b(yes|no|true|false)\b [*"'>\]}]{0,3}
        (?: [.,!:;\n)<] | $ | \ [-–—(] | \ (?:because|since|as|it|they|he|she)\b )""",
    re.VERBOSE,
)
TRUTHS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}


def without_hedge(statement: str) -> str:
    """ "most likely **B**" becomes "B**"."""
    return HEDGE.sub("", statement.lstrip(), count=1).lstrip(QUOTES + "<[{$【")


def plain_text(text: str) -> str | None:
    words = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    words = words.lstrip(QUOTES + ":").rstrip(QUOTES + ".,!。")
    if bracketed := BRACKETED.fullmatch(words):
        words = bracketed[1].strip()
    words = words.removeprefix("the ").removesuffix("です").removesuffix("입니다").strip(QUOTES)
    is_number = NUMBER.fullmatch(words.lstrip("-$€£¥₹").removesuffix("%"))
    return (is_number and stated_number(words, Reply(words))) or words or None


def stated_phrase(statement: str, reply: Reply) -> str | None:
    quoted = QUOTED.match(statement)
    phrase = (quoted[1] or quoted[2]) if quoted else sentences(statement)[0]
    phrase = re.sub(r"\$\.?$", "", phrase)
    return phrase if plain_text(phrase) else None


def stated_text(statement: str, reply: Reply) -> str | None:
    return plain_text(stated_phrase(statement, reply) or "")


def closing_phrase(text: str, reply: Reply) -> str | None:
    """A quoted or bold phrase in the last sentence, or a reply that is only a few words."""
    if marked := MARKED.findall(last_sentence(text)):
        return str(marked[-1])
    is_short = len(text) <= 80 and len(text.split()) <= 4
    return text.strip() or None if is_short and text == reply.text else None


def closing_text(text: str, reply: Reply) -> str | None:
    return plain_text(closing_phrase(text, reply) or "")


def stated_yes_or_no(statement: str, reply: Reply) -> str | None:
    found = YES_OR_NO_WORD.match(without_hedge(statement).lstrip("("))
    return TRUTHS[found[1].lower()] if found else None


def closing_yes_or_no(text: str, reply: Reply) -> str | None:
    """In the last sentence, or else as the first word. Inside a sentence, "true" may be about anything."""
    said = {word.lower() for word in YES_OR_NO_WORD.findall(last_sentence(text))} & {"yes", "no"}
    if said:
        return said.pop() if len(said) == 1 else None
    return stated_yes_or_no(text[:LONGEST], reply)


YES_OR_NO = AnswerType("yes or no", stated_yes_or_no, closing_yes_or_no)
TEXT = AnswerType("the final answer alone", stated_text, closing_text, is_phrase=True)
