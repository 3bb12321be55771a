"""Ask a language model each question many times, take the majority, and measure the trade.

    python self_consistency.py run                  # sample, cache, print the tables
    python self_consistency.py analyze              # the tables again, with no model

The method is from Wang et al., arXiv:2203.11171. With gsm8k_subset.jsonl, this file is the whole
experiment. A folder self_consistency_addons/ beside it adds other data, servers and more commands.

    Settings    every option, declared once, and where add-ons plug in
    The method  the vote, maj@N, the interval, and rescued, broken and stuck
    Answers     how a reply is read: `extract_answer`
    Problems    the data file and the prompt
    Runs        the cache of completions, and what a plan still needs
    Results     a run to typed figures: `analyze`
    Report      figures to tables
    Engines     how samples are drawn on MLX: `Draw`, `Batch` and `Decoder`
    Commands    `generate` and the command line
"""

from __future__ import annotations

import argparse
import atexit
import copy
import ctypes
import functools
import hashlib
import io
import json
import math
import os
import re
import shlex
import signal
import sys
import textwrap
import time
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime
from fractions import Fraction
from importlib.util import module_from_spec, spec_from_file_location
from itertools import chain, cycle, islice, pairwise
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    BinaryIO,
    NamedTuple,
    NoReturn,
    Protocol,
    TypedDict,
    TypeVar,
    cast,
    final,
)

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # Analysis never imports MLX; `import_mlx` does, for the decoder.
    import mlx.core as mx

__version__ = "0.3.0"

# ======================================================================================
# Settings
# ======================================================================================

BUNDLED_PROBLEMS = Path(__file__).with_name("gsm8k_subset.jsonl")  # the first 150 of GSM8K's test split
DEFAULT_MODEL = "mlx-community/Qwen2.5-1.5B-Instruct-4bit"
SERVERS_OWN_MODEL = "default_model"  # as mlx_lm.server spells it
RESULTS = Path("results")
MAX_POOL = 10_000
TYPE_NAMES = ("number", "choice", "yesno", "text", "math")

Json = dict[str, Any]


class UserError(Exception):
    """A fault that the user can mend, shown as one message without a traceback."""


Value = TypeVar("Value")


def option(default: Value, parse: Callable[[str], object], summary: str, **rules: object) -> Value:
    """Declare a setting and its flag. Rules: `within` (both ends allowed), `choices` or `metavar`."""
    return field(default=default, metadata={"parse": parse, "summary": summary, **rules})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def integers(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split(","))


def json_object(text: str) -> Json:
    return {**json.loads(text)}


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
            if value is not None and spec.metadata["parse"] is float:  # a notebook's 1 is the flag's 1.0
                object.__setattr__(self, spec.name, float(value))


@dataclass(frozen=True)
class Settings(Options):
    """What defines the samples. A cache stores these and refuses any change."""

    model: str = option("", str, f"hub name, folder or served name (default: {DEFAULT_MODEL})")
    # The flag names a file, and the setting holds its text. None picks a built-in prompt.
    prompt: str | None = option(
        None, lambda name: read_prompt(name), "a file whose text holds {question}", metavar="FILE"
    )
    raw: bool = option(False, bool, "skip the chat template and stop at a new question")
    temperature: float = option(0.7, float, "applied after top-p, min-p and top-k", within=(0, 100))
    top_p: float = option(0.95, float, "nucleus mass; 1 is off", within=(0.001, 1))
    top_k: int = option(0, int, "likeliest tokens kept; 0 is off", within=(0, 10**6))
    max_tokens: int = option(1024, int, "limit for one completion", within=(1, 10**6))
    seed: int = option(0, int, "seed of the samples", within=(0, 2**32 - 1))
    base_url: str | None = option(None, str, "an OpenAI-compatible server, in place of MLX")
    extra: Json | None = option(None, json_object, "more request fields for the server, as JSON")
    send_seeds: bool = option(False, bool, "give each server request a seed of its own")
    min_p: float = option(0.0, float, "least probability kept, as a share of the highest", within=(0, 1))
    system_prompt: str | None = option(None, str, "the text of a system message")
    chat_template_config: Json | None = option(None, json_object, "arguments of the chat template, as JSON")
    adapter_path: str | None = option(None, str, "a folder of LoRA weights, as mlx-lm saves them")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model:
            object.__setattr__(self, "model", SERVERS_OWN_MODEL if self.base_url else DEFAULT_MODEL)


@dataclass(frozen=True)
class Layout(Options):
    """How to read a problem file or a plain pool."""

    question_field: str | None = option(
        None, str, "such as doc.question or Body,Question (default: question)"
    )
    answer_field: str = option("answer", str, "the gold answer; '' if there is none")
    choices_field: str | None = option(None, str, "the options; '' if there are none (default: choices)")
    answer_type: str | None = option(None, str, "inferred from the gold answers", choices=TYPE_NAMES)
    answer_index: int | None = option(None, int, "gold is an option's position, from 0 or 1", within=(0, 1))
    completions_field: str = option("completions", str, "the samples of a plain pool")
    data_config: str | None = option(None, str, "a Hugging Face data set's configuration")
    data_split: str | None = option(None, str, "its split (default: test, or the only one)")


@dataclass(frozen=True)
class Plan(Options):
    """How much to generate. It may change from one run on a cache to the next."""

    samples: int = option(20, int, "samples for each problem", within=(1, MAX_POOL))
    limit: int | None = option(None, int, "use only the first N problems", within=(1, 10**9))
    early_stop: float | None = option(
        None, float, "stop a problem once its leader has this chance of winning", within=(0.51, 0.999999)
    )


@dataclass(frozen=True)
class Runtime(Options):
    """How to generate. None of it changes the distribution of the samples."""

    batch_size: int | None = option(None, int, "completions at once; chosen from memory", within=(1, 4096))
    api_key_env: str | None = option(None, str, "the environment variable with the server's key")
    timeout: float | None = option(None, float, "ask again after this many seconds", within=(0.01, 86_400))
    retime: bool = option(False, bool, "load the model and time it, even if the cache lacks nothing")


@dataclass(frozen=True)
class Analysis(Options):
    """What only the statistics use."""

    n: Sequence[int] | None = option(None, integers, "vote sizes, such as 1,3,5,10,20")
    trials: int = option(200, int, "shuffles of each pool", within=(1, 100_000))
    resamples: int = option(2000, int, "bootstrap resamples", within=(1, 1_000_000))
    ties: str = option("split", str, "share a tie, or first seen wins", choices=("split", "first"))


# ---- Where add-ons plug in -----------------------------------------------------------

ADDONS_FOLDER = Path(__file__).resolve().with_name("self_consistency_addons")


@dataclass
class Addons:
    """What the folder of add-ons fills in, if it is there. The experiment needs none of it."""

    # Other data
    answer_types: dict[str, Callable[[], AnswerType]] = field(default_factory=dict)
    load_problems: Callable[[Path, Layout], tuple[list[Problem], str]] | None = None
    load_pool: Callable[[Path, Layout], Run] | None = None
    # Other ways to sample
    fast_batch: Callable[[Any], Callable[[Any, Draw], Batch]] | None = None  # may rearrange a model's weights
    server: Callable[[Settings, Runtime], Source] | None = None
    early_stopping: Callable[[Run, Plan], Quota] | None = None
    # More results
    figures: list[Callable[[Result, Pools, Analysis], None]] = field(default_factory=list)
    headlines: list[Section] = field(default_factory=list)  # for a report that has no maj@N
    sections: list[Section] = field(default_factory=list)  # at the end of the report
    format_comparison: Callable[[Any], str] | None = None
    # More commands, more files to write, and more attributes of this module
    commands: list[Command] = field(default_factory=list)
    exports: list[Export] = field(default_factory=list)
    names: dict[str, Callable[[], object]] = field(default_factory=dict)


ADDONS = Addons()


def missing_addons(feature: str) -> UserError:
    return UserError(f"{feature} needs the folder {ADDONS_FOLDER.name}/, which is not beside this script")


# ======================================================================================
# The method: arrays in, estimates out
# ======================================================================================
# A ballot is a sample's answer as a small integer, numbered within its problem.

ABSTAIN, GOLD = 0, 1
CHUNK = 2**16  # array elements in work at once, which keeps memory flat
Ints = NDArray[np.integer]
Floats = NDArray[np.float64]


def to_ballots(answers: Sequence[str | None], gold: str | None = None) -> Ints:
    codes = {None: ABSTAIN, gold or "": GOLD}
    return np.array([codes.setdefault(answer, len(codes)) for answer in answers], np.int16)


def tally(ballots: Ints, weights: Floats | None = None) -> Floats:
    """[rows, n] ballots to [rows, answers] totals. Abstentions count for nothing."""
    rows, answers = len(ballots), int(ballots.max(initial=GOLD)) + 1
    cells = ballots + answers * np.arange(rows)[:, None]
    flat = np.bincount(cells.ravel(), None if weights is None else weights.ravel(), rows * answers)
    totals = flat.reshape(rows, answers).astype(float)
    totals[:, ABSTAIN] = 0
    return totals


def leaders(ballots: Ints, scores: Floats | None = None) -> NDArray[np.bool]:
    """The majority: which of [rows, answers] have the most ballots, or else the highest score."""
    counts = tally(ballots)
    scores = counts if scores is None else np.where(counts > 0, scores, -np.inf)
    return np.asarray((scores == scores.max(axis=1, keepdims=True)) & (counts > 0))


def vote(ballots: Ints, ties: str, scores: Floats | None = None) -> Floats:
    """Each row's credit: 1 if the gold answer wins, 0 if it loses, and its share of a split tie."""
    leads = leaders(ballots, scores)
    if ties == "split":
        return np.asarray(leads[:, GOLD] / np.maximum(1, leads.sum(axis=1)))
    first_seen = np.take_along_axis(leads, ballots, axis=1).argmax(axis=1)
    return np.asarray(ballots[np.arange(len(ballots)), first_seen] == GOLD, float)


def majority_at(ballots: Ints, ns: Sequence[int], analysis: Analysis) -> dict[int, Floats]:
    """maj@N for each problem: the mean credit of a vote among N of its samples, without replacement."""
    problems, pool = ballots.shape
    credits = {n: np.zeros(problems) for n in ns if 1 < n < pool}
    for owners, order in shuffles(problems, pool, analysis.trials):
        shuffled = ballots.take(order)
        for n, total in credits.items():
            np.add.at(total, owners, vote(shuffled[:, :n], analysis.ties))
    means = {n: total / analysis.trials for n, total in credits.items()}
    means[1] = pass_at(ballots, 1)
    means[pool] = vote(ballots, analysis.ties)
    return {n: means[n] for n in ns}


def pass_at(ballots: Ints, n: int) -> Floats:
    """pass@N for each problem: the exact chance that N of its samples hold a right one."""
    wrong, drawn = (ballots != GOLD).sum(axis=1, keepdims=True), np.arange(n)
    all_wrong = (np.maximum(0, wrong - drawn) / (ballots.shape[1] - drawn)).prod(axis=1)
    return np.asarray(1 - all_wrong)


def interval(scores: Floats, resamples: int, worst: float = 0) -> list[float]:
    """A 95% interval for the mean score, from a Bayesian bootstrap over problems.

    Each resample gives the problems random Dirichlet weights. One more problem, with the worst
    score for the lower bound and 1 for the upper, stands for those not seen. On scores
    that are all right or wrong, this is the Clopper-Pearson interval.
    """
    random = np.random.default_rng(1)
    values, problems = np.unique(scores.round(12), return_counts=True)  # equal scores pool their weights
    lower, upper = [], []
    step = max(1, CHUNK // len(values))
    for done in range(0, resamples, step):
        weights = random.gamma(problems, size=(min(step, resamples - done), len(values)))
        unseen = random.exponential(size=len(weights))
        total = weights.sum(axis=1) + unseen
        weighted = (weights * values).sum(axis=1)
        lower.append((weighted + unseen * worst) / total)
        upper.append((weighted + unseen) / total)
    tail = resamples // 40  # 2.5% on each side
    return [float(np.sort(np.hstack(lower))[tail]), float(np.sort(np.hstack(upper))[-1 - tail])]


def outcome(greedy_right: bool, credit: float) -> str:
    """What the vote of the whole pool did to a problem."""
    if 0 < credit < 1:
        return "tied"
    if credit == 1:
        return "kept" if greedy_right else "rescued"
    return "broken" if greedy_right else "stuck"


def kind_of_stuck(winners_share: float) -> str:
    if winners_share >= 1 / 2:
        return "systematic"
    return "mixed" if winners_share >= 1 / 4 else "scattered"


def shuffles(problems: int, pool: int, trials: int) -> Iterator[tuple[Ints, Ints]]:
    """Every pool in `trials` fixed random orders: [rows] problems, and [rows, pool] flat indices."""
    random = np.random.default_rng(0)
    step = max(256, CHUNK // pool)
    for start in range(0, problems * trials, step):
        owners = np.arange(start, min(problems * trials, start + step)) // trials
        yield owners, random.permuted(pool * owners[:, None] + np.arange(pool), axis=1)


def winners(answers: Sequence[str | None]) -> list[str]:
    """The answers that share the lead, first seen first."""
    ballots = to_ballots(answers)
    leads = leaders(ballots[None])[0, ballots]
    return list(dict.fromkeys(str(answers[index]) for index in np.flatnonzero(leads).tolist()))


# ---- The wait for one question -------------------------------------------------------


MOST_NOISE = 0.2  # in timings that are used


class Timings(NamedTuple):
    """What one question costs on a device, in seconds."""

    device: str
    prefill: float
    rows: list[int]
    step: list[float]  # for each number of rows
    noise: float = 0.0  # how far a repeat was from those times, as a share of them


def shortfall(step: Sequence[float]) -> float:
    """The most by which a step with more rows seemed quicker than one with fewer, as a share."""
    return float((np.maximum.accumulate(step) / step).max()) - 1


def expected_waits(lengths: Floats, timings: Timings) -> dict[int, float]:
    """For each N, the mean seconds until all of N samples have ended, from [problems, pool] lengths."""
    ranked = np.sort(lengths, axis=1).mean(axis=0)[::-1]  # the mean length of the k-th longest sample
    rows = np.arange(len(ranked) + 1)
    timed = np.maximum.accumulate([0, *timings.step])  # since older timings may dip
    step = np.interp(rows, [0, *timings.rows], timed) * np.maximum(1, rows / timings.rows[-1])
    waits = {}
    for n in range(len(ranked), 0, -1):
        # The k-th longest sample adds a k-th row to the batch for as long as it lasts.
        waits[n] = timings.prefill + float(ranked @ np.diff(step[: n + 1]))
        k = np.arange(1, n)  # leave one sample out at random
        ranked = ((n - k) * ranked[:-1] + k * ranked[1:]) / n
    return waits


# ======================================================================================
# Answers: text to a canonical answer
# ======================================================================================
# There are three stages: cut a completion down to the model's own final turn, find the statements
# in it, and read the last one whole. A wrong vote is worse than none, so in doubt a reply abstains.
# Every pattern is bounded, or runs on a bounded piece of text, so the time is linear.


class Language(NamedTuple):
    """Words, with a bar between them."""

    answer: str  # in lower case
    link: str  # between that and the answer itself; a colon always serves
    question: str  # the label of a new question
    has_decimal_comma: bool = False


LANGUAGES = [
    Language(
        "answer|final number|correct option|correct choice|best option|closest option",
        "is|would be|will be|should be|must be|cannot",
        "Question|Problem|Human|User",
    ),
    Language("答え|正解|回答", "は", "問題|質問"),
    Language("答案|正确选项", "是|为|应为|应该是|就是", "问题|题目"),
    Language("정답", "은", "문제|질문"),
    Language("antwort", "ist|lautet", "Frage|Aufgabe", has_decimal_comma=True),
    Language("réponse", "est", "Problème", has_decimal_comma=True),
    Language("respuesta", "es", "Pregunta", has_decimal_comma=True),
    Language("ответ", "—", "Вопрос|Задача", has_decimal_comma=True),
]


class Reply(NamedTuple):
    """The model's own final turn."""

    text: str
    question: str = ""
    is_cut_off: bool = False


# ---- Stage 1: the final turn ---------------------------------------------------------

THINKING_OPENS = re.compile(
    r"<(?:\w{1,20}[_:])?(?:think|thinking|thought)>|\[THINK\]|◁think▷|<\|channel>thought"
    r"|<\|(?:channel\|>analysis|open\|>think|(?:think:start|START_THINKING|begin_of_thought)\|>)"
)
THINKING_CLOSES = re.compile(
    r"</(?:\w{1,20}[_:])?(?:think|thinking|thought)>|\[/THINK\]|◁/think▷|<channel\|>|assistantfinal"
    r"|<\|(?:close\|>think|(?:think:end|END_THINKING|end_of_thought)\|>)"
    r"|(?:<\|end\|><\|start\|>assistant)?<\|channel\|>final"
)
BARE_ANALYSIS = re.compile("analysis[A-Z]")  # how gpt-oss opens when its special tokens are stripped
# What ends a turn or starts another, such as <|im_end|>, <end_of_turn> or <|user|>.
TURN_TOKEN = re.compile(
    r"<[|｜](?:im_end|im_start|end|eot_id|eom_id|endoftext|end_of_text|end▁of▁sentence|return|user|assistant"
    r"|system|start_header_id|END_OF_TURN_TOKEN)[|｜]>|<(?:/s|eos|end_of_turn|start_of_turn|turn\|)>|\[INST\]",
    re.IGNORECASE,
)
OTHER_TOKEN = re.compile(r"<\|\w{1,30}\|>|<pad>")
PLACEHOLDER = re.compile("<(?:number|letter)>:?")  # copied from a prompt's "#### <number>"
QUESTION_LABEL = rf"(?:{'|'.join(language.question for language in LANGUAGES)})(?: ?\d{{1,3}})? ?[:：]"
# The word or sum that a cut-off reply ends in: "#### 12" might have gone on to 120.
UNFINISHED_END = re.compile(r"(?:[\d$ ,./+*×=-]*(?:[\d,]| ?[+×=/-] ?| \* ?)|[A-Za-z]+)\Z")


def with_think_tags(text: str) -> str:
    """Every model's thinking as <think>...</think>."""
    if BARE_ANALYSIS.match(text):
        text = "<think>" + text
    if "<" not in text and "THINK" not in text and "◁" not in text and "assistantfinal" not in text:
        return text
    return THINKING_CLOSES.sub("</think>", THINKING_OPENS.sub("<think>", text))


def before_next_turn(text: str) -> str:
    """Tokens that come before any words only open the model's own turn."""
    start = 0
    for token in TURN_TOKEN.finditer(text):
        if text[start : token.start()].strip() not in ("", "assistant", "model"):
            return text[start : token.start()]
        start = token.end()
    return text[start:]


@functools.cache
def label_pattern(label: str) -> re.Pattern[str]:
    return re.compile(rf"\n[ *]{{0,4}}(?:(?P<sure>{re.escape(label)}|Q:)|{QUESTION_LABEL})")


def before_new_question(text: str, label: str = "Q:") -> str:
    """Cut a reply where it starts a question of its own, unless that is part of its thinking.

    A line that opens with `label` does, after prose. One that opens with a word like
    "Question:" may only restate the problem, so it counts only straight after an answer.
    """
    thinking, position = None, 0
    for found in label_pattern(label).finditer(text):
        if thinking is None:  # a template may have opened it
            thinking = "</think>" in with_think_tags(text).partition("<think>")[0]
        for tag in re.findall("</?think>", with_think_tags(text[position : found.start()])):
            thinking = tag == "<think>"
        previous = text[max(position, found.start() - 200) : found.start()].rstrip().rpartition("\n")[2]
        position = found.start()
        follows_prose = found["sure"] and previous and not previous.endswith(":")
        if not thinking and (follows_prose or any(find_statements(respell(previous)))):
            return text[:position]
    return text


def final_turn(text: str, finish: str | None) -> tuple[str, bool]:
    """The turn, and whether the token limit fell inside it."""
    whole = with_think_tags(text)
    turn = before_new_question(before_next_turn(whole))
    is_cut_off = finish == "length" and whole.endswith(turn)
    turn = turn.rpartition("</think>")[2].partition("<think>")[0]
    if "<" in turn:
        turn = OTHER_TOKEN.sub("\n", PLACEHOLDER.sub("", turn))
    if is_cut_off:
        turn = turn[:-100] + UNFINISHED_END.sub("", turn[-100:])
    return turn, is_cut_off


# Other spellings of the same characters: full-width forms, the minus sign, spaces, "½" and "²".
SPELLINGS = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
SPELLINGS |= {ord("−"): "-", ord("⁻"): "^-", ord("٫"): ".", ord("٬"): ","}
SPELLINGS |= dict.fromkeys(map(ord, "\xa0\u2009\u202f"), " ")
SPELLINGS |= {ord(c): " " + unicodedata.normalize("NFKC", c).replace("⁄", "/") for c in "¼½¾⅓⅔⅛"}
SPELLINGS |= {ord(c): f"^{digit}" for digit, c in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")}
OTHER_SPELLING = re.compile(rf"[{''.join(map(chr, SPELLINGS))}]|[^\D0-9]")  # those, or a digit such as ৩


LATEX_WORDS = re.compile(r" ?\\(?:text|textbf|mathrm|mathbf|mbox)\{ ?([^{}]{0,200})\}")  # \text{ km}
# Spacing, delimiters and escapes: \, and \left and \( and the backslash of \$.
LATEX_NOISE = re.compile(r"\\(?:[,;!()\[\]]|q?quad|left|right\b|end\{\w+\*?\}|(?=[$% ]))")
LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.,]{1,40})\}\{([\d.,]{1,40})\}")  # \frac{1}{2}


def plain_fraction(found: re.Match[str]) -> str:
    follows_digit = found.string[found.start() - 1 : found.start()].isdigit()  # as in a mixed number
    return " " * follows_digit + f"{found[1]}/{found[2]}"


def respell(text: str) -> str:
    """Other scripts' digits and simple LaTeX as plain ASCII."""
    if not text.isascii():
        text = OTHER_SPELLING.sub(lambda found: SPELLINGS.get(ord(found[0])) or str(int(found[0])), text)
    if "\\" in text:
        text = LATEX_WORDS.sub(
            r" \1", LATEX_NOISE.sub("", text.replace("^{\\circ}", "").replace("^\\circ", ""))
        )
        text = LATEX_FRACTION.sub(plain_fraction, text)
    return text.replace("{,}", ",")


STEP = re.compile(r"\n([ \t*#]{0,12}(?:Step \d\d?\b|\d\d?[.)]\** +(?=\S)))")  # "Step 2" or "2. "


def without_step_numbers(text: str) -> str:
    """The 4 of "4. Write the total" is no answer. A number that is in no sequence may be one."""
    parts = STEP.split("\n" + text)  # text, a label, text, and so on
    labels = parts[1::2]
    if len(labels) < 2:
        return text
    steps = [int(label.strip(" \t*#.)Step")) for label in labels]
    neighbours = {step + side for step in steps for side in (-1, 1)}
    parts[1::2] = [
        "\n" if step in neighbours else "\n" + label for step, label in zip(steps, labels, strict=True)
    ]
    return "".join(parts)[1:]


# ---- Stage 2: statements -------------------------------------------------------------

LONGEST = 200  # characters in an answer
BOXES = ("\\boxed", "\\fbox")
ANSWER_WORDS = {word: language for language in LANGUAGES for word in language.answer.split("|")}
MARKERS = (*BOXES, "####", *ANSWER_WORDS)
LINK_WORDS = "|".join(
    re.escape(word) + r"\b" * word.isascii() for language in LANGUAGES for word in language.link.split("|")
)
LINK = re.compile(
    rf"""(?:\ to\ (?:th|your)[\w ]{{1,24}}?)?  (?:\ finale?|\ correcta)?  # "answer to the question"
         [*"\ ]{{0,3}}
         (?: (?P<verb>{LINK_WORDS}) [*\ ]{{0,3}} [:,、]?
           | (?P<mark>[:\n]) )""",
    re.VERBOSE,
)
# What shows that "####" is no marker.
NOT_AN_ANSWER = re.compile(
    r"""[#,] | ["'.)]\B                                   # a longer rule, or a mention in quotes
      | \ ?\**(?: Step\b | \d\d?[.):]\**\ \**[^\W\d] )    # a heading: "#### 2. Add them" """,
    re.VERBOSE,
)
# The rest of the line, or the next line that has anything on it.
FIRST_LINE = re.compile(rf"[\s*$]{{0,20}}?([^\s*$][^\n]{{0,{LONGEST}}})")
BETWEEN_BOXES = re.compile(r"[ $]*(?:,|,? ?(?:\\text\{)? ?(?:and|or) ?\}?)[ $]*(?:\w ?= ?)?")  # "$ or $x="
SENTENCE_END = re.compile(r"(?:\w\w\w|[\d)*\]])[.!?]\s|[\n。]")  # not the dot of "St. Louis"
# Words that say there is no answer, or give it in a form that is not read.
NO_ANSWER = re.compile(
    r"""n't | \b(?: not? | cannot | none | nothing | impossible | depends | half
        | (?:un|in) (?:known | clear | de\w+ | suff\w+ | finite | \w+able)
        | zero | one | two | three | four | five | six | seven | eight | nine | ten | eleven | twelve
        | \w+teen | (?:twen|thir|for|fif|six|seven|eigh|nine)ty )\b""",
    re.VERBOSE | re.IGNORECASE,
)


class Statement(NamedTuple):
    """What follows a marker such as "####" or "the answer is", or what a box holds."""

    start: int  # of the marker
    end: int
    text: str
    # "box"; "label", as in "Answer:"; "final", as in "Final answer:"; or "phrase", as in "the answer is"
    kind: str


def sentences(text: str) -> list[str]:
    ends = [0, *(end.end() for end in SENTENCE_END.finditer(text)), len(text)]
    return [text[start:end].strip() for start, end in pairwise(ends)]


def last_sentence(text: str) -> str:
    return sentences(text.rstrip()[-2000:].rpartition("\n")[2].rstrip("。"))[-1]


def box_at(text: str, start: int, end: int) -> Statement | None:
    """What the braces after a box command hold. A box that never closes holds nothing."""
    rest = text[end : end + 2 * LONGEST].lstrip(" ")
    if not rest.startswith("{"):  # \boxed 5
        bare = re.match(r"[^\s$]+", rest)
        return Statement(start, end + 1 + bare.end(), bare[0].rstrip("."), "box") if bare else None
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            inside = rest[1 : brace.start()].strip()
            return Statement(start, text.index("{", end) + brace.end(), inside, "box") if inside else None
    return Statement(start, end, "", "box")


def line_after(text: str, start: int, end: int, kind: str) -> Statement | None:
    line = FIRST_LINE.match(text, end)
    return Statement(start, line.end(), line[1], kind) if line and line[1].strip("# ") else None


def hashes_at(text: str, start: int, end: int) -> Statement | None:
    if NOT_AN_ANSWER.match(text, end):
        return None
    opens_line = text[max(0, start - 3) : start].strip(" *")[-1:] in ("", "\n")
    return line_after(text, start, end, "label" if opens_line else "phrase")


def words_at(text: str, lowered: str, start: int, end: int) -> Statement | None:
    if lowered.endswith("<answer>", 0, end + 1):
        close = lowered.find("</answer>", end, end + 10 * LONGEST)
        block = Statement(start, close, text[end + 1 : close].strip(), "final") if close > 0 else None
        return block or line_after(text, start, end + 1, "label")
    is_final = lowered.endswith("final ", 0, start) or lowered.startswith('":', end)  # or a JSON key
    link = LINK.match(lowered, end)
    if not link or (link["mark"] == "\n" and not is_final):  # only "Final Answer" is a heading
        return None
    # Only in English can we tell a phrase that states nothing from one that declines to answer.
    is_phrase = link["verb"] in LANGUAGES[0].link.split("|") and not link[0].endswith(":")
    end = link.start("verb") if link["verb"] == "cannot" else link.end()
    return line_after(text, start, end, "phrase" if is_phrase else "final" if is_final else "label")


def statement_at(text: str, lowered: str, start: int, marker: str) -> Statement | None:
    end = start + len(marker)
    if marker in BOXES:
        return box_at(text, start, end)
    return hashes_at(text, start, end) if marker == "####" else words_at(text, lowered, start, end)


def find_statements(text: str) -> Iterator[Statement]:
    """The last hundred, the last first. Boxes in a list, such as "the roots are 3 and 5", are one."""
    lowered = text.replace("İ", "I").lower()  # that one letter would grow to two
    markers = []
    for marker in filter(lowered.__contains__, MARKERS):
        start = len(text)
        for _ in range(100):
            if (start := lowered.rfind(marker, 0, start)) < 0:
                break
            markers.append((start, marker))
    box = None  # which waits to see if another comes just before it
    for start, marker in sorted(markers, reverse=True):
        if not (found := statement_at(text, lowered, start, marker)):
            continue
        if box and found.kind == "box" and BETWEEN_BOXES.fullmatch(text, found.end, box.start):
            listed = box.text if box.text == found.text else f"{found.text}, {box.text}"
            found = Statement(found.start, box.end, listed, "box")
        elif box:
            yield box
        box = found if found.kind == "box" else None
        if not box:
            yield found
    if box:
        yield box


# ---- Stage 3: a number, read whole ---------------------------------------------------

SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALES |= {"dozen": 12, "lakh": 10**5, "crore": 10**7, "百": 100, "백": 100, "千": 10**3, "천": 10**3}
SCALES |= dict.fromkeys("万萬만", 10**4) | dict.fromkeys("億亿억", 10**8)
SCALE = f"(?i:{'|'.join(SCALES)})(?![a-rt-z米克瓦])"  # but 千米 is a kilometre
ASKED_SCALE = re.compile(rf"(?:\b[Ii]n |[Hh]ow many |多少|[何几])({SCALE})")  # "How many million...?"
NUMBER = re.compile(
    rf"""(?P<digits> [1-9]\d?\d?(?:\ \d\d\d\b)+(?:[.,]\d+)?  # 1 200
                   | \d+(?:[.,]\d+)* | \B\.\d+ )             # 1,200.5 or .5
        (?: [eE](?P<exponent>[-+]?\d\d?)\b )?                # 2e-3
        (?: (?:\ (?P<part>\d{{1,9}}))?                       # the 1 of 2 1/2
            \ ?/\ ? (?P<divisor>\d{{1,40}}(?:\.\d{{1,40}})?) )?
        (?P<scales> (?:\ ?{SCALE} (?:\ ?\d(?:,?\d){{0,3}})? ){{0,8}} )  # 2 million, 1万2000""",
    re.VERBOSE | re.ASCII,
)
# These two end the text before a number. A minus is as in "is -$" and "€-", but not "3-" or "3 -".
MINUS = re.compile(
    r"""(?: (?:^\ ? | [^\w)%\ ] | [^\d)%]\  | [^\x00-\x7f]) [-–]
          | minus\  | negative\  | マイナス | [負负] | 마이너스\ ? ) (?:[$€£¥₹] | \ ?[$€£¥₹]\ )? \Z""",
    re.VERBOSE,
)
# As in "2^", "x - " or "not ".
AFTER_ALGEBRA = re.compile(r"(?:[√^+×_]|sqrt|frac|\}\{|\bnot|n't|(?:π|pi|\b[a-z]) ?[-/]) ?[{($]?\Z")
BEFORE_ALGEBRA = re.compile(
    r"""(?:\ ?[-/<>]\ ?)?[abefijknoqrtuvwxyzBEKM](?![a-zA-Z]) | \ [xyz]\b  # 3x and 5k, but 5m is a length
      | \ ?[-/*]?\ ?(?:[√π^+×_]|\\[a-mo-z]|sqrt|pi\b) | !\} | \.\\overline   # 2√3
      | \ ?(?:[Mm]il(?:l?io|l?iar|l[oó]n|\b)|bn\b|тыс|млн|миллио|[兆割十])   # a scale that is not read""",
    re.VERBOSE,
)
# What makes two numbers one answer, when it is all that stands between them.
JOINT = re.compile(
    r"""[:'’–(] | \  | ,\ -?                                     # 3:30, 5–7, 2 3, (3, 4)
      | (?:\ [a-z]+)?\ (?:or|to|and|out\ of)\ \$?                 # 5 to 7, 5 dollars and 20 cents
      | \ ?(?:h|hrs?|hours?|min|minutes?|feet|foot|ft|lbs?|pounds?|dollars?|years?|k?[gm]),?\ ?  # 3 lb 4 oz
      | 分[の之] | 時間 | 小时 | 분의\ ? | 시간\ ?                      # 3分の2""",
    re.VERBOSE,
)
NO_QUANTITY = re.compile(
    r"""(?<=[a-z]) \^\{?[23]\}?      # the 2 of "m^2"
      | (?<=[\ ck]m) [23]\b          # the 2 of "cm2"
      | (?<=\d\ ) \d+- (?=[a-z]{2})  # the 45 of "4 45-minute lessons" """,
    re.VERBOSE,
)
# What may stand between a marker and its number.
LEAD = re.compile(
    r"""(?: [\s*_`"'“「『【<\[({:=+≈~$€£¥₹]     # markup or a currency
          | [-–] (?:\ [$€£¥₹]\ | (?!\ ))      # a minus, where "- 5" may be an item of a list
          | (?:about|approximately|minus|negative|Rs\.?)\  | マイナス | [負负約约] | 마이너스
          | [a-zA-Z]\ ?= )*                   # "x = 5" """,
    re.VERBOSE,
)
# What follows the first term of a sum, such as " apples + 3" or " =", but not " miles / 1 hour".
SUM = re.compile(
    r"[^\d=,.;]{0,20}?(?:[-+*×÷]|/(?! ?1 [a-z])|\bx\b|% of|\\times|\\cdot|\\div)[ $(]{0,3}\d|[ %]{0,2}="
)
SIMPLE = re.compile(r"\$? ?(0|[1-9]\d{0,20})(?:\.(\d\d?))?[ .*$]*", re.ASCII)  # "$18.50."
MORE_CLAUSES = re.compile(r"(?: [a-z]+){2}.*[,.]\s", re.DOTALL)  # " bags hold 40 apples, "
WITH_POINT = re.compile(r"(?:\d*|[1-9]\d?\d?(?:,\d\d\d)+|\d\d?(?:,\d\d)+,\d\d\d)(?:\.\d+)?")  # 1,200.5
WITH_COMMA = re.compile(r"(?:\d+|[1-9]\d?\d?(?:\.\d\d\d)+)(?:,\d+)?")  # 1.200,5
SHOWS_COMMA = re.compile(r"[ $€]\d+,\d\d?(?![\d,)\]])|\d\.\d\d\d[.,]\d")  # " 2,50" or "1.200,5"
SHOWS_POINT = re.compile(r"\d\.(?:\d\d?|\d{4,})\b|\b0\.\d|\d,\d\d\d[.,]\d")  # "2.50" or "1,200.5"
SUM_OF_INTEGERS = re.compile(
    r"(?:^|[^\d.])\d{1,9} ?[-+x×*] ?\d{1,9}[^=./\n]{0,20}= ?\$?([\d.]*\d)"
)  # 9 + 4 = 13


def plain_decimal(value: Fraction | int, places: int | None = None) -> str:
    """To six places by default, or to six significant digits where that takes more."""
    top, bottom = abs(value.numerator), value.denominator
    if places is None:
        places = 6
        while 0 < top * 10**places < bottom * 10**5:
            places += 1
    whole, part = divmod(round(Fraction(top * 10**places, bottom)), 10**places)
    return "-" * (value.numerator < 0) + f"{whole}.{part:0{places}}".rstrip("0").rstrip(".")


def has_decimal_comma(reply: Reply, digits: str) -> bool:
    """Whether the reply's working or its language shows that 2,5 is 2.5, and 1.350 is 1350."""
    text = reply.text[-4000:]
    if SHOWS_POINT.search(text):
        return False
    if len(SHOWS_COMMA.findall(text)) > 1:
        return True
    if "," in digits and WITH_POINT.fullmatch(digits):  # models write 1,200 in every language
        return False
    is_whole = digits in SUM_OF_INTEGERS.findall(text) or (digits.endswith(".000") and text.count(".000") > 1)
    if "." in digits and (is_whole or not WITH_POINT.fullmatch(digits)):  # such as 1.250.000
        return True
    return any(word in text.lower() for word, language in ANSWER_WORDS.items() if language.has_decimal_comma)


def digits_value(digits: str, reply: Reply) -> Fraction | None:
    digits = digits.replace(" ", "")
    if len(digits) > 150:
        return None
    if not digits.isdigit() and WITH_COMMA.fullmatch(digits) and has_decimal_comma(reply, digits):
        return Fraction(digits.replace(".", "").replace(",", "."))
    return Fraction(digits.replace(",", "")) if WITH_POINT.fullmatch(digits) else None


def number_value(found: re.Match[str], reply: Reply) -> str | None:
    """A match of NUMBER as a plain decimal, with its sign."""
    is_negative = MINUS.search(found.string[max(0, found.start() - 16) : found.start()])
    if found[0].isdigit() and len(found[0]) <= 150:
        return str(-int(found[0]) if is_negative else int(found[0]))
    if (value := digits_value(found["digits"], reply)) is None:
        return None
    if found["exponent"]:
        value *= Fraction(10) ** int(found["exponent"])
    if found["divisor"]:
        if not (divisor := Fraction(found["divisor"])):
            return None
        value = value + int(found["part"]) / divisor if found["part"] else value / divisor
    terms = [value]
    if found["scales"] and found["scales"].strip() not in ASKED_SCALE.findall(reply.question):
        for word in re.findall(rf"{SCALE}|\d+", found["scales"].replace(",", "")):
            if word.isdigit():
                terms.append(Fraction(word))
            else:
                terms[-1] *= SCALES[word.lower()]
    if terms != sorted(terms, reverse=True):
        return None
    return plain_decimal(-sum(terms) if is_negative else sum(terms))


class Amount(NamedTuple):
    value: str | None  # None if it is only a part of something, as in 3:30 or 2√3
    digits: str  # to tell whether it has been seen before
    start: int
    end: int


def tidy(text: str) -> str:
    return NO_QUANTITY.sub("", text.replace("**", ""))


def amounts(text: str, reply: Reply) -> list[Amount]:
    """The numbers of a short piece of a reply. This is the one place that asks whether a number is whole."""
    numbers = list(NUMBER.finditer(text))
    joints = [False, *(JOINT.fullmatch(text, a.end(), b.start()) for a, b in pairwise(numbers)), False]
    found = []
    for number, joined_before, joined_after in zip(numbers, joints, joints[1:], strict=False):
        start, end = number.span()
        in_algebra = AFTER_ALGEBRA.search(text[max(0, start - 16) : start]) or BEFORE_ALGEBRA.match(text, end)
        value = None if joined_before or joined_after or in_algebra else number_value(number, reply)
        found.append(Amount(value, bare_digits(number["digits"]), start, end))
    return found


def bare_digits(digits: str) -> str:
    return digits.replace(",", "").replace(" ", "").removesuffix(".00")


@functools.lru_cache(maxsize=4)
def numbers_in(text: str) -> set[str]:
    return {bare_digits(digits) for digits in re.findall(r"\d+(?:[.,]\d+)*", text)}


def stated_number(statement: str, reply: Reply) -> str | None:
    """The number that a statement opens with; or its result, if it is a sum."""
    if simple := SIMPLE.fullmatch(statement):  # most are, and this spares them the rest
        return f"{simple[1]}.{simple[2] or ''}".rstrip("0").rstrip(".")
    text = tidy(statement)
    lead = LEAD.match(text)
    if not (lead and NUMBER.match(text, lead.end())):
        return None
    first, *others = amounts(text, reply)
    if SUM.match(text, first.end):
        _, equals, result = sentences(text)[0].rpartition("=")
        return stated_number(result, reply) if equals else None
    # "5 bags hold 40 apples, so each holds 8" is working, which only opens with a number of the question.
    if others and MORE_CLAUSES.match(text, first.end, others[-1].start):
        asked = numbers_in(respell(reply.question))
        if first.digits in asked and others[-1].digits not in asked:
            return closing_number(text, reply)
    return first.value


def last_result(text: str, reply: Reply) -> str | None:
    _, equals, result = text.rpartition("=")
    return stated_number(result[:80].partition("\n")[0], reply) if equals else None


def end_of_digits(text: str) -> int:
    return 1 + max(map(text.rfind, "0123456789"))


def closing_number(text: str, reply: Reply) -> str | None:
    """The answer of the last sentence that has a number: the one that is news, or the last sum's result."""
    end = end_of_digits(text)
    text = tidy(text[max(0, end - 2000, text.rfind("\n", 0, end)) : end + 20])
    if not (end := end_of_digits(text)):
        return None
    sentence = last_sentence(text[:end]).rpartition("=")[2]
    found = amounts(sentence + text[end : end + 20], reply)
    if len(found) == 1:
        return found[0].value
    working = reply.text[-4000:].rpartition(sentence)[0] or text[: end - len(sentence)]
    result = last_result(working + sentence, reply)
    asked = numbers_in(respell(reply.question))
    unasked = [amount for amount in found if amount.digits not in asked]
    news = [amount for amount in unasked if amount.digits not in numbers_in(working)]
    results = [amount for amount in found if result and amount.value == result]
    return (news or results or unasked or found)[-1].value


def revised_guess(guess: str, statement: Statement, reply: Reply) -> str:
    """A number stated before any working gives way to another that the working ends on."""
    working = reply.text[statement.end :][-4000:]
    if reply.is_cut_off or not working.strip() or re.search("[0-9]", reply.text[: statement.start]):
        return guess
    results = {stated_number(result, reply) for result in re.findall(r"=([^=\n]{1,80})", working)}
    closing = closing_number(working, reply)
    is_declared = any(
        closing_number(later.text, reply) == closing
        for later in find_statements(working)
        if working[: later.start].lower().endswith("final ")
    )
    is_new_result = closing in results and closing not in numbers_in(reply.question)
    guess_stands = guess in results or guess in numbers_in(last_sentence(working))
    return closing if closing and (is_declared or is_new_result) and not guess_stands else guess


# ---- The stages together -------------------------------------------------------------


class AnswerType(NamedTuple):
    ending: str  # what the built-in prompt asks for
    stated: Callable[[str, Reply], str | None]  # reads a statement that opens with its answer
    closing: Callable[[str, Reply], str | None]  # reads prose that ends on its answer
    respell: Callable[[str], str] = respell
    is_phrase: bool = False  # so that a reply cut off in it may have been going to say more
    # For a type whose answers depend on one another: those of some completions of one problem.
    answers: Callable[[Run, Sequence[Request]], list[str | None]] | None = None


NUMBERS = AnswerType("the final number", stated_number, closing_number)


def answer_type_named(name: str) -> AnswerType:
    if name != "number" and name not in ADDONS.answer_types:
        raise missing_addons(f"the answer type {name}")
    return NUMBERS if name == "number" else ADDONS.answer_types[name]()


def extract_answer(
    text: str, answer_type: str = "number", finish: str | None = "stop", question: str = ""
) -> str | None:
    """The canonical answer of a completion, or None if it abstains."""
    reader, (turn, is_cut_off) = answer_type_named(answer_type), final_turn(text, finish)
    reply = Reply(without_step_numbers(reader.respell(turn)), question, is_cut_off)
    in_words = []  # statements that do not open with an answer
    for statement in find_statements(reply.text):
        may_go_on = reply.is_cut_off and reader.is_phrase and statement.kind != "box"
        if may_go_on and not SENTENCE_END.search(reply.text + " ", statement.end - len(statement.text)):
            continue  # "New" may have been going to be "New York"
        if answer := reader.stated(statement.text, reply):
            return revised_guess(answer, statement, reply) if reader is NUMBERS else answer
        if statement.kind == "box" or re.match(r"\W{0,9}[\d\\√π]", statement.text):
            return None  # it gives an answer that cannot be read
        in_words.append(statement)
    if reply.is_cut_off:
        return None
    for statement in in_words:
        # What came before a statement is only working, and what comes after a final one is only comment.
        end = statement.end if statement.kind == "final" else None
        if answer := reader.closing(reply.text[statement.start : end], reply):
            return answer
        # "I hope this answer is helpful" states nothing, where "The answer is unknown" does.
        if statement.kind != "phrase" or re.search(r"\d", statement.text) or NO_ANSWER.search(statement.text):
            return None
    return reader.closing(reply.text, reply)


# ======================================================================================
# Problems: the data file and the prompt
# ======================================================================================

FROM_REPLIES = "auto"  # the answer type when there are no gold answers to infer it from


class Problem(NamedTuple):
    question: str  # with its options, if it has any
    gold: str | None  # canonical


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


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

    def error(self, message: str) -> UserError:
        return UserError(f"{self.where}: {message}")


def decode(path: Path, data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text; save it as UTF-8") from None


def parse_json(text: str, path: Path, line: int = 1) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", error)
        raise UserError(f"{path}, line {line}: this is not valid JSON ({cause})") from None


def json_lines(path: Path, text: str) -> list[Record]:
    lines = [(number, line.lstrip("\ufeff")) for number, line in enumerate(text.split("\n"), 1)]
    return [Record(f"{path}, line {n}", parse_json(line, path, n)) for n, line in lines if line.strip()]


PLAIN_NUMBER = re.compile(r"-?(?:\d+|[1-9]\d?\d?(?:,\d\d\d)+)(?:\.\d+)?")  # such as 18, -2.5 or 1,200


def plain_problem(record: Record) -> Problem:
    """A question and a number, which may follow "####" at the end of a solution, as in GSM8K."""
    match record.content:
        case {"question": str(question), "answer": str() | int() | float() as answer, **others}:
            number = PLAIN_NUMBER.fullmatch(str(answer).rpartition("####")[2].strip())
            gold = plain_decimal(Fraction(number[0].replace(",", ""))) if number else None
            if gold and question.strip() and others.keys() <= {"id"}:
                return Problem(question.strip(), gold)
    raise record.error('expected only a "question" and a number as its "answer"')


def load_problems(path: Path, layout: Layout = Layout()) -> tuple[list[Problem], str]:
    """The problems of a file, and their answer type. Anything but plain JSON Lines is handed on."""
    try:
        if layout not in (Layout(), Layout(answer_type="number")):
            raise UserError("a flag for fields or types was given")
        if not (path.suffix in (".jsonl", ".json") and path.is_file()):
            raise UserError(f"there is no JSON Lines file {path}")
        if not (records := json_lines(path, decode(path, path.read_bytes()))):
            raise UserError(f"{path} is empty")
        return [plain_problem(record) for record in records], "number"
    except UserError as error:
        if not ADDONS.load_problems:
            raise missing_addons(f"{error}. Other data") from None
    return ADDONS.load_problems(path, layout)


# ---- Prompts -------------------------------------------------------------------------


def read_prompt(name: str) -> str:
    """The newline that editors add at the end would change what a base model writes next."""
    return decode(Path(name), Path(name).read_bytes()).rstrip()


def resolve_prompt(settings: Settings, answer_type: str) -> str:
    if settings.prompt is not None:
        if "{question}" not in settings.prompt:
            raise UserError("the prompt must hold {question}, where each question goes")
        return settings.prompt
    ending = answer_type_named(answer_type).ending
    body = "Q: {question}\nA:" if settings.raw else "{question}"
    # With the instruction first, all prompts share it, and it is prefilled once.
    return f"Solve this problem step by step. On the last line, write #### and then {ending}.\n\n{body}"


def fill_prompts(settings: Settings, answer_type: str, problems: Sequence[Problem]) -> list[str]:
    """Not by str.format, so that other braces, as in \\boxed{}, stay as they are."""
    template = resolve_prompt(settings, answer_type)
    return [template.replace("{question}", problem.question) for problem in problems]


def chat(prompt: str, settings: Settings) -> list[dict[str, str]]:
    messages = [{"role": "user", "content": prompt}]
    if settings.system_prompt is not None:
        messages.insert(0, {"role": "system", "content": settings.system_prompt})
    return messages


def question_label(settings: Settings) -> str:
    """How the prompt introduces a question, and so how a base model will start the next."""
    found = re.search(r"(?m)^(\S.{0,30}[:：])\s*\{question\}", settings.prompt or "")
    return found[1] if found else "Q:"


def opened_thinking(prompt: str) -> str:
    """Some prompts and templates open the thinking themselves, which the parser must know."""
    return "<think>" if OTHER_TOKEN.sub("", with_think_tags(prompt)).rstrip().endswith("<think>") else ""


# ======================================================================================
# Runs: what a file holds, and what a plan still needs
# ======================================================================================

FORMAT, FORMAT_VERSION = "self-consistency", 1
FINISHES = dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence", "stop_token"), "stop")
FINISHES |= dict.fromkeys(("length", "max_tokens", "max_length", "max_new_tokens", "model_length"), "length")


Identity = dict[str, str]  # what tells a model from another of the same name, part by part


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
    finish: str | None = "stop"  # or "length"; None if a plain pool does not say


@dataclass(repr=False)
class Run:
    """What a cache or a plain pool holds. A plain pool has no settings and no time."""

    name: str
    answer_type: str
    problems: list[Problem] = field(default_factory=list)
    completions: dict[Request, Completion] = field(default_factory=dict)
    settings: Settings | None = None
    header: Json | None = None  # the settings as the file spells them, for --json alone
    plans: list[Plan] = field(default_factory=list)
    seconds: float | None = None
    has_greedy: bool = True
    data: str | None = None  # the name of the problems' file
    identity: Identity = field(default_factory=dict)
    started: datetime | None = None
    devices: list[str] = field(default_factory=list)  # that drew the completions
    timings: Timings | None = None
    six_place_golds: set[int] = field(default_factory=set)  # problems stored when numbers were so rounded
    beta_thresholds: set[float] = field(default_factory=set)  # of its plans that name no stopping rule
    refused: list[int] = field(default_factory=list)  # problems that a server would not take

    def __post_init__(self) -> None:
        self.parsed: dict[tuple[Request, str], str | None] = {}
        self.saw_finished_reply = self.saw_unopened_thinking = False

    def __repr__(self) -> str:
        sizes = f"{counted(len(self.problems), 'problem')}, {counted(len(self.completions), 'completion')}"
        return f"<Run {self.name}: {sizes}>"

    def add(self, request: Request, completion: Completion) -> None:
        self.completions[request] = completion
        self.saw_finished_reply |= completion.finish != "length"
        self.saw_unopened_thinking |= "</think>" in with_think_tags(completion.text).partition("<think>")[0]

    def may_start_in_thought(self) -> bool:
        """A chat template that we cannot see may open the thinking. Only finished replies show it."""
        unseen_template = bool(self.settings and self.settings.base_url and not self.settings.raw)
        return self.saw_unopened_thinking or (unseen_template and not self.saw_finished_reply)

    def read(self, request: Request, answer_type: str) -> str | None:
        text, _, _, finish = self.completions[request]
        if finish == "length" and self.may_start_in_thought() and not THINKING_CLOSES.search(text):
            return None
        if (request, answer_type) not in self.parsed:
            question = self.problems[request.problem].question
            self.parsed[request, answer_type] = extract_answer(text, answer_type, finish, question)
        answer = self.parsed[request, answer_type]
        if answer and "." in answer and request.problem in self.six_place_golds:
            with suppress(ValueError):
                if round(value := Fraction(answer), 6) and answer_type in ("number", "text"):
                    return plain_decimal(value, places=6)
        return answer

    def answers(self, requests: Sequence[Request]) -> list[str | None]:
        """The answers of some completions of one problem, equal answers in one spelling."""
        if together := answer_type_named(self.answer_type).answers:
            return together(self, requests)
        return [self.read(request, self.answer_type) for request in requests]


# ---- Resuming is wanted minus stored -------------------------------------------------


class Quota:
    """Which completions a plan wants of a run: for each problem, a greedy one and a full pool."""

    def __init__(self, run: Run, plan: Plan) -> None:
        self.run, self.plan = run, plan
        self.problems = range(len(run.problems))[: plan.limit]

    def samples(self, problem: int) -> int:
        return self.plan.samples

    def voters(self, problem: int) -> list[Request]:
        return [Request(problem, sample) for sample in range(self.samples(problem))]

    def missing(self, problem: int) -> list[Request]:
        wanted = [Request(problem, None)] if self.run.has_greedy else []
        wanted += self.voters(problem)
        return [request for request in wanted if request not in self.run.completions]

    def finished(self) -> list[int]:
        return [problem for problem in self.problems if not self.missing(problem)]

    def draw(self, engine: Engine, queue: deque[Request], asked: set[Request], tick: Tick) -> Finished:
        """A quota that learns from the completions may add to `queue`, and then to `asked`."""
        return engine.generate(queue, tick)


def quota(run: Run, plan: Plan) -> Quota:
    if not plan.early_stop:
        return Quota(run, plan)
    if not ADDONS.early_stopping:
        raise missing_addons("early stopping")
    return ADDONS.early_stopping(run, plan)


def best_plan(run: Run, samples: int | None = None, limit: int | None = None) -> Plan:
    """Of the plans that were run, the one that covers most; on a tie, full pools or the latest."""
    plans = [Plan(plan.samples if samples is None else samples, limit, plan.early_stop) for plan in run.plans]
    return max(
        dict.fromkeys(reversed(plans)),
        key=lambda plan: (len(quota(run, plan).finished()) * plan.samples, not plan.early_stop),
        default=Plan(),
    )


# ---- Reading -------------------------------------------------------------------------


def read_completion(record: Record) -> Completion:
    text, tokens, logprob = record.get("text"), record.get("tokens"), record.get("logprob")
    finish = str(record.get("finish") or record.get("finish_reason") or "").strip().lower()
    if not isinstance(text, str):
        raise record.error("a completion's 'text' must be a string")
    if tokens is not None and not (type(tokens) in (int, float) and 0 <= tokens < 1e9):
        raise record.error("a completion's 'tokens' must be a count")
    if logprob is not None and not (type(logprob) in (int, float) and -1e300 < logprob < 1e-3):
        raise record.error("a completion's 'logprob' must be a number up to 0")
    if finish and finish not in FINISHES:
        raise record.error(f"a completion's finish must be stop or length, not {clip(finish, 40)!r}")
    return Completion(text, None if tokens is None else int(tokens), logprob, FINISHES.get(finish))


def read_settings(header: Json) -> Settings:
    """A setting that an older cache does not name has its default."""
    return Settings(**{spec.name: header[spec.name] for spec in fields(Settings) if spec.name in header})


def read_header(name: str, header: Record) -> Run:
    if (version := header.get("version")) != FORMAT_VERSION:
        raise header.error(
            f"this cache has format version {version!r}, and this release reads version "
            f"{FORMAT_VERSION}: upgrade self-consistency"
        )
    with suppress(UserError, TypeError):
        match header.get("settings"):
            case {"model": str(), "temperature": int() | float(), "answer_type": str(answer_type)} as stored:
                if answer_type in (*TYPE_NAMES, FROM_REPLIES):
                    return Run(name, answer_type, settings=read_settings(stored), header=stored, seconds=0.0)
    raise header.error("the cache's settings are damaged")


def add_line(run: Run, line: Record, device: str | None) -> None:
    """Add one line of a cache to its run. `device` is that of the last plan line."""
    match line.content:
        case {"problem": int(problem), "sample": int() | None as sample, "seconds": float() | int() as spent}:
            if not (0 <= problem < len(run.problems) and 0 <= (sample or 0) < MAX_POOL and 0 <= spent < 1e9):
                raise ValueError
            if (problem, sample) in run.completions:
                raise line.error("this completion is there twice; delete the line")
            run.add(Request(problem, sample), read_completion(line))
            run.seconds = (run.seconds or 0.0) + spent
            if device and device not in run.devices:
                run.devices.append(device)
        case {"id": int(index), "question": str(question), "answer": str() | None as gold}:
            if index == len(run.problems):
                run.problems.append(Problem(question, gold))
            elif run.problems[index].question == question:  # a corrected gold answer
                run.problems[index] = Problem(question, gold)
            else:
                raise ValueError
            if "significant_digits" not in line.content:
                run.six_place_golds.add(index)
        case {"plan": {"samples": int(samples), "limit": int(limit), "early_stop": float() | None as stop}}:
            run.plans.append(Plan(samples, limit, stop))
            if stop and "stopping_rule" not in line.content:
                run.beta_thresholds.add(stop)
            add_plan_details(run, line.content)
        case _:
            raise ValueError
    run.identity.update(line.content.get("identity", ()))


def add_plan_details(run: Run, line: Json) -> None:
    """A plan line's other keys, all of which are optional."""
    for index, gold in line.get("corrections", ()):
        run.problems[index] = Problem(run.problems[index].question, str(gold))
        run.six_place_golds.discard(index)
    run.data = str(line["data"]) if "data" in line else run.data
    run.refused = [int(problem) for problem in line.get("refused", run.refused)]
    if "started" in line:
        run.started = run.started or datetime.fromisoformat(line["started"])
    if line.get("answer_type") in (*TYPE_NAMES, FROM_REPLIES):
        run.answer_type = line["answer_type"]
    if timings := line.get("timings"):
        rows, steps = np.array([timings["rows"], timings["step"]], float)
        device, prefill = str(timings["device"]), float(timings["prefill"])
        # Timings that do not say how noisy they were are used only if they look right.
        noise = float(timings.get("noise", math.inf if shortfall(steps) > 0.05 else 0))
        if noise <= MOST_NOISE:
            run.timings = Timings(device, prefill, rows.astype(int).tolist(), steps.tolist(), noise)


def read_cache(name: str, records: Sequence[Record]) -> Run:
    run, device = read_header(name, records[0]), None
    for line in records[1:]:
        try:
            add_line(run, line, device)
        except (ValueError, TypeError, LookupError):
            raise line.error("this line of the cache is damaged; restore or delete it") from None
        device = line.content.get("device", device)
    return run


def check_needs_no_addons(run: Run) -> None:
    """Other answer types and early stopping are refused where they are looked up."""
    if run.settings and run.settings.base_url and not ADDONS.server:
        raise missing_addons("a server's cache")
    if any(problem.gold is None for problem in run.problems) and not ADDONS.headlines:
        raise missing_addons("a cache with no gold answers")


def is_cache(data: bytes) -> bool:
    try:
        return bool(json.loads(re.split(rb"[\r\n]", data, maxsplit=1)[0])["format"] == FORMAT)
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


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
    data = b"" if path.is_dir() else path.read_bytes()
    if is_cache(data):
        run = read_cache(str(path), json_lines(path, decode(path, without_torn_line(data))))
    elif ADDONS.load_pool:
        run = ADDONS.load_pool(path, layout)
    else:
        raise missing_addons(f"{path} is not a cache. Another tool's file")
    check_needs_no_addons(run)
    asks_otherwise = replace(layout, answer_type=None) != Layout() or layout.answer_type not in (
        None,
        run.answer_type,
    )
    if run.settings and asks_otherwise:
        raise UserError(f"{path} is a cache, whose fields and answer type ({run.answer_type}) are fixed")
    return run


def read_opening(path: Path) -> Run | None:
    """A cache's settings and first problem alone, if it has them."""
    with path.open("rb") as file, suppress(UserError, IndexError):
        run = read_cache(str(path), json_lines(path, decode(path, file.readline() + file.readline()))[:2])
        return run if run.problems else None
    return None


def lines_with(key: str, data: bytes) -> Iterator[Json]:
    """The lines of a cache that have a key, the last first. Most lines need not be parsed for that."""
    for line in reversed(data.splitlines()):
        with suppress(ValueError):
            if key.encode() in line and key in (content := json.loads(line)):
                yield content


def caches_by_last_run() -> list[Path]:
    """The files in results/ that hold completions, the one that was last run first."""
    times = {}
    for path in RESULTS.glob("*.jsonl"):
        data = path.read_bytes()
        if not data or (is_cache(data) and not any(lines_with("problem", data))):
            continue
        times[path] = path.stat().st_mtime  # for a file that records no time of its own
        with suppress(StopIteration, ValueError, TypeError):
            times[path] = datetime.fromisoformat(next(lines_with("started", data))["started"]).timestamp()
    return sorted(times, key=times.__getitem__, reverse=True)


# ---- Telling one experiment from another ---------------------------------------------

ALL_WEIGHTS = "whole weights"
MODEL_FILES = {
    "weights": ("model*.safetensors",),
    "template and configuration": ("config.json", "generation_config.json", "token*", "chat_template*"),
}


@functools.cache
def file_digest(path: Path, _changed: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def fingerprint(folder: Path, *patterns: str) -> str:
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    digests = [file_digest(path.resolve(), path.stat().st_ctime_ns) for path in paths]
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def partial_fingerprint(folder: Path, *patterns: str) -> str:
    """It sees only the first 64 KiB of a tensor. That is all that some caches know of their weights."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file()):
        with path.open("rb") as file, suppress(ValueError):  # loading explains a damaged file
            if path.suffix != ".safetensors":
                digest.update(file.read())
                continue
            tensors = json.loads(file.read(min(10**8, int.from_bytes(file.read(8), "little"))))
            tensors.pop("__metadata__", None)
            data_start = file.tell()
            for name in sorted(tensors):
                start, end = tensors[name]["data_offsets"]
                file.seek(data_start + start)
                digest.update(name.encode() + file.read(min(end - start, 2**16)))
    return digest.hexdigest()[:16]


def local_identity(settings: Settings) -> dict[str, str]:
    """From the files on this machine, with no network. What is not here is left out."""
    folder, identity = Path(settings.model), {}
    if not folder.is_dir():
        with suppress(ImportError, ValueError):
            from huggingface_hub import try_to_load_from_cache

            if isinstance(config := try_to_load_from_cache(settings.model, "config.json"), str):
                folder = Path(config).parent
    if any(folder.glob("model*.safetensors")):
        identity = {part: partial_fingerprint(folder, *patterns) for part, patterns in MODEL_FILES.items()}
        identity[ALL_WEIGHTS] = fingerprint(folder, "model*.safetensors")
    if settings.adapter_path and (adapter := Path(settings.adapter_path)).is_dir():
        identity["adapter"] = partial_fingerprint(adapter, "adapter_config.json", "adapters.*")
        identity["whole adapter"] = fingerprint(adapter, "adapters.*")
    return identity


def differences(*records: Mapping[str, object]) -> dict[str, list[object]]:
    """The values of each key on which the records disagree. One that lacks a key has no say."""
    found = {}
    for key in dict.fromkeys(chain(*records)):
        values = [record[key] for record in records if key in record]
        if any(value != values[0] for value in values):
            found[key] = [record.get(key) for record in records]
    return found


def contrast(values: Sequence[object]) -> list[str]:
    """Values for a message; long ones from just before they part."""
    texts = [json.dumps(value, ensure_ascii=False) for value in values]
    shared = len(os.path.commonprefix(texts))
    if max(map(len, texts)) > 70 and shared > 20:
        texts = ["..." + text[shared - 20 :] for text in texts]
    return [clip(text, 70) for text in texts]


# ---- Writing -------------------------------------------------------------------------


def changed_golds(run: Run, problems: Sequence[Problem]) -> list[tuple[int, str | None]]:
    pairs = enumerate(zip(run.problems, problems, strict=False))
    return [(index, new.gold) for index, (old, new) in pairs if old.gold != new.gold]


class CacheWriter:
    """Resumes a locked cache. The file is untouched until there is something to add."""

    def __init__(self, file: BinaryIO, path: Path, settings: Settings, answer_type: str) -> None:
        self.file = file
        self.device: str | None = None
        file.seek(0)
        data = file.read()
        stored = asdict(settings) | {"answer_type": answer_type}
        header = json.dumps({"format": FORMAT, "version": FORMAT_VERSION, "settings": stored}).encode()
        if not (is_cache(data) or header.startswith(data)):  # a crash can tear the first line too
            raise UserError(f"{path} is not a cache: choose another --out")
        self.intact = without_torn_line(data)
        self.run = read_cache(str(path), json_lines(path, decode(path, self.intact or header)))
        self.opening = b"" if self.intact else header  # what must come before the first new line
        if not self.intact.endswith(b"\n"):
            self.opening += b"\n"

    def append(self, line: Json) -> None:
        self.file.write(json.dumps(line).encode() + b"\n")
        self.file.flush()
        add_line(self.run, Record(self.run.name, line), self.device)
        self.device = line.get("device", self.device)

    def add_plan(self, plan: Plan, **details: object) -> None:
        rule = {"stopping_rule": "full pool"} if plan.early_stop else {}
        self.append({"plan": asdict(plan), **rule, **details})

    def begin(self, problems: Sequence[Problem], plan: Plan, details: Json) -> None:
        self.file.truncate(len(self.intact))
        self.file.write(self.opening)
        if corrections := changed_golds(self.run, problems):  # on one line, so that all or none are made
            self.add_plan(plan, answer_type=details["answer_type"], corrections=corrections)
        for index, (question, gold) in islice(enumerate(problems), len(self.run.problems), None):
            self.append({"id": index, "question": question, "answer": gold, "significant_digits": 6})
        self.add_plan(plan, **details)
        self.clock = time.monotonic()

    def add(self, request: Request, completion: Completion, identity: Mapping[str, str]) -> None:
        """Each line holds the time since the one before, so the sum survives any interruption."""
        previous, self.clock = self.clock, time.monotonic()
        line = request._asdict() | completion._asdict() | {"seconds": round(self.clock - previous, 4)}
        if not identity.items() <= self.run.identity.items():  # a server names its model only as it replies
            line["identity"] = identity
        self.append(line)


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


# ======================================================================================
# Results: a run to plain data, from which the tables and the JSON are both made
# ======================================================================================
# Accuracies are fractions of 1, and a part that does not apply is None.

MANY_CUT_OFF = 0.1  # of the samples


class Estimate(TypedDict):
    accuracy: float
    ci: list[float]
    gain: float | None  # over a baseline, paired by problem
    gain_ci: list[float] | None


PassAtN = TypedDict("PassAtN", {"pass": float})


class Majority(Estimate, PassAtN):
    step_gain: float | None  # over the vote size before
    step_gain_ci: list[float] | None


class Cost(TypedDict, total=False):
    completions: int
    tokens: float | None
    seconds: float | None  # measured, for the total alone
    estimated_seconds: float | None  # a share of that, by tokens
    wait_seconds: float | None  # for one question's samples, drawn together
    wait_multiple: float | None  # of the wait for one sample
    one_at_a_time_seconds: float | None


class ProblemResult(TypedDict):
    id: int
    gold: str | None
    greedy: str | None
    answers: list[str | None]
    winners: list[str]
    agreement: float
    outcome: str | None
    stuck: str | None


@final
class Result(TypedDict):
    file: str
    model: str | None
    data: str | None
    answer_type: str
    settings: Json | None
    problems: int
    unfinished: int
    notes: list[str]
    pool: int
    vote_sizes: list[int]
    early_stopped: bool
    ties: str
    unparsed: int
    truncated: int | None
    identical: int
    greedy: Estimate | None
    majority: dict[str, Majority] | None
    weighting: dict[str, Estimate] | None  # add-ons fill in this, the next two, and `agreement`
    early_stop: Mapping[str, Any] | None
    stopping: Sequence[Mapping[str, Any]] | None
    outcomes: dict[str, int] | None
    stuck: dict[str, int] | None
    agreement: Sequence[Mapping[str, Any]] | None
    cost: dict[str, Cost] | None
    devices: list[str]
    timed_on: str | None
    per_problem: list[ProblemResult]


class Pools:
    """The finished problems of a run under a plan, as [problems, pool] arrays."""

    def __init__(self, run: Run, plan: Plan, ids: list[int]) -> None:
        self.run, self.plan, self.ids = run, plan, ids
        self.golds = [run.problems[problem].gold for problem in ids]
        self.has_gold = None not in self.golds
        self.samples: list[list[Completion]] = []
        self.answers: list[list[str | None]] = []
        self.greedy_answers: list[str | None] = []
        # Past an early stop, a problem abstains at no cost. What is unknown is NaN.
        self.ballots = np.full((len(ids), plan.samples), ABSTAIN, np.int16)
        self.tokens, self.logprobs = np.zeros((2, *self.ballots.shape))
        wanted = quota(run, plan)
        for row, problem in enumerate(ids):
            requests = wanted.voters(problem)
            samples = [run.completions[request] for request in requests]
            answers = run.answers([*requests, Request(problem, None)] if run.has_greedy else requests)
            self.greedy_answers.append(answers.pop() if run.has_greedy else None)
            self.samples.append(samples)
            self.answers.append(answers)
            self.ballots[row, : len(samples)] = to_ballots(answers, self.golds[row])
            self.tokens[row, : len(samples)] = [sample.tokens for sample in samples]
            self.logprobs[row, : len(samples)] = [sample.logprob for sample in samples]
        self.drawn = sum(map(len, self.samples))
        self.greedy: Floats | None = None  # its credit
        if run.has_greedy and self.has_gold:
            right = [answer == gold for answer, gold in zip(self.greedy_answers, self.golds, strict=True)]
            self.greedy = np.array(right, float)

    def truncated(self) -> int | None:
        finishes = Counter(sample.finish for sample in chain(*self.samples))
        return None if finishes[None] == self.drawn else finishes["length"]


def none_if_nan(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def vote_sizes(analysis: Analysis, pool: int) -> list[int]:
    if analysis.n and not 1 <= min(analysis.n) <= max(analysis.n) <= pool:
        raise UserError(f"--n must be from 1 to the size of the pool, {pool}")
    return sorted(set(analysis.n or [n for n in (1, 3, 5, 10, 20) if n < pool] + [pool]))


def paired_gain(
    scores: Floats, baseline: Floats | None, analysis: Analysis
) -> tuple[float | None, list[float] | None]:
    if baseline is None:
        return None, None
    if baseline is scores:
        return 0.0, [0.0, 0.0]
    return float((scores - baseline).mean()), interval(scores - baseline, analysis.resamples, worst=-1)


def estimate(scores: Floats, baseline: Floats | None, analysis: Analysis) -> Estimate:
    gain, gain_ci = paired_gain(scores, baseline, analysis)
    ci = interval(scores, analysis.resamples)
    return {"accuracy": float(scores.mean()), "ci": ci, "gain": gain, "gain_ci": gain_ci}


def describe_majority(pools: Pools, ns: Sequence[int], analysis: Analysis) -> dict[str, Majority]:
    described: dict[str, Majority] = {}
    previous = None
    for n, credits in majority_at(pools.ballots, ns, analysis).items():
        step_gain, step_gain_ci = paired_gain(credits, previous, analysis)
        described[str(n)] = {
            **estimate(credits, pools.greedy, analysis),
            "pass": float(pass_at(pools.ballots, n).mean()),
            "step_gain": step_gain,
            "step_gain_ci": step_gain_ci,
        }
        previous = credits
    return described


def describe_problems(pools: Pools, credits: Floats) -> list[ProblemResult]:
    described: list[ProblemResult] = []
    for row, answers in enumerate(pools.answers):
        leading = winners(answers)
        share = answers.count(leading[0]) / len(answers) if leading else 0.0
        verdict = None if pools.greedy is None else outcome(pools.greedy[row] == 1, credits[row])
        described.append(
            ProblemResult(
                id=pools.ids[row],
                gold=pools.golds[row],
                greedy=pools.greedy_answers[row],
                answers=answers,
                winners=leading,
                agreement=share,
                outcome=verdict,
                stuck=kind_of_stuck(share) if verdict == "stuck" else None,
            )
        )
    return described


def total_tokens(completions: Iterable[Completion]) -> float:
    return float(np.array([completion.tokens for completion in completions], float).sum())


def describe_cost(pools: Pools, ns: Sequence[int]) -> dict[str, Cost] | None:
    """Each vote's tokens over all problems and its wait for one, and the measured total of the file."""
    run, problems = pools.run, len(pools.ids)
    total = total_tokens(run.completions.values())
    if math.isnan(total) and run.seconds is None:
        return None
    pace = run.seconds / total if run.seconds and total else math.nan

    def share(completions: int, tokens: float) -> Cost:
        seconds = none_if_nan(tokens * pace)
        return {"completions": completions, "tokens": none_if_nan(tokens), "estimated_seconds": seconds}

    cost = {}
    if run.has_greedy:
        cost["greedy"] = share(problems, total_tokens(run.completions[Request(p, None)] for p in pools.ids))
    if pools.plan.early_stop:
        cost["stopped"] = share(pools.drawn, pools.tokens.sum())
    waits = expected_waits(pools.tokens, run.timings) if run.timings and ns else {}
    for n in ns:
        entry = cost[str(n)] = share(problems * n, pools.tokens.sum() * n / pools.plan.samples)
        entry["wait_seconds"] = entry["wait_multiple"] = entry["one_at_a_time_seconds"] = None
        if run.timings and not math.isnan(waits[n]):
            entry["wait_seconds"] = waits[n]
            entry["wait_multiple"] = waits[n] / waits[1]
            entry["one_at_a_time_seconds"] = waits[1] + (n - 1) * (waits[1] - run.timings.prefill)
    cost["total"] = {
        "completions": len(run.completions),
        "tokens": none_if_nan(total),
        "seconds": run.seconds,
    }
    return cost


def caveats(pools: Pools) -> list[str]:
    run, plan, notes = pools.run, pools.plan, []
    if (cut_off := (pools.truncated() or 0) / pools.drawn) >= MANY_CUT_OFF:
        notes.append(
            f"These figures measure the token limit as much as the model: {cut_off:.0%} of the samples "
            "were cut off. Sample again with a larger --max-tokens."
        )
    planned = len(run.problems[: plan.limit])
    if left_out := sorted(set(range(planned)) - set(pools.ids)):
        notes.append(
            f"Unfinished run: this covers only {counted(len(pools.ids), 'finished problem')} of {planned:,}. "
            f"Left out, for lack of samples: {clip(', '.join(map(str, left_out)), 60)}."
        )
    largest = max(1 + (request.sample or 0) for request in run.completions)
    largest = max([largest, *(other.samples for other in run.plans)])
    if (
        largest > plan.samples
        and (full := len(quota(run, replace(plan, samples=largest)).finished())) < planned
    ):
        notes.append(f"A larger pool (--samples {largest}) is finished for only {counted(full, 'problem')}.")
    return notes


def model_name(settings: Settings) -> str:
    return f"{settings.model} with {settings.adapter_path}" if settings.adapter_path else settings.model


def analyze(run: Run | str | Path, analysis: Analysis = Analysis(), plan: Plan | None = None) -> Result:
    """Every figure of the report, for the finished problems of a plan."""
    run = run if isinstance(run, Run) else load(run)
    plan = plan or best_plan(run)
    if not (ids := quota(run, plan).finished()):
        raise UserError(f"{run.name} has no finished problem with {counted(plan.samples, 'sample')} yet")
    ns = [] if plan.early_stop else vote_sizes(analysis, plan.samples)
    pools = Pools(run, plan, ids)
    credits = vote(pools.ballots, analysis.ties)
    problems = describe_problems(pools, credits)
    result = Result(
        file=run.name,
        model=model_name(run.settings) if run.settings else None,
        data=run.data,
        answer_type=run.answer_type,
        settings=run.header and run.header | {"answer_type": run.answer_type},
        problems=len(ids),
        unfinished=len(run.problems[: plan.limit]) - len(ids),
        notes=caveats(pools),
        pool=plan.samples,
        vote_sizes=ns,
        early_stopped=bool(plan.early_stop),
        ties=analysis.ties,
        unparsed=sum(answers.count(None) for answers in pools.answers),
        truncated=pools.truncated(),
        identical=sum(len(row) > 1 and len({sample.text for sample in row}) == 1 for row in pools.samples),
        greedy=None,
        majority=None,
        weighting=None,
        early_stop=None,
        stopping=None,
        outcomes=None,
        stuck=None,
        agreement=None,
        cost=describe_cost(pools, ns),
        devices=run.devices,
        timed_on=run.timings.device if run.timings else None,
        per_problem=problems,
    )
    if pools.greedy is not None:
        outcomes = Counter(problem["outcome"] for problem in problems)
        stuck = Counter(problem["stuck"] for problem in problems)
        result["greedy"] = estimate(pools.greedy, None, analysis)
        result["outcomes"] = {name: outcomes[name] for name in ("kept", "rescued", "broken", "tied", "stuck")}
        result["stuck"] = {name: stuck[name] for name in ("systematic", "mixed", "scattered")}
    if pools.has_gold and ns:
        result["majority"] = describe_majority(pools, ns, analysis)
    for add_figures in ADDONS.figures:
        add_figures(result, pools, analysis)
    return result


# ======================================================================================
# Report: results to text
# ======================================================================================

WIDTH = 80


def printable(text: str) -> str:
    """Spell out the controls that could drive a terminal or reorder its text."""
    controls = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], text)


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr)


def display_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def pad(text: str, width: int, right: bool = True) -> str:
    spaces = " " * (width - display_width(text))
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
        width = max(3, *map(display_width, cells))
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


def duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def estimate_cells(entry: Estimate) -> list[str | None]:
    return [
        percent(entry["accuracy"]),
        span(entry["ci"]),
        percent(entry["gain"], "+"),
        span(entry["gain_ci"], "+"),
    ]


Section = Callable[[Result], Iterator[str]]  # gives blocks of Markdown, or none where it does not apply


def title(result: Result) -> str:
    return result["model"] or Path(result["file"]).name


def data_and_type(result: Result) -> str:
    answer_type = "read from the replies" if result["answer_type"] == FROM_REPLIES else result["answer_type"]
    return f"Data: {result['data'] or 'not recorded'}. Answer type: {answer_type}."


def sampling_sentence(settings: Settings) -> str:
    parts = [f"Temperature {settings.temperature:g}", f"top-p {settings.top_p:g}"]
    for name in ("top_k", "min_p", "system_prompt", "chat_template_config"):
        if value := getattr(settings, name):
            parts.append(f"{flag(name)[2:]} {literal(clip(json.dumps(value, ensure_ascii=False), 70))}")
    return f"{', '.join(parts)}, at most {counted(settings.max_tokens, 'token')}."


def heading_section(result: Result) -> Iterator[str]:
    pool = ("up to " if result["early_stopped"] else "") + counted(result["pool"], "sample")
    drawn = counted(sum(len(problem["answers"]) for problem in result["per_problem"]), "sample")
    cut_off = "; the file does not say which were cut off"
    if result["truncated"] is not None:
        cut_off = f" and {result['truncated']:,} {'was' if result['truncated'] == 1 else 'were'} cut off"
    yield "# " + literal(title(result))
    yield from map(paragraph, result["notes"])
    yield paragraph(
        f"{counted(result['problems'], 'problem')}, {pool} each.",
        f"Of {drawn}, {result['unparsed']:,} gave no answer{cut_off}.",
        literal(data_and_type(result)),
        sampling_sentence(read_settings(result["settings"])) if result["settings"] else None,
    )


def accuracy_blocks(result: Result, votes: list[list[str | None]], remark: str) -> Iterator[str]:
    greedy = [["greedy", *estimate_cells(result["greedy"]), None]] if result["greedy"] else []
    yield "## Accuracy, %"
    yield table(["Vote", "Accuracy", "95% interval", "Gain", "95% interval", "pass@N"], greedy + votes)
    yield paragraph(
        "Gain is over greedy, paired by problem." if greedy else None,
        "Ties share the credit." if result["ties"] == "split" else "A tie goes to the answer seen first.",
        remark,
    )


def accuracy_section(result: Result) -> Iterator[str]:
    if majority := result["majority"]:
        votes = [
            [f"maj@{n}", *estimate_cells(entry), percent(entry["pass"])] for n, entry in majority.items()
        ]
        remark = "pass@N is the chance that any of the N is right, which no vote can beat."
        yield from accuracy_blocks(result, votes, remark)


def cost_section(result: Result) -> Iterator[str]:
    if not (cost := result["cost"]):
        return

    def row(name: str, entry: Cost, estimated: bool = False) -> list[str | None]:
        tokens = None if entry["tokens"] is None else ("≈" if estimated else "") + f"{entry['tokens']:,.0f}"
        return [name, f"{entry['completions']:,}", tokens]

    rows = [[*row(name, cost[name]), None, None, None] for name in ("greedy", "stopped") if name in cost]
    for n in result["vote_sizes"]:
        entry = cost[str(n)]
        waits = [duration(entry["one_at_a_time_seconds"]), duration(entry["wait_seconds"])]
        multiple = entry["wait_multiple"] and f"{entry['wait_multiple']:.1f}x"
        rows.append([*row(f"maj@{n}", entry, n < result["pool"]), *waits, multiple or None])
    rows.append([*row("whole file", cost["total"]), None, None, None])
    sentences = ["Completions and tokens are for all problems; ≈ is a share of the pool."]
    if result["timed_on"] and result["vote_sizes"]:
        sentences.append(
            "The rest is the mean wait for one question, with its samples drawn one at a time or together, "
            f"from these lengths and steps timed on {literal(result['timed_on'])}."
        )
    if seconds := cost["total"]["seconds"]:
        devices = literal(" and ".join(result["devices"])) or "an unnamed device"
        sentences.append(f"Drawing the whole file took {duration(seconds)}, measured on {devices}.")
    yield "## Cost"
    yield table(["Vote", "Completions", "Tokens", "One at a time", "Together", "vs 1 sample"], rows)
    yield paragraph(*sentences)


def outcome_section(result: Result) -> Iterator[str]:
    if not (result["outcomes"] and result["stuck"]):
        return
    kinds = ", ".join(f"{problems} {name}" for name, problems in result["stuck"].items())
    lines = [
        "The whole pool's vote rescued problems that greedy got wrong, and broke ones that it got right. "
        f"Stuck means wrong both ways: {kinds}."
    ]
    for name in ("rescued", "broken", "systematic"):
        if ids := [str(p["id"]) for p in result["per_problem"] if name in (p["outcome"], p["stuck"])]:
            lines.append(f"- {name.capitalize()} ids: {', '.join(ids)}")
    yield "## The vote against greedy"
    yield table([name.capitalize() for name in result["outcomes"]], [list(result["outcomes"].values())])
    yield "\n".join(map(paragraph, lines))


def steps_section(result: Result) -> Iterator[str]:
    rows = []
    for (smaller, _), (larger, entry) in pairwise((result["majority"] or {}).items()):
        gain = entry["step_gain"] or 0
        per_sample = f"{100 * gain / (int(larger) - int(smaller)):+z.2f}"
        bounds = span(entry["step_gain_ci"], "+")
        rows.append([f"{smaller} to {larger}", percent(gain, "+"), bounds, per_sample])
    if rows:
        yield "## What each larger vote adds, points"
        yield table(["N", "Gain", "95% interval", "Per added sample"], rows)
        yield paragraph("Each gain is paired by problem, and returns diminish where the last column falls.")


def format_report(result: Result | Mapping[str, Any]) -> str:
    """The result of `analyze`, or of `compare`, as Markdown that also reads well in a terminal."""
    if "runs" in result and ADDONS.format_comparison:
        return ADDONS.format_comparison(result)
    result = cast(Result, result)
    sections = [heading_section, accuracy_section, *ADDONS.headlines, cost_section, outcome_section]
    if result["pool"] > 1:
        sections += [steps_section, *ADDONS.sections]
    return "\n\n".join(block for section in sections for block in section(result))


# ======================================================================================
# Engines: requests in, completions out as they finish
# ======================================================================================

Finished = Iterator[tuple[Request, Completion]]
Tick = Callable[[int], object]  # is told how many tokens have been drawn since the last call
# Sees each completion as soon as it ends, before any check, and says whether that is enough of them.
Until = Callable[[Request, Completion], bool]


class Engine(Protocol):
    """A model that is ready to draw. `Decoder` is the script's own."""

    settings: Settings
    batch_size: int
    in_lockstep: bool  # whether completions advance together, so that a few more cost little time
    identity: Identity

    @property
    def refused(self) -> Collection[int]:
        """The problems that it would not take."""

    def describe(self, samples: int) -> Json:
        """What a cache records of it, for pools of up to this size."""

    def doubt_about(self, run: Run) -> str | None:
        """Why a run whose identity is incomplete may not have been drawn as this would draw it."""

    def generate(self, queue: deque[Request], tick: Tick, until: Until | None = None) -> Finished:
        """Drain the queue, which the caller may add to between completions."""


class Source(Protocol):
    """A model that need not be loaded yet. `LocalModel` is the script's own."""

    settings: Settings  # as a cache stores them
    name: str  # for the name of a cache

    def is_named_by(self, settings: Settings) -> bool:
        """Whether a cache's settings spell this same model and adapter."""

    def identify(self, run: Run) -> Identity:
        """As much as can be known without loading, to set beside a run's own identity."""

    def open(self, settings: Settings, prompts: Sequence[str], run: Run) -> Engine: ...


def versions(*libraries: str) -> dict[str, str]:
    from importlib.metadata import version

    return {"self-consistency": __version__} | {name: version(name) for name in ("numpy", *libraries)}


def end_at_new_question(completion: Completion, settings: Settings) -> Completion:
    """With --raw, a reply that goes on to a question of its own has finished there."""
    text = before_new_question(completion.text, question_label(settings))
    return completion if text == completion.text else completion._replace(text=text, finish="stop")


# ---- Loading a model -----------------------------------------------------------------


END_OF_TEXT = "<|endoftext|>"


@functools.cache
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


def small_run() -> str:
    """A command that takes a few minutes on a CPU."""
    easy = BUNDLED_PROBLEMS.with_name("easy_problems.jsonl")
    problems = f"--data {shlex.quote(os.path.relpath(easy))}" if easy.exists() else "--limit 2"
    return f"run --model HuggingFaceTB/SmolLM2-360M-Instruct {problems} --samples 5 --max-tokens 128"


def load_model(settings: Settings) -> tuple[Any, Any, float]:
    """The model, with its weights not yet read, its tokenizer and its context length."""
    import_mlx()
    from mlx_lm.utils import dequantize_model, load

    try:
        options = {"adapter_path": settings.adapter_path, "lazy": True, "return_config": True}
        loaded: Any = load(settings.model, {"trust_remote_code": False}, **options)
    except Exception as error:  # the hub, transformers and mlx-lm each raise their own kinds
        cause = clip(str(error).strip().partition("\n")[0], 160)
        raise UserError(
            f"cannot load the model {model_name(settings)}: {cause}\n"
            "Check the name and your network, or try a small model:\n"
            f"  {Path(sys.argv[0]).name} {small_run()}"
        ) from error
    model, tokenizer, config = loaded
    if END_OF_TEXT in tokenizer.get_added_vocab():  # a conversion may list only the end of a chat turn
        tokenizer.add_eos_token(END_OF_TEXT)
    if mx.default_device() == mx.cpu:  # only float32 products go through BLAS
        model = dequantize_model(model)
        model.set_dtype(mx.float32)
    config = config | config.get("text_config", {})
    return model, tokenizer, config.get("max_position_embeddings") or config.get("n_positions") or math.inf


def parameters_of(model: Any) -> list[mx.array]:
    from mlx.utils import tree_flatten

    return list(dict(tree_flatten(model.parameters())).values())


def read_weights(model: Any) -> None:
    """One at a time, so that a conversion never holds two copies of the model."""
    for weight in parameters_of(model):
        mx.eval(weight)
    mx.clear_cache()
    # Only the weights: wiring buffers that come and go is reported to crash macOS.
    mx.set_wired_limit(sum(weight.nbytes for weight in parameters_of(model)))


def encode_prompt(tokenizer: Any, prompt: str, settings: Settings, date: datetime | None = None) -> list[int]:
    if settings.raw:
        return list(tokenizer.encode(prompt))
    if not tokenizer.has_chat_template:
        raise UserError("this model has no chat template: add --raw")
    arguments = {"add_generation_prompt": True} | (settings.chat_template_config or {})
    if date and "strftime_now" in str(tokenizer.chat_template):  # it would tell the model today's date
        clock = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
        template = tokenizer.get_chat_template()
        arguments["chat_template"] = clock.sub(lambda call: repr(date.strftime(call[2])), template)
    try:
        return list(tokenizer.apply_chat_template(chat(prompt, settings), **arguments))
    except Exception as error:  # a template can raise anything
        raise UserError(
            f"the chat template failed: {error}. Check --system-prompt and --chat-template-config"
        ) from error


# ---- Drawing tokens ------------------------------------------------------------------

BLOCK = 128  # tokens in one block of the vocabulary
NEGLIGIBLE = 2**-24  # a chance below the resolution of a float32 random number


@functools.cache
def fused(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    return mx.compile(function, shapeless=True)


def exp_below(values: mx.array, peak: mx.array) -> mx.array:
    return math.e ** (values.astype(mx.float32) - peak)  # a CPU computes a power three times as fast as exp


def in_blocks(values: mx.array) -> mx.array:
    """[rows, tokens] to [rows, blocks, BLOCK]. Two short sums keep float32 accurate."""
    if lacking := -values.shape[1] % BLOCK:
        values = mx.pad(values, [(0, 0), (0, lacking)])
    return values.reshape(len(values), -1, BLOCK)


def block_sums(term: Callable[[mx.array, mx.array], mx.array]) -> Callable[[mx.array, mx.array], mx.array]:
    """A function that adds up `term(masses, argument)` over each block.

    MLX cannot fuse a reduction, but it can fuse the sum of four quarters, which spares most of the writing.
    """

    @functools.partial(mx.compile, shapeless=True)
    def folded(quarters: Iterable[mx.array], argument: mx.array) -> mx.array:
        a, b, c, d = (term(quarter, argument) for quarter in quarters)
        return (a + b) + (c + d)

    return lambda masses, argument: folded(mx.split(in_blocks(masses), 4, axis=2), argument).sum(axis=2)


def pick(values: mx.array, columns: mx.array) -> mx.array:
    return mx.take_along_axis(values, columns, axis=1)


def tempered(masses: mx.array, exponent: mx.array, min_p: float) -> mx.array:
    weights = masses**exponent
    return weights * (masses >= min_p) if min_p else weights


def weighted_index(weights: mx.array, uniforms: mx.array) -> mx.array:
    running = mx.cumsum(weights, axis=-1)
    return (running > uniforms * running[..., -1:]).argmax(axis=-1)


class Draw:
    """Draws tokens as mlx-lm's `make_sampler` would: the cuts first, then the temperature.

    It never reads a value from the device, so it is queued with the forward pass.
    A token's mass is its probability before temperature, over that of the likeliest token.
    """

    def __init__(self, settings: Settings) -> None:
        self.top_p, self.top_k, self.min_p = settings.top_p, settings.top_k, settings.min_p
        self.exponent = mx.array(1 / max(settings.temperature, 1e-30))
        self.all_greedy = settings.temperature == 0
        self.halvings = 0  # of the search among 2 ** halvings - 1 proposals
        self.method = self.by_rejection
        if self.top_k:
            self.method = self.by_sorting
        elif self.top_p < 1 and (settings.temperature > 1 or self.top_p < 0.5):
            self.method = self.by_threshold
        elif self.top_p < 1:  # up to temperature 1, a proposal is accepted with a chance of at least top-p
            self.halvings = math.ceil(math.log(NEGLIGIBLE, 1 - self.top_p)).bit_length()
        self.block_weights = block_sums(functools.partial(tempered, min_p=settings.min_p))
        self.block_masses_above = block_sums(lambda masses, level: masses * (masses > level))

    def __call__(self, logits: mx.array, streams: Sequence[np.random.Generator | None]) -> mx.array:
        """[rows, vocabulary] logits to [2, rows]: tokens, and log-probabilities before temperature.

        A row with no stream is greedy.
        """
        likeliest = logits.argmax(axis=1, keepdims=True)
        masses = fused(exp_below)(logits, pick(logits, likeliest))
        totals = in_blocks(masses).sum(axis=2).sum(axis=1, keepdims=True)
        uniforms = np.zeros((len(streams), max(1, 2**self.halvings - 1), 2), np.float32)
        for row, stream in zip(uniforms, streams, strict=True):
            if stream:
                stream.random(dtype=np.float32, out=row)
        drawn, valid = self.method(masses, self.top_p * totals, mx.array(uniforms))
        sampled = mx.array([[stream is not None and not self.all_greedy] for stream in streams])
        tokens = mx.where(sampled & valid, drawn, likeliest)
        logprobs = mx.log(pick(masses, tokens) / totals)
        return mx.stack([tokens.astype(mx.float32), logprobs]).squeeze(2)

    def propose(self, masses: mx.array, uniforms: mx.array) -> mx.array:
        """[rows, proposals] tokens at the temperature: for each a block, then a token in it."""
        blocks = in_blocks(masses)
        chosen = weighted_index(self.block_weights(masses, self.exponent)[:, None], uniforms[..., :1])
        inside = blocks[mx.arange(len(blocks))[:, None], chosen]  # [rows, proposals, BLOCK]
        return chosen * BLOCK + weighted_index(tempered(inside, self.exponent, self.min_p), uniforms[..., 1:])

    def is_outside(self, level: mx.array, masses: mx.array, nucleus: mx.array) -> mx.array:
        """Whether the tokens above a mass already fill the nucleus. It costs a pass over the vocabulary."""
        return self.block_masses_above(masses, level[..., None]).sum(axis=1, keepdims=True) >= nucleus

    def by_rejection(self, masses: mx.array, nucleus: mx.array, uniforms: mx.array) -> tuple[mx.array, ...]:
        """The first proposal that lies in the nucleus.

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
            outside = self.is_outside(level, masses, nucleus)
            rejected += outside * 2**halving
            highest_rejected = mx.where(outside, level, highest_rejected)
        accepted = levels > highest_rejected
        first = accepted.argmax(axis=1, keepdims=True)
        return pick(proposals, first), pick(accepted, first)

    def by_threshold(self, masses: mx.array, nucleus: mx.array, uniforms: mx.array) -> tuple[mx.array, ...]:
        """Where most proposals would be rejected, find the highest mass outside the nucleus, bit by bit."""
        bits = mx.zeros(nucleus.shape, mx.uint32)
        for place in reversed(range(30)):  # floats up to 1 have 30 bits, and order as their bits do
            trial = bits + 2**place
            bits = mx.where(self.is_outside(trial.view(mx.float32), masses, nucleus), trial, bits)
        inside = masses * (masses > bits.view(mx.float32))
        drawn = self.propose(inside, uniforms)
        return drawn, pick(inside, drawn) > 0

    def by_sorting(self, masses: mx.array, nucleus: mx.array, uniforms: mx.array) -> tuple[mx.array, ...]:
        """The k likeliest tokens lie in the k blocks with the highest peaks, so only those are sorted."""
        blocks, k = in_blocks(masses), self.top_k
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


def plan_memory(model: Any, longest_row: int, leave_room: bool) -> Memory:
    """From shapes alone, so that a job too large is refused before any weight is read."""
    from mlx_lm.models.cache import make_prompt_cache

    cache_bytes = []
    for length in (2, 3):
        caches = make_prompt_cache(model)
        vocabulary = model(mx.zeros((1, length), mx.int32), cache=caches).shape[-1]
        cache_bytes.append(sum(layer.merge([layer]).nbytes for layer in caches))
    # A draw holds up to eight float32 vocabularies.
    memory = Memory(0, per_row=cache_bytes[0] + 32 * vocabulary, per_token=cache_bytes[1] - cache_bytes[0])
    fixed = sum(weight.nbytes for weight in parameters_of(model)) + WORKSPACE
    least = fixed + memory.row(longest_row) * 5 // 4  # a fifth is left for copies in flight
    budget = memory_limit()
    if least > budget:
        raise UserError(
            f"too little memory: this needs {least / 1e9:.1f} GB and can use {budget / 1e9:.1f} GB. "
            "Choose a smaller model or lower --max-tokens"
        )
    # Metal's working set is fixed for a Mac, whatever other programs hold of its memory.
    if leave_room and (installed := mx.device_info().get("memory_size")):
        budget = min(budget, max(least, int(installed) - OTHER_PROGRAMS))
    return memory._replace(spare=(budget - fixed) * 4 // 5)


# ---- The batch -----------------------------------------------------------------------

PREFILL_CHUNK = 512
LONGEST_UNFUSED = 8  # tokens in a pass that may miss Metal's fused attention, and so lose precision
MLX_LM_GROWTH = 256  # tokens by which mlx-lm's caches grow


def passes(tokens: int, size: int) -> list[slice]:
    """The parts in which a model reads some tokens. A short end joins the part before, or is read singly."""
    starts = (
        range(tokens) if size == 1 or tokens <= LONGEST_UNFUSED else range(0, tokens - LONGEST_UNFUSED, size)
    )
    return [slice(start, end) for start, end in pairwise([*starts, tokens])]


@dataclass(eq=False)
class Row:
    """A completion in progress."""

    request: Request
    stream: np.random.Generator | None
    prompt: list[int]
    limit: int  # on its tokens
    steps: int = 0  # that have been queued for it, which run ahead of its tokens
    place: int = 0  # in the batch, when it joined
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    completion: Completion | None = None  # once it has ended


class Batch:
    """Rows that take their steps together, on mlx-lm's own batch caches."""

    def __init__(self, model: Any, draw: Draw) -> None:
        self.model, self.draw = model, draw
        self.rows: list[Row] = []
        self.caches: list[Any] = []  # the keys and values, or other state, of each layer
        self.inputs = mx.zeros(0, mx.int32)  # each row's last token, which stays on the device

    def call(self, tokens: mx.array, caches: list[Any]) -> mx.array:
        logits: mx.array = self.model(tokens, cache=caches)
        return logits

    def copies(self, layer: Any, rows: int) -> Any:
        return layer.merge([layer] * rows)

    def growth(self) -> int:
        """The most tokens' worth of memory that one step adds to a row."""
        return MLX_LM_GROWTH

    def prefill(self, tokens: Sequence[int], caches: list[Any] | None = None) -> list[Any]:
        """New caches for one row, or a copy of `caches`, that have read `tokens`. No logits are computed."""
        from mlx_lm.models.cache import make_prompt_cache

        caches = copy.deepcopy(caches) if caches else make_prompt_cache(self.model)
        for part in passes(len(tokens), PREFILL_CHUNK):
            self.call(mx.array([tokens[part]]), caches)
            mx.async_eval([layer.state for layer in caches])
        return caches

    def join(self, rows: list[Row], prefilled: list[Any]) -> None:
        """Add rows with the same tokens so far, all but the last of which `prefilled` has read."""
        newcomers = [self.copies(layer, len(rows)) for layer in prefilled]
        for layer, added in zip(self.caches, newcomers, strict=False):
            layer.extend(added)
        self.caches = self.caches or newcomers
        last_tokens = mx.array([(row.tokens or row.prompt)[-1] for row in rows])
        self.inputs = mx.concatenate([self.inputs, last_tokens])
        for place, row in enumerate(rows, len(self.rows)):
            row.place = place
        self.rows = self.rows + rows  # a new list: the running step still holds the old one

    def keep(self, indices: list[int]) -> None:
        if not indices:
            self.caches = []
        for layer in self.caches:
            layer.filter(indices)
        self.inputs = self.inputs[mx.array(indices)] if indices else mx.zeros(0, mx.int32)
        self.rows = [self.rows[index] for index in indices]

    def forward(self) -> mx.array:
        return self.call(self.inputs[:, None], self.caches).squeeze(1)  # [rows, vocabulary]

    def step(self) -> mx.array:
        """Queue a forward pass and its draw, without waiting for either."""
        drawn = self.draw(self.forward(), [row.stream for row in self.rows])
        self.inputs = drawn[0].astype(mx.int32)
        # A cache's counters must be evaluated too, or their graph grows without end.
        mx.async_eval(drawn, [layer.state for layer in self.caches])
        for row in self.rows:
            row.steps += 1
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
        self.opened = self.batch.prefill(self.opening)

    def read(self, tokens: list[int]) -> list[Any]:
        """Caches for all but the last token, which is the input of the next step."""
        return self.batch.prefill(tokens[len(self.opening) : -1], self.opened)

    def forget_prompts(self) -> None:
        unfinished = {row.request.problem for row in self.batch.rows}
        self.prefilled = {p: caches for p, caches in self.prefilled.items() if p in unfinished}

    def crowded(self) -> bool:
        """Whether the next step could outgrow memory. A row on its own is known to fit."""
        caches, rows, memory = self.batch.caches, len(self.batch.rows), self.decoder.memory
        held = sum(layer.nbytes for layer in chain(caches, *self.prefilled.values()))
        return rows > 1 and held + rows * memory.row(self.batch.growth()) > memory.spare

    def retire(self) -> None:
        """Ended rows leave a few at a time, since a batch that keeps its shape reuses its buffers."""
        rows = self.batch.rows
        going = [index for index, row in enumerate(rows) if row.steps < row.limit and not row.completion]
        ended = len(rows) - len(going)
        if ended >= max(1, len(rows) // 16) or any(row.steps == row.limit for row in rows):
            self.batch.keep(going)
            # After a pause the batch grows back slowly, so that it is not soon crowded again.
            self.size = min(self.decoder.batch_size, self.size + ended / 8)
        self.paused = [row for row in self.paused if not row.completion]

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


# ---- Checking against plain mlx-lm ---------------------------------------------------

SCORE_CHUNK = 64  # tokens whose logits are held at once
# How far rounding moves a log-probability, by the precision of the activations.
ROUNDING = {"float32": 0.001, "float16": 0.03, "bfloat16": 0.2}
# The made-up rows of the rehearsal: for each prompt its length, and how many tokens each sample draws.
REHEARSAL = {20: (3, 9, 5, 9), 11: (9, 4, 9), 27: (7,), 10: (9,), 24: (9,), 12: (6,), 19: (8, 3, 5)}


def score(plain: Batch, prompt: list[int], tokens: list[int], chunk: int = SCORE_CHUNK) -> Floats:
    """Each token's log-probability, by unpatched mlx-lm on a single row."""
    skipped = len(prompt) - 1 if len(prompt) > chunk else 0  # a short prompt needs no pass of its own
    caches, rest, scores = plain.prefill(prompt[:skipped]), mx.array([*prompt[skipped:], *tokens]), []
    for part in passes(len(rest) - 1, chunk):
        logits = plain.call(rest[:-1][None, part], caches)[0].astype(mx.float32)
        logits -= logits.max(axis=1, keepdims=True)
        totals = in_blocks(mx.exp(logits)).sum(axis=2).sum(axis=1)
        scores.append(np.array(pick(logits, rest[1:][part, None])[:, 0] - mx.log(totals), float))
    return np.concatenate(scores)[-len(tokens) :]


def worst_error(errors: Floats) -> float:
    """The root mean square of the worst 16 in a row, so that a long row hides no fault near its end."""
    window = min(16, len(errors))
    return float(np.convolve(errors**2, np.full(window, 1 / window), "valid").max() ** 0.5)


def rows_agree(plain: Batch, rows: Sequence[Row]) -> bool:
    """Whether the log-probabilities that these rows got in a batch are those of plain mlx-lm."""
    precision = str(plain.call(mx.zeros((1, 1), mx.int32), plain.prefill([])).dtype).rpartition(".")[2]
    pairs = [(row, score(plain, row.prompt, row.tokens)) for row in rows]
    error = np.max([worst_error(np.array(row.logprobs) - expected) for row, expected in pairs])
    if error <= ROUNDING[precision]:
        return True
    # Some models and devices magnify rounding, which mlx-lm's own single steps then show too.
    noise = [score(plain, row.prompt, row.tokens[:48], chunk=1) - expected[:48] for row, expected in pairs]
    return bool(error <= 4 * max(map(worst_error, noise)))


@contextmanager
def float32_activations(model: Any, spare_bytes: int) -> Iterator[None]:
    """In 16 bits, rounding would hide a small fault. The norms' weights set the precision after them."""
    from mlx.utils import tree_map

    def widened(weight: mx.array) -> mx.array:
        return (
            weight.astype(mx.float32)
            if weight.ndim == 1 and mx.issubdtype(weight.dtype, mx.floating)
            else weight
        )

    original = model.parameters()
    if (
        4 * max(weight.nbytes for weight in parameters_of(model)) < spare_bytes
    ):  # each is widened as it is used
        model.update(tree_map(widened, original))
    try:
        yield
    finally:
        model.update(original)


# ---- Timing one question -------------------------------------------------------------


def seconds_for(work: Callable[[], object], most: int) -> float:
    """The mean over a tenth of a second, or over one call if that is longer."""
    mx.synchronize()
    started, calls = time.perf_counter(), 0
    while not calls or (calls < most and time.perf_counter() - started < 0.1):
        work()
        calls += 1
    mx.synchronize()
    return (time.perf_counter() - started) / calls


def time_question(decoder: Decoder, samples: int) -> Timings:
    """Time a middling prompt, and steps a third of the way into a usual completion.

    A busy machine only ever adds time, so each figure is the least of several rounds. They go on
    until every least time has been met twice.
    """
    prompt, reader = sorted(decoder.prompts, key=len)[len(decoder.prompts) // 2], decoder.new_batch()
    filler = islice(cycle(prompt), min(decoder.settings.max_tokens, USUAL_LENGTH) // 3)
    prefill = min(seconds_for(lambda: reader.prefill(prompt[:-1]), most=1) for _ in range(3))
    caches, most = reader.prefill([*prompt[:-1], *filler]), min(samples, decoder.first_size)
    counts = [rows for rows in (1, 2, 4, 8, 16, 32, 64) if rows < most] + [most]

    def time_step(rows: int) -> float:
        batch = decoder.new_batch()
        batch.join([decoder.new_row(Request(0, sample)) for sample in range(rows)], caches)
        batch.step()  # which also allocates
        return seconds_for(batch.step, most=8)

    rounds, noise = [[time_step(rows) for rows in counts] for _ in range(2)], math.inf
    while noise > MOST_NOISE / 2 and len(rounds) < 8:
        rounds.append([time_step(rows) for rows in counts])
        least, next_least = np.sort(rounds, axis=0)[:2]
        noise = max(float((next_least / least).max()) - 1, shortfall(least.tolist()))
    if noise > MOST_NOISE:
        tell("warning: the machine is too busy to time. For the Cost table's waits, run again with --retime.")
    step = np.maximum.accumulate(least)  # more rows are never quicker
    return Timings(decoder.device, round(prefill, 6), counts, step.round(6).tolist(), round(noise, 3))


# ---- The MLX decoder -----------------------------------------------------------------


COLON = re.compile("[:：]")


class Decoder:
    """Continuous batching on mlx-lm's models, with each prompt prefilled once."""

    in_lockstep = True
    refused = ()

    def __init__(
        self, settings: Settings, runtime: Runtime, prompts: Sequence[str], date: datetime | None = None
    ) -> None:
        self.settings = settings
        self.model, self.tokenizer, context = load_model(settings)
        self.identity = local_identity(settings)
        self.prompts = [encode_prompt(self.tokenizer, prompt, settings, date) for prompt in prompts]
        self.check_prompts(context)
        self.device = str(mx.device_info().get("device_name", mx.default_device()))
        self.draw = Draw(settings)
        self.limits: dict[Request, int] = {}  # on the tokens of the rehearsal's rows
        self.plain = Batch(self.model, self.draw)
        self.size_batch(runtime.batch_size)
        # A large batch's draw outgrows the usual limit, and would get new buffers at every step.
        self.spare_buffers = max(SPARE_BUFFERS, self.first_size * self.memory.per_row // 2)
        mx.set_cache_limit(self.spare_buffers)
        self.batch_type = ADDONS.fast_batch(self.model) if ADDONS.fast_batch else Batch
        read_weights(self.model)
        self.trusted_length = 0  # of the longest row that has been checked
        while not self.passes_rehearsal():
            self.fall_back()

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
            self.memory = plan_memory(self.model, 2 * prompt + max_tokens, leave_room=not wanted)
        except AttributeError as error:  # a kind of cache with no `merge`
            raise self.unbatchable() from error
        fitting = max(1, self.memory.spare // self.memory.row(prompt + min(max_tokens, USUAL_LENGTH)))
        # More rows spread a GPU's fixed cost for a step. That gain is too small to risk a pause for.
        never_paused = self.memory.spare // self.memory.row(prompt + max_tokens + MLX_LM_GROWTH)
        most = 128 if mx.default_device() == mx.cpu else min(256, max(128, never_paused))
        # Metal multiplies 32 rows at a time, so 33 cost as much as 64.
        self.batch_size = wanted or min(most, fitting) // 32 * 32 or fitting
        self.first_size = min(self.batch_size, fitting)

    def passes_rehearsal(self) -> bool:
        """Run a few short rows, all different, through the real scheduler, and check every one."""
        stage, longest = copy.copy(self), max(self.prompts, key=len)
        opening = list(islice(cycle(longest), 9))
        stage.prompts = [[*opening, *islice(cycle(longest), n, 2 * n - len(opening))] for n in REHEARSAL]
        stage.limits = {
            Request(problem, sample): limit
            for problem, limits in enumerate(REHEARSAL.values())
            for sample, limit in enumerate(limits)
        }
        stage.draw = Draw(Settings(temperature=3, top_p=1))  # so that a prompt's samples part at once
        # No model has 11 heads, so nothing broadcasts by luck over 11 rows.
        stage.batch_size = stage.first_size = min(11, self.first_size)
        try:
            with float32_activations(self.model, self.memory.spare):
                steps = stage.steps(Scheduler(stage), deque(stage.limits), lambda _: None)
                return rows_agree(self.plain, [row for ended in steps for row in ended])
        except Exception as error:  # a model that computes attention its own way fails in its own way
            if self.batch_type is not Batch:
                return False
            if isinstance(error, ValueError | TypeError | AttributeError):
                raise self.unbatchable() from error
            raise

    def fall_back(self) -> None:
        if self.batch_type is not Batch:
            tell("The fast path does not match plain mlx-lm here, so this run uses mlx-lm's caches.")
            self.batch_type = Batch
        elif self.batch_size > 1:
            tell("A batch does not match plain mlx-lm here, so this run draws one completion at a time.")
            self.batch_size = self.first_size = 1
        else:
            raise UserError(
                "the decoder does not match plain mlx-lm here: serve the model, and use --base-url"
            )
        self.trusted_length = 0

    def new_batch(self) -> Batch:
        return self.batch_type(self.model, self.draw)

    def new_row(self, request: Request) -> Row:
        stream = None if request.sample is None else request.random(self.settings.seed)
        limit = self.limits.get(request, self.settings.max_tokens)
        return Row(request, stream, self.prompts[request.problem], limit)

    def tokens_of(self, completion: Completion, prompt: list[int]) -> list[list[int]]:
        """The ways that a stored text may have been drawn: it lacks the tokens that ended it."""
        text = completion.text.removeprefix(opened_thinking(self.tokenizer.decode(prompt[-16:])))
        labels = {"", "\nQ:", "\n" + question_label(self.settings)}
        ways = [self.tokenizer.encode(text + label, add_special_tokens=False) for label in labels]
        if completion.finish == "stop":
            ways += [
                [*self.tokenizer.encode(text, add_special_tokens=False), end]
                for end in self.tokenizer.eos_token_ids
            ]
        return [tokens for tokens in ways if tokens and len(tokens) == completion.tokens]

    def doubt_about(self, run: Run) -> str | None:
        """A model that drew some completions gives them their stored log-probabilities."""
        if ALL_WEIGHTS in run.identity:
            return None
        errors: list[float] = []
        # Greedy ones first, and of a length that tells enough without taking long.
        for request in sorted(
            run.completions, key=lambda r: (r.sample is not None, abs((run.completions[r].tokens or 0) - 128))
        ):
            prompt, stored = self.prompts[request.problem], run.completions[request]
            if len(errors) < 3 and stored.logprob is not None and (ways := self.tokens_of(stored, prompt)):
                error = min(abs(score(self.plain, prompt, tokens).sum() - stored.logprob) for tokens in ways)
                errors.append(error / len(ways[0]) ** 0.5)
        if not errors:
            return "it does not record all of its model's weights, and has no completion to test them on"
        # Another device may have held the same weights in 16 bits.
        exact = run.devices == [self.device] and mx.default_device() == mx.cpu
        if not np.median(errors) <= (0.002 if exact else 0.08):
            return "this model does not give its completions their stored log-probabilities"
        return None

    def describe(self, samples: int) -> Json:
        return {
            "versions": versions("mlx", "mlx-lm", "transformers"),
            "device": self.device,
            "batch_size": self.batch_size,
            "timings": time_question(self, samples)._asdict(),
        }

    def advance(self, row: Row, token: int, logprob: float) -> None:
        """Add a token to a row, and set its completion if that ends it."""
        if math.isnan(logprob):
            raise UserError(
                "the model gave NaN logits: its weights are damaged or overflow their precision. "
                "Try another conversion of the model"
            )
        row.tokens.append(token)
        row.logprobs.append(logprob)
        ended = token in self.tokenizer.eos_token_ids
        full = len(row.tokens) == row.limit
        # Every label of a new question ends in a colon, which spares decoding at most steps.
        if not (ended or full or (self.settings.raw and COLON.search(self.tokenizer.decode([token])))):
            return
        text = opened_thinking(self.tokenizer.decode(row.prompt[-16:]))
        text += self.tokenizer.decode(row.tokens[:-1] if ended else row.tokens)
        completion = Completion(
            text, len(row.tokens), round(sum(row.logprobs), 4), "stop" if ended else "length"
        )
        if self.settings.raw:
            completion = end_at_new_question(completion, self.settings)
        if full or completion.finish == "stop":
            row.completion = completion

    def collect(self, rows: list[Row], drawn: mx.array, tick: Tick) -> list[Row]:
        """Wait for a step, and give a token to each of its rows that is going. Returns those that end."""
        tokens, logprobs = cast(list[list[float]], drawn.tolist())
        going = [entry for entry in zip(rows, tokens, logprobs, strict=True) if not entry[0].completion]
        tick(len(going))
        for row, token, logprob in going:
            self.advance(row, int(token), logprob)
        return [row for row, _, _ in going if row.completion]

    def steps(self, scheduler: Scheduler, queue: deque[Request], tick: Tick) -> Iterator[list[Row]]:
        """The rows that end at each step. The next is queued before one is read, to keep the device busy."""
        batch, running = scheduler.batch, None
        while queue or running or scheduler.paused:
            scheduler.retire()
            scheduler.admit(queue)
            scheduler.make_room()
            # Metal evicts old spare buffers. A CPU keeps them, and then has no room for those in use.
            if mx.default_device() == mx.cpu and mx.get_cache_memory() > 0.9 * self.spare_buffers:
                mx.clear_cache()
            queued = (batch.rows, batch.step()) if batch.rows else None
            yield self.collect(*running, tick) if running else []
            running = queued

    def is_sound(self, rows: list[Row]) -> bool:
        """Check the longest row there is. The first time, check a few from all over the batch too."""
        rows = [row for row in rows if row.tokens]
        chosen = [max(rows, key=lambda row: len(row.tokens))]
        if not self.trusted_length:
            rows.sort(key=lambda row: row.place)
            chosen += [rows[len(rows) // 2], rows[-1]]
        self.trusted_length = len(chosen[0].tokens)
        return rows_agree(self.plain, list(dict.fromkeys(chosen)))

    def generate(self, queue: deque[Request], tick: Tick, until: Until | None = None) -> Finished:
        """A completion is held until a row at least as long has been checked, and redrawn if that fails."""
        scheduler, held, waited = Scheduler(self), dict[Row, Completion](), 0
        for rows in self.steps(scheduler, queue, tick):
            ended = {row: row.completion for row in rows if row.completion}
            held |= ended
            going = [row for row in (*scheduler.batch.rows, *scheduler.paused) if not row.completion]
            is_enough = until and any([until(row.request, ended[row]) for row in ended])
            is_last = is_enough or not (going or queue)
            waited = waited + 1 if any(len(row.tokens) > self.trusted_length for row in held) else 0
            # Each check waits for rows twice as long as the last, so that few are needed.
            is_due = is_last or (not until and waited > max(16, self.trusted_length))
            if waited and is_due and not self.is_sound([*held, *going]):
                self.fall_back()
                queue.extendleft(row.request for row in reversed([*held, *going]))
                break
            for row in [row for row in held if len(row.tokens) <= self.trusted_length]:
                yield row.request, held.pop(row)
            if is_enough:
                return
        del scheduler  # and with it the memory of its batch
        if queue:
            yield from self.generate(queue, tick, until)


class LocalModel:
    """The `Source` for MLX: a name on the hub, or a folder."""

    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        if settings.extra or settings.send_seeds or runtime.api_key_env or runtime.timeout:
            raise UserError("--extra, --send-seeds, --api-key-env and --timeout need --base-url")
        self.settings, self.runtime = replace(settings, model=os.path.normpath(settings.model)), runtime
        self.name, self.as_typed = Path(self.settings.model).name, settings.model

    def is_named_by(self, settings: Settings) -> bool:
        pairs = (settings.model, self.settings.model), (settings.adapter_path, self.settings.adapter_path)
        return all(
            old == new or (old and new and os.path.realpath(old) == os.path.realpath(new))
            for old, new in pairs
        )

    def identify(self, run: Run) -> Identity:
        return local_identity(self.settings)

    def open(self, settings: Settings, prompts: Sequence[str], run: Run) -> Decoder:
        # "./name" can only be a folder, where "name" might be looked for on the hub.
        return Decoder(replace(settings, model=self.as_typed), self.runtime, prompts, run.started)


# ======================================================================================
# Commands
# ======================================================================================


def source_for(settings: Settings, runtime: Runtime, answer_type: str) -> Source:
    """Its settings have their prompt filled in. Flags that would be ignored are refused."""
    if settings.raw and (settings.system_prompt is not None or settings.chat_template_config):
        raise UserError("--system-prompt and --chat-template-config need the chat template: leave out --raw")
    settings = replace(settings, prompt=resolve_prompt(settings, answer_type))
    if not settings.base_url:
        return LocalModel(settings, runtime)
    if not ADDONS.server:
        raise missing_addons("--base-url")
    return ADDONS.server(settings, runtime)


# ---- Which cache holds an experiment -------------------------------------------------


class NotItsCache(UserError):
    """Only loading the model could show that a cache is another's."""


class Experiment(NamedTuple):
    """What a `run` asks for."""

    source: Source
    problems: list[Problem]
    answer_type: str
    data_name: str
    prompt_is_inferred: bool  # from the gold answers' type


def settings_for(experiment: Experiment, run: Run) -> Settings:
    """Gold answers that are now read as another type keep the built-in prompt of their samples."""
    settings = experiment.source.settings
    unprompted = replace(settings, prompt=None)
    built_in = [resolve_prompt(unprompted, name) for name in ("number", *ADDONS.answer_types)]
    same_golds = experiment.problems[0].gold and not changed_golds(run, experiment.problems)
    type_was_chosen = same_golds and run.answer_type != experiment.answer_type
    may_keep = experiment.prompt_is_inferred and not type_was_chosen
    if may_keep and run.settings and run.settings.prompt in built_in:
        return replace(settings, prompt=run.settings.prompt)
    return settings


def changed_settings(experiment: Experiment, run: Run) -> dict[str, list[object]]:
    stored, wanted = run.settings or Settings(), settings_for(experiment, run)
    if experiment.source.is_named_by(stored):
        stored = replace(stored, model=wanted.model, adapter_path=wanted.adapter_path)
    changed = differences(asdict(stored), asdict(wanted))
    # With fewer problems, some stored gold answers could not be read anew.
    if run.answer_type != experiment.answer_type and len(experiment.problems) < len(run.problems):
        changed["answer_type"] = [run.answer_type, experiment.answer_type]
    if run.problems and run.problems[0].gold and not experiment.problems[0].gold:
        changed["answer_field"] = ["gold answers", None]
    return changed


def check_continues(experiment: Experiment, run: Run, identity: Identity) -> None:
    """Gold answers do not define the samples, so they may differ."""
    changes = {flag(name): values for name, values in changed_settings(experiment, run).items()}
    for index, (old, new) in enumerate(zip(run.problems, experiment.problems, strict=False)):
        if old.question != new.question:
            changes[f"problem {index}'s question"] = [old.question, new.question]
    changes |= {f"the model's {part}": values for part, values in differences(run.identity, identity).items()}
    if changes:
        message = f"{run.name} holds another experiment:\n"
        for name, values in islice(changes.items(), 8):
            message += "  {}: {} in the cache, {} now\n".format(name, *contrast(values))
        raise UserError(message + "Undo that, or choose another --out.")


def continued_run(path: Path, experiment: Experiment) -> Run | None:
    opening = read_opening(path)  # which rules out most caches without reading them
    if not opening or opening.problems[0].question != experiment.problems[0].question:
        return None
    if changed_settings(experiment, opening).keys() - {"prompt"}:
        return None
    run = load(path)
    changed = changed_settings(experiment, run) or differences(run.identity, experiment.source.identify(run))
    return None if changed else run


def default_paths(experiment: Experiment, data: Path) -> Iterator[Path]:
    """The caches in results/ with these settings, first question and model, and then a new name."""
    settings = experiment.source.settings
    model = re.sub(r"[^\w.-]", "_", experiment.source.name[:80])
    middle = re.sub(r"[^\w.-]", "_", f"-{data.stem[:40]}-t{settings.temperature:g}-")
    newest_first = sorted(RESULTS.glob(f"*{middle}????????.jsonl"), key=os.path.getmtime, reverse=True)
    runs = [run for path in newest_first if (run := continued_run(path, experiment))]
    for run in sorted(runs, key=lambda run: -len(run.identity)):  # those that know their model best
        yield Path(run.name)
    stored = asdict(settings) | {"answer_type": experiment.answer_type}
    digest = hashlib.sha256(json.dumps([stored, experiment.problems[0].question]).encode())
    while True:
        path = RESULTS / f"{model}{middle}{digest.hexdigest()[:8]}.jsonl"
        if not (path.exists() and read_opening(path)):
            yield path
        digest.update(b"another model of that name")


# ---- Filling the cache ---------------------------------------------------------------


@contextmanager
def progress_bar(asked: set[Request], run: Run, max_tokens: int) -> Iterator[Tick]:
    from tqdm import tqdm

    tokens, stored = 0, len(run.completions)
    pause = 0.5 if sys.stderr.isatty() else 60  # seconds between updates; a log needs few
    style = "{desc}, {remaining} left |{bar}|"
    with tqdm(desc="Starting", total=1, bar_format=style, smoothing=0, miniters=0, mininterval=pause) as bar:

        def tick(new_tokens: int) -> None:
            nonlocal tokens
            tokens += new_tokens
            done, speed = len(run.completions) - stored, tokens / max(1e-3, bar.format_dict["elapsed"])
            bar.desc = f"{done}/{len(asked)} completions, {speed:,.0f} tokens/s"
            # While the first rows are under way, their tokens show more progress than those that ended.
            bar.update(min(1, max(done, tokens / max_tokens) / max(1, len(asked))) - bar.n)

        yield tick
        tick(0)


@contextmanager
def kept_awake() -> Iterator[None]:
    """A Mac that nobody touches goes to sleep, however busy its GPU is."""
    import shutil
    import subprocess

    if not (caffeinate := shutil.which("caffeinate")):
        yield
        return
    with subprocess.Popen([caffeinate, "-i", "-w", str(os.getpid())]) as process:
        try:
            yield
        finally:
            process.terminate()


def generate_missing(
    run: Run, plan: Plan, engine: Engine, store: Callable[[Request, Completion], None]
) -> None:
    wanted = quota(run, plan)
    queue = deque(request for problem in wanted.problems for request in wanted.missing(problem))
    asked = set(queue)
    with progress_bar(asked, run, engine.settings.max_tokens) as tick, kept_awake():
        for request, completion in wanted.draw(engine, queue, asked, tick):
            store(request, completion)


def has_news(experiment: Experiment, run: Run, plan: Plan) -> bool:
    """Whether `analyze` must learn something from a run that has nothing to draw."""
    planned = any(old.early_stop == plan.early_stop and old.samples >= plan.samples for old in run.plans)
    if not planned or changed_golds(run, experiment.problems) or run.answer_type != experiment.answer_type:
        return True
    return Path(run.name) in caches_by_last_run()[1:]


def tell_of_corrections(experiment: Experiment, run: Run) -> None:
    if changed := changed_golds(run, experiment.problems):
        tell(f"{experiment.data_name} changes {counted(len(changed), 'gold answer')} in the cache:")
        for index, gold in changed[:20]:
            tell(f"  problem {index}: {run.problems[index].gold or 'none'} becomes {gold}")


def fill_cache(experiment: Experiment, writer: CacheWriter, plan: Plan, retime: bool) -> None:
    run, source, now = writer.run, experiment.source, datetime.now().astimezone()
    check_continues(experiment, run, source.identify(run))
    recorded = experiment.problems[: max(plan.limit or 0, len(run.problems))]
    details = {
        "started": now.isoformat(),
        "data": experiment.data_name,
        "answer_type": experiment.answer_type,
    }
    if len(quota(run, plan).finished()) == plan.limit and not retime:
        if has_news(experiment, run, plan):
            tell_of_corrections(experiment, run)
            writer.begin(recorded, plan, details)
        return
    settings = settings_for(experiment, run)
    prompts = fill_prompts(settings, experiment.answer_type, recorded)
    extent = counted(len(recorded[: plan.limit]), "problem")
    tell(f"Data: {experiment.data_name}, {extent}. Answer type: {experiment.answer_type}.")
    if not recorded[0].gold:
        tell("There are no gold answers, so the report will give winners, and no accuracy.")
    tell("First prompt:\n" + textwrap.indent(prompts[0], "    "))
    run.started = run.started or now
    engine = source.open(settings, prompts, run)
    check_continues(experiment, run, engine.identity)  # loading may have fetched a newer revision
    if run.completions and (doubt := engine.doubt_about(run)):
        raise NotItsCache(f"cannot add to {run.name}: {doubt}")
    tell_of_corrections(experiment, run)
    largest_pool = max(each.samples for each in (plan, *run.plans))
    writer.begin(recorded, plan, details | {"identity": engine.identity} | engine.describe(largest_pool))
    generate_missing(run, plan, engine, lambda request, reply: writer.add(request, reply, engine.identity))
    if sorted(engine.refused) != run.refused:
        writer.add_plan(plan, refused=sorted(engine.refused))


def write_to(path: Path, experiment: Experiment, plan: Plan, runtime: Runtime) -> Run:
    tell(f"Cache: {path}")
    try:
        with locked(path) as file:
            writer = CacheWriter(file, path, experiment.source.settings, experiment.answer_type)
            fill_cache(experiment, writer, plan, runtime.retime)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror or error}. What had finished is kept: "
            "mend that, then run the same command to go on"
        ) from error
    return writer.run


def generate(
    settings: Settings = Settings(),
    plan: Plan = Plan(),
    data: str | Path = BUNDLED_PROBLEMS,
    out: str | Path | None = None,
    layout: Layout = Layout(),
    runtime: Runtime = Runtime(),
) -> tuple[Run, Plan]:
    """Add what the cache lacks. Returns its contents, and the plan with its limit filled in."""
    data = Path(data)
    problems, answer_type = load_problems(data, layout)
    experiment = Experiment(
        source_for(settings, runtime, answer_type),
        problems,
        answer_type,
        data_name=" ".join(filter(None, (data.name, layout.data_config, layout.data_split))),
        prompt_is_inferred=settings.prompt is None and layout.answer_type is None,
    )
    plan = replace(plan, limit=len(problems[: plan.limit]))
    paths = iter([Path(out)]) if out else default_paths(experiment, data)
    while True:
        try:
            return write_to(next(paths), experiment, plan, runtime), plan
        except NotItsCache as error:
            if out:
                raise UserError(
                    f"{error}. `analyze` still reads it. To sample, choose another --out"
                ) from None
            tell(f"warning: {error}. This run gets a cache of its own.")


# ---- The command line ----------------------------------------------------------------


METAVARS = {int: "N", float: "X", json_object: "JSON"}
MODEL_OPTIONS = "model adapter_path prompt system_prompt chat_template_config raw"
SAMPLING_OPTIONS = "temperature top_p top_k min_p max_tokens seed"
SERVER_OPTIONS = "base_url api_key_env extra send_seeds timeout"
FIELD_OPTIONS = "question_field answer_field choices_field answer_type answer_index data_config data_split"
ANALYSIS_OPTIONS = "n ties trials resamples"
ADDON_OPTIONS = f"{SERVER_OPTIONS} {FIELD_OPTIONS} completions_field early_stop"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # An unknown flag is quoted with its value, which may be a key or a URL with a password.
        message = re.sub(r"(unrecognized arguments: --[\w-]+).*", r"\1", message)
        message = f"{re.sub(r'://[^ ]*@', '://', message)} (see {self.prog} --help)"
        if not ADDONS_FOLDER.is_dir() and re.search("invalid choice|unrecognized", message):
            raise missing_addons(f"{message}. Any other command or flag")
        raise UserError(message)

    def add_options(self, title: str, names: str) -> Any:
        """A group of flags, by the names of their settings."""
        group = self.add_argument_group(title)
        specs = {spec.name: spec for options in Options.__subclasses__() for spec in fields(options)}
        for spec in (specs[name] for name in names.split()):
            parse, summary = spec.metadata["parse"], spec.metadata["summary"]
            summary += f" (default: {spec.default})" if spec.default else ""
            if spec.name in ADDON_OPTIONS.split() and not ADDONS.commands:
                summary = argparse.SUPPRESS  # but accepted, so that it can say what it needs
            typed = {
                "type": parse,
                "choices": spec.metadata.get("choices"),
                "metavar": spec.metadata.get("metavar", METAVARS.get(parse)),
            }
            how = {"action": "store_true"} if parse is bool else typed
            group.add_argument(flag(spec.name), default=spec.default, help=summary, **how)
        return group

    def add_report_options(self) -> None:
        group = self.add_options("the report", ANALYSIS_OPTIONS)
        for export in ADDONS.exports:
            group.add_argument(flag(export.name), type=Path, metavar="FILE", help=export.summary)


class Command(NamedTuple):
    name: str
    summary: str
    example: str
    add_flags: Callable[[Parser], None]
    execute: Callable[[argparse.Namespace], None]


class Export(NamedTuple):
    """A flag of `run` and `analyze` that names one more file to write."""

    name: str
    summary: str
    check: Callable[[Path, Plan | None], None]  # before any work; the plan is that of `run`
    write: Callable[[Path, Run, Result], object]


def last_run() -> Path:
    if not (caches := caches_by_last_run()):
        raise UserError(f"there is no cache in {RESULTS}/: name a file, or start with `run`")
    tell(f"Cache: {caches[0]}")
    for other in caches[1:]:
        tell(f"  run earlier: {other}")
    return caches[0]


Group = TypeVar("Group", bound=Options)


def from_flags(group: type[Group], args: argparse.Namespace) -> Group:
    return group(**{spec.name: getattr(args, spec.name) for spec in fields(group) if spec.name in args})


def print_result(result: Value, format_text: Callable[[Value], str], args: argparse.Namespace) -> None:
    print(json.dumps(result) if args.json else format_text(result), flush=True)


def chosen_exports(args: argparse.Namespace) -> list[tuple[Export, Path]]:
    chosen = [(export, path) for export in ADDONS.exports if (path := getattr(args, export.name))]
    read = [path for name in ("file", "data", "out") if (path := getattr(args, name, None))]
    for export, path in chosen:
        if any(
            path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other))
            for other in read
        ):
            raise UserError(f"{flag(export.name)} would overwrite {path}, which this command reads")
    return chosen


def report(run: Run, plan: Plan, args: argparse.Namespace) -> None:
    result = analyze(run, from_flags(Analysis, args), plan)
    if result["identical"]:
        tell(
            f"warning: in {result['identical']} of {counted(result['problems'], 'problem')} all samples are "
            "identical. Unless the replies are very short, check the temperature and any server's seeding."
        )
    print_result(result, format_report, args)
    for export, path in chosen_exports(args):
        export.write(path, run, result)


def add_run_flags(parser: Parser) -> None:
    extent = parser.add_options("how much to run", "samples limit early_stop batch_size retime")
    extent.add_argument(
        "--data",
        type=Path,
        default=BUNDLED_PROBLEMS,
        metavar="FILE",
        help="the problems (default: 150 of GSM8K)",
    )
    extent.add_argument("--out", type=Path, metavar="FILE", help="the cache (default: a name in results/)")
    parser.add_options("the model and its prompt", MODEL_OPTIONS)
    parser.add_options("sampling", SAMPLING_OPTIONS)
    parser.add_report_options()
    parser.add_options("how to read --data", FIELD_OPTIONS)
    parser.add_options("a server, in place of MLX", SERVER_OPTIONS)


def execute_run(args: argparse.Namespace) -> None:
    settings, plan = from_flags(Settings, args), from_flags(Plan, args)
    # Refuse these now, not after hours of sampling.
    vote_sizes(from_flags(Analysis, args), plan.samples)
    for export, path in chosen_exports(args):
        export.check(path, plan)
    run, plan = generate(
        settings, plan, args.data, args.out, from_flags(Layout, args), from_flags(Runtime, args)
    )
    report(run, plan, args)


def add_analyze_flags(parser: Parser) -> None:
    parser.add_argument("file", type=Path, nargs="?", help="default: the one in results/ that was last run")
    extent = parser.add_options("how much to analyse", "limit")
    extent.add_argument(
        "--samples", type=int, metavar="N", help="use only the first N samples of each problem"
    )
    parser.add_report_options()
    parser.add_options("how to read a plain pool", f"completions_field {FIELD_OPTIONS}")


def execute_analyze(args: argparse.Namespace) -> None:
    for export, path in chosen_exports(args):
        export.check(path, None)
    run = load(args.file or last_run(), from_flags(Layout, args))
    report(run, best_plan(run, args.samples, args.limit), args)


COMMANDS = [
    Command(
        "run",
        "generate what the cache lacks, then analyse it",
        "run --samples 10 --limit 50",
        add_run_flags,
        execute_run,
    ),
    Command(
        "analyze",
        "analyse a cache or a plain pool, with no model",
        "analyze --ties first",
        add_analyze_flags,
        execute_analyze,
    ),
]


def parse_flags(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    parsers = parser.add_subparsers(dest="command", required=True)
    for name, summary, example, add_flags, execute in COMMANDS + ADDONS.commands:
        added = parsers.add_parser(
            name,
            help=summary,
            usage=f"{parser.prog} {name} [options]\n\nFor example:\n  {parser.prog} {example}",
            description=summary,
            allow_abbrev=False,
        )
        added.add_argument("--json", action="store_true", help="print JSON in place of text")
        added.set_defaults(execute=execute)
        if name in argv[:1]:  # which spares loading the add-ons of other commands
            add_flags(added)
    return parser.parse_args(argv)


def close_output() -> None:
    """After a broken pipe, since Python would flush to it again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        args = parse_flags(sys.argv[1:] if argv is None else argv)
        args.execute(args)
        return 0
    except KeyboardInterrupt:
        tell("\nInterrupted. A run keeps what had finished: run the same command again to resume.")
        return 130
    except BrokenPipeError:
        close_output()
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


def load_addons() -> None:
    """By its path, so that a lone copy never takes the add-ons of another installed version."""
    name = ADDONS_FOLDER.name
    # Run as a program, this file is `__main__`, and an add-on's import would make a second copy.
    sys.modules.setdefault("self_consistency", sys.modules[__name__])
    spec = spec_from_file_location(name, ADDONS_FOLDER / "__init__.py")
    if spec and spec.loader and name not in sys.modules:
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def __getattr__(name: str) -> Any:
    """A notebook finds `ask`, `compare` and the like here, though add-ons define them."""
    if name in ADDONS.names:
        return ADDONS.names[name]()
    message = f"module {__name__!r} has no attribute {name!r}"
    raise AttributeError(message if ADDONS.names else missing_addons(f"{message}: any other name"))


if ADDONS_FOLDER.is_dir():
    load_addons()

if __name__ == "__main__":
    sys.exit(main())
