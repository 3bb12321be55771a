"""What the manual shows is what the program does."""

import hashlib
import re
from pathlib import Path

import self_consistency as sc

ROOT = Path(__file__).parents[1]


def test_the_bundled_problems_are_the_published_ones():
    digest = hashlib.sha256(sc.BUNDLED_PROBLEMS.read_bytes()).hexdigest()
    assert digest == "84b35b5154ec42baee939bbd694cb7892878d3a7957c58e18593007ca738fb2e"


def test_the_readme_and_the_report_are_what_the_shipped_cache_gives(cli):
    readme = (ROOT / "README.md").read_text()
    cache = ROOT / re.search(r"\((results/[^)]+\.jsonl)\)", readme)[1]
    report = cli("analyze", cache).out
    assert re.search(r"(?m)(^\| Vote .*\n)(\|.*\n)+", readme)[0] in report
    assert cache.with_suffix(".md").read_text() == report


def test_the_notebook_example(tiny, capsys):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference.md").read_text(), re.DOTALL)
    names = {}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny()), names)
    assert "maj@3" in capsys.readouterr().out and Path("demo.png").exists()
    assert names["change"]["difference"] == 0


def test_every_flag_is_in_the_manual():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    groups = (sc.Settings, sc.Layout, sc.Plan, sc.Runtime, sc.Analysis)
    assert [name for group in groups for name in vars(group()) if f"`{sc.flag(name)}" not in manual] == []


def test_the_worked_examples_state_their_own_results():
    *examples, last = sc.read_prompt(ROOT / "docs/eight-examples.txt").split("\n\n")
    assert len(examples) == 8 and last == "Q: {question}\nA:"
    for example in examples:
        sums = re.findall(r"([\d.]+ [-+*/] [\d.]+) = (\d+)", example)
        assert all(eval(left) == int(right) for left, right in sums)
        assert sc.extract_answer(example) == sums[-1][1]
