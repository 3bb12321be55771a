import json
import re
from pathlib import Path

import pytest
from samples import DATA

import self_consistency as sc


def test_problems_are_paired_by_question(cli, pool):
    first = pool("1:111", "2:222", "2:121", name="a.jsonl")
    second = pool("1:11111", "1:11111", name="b.jsonl")
    second.write_text("".join(reversed(second.read_text().splitlines(keepends=True))))
    result = cli("compare", first, second, "--json").json
    assert result["problems"] == 2 and list(result["majority"]) == ["1", "3"]
    assert result["greedy"] == result["majority"]["3"]
    assert result["greedy"].items() >= {"a": 0.5, "b": 1, "difference": 0.5}.items()
    second.write_text(second.read_text().replace(': "q', ': "other'))
    apart = cli("compare", first, second, "--json").json
    assert (apart["problems"], apart["greedy"], [run["problems"] for run in apart["runs"]]) == (
        0,
        None,
        [3, 2],
    )


def test_it_names_the_settings_that_differ(cli, run_args):
    cli(*run_args)
    cli(*run_args, "--out", "hot.jsonl", "--temperature", "1")
    cli(*run_args, "--out", "early.jsonl", "--samples", 5, "--early-stop", 0.9)
    assert cli("compare", "cache.jsonl", "hot.jsonl", "--json").json["settings"] == {"temperature": [0.7, 1]}
    assert "The settings are the same" in cli("compare", "cache.jsonl", "cache.jsonl").out
    text = cli("compare", "cache.jsonl", "hot.jsonl", "early.jsonl", "--plot", "sweep.png").out
    assert "--temperature, run by run: 0.7, 1.0, 0.7" in text and "the same" not in text
    names = [line.split("|")[1].strip() for line in text.splitlines()[4:7]]
    assert names == ["T=0.7, N=4", "T=1, N=4", "T=0.7, N=5, stop at 0.9"]
    assert Path("sweep.png").exists()


def test_each_run_has_its_own_vote_and_cost(cli, run_args):
    for samples in (1, 4, 7):
        cli(*run_args, "--out", f"{samples}.jsonl", "--samples", samples)
    files = ["1.jsonl", "4.jsonl", "7.jsonl"]
    runs = cli("compare", *files, "--json").json["runs"]
    alone = [cli("analyze", file, "--json").json for file in files]
    assert [run["tokens"] for run in runs] == [10, 40, 70] and runs[0]["vote"]["gain"] is None
    for run, result in zip(runs, alone, strict=True):
        whole = result["majority"][str(run["pool"])]
        assert (run["vote"]["accuracy"], run["vote"]["ci"]) == (whole["accuracy"], whole["ci"])
        assert run["seconds"] == pytest.approx(result["cost"][str(run["pool"])]["estimated_seconds"] / 3)
        assert (run["vote"]["gain"] or 0) == pytest.approx(whole["accuracy"] - runs[0]["vote"]["accuracy"])


def test_each_run_has_its_gain_over_its_own_greedy_on_all_its_problems(cli, pool, jsonl):
    files = [pool("2:112", "2:111", "1:222", name="t-a.jsonl"), pool("1:111", name="t-b.jsonl")]
    files.append(
        jsonl([{"question": "Odd?", "answer": "no", "greedy": "Yes", "completions": ["No"]}], "t-c.jsonl")
    )
    result = cli("compare", *files, "--json").json
    assert [group["members"] for group in result["groups"]] == [[0, 1], [2]]
    for run, file in zip(result["runs"], files, strict=True):
        alone = cli("analyze", file, "--json").json
        assert run["alone"]["vote"].items() <= alone["majority"][str(alone["pool"])].items()
    text = cli("compare", *files).out
    assert re.search(r"\| a +\| +t-a \| +3 \| +33.3 \| +66.7 \| +\+33.3 \|", text)
    assert text.count("## Paired on 1 shared problem,") == 1


def test_field_flags_apply_to_the_files_that_need_them(cli, run_args, jsonl):
    log = DATA / "lm-eval-samples.jsonl"
    documents = [json.loads(line)["doc"] for line in log.read_text().splitlines()][:2]
    rows = [
        {"question": doc["question"], "answer": gold} for doc, gold in zip(documents, (18, 3), strict=True)
    ]
    cli(*run_args, "--data", jsonl(rows))
    plain = jsonl([row | {"completions": ["3"]} for row in rows], "plain.jsonl")
    fields = ["--question-field", "doc.question", "--answer-field", "target", "--completions-field", "resps"]
    assert cli("compare", "cache.jsonl", log, plain, *fields, "--json").json["problems"] == 2
    assert "applies to none" in cli("compare", "cache.jsonl", plain, "--answer-field", "gold").error


def test_every_run_has_a_name_of_its_own(cli, run_args, jsonl):
    Path("prompt.txt").write_text("Hm. {question}")
    cli(*run_args, "--model", "org/m")
    cli(*run_args, "--model", "org/m", "--out", "b", "--prompt", "prompt.txt")
    cli(*run_args, "--model", "org/m", "--out", "c", "--data", jsonl([{"question": "q", "answer": 1}]))

    def names(*files):
        return [run["name"] for run in sc.compare(files[0], files[1:])["runs"]]

    assert names("cache.jsonl", "b") == ["m, prompt 1", "m, prompt 2"]
    assert names("cache.jsonl", "c") == ["m, gsm8k_subset", "m, data"]
    assert len(set(names(*["b"] * 30))) == 30


def test_a_notebook_gives_paths_and_formats_either_result(cli, pool):
    file = pool("1:12")
    assert sc.format_report(sc.analyze(str(file))) + "\n" == cli("analyze", file).out
    assert sc.format_report(sc.compare(file, str(file))) + "\n" == cli("compare", file, file).out
