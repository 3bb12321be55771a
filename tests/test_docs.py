"""What the manual shows is what the program does."""

import hashlib
import re
from collections import Counter
from pathlib import Path

import pytest

import self_consistency as sc

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
SHIPPED = ROOT / re.search(r"\((results/[^)]+\.jsonl)\)", README)[1]


def test_the_bundled_problems_are_the_published_ones():
    digest = hashlib.sha256(sc.BUNDLED_PROBLEMS.read_bytes()).hexdigest()
    assert digest == "84b35b5154ec42baee939bbd694cb7892878d3a7957c58e18593007ca738fb2e"


def test_the_readme_and_the_report_are_what_the_shipped_cache_gives(cli):
    report = cli("analyze", SHIPPED).out
    assert re.search(r"(?m)(^\| Vote .*\n)(\|.*\n)+", README)[0] in report
    assert SHIPPED.with_suffix(".md").read_text() == report
    result = sc.analyze(sc.load(SHIPPED))
    assert (result["problems"], result["pool"], result["unfinished"]) == (150, 20, 0)
    counts = "rescued {rescued} problems and broke {broken}; {tied} were tied, and {stuck} stayed stuck"
    assert counts.format(**result["outcomes"]) in README


def test_the_column_beside_the_article_is_what_the_shipped_cache_gives():
    result = sc.analyze(sc.load(SHIPPED), sc.Analysis(n=[3, 5, 10, 20], ties="first"))
    expected = [sc.percent(entry["accuracy"]) for entry in (result["greedy"], *result["majority"].values())]
    expected.append("{rescued}, {broken}, {stuck}".format(**result["outcomes"]))
    table = re.search(r"(?m)^\| Accuracy, % .*\n.*\n((?:\|.*\n)+)", (ROOT / "docs/method.md").read_text())[1]
    assert [row.split("|")[-2].strip() for row in table.splitlines()] == expected


def test_the_notebook_example(tiny, capsys):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference.md").read_text(), re.DOTALL)
    names = {}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny()), names)
    assert "maj@3" in capsys.readouterr().out and Path("demo.png").exists()
    answers = [problem["answers"] for problem in names["result"]["per_problem"]]
    assert names["votes"] == Counter(filter(None, answers[0])) and len(answers) == 2
    assert names["comparison"]["runs"][1]["pool"] == 5


@pytest.mark.parametrize("command", [command.name for command in sc.COMMANDS + sc.ADDONS.commands])
def test_every_flag_is_in_the_manual(command, capsys):
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    with pytest.raises(SystemExit):
        sc.main([command, "--help"])
    flags = set(re.findall(r"(?m)^  (--[\w-]+)", capsys.readouterr().out))
    assert "--json" in flags and [flag for flag in flags if not re.search(f"`{flag}[` ]", manual)] == []


def test_the_worked_examples_state_their_own_results():
    *examples, last = sc.read_prompt(ROOT / "docs/eight-examples.txt").split("\n\n")
    assert len(examples) == 8 and last == "Q: {question}\nA:"
    for example in examples:
        sums = re.findall(r"([\d.]+ [-+*/] [\d.]+) = (\d+)", example)
        assert all(eval(left) == int(right) for left, right in sums)
        assert sc.extract_answer(example) == sums[-1][1]


def test_each_principle_of_reading_gives_its_result():
    examples = re.findall(
        r"(?m)^\| [^|]+ \| `(.+)` \| (\d+|nothing) \|$", (ROOT / "docs/method.md").read_text()
    )
    assert len(examples) == 15
    for reply, votes in examples:
        assert (sc.extract_answer(reply.replace("⏎", "\n")) or "nothing") == votes


def test_the_readmes_small_run_is_the_one_that_an_error_gives(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert sc.small_run() in README and len(sc.load_problems(Path("easy_problems.jsonl"))[0]) == 6


@pytest.mark.parametrize(
    "args", [["run", "--completions-field", "x"], ["ask", "Why?", "--retime"], ["run", "--timeout", 9]]
)
def test_a_flag_that_would_do_nothing_is_refused(cli, args):
    assert next(arg for arg in args if arg.startswith("--")) in cli(*args).error
