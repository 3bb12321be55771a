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
import signal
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
from functools import cache, partial, reduce
from itertools import chain, cycle, takewhile
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, NoReturn, TypeVar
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
def openblas() -> ctypes.CDLL | None:
    if sys.platform == "linux":
        try:
            return ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
        except OSError:
            tell("warning: a CPU is far slower without OpenBLAS (apt install libopenblas0)")
    return None


@cache
def import_mlx() -> None:
    global mx
    # MLX's Linux wheel uses a very slow reference BLAS unless a better one is loaded first.
    too_late = "mlx.core" in sys.modules and not hasattr(ctypes.CDLL(None), "cblas_sgemm")
    if openblas() and too_late:
        tell("warning: MLX was imported too early to use OpenBLAS, so a CPU is far slower.")
        tell("Restart Python, and call self_consistency.import_mlx() before importing mlx or mlx_lm.")
    import mlx.core as mx

    # After Ctrl-C a step is still running, and OpenBLAS can hang if it shuts down in mid-product.
    atexit.register(mx.synchronize)


def load_model(name: str) -> tuple[Any, Any, float]:
    """The model, with its weights not yet read, its tokenizer and its context length."""
    import_mlx()
    from mlx_lm.utils import dequantize_model, load

    try:
        loaded: Any = load(name, {"trust_remote_code": False}, lazy=True, return_config=True)
    except Exception as error:  # the hub, transformers and mlx-lm each raise their own kinds
        raise UserError(
            f"cannot load the model {name}: {' '.join(str(error).split())}\n"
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


def rebind(model: Any, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Models import their helpers by name, so each model's own module must be changed."""
    for layer in model.modules():
        source = vars(sys.modules[type(layer).__module__])
        source.update({name: replacement for name in source if source[name] is original})


def encode_prompt(tokenizer: Any, prompt: str, raw: bool) -> list[int]:
    if raw:
        return list(tokenizer.encode(prompt))
    if not tokenizer.has_chat_template:
        raise UserError("this model has no chat template: add --raw")
    message = {"role": "user", "content": prompt}
    return list(tokenizer.apply_chat_template([message], add_generation_prompt=True))


# ---- Using a CPU's cores -------------------------------------------------------------

FEW_CORES = 4  # one core adds up the shares of a product, and that work grows with their number


@cache
def cpu_cores() -> int:
    """Those that OpenBLAS was given, read before `tune_for_cpu` changes that."""
    return blas.openblas_get_num_threads() if (blas := openblas()) else 1


@cache
def cpu_streams() -> list[Any]:
    """MLX runs all the operations of a stream on one thread."""
    return [mx.cpu, *(mx.new_thread_local_stream(mx.cpu) for _ in range(1, min(cpu_cores(), FEW_CORES)))]


def shares(length: int) -> list[slice]:
    step = math.ceil(length / len(cpu_streams()))
    return [slice(start, start + step) for start in range(0, length, step)]


def side_by_side(work: Callable[..., mx.array], parts: Iterable[tuple[Any, ...]]) -> list[mx.array]:
    """Does `work` on each part, with the cores taking turns. A GPU needs no such help."""
    streams = cpu_streams() if mx.default_device() == mx.cpu else [mx.gpu]
    results = []
    for part, stream in zip(parts, cycle(streams)):
        with mx.stream(stream):
            results.append(work(*part))
    return results


def swiglu(gate: mx.array, x: mx.array) -> mx.array:
    """Replaces mlx-lm's, whose exp is slow on a CPU."""
    parts = [(gate[rows], x[rows]) for rows in shares(len(gate))]
    return mx.concatenate(side_by_side(lambda gate, x: gate * x / (1 + mx.power(1 / math.e, gate)), parts))


def linear(layer: Any, x: mx.array) -> mx.array:
    """Replaces MLX's: each core multiplies a share of the inputs."""
    rows = x.reshape(-1, x.shape[-1])
    terms = side_by_side(lambda inputs, weight: rows[:, inputs] @ weight, layer._shares)
    return reduce(mx.add, [*terms, layer.bias] if "bias" in layer else terms).reshape(*x.shape[:-1], -1)


def tune_for_cpu(model: Any) -> None:
    from mlx.nn.layers.embedding import Embedding
    from mlx.nn.layers.linear import Linear
    from mlx_lm.models import activations

    rebind(model, activations.swiglu, swiglu)
    # BLAS's own threads wait on one another when the rows are few. They are still needed for
    # many cores, and for stacked weights, such as experts, which `linear` never sees.
    divide = cpu_cores() <= FEW_CORES and all(weight.ndim <= 2 for weight in weights(model))
    if blas := openblas():
        blas.openblas_set_num_threads(1 if divide else cpu_cores())
    for kind, product in (Linear, "__call__"), (Embedding, "as_linear"):
        tuned = type(kind.__name__, (kind,), {product: linear})
        for layer in model.modules():
            if type(layer) is kind:
                # As [inputs, outputs], BLAS reads it faster and a share needs no copy.
                stored = mx.contiguous(layer.weight.T)
                layer.weight = stored.T
                if divide:
                    layer.__class__ = tuned
                    layer._shares = [(inputs, stored[inputs]) for inputs in shares(len(stored))]


# ---- Drawing tokens ------------------------------------------------------------------

BLOCK = 128  # tokens in one block of the vocabulary


def draw_index(xp: Any, weights: Any, uniforms: Any) -> Any:
    """Pick a block, then a token in it: two short running sums keep float32 accurate."""

    def invert(masses: Any, uniform: Any) -> Any:
        running = xp.cumsum(masses, axis=-1)
        return (running > uniform * running[:, -1:]).argmax(axis=-1)

    blocks = weights.reshape(len(weights), -1, BLOCK)  # [rows, blocks, BLOCK]
    block = invert(blocks.sum(axis=-1), uniforms[:, :1])
    return block * BLOCK + invert(blocks[xp.arange(len(weights)), block], uniforms[:, 1:])


def draw_tokens(
    xp: Any, logits: Any, streams: Sequence[np.random.Generator | None], settings: Settings
) -> tuple[list[int], list[float]]:
    """Draw a token for each row as mlx-lm's `make_sampler` would, but with no sort.

    Draw from the whole tempered distribution, and accept the token if those ahead of it
    hold less than top-p of the untempered mass and number fewer than top-k. A rejected row
    draws again among the tokens ahead, which still include every acceptable one.

    `xp` is mlx.core or numpy; `logits` is [rows, vocabulary]; a row with no stream is greedy.
    Returns the tokens and their log-probabilities before temperature.
    """
    if padding := -logits.shape[1] % BLOCK:
        logits = xp.pad(logits, [(0, 0), (0, padding)], constant_values=-math.inf)
    logits = logits - logits.max(axis=-1, keepdims=True)
    masses = xp.exp(logits)
    totals = masses.sum(axis=-1)
    weights = xp.exp(logits / max(settings.temperature, 1e-30))
    tokens, logprobs = np.zeros(len(streams), int), np.zeros(len(streams))
    rows = np.arange(len(streams))  # those that still need a token
    while True:
        live = [streams[row] for row in rows.tolist()]
        uniforms = np.array([s.random(2, np.float32) if s else (0, 0) for s in live], np.float32)
        greedy = xp.array([s is None or not settings.temperature for s in live])
        drawn = xp.where(greedy, logits.argmax(axis=-1), draw_index(xp, weights, xp.array(uniforms)))
        level = xp.take_along_axis(logits, drawn[:, None], axis=-1)  # [rows, 1]
        ahead = logits > level
        accepted = level[:, 0] > -math.inf
        if settings.top_p < 1:
            accepted = accepted & ((masses * ahead).sum(axis=-1) < settings.top_p * totals)
        if settings.top_k:  # mlx-lm keeps exactly k, so a tie goes to the lower token id
            ahead = ahead | ((logits == level) & (xp.arange(logits.shape[1]) < drawn[:, None]))
            accepted = accepted & (ahead.sum(axis=-1) < settings.top_k)
        outcome = [drawn.astype(xp.float32), level[:, 0] - xp.log(totals), accepted]
        tokens[rows], logprobs[rows], done = np.array(xp.stack(outcome))  # one wait for the GPU
        if np.isnan(logprobs).any():
            raise UserError(
                "the model gave NaN logits: its weights are damaged or overflow their precision. "
                "Try another conversion of the model"
            )
        if done.all():
            return tokens.tolist(), logprobs.tolist()
        rows, again = rows[done == 0], xp.array(np.flatnonzero(done == 0))
        logits, masses, totals = logits[again], masses[again], totals[again]
        weights = weights[again] * ahead[again]


def draw_batch(
    logits: mx.array, streams: Sequence[np.random.Generator | None], settings: Settings, on_cpu: bool
) -> list[tuple[int, float]]:
    """On a CPU, NumPy's exp is several times as fast as MLX's, and a few rows stay in its cache."""
    xp, scores, step = (np, np.asarray(logits), 8) if on_cpu else (mx, logits, len(streams))
    parts = [slice(start, start + step) for start in range(0, len(streams), step)]
    with np.errstate(all="ignore"):  # NaN gets a message of its own
        drawn = [draw_tokens(xp, scores[part], streams[part], settings) for part in parts]
    return [pair for tokens, logprobs in drawn for pair in zip(tokens, logprobs, strict=True)]


# ---- Attention without padding -------------------------------------------------------

GROWTH, MLX_LM_GROWTH = 64, 256  # tokens by which a cohort's arrays grow, and mlx-lm's caches


class Cohort:
    """One layer's keys and values for the rows of one problem that started together.

    They always have the same length, so they need no padding and no mask. A GPU's fused
    attention needs the prompt in every row; a CPU has no fused kernel, so its rows share one.
    """

    def __init__(self, prefilled: Any, rows: int, share_prompt: bool) -> None:
        from mlx_lm.models.cache import KVCache

        self.rows = rows
        self.own = KVCache()  # [rows, kv heads, tokens, head size]
        self.own.step = GROWTH
        prompt = prefilled.keys_and_values()  # [1, kv heads, prompt tokens, head size]
        self.prompt = [x.squeeze(0) for x in prompt] if share_prompt else None
        self.shared_length = prefilled.offset if share_prompt else 0
        if not share_prompt:
            self.own.update_and_fetch(*(mx.broadcast_to(x, (rows, *x.shape[1:])) for x in prompt))

    def attend(self, queries: mx.array, scale: float) -> mx.array:
        """[rows, heads, 1, head size] in and out."""
        keys, values = self.own.keys_and_values()
        if self.prompt is None:
            return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale)

        def times_prompt(left: mx.array, right: mx.array) -> mx.array:
            return (left.flatten(1, 2) @ right).reshape(*left.shape[:3], -1)

        # As [kv heads, rows, group, head size], all rows meet the prompt in one product.
        grouped = queries.reshape(self.rows, keys.shape[1], -1, keys.shape[3]).swapaxes(0, 1) * scale
        on_prompt = times_prompt(grouped, self.prompt[0].swapaxes(1, 2))
        scores = mx.concatenate([on_prompt, grouped @ keys.transpose(1, 0, 3, 2)], axis=-1)
        # On a CPU, MLX's power is over twice as fast as its exp and its softmax.
        weights = mx.power(math.e, scores - scores.max(axis=-1, keepdims=True))
        mixed = times_prompt(weights[..., : self.shared_length], self.prompt[1])
        mixed += weights[..., self.shared_length :] @ values.swapaxes(0, 1)
        mixed /= weights.sum(axis=-1, keepdims=True)
        return mixed.swapaxes(0, 1).reshape(*queries.shape[:3], -1)


class CohortCache:
    """Stands in for mlx-lm's BatchKVCache, so that no row pays for another's length.

    The keys and the mask that it hands to the model are unusable on purpose: a model that does
    more than pass them on to `attention` raises at once, and gets mlx-lm's cache instead.
    """

    MASK = object()
    state = ()  # nothing to evaluate: the logits depend on every array here

    def __init__(self, cohort: Cohort) -> None:
        self.cohorts = [cohort]

    def spans(self) -> Iterator[tuple[Cohort, slice]]:
        start = 0
        for cohort in self.cohorts:
            rows = slice(start, start + cohort.rows)
            start = rows.stop
            yield cohort, rows

    @property
    def offset(self) -> mx.array:
        lengths = [cohort.shared_length + cohort.own.offset for cohort in self.cohorts]
        return mx.array(np.repeat(lengths, [cohort.rows for cohort in self.cohorts]), mx.int32)

    @property
    def nbytes(self) -> int:
        return sum(cohort.own.nbytes for cohort in self.cohorts)

    def make_mask(self, _length: int, window_size: int | None = None, **_: Any) -> object:
        return None if window_size else self.MASK

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[None, None]:
        for cohort, rows in self.spans():
            cohort.own.update_and_fetch(keys[rows], values[rows])
        return None, None

    def extend(self, other: CohortCache) -> None:
        self.cohorts += other.cohorts

    def filter(self, keep: list[int]) -> None:
        """Keep these rows. Only a cohort that loses some is copied."""
        for cohort, rows in self.spans():
            kept = [row - rows.start for row in keep if rows.start <= row < rows.stop]
            if 0 < len(kept) < cohort.rows and not cohort.own.empty():
                cohort.own.keys, cohort.own.values = cohort.own.keys[kept], cohort.own.values[kept]
            cohort.rows = len(kept)
        self.cohorts = [cohort for cohort in self.cohorts if cohort.rows]


def attention(
    queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any, sinks: Any = None
) -> mx.array:
    """Replaces mlx-lm's attention helper, since a cache has no other way to see the queries."""
    from mlx_lm.models.base import scaled_dot_product_attention

    if not isinstance(cache, CohortCache):
        usual: mx.array = scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)
        return usual
    if mask is not cache.MASK or sinks is not None:
        raise TypeError("cohorts take no mask and no attention sinks")
    mixed = side_by_side(lambda cohort, rows: cohort.attend(queries[rows], scale), cache.spans())
    return mx.concatenate(mixed)


# ---- Memory --------------------------------------------------------------------------

SPARE_BUFFERS = 256 * 2**20  # bytes that MLX may keep for reuse
WORKSPACE = 2 * SPARE_BUFFERS  # those, and the activations of a prefill
USUAL_LENGTH = 256  # tokens in a completion


class Memory(NamedTuple):
    """In bytes: what the rows of a batch may use, and what they take."""

    spare: int
    per_row: int
    per_token: int

    def row(self, tokens: int) -> int:
        return self.per_row + self.per_token * tokens


def memory_budget() -> int:
    """Bytes for the weights and the batch, leaving a fifth for everything else."""
    device = mx.device_info()
    available = device.get("max_recommended_working_set_size") or device.get("free_memory")
    if not available:
        available = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
        with suppress(OSError, ValueError):  # a container's limit, where there is one
            available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(available) * 4 // 5


def trace(model: Any, length: int) -> tuple[list[Any], mx.array]:
    """The caches and logits of a dummy prompt. Only their shapes are computed."""
    from mlx_lm.models.cache import make_prompt_cache

    caches = make_prompt_cache(model)
    return caches, model(mx.zeros((1, length), mx.int32), cache=caches)


def plan_memory(model: Any, longest_row: int) -> Memory:
    """From shapes alone, so that a job too large is refused before any weight is read."""
    (short, logits), (longer, _) = trace(model, 2), trace(model, 3)
    base, grown = (sum(layer.merge([layer]).nbytes for layer in caches) for caches in (short, longer))
    fixed, budget = sum(weight.nbytes for weight in weights(model)) + WORKSPACE, memory_budget()
    # A fifth is left for copies in flight; a draw holds about eight float32 vocabularies.
    memory = Memory((budget - fixed) * 4 // 5, base + 32 * logits.shape[-1], grown - base)
    if memory.row(longest_row) > memory.spare:
        raise UserError(
            f"too little memory: this needs {(fixed + memory.row(longest_row) * 5 / 4) / 1e9:.1f} GB "
            f"and can use {budget / 1e9:.1f} GB. Choose a smaller model or lower --max-tokens"
        )
    return memory


# ---- The batch -----------------------------------------------------------------------

PREFILL_CHUNK = 512


def prefill(model: Any, tokens: Sequence[int], caches: list[Any]) -> list[Any]:
    """A copy of `caches` that has also read `tokens`. The logits are never computed."""
    caches = copy.deepcopy(caches)
    for start in range(0, len(tokens), PREFILL_CHUNK):
        model(mx.array([tokens[start : start + PREFILL_CHUNK]]), cache=caches)
        mx.eval([layer.state for layer in caches])
    return caches


def replicate(prefilled: list[Any], rows: int, use_cohorts: bool, on_cpu: bool) -> list[Any]:
    """Batch caches for `rows` rows that have all read the same tokens."""
    from mlx_lm.models.cache import KVCache

    return [
        CohortCache(Cohort(layer, rows, share_prompt=on_cpu and rows > 1))
        if use_cohorts and type(layer) is KVCache
        else layer.merge([layer] * rows)
        for layer in prefilled
    ]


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


@dataclass
class Batch:
    """Chooses the rows of each step, within a size and within memory, and holds their caches."""

    model: Any
    prompts: Sequence[list[int]]
    settings: Settings
    memory: Memory
    replicate: Callable[[list[Any], int], list[Any]]
    max_size: int
    size: float  # the rows allowed now

    def __post_init__(self) -> None:
        from mlx_lm.models.cache import make_prompt_cache

        self.rows: list[Row] = []
        self.caches: list[Any] = []  # one for each layer, with an entry for each row
        self.paused: list[Row] = []  # set aside for lack of memory, the oldest last
        self.prefilled: dict[int, list[Any]] = {}  # by problem, while it has rows
        # What all prompts open with, such as worked examples, is prefilled once for the run.
        self.opening = os.path.commonprefix([prompt[:-1] for prompt in self.prompts])
        self.opened = prefill(self.model, self.opening, make_prompt_cache(self.model))

    def read(self, tokens: list[int]) -> list[Any]:
        """Caches for all but the last token, which is the input of the next step."""
        return prefill(self.model, tokens[len(self.opening) : -1], self.opened)

    def join(self, rows: list[Row], prefilled: list[Any]) -> None:
        caches = self.replicate(prefilled, len(rows))
        if self.rows:
            for layer, newcomers in zip(self.caches, caches, strict=True):
                layer.extend(newcomers)
        else:
            self.caches = caches
        self.rows = self.rows + rows  # a new list: the running step still holds the old one

    def keep(self, indices: list[int]) -> None:
        if not indices:
            self.caches = []
        elif len(indices) < len(self.rows):
            for layer in self.caches:
                layer.filter(indices)
        self.rows = [self.rows[index] for index in indices]

    def forget_prompts(self) -> None:
        unfinished = {row.request.problem for row in self.rows}
        self.prefilled = {p: caches for p, caches in self.prefilled.items() if p in unfinished}

    def crowded(self) -> bool:
        """Whether the next step could outgrow memory. A row on its own is known to fit."""
        held = sum(layer.nbytes for layer in chain(self.caches, *self.prefilled.values()))
        growth = GROWTH if all(type(layer) is CohortCache for layer in self.caches) else MLX_LM_GROWTH
        return len(self.rows) > 1 and held + len(self.rows) * self.memory.row(growth) > self.memory.spare

    def retire(self) -> None:
        going = [index for index, row in enumerate(self.rows) if row.steps_left and not row.done]
        # After a pause the batch grows back slowly, so that it is not soon crowded again.
        self.size = min(self.max_size, self.size + (len(self.rows) - len(going)) / 8)
        self.keep(going)
        self.paused = [row for row in self.paused if not row.done]

    def start(self, requests: list[Request]) -> None:
        """Begin completions of one problem."""
        problem = requests[0].problem
        prompt = self.prompts[problem]
        if problem not in self.prefilled:
            self.forget_prompts()
            self.prefilled[problem] = self.read(prompt)
        rows = []
        for request in requests:
            stream = None if request.sample is None else request.random(self.settings.seed)
            rows.append(Row(request, stream, prompt, self.settings.max_tokens))
        self.join(rows, self.prefilled[problem])

    def admit(self, queue: deque[Request]) -> None:
        while (self.paused or queue) and (room := int(self.size) - len(self.rows)) and not self.crowded():
            if self.paused:
                row = self.paused.pop()
                self.join([row], self.read(row.prompt + row.tokens))
                continue
            siblings = list(takewhile(lambda request: request.problem == queue[0].problem, queue))
            if room < min(len(siblings), self.size // 4):  # waiting keeps the cohorts few and large
                return
            self.start([queue.popleft() for _ in siblings[:room]])

    def make_room(self) -> None:
        """Pause the newest rows. They keep their tokens: a fresh start would favour short replies."""
        while self.crowded():
            self.paused.append(self.rows[-1])
            self.keep(list(range(len(self.rows) - 1)))
            self.forget_prompts()
            self.size = len(self.rows)

    def forward(self, tokens: mx.array) -> mx.array:
        logits: mx.array = self.model(tokens, cache=self.caches)
        return logits.squeeze(1).astype(mx.float32)  # [rows, vocabulary]


# ---- The MLX decoder -----------------------------------------------------------------

COLON = re.compile("[:：]")


class Decoder:
    """Continuous batching on mlx-lm's models, with each prompt prefilled once."""

    libraries = ("mlx", "mlx-lm", "transformers")

    def __init__(self, settings: Settings, runtime: Runtime, prompts: Sequence[str]) -> None:
        self.settings = settings
        self.model, self.tokenizer, context = load_model(settings.model)
        from mlx_lm.models.base import scaled_dot_product_attention
        from mlx_lm.utils import maybe_set_recommended_wired_limit

        self.prompts = [encode_prompt(self.tokenizer, prompt, settings.raw) for prompt in prompts]
        self.check_prompts(context)
        self.on_cpu = mx.default_device() == mx.cpu
        self.device = str(mx.device_info().get("device_name", mx.default_device()))
        self.size_batch(runtime.batch_size)
        maybe_set_recommended_wired_limit()
        mx.set_cache_limit(SPARE_BUFFERS)
        rebind(self.model, scaled_dot_product_attention, attention)
        if self.on_cpu:
            tune_for_cpu(self.model)
        read_weights(self.model)
        modes = [(True, True), (False, True), (False, False)]
        if not (mode := next((mode for mode in modes if self.accepts(*mode)), None)):
            raise self.unbatchable()
        self.use_cohorts, self.run_ahead = mode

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
        try:
            self.memory = plan_memory(self.model, 2 * prompt + max_tokens)  # the prefill is kept too
        except AttributeError as error:  # a kind of cache with no `merge`
            raise self.unbatchable() from error
        usual = min(max_tokens, USUAL_LENGTH) + (0 if self.on_cpu else prompt)
        fitting = self.memory.spare // self.memory.row(usual)
        # Metal multiplies 32 rows at a time, so 33 cost as much as 64.
        self.batch_size = wanted or min(128, fitting // 32 * 32 or fitting)
        self.first_size = min(self.batch_size, fitting)

    def accepts(self, use_cohorts: bool, run_ahead: bool) -> bool:
        """Whether the model can take a step on this kind of cache, before its input is known."""
        rows = 11  # no model has 11 heads, so a wrong shape cannot broadcast by luck
        step = partial(self.model, cache=replicate(trace(self.model, 2)[0], rows, use_cohorts, self.on_cpu))
        try:  # compiling forbids a model to look at values
            (mx.compile(step) if run_ahead else step)(mx.zeros((rows, 1), mx.int32))
        except Exception:  # each model fails in its own way
            return False
        return True

    def advance(self, row: Row, token: int, logprob: float) -> Completion | None:
        """Add a token to a row, and give its completion if that ends it."""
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

    def collect(self, rows: list[Row], logits: mx.array) -> list[tuple[Request, Completion | None]]:
        """Wait for a step, and give a token to each of its rows that had not already ended."""
        drawn = draw_batch(logits, [row.stream for row in rows], self.settings, self.on_cpu)
        pairs = zip(rows, drawn, strict=True)
        return [(row.request, self.advance(row, *draw)) for row, draw in pairs if not row.done]

    def generate(self, queue: deque[Request], tick: Tick) -> Finished:
        copies = partial(replicate, use_cohorts=self.use_cohorts, on_cpu=self.on_cpu)
        sizes = self.batch_size, self.first_size
        batch = Batch(self.model, self.prompts, self.settings, self.memory, copies, *sizes)
        running: tuple[list[Row], mx.array] | None = None
        while queue or running or batch.paused:
            batch.retire()
            batch.admit(queue)
            batch.make_room()
            # Describe the next step while the device works on this one. Its input is not known
            # yet, so it reads a blank array that is filled in just before it starts.
            blank = mx.array(np.zeros((len(batch.rows), 1), np.int32))
            logits = batch.forward(blank) if batch.rows and self.run_ahead else None
            outcomes = self.collect(*running) if running else []
            running = None
            if batch.rows:
                np.asarray(blank)[:, 0] = [(row.tokens or row.prompt)[-1] for row in batch.rows]
                logits = batch.forward(blank) if logits is None else logits
                # A cache's counters must be evaluated too, or their graph grows without end.
                mx.async_eval(logits, [layer.state for layer in batch.caches])
                running = batch.rows, logits
                for row in batch.rows:
                    row.steps_left -= 1
            tick(len(outcomes))
            yield from ((request, completion) for request, completion in outcomes if completion)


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
    run, seconds = Run(name, settings["answer_type"], settings=settings), 0.0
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
            case {"id": int(index), "question": str(question), "answer": str() | None as gold} if (
                index == len(run.problems)
            ):
                run.problems.append(Problem(question, gold))
            case {
                "plan": {"samples": int(samples), "limit": int(limit), "early_stop": float() | None as stop}
            }:
                run.plans.append(Plan(samples, limit, stop))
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
    needed, a, b, runs = np.full(pool + 1, 2 * pool), 0, 0, 1
    while a <= pool:
        flips = a + b + 1
        if runs / 2**flips >= threshold:
            needed[b], runs, b = a, 2 * runs - math.comb(flips, a), b + 1
        else:
            runs, a = 2 * runs + math.comb(flips, a + 1), a + 1
    return needed


def top_two(ballots: Ints) -> tuple[Ints, Ints]:
    """The two highest counts after each of 0 to n of [rows, n] ballots, as [n + 1, rows]."""
    rows, answers = len(ballots), int(ballots.max(initial=GOLD)) + 1
    counts, starts = np.zeros(rows * answers, int), answers * np.arange(rows)
    first, second = np.zeros((2, ballots.shape[1] + 1, rows), int)
    for seen, column in enumerate(ballots.T):
        counts[starts + column] = count = counts[starts + column] + (column != ABSTAIN)
        first[seen + 1] = np.maximum(first[seen], count)
        second[seen + 1] = np.where(count > first[seen], second[seen], np.maximum(second[seen], count))
    return first, second


def samples_to_stop(first: Ints, second: Ints, threshold: float, pool: int) -> Ints:
    """Where each row stops; if it has not yet, the soonest that it could."""
    lacking = votes_to_stop(threshold, pool)[second] - first
    stops = lacking <= 0
    soonest = np.minimum(pool, len(first) - 1 + lacking[-1])
    return np.asarray(np.where(stops.any(axis=0), stops.argmax(axis=0), soonest))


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
            drawn = np.arange(pool) < samples_to_stop(*leaders, threshold, pool)[:, None]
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


def wanted(run: Run, problem: int, plan: Plan) -> list[Request]:
    """The completions that a plan is so far sure to need.

    Early stopping reads only the unbroken run of samples from 0, never the order of finishing.
    """
    requests = [Request(problem, sample) for sample in range(plan.samples)]
    if plan.early_stop:
        answers = [run.answer(r) for r in takewhile(run.completions.__contains__, requests)]
        leaders = top_two(np.array([to_ballots(answers, None, 0)], int))
        del requests[samples_to_stop(*leaders, plan.early_stop, plan.samples)[0] :]
    return [Request(problem, None)] * run.has_greedy + requests


def missing(run: Run, problem: int, plan: Plan) -> list[Request]:
    return [request for request in wanted(run, problem, plan) if request not in run.completions]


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
        requests = [wanted(run, problem, plan)[run.has_greedy :] for problem in ids]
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


def environment(sampler: Decoder | Server) -> Json:
    from importlib.metadata import version

    versions = {"self-consistency": __version__}
    versions |= {name: version(name) for name in ("numpy", *sampler.libraries)}
    return {"versions": versions, "device": sampler.device, "batch_size": sampler.batch_size}


def fill(run: Run, plan: Plan, sampler: Decoder | Server) -> Finished:
    """Generate what a run lacks. Early stopping asks for a problem's samples in rounds."""
    from tqdm import tqdm

    problems = plan.limit or len(run.problems)
    queue = deque(request for problem in range(problems) for request in missing(run, problem, plan))
    pending = Counter(request.problem for request in queue)
    tokens, started, asked, stored = 0, time.monotonic(), len(queue), len(run.completions)
    pause = 0.5 if sys.stderr.isatty() else 60  # seconds between updates; a log needs few
    with tqdm(total=1, bar_format="{desc} |{bar}|", miniters=0, mininterval=pause, maxinterval=pause) as bar:

        def tick(new_tokens: int) -> None:
            nonlocal tokens
            tokens += new_tokens
            elapsed = max(1e-3, time.monotonic() - started)
            share = (len(run.completions) - stored) / asked
            least = tokens / (asked * sampler.settings.max_tokens)  # all there is until completions finish
            bound, share = "at most " if least > share else "", max(share, least)
            left = bound + tqdm.format_interval(max(0, elapsed / share - elapsed)) if share else "?"
            speed = f"{tokens / elapsed:,.0f} tokens/s"
            bar.desc = f"{problems - len(pending)}/{problems} problems, {speed}, {left} left"
            bar.n = min(1, share)
            bar.update(0)

        for request, completion in sampler.generate(queue, tick):
            run.completions[request] = completion
            yield request, completion
            pending[request.problem] -= 1
            if not pending[request.problem]:
                del pending[request.problem]
                more = missing(run, request.problem, plan)
                queue.extendleft(reversed(more))
                pending.update(request.problem for request in more)
                asked += len(more)
        tick(0)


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
            if any(missing(run, problem, plan) for problem in range(len(chosen))):
                sampler = make_sampler(settings, runtime, chosen)
                writer.begin(plan, environment(sampler))
                for request, completion in fill(run, plan, sampler):
                    writer.add(request, completion)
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
    deque(fill(run, replace(plan, limit=1), make_sampler(settings, runtime, run.problems)), maxlen=0)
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
        if isinstance(error, RuntimeError) and not re.search("(?i)alloc|memory", str(error)):
            raise
        tell(f"error: out of memory ({error}). Run again with a smaller --batch-size or --max-tokens")
    except UserError as error:
        tell(f"error: {error}")
    return 1


if __name__ == "__main__":
    sys.exit(main())
