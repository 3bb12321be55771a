"""A cache belongs to one model, however it is spelled, and the right one is found again."""

import json
import os
import shutil
from pathlib import Path

import pytest
from stand_in import by_seed
from tiny_models import save_tiny_model

import self_consistency as sc

RUN = ["run", "--limit", 2, "--samples", 2, "--max-tokens", 6, "--json", "--model"]
RELEASED = Path(__file__).with_name("data") / "format-1.jsonl"


@pytest.fixture
def folder(tiny):
    return Path(shutil.copytree(tiny(), "m"))


def caches():
    return sorted(Path("results").iterdir())


def change_one_tensor(folder):
    tensors = sc.mx.load(str(folder / "model.safetensors"))
    tensors["model.layers.1.self_attn.v_proj.weight"] *= 1.01
    sc.mx.eval(tensors)
    sc.mx.save_safetensors(str(folder / "model.safetensors"), tensors)


def change_the_template(folder):
    (folder / "chat_template.jinja").write_text("on: {{ messages[-1].content }} a:")


@pytest.mark.parametrize("change", [change_one_tensor, change_the_template])
def test_a_changed_model_never_reuses_or_extends_a_cache(cli, folder, tiny, change):
    first = cli(*RUN, "m").json["file"]
    before = Path(first).read_bytes()
    change(folder)
    assert cli(*RUN, "m").json["file"] != first
    for samples in (2, 3):
        assert "the model's" in cli(*RUN, "m", "--out", first, "--samples", samples).error
    assert Path(first).read_bytes() == before
    shutil.copytree(tiny(), folder, dirs_exist_ok=True)
    assert cli(*RUN, "m", "--samples", 3).json["file"] == first and len(caches()) == 2


def test_one_folder_has_one_cache(cli, folder):
    for spelling in ("m", "m/", "./m", folder.resolve()):
        assert cli(*RUN, spelling).status == 0
        (folder / "README.md").write_text(str(spelling))
        os.utime(folder / "model.safetensors")
    assert len(caches()) == 1


def test_a_dated_template_keeps_its_first_date(cli, folder, monkeypatch):
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%S%f') }} {{ messages[-1].content }} a:")
    prompts, generate = [], sc.Decoder.generate
    monkeypatch.setattr(
        sc.Decoder, "generate", lambda d, *args: prompts.append(d.prompts) or generate(d, *args)
    )
    for flags in ([], ["--samples", 3], ["--seed", 1]):
        cli(*RUN, "m", *flags)
    assert prompts[0] == prompts[1] != prompts[2]


def test_a_server_that_changes_its_model(cli, server):
    run = ["run", "--base-url", server.url, "--limit", 2, "--samples", 2, "--json"]
    server.respond = lambda body: by_seed(body) | {"model": "first"}
    first = cli(*run).json
    assert first["model"] == "first" and "Qwen" not in first["file"]
    assert cli(*run).json == first
    server.respond = lambda body: by_seed(body) | {"model": "second"}
    assert cli(*run).json["model"] == "second" and len(caches()) == 2
    assert '"first" in the cache, "second" now' in cli(*run, "--out", first["file"]).error
    server.respond = lambda body: (503, {})
    assert cli(*run, "--out", first["file"]).json == first  # a finished run needs no server


def test_a_server_that_changes_its_model_in_mid_run(cli, run_args, server):
    server.respond = lambda body: by_seed(body) | {"model": "first" if len(server.requests) < 7 else "second"}
    assert "second, not first" in cli(*run_args, "--batch-size", 1).error
    assert len(sc.load("cache.jsonl").completions) == 6


def test_a_server_with_no_model_named_is_not_titled_as_the_default(cli, run_args, server):
    server.respond = lambda body: by_seed(body) | {"model": body["model"]}
    assert cli(*run_args).out.startswith(f"# the model at {server.url}\n")


@pytest.mark.parametrize("problem", [0, 1])
def test_a_corrected_gold_answer_keeps_the_samples(cli, server, jsonl, problem):
    rows = [{"question": "a", "answer": 5}, {"question": "b", "answer": 5}]
    run = ["run", "--base-url", server.url, "--samples", 2, "--json", "--data"]
    assert cli(*run, jsonl(rows)).json["greedy"]["accuracy"] == 0
    before = caches()[0].read_bytes()
    rows[problem]["answer"] = 18
    assert cli(*run, jsonl(rows), "--limit", 1).status == 0
    assert cli("analyze", "--json").json["greedy"]["accuracy"] == 0.5
    assert len(server.requests) == 6 and caches()[0].read_bytes().startswith(before)


def test_bare_analyze_gives_the_cache_that_was_last_run(cli, server):
    run = ["run", "--base-url", server.url, "--limit", 1, "--samples", 1, "--json", "--seed"]
    a, b, _ = (cli(*run, seed).json["file"] for seed in (1, 2, 1))
    server.respond = lambda body: (401, {})
    assert cli(*run, 3).status == 1
    os.utime(b)
    outcome = cli("analyze", "--json")
    assert outcome.json["file"] == a and b in outcome.err


def released_cache(model, ending="the final number", **changes):
    """As the first release wrote it, with its first problem."""
    lines = [json.loads(line) for line in RELEASED.read_text().splitlines()]
    prompt = (
        f"Solve this problem step by step. On the last line, write #### and then {ending}.\n\n{{question}}"
    )
    lines[0]["settings"] |= {"model": model, "prompt": prompt, "answer_type": changes.pop("type", "number")}
    lines[1] |= changes
    path = Path("results/m-data-t0.7-0123abcd.jsonl")
    path.parent.mkdir()
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.mark.parametrize(
    "gold, stored",
    [
        ({"answer": 5}, {}),
        ({"answer": "5 pears"}, {"ending": "the final answer alone", "type": "text", "answer": "5 pears"}),
        ({}, {"answer": None}),
    ],
)
def test_the_same_command_finds_and_extends_a_released_cache(cli, folder, jsonl, gold, stored):
    path = released_cache("./m/", **stored)
    before = path.read_bytes()
    run = [*RUN, "./m/", "--max-tokens", 8, "--data", jsonl([{"question": "What is 2 + 3?"} | gold])]
    for samples in (2, 3, 4):
        result = cli(*run, "--samples", samples).json
        assert caches() == [path] and result["per_problem"][0]["answers"][:2] == [None, "5"]
    assert result["per_problem"][0]["gold"] == ("5" if gold else None)
    assert path.read_bytes().startswith(before) and len(sc.load(path).completions) == 5
    save_tiny_model("plain", folder, seed=3)
    assert cli(*run).json["file"] != str(path)
