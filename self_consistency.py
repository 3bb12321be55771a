"""Ask a language model each question many times, take the majority, and measure the trade.

    python self_consistency.py run                  # sample, cache, print the tables
    python self_consistency.py analyze              # the tables again, with no model
    python self_consistency.py ask "What is 17% of 300?"

The method is from Wang et al., arXiv:2203.11171. Each section uses only those above it:
settings, answers, problems and prompts, samplers, cache, statistics, results, report, commands.
"""

from __future__ import annotations

import argparse
import atexit
import base64
import codecs
import copy
import ctypes
import hashlib
import io
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from fractions import Fraction
from functools import cache, partial
from itertools import accumulate, chain, cycle, islice, takewhile
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, NoReturn, TypeVar, cast
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # Analysis never imports MLX; `import_mlx` does, for the decoder.
    import mlx.core as mx

__version__ = "0.1.0"

# ======================================================================================
# Settings
# ======================================================================================

BUNDLED_PROBLEMS = Path(__file__).with_name("gsm8k_subset.jsonl")
RESULTS = Path("results")
MAX_POOL = 10_000
MAX_LINE = 64_000_000  # characters in one line of a file

Json = dict[str, Any]


class UserError(Exception):
    """A fault that the user can mend, shown as one message without a traceback."""


def missing_extra(feature: str, extra: str) -> UserError:
    package = {"plot": "matplotlib", "server": "openai"}[extra]
    return UserError(f"{feature} needs {package}: pip install {package}, or uv run --extra {extra}")


def option(default: Any, parse: Callable[[str], Any], summary: str, **rules: Any) -> Any:
    """Declare a setting and its flag. Rules: `within` (both ends allowed) or `choices`."""
    return field(default=default, metadata={"parse": parse, "summary": summary, **rules})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Options:
    """Checks its fields, so a notebook gets the same errors as the command line."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, name = getattr(self, spec.name), flag(spec.name)
            within, choices = spec.metadata.get("within"), spec.metadata.get("choices")
            if value is not None and within and not within[0] <= value <= within[1]:
                raise UserError(f"{name} must be from {within[0]} to {within[1]}, not {value}")
            if value is not None and choices and value not in choices:
                raise UserError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def sizes(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split(","))


def json_object(text: str) -> Json:
    return {**json.loads(text)}


@dataclass(frozen=True)
class Settings(Options):
    """What defines the samples. A cache stores these and refuses any change."""

    model: str = option(
        "mlx-community/Qwen2.5-1.5B-Instruct-4bit", str, "Hugging Face name, folder or served name"
    )
    prompt: str | None = None  # text holding {question}; None picks a built-in one
    raw: bool = option(False, bool, "skip the chat template and stop at a new question")
    temperature: float = option(0.7, float, "applied after top-p and top-k", within=(0, 100))
    top_p: float = option(0.95, float, "nucleus mass; 1 is off", within=(0.001, 1))
    top_k: int = option(0, int, "likeliest tokens kept; 0 is off", within=(0, 10**6))
    max_tokens: int = option(1024, int, "limit for one completion", within=(1, 10**6))
    seed: int = option(0, int, "seed of the samples", within=(0, 2**32 - 1))
    base_url: str | None = option(None, str, "an OpenAI-compatible server, in place of MLX")
    extra: Json | None = option(None, json_object, "more request fields for the server, as JSON")
    send_seeds: bool = option(False, bool, "give each server request a seed of its own")


@dataclass(frozen=True)
class Layout(Options):
    """How to read a problem file or a plain pool."""

    question_field: str = option("question", str, "dots reach inside; commas join several")
    answer_field: str = option("answer", str, "the gold answer; '' if there is none")
    choices_field: str = option("choices", str, "the options of a multiple-choice problem")
    answer_type: str | None = option(
        None, str, "inferred from the gold answers", choices=("number", "choice", "yesno", "text")
    )


@dataclass(frozen=True)
class Plan(Options):
    """How much to generate. It may change from one run on a cache to the next."""

    samples: int = option(20, int, "samples for each problem", within=(1, MAX_POOL))
    limit: int | None = option(None, int, "use the first LIMIT problems", within=(1, 10**9))
    early_stop: float | None = option(
        None, float, "stop a problem at this confidence in its leader", within=(0.51, 0.999999)
    )

    def covers(self, other: Plan) -> bool:
        return self.early_stop == other.early_stop and self.samples >= other.samples


@dataclass(frozen=True)
class Runtime(Options):
    """How to generate. None of it changes the distribution of the samples."""

    batch_size: int | None = option(
        None, int, "completions in progress at once; chosen from free memory", within=(1, 4096)
    )
    api_key_env: str | None = option(None, str, "the environment variable with the server's key")
    timeout: float = option(600, float, "seconds to wait for one reply", within=(0.01, 86_400))
    retime: bool = option(False, bool, "load the model and time it, even if the cache lacks nothing")


@dataclass(frozen=True)
class Analysis(Options):
    """What only the statistics use."""

    n: Sequence[int] | None = option(None, sizes, "vote sizes, such as 1,3,5,10,20")
    trials: int = option(200, int, "shuffles of each pool", within=(1, 100_000))
    resamples: int = option(2000, int, "bootstrap resamples", within=(1, 1_000_000))
    ties: str = option("split", str, "share a tie, or first seen wins", choices=("split", "first"))


def printable(text: str) -> str:
    """Spell out the controls that could drive a terminal or reorder its text."""
    controls = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], text)


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr)


# ======================================================================================
# Answers: text to a canonical answer
# ======================================================================================
# Every pattern here is bounded or never backtracks far, so any text parses in linear time.

LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
MARKUP = " \t*_`\"'“”‘’<>[]{}"
SENTENCE_END = re.compile(r"[.!?](?:(?<=\w\w\w.)|(?<=[\d)*].))\s|[\n。]")  # not the dot of "St. Louis"


def first_sentence(text: str) -> str:
    return SENTENCE_END.split(text)[0]


def last_sentence(text: str) -> str:
    return SENTENCE_END.split(text.rstrip().rpartition("\n")[2])[-1]


# ---- Numbers -------------------------------------------------------------------------

NUMBER = re.compile(
    r"""(?P<minus>(?<![\w)%])(?<!\d\ )[-–])?  # a sign, but not the dash of "3-4" or "3 -4"
        [$€£¥₹]?
        (?P<digits>
            (?: (?: \d{1,3}(?:[,\ ]\d{3})+    # 1,234,567 or 1 234 567
                  | \d\d?(?:,\d\d){1,9},\d{3} # 12,34,567
                ) (?!\d)
              | \d+
            ) (?:\.\d+)?
          | (?<![\w.])\.\d+ )
        (?P<exponent>e[-+]?\d\d?\b)?
        (?: (?:\ (?P<part>\d{1,9}))? \ ?/\ ? (?P<divisor>\d{1,40}(?:\.\d{1,40})?) )?  # 3/4 or 2 1/2""",
    re.VERBOSE | re.ASCII,
)
# What may stand between a marker and its number: markup, "about", or "x =".
NUMBER_LEAD = re.compile(r"^(?:[\s*_`\"'<\[({:≈~]|\$(?![\d.])|(?:about|approximately|Rs\.?) |[a-zA-Z] ?=)*")
# What follows the first term of a sum, such as " apples + 3" or " =".
SUM = re.compile(r"[^\d=,.;]{0,20}?(?:[-+*/×÷]|\bx\b|\\times|\\cdot|\\div)[ $(]{0,3}\d|[ %]{0,2}=")
# With no "=" after it, only this much shows that a sum was never worked out: "-" and "/" have other uses.
OPEN_SUM = re.compile(r"(?: [A-Za-z/]{1,20})? ?(?:[+*×÷]|\\times|/ ?\() ?[$(]{0,2}\d")


def number_value(found: re.Match[str]) -> str | None:
    """A plain decimal: exact for an integer, to six places otherwise."""
    if len(found["digits"]) > 150 or float(found["divisor"] or 1) == 0:
        return None
    if found[0].isdigit():
        return str(int(found[0]))
    value = Fraction(re.sub("[, ]", "", found["digits"]) + (found["exponent"] or ""))
    divisor = Fraction(found["divisor"] or 1)
    value = value + int(found["part"]) / divisor if found["part"] else value / divisor
    whole, millionths = divmod(round(value * 10**6), 10**6)
    digits = f"{whole}.{millionths:06}".rstrip("0").rstrip(".")
    return "-" + digits if found["minus"] and digits != "0" else digits


def bare_number(text: str) -> str | None:
    found = NUMBER.fullmatch(text.strip().rstrip(".%"))
    return number_value(found) if found else None


def stated_number(statement: str, question: str) -> str | None:
    statement = NUMBER_LEAD.sub("", statement)
    if not (found := NUMBER.match(statement)):
        return None
    if SUM.match(statement, found.end()):  # the answer is the result, not the first term
        _, equals, result = first_sentence(statement).rpartition("=")
        if equals:
            return stated_number(result, question)
        if OPEN_SUM.match(statement, found.end()):
            return None
    return number_value(found)


def numbers_in(text: str) -> list[str | None]:
    return [number_value(found) for found in NUMBER.finditer(text)]


def last_sentence_with_a_number(text: str) -> str:
    """Up to its last digit, or empty."""
    last_digit = re.match(r".*[0-9]", text, re.DOTALL)
    return last_sentence(last_digit[0][-2000:]) if last_digit else ""


def results_of_sums(text: str, question: str) -> list[str | None]:
    return [stated_number(result, question) for result in re.findall(r"=([^=\n]{1,80})", text)]


def closing_number(text: str, question: str) -> str | None:
    """The last number, unless its sentence has a better one, as in "$60 in 3 days"."""
    numbers = numbers_in(last_sentence_with_a_number(text).rpartition("=")[2])
    if len(numbers) < 2:
        return numbers[0] if numbers else None
    given = set(numbers_in(question))
    if new := [number for number in numbers if number not in given]:
        return new[-1]
    results = results_of_sums(text[-2000:], question)
    return results[-1] if results and results[-1] in numbers else numbers[-1]


def revised_number(stated: str, before: str, after: str, question: str) -> str | None:
    """Another number that a reply ends on after stating one, if it is clearly the new answer."""
    sentence = last_sentence_with_a_number(after)
    if not sentence or stated.lstrip("-") in numbers_in(sentence.replace("-", " ")):  # "a loss of 5" is -5
        return None
    closing = closing_number(f"{before}\n{after}", question)
    if re.search(r"[Aa]nswer(?:\**:| is that)", sentence):  # not any marker: "####" may head a remark
        return closing
    # A number stated before any working is a guess. A check of it would end on a given number.
    if re.search("[0-9]", before) or closing in numbers_in(question):
        return None
    results = results_of_sums(after, question)
    return closing if closing in results and stated not in results else None


# ---- Text, choices, and yes or no ----------------------------------------------------

# An option that a question lists, as its letter and its words.
OPTION = re.compile(r"(?:^|\s|\\n)\(?([A-Za-z])[).:] ?((?:(?!\\n).){0,300})", re.MULTILINE)
STATED_LETTER = re.compile(
    r"""(?:[Oo]ption\ |[Cc]hoice\ )?
        (?: \(([A-Za-z])\)
          | ([A-Za-z]) (?:[).:,*}\]>"] | \s*$ | \ [-(])
          | ([B-H])\b )                   # a bare "A" or "I" may be a word
        (?!,?\ (?:or\ |and\ )?\([A-Za-z]\))  # "(A) or (B)" chooses neither""",
    re.VERBOSE,
)
MENTIONED_LETTER = re.compile(r"(?:(?<=\s)\(|\*\*|[Oo]ption |[Cc]hoice )([A-J]|[a-j](?=\)))(?!\w| [a-z]+\*)")


def plain_text(text: str) -> str | None:
    words = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    words = words.lstrip(MARKUP + ":").rstrip(MARKUP + ".,!。").removeprefix("the ")
    words = words.removesuffix("です").removesuffix("입니다")
    return bare_number(words) or words or None


def stated_text(statement: str, question: str) -> str | None:
    quoted = re.match(r"[\s*]*[\"“`](.+?)[\"”`]|\s*(.+?)\*\*", statement)
    words = (quoted[1] or quoted[2]) if quoted else first_sentence(statement)
    return plain_text(re.sub(r"</answer>.*|\\boxed", "", words))


def closing_text(text: str, question: str) -> str | None:
    """A quoted or bold phrase in the last sentence, or a reply that is only a few words."""
    if marked := re.findall(r"(?:\"|“|\*\*)([^\"“”*]{1,80})(?:\"|”|\*\*)", last_sentence(text)):
        return plain_text(marked[-1])
    return plain_text(text) if len(text.split()) <= 4 and len(text) <= 80 else None


def stated_choice(statement: str, question: str) -> str | None:
    """A letter, or the exact words of one of the question's options."""
    found = STATED_LETTER.match(statement.lstrip(MARKUP + "$"))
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
    found = re.match(r"(?:(yes|true)|no|false)\b", statement.lstrip(MARKUP + "("), re.IGNORECASE)
    if not found:
        return None
    return "yes" if found[1] else "no"


def closing_yes_or_no(text: str, question: str) -> str | None:
    """A yes or no that stands alone at either end; "no one knows" is not an answer."""
    alone = r"\b(yes|no)\b(?=[*\"]{0,3}(?:[.,!:;\n]|$))"
    found = re.search("(?i)" + alone, last_sentence(text)) or re.match(r"(?i)[\s*]*" + alone, text)
    return found[1].lower() if found else None


# ---- Finding the answer in a reply ---------------------------------------------------

# Other spellings of the same characters: full-width forms, the minus sign, spaces, and "½".
SPELLINGS = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
SPELLINGS |= {ord("−"): "-"} | dict.fromkeys(map(ord, "\xa0\u2009\u202f"), " ")
SPELLINGS |= {ord(c): " " + unicodedata.normalize("NFKC", c).replace("⁄", "/") for c in "¼½¾⅓⅔⅛"}
NOISE = re.compile(
    r"""\\[,!()\[\]] | \\(?=[$%]) | \\(?:text|textbf|mathrm|mathbf)(?=\{)  # LaTeX spacing and wrappers
      | \^(?<=[a-z}]\^)\{?[23]\}?                                          # the 2 of "m^2"
      | <(?:number|letter)>:?                                              # copied from a prompt""",
    re.VERBOSE,
)
FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.,]{1,40})\}\{([\d.,]{1,40})\}")
# What introduces an answer. Each branch opens with a literal, which lets the search skip ahead.
STATEMENT = re.compile(
    r"""(?: \\boxed\ ?(?=\{(?P<boxed>(?:[^{}]|\{(?:[^{}]|\{[^{}]{0,80}\}){0,80}\}){1,200})\})
          | \#\#\#\#(?!\#) (?!\ ?\**(?:Step\b | \d\d?[.):]\**\ \**[^\W\d]))  # but not a heading
          | ANSWER\**: | final\ number\ is:? | 答えは | 答え: | 答案[是:] | 정답[은:]
          | swer (?<=[Aa]nswer)
            (?P<final>(?<=[Ff]inal\ .nswer) | (?=":))?        # "final answer", or a JSON key
            (?:\ to\ th[\w ]{1,20}?)?                         # "to the question"
            (?: \ (?:is|would\ be|will\ be)\b[*\ ]{0,3}:? | [*"\ ]{0,3}: | >
              | (?(final)\**(?=\ *\n)|(?!)) )                 # "Final Answer" as a heading
        ) (?=[\s*$]{0,20}?(?P<rest>[^\s*][^\n]{0,200}))""",
    re.VERBOSE,
)
STEP = re.compile(r"\n[ \t*#]{0,12}(?:Step (\d\d?)\b|(\d\d?)[.)](?=\** +\S))")
# The word or sum that a cut-off reply ends in: "#### 12" might have gone on to 120.
UNFINISHED_END = re.compile(r"(?:[\d$ ,./+*×=-]*(?:[\d,]| ?[+×=/-] ?| \* ?)|[A-Za-z]+)\Z")


class AnswerType(NamedTuple):
    ending: str  # what the built-in prompt asks for
    stated: Callable[[str, str], str | None]  # reads what follows a marker such as "####"
    closing: Callable[[str, str], str | None]  # reads a finished reply that has no marker
    revised: Callable[[str, str, str, str], str | None] = lambda *_: None  # overrules a marker


ANSWER_TYPES = {
    "number": AnswerType("the final number", stated_number, closing_number, revised_number),
    "choice": AnswerType("the letter of the right option", stated_choice, closing_choice),
    "yesno": AnswerType("yes or no", stated_yes_or_no, closing_yes_or_no),
    "text": AnswerType("the final answer alone", stated_text, closing_text),
}


@cache
def label_pattern(label: str) -> re.Pattern[str]:
    """Matches a <think> block, so as to pass over it, or a label at the start of a line."""
    labels = rf"(?P<sure>{re.escape(label)}|Q:)|(?:Question|Problem|Human|User)(?: \d{{1,3}})?:"
    return re.compile(rf"<think>.*?(?:</think>|\Z)|\n[ *]{{0,4}}(?:{labels})", re.DOTALL)


def before_new_question(text: str, label: str = "Q:") -> str:
    """Cut a reply where it starts a question of its own, unless that is inside <think>.

    A line that opens with `label` does, after prose. One that opens with a word like
    "Question:" may only restate the problem, so it counts only straight after an answer.
    """
    start = len(text) - len(text.lstrip()) if "<think>" in text else max(0, text.find("</think>"))
    for found in label_pattern(label).finditer(text, start):
        if found[0].startswith("<think>"):
            continue
        previous = text[max(0, found.start() - 200) : found.start()].rstrip().rpartition("\n")[2]
        follows_prose = previous and not previous.endswith(":")
        follows_answer = re.search(r"nswer( is|:) |#### ?\S+$|\\boxed", previous)
        if follows_answer or (found["sure"] and follows_prose):
            return text[: found.start()]
    return text


def respell(text: str) -> str:
    text = NOISE.sub("", text.translate(SPELLINGS).replace("{,}", ","))
    return FRACTION.sub(r"\1/\2", re.sub(r"\\(?<=\d\\)", r" \\", text))  # 2\frac{1}{2} is "2 1/2"


def without_step_numbers(text: str) -> str:
    """The 4 of "4. Write the total" is no answer. A number that is in no sequence may be one."""
    lines = "\n" + text
    steps = {int(named or listed) for named, listed in STEP.findall(lines)}
    if not (in_sequence := {step for step in steps if steps & {step - 1, step + 1}}):
        return text
    return STEP.sub(lambda found: "\n" if int(found[1] or found[2]) in in_sequence else found[0], lines)[1:]


def extract_answer(
    text: str, answer_type: str = "number", finish: str = "stop", question: str = ""
) -> str | None:
    """The canonical answer of a completion, or None if it abstains."""
    reader = ANSWER_TYPES[answer_type]
    reply = before_new_question(text)
    cut_off = finish == "length" and reply == text
    reply = without_step_numbers(respell(reply.rpartition("</think>")[2].partition("<think>")[0]))
    if cut_off:
        reply = reply[:-100] + UNFINISHED_END.sub("", reply[-100:])
    statements = deque(STATEMENT.finditer(reply), maxlen=100)
    if statements and re.match(r"[\s*]*Answer:[^\n=]{0,80}=", reply):  # this label opens the working
        statements.popleft()
    for found in reversed(statements):
        if answer := reader.stated(found["boxed"] or found["rest"], question):
            before, after = reply[: found.start()], reply[found.end("rest") :]
            return answer if cut_off else reader.revised(answer, before, after, question) or answer
    for found in reversed(statements):  # "Final answer: she pays $18 for 3 days."
        whole_line = not cut_off or found.end("rest") < len(reply)
        complete = found["boxed"] or (found["final"] is not None and whole_line)
        if complete and (answer := reader.closing(found["boxed"] or found["rest"], question)):
            return answer
    return None if cut_off else reader.closing(reply, question)


# ======================================================================================
# Problems and prompts
# ======================================================================================


class Problem(NamedTuple):
    question: str  # with its options, if it has any
    gold: str | None  # canonical


class Record(NamedTuple):
    """One JSON object of a file, and where it stands."""

    where: str
    content: Json

    def get(self, path: str) -> Any:
        """The value at a dotted path, in any letter case; None if there is none."""
        value: Any = self.content
        if path in value:
            return value[path]
        for name in path.strip().split("."):
            if not isinstance(value, dict):
                return None
            alike = (value[key] for key in value if key.strip().casefold() == name.casefold())
            value = value[name] if name in value else next(alike, None)
        return value

    def paths(self) -> Iterator[str]:
        for key, value in self.content.items():
            yield from (f"{key}.{inner}" for inner in value) if isinstance(value, dict) else [key]

    def require(self, path: str) -> Any:
        if (value := self.get(path)) is None or (isinstance(value, str) and not value.strip()):
            names = ", ".join(self.paths())
            raise self.error(f"the field {path!r} is missing or empty. The fields are: {names}")
        return value

    def error(self, message: str) -> UserError:
        return UserError(f"{self.where}: {message}")


def decode(path: Path, data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text; save it as UTF-8") from None


def json_values(text: str, start: int = 0) -> Iterator[tuple[int, Any]]:
    """Offsets and values: of the whole text, or inside the bracket that ends at `start`."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,:]*" if start else r"[\s\ufeff]*")
    offset = start
    while (skipped := gap.match(text, offset)) and skipped.end() < len(text):
        if start and text[skipped.end()] in "]}":
            return
        try:
            value, offset = decoder.raw_decode(text, skipped.end())
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, skipped.end()) + 1
            raise UserError(f"line {line}: what starts here is not valid JSON ({error})") from None
        yield skipped.end(), value


def json_text(path: Path, data: bytes) -> str:
    """The text of a file, or an error that names what it is instead of JSON."""
    for magic, name in ((b"PAR1", "Parquet"), (b"PK", "a zip or Excel file"), (b"\x1f\x8b", "gzip")):
        if data.startswith(magic):
            raise UserError(f"{path} is {name}: convert it to JSON Lines or JSON")
    text = decode(path, data)
    if not (start := text.lstrip()[:30]):
        raise UserError(f"{path} is empty")
    if start[0] not in "{[":
        suffix = path.suffix[1:].upper()
        name = suffix if suffix and "JSON" not in suffix else "CSV or other text"
        raise UserError(f"{path} is {name}, not JSON Lines or JSON: it starts with {start!r}")
    if max(map(len, text.split("\n"))) > MAX_LINE:
        raise UserError(f"{path} has a line of more than {MAX_LINE:,} characters")
    return text


def read_records(path: Path, data: bytes, question_field: str = "question") -> list[Record]:
    """The objects of JSON Lines, of a JSON array, or of the one array that an object holds."""
    text = json_text(path, data)
    try:
        values = list(json_values(text))
    except UserError as error:
        raise UserError(f"{path}, {error}") from None
    offset, only = values[0]
    if len(values) == 1 and isinstance(only, dict):
        members = json_values(text, offset + 1)
        arrays = [(at, v) for at, v in members if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(arrays) == 1 and Record("", only).get(question_field.split(",")[0]) is None:
            offset, only = arrays[0]
    if len(values) == 1 and isinstance(only, list):
        values = list(json_values(text, offset + 1))
    records, line, previous = [], 1, 0
    for offset, value in values:
        line, previous = line + text.count("\n", previous, offset), offset
        records.append(Record(f"{path}, line {line}", value))
        if not isinstance(value, dict):
            raise records[-1].error("expected a JSON object")
    if not records:
        raise UserError(f"{path} holds no problems")
    return records


def read_options(record: Record, paths: str) -> list[tuple[str, str]]:
    """The (label, text) of each option. Options that have no label get their letter."""
    if paths == Layout.choices_field and not record.get(paths):
        return []
    options = [record.require(path) for path in paths.split(",")]
    listed = options[0] if len(options) == 1 else options
    if isinstance(listed, dict):  # parallel lists of labels and texts, or text by label
        labels, texts = (Record(record.where, listed).get(key) for key in ("label", "text"))
        pairs = zip(labels, texts, strict=False) if isinstance(labels, list) and texts else listed.items()
        listed = [{"label": label, "text": text} for label, text in pairs]
    if not isinstance(listed, list) or not 2 <= len(listed) <= len(LETTERS):
        raise record.error(f"{paths!r} must be a list of 2 to {len(LETTERS)} options")
    result = []
    for letter, item in zip(LETTERS, listed, strict=False):
        if isinstance(item, dict):
            inner = Record(record.where, item)
            label = inner.get("label")
            result.append((letter if label is None else str(label), str(inner.require("text"))))
        else:
            result.append((letter, re.sub(rf"(?i)^\s*(?:\(?{letter}\)|{letter}[.:] )\s*", "", str(item))))
    return result


def read_gold(value: Any, answer_type: str, options: Sequence[tuple[str, str]] = ()) -> str | None:
    """A gold answer in canonical form, or None if it is not of this type."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, str | int | float):
        return None
    _, marker, text = respell(str(value)).rpartition("####")
    text = text.strip()
    if answer_type == "number":
        return stated_number(text, "") if marker else bare_number(text)
    if answer_type == "yesno":
        return {"yes": "yes", "true": "yes", "no": "no", "false": "no"}.get(text.lower().rstrip("."))
    if answer_type == "text":
        return plain_text(text)
    names = [label.casefold() for label, _ in options] or list(LETTERS[:10].lower())
    if (label := text.strip("().").casefold()) in names:
        return LETTERS[names.index(label)]
    # A bare integer could count from 0 or from 1, or be an option's text, so it is not guessed.
    words = [plain_text(words) for _, words in options] if isinstance(value, str) else []
    return LETTERS[words.index(plain_text(text))] if plain_text(text) in words else None


def guess_type(questions: Sequence[str], golds: Sequence[Any]) -> str:
    """The type that most gold answers have, so that a stray one is an error, not a new type."""
    for answer_type in ("yesno", "number", "choice"):
        if 2 * sum(read_gold(gold, answer_type) is not None for gold in golds) >= max(1, len(golds)):
            return answer_type
    if not golds and all(map(lists_options, questions)):
        return "choice"
    return "number" if not golds and any(re.search(r"\d", q) for q in questions) else "text"


def lists_options(question: str) -> bool:
    return all(re.search(rf"(?i)(?:^|\W|\\n){letter}[).:]", question) for letter in "AB")


def read_question(record: Record, paths: str, options: Sequence[tuple[str, str]]) -> str:
    parts = [record.require(path) for path in paths.split(",")]
    if inner := next((part for part in parts if not isinstance(part, str | int | float)), None):
        names = ", ".join(inner) if isinstance(inner, dict) else "a list"
        raise record.error(f"the question is not text but holds {names}: set --question-field")
    lines = [f"({letter}) {text}" for letter, (_, text) in zip(LETTERS, options, strict=False)]
    return "\n".join([" ".join(str(part).strip() for part in parts), *lines])


def has_gold(records: Sequence[Record], answer_field: str) -> bool:
    """Under the default name, no field that could be a gold answer means that there are none."""
    if answer_field != Layout.answer_field:
        return bool(answer_field)
    likely = re.compile("(?i)answer|correct|solution|target|label|gold|truth")
    return any(likely.search(key) for record in records for key in record.content)


def read_problems(records: Sequence[Record], layout: Layout) -> tuple[list[Problem], str]:
    """The problems and their answer type. Gold answers are all there or all absent."""
    options = [read_options(record, layout.choices_field) for record in records]
    questions = [read_question(r, layout.question_field, o) for r, o in zip(records, options, strict=True)]
    golds = []
    if has_gold(records, layout.answer_field):
        golds = [record.require(layout.answer_field) for record in records]
    answer_type = layout.answer_type or ("choice" if any(options) else guess_type(questions, golds))
    problems = [Problem(question, None) for question in questions]
    for index, gold in enumerate(golds):
        if (canonical := read_gold(gold, answer_type, options[index])) is None:
            expected = "the label or text of an option" if answer_type == "choice" else answer_type
            raise records[index].error(
                f"cannot read the gold answer {clip(repr(gold), 80)} as {expected}. "
                "Correct it, or set --answer-field or --answer-type"
            )
        problems[index] = Problem(questions[index], canonical)
    return problems, answer_type


def load_problems(path: Path, layout: Layout = Layout()) -> tuple[list[Problem], str]:
    """The problems of a file, fit to put to a model, and their answer type."""
    records = read_records(path, path.read_bytes(), layout.question_field)
    problems, answer_type = read_problems(records, layout)
    if answer_type == "choice" and not all(lists_options(problem.question) for problem in problems):
        raise UserError(
            "the answers are letters, but the model would see no options: "
            "set --choices-field, or --answer-type text"
        )
    return problems, answer_type


def resolve_prompt(settings: Settings, answer_type: str) -> str:
    if settings.prompt is not None:
        if "{question}" not in settings.prompt:
            raise UserError("the prompt must hold {question}, where each question goes")
        return settings.prompt
    ending = ANSWER_TYPES[answer_type].ending
    body = "Q: {question}\nA:" if settings.raw else "{question}"
    # With the instruction first, all prompts share it, and it is prefilled once.
    return f"Solve this problem step by step. On the last line, write #### and then {ending}.\n\n{body}"


def fill_prompt(template: str, question: str) -> str:
    """Not str.format, so that other braces, as in \\boxed{}, stay as they are."""
    return template.replace("{question}", question)


def question_label(settings: Settings) -> str:
    """How the prompt introduces a question, and so how a base model will start the next."""
    found = re.search(r"(?m)^(\S.{0,30}[:：])\s*\{question\}", settings.prompt or "")
    return found[1] if found else "Q:"


def opened_thinking(prompt: str) -> str:
    """Some prompts and templates open <think> themselves, which the parser must know."""
    return "<think>" if prompt.rstrip().endswith("<think>") else ""


# ======================================================================================
# Samplers: requests in, completions out as they finish
# ======================================================================================


class Request(NamedTuple):
    problem: int
    sample: int | None  # None is the greedy completion

    def random(self, seed: int) -> np.random.Generator:
        """A stream of its own, so that a resumed or larger run never replays a draw."""
        return np.random.default_rng([seed, self.problem, 0 if self.sample is None else self.sample + 1])


class Completion(NamedTuple):
    text: str
    tokens: int | None = None  # tokens and logprob both include the end-of-text token
    logprob: float | None = None
    finish: str = "stop"


def end_at_new_question(completion: Completion, settings: Settings) -> Completion:
    """With --raw, a reply that goes on to a question of its own has finished there."""
    text = before_new_question(completion.text, question_label(settings))
    return completion if text == completion.text else completion._replace(text=text, finish="stop")


# A sampler's `generate` drains a queue, which its caller may add to between completions,
# and reports new tokens to a callback.
Finished = Iterator[tuple[Request, Completion]]
Tick = Callable[[int], object]

# ---- Loading a model -----------------------------------------------------------------


@cache
def import_mlx() -> None:
    """MLX's Linux wheel uses a very slow reference BLAS unless a better one is loaded first."""
    global mx
    if sys.platform == "linux":
        if "mlx.core" in sys.modules and not hasattr(ctypes.CDLL(None), "cblas_sgemm"):
            tell("warning: MLX was imported too early to use OpenBLAS, so a CPU is far slower.")
            tell("Restart Python, and call self_consistency.import_mlx() before importing mlx or mlx_lm.")
        try:
            ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
        except OSError:
            tell("warning: a CPU is far slower without OpenBLAS (apt install libopenblas0)")
    try:
        import mlx.core as mx
    except ImportError as error:
        raise UserError(
            f"cannot load MLX ({error}). It needs Apple Silicon with macOS 14 and an arm64 Python, "
            "or Linux. Without it, use --base-url"
        ) from None

    @atexit.register
    def finish_step() -> None:
        """After Ctrl-C a step is still running, and OpenBLAS can hang if it shuts down in mid-product."""
        with suppress(RuntimeError):
            mx.synchronize()


def load_model(settings: Settings) -> tuple[Any, Any, float]:
    """The model, with its weights not yet read, its tokenizer and its context length."""
    import_mlx()
    from mlx_lm.utils import dequantize_model, load

    try:
        loaded: Any = load(settings.model, {"trust_remote_code": False}, lazy=True, return_config=True)
    except Exception as error:  # the hub, transformers and mlx-lm each raise their own kinds
        raise UserError(
            f"cannot load the model {settings.model}: {' '.join(str(error).split())}\n"
            "Check the name and your network connection, or give --model a local folder."
        ) from error
    model, tokenizer, config = loaded
    if mx.default_device() == mx.cpu:  # only float32 products go through BLAS
        model = dequantize_model(model)
        model.set_dtype(mx.float32)
    config = config | config.get("text_config", {})
    return model, tokenizer, config.get("max_position_embeddings") or config.get("n_positions") or math.inf


def weights(model: Any) -> list[mx.array]:
    from mlx.utils import tree_flatten

    return list(dict(tree_flatten(model.parameters())).values())


def read_weights(model: Any) -> None:
    """One at a time, so that a conversion never holds two copies of the model."""
    for weight in weights(model):
        mx.eval(weight)
    mx.clear_cache()
    # Only the weights: wiring buffers that come and go has been seen to crash macOS.
    mx.set_wired_limit(sum(weight.nbytes for weight in weights(model)))


def encode_prompt(tokenizer: Any, prompt: str, settings: Settings) -> list[int]:
    if settings.raw:
        return list(tokenizer.encode(prompt))
    if not tokenizer.has_chat_template:
        raise UserError("this model has no chat template: add --raw")
    message = {"role": "user", "content": prompt}
    return list(tokenizer.apply_chat_template([message], add_generation_prompt=True))


# ---- Drawing tokens ------------------------------------------------------------------

BLOCK = 128  # tokens in one block of the vocabulary
NEGLIGIBLE = 2**-24  # a chance below the resolution of a float32 random number


def in_blocks(values: mx.array) -> mx.array:
    """[rows, tokens] to [rows, blocks, BLOCK]. Two short sums keep float32 accurate."""
    if lacking := -values.shape[1] % BLOCK:
        values = mx.pad(values, [(0, 0), (0, lacking)])
    return values.reshape(len(values), -1, BLOCK)


def block_sums(term: Callable[[mx.array, mx.array], mx.array]) -> Callable[[mx.array, mx.array], mx.array]:
    """A function that adds up `term(masses, argument)` over each block.

    MLX cannot fuse a reduction, but it can fuse the sum of four quarters, which spares most of the writing.
    """

    @partial(mx.compile, shapeless=True)
    def folded(quarters: Iterable[mx.array], argument: mx.array) -> mx.array:
        a, b, c, d = (term(quarter, argument) for quarter in quarters)
        return (a + b) + (c + d)

    return lambda masses, argument: folded(mx.split(in_blocks(masses), 4, axis=2), argument).sum(axis=2)


def pick(values: mx.array, columns: mx.array) -> mx.array:
    return mx.take_along_axis(values, columns, axis=1)


def weighted_index(weights: mx.array, uniforms: mx.array) -> mx.array:
    running = mx.cumsum(weights, axis=-1)
    return (running > uniforms * running[..., -1:]).argmax(axis=-1)


class Draw:
    """Draws tokens as mlx-lm's `make_sampler` would: the cuts first, then the temperature.

    It never reads a value from the device, so it is queued with the forward pass.
    A token's mass is its probability before temperature, over that of the likeliest token.
    """

    def __init__(self, settings: Settings) -> None:
        self.top_p, self.top_k = settings.top_p, settings.top_k
        self.exponent = mx.array(1 / max(settings.temperature, 1e-30))
        self.all_greedy = settings.temperature == 0
        # Up to temperature 1, a proposal is in the nucleus with a chance of at least top-p.
        rarely_rejects = self.top_p == 1 or (settings.temperature <= 1 and self.top_p >= 0.5)
        self.sorts = self.top_k > 0 or not rarely_rejects
        self.halvings = 0  # of the search among 2 ** halvings - 1 proposals
        if self.top_p < 1 and not self.sorts:
            self.halvings = math.ceil(math.log(NEGLIGIBLE, 1 - self.top_p)).bit_length()
        # On a CPU, power is three times as fast as exp.
        self.masses = mx.compile(
            lambda logits, peak: math.e ** (logits.astype(mx.float32) - peak), shapeless=True
        )
        self.block_weights = block_sums(lambda masses, exponent: masses**exponent)
        self.block_masses_above = block_sums(lambda masses, level: masses * (masses > level))

    def __call__(self, logits: mx.array, streams: Sequence[np.random.Generator | None]) -> mx.array:
        """[rows, vocabulary] logits to [2, rows]: tokens, and log-probabilities before temperature.

        A row with no stream is greedy.
        """
        likeliest = logits.argmax(axis=1, keepdims=True)
        masses = self.masses(logits, pick(logits, likeliest))
        totals = in_blocks(masses).sum(axis=2).sum(axis=1, keepdims=True)
        uniforms = np.zeros((len(streams), max(1, 2**self.halvings - 1), 2), np.float32)
        for row, stream in zip(uniforms, streams, strict=True):
            if stream:
                stream.random(dtype=np.float32, out=row)
        method = self.by_sorting if self.sorts else self.by_rejection
        drawn, valid = method(masses, self.top_p * totals, mx.array(uniforms))
        sampled = mx.array([[stream is not None and not self.all_greedy] for stream in streams])
        tokens = mx.where(sampled & valid, drawn, likeliest)
        logprobs = mx.log(pick(masses, tokens) / totals)
        return mx.stack([tokens.astype(mx.float32), logprobs]).squeeze(2)

    def propose(self, masses: mx.array, uniforms: mx.array) -> mx.array:
        """[rows, proposals] tokens at the temperature: for each a block, then a token in it."""
        blocks = in_blocks(masses)
        chosen = weighted_index(self.block_weights(masses, self.exponent)[:, None], uniforms[..., :1])
        inside = blocks[mx.arange(len(blocks))[:, None], chosen]  # [rows, proposals, BLOCK]
        return chosen * BLOCK + weighted_index(inside**self.exponent, uniforms[..., 1:])

    def by_rejection(self, masses: mx.array, nucleus: mx.array, uniforms: mx.array) -> tuple[mx.array, ...]:
        """The first proposal whose likelier tokens hold less than the nucleus's mass.

        There are enough proposals that the chance of having none is negligible. The rejected
        ones are the least likely, so a binary search finds them all in a few passes.
        """
        proposals = self.propose(masses, uniforms)
        levels = pick(masses, proposals)
        ascending = mx.sort(levels, axis=1)
        rejected = mx.zeros(nucleus.shape, mx.int32)
        highest_rejected = mx.zeros(nucleus.shape)
        for halving in reversed(range(self.halvings)):
            level = pick(ascending, rejected + (2**halving - 1))
            ahead = self.block_masses_above(masses, level[..., None]).sum(axis=1, keepdims=True)
            outside = ahead >= nucleus
            rejected += outside * 2**halving
            highest_rejected = mx.where(outside, level, highest_rejected)
        accepted = levels > highest_rejected
        first = accepted.argmax(axis=1, keepdims=True)
        return pick(proposals, first), pick(accepted, first)

    def by_sorting(self, masses: mx.array, nucleus: mx.array, uniforms: mx.array) -> tuple[mx.array, ...]:
        """The k likeliest tokens lie in the k blocks with the highest peaks, so only those are sorted."""
        blocks, k = in_blocks(masses), self.top_k or None
        best = mx.sort(mx.argsort(-blocks.max(axis=2), axis=1)[:, :k], axis=1)
        candidates = blocks[mx.arange(len(blocks))[:, None], best].flatten(1)
        order = mx.argsort(-candidates, axis=1)[:, :k]
        descending = pick(candidates, order)
        if self.top_p < 1:
            inside = mx.cumsum(descending, axis=1, inclusive=False) < nucleus
            least = pick(descending, inside.sum(axis=1, keepdims=True) - 1)
            descending = descending * (descending >= least)  # ties with the least stay in
        rank = self.propose(descending, uniforms)
        place = pick(order, rank)
        return pick(best, place // BLOCK) * BLOCK + place % BLOCK, pick(descending, rank) > 0


# ---- Attention in waves --------------------------------------------------------------

MAX_WAVES = 6
GROWTH, MLX_LM_GROWTH = 64, 256  # tokens by which a wave's arrays grow, and mlx-lm's caches
FUSED_QUERIES = 8  # the longest sequence of queries that Metal's decoding kernel takes


def new_wave(parts: Sequence[Sequence[mx.array]]) -> Any:
    """A cache of these keys and values, each [rows, kv heads, tokens, head size], padded on the left."""
    from mlx_lm.models.cache import KVCache

    length = max(keys.shape[2] for keys, _ in parts)

    def padded(array: mx.array) -> mx.array:
        return mx.pad(array, [(0, 0), (0, 0), (length - array.shape[2], GROWTH), (0, 0)])

    wave = KVCache()
    wave.step, wave.offset, wave.shared_prompt = GROWTH, length, None
    wave.keys = mx.concatenate([padded(keys) for keys, _ in parts])
    wave.values = mx.concatenate([padded(values) for _, values in parts])
    return wave


class WaveCache:
    """Stands in for mlx-lm's BatchKVCache, which pads every row to the longest.

    Here neighbouring rows of similar length form a wave, padded only to its own longest. The model
    gets lists for keys, values and mask: one that does more than pass them on to `attention` raises.
    """

    state = ()  # nothing to evaluate: the logits depend on every array here

    def __init__(self, prefilled: Any, rows: int, max_waves: int) -> None:
        prompt = prefilled.keys_and_values()
        copies = [mx.broadcast_to(array, (rows, *array.shape[1:])) for array in prompt]
        self.lengths = np.full(rows, prefilled.offset, np.int32)
        self.waves, self.max_waves = [new_wave([copies])], max_waves
        if mx.default_device() == mx.cpu:  # it has no fused kernel to feed, so rows can share their prompt
            self.max_waves = sys.maxsize
            if rows > 1:
                self.waves = [new_wave([[array[:, :, :0] for array in copies]])]
                self.waves[0].shared_prompt = prompt

    @property
    def offset(self) -> mx.array:
        return mx.array(self.lengths)

    @property
    def nbytes(self) -> int:
        return sum(wave.nbytes for wave in self.waves)

    def borders(self) -> list[int]:
        return list(accumulate(len(wave.keys) for wave in self.waves[:-1]))

    def make_mask(self, _length: int, window_size: int | None = None, **_: object) -> list[mx.array | None]:
        if window_size:
            return []
        masks = []
        for wave, lengths in zip(self.waves, np.split(self.lengths, self.borders()), strict=True):
            visible = np.arange(wave.offset + 1) >= wave.offset - lengths[:, None, None, None]
            masks.append(None if visible.all() else mx.array(visible))  # [rows, 1, 1, tokens]
        return masks

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[list[mx.array], list[mx.array]]:
        self.lengths = self.lengths + 1
        parts = zip(self.waves, mx.split(keys, self.borders()), mx.split(values, self.borders()), strict=True)
        fetched = [wave.update_and_fetch(new_keys, new_values) for wave, new_keys, new_values in parts]
        return [keys for keys, _ in fetched], [values for _, values in fetched]

    def extend(self, other: WaveCache) -> None:
        """Each wave costs a kernel call, so past the limit the two that need least padding merge."""

        def padding(index: int) -> int:
            shorter, longer = sorted(self.waves[index : index + 2], key=lambda wave: wave.offset)
            return int(len(shorter.keys) * (longer.offset - shorter.offset))

        self.waves += other.waves
        self.lengths = np.concatenate([self.lengths, other.lengths])
        while len(self.waves) > self.max_waves:
            first = min(range(len(self.waves) - 1), key=padding)
            pair = slice(first, first + 2)
            self.waves[pair] = [new_wave([wave.keys_and_values() for wave in self.waves[pair]])]

    def filter(self, indices: list[int]) -> None:
        """Keep these rows. Only a wave that loses some is copied."""
        kept = np.zeros(len(self.lengths), bool)
        kept[indices] = True
        borders, waves = self.borders(), []
        parts = zip(self.waves, np.split(kept, borders), np.split(self.lengths, borders), strict=True)
        for wave, staying, lengths in parts:
            if not staying.any():
                continue
            if not staying.all():
                rows = mx.array(np.flatnonzero(staying))
                unused = max(0, wave.offset - int(lengths[staying].max()))
                wave.keys = wave.keys[:, :, unused:][rows]
                wave.values = wave.values[:, :, unused:][rows]
                wave.offset -= unused
            waves.append(wave)
        self.waves, self.lengths = waves, self.lengths[kept]


def attend_on_cpu(
    queries: mx.array, keys: mx.array, values: mx.array, prompt: Sequence[mx.array]
) -> mx.array:
    """For scaled [rows, kv heads, group, head size] queries, of rows that share their prompt."""

    def times_prompt(left: mx.array, right: mx.array) -> mx.array:
        return (left.swapaxes(0, 2) @ right).swapaxes(0, 2)

    on_prompt = times_prompt(queries, prompt[0].swapaxes(2, 3))
    scores = mx.concatenate([on_prompt, queries @ keys.swapaxes(2, 3)], axis=3)
    shares = math.e ** (scores - scores.max(axis=3, keepdims=True))
    of_prompt, of_own = mx.split(shares, [on_prompt.shape[3]], axis=3)
    return (times_prompt(of_prompt, prompt[1]) + of_own @ values) / shares.sum(axis=3, keepdims=True)


def attention(
    queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any, sinks: Any = None
) -> mx.array:
    """Replaces mlx-lm's attention helper, since a cache has no other way to see the queries."""
    from mlx_lm.models.base import scaled_dot_product_attention

    if not isinstance(cache, WaveCache):
        usual: mx.array = scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)
        return usual
    if sinks is not None:
        raise TypeError("waves take no attention sinks")
    rows, heads, _, head_size = queries.shape
    group = heads // keys[0].shape[1]
    if group <= FUSED_QUERIES or mx.default_device() == mx.cpu:  # one read of the keys serves the group
        queries = queries.reshape(rows, -1, group, head_size)
    mixed = []
    for wave, q, k, v, visible in zip(
        cache.waves, mx.split(queries, cache.borders()), keys, values, mask, strict=True
    ):
        if wave.shared_prompt:
            mixed.append(attend_on_cpu(q * scale, k, v, wave.shared_prompt))
        else:
            mixed.append(mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=visible))
    return mx.concatenate(mixed).reshape(rows, heads, 1, -1)


def swiglu_on_cpu(gate: mx.array, x: mx.array) -> mx.array:
    return gate * x / (1 + math.e**-gate)


def rebind_helpers(model: Any) -> None:
    """Models import mlx-lm's helpers by name, so each model's own module must be changed."""
    from mlx_lm.models import activations, base

    for layer in model.modules():
        names = vars(sys.modules[type(layer).__module__])
        if names.get("scaled_dot_product_attention") is base.scaled_dot_product_attention:
            names["scaled_dot_product_attention"] = attention
        if names.get("swiglu") in (activations.swiglu, swiglu_on_cpu):
            names["swiglu"] = swiglu_on_cpu if mx.default_device() == mx.cpu else activations.swiglu


# ---- Memory --------------------------------------------------------------------------

SPARE_BUFFERS = 256 * 2**20  # bytes that MLX may keep for reuse
WORKSPACE = 2 * SPARE_BUFFERS  # those, and the activations of a prefill
OTHER_PROGRAMS = 5 * 2**30  # bytes that a default batch leaves to macOS, Python and whatever else is open
USUAL_LENGTH = 256  # tokens in a completion


class Memory(NamedTuple):
    """In bytes: what the rows of a batch may use, and what they take."""

    spare: int
    per_row: int
    per_token: int

    def row(self, tokens: int) -> int:
        return self.per_row + self.per_token * tokens


def memory_limit() -> int:
    """The most bytes that the weights and the batch may use: four fifths of what the device offers."""
    device = mx.device_info()
    available = int(device.get("max_recommended_working_set_size") or device.get("free_memory") or 0)
    if not available:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with suppress(OSError, ValueError):  # Linux knows what is free, and a container has a limit
            available = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
            available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available * 4 // 5


def plan_memory(model: Any, longest_row: int, considerate: bool) -> Memory:
    """From shapes alone, so that a job too large is refused before any weight is read."""
    from mlx_lm.models.cache import make_prompt_cache

    cache_bytes = []
    for length in (2, 3):
        caches = make_prompt_cache(model)
        vocabulary = model(mx.zeros((1, length), mx.int32), cache=caches).shape[-1]
        cache_bytes.append(sum(layer.merge([layer]).nbytes for layer in caches))
    # A draw holds up to eight float32 vocabularies.
    memory = Memory(0, per_row=cache_bytes[0] + 32 * vocabulary, per_token=cache_bytes[1] - cache_bytes[0])
    fixed = sum(weight.nbytes for weight in weights(model)) + WORKSPACE
    least = fixed + memory.row(longest_row) * 5 // 4  # a fifth is left for copies in flight
    budget = memory_limit()
    if least > budget:
        raise UserError(
            f"too little memory: this needs {least / 1e9:.1f} GB and can use {budget / 1e9:.1f} GB. "
            "Choose a smaller model or lower --max-tokens"
        )
    # Metal's working set is fixed for a Mac, whatever other programs hold of its memory.
    if considerate and (installed := mx.device_info().get("memory_size")):
        budget = min(budget, max(least, int(installed) - OTHER_PROGRAMS))
    return memory._replace(spare=(budget - fixed) * 4 // 5)


# ---- The batch -----------------------------------------------------------------------

PREFILL_CHUNK = 512


def prefill(model: Any, tokens: Sequence[int], caches: list[Any] | None = None) -> list[Any]:
    """New caches, or a copy of `caches`, that have read `tokens`. The logits are never computed."""
    from mlx_lm.models.cache import make_prompt_cache

    caches = copy.deepcopy(caches) if caches else make_prompt_cache(model)
    for start in range(0, len(tokens), PREFILL_CHUNK):
        model(mx.array([tokens[start : start + PREFILL_CHUNK]]), cache=caches)
        mx.async_eval([layer.state for layer in caches])
    return caches


@dataclass
class Row:
    """A completion in progress."""

    request: Request
    stream: np.random.Generator | None
    prompt: list[int]
    steps_left: int
    tokens: list[int] = field(default_factory=list)
    logprob: float = 0.0
    done: bool = False


class Batch:
    """Rows that take their steps together. With no waves, it uses mlx-lm's own batch caches."""

    def __init__(self, model: Any, draw: Draw, max_waves: int) -> None:
        self.model, self.draw, self.max_waves = model, draw, max_waves
        self.rows: list[Row] = []
        self.caches: list[Any] = []  # one for each layer
        self.inputs = mx.zeros(0, mx.int32)  # each row's last token, which stays on the device

    def join(self, rows: list[Row], prefilled: list[Any]) -> None:
        """Add rows with the same tokens so far, all but the last of which `prefilled` has read."""
        from mlx_lm.models.cache import KVCache

        for index, layer in enumerate(prefilled):
            if self.max_waves and type(layer) is KVCache:
                newcomers = WaveCache(layer, len(rows), self.max_waves)
            else:
                newcomers = layer.merge([layer] * len(rows))
            if self.rows:
                self.caches[index].extend(newcomers)
            else:
                self.caches.append(newcomers)
        last_tokens = mx.array([(row.tokens or row.prompt)[-1] for row in rows])
        self.inputs = mx.concatenate([self.inputs, last_tokens])
        self.rows = self.rows + rows  # a new list: the running step still holds the old one

    def keep(self, indices: list[int]) -> None:
        if not indices:
            self.caches = []
        for layer in self.caches:
            layer.filter(indices)
        self.inputs = self.inputs[mx.array(indices)] if indices else mx.zeros(0, mx.int32)
        self.rows = [self.rows[index] for index in indices]

    def forward(self) -> mx.array:
        logits: mx.array = self.model(self.inputs[:, None], cache=self.caches)
        return logits.squeeze(1)  # [rows, vocabulary]

    def step(self) -> mx.array:
        """Queue a forward pass and its draw, without waiting for either."""
        drawn = self.draw(self.forward(), [row.stream for row in self.rows])
        self.inputs = drawn[0].astype(mx.int32)
        # A cache's counters must be evaluated too, or their graph grows without end.
        mx.async_eval(drawn, [layer.state for layer in self.caches])
        for row in self.rows:
            row.steps_left -= 1
        return drawn


class Scheduler:
    """Chooses the rows of each step, within a size and within memory."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.batch = decoder, decoder.new_batch()
        self.size: float = decoder.first_size  # the rows allowed now
        self.paused: list[Row] = []  # set aside for lack of memory, the oldest last
        self.prefilled: dict[int, list[Any]] = {}  # by problem, while it has rows
        # What all prompts open with, such as worked examples, is prefilled once for the run.
        self.opening = os.path.commonprefix([prompt[:-1] for prompt in decoder.prompts])
        self.opened = prefill(decoder.model, self.opening)

    def read(self, tokens: list[int]) -> list[Any]:
        """Caches for all but the last token, which is the input of the next step."""
        return prefill(self.decoder.model, tokens[len(self.opening) : -1], self.opened)

    def forget_prompts(self) -> None:
        unfinished = {row.request.problem for row in self.batch.rows}
        self.prefilled = {p: caches for p, caches in self.prefilled.items() if p in unfinished}

    def crowded(self) -> bool:
        """Whether the next step could outgrow memory. A row on its own is known to fit."""
        caches, rows, memory = self.batch.caches, len(self.batch.rows), self.decoder.memory
        held = sum(layer.nbytes for layer in chain(caches, *self.prefilled.values()))
        growth = GROWTH if all(type(layer) is WaveCache for layer in caches) else MLX_LM_GROWTH
        return rows > 1 and held + rows * memory.row(growth) > memory.spare

    def retire(self) -> None:
        """Ended rows leave a few at a time, since a batch that keeps its shape reuses its buffers."""
        rows = self.batch.rows
        going = [index for index, row in enumerate(rows) if row.steps_left and not row.done]
        ended = len(rows) - len(going)
        if ended >= max(1, len(rows) // 16) or not all(row.steps_left for row in rows):
            self.batch.keep(going)
            # After a pause the batch grows back slowly, so that it is not soon crowded again.
            self.size = min(self.decoder.batch_size, self.size + ended / 8)
        self.paused = [row for row in self.paused if not row.done]

    def admit(self, queue: deque[Request]) -> None:
        while (self.paused or queue) and (room := int(self.size) - len(self.batch.rows)):
            if self.crowded():
                return
            if self.paused:
                row = self.paused.pop()
                self.batch.join([row], self.read(row.prompt + row.tokens))
                continue
            problem, rows = queue[0].problem, list[Row]()
            while queue and queue[0].problem == problem and len(rows) < room:
                rows.append(self.decoder.new_row(queue.popleft()))
            if problem not in self.prefilled:
                self.forget_prompts()
                self.prefilled[problem] = self.read(rows[0].prompt)
            self.batch.join(rows, self.prefilled[problem])

    def make_room(self) -> None:
        """Pause the newest rows. They keep their tokens: a fresh start would favour short replies."""
        while self.crowded():
            self.paused.append(self.batch.rows[-1])
            self.batch.keep(list(range(len(self.batch.rows) - 1)))
            self.forget_prompts()
            self.size = len(self.batch.rows)


# ---- The MLX decoder -----------------------------------------------------------------

COLON = re.compile("[:：]")


class Timings(NamedTuple):
    """What one question costs on a device, in seconds."""

    device: str
    prefill: float
    rows: list[int]
    step: list[float]  # for each number of rows


def batch_agrees(batch: Batch, prompt: list[int]) -> bool:
    """Whether a few steps, of rows that join, are padded and leave, match one plain pass of the model."""
    tokens = list(islice(cycle(prompt), 24))
    expected = batch.model(mx.array([tokens]))[0]  # [tokens, vocabulary]
    for length, rows in ((20, 4), (7, 4), (12, 3)):  # no model has 11 heads, so nothing broadcasts by luck
        row = Row(Request(0, None), None, tokens[:length], steps_left=0)
        batch.join([row] * rows, prefill(batch.model, tokens[: length - 1]))
    errors = []
    for step in range(3):
        positions = mx.array([len(row.prompt) - 1 + step for row in batch.rows])
        batch.inputs = mx.array(tokens)[positions]
        wanted = expected[positions].astype(mx.float32)
        errors.append(((batch.forward() - wanted).std(axis=1) / wanted.std(axis=1)).max().item())
        batch.keep(list(range(len(batch.rows) - 1)))
    # GPUs may multiply float32 at the precision of float16.
    rounding = 16 * max(mx.finfo(expected.dtype).eps, mx.finfo(mx.float16).eps)
    return not mx.isnan(expected).any().item() and np.max(errors) <= rounding


class Decoder:
    """Continuous batching on mlx-lm's models, with each prompt prefilled once."""

    libraries = ("mlx", "mlx-lm", "transformers")

    def __init__(self, settings: Settings, runtime: Runtime, prompts: Sequence[str]) -> None:
        self.settings = settings
        self.model, self.tokenizer, context = load_model(settings)
        self.prompts = [encode_prompt(self.tokenizer, prompt, settings) for prompt in prompts]
        self.check_prompts(context)
        self.device = str(mx.device_info().get("device_name", mx.default_device()))
        self.draw = Draw(settings)
        self.size_batch(runtime.batch_size)
        mx.set_cache_limit(SPARE_BUFFERS)
        read_weights(self.model)
        rebind_helpers(self.model)
        self.max_waves = MAX_WAVES
        self.check_batching()

    def unbatchable(self) -> UserError:
        return UserError(f"mlx-lm cannot batch {self.settings.model}: serve it, and use --base-url")

    def check_prompts(self, context: float) -> None:
        for problem, prompt in enumerate(self.prompts):
            if not 2 <= len(prompt) <= context - self.settings.max_tokens:
                raise UserError(
                    f"the prompt of problem {problem} has {len(prompt)} tokens. It needs at least 2, "
                    f"and with --max-tokens {self.settings.max_tokens} must fit the model's context of "
                    f"{context}: change the prompt or lower --max-tokens"
                )

    def size_batch(self, wanted: int | None) -> None:
        """For completions of a usual length. The batch makes room for longer ones as they come."""
        prompt, max_tokens = max(map(len, self.prompts)), self.settings.max_tokens
        try:  # the prefill is kept beside the row, so the prompt counts twice
            self.memory = plan_memory(self.model, 2 * prompt + max_tokens, considerate=not wanted)
        except AttributeError as error:  # a kind of cache with no `merge`
            raise self.unbatchable() from error
        fitting = max(1, self.memory.spare // self.memory.row(prompt + min(max_tokens, USUAL_LENGTH)))
        # Metal multiplies 32 rows at a time, so 33 cost as much as 64.
        self.batch_size = wanted or min(128, fitting // 32 * 32 or fitting)
        self.first_size = min(self.batch_size, fitting)

    def check_batching(self) -> None:
        """Use the fastest way that agrees with plain mlx-lm, on this model and this device."""
        with suppress(Exception):  # a model that computes attention its own way fails in its own way
            if batch_agrees(Batch(self.model, self.draw, max_waves=2), self.prompts[0]):
                return
        self.max_waves = 0
        try:
            agrees = batch_agrees(self.new_batch(), self.prompts[0])
        except (ValueError, TypeError, AttributeError) as error:
            raise self.unbatchable() from error
        tell("The fast path does not match plain mlx-lm here, so this run uses mlx-lm's caches.")
        if not agrees:
            tell("Those do not match in a batch either, so it draws one completion at a time.")
            self.batch_size = self.first_size = 1

    def new_batch(self) -> Batch:
        return Batch(self.model, self.draw, self.max_waves)

    def new_row(self, request: Request) -> Row:
        stream = None if request.sample is None else request.random(self.settings.seed)
        return Row(request, stream, self.prompts[request.problem], self.settings.max_tokens)

    def timings(self, samples: int) -> Timings:
        """Time a middling prompt, and steps from the middle of a usual completion."""
        prompt = sorted(self.prompts, key=len)[len(self.prompts) // 2]
        mx.synchronize()
        started = time.perf_counter()
        caches = prefill(self.model, prompt[:-1])
        mx.synchronize()
        prefill_seconds = time.perf_counter() - started
        filler = islice(cycle(prompt), min(self.settings.max_tokens, USUAL_LENGTH) // 2)
        caches = prefill(self.model, list(filler), caches)
        most = min(samples, self.first_size)
        counts = [rows for rows in (1, 2, 4, 8, 16, 32, 64) if rows < most] + [most]
        steps = [self.time_step(caches, rows) for rows in counts]
        return Timings(self.device, round(prefill_seconds, 6), counts, steps)

    def time_step(self, prefilled: list[Any], rows: int) -> float:
        batch = self.new_batch()
        batch.join([self.new_row(Request(0, sample)) for sample in range(rows)], prefilled)
        running, ends = batch.step(), list[float]()
        while len(ends) < 4 or (len(ends) < 16 and ends[-1] - ends[0] < 0.25):
            queued = batch.step()
            mx.eval(running)
            ends.append(time.perf_counter())
            running = queued
        return round(float(np.median(np.diff(ends))), 6)

    def advance(self, row: Row, token: int, logprob: float) -> Completion | None:
        """Add a token to a row, and give its completion if that ends it."""
        if math.isnan(logprob):
            raise UserError(
                "the model gave NaN logits: its weights are damaged or overflow their precision. "
                "Try another conversion of the model"
            )
        row.tokens.append(token)
        row.logprob += logprob
        ended = token in self.tokenizer.eos_token_ids
        full = len(row.tokens) == self.settings.max_tokens
        # Every label of a new question ends in a colon, which spares decoding at most steps.
        if not (ended or full or (self.settings.raw and COLON.search(self.tokenizer.decode([token])))):
            return None
        text = opened_thinking(self.tokenizer.decode(row.prompt[-8:]))
        text += self.tokenizer.decode(row.tokens[:-1] if ended else row.tokens)
        completion = Completion(text, len(row.tokens), round(row.logprob, 4), "stop" if ended else "length")
        if self.settings.raw:
            completion = end_at_new_question(completion, self.settings)
        row.done = full or completion.finish == "stop"
        return completion if row.done else None

    def collect(self, rows: list[Row], drawn: mx.array, tick: Tick) -> Finished:
        """Wait for a step, and give a token to each of its rows that had not already ended."""
        tokens, logprobs = cast(list[list[float]], drawn.tolist())
        tick(sum(not row.done for row in rows))
        for row, token, logprob in zip(rows, tokens, logprobs, strict=True):
            if not row.done and (completion := self.advance(row, int(token), logprob)):
                yield row.request, completion

    def generate(self, queue: deque[Request], tick: Tick) -> Finished:
        """Each step is queued before the one before it is read, so the device never waits for Python."""
        scheduler = Scheduler(self)
        batch, running = scheduler.batch, None
        while queue or running or scheduler.paused:
            scheduler.retire()
            scheduler.admit(queue)
            scheduler.make_room()
            queued = (batch.rows, batch.step()) if batch.rows else None
            if running:
                yield from self.collect(*running, tick)
            running = queued


# ---- OpenAI-compatible servers -------------------------------------------------------

RETRIES = 5  # for a request that fails; the client backs off between them
OWN_FIELDS = {"model", "messages", "prompt", "temperature", "top_p", "max_tokens", "n", "seed", "stream"}


def public_url(url: str) -> str:
    """The address without the parts that can hold a secret."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
    except ValueError:
        pass
    raise UserError("--base-url must look like http://localhost:8080/v1")


class Credentials(NamedTuple):
    authorization: str | None  # the header
    query: dict[str, str]
    secrets: set[str]  # to strike from messages


def read_credentials(url: str, key_variable: str | None) -> Credentials:
    key = os.environ.get(key_variable, "").strip() if key_variable else ""
    if key_variable and not re.fullmatch("[!-~]+", key):
        raise UserError("--api-key-env must be the name of an environment variable that holds a key")
    parts = urlsplit(url)
    query = dict(parse_qsl(parts.query))
    login = unquote(f"{parts.username}:{parts.password or ''}") if parts.username else ""
    basic = base64.b64encode(login.encode()).decode()
    secrets = {key, basic, unquote(parts.password or parts.username or ""), *query.values()} - {""}
    return Credentials(f"Bearer {key}" if key else f"Basic {basic}" if basic else None, query, secrets)


def read_reply(reply: Any) -> Completion:
    """Raises LookupError, TypeError or AttributeError unless the reply is a completion."""
    choice = reply["choices"][0]
    if choice["finish_reason"] not in ("stop", "length"):
        raise LookupError(f"finish_reason is {choice['finish_reason']!r}")
    message = choice["message"] if "message" in choice else {"content": choice["text"]}
    if not isinstance(text := message.get("content") or "", str):
        raise TypeError("the content is not text")
    if thinking := message.get("reasoning") or message.get("reasoning_content"):
        text = f"<think>{thinking}</think>{text}" if text else f"<think>{thinking}"
    tokens = (reply.get("usage") or {}).get("completion_tokens")
    given = choice.get("logprobs") or {}
    logprobs = given.get("token_logprobs") or [item["logprob"] for item in given.get("content") or ()]
    whole = logprobs and tokens and abs(len(logprobs) - tokens) <= 1  # with or without end-of-text
    logprob = sum(logprobs) if whole and math.isfinite(sum(logprobs)) else None
    return Completion(text, None if tokens is None else int(tokens), logprob, choice["finish_reason"])


class Server:
    """One request for each completion, since servers ignore or cap `n`."""

    libraries = ("openai",)

    def __init__(self, settings: Settings, runtime: Runtime, prompts: Sequence[str]) -> None:
        try:
            import openai
        except ImportError:
            raise missing_extra("--base-url", "server") from None
        url = settings.base_url or ""
        self.settings, self.prompts, self.device = settings, prompts, public_url(url)
        self.batch_size = runtime.batch_size or 16
        if clash := sorted(OWN_FIELDS & set(settings.extra or ())):
            raise UserError(f"--extra cannot set {', '.join(clash)}: the experiment controls that")
        authorization, query, self.secrets = read_credentials(url, runtime.api_key_env)
        self.client = openai.OpenAI(
            base_url=self.device,
            api_key="unused",
            default_query=query,
            timeout=runtime.timeout,
            max_retries=RETRIES,
        )
        # The client fills headers from OPENAI_* variables, whatever the address. Send none of them.
        self.headers: Json = {name.lower(): openai.Omit() for name in self.client.default_headers}
        self.headers |= {"accept": "application/json", "content-type": "application/json"}
        self.headers["authorization"] = authorization or openai.Omit()

    def post(self, path: str, body: Json) -> Completion:
        for _ in range(3):  # the client retries failed requests, but not unusable replies
            reply = self.client.post(path, body=body, cast_to=object, options={"headers": self.headers})
            with suppress(LookupError, TypeError, AttributeError):
                return read_reply(reply)
        raise ValueError(f"its reply is not a finished completion: {reply}")

    def complete(self, request: Request) -> Completion:
        settings, prompt = self.settings, self.prompts[request.problem]
        body: Json = {"model": settings.model, "max_tokens": settings.max_tokens, "temperature": 0}
        if request.sample is not None:
            body |= {"temperature": settings.temperature, "top_p": settings.top_p}
            body |= {"top_k": settings.top_k} if settings.top_k else {}
        if settings.send_seeds:
            body["seed"] = int(request.random(settings.seed).integers(2**31))
        body = (settings.extra or {}) | body
        if not settings.raw:
            return self.post("/chat/completions", body | {"messages": [{"role": "user", "content": prompt}]})
        return self.continue_text(prompt, body | {"prompt": prompt})

    def continue_text(self, prompt: str, body: Json) -> Completion:
        stops = sorted({"\n" + question_label(self.settings), "\nQ:"})
        reply = self.post("/completions", {"stop": stops} | body)
        text = opened_thinking(prompt) + reply.text
        tokens_left = self.settings.max_tokens - (reply.tokens or 0)
        if reply.finish == "stop" and text.count("<think>") > text.count("</think>") and tokens_left > 0:
            # The server stopped inside <think>: go on from there, and find the end here.
            body = body | {"prompt": prompt + reply.text, "max_tokens": tokens_left}
            rest = self.post("/completions", body)
            tokens = reply.tokens and reply.tokens + (rest.tokens or 0)
            text, reply = text + rest.text, Completion("", tokens, None, rest.finish)
        return end_at_new_question(reply._replace(text=text), self.settings)

    def generate(self, queue: deque[Request], tick: Tick) -> Finished:
        replies: SimpleQueue[tuple[Request, Completion | Exception]] = SimpleQueue()

        def fetch(request: Request) -> None:
            try:
                replies.put((request, self.complete(request)))
            except Exception as error:
                replies.put((request, error))

        in_flight, failure = 0, None
        while in_flight or (queue and not failure):  # after a failure, keep what is under way
            while queue and not failure and in_flight < self.batch_size:
                # Daemon threads, unlike a pool's, do not hold up Ctrl-C until their reply comes.
                threading.Thread(target=fetch, args=[queue.popleft()], daemon=True).start()
                in_flight += 1
            request, reply = replies.get()
            in_flight -= 1
            if isinstance(reply, Exception):
                failure = failure or reply
            else:
                tick(reply.tokens or 0)
                yield request, reply
        if failure:
            raise self.explain(failure)

    def explain(self, failure: Exception) -> UserError:
        cause = f"{failure} {getattr(failure, 'body', None) or failure.__cause__ or ''}"
        for secret in sorted(self.secrets, key=len, reverse=True):
            cause = cause.replace(secret, "***")
        return UserError(
            f"a request to {self.device} failed: {clip(cause.strip(), 500)}\n"
            "Check the server and --model, then run the same command to go on."
        )


# ======================================================================================
# Cache: resuming is wanted minus stored
# ======================================================================================

FORMAT, FORMAT_VERSION = "self-consistency", 1
FIRST_BYTES = json.dumps({"format": FORMAT})[:-1].encode()


@dataclass
class Run:
    """What a cache or a plain pool holds. A plain pool has no settings and no time."""

    name: str
    answer_type: str
    problems: list[Problem] = field(default_factory=list)
    completions: dict[Request, Completion] = field(default_factory=dict)
    settings: Json | None = None
    plans: list[Plan] = field(default_factory=list)
    seconds: float | None = None
    has_greedy: bool = True
    devices: list[str] = field(default_factory=list)  # that drew the completions
    timings: Timings | None = None
    parsed: dict[Request, str | None] = field(default_factory=dict, repr=False)

    def answer(self, request: Request) -> str | None:
        if request not in self.parsed:
            text, _, _, finish = self.completions[request]
            question = self.problems[request.problem].question
            self.parsed[request] = extract_answer(text, self.answer_type, finish, question)
        return self.parsed[request]


def read_completion(record: Record) -> Completion:
    text, tokens, logprob, finish = (record.get(name) for name in Completion._fields)
    finish = str(finish or "stop").strip().lower()
    if not isinstance(text, str):
        raise record.error("a completion's 'text' must be a string")
    if tokens is not None and not (type(tokens) in (int, float) and 0 <= tokens < 1e9):
        raise record.error("a completion's 'tokens' must be a count")
    if logprob is not None and not (type(logprob) in (int, float) and -1e300 < logprob < 1e-3):
        raise record.error("a completion's 'logprob' must be a number up to 0")
    if finish not in ("stop", "length"):
        raise record.error("a completion's 'finish' must be stop or length")
    return Completion(text, None if tokens is None else int(tokens), logprob, finish)


def read_pool(name: str, records: Sequence[Record], layout: Layout) -> Run:
    problems, answer_type = read_problems(records, layout)
    run = Run(name, answer_type, problems)
    run.has_greedy = any(record.get("greedy") is not None for record in records)
    for problem, record in enumerate(records):
        samples = record.require("completions")
        if not isinstance(samples, list) or len(samples) > MAX_POOL:
            raise record.error(f"'completions' must be a list of at most {MAX_POOL:,}")
        items: list[tuple[int | None, Any]] = list(enumerate(samples))
        if run.has_greedy:
            if record.get("greedy") is None:
                raise record.error("'greedy' is missing here, though other lines have it")
            items.append((None, record.get("greedy")))
        for sample, item in items:
            content = item if isinstance(item, dict) else {"text": item}
            run.completions[Request(problem, sample)] = read_completion(Record(record.where, content))
    # The smallest pool is the one that every problem can fill.
    run.plans = [Plan(min(filter(None, (len(r.get("completions")) for r in records)), default=1))]
    return run


def read_settings(header: Record) -> Json:
    if (version := header.get("version")) != FORMAT_VERSION:
        raise header.error(
            f"this cache has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}: upgrade self-consistency"
        )
    numbers = [header.get(f"settings.{name}") for name in ("temperature", "top_p", "top_k", "max_tokens")]
    readable = header.get("settings.model") and str(header.get("settings.answer_type")) in ANSWER_TYPES
    if not readable or not all(isinstance(number, int | float) for number in numbers):
        raise header.error("the cache's settings are damaged")
    return dict(header.get("settings"))


def read_cache(name: str, records: Sequence[Record]) -> Run:
    settings = read_settings(records[0])
    run, seconds, device = Run(name, settings["answer_type"], settings=settings), 0.0, None
    for record in records[1:]:
        match record.content:
            case {
                "problem": int(problem),
                "sample": int() | None as sample,
                "seconds": float(spent) | int(spent),
            } if 0 <= problem < len(run.problems) and 0 <= (sample or 0) < MAX_POOL and 0 <= spent < 1e9:
                if Request(problem, sample) in run.completions:
                    raise record.error("this completion is there twice; delete the line")
                run.completions[Request(problem, sample)] = read_completion(record)
                seconds += spent
                if device and device not in run.devices:
                    run.devices.append(device)
            case {"id": int(index), "question": str(question), "answer": str() | None as gold} if (
                index == len(run.problems)
            ):
                run.problems.append(Problem(question, gold))
            case {
                "plan": {"samples": int(samples), "limit": int(limit), "early_stop": float() | None as stop}
            }:
                run.plans.append(Plan(samples, limit, stop))
                device = record.get("device")
                if timings := record.get("timings"):
                    run.timings = Timings(**timings)
            case _:
                raise record.error("this line of the cache is damaged; restore or delete it")
    run.seconds = seconds
    return run


def starts_as_cache(data: bytes) -> bool:
    return FIRST_BYTES.startswith(data.removeprefix(codecs.BOM_UTF8)[: len(FIRST_BYTES)])


def without_torn_line(data: bytes) -> bytes:
    """A cache, less a last line that a crash or a running writer has left incomplete."""
    last_line = data.rfind(b"\n") + 1
    try:
        json.JSONDecoder().raw_decode(data[last_line:].decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        return data[:last_line]
    return data


def load(path: str | Path, layout: Layout = Layout()) -> Run:
    """Read a cache or a plain pool."""
    path = Path(path)
    data = path.read_bytes()
    data = without_torn_line(data) if starts_as_cache(data) else data
    records = read_records(path, data, layout.question_field)
    if records[0].get("format") != FORMAT:
        return read_pool(str(path), records, layout)
    run = read_cache(str(path), records)
    if layout not in (Layout(), Layout(answer_type=run.answer_type)):
        raise UserError(f"{path} is a cache, whose fields and answer type ({run.answer_type}) are fixed")
    return run


def differences(first: Json, second: Json) -> dict[str, tuple[Any, Any]]:
    pairs = {key: (first.get(key), second.get(key)) for key in first | second}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def contrast(first: Any, second: Any) -> tuple[str, str]:
    """Two values for a message; long ones from just before they part."""
    a, b = (json.dumps(value, ensure_ascii=False) for value in (first, second))
    start = max(0, len(os.path.commonprefix([a, b])) - 20) if max(len(a), len(b)) > 70 else 0
    return clip("..." * bool(start) + a[start:], 70), clip("..." * bool(start) + b[start:], 70)


def check_same_experiment(run: Run, settings: Json, problems: Sequence[Problem]) -> None:
    changes = {flag(key): pair for key, pair in differences(run.settings or {}, settings).items()}
    for index, (stored, given) in enumerate(zip(run.problems, problems, strict=False)):
        for key, pair in differences(stored._asdict(), given._asdict()).items():
            changes[f"problem {index}'s {key}"] = pair
    if changes:
        message = f"{run.name} holds another experiment:\n"
        for key in list(changes)[:8]:
            old, new = contrast(*changes[key])
            message += f"  {key}: {old} in the cache, {new} now\n"
        raise UserError(message + "Undo that, or choose another --out.")


class CacheWriter:
    """Resumes a locked cache. The file is untouched until there is something to add."""

    def __init__(self, file: BinaryIO, path: Path, settings: Json, problems: Sequence[Problem]) -> None:
        self.file = file
        file.seek(0)
        if not starts_as_cache(data := file.read()):
            raise UserError(f"{path} is not a cache as this program writes it: choose another --out")
        self.intact = without_torn_line(data)
        fresh = Run(str(path), settings["answer_type"], settings=settings)
        self.run = read_cache(str(path), read_records(path, self.intact)) if self.intact else fresh
        check_same_experiment(self.run, settings, problems)
        self.stored_problems = len(self.run.problems)

    def append(self, line: Json) -> None:
        self.file.write(json.dumps(line).encode() + b"\n")
        self.file.flush()

    def begin(self, plan: Plan, environment: Json) -> None:
        self.file.truncate(len(self.intact))
        if not self.intact:
            self.append({"format": FORMAT, "version": FORMAT_VERSION, "settings": self.run.settings})
        elif not self.intact.endswith(b"\n"):
            self.file.write(b"\n")
        for index, (question, gold) in list(enumerate(self.run.problems))[self.stored_problems :]:
            self.append({"id": index, "question": question, "answer": gold})
        self.append({"plan": asdict(plan), **environment})
        self.run.plans.append(plan)
        self.clock = time.monotonic()

    def add(self, request: Request, completion: Completion) -> None:
        """Each line holds the time since the one before, so the sum survives any interruption."""
        previous, self.clock = self.clock, time.monotonic()
        seconds = round(self.clock - previous, 4)
        self.append(request._asdict() | completion._asdict() | {"seconds": seconds})
        self.run.seconds = (self.run.seconds or 0.0) + seconds


@contextmanager
def locked(path: Path) -> Iterator[BinaryIO]:
    """Open a cache for one writer. The system frees the lock however the process ends."""
    import fcntl

    existed = path.exists()
    if existed and not path.is_file():
        raise UserError(f"--out must name a file, and {path} is not one")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another run is writing to {path}: wait, or choose another --out") from None
        try:
            yield file
        finally:
            if not existed and not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)


def stored_settings(settings: Settings, answer_type: str) -> Json:
    stored = asdict(settings) | {"answer_type": answer_type}
    stored["base_url"] = settings.base_url and public_url(settings.base_url)
    # As floats, so that a notebook's 1 names the same file as the command line's 1.0.
    return stored | {name: float(stored[name]) for name in ("temperature", "top_p")}


def default_path(settings: Json, data: Path, first: Problem) -> Path:
    digest = hashlib.sha256(json.dumps([settings, first.question], sort_keys=True).encode()).hexdigest()
    name = f"{Path(settings['model']).name[:80]}-{data.stem[:40]}-t{settings['temperature']:g}-{digest[:8]}"
    return RESULTS / (re.sub(r"[^\w.-]", "_", name) + ".jsonl")


# ======================================================================================
# Statistics: arrays to estimates
# ======================================================================================
# A ballot is an answer as a small integer, numbered within its problem.

ABSTAIN, GOLD = 0, 1
THRESHOLDS = (0.8, 0.9, 0.95, 0.99)
CHUNK = 2**16  # array elements in work at once, which keeps memory flat
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


def to_ballots(answers: Sequence[str | None], gold: str | None, width: int) -> list[int]:
    codes = {None: ABSTAIN, gold or "": GOLD}
    ballots = [codes.setdefault(answer, len(codes)) for answer in answers]
    return ballots + [ABSTAIN] * (width - len(ballots))


def tally(ballots: Ints, weights: Floats | None = None) -> Floats:
    """[rows, n] ballots to [rows, answers] totals. Abstentions count for nothing."""
    rows, answers = len(ballots), max(int(ballots.max()), GOLD) + 1
    cells = (ballots + answers * np.arange(rows)[:, None]).ravel()
    totals = np.bincount(cells, None if weights is None else weights.ravel(), rows * answers)
    table = totals.reshape(rows, answers).astype(float)
    table[:, ABSTAIN] = 0
    return table


def vote(ballots: Ints, ties: str, scores: Floats | None = None) -> Floats:
    """The credit, from 0 to 1, of each row of [rows, n] ballots.

    The answer with the most ballots wins, or that with the highest of [rows, answers] `scores`.
    """
    counts = tally(ballots)
    scores = counts if scores is None else np.where(counts > 0, scores, -np.inf)
    leads = (scores == scores.max(axis=1, keepdims=True)) & (counts > 0)
    if ties == "split":
        return np.asarray(leads[:, GOLD] / np.maximum(1, leads.sum(axis=1)))
    first_leader = np.take_along_axis(leads, ballots, axis=1).argmax(axis=1)
    return np.asarray(ballots[np.arange(len(ballots)), first_leader] == GOLD, float)


def weighted_votes(ballots: Ints, logprobs: Floats, tokens: Floats, ties: str) -> dict[str, Floats]:
    """The credit under each rule of the paper's Table 1, in log space."""
    counts, rows = tally(ballots), np.arange(len(ballots))[:, None]
    credits = {}
    for name, logs in (("normalized", logprobs / np.maximum(1, tokens)), ("unnormalized", logprobs)):
        best = np.full(counts.shape, -np.inf)  # each answer's likeliest path
        np.maximum.at(best, (rows, ballots), logs)
        relative = np.maximum(1, tally(ballots, np.exp(logs - best[rows, ballots])))
        # Rounding lets sums that are equal, but added in another order, tie.
        for rule, total in (("sum", relative), ("average", relative / np.maximum(1, counts))):
            credits[f"{rule}_{name}"] = vote(ballots, ties, np.round(best + np.log(total), 9))
    return credits | {"likeliest": vote(ballots, ties, best)}


def pass_at(ballots: Ints, n: int) -> Floats:
    """The exact chance that n samples, drawn without replacement, hold a right one."""
    wrong, drawn = (ballots != GOLD).sum(axis=1, keepdims=True), np.arange(n)
    return np.asarray(1 - (np.maximum(0, wrong - drawn) / (ballots.shape[1] - drawn)).prod(axis=1))


@cache
def votes_to_stop(threshold: float, pool: int) -> Ints:
    """For each count b of the runner-up, the least count a of a leader that stops sampling.

    P(p > 1/2) under Beta(a + 1, b + 1) is the share of the 2^(a+b+1) runs of coin flips that
    have at most a heads. Pascal's rule updates their number exactly.
    """
    needed = np.full(pool + 1, 2 * pool)
    a, b = 0, 0
    at_most, exactly = 1, 1  # runs with at most a heads, and with exactly a
    while a + b <= pool:
        flips = a + b + 1
        if at_most / 2**flips >= threshold:
            needed[b] = a
            at_most = 2 * at_most - exactly
            exactly = exactly * (flips + 1) // (b + 2)
            b += 1
        else:
            at_most = 2 * at_most + exactly * (b + 1) // (a + 1)
            exactly = exactly * (flips + 1) // (a + 1)
            a += 1
    return needed


def top_two(ballots: Ints) -> tuple[Ints, Ints]:
    """The leader's count and the runner-up's, after each of [rows, n] ballots."""
    order = np.argsort(ballots, axis=1, kind="stable")
    places = np.arange(ballots.shape[1])
    opens_group = np.diff(np.take_along_axis(ballots, order, axis=1), prepend=-1) > 0
    counts = np.zeros_like(order)  # of each ballot's own answer, so far
    np.put_along_axis(counts, order, 1 + places - np.maximum.accumulate(places * opens_group, axis=1), axis=1)
    counts *= ballots != ABSTAIN
    leader = np.maximum.accumulate(counts, axis=1)
    leads = np.diff(leader, prepend=0) > 0
    return leader, np.maximum.accumulate(counts * ~leads, axis=1)


def samples_to_stop(leader: Ints, runner_up: Ints, threshold: float) -> Ints:
    stops = leader >= votes_to_stop(threshold, leader.shape[1])[runner_up]
    stops[:, -1] = True
    return np.asarray(1 + stops.argmax(axis=1))


def expected_waits(lengths: Floats, timings: Timings) -> dict[int, float]:
    """For each N, the mean seconds until all of N samples have ended, from [problems, pool] lengths."""
    ranked = np.sort(lengths, axis=1).mean(axis=0)[::-1]  # the mean length of the k-th longest sample
    rows = np.arange(len(ranked) + 1)
    step = np.interp(rows, [0, *timings.rows], [0, *timings.step]) * np.maximum(1, rows / timings.rows[-1])
    waits = {}
    for n in range(len(ranked), 0, -1):
        # The k-th longest sample adds a k-th row to the batch for as long as it lasts.
        waits[n] = timings.prefill + float(ranked @ np.diff(step[: n + 1]))
        k = np.arange(1, n)  # leave one sample out at random
        ranked = ((n - k) * ranked[:-1] + k * ranked[1:]) / n
    return waits


def replay(
    ballots: Ints, tokens: Floats, ns: Sequence[int], thresholds: Sequence[float], analysis: Analysis
) -> dict[tuple[str, float], Floats]:
    """Each problem's means over one set of shuffles, whose first n are a draw of n.

    Keys are ("majority", n), and ("stopped" | "samples" | "tokens", threshold).
    """
    (problems, pool), random = ballots.shape, np.random.default_rng(0)
    means: dict[tuple[str, float], Floats] = defaultdict(lambda: np.zeros(problems))
    shuffles, step = problems * analysis.trials, max(256, CHUNK // pool)
    for start in range(0, shuffles, step):
        owners = np.arange(start, min(shuffles, start + step)) // analysis.trials
        order = random.permuted(pool * owners[:, None] + np.arange(pool), axis=1)
        shuffled, spent = ballots.take(order), tokens.take(order)  # [shuffles, pool]
        values: dict[tuple[str, float], Any]
        values = {("majority", n): vote(shuffled[:, :n], analysis.ties) for n in ns if 1 < n < pool}
        leaders = top_two(shuffled)
        for threshold in thresholds:
            drawn = np.arange(pool) < samples_to_stop(*leaders, threshold)[:, None]
            values["stopped", threshold] = vote(shuffled * drawn, analysis.ties)
            values["samples", threshold] = drawn.sum(axis=1)
            values["tokens", threshold] = (spent * drawn).sum(axis=1)
        for key, value in values.items():
            np.add.at(means[key], owners, value.astype(float))
    # One sample and the whole pool, in its stored order, need no shuffles.
    exact = {("majority", 1): pass_at(ballots, 1), ("majority", pool): vote(ballots, analysis.ties)}
    return {key: total / analysis.trials for key, total in means.items()} | exact


def interval(scores: Floats, resamples: int) -> list[float]:
    """The 95% percentile bootstrap interval of a mean over problems."""
    random, size = np.random.default_rng(1), len(scores)
    step = max(1, CHUNK // size)
    batches = (min(step, resamples - done) for done in range(0, resamples, step))
    means = [scores[random.integers(size, size=(batch, size))].mean(axis=1) for batch in batches]
    return [float(bound) for bound in np.percentile(np.concatenate(means), [2.5, 97.5])]


def estimate(scores: Floats, baseline: Floats | None, resamples: int) -> Json:
    """An accuracy, and its gain over a baseline on the same problems."""
    return {
        "accuracy": float(scores.mean()),
        "ci": interval(scores, resamples),
        "gain": None if baseline is None else float((scores - baseline).mean()),
        "gain_ci": None if baseline is None else interval(scores - baseline, resamples),
    }


def winners(answers: Iterable[str | None]) -> tuple[list[str], int]:
    """The answers that share the lead, first seen first, and the votes of each."""
    counts = Counter(answer for answer in answers if answer is not None)
    most = max(counts.values(), default=0)
    return [answer for answer, count in counts.items() if count == most], most


# ======================================================================================
# Results: a run to plain data, from which tables, JSON and plot are all made
# ======================================================================================


def stopping_points(run: Run, problem: int, samples: int, threshold: float) -> tuple[int, int]:
    """The soonest that the vote can be confident, and that its leader can be out of reach.

    Samples are read in their own order, never that of finishing. One that is not there yet
    is taken to go to the leader.
    """
    requests = [Request(problem, sample) for sample in range(samples)]
    answers = [run.answer(request) if request in run.completions else None for request in requests]
    leader, runner_up = top_two(np.array([to_ballots(answers, None, samples)]))
    leader += np.cumsum([request not in run.completions for request in requests])
    out_of_reach = leader[0] - runner_up[0] > np.arange(samples)[::-1]
    out_of_reach[-1] = True
    return int(samples_to_stop(leader, runner_up, threshold)[0]), 1 + int(out_of_reach.argmax())


def missing(run: Run, problem: int, plan: Plan) -> list[Request]:
    """The completions that a plan is already sure to need, and the run lacks."""
    samples = plan.samples
    if plan.early_stop:
        samples = min(stopping_points(run, problem, samples, plan.early_stop))
    wanted = [Request(problem, None)] if run.has_greedy else []
    wanted += [Request(problem, sample) for sample in range(samples)]
    return [request for request in wanted if request not in run.completions]


def voters(run: Run, problem: int, plan: Plan) -> list[Request]:
    """The samples of a finished problem that vote."""
    samples = plan.samples
    if plan.early_stop:
        samples, _ = stopping_points(run, problem, samples, plan.early_stop)
    return list(takewhile(run.completions.__contains__, (Request(problem, n) for n in range(samples))))


def finished(run: Run, plan: Plan) -> list[int]:
    """Easy problems stop early and finish first, so under early stopping no gap is skipped."""
    problems = range(len(run.problems))[: plan.limit]
    keep = takewhile if plan.early_stop else filter
    return list(keep(lambda problem: not missing(run, problem, plan), problems))


def best_plan(run: Run, samples: int | None = None, limit: int | None = None) -> Plan:
    """Of the plans that were run, the one that covers most; on a tie, full pools or the latest."""
    plans = [Plan(plan.samples if samples is None else samples, limit, plan.early_stop) for plan in run.plans]
    return max(
        dict.fromkeys(reversed(plans)),
        key=lambda plan: (len(finished(run, plan)) * plan.samples, not plan.early_stop),
        default=Plan(),
    )


class Pools:
    """The finished problems of a run under a plan, as [problems, pool] arrays."""

    def __init__(self, run: Run, plan: Plan, ids: list[int]) -> None:
        self.run, self.plan, self.ids = run, plan, ids
        requests = [voters(run, problem, plan) for problem in ids]
        self.samples = [[run.completions[request] for request in row] for row in requests]
        self.answers = [[run.answer(request) for request in row] for row in requests]
        self.golds = [run.problems[problem].gold for problem in ids]
        self.greedy_answers = [run.answer(Request(p, None)) if run.has_greedy else None for p in ids]
        pairs = zip(self.answers, self.golds, strict=True)
        self.ballots = np.array([to_ballots(answers, gold, plan.samples) for answers, gold in pairs])
        self.tokens, self.logprobs = self.column("tokens"), self.column("logprob")
        right = np.array([a == gold for a, gold in zip(self.greedy_answers, self.golds, strict=True)], float)
        self.greedy = right if run.has_greedy else None

    def column(self, name: str) -> Floats:
        """NaN where the value is unknown, and 0 past an early stop."""
        table = np.zeros(self.ballots.shape)
        for row, samples in zip(table, self.samples, strict=True):
            row[: len(samples)] = [getattr(sample, name) for sample in samples]
        return table


def vote_sizes(analysis: Analysis, pool: int) -> list[int]:
    if analysis.n and not 1 <= min(analysis.n) <= max(analysis.n) <= pool:
        raise UserError(f"--n must be from 1 to the size of the pool, {pool}")
    return sorted(set(analysis.n or [n for n in (1, 3, 5, 10, 20) if n < pool] + [pool]))


def outcome(greedy_right: bool, credit: float) -> str:
    if 0 < credit < 1:
        return "tied"
    if credit:
        return "kept" if greedy_right else "rescued"
    return "broken" if greedy_right else "stuck"


def known(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def describe_problems(pools: Pools, credits: Floats) -> list[Json]:
    described = []
    for row, (problem, answers, gold) in enumerate(zip(pools.ids, pools.answers, pools.golds, strict=True)):
        leaders, votes = winners(answers)
        share, greedy = votes / len(answers), pools.greedy_answers[row]
        verdict = outcome(greedy == gold, credits[row]) if gold and pools.run.has_greedy else None
        pattern = "systematic" if share >= 1 / 2 else "mixed" if share >= 1 / 4 else "scattered"
        entry: Json = {"id": problem, "gold": gold, "greedy": greedy, "answers": answers, "outcome": verdict}
        entry |= {"stuck": pattern if verdict == "stuck" else None, "winners": leaders, "agreement": share}
        described.append(entry)
    return described


def describe_cost(pools: Pools, ns: Sequence[int]) -> Json | None:
    """The measured total of the file, and each vote's share of it by tokens."""
    run, problems = pools.run, len(pools.ids)
    total = np.array([completion.tokens for completion in run.completions.values()], float).sum()
    if math.isnan(total) and run.seconds is None:
        return None
    parts: dict[str, tuple[int, Any]] = {}
    if run.has_greedy:
        greedy = [run.completions[Request(problem, None)].tokens for problem in pools.ids]
        parts["greedy"] = problems, np.array(greedy, float).sum()
    if pools.plan.early_stop:
        parts["stopped"] = sum(map(len, pools.samples)), pools.tokens.sum()
    parts |= {str(n): (problems * n, pools.tokens.sum() * n / pools.plan.samples) for n in ns}
    pace = run.seconds / total if run.seconds and total else math.nan
    cost: Json = {
        name: {"completions": count, "tokens": known(tokens), "estimated_seconds": known(tokens * pace)}
        for name, (count, tokens) in parts.items()
    }
    waits = expected_waits(pools.tokens, run.timings) if run.timings and ns else {}
    for n in ns:
        in_turn = run.timings and run.timings.prefill + n * (waits[1] - run.timings.prefill)
        cost[str(n)] |= {"wait_seconds": waits.get(n), "one_at_a_time_seconds": in_turn}
    cost["total"] = {"completions": len(run.completions), "tokens": known(total), "seconds": run.seconds}
    return cost


def describe_agreement(shares: Floats, credits: Floats) -> list[Json]:
    bands = ("under 25%", "25% to 49%", "50% to 74%", "75% to 99%", "100%")
    members = {band: credits[np.floor(shares * 4) == index] for index, band in enumerate(bands)}
    return [
        {"share": band, "problems": len(scores), "accuracy": float(scores.mean()) if len(scores) else None}
        for band, scores in members.items()
    ]


def describe_votes(pools: Pools, credits: Floats, ns: Sequence[int], analysis: Analysis) -> Json:
    """The accuracy of greedy decoding and of every kind of vote."""

    def scored(scores: Floats, baseline: Floats | None = pools.greedy) -> Json:
        return estimate(scores, baseline, analysis.resamples)

    def stopped(scores: Floats, threshold: float, samples: Any, token_share: float) -> Json:
        cost = {"samples": float(np.mean(samples)), "token_share": known(token_share)}
        return scored(scores) | cost | {"threshold": threshold, "replayed": not pools.plan.early_stop}

    result: Json = {"greedy": None if pools.greedy is None else scored(pools.greedy, None)}
    if threshold := pools.plan.early_stop:
        return result | {"early_stop": stopped(credits, threshold, list(map(len, pools.samples)), math.nan)}
    means, tokens = replay(pools.ballots, pools.tokens, ns, THRESHOLDS, analysis), pools.tokens.sum()
    result["majority"] = {
        str(n): scored(means["majority", n]) | {"pass": float(pass_at(pools.ballots, n).mean())} for n in ns
    }
    result["stopping"] = [
        stopped(means["stopped", t], t, means["samples", t], means["tokens", t].sum() / (tokens or math.nan))
        for t in THRESHOLDS
    ]
    result["early_stop"] = result["stopping"][THRESHOLDS.index(0.95)]
    if not np.isnan(pools.logprobs + pools.tokens).any():
        rules = weighted_votes(pools.ballots, pools.logprobs, pools.tokens, analysis.ties)
        result["weighting"] = {
            name: scored(s, credits) for name, s in ({"majority": credits} | rules).items()
        }
    return result


def describe_gaps(run: Run, plan: Plan, done: int, planned: int) -> list[str]:
    notes = []
    if done < planned:
        notes.append(f"Unfinished run: this covers only {counted(done, 'finished problem')} of {planned:,}.")
    largest = max(1 + (request.sample or 0) for request in run.completions)
    largest = max([largest, *(other.samples for other in run.plans)])
    if largest > plan.samples and (full := len(finished(run, replace(plan, samples=largest)))) < planned:
        notes.append(f"A larger pool (--samples {largest}) is finished for only {counted(full, 'problem')}.")
    return notes


def analyze(run: Run, analysis: Analysis = Analysis(), plan: Plan | None = None) -> Json:
    """Every figure of the report, for the finished problems of a plan."""
    plan = plan or best_plan(run)
    if not (ids := finished(run, plan)):
        raise UserError(f"{run.name} has no finished problem with {counted(plan.samples, 'sample')} yet")
    pools, ns = Pools(run, plan, ids), [] if plan.early_stop else vote_sizes(analysis, plan.samples)
    credits, planned = vote(pools.ballots, analysis.ties), len(run.problems[: plan.limit])
    per_problem = describe_problems(pools, credits)
    result: Json = {
        "file": run.name,
        "settings": run.settings,
        "problems": len(ids),
        "unfinished": planned - len(ids),
        "notes": describe_gaps(run, plan, len(ids), planned),
        "pool": plan.samples,
        "early_stopped": bool(plan.early_stop),
        "ties": analysis.ties,
        "unparsed": sum(answers.count(None) for answers in pools.answers),
        "truncated": sum(sample.finish == "length" for row in pools.samples for sample in row),
        "identical": sum(len(row) > 1 and len({sample.text for sample in row}) == 1 for row in pools.samples),
        **dict.fromkeys(("greedy", "majority", "weighting", "early_stop", "stopping")),
        **dict.fromkeys(("outcomes", "stuck", "agreement")),
        "cost": describe_cost(pools, ns),
        "per_problem": per_problem,
    }
    if pools.golds[0] is None:
        return result
    if run.has_greedy:
        counts = Counter(problem[key] for problem in per_problem for key in ("outcome", "stuck"))
        result["outcomes"] = {name: counts[name] for name in ("kept", "rescued", "broken", "tied", "stuck")}
        result["stuck"] = {name: counts[name] for name in ("systematic", "mixed", "scattered")}
    if not plan.early_stop:
        result["agreement"] = describe_agreement(np.array([p["agreement"] for p in per_problem]), credits)
    return result | describe_votes(pools, credits, ns, analysis)


def finished_questions(run: Run, plan: Plan) -> dict[tuple[str, int], int]:
    """Ids by question and occurrence, so that a repeated question pairs with the same repeat."""
    seen: Counter[str] = Counter()
    keys = []
    for problem in run.problems:
        question = " ".join(problem.question.split())
        seen[question] += 1
        keys.append((question, seen[question]))
    return {keys[problem]: problem for problem in finished(run, plan)}


def shared_pools(runs: Sequence[Run]) -> list[Pools]:
    """Each run's pools for the finished questions that all share, in the same order."""
    plans = [best_plan(run) for run in runs]
    ids = list(map(finished_questions, runs, plans))
    if not (shared := [key for key in ids[0] if all(key in own for own in ids)]):
        raise UserError("the two runs share no finished question")
    return [
        Pools(run, plan, [own[k] for k in shared]) for run, plan, own in zip(runs, plans, ids, strict=True)
    ]


def compare(first: Run, second: Run, analysis: Analysis = Analysis()) -> Json:
    """Paired differences, second minus first, on the finished problems that share a question."""
    a, b = both = shared_pools([first, second])
    for problem, gold, other in zip(a.ids, a.golds, b.golds, strict=True):
        if gold is None or gold != other:
            raise UserError(f"both runs need the same gold answers; problem {problem} has {gold} and {other}")

    def difference(before: Floats, after: Floats) -> Json:
        change = after - before
        means = {"a": float(before.mean()), "b": float(after.mean()), "difference": float(change.mean())}
        return means | {"ci": interval(change, analysis.resamples)}

    result: Json = {"files": [first.name, second.name], "problems": len(a.ids)}
    result |= dict.fromkeys(("settings", "greedy", "majority", "final_vote"))
    if first.settings and second.settings:
        result["settings"] = differences(first.settings, second.settings)
    if a.greedy is not None and b.greedy is not None:
        result["greedy"] = difference(a.greedy, b.greedy)
    if a.plan.early_stop or b.plan.early_stop:
        return result | {"final_vote": difference(*(vote(pools.ballots, analysis.ties) for pools in both))}
    ns = vote_sizes(analysis, min(a.plan.samples, b.plan.samples))
    means = [replay(pools.ballots, pools.tokens, ns, (), analysis) for pools in both]
    return result | {"majority": {str(n): difference(*(mean["majority", n] for mean in means)) for n in ns}}


def inspect(run: Run, problem: int) -> Json:
    """One problem's votes, most popular first, each with its completions."""
    if not 0 <= problem < len(run.problems):
        raise UserError(f"{run.name} has problems 0 to {len(run.problems) - 1}, not {problem}")

    def describe(request: Request) -> Json:
        return {"sample": request.sample, "answer": run.answer(request)} | run.completions[request]._asdict()

    requests = sorted(r for r in run.completions if r.problem == problem and r.sample is not None)
    samples = [describe(request) for request in requests]
    answers, greedy = [sample["answer"] for sample in samples], Request(problem, None)
    leaders, _ = winners(answers)
    return {
        "id": problem,
        **run.problems[problem]._asdict(),
        "answer": leaders[0] if len(leaders) == 1 else None,
        "winners": leaders,
        "tie": len(leaders) > 1,
        "votes": dict(Counter(filter(None, answers)).most_common()),
        "abstained": answers.count(None),
        "greedy": describe(greedy) if greedy in run.completions else None,
        "completions": samples,
    }


# ======================================================================================
# Report: results to text and pictures
# ======================================================================================

WIDTH = 80


def columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def pad(text: str, width: int, right: bool = True) -> str:
    spaces = " " * (width - columns(text))
    return spaces + text if right else text + spaces


def literal(text: str) -> str:
    """Outside text on one line, with no meaning to a terminal or to Markdown."""
    return re.sub(r"[\\`*|<\[$~&]|(?<!\w)_", r"\\\g<0>", printable(" ".join(text.split())))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned Markdown. A column that holds only None is left out."""
    kept = [column for column in zip(header, *rows, strict=True) if any(c is not None for c in column[1:])]
    aligned = []
    for index, column in enumerate(kept):
        cells = ["" if cell is None else str(cell) for cell in column]
        width = max(3, *map(columns, cells))
        padded = [pad(cell, width, right=index > 0) for cell in cells]
        aligned.append([padded[0], "-" * (width - 1) + (":" if index else "-"), *padded[1:]])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*aligned, strict=True))


def paragraph(*sentences: str | None) -> str:
    text = " ".join(filter(None, sentences))
    return textwrap.fill(text, WIDTH, break_on_hyphens=False, break_long_words=False)


def percent(value: float | None, sign: str = "") -> str | None:
    return None if value is None else f"{100 * value:{sign}z.1f}"


def span(bounds: Sequence[float] | None, sign: str = "") -> str | None:
    return None if bounds is None else " to ".join(str(percent(bound, sign)) for bound in bounds)


def duration(seconds: float) -> str:
    size, unit = (1, "s") if seconds < 100 else (60, "min") if seconds < 6000 else (3600, "h")
    return f"{seconds / size:.1f} {unit}"


def estimate_cells(entry: Json) -> list[str | None]:
    gain = [percent(entry["gain"], "+"), span(entry["gain_ci"], "+")]
    return [percent(entry["accuracy"]), span(entry["ci"]), *gain]


def title(result: Json) -> str:
    return str(result["settings"]["model"] if result["settings"] else Path(result["file"]).name)


def sampling_sentence(settings: Json) -> str:
    top_k = f"top-k {settings['top_k']}, " if settings["top_k"] else ""
    limit = counted(settings["max_tokens"], "token")
    return f"Temperature {settings['temperature']:g}, top-p {settings['top_p']:g}, {top_k}at most {limit}."


def heading_section(result: Json) -> Iterator[str]:
    pool = ("up to " if result["early_stopped"] else "") + counted(result["pool"], "sample")
    drawn = counted(sum(len(problem["answers"]) for problem in result["per_problem"]), "sample")
    were = "was" if result["truncated"] == 1 else "were"
    yield "# " + literal(title(result))
    yield paragraph(
        f"{counted(result['problems'], 'problem')}, {pool} each.",
        result["settings"] and sampling_sentence(result["settings"]),
        f"Of {drawn}, {result['unparsed']:,} gave no answer and {result['truncated']:,} {were} cut off.",
        *result["notes"],
    )


def accuracy_section(result: Json) -> Iterator[str]:
    stop = result["early_stop"] if result["early_stopped"] else None
    rows = {"greedy": result["greedy"], "stopped": stop}
    rows |= {f"maj@{n}": entry for n, entry in (result["majority"] or {}).items()}
    stopping = (
        "Sampling stopped at confidence {threshold:g}, after {samples:.1f} samples on average. "
        "Run without --early-stop to fill the pools for maj@N."
    )
    yield "## Accuracy, %"
    yield table(
        ["Vote", "Accuracy", "95% interval", "Gain", "95% interval", "pass@N"],
        [[name, *estimate_cells(entry), percent(entry.get("pass"))] for name, entry in rows.items() if entry],
    )
    yield paragraph(
        result["greedy"] and "Gain is over greedy, paired by problem.",
        "Ties share the credit." if result["ties"] == "split" else "A tie goes to the answer seen first.",
        stop and stopping.format(**stop),
        "With so few problems the intervals can be too narrow." if result["problems"] < 30 else None,
    )


def cost_section(result: Json) -> Iterator[str]:
    rows = []
    for key, cost in result["cost"].items():
        name = f"maj@{key}" if key.isdigit() else "whole file, measured" if key == "total" else key
        about = "≈" if key.isdigit() and int(key) < result["pool"] else ""
        tokens = None if cost["tokens"] is None else f"{about}{cost['tokens']:,.0f}"
        seconds = cost.get("estimated_seconds", cost.get("seconds"))
        elapsed = None if seconds is None else "≈" * (key != "total") + duration(seconds)
        rows.append([name, f"{cost['completions']:,}", tokens, elapsed])
    caveat = "Rows share a batch, so a smaller run on its own may take longer than its share of the time."
    yield "## Cost"
    yield table(["Vote", "Completions", "Tokens", "Time"], rows)
    yield paragraph("≈ is estimated from the share of tokens.", result["settings"] and caveat)


def outcome_section(result: Json) -> Iterator[str]:
    kinds = ", ".join(f"{count} {name}" for name, count in result["stuck"].items())
    sentences = [f"Stuck: {kinds}."]
    for name in ("broken", "systematic"):
        if ids := [str(p["id"]) for p in result["per_problem"] if name in (p["outcome"], p["stuck"])]:
            sentences.append(f"- {name.capitalize()} ids: {', '.join(ids)}")
    yield "## The vote against greedy"
    yield table([name.capitalize() for name in result["outcomes"]], [list(result["outcomes"].values())])
    yield "\n".join(map(paragraph, sentences))


def weighting_section(result: Json) -> Iterator[str]:
    yield f"## Weighting all {result['pool']} samples by probability, %"
    rows = [[name.replace("_", ", "), *estimate_cells(entry)] for name, entry in result["weighting"].items()]
    rows[0][3:] = None, None  # the majority against itself
    yield table(["Rule", "Accuracy", "95% interval", "vs maj.", "95% interval"], rows)


def stopping_section(result: Json) -> Iterator[str]:
    rows = [
        [f"{e['threshold']:.2f}", *estimate_cells(e)[:2], f"{e['samples']:.1f}", percent(e["token_share"])]
        for e in result["stopping"]
    ]
    yield "## Early stopping, replayed"
    yield table(["Confidence", "Accuracy, %", "95% interval", "Mean samples", "Tokens, %"], rows)


def agreement_section(result: Json) -> Iterator[str]:
    yield "## Accuracy by agreement"
    rows = [[band["share"], band["problems"], percent(band["accuracy"])] for band in result["agreement"]]
    yield table(["Winner's share", "Problems", "Accuracy, %"], rows)


def winners_section(result: Json) -> Iterator[str]:
    yield "## Winners (there are no gold answers)"
    rows = []
    for problem in result["per_problem"]:
        names = ("tie: " if problem["winners"][1:] else "") + ", ".join(problem["winners"])
        rows.append([problem["id"], literal(clip(names, 40)) or "no answer", percent(problem["agreement"])])
    yield table(["Problem", "Winner", "Agreement, %"], rows)


def format_report(result: Json) -> str:
    """The result of `analyze` as Markdown that also reads well in a terminal."""
    has_votes = result["pool"] > 1
    sections = {
        heading_section: True,
        accuracy_section: result["early_stop"],
        winners_section: not result["early_stop"],
        cost_section: result["cost"],
        outcome_section: result["outcomes"],
        weighting_section: has_votes and result["weighting"],
        stopping_section: has_votes and result["stopping"],
        agreement_section: has_votes and result["agreement"],
    }
    return "\n\n".join(block for section, shown in sections.items() if shown for block in section(result))


def format_comparison(result: Json) -> str:
    rows = {"greedy": result["greedy"], "final vote": result["final_vote"]}
    rows |= {f"maj@{n}": entry for n, entry in (result["majority"] or {}).items()}
    lines = [f"- {label}: {literal(name)}" for label, name in zip("AB", result["files"], strict=True)]
    for key, pair in (result["settings"] or {}).items():
        lines.append("- {}: {} in A, {} in B".format(flag(key), *map(literal, contrast(*pair))))
    if not result["settings"]:
        lines.append("- The settings are " + ("not recorded." if result["settings"] is None else "the same."))
    cells = [
        [name, percent(e["a"]), percent(e["b"]), percent(e["difference"], "+"), span(e["ci"], "+")]
        for name, e in rows.items()
        if e
    ]
    heading = f"# B against A on {counted(result['problems'], 'shared problem')}"
    header = ["Vote", "A, %", "B, %", "B - A", "95% interval"]
    return "\n\n".join([heading, "\n".join(lines), table(header, cells)])


def format_votes(problem: Json) -> str:
    counts = problem["votes"] | ({"(no answer)": problem["abstained"]} if problem["abstained"] else {})
    width = max((columns(clip(answer, 24)) for answer in counts), default=0)
    scale = max([20, *counts.values()])
    lines = []
    for answer, count in counts.items():
        bar, mark = "█" * math.ceil(40 * count / scale), " (gold)" if answer == problem["gold"] else ""
        lines.append(f"{pad(clip(answer, 24), width)} {bar} {count}{mark}")
    return "\n".join(lines)


def format_completion(completion: Json) -> str:
    name = "greedy" if completion["sample"] is None else f"sample {completion['sample']}"
    mark = ", CUT OFF" if completion["finish"] == "length" else ""
    return f"[{name}{mark}]\n" + textwrap.indent(completion["text"].strip().replace("\r\n", "\n"), "    ")


def format_problem(problem: Json) -> str:
    blocks = [f"# Problem {problem['id']}", problem["question"]]
    blocks += [f"Gold answer: {problem['gold'] or 'none'}", format_votes(problem)]
    if greedy := problem["greedy"]:
        blocks.append(f"## Greedy, which has no vote: {greedy['answer'] or 'no answer'}")
        blocks.append(format_completion(greedy))
    groups = defaultdict(list)
    for completion in problem["completions"]:
        groups[completion["answer"]].append(format_completion(completion))
    for answer in [*problem["votes"], None]:
        if group := groups[answer]:
            blocks += [f"## {answer or 'No answer'}: {len(group)} of {len(problem['completions'])}", *group]
    return printable("\n\n".join(blocks))


def format_answer(problem: Json) -> str:
    leaders, samples = problem["winners"], len(problem["completions"])
    support = f"{max(problem['votes'].values(), default=0)} of {counted(samples, 'vote')}"
    if problem["tie"]:
        verdict = f"Tie: {', '.join(leaders)} ({support} each)"
    elif leaders:
        verdict = f"Answer: {leaders[0]} ({support})"
    else:
        verdict = f"No answer in {counted(samples, 'sample')}. Check --answer-type and --max-tokens."
    return printable("\n\n".join([verdict, format_votes(problem), format_completion(problem["path"])]))


def new_figure(path: str | Path) -> Any:
    """Also the check, before a long run, that its plot can be made."""
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf") or not Path(path).parent.is_dir():
        raise UserError(f"--plot needs a .png, .svg or .pdf file in a folder that exists, not {path}")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise missing_extra("--plot", "plot") from None
    return Figure(figsize=(10, 3.8), dpi=200, layout="constrained")


def plot(result: Json, path: str | Path) -> None:
    """Accuracy against N, and against cost, from the result of `analyze`."""
    figure, majority, cost = new_figure(path), result["majority"], result["cost"]
    if not majority:
        raise UserError("--plot needs gold answers and full pools, without early stopping")
    ns, problems = [int(n) for n in majority], result["problems"]
    accuracy, bounds, passes = (
        100 * np.array([e[key] for e in majority.values()]) for key in ("accuracy", "ci", "pass")
    )
    in_tokens = bool(cost and cost["total"]["tokens"])
    per_sample = cost[str(ns[0])]["tokens"] / ns[0] / problems if in_tokens else 1
    by_n, by_cost = figure.subplots(1, 2, sharey=True)
    for axes, xs in ((by_n, ns), (by_cost, np.multiply(ns, per_sample))):
        axes.plot(xs, accuracy, "o-", color="#0072B2", markersize=4, label="maj@N")
        axes.fill_between(xs, *bounds.T, color="#0072B2", alpha=0.15, linewidth=0, label="95% interval")
        if result["greedy"]:
            axes.axhline(100 * result["greedy"]["accuracy"], color="0.35", linestyle="--", label="greedy")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        axes.locator_params(axis="x", integer=True, nbins=6, steps=[1, 2, 5, 10])
    by_n.plot(ns, passes, "s:", color="#009E73", markersize=4, label="pass@N")
    for stop, marker in zip(result["stopping"], "v^Ds", strict=True):
        spent = per_sample * (stop["token_share"] * result["pool"] if in_tokens else stop["samples"])
        label = f"early stop at {stop['threshold']:.2f}"
        by_cost.plot(spent, 100 * stop["accuracy"], marker, color="#D55E00", fillstyle="none", label=label)
    by_n.set(xlabel="Samples in the vote, N", ylabel="Accuracy, %", xlim=(0, None))
    by_cost.set(xlabel="Generated tokens per problem" if in_tokens else "Samples per problem", xlim=(0, None))
    handles = {h.get_label(): h for axes in figure.axes for h in axes.get_legend_handles_labels()[0]}
    figure.legend(handles=handles.values(), loc="outside right center", frameon=False, fontsize="small")
    part = f"{problems:,} of " if result["unfinished"] else ""
    extent = part + counted(problems + result["unfinished"], "problem")
    figure.suptitle(printable(f"{title(result)}, {extent}"), parse_math=False)
    figure.savefig(path)


# ======================================================================================
# Commands
# ======================================================================================


def make_sampler(settings: Settings, runtime: Runtime, problems: Sequence[Problem]) -> Decoder | Server:
    prompts = [fill_prompt(str(settings.prompt), problem.question) for problem in problems]
    if settings.base_url:
        return Server(settings, runtime, prompts)
    if settings.extra or settings.send_seeds or runtime.api_key_env:
        raise UserError("--extra, --send-seeds and --api-key-env need --base-url")
    return Decoder(settings, runtime, prompts)


def environment(sampler: Decoder | Server, plan: Plan) -> Json:
    from importlib.metadata import version

    versions = {"self-consistency": __version__}
    versions |= {name: version(name) for name in ("numpy", *sampler.libraries)}
    described = {"versions": versions, "device": sampler.device, "batch_size": sampler.batch_size}
    if isinstance(sampler, Decoder):
        described["timings"] = sampler.timings(plan.samples)._asdict()
    return described


def generate_missing(run: Run, plan: Plan, sampler: Decoder | Server) -> Finished:
    """Add to a run what it lacks. Early stopping asks for a sample as soon as it is sure to be needed."""
    problems = range(len(run.problems))[: plan.limit]
    queue = deque(request for problem in problems for request in missing(run, problem, plan))
    asked = set(queue)
    with progress_bar(asked, run) as tick, kept_awake():
        for request, completion in sampler.generate(queue, tick):
            run.completions[request] = completion
            yield request, completion
            if plan.early_stop:
                more = missing(run, request.problem, plan)
                # As a local batch drains, its rows are free and its steps are not. So a problem
                # that needs over half its pool gets the rest at once, not in many short rounds.
                draining = isinstance(sampler, Decoder) and len(queue) < sampler.batch_size // 4
                if draining and more and (more[-1].sample or 0) >= plan.samples / 2:
                    more = missing(run, request.problem, replace(plan, early_stop=None))
                more = [request for request in more if request not in asked]
                asked.update(more)
                queue.extendleft(reversed(more))


@contextmanager
def progress_bar(asked: set[Request], run: Run) -> Iterator[Tick]:
    from tqdm import tqdm

    tokens, stored, started = 0, len(run.completions), time.monotonic()
    pause = 0.5 if sys.stderr.isatty() else 60  # seconds between updates; a log needs few
    layout = "{n}/{total} completions{postfix}, {remaining} left |{bar}|"
    with tqdm(total=len(asked), bar_format=layout, smoothing=0, miniters=0, mininterval=pause) as bar:

        def tick(new_tokens: int) -> None:
            nonlocal tokens
            tokens += new_tokens
            bar.total = len(asked)
            bar.postfix = f"{tokens / max(1e-3, time.monotonic() - started):,.0f} tokens/s"
            bar.update(len(run.completions) - stored - bar.n)

        yield tick
        tick(0)


@contextmanager
def kept_awake() -> Iterator[None]:
    """A Mac that nobody touches goes to sleep, however busy its GPU is."""
    if not (caffeinate := shutil.which("caffeinate")):
        yield
        return
    with subprocess.Popen([caffeinate, "-i", "-w", str(os.getpid())]) as process:
        try:
            yield
        finally:
            process.terminate()


def generate(
    settings: Settings = Settings(),
    plan: Plan = Plan(),
    data: str | Path = BUNDLED_PROBLEMS,
    out: str | Path | None = None,
    layout: Layout = Layout(),
    runtime: Runtime = Runtime(),
) -> tuple[Run, Plan]:
    """Add what the cache lacks. Returns its contents, and the plan with its limit filled in."""
    problems, answer_type = load_problems(Path(data), layout)
    settings = replace(settings, prompt=resolve_prompt(settings, answer_type))
    stored = stored_settings(settings, answer_type)
    path = Path(out or default_path(stored, Path(data), problems[0]))
    chosen = problems[: plan.limit]
    plan = replace(plan, limit=len(chosen))
    try:
        with locked(path) as file:
            writer = CacheWriter(file, path, stored, problems)
            run = writer.run
            run.problems += chosen[len(run.problems) :]
            tell(f"Cache: {path}")
            if runtime.retime or any(missing(run, problem, plan) for problem in range(len(chosen))):
                sampler = make_sampler(settings, runtime, chosen)
                writer.begin(plan, environment(sampler, plan))
                for request, completion in generate_missing(run, plan, sampler):
                    writer.add(request, completion)
                run = load(path)
            elif not any(old.covers(plan) for old in run.plans):  # so that `analyze` can choose it
                writer.begin(plan, {})
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror or error}. What had finished is kept: "
            "mend that, then run the same command to go on"
        ) from error
    return run, plan


def ask(
    question: str,
    settings: Settings = Settings(),
    plan: Plan = Plan(),
    answer_type: str | None = None,
    runtime: Runtime = Runtime(),
) -> Json:
    """Vote on one question, with no cache. `path` is a completion that gave the winner."""
    if not question.strip():
        raise UserError("the question is empty")
    answer_type = Layout(answer_type=answer_type).answer_type or guess_type([question], [])
    run = Run("the question", answer_type, [Problem(question, None)], has_greedy=False)
    settings = replace(settings, prompt=resolve_prompt(settings, answer_type))
    for _ in generate_missing(run, plan, make_sampler(settings, runtime, run.problems)):
        pass
    result = inspect(run, 0)
    best = max(result["completions"], key=lambda c: (c["answer"] in result["winners"], c["finish"] == "stop"))
    return result | {"path": best}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # An unknown flag is quoted with its value, which may be a key or a URL with a password.
        message = re.sub(r"(unrecognized arguments: --[\w-]+).*", r"\1", message)
        raise UserError(f"{re.sub(r'://[^ ]*@', '://', message)} (see {self.prog} --help)")

    def add_options(self, *groups: type[Options], only: Sequence[str] = ()) -> None:
        for spec in (spec for group in groups for spec in fields(group)):
            if spec.metadata and (not only or spec.name in only):
                parse, summary = spec.metadata["parse"], spec.metadata["summary"]
                summary += f" (default: {spec.default})" if spec.default else ""
                typed = {"type": parse, "choices": spec.metadata.get("choices")}
                how = {"action": "store_true"} if parse is bool else typed
                self.add_argument(flag(spec.name), default=spec.default, help=summary, **how)


def make_parser() -> Parser:
    parser = Parser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, *groups: type[Options]) -> Parser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.add_argument("--json", action="store_true", help="print JSON in place of text")
        added.add_options(*groups)
        return added

    run = command("run", "generate what the cache lacks, then analyse it", Settings, Plan, Runtime)
    run.add_options(Layout, Analysis)
    run.add_argument("--data", type=Path, default=BUNDLED_PROBLEMS, help="problems (default: 150 of GSM8K)")
    run.add_argument("--out", type=Path, help="the cache (default: in results/, named from the settings)")
    report = command("analyze", "analyse a cache or a plain pool, with no model", Layout, Analysis)
    report.add_argument("file", type=Path, nargs="?", help="default: the newest in results/")
    report.add_argument("--samples", type=int, help="use the first SAMPLES samples of each problem")
    report.add_options(Plan, only=["limit"])
    show = command("show", "one problem's votes and completions", Layout)
    show.add_argument("file", type=Path)
    show.add_argument("problem", type=int, help="its position in the data, from 0")
    pair = command("compare", "paired differences between two runs", Layout, Analysis)
    pair.add_argument("files", type=Path, nargs=2, metavar="file")
    question = command("ask", "vote on one new question", Settings, Runtime)
    question.add_argument("question")
    question.add_options(Plan, Layout, only=["samples", "early_stop", "answer_type"])
    for sampling in (run, question):
        sampling.add_argument("--prompt", type=read_prompt, metavar="FILE", help="text that holds {question}")
    for reporting in (run, report):
        reporting.add_argument("--plot", type=Path, metavar="FILE", help="also draw a .png, .svg or .pdf")
    return parser


def read_prompt(name: str) -> str:
    """The newline that editors add at the end would change what a base model writes next."""
    return re.sub("\r\n?", "\n", decode(Path(name), Path(name).read_bytes())).rstrip()


def newest_result() -> Path:
    if not (files := [path for path in RESULTS.glob("*.jsonl") if path.stat().st_size]):
        raise UserError(f"there is no cache in {RESULTS}/: name a file, or start with `run`")
    newest = max(files, key=lambda path: path.stat().st_mtime)
    tell(f"Cache: {newest}")
    return newest


Group = TypeVar("Group", bound=Options)


def execute(args: argparse.Namespace) -> tuple[Json, Callable[[Json], str]]:
    """A command's result, and the function that makes text of it."""

    def given(group: type[Group]) -> Group:
        return group(**{spec.name: getattr(args, spec.name) for spec in fields(group) if spec.name in args})

    layout, analysis = given(Layout), given(Analysis)
    if args.command == "ask":
        result = ask(args.question, given(Settings), given(Plan), args.answer_type, given(Runtime))
        return result, format_answer
    if args.command == "show":
        return inspect(load(args.file, layout), args.problem), format_problem
    if args.command == "compare":
        return compare(load(args.files[0], layout), load(args.files[1], layout), analysis), format_comparison
    if args.plot:
        new_figure(args.plot)
    if args.command == "analyze":
        run = load(args.file or newest_result(), layout)
        result = analyze(run, analysis, best_plan(run, args.samples, args.limit))
    else:
        vote_sizes(analysis, given(Plan).samples)  # refuse now, not after hours of sampling
        if args.plot and args.early_stop:
            raise UserError("--plot needs full pools: leave out --early-stop")
        run, plan = generate(given(Settings), given(Plan), args.data, args.out, layout, given(Runtime))
        result = analyze(run, analysis, plan)
    if count := result["identical"]:
        tell(
            f"warning: in {count} of {counted(result['problems'], 'problem')} all samples are identical. "
            "Unless the replies are very short, check the temperature and any server's seeding."
        )
    return result, format_report


def main(argv: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        args = make_parser().parse_args(argv)
        result, format_text = execute(args)
        print(json.dumps(result) if args.json else format_text(result), flush=True)
        if getattr(args, "plot", None):
            plot(result, args.plot)
        return 0
    except KeyboardInterrupt:
        tell("\nInterrupted. A run keeps what had finished: run the same command again to resume.")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit
        tell("The output pipe closed early. To keep all of the output, send it to a file.")
        return 141
    except OSError as error:
        tell(f"error: {error.filename or 'output'}: {error.strerror or error}")
    except (MemoryError, RuntimeError) as error:  # MLX reports a failed allocation as either
        if isinstance(error, RuntimeError) and not re.search("(?i)alloc|memory|metal", str(error)):
            raise
        tell(
            f"error: the device failed or ran out of memory: {error}\n"
            "A run keeps what had finished: run the same command again to resume. "
            "If this comes back, close other programs or add a smaller --batch-size."
        )
    except UserError as error:
        tell(f"error: {error}")
    return 1


if __name__ == "__main__":
    sys.exit(main())
