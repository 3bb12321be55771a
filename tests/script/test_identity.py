"""A cache belongs to one model, however it is spelled, and the right one is found again."""

import json
import os
import shutil
from pathlib import Path

import pytest
from samples import RELEASED, released_cache
from tiny_models import save_tiny_model

import self_consistency as sc

RUN = ["run", "--limit", 2, "--samples", 2, "--max-tokens", 6, "--json", "--model"]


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


@pytest.mark.parametrize("problem", [0, 1])
def test_a_corrected_gold_answer_keeps_the_samples(cli, engine, jsonl, problem):
    rows = [{"question": "a", "answer": 5}, {"question": "b", "answer": 5}]
    run = ["run", "--model", "scripted", "--samples", 2, "--json", "--data"]
    assert cli(*run, jsonl(rows)).json["greedy"]["accuracy"] == 0
    before = caches()[0].read_bytes()
    rows[problem]["answer"] = int(cli("analyze", "--json").json["per_problem"][problem]["greedy"])
    assert cli(*run, jsonl(rows), "--limit", 1).status == 0
    assert cli("analyze", "--json").json["greedy"]["accuracy"] == 0.5
    assert len(engine.requests) == 6 and caches()[0].read_bytes().startswith(before)


def test_bare_analyze_gives_the_cache_that_was_last_run(cli, engine, monkeypatch):
    run = ["run", "--model", "scripted", "--limit", 1, "--samples", 1, "--json", "--seed"]
    a, b, _ = (cli(*run, seed).json["file"] for seed in (1, 2, 1))
    monkeypatch.setattr(engine, "generate", lambda *_: Path("no/such/file").read_text())
    assert cli(*run, 3).status == 1
    os.utime(b)
    outcome = cli("analyze", "--json")
    assert outcome.json["file"] == a and b in outcome.err


def test_the_same_command_finds_and_extends_a_released_cache(cli, folder, jsonl):
    path = released_cache("./m/", drawn_by="m")
    before = path.read_bytes()
    run = [*RUN, "./m/", "--max-tokens", 8, "--data", jsonl([{"question": "What is 2 + 3?", "answer": 5}])]
    for samples in (2, 3, 4):
        result = cli(*run, "--samples", samples).json
        assert caches() == [path] and result["per_problem"][0]["answers"][:2] == [None, "5"]
    assert result["per_problem"][0]["gold"] == "5"
    assert path.read_bytes().startswith(before) and len(sc.load(path).completions) == 5
    save_tiny_model("plain", folder, seed=3)
    assert cli(*run).json["file"] != str(path)


def test_a_change_deep_in_a_tensor_is_another_model(cli, folder):
    def save(last):
        sc.mx.save_safetensors(
            "m/model-experts.safetensors", {"lm_head.bias.unused": sc.mx.array([0.0] * 2**15 + [last])}
        )
        return sc.local_identity(sc.Settings("m"))

    before, after = save(1.0), save(2.0)
    assert list(sc.differences(before, after)) == ["whole weights"]


def forget(cache, *parts):
    lines = [json.loads(line) for line in Path(cache).read_text().splitlines()]
    for line in lines:
        line["identity"] = {
            part: value for part, value in line.get("identity", {}).items() if part not in parts
        }
    Path(cache).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return Path(cache).read_bytes()


@pytest.mark.parametrize("flags", [[], ["--raw"]])
@pytest.mark.parametrize(
    "parts", [["whole weights", "weights"], ["whole weights", "weights", "template and configuration"]]
)
def test_a_cache_that_does_not_know_its_weights_tests_them(cli, folder, tiny, monkeypatch, parts, flags):
    run = [*RUN, "m", "--max-tokens", 40, *flags]
    first = cli(*run).json["file"]
    before = forget(first, *parts)
    save_tiny_model("plain", folder, seed=3)
    with monkeypatch.context() as patch:
        patch.setattr(sc, "load_model", None)
        assert cli(*run).json["file"] == first  # finished, so nothing is loaded, and nothing adopted
    assert "stored log-probabilities" in cli(*run, "--samples", 3, "--out", first).error
    second = cli(*run, "--samples", 3).json["file"]
    os.utime(first)
    assert cli(*run).json["file"] == second != first and Path(first).read_bytes() == before
    shutil.copytree(tiny(), folder, dirs_exist_ok=True)
    assert cli(*run, "--samples", 3).json["file"] == first and "whole weights" in sc.load(first).identity


def test_an_identity_of_partial_digests_still_matches(cli, folder):
    first = cli(*RUN, "m").json["file"]
    forget(first, "whole weights")
    assert cli(*RUN, "m", "--samples", 3).json["file"] == first


def test_a_correction_is_told_and_is_all_or_nothing(cli, engine, jsonl):
    def run(gold):
        data = jsonl([{"question": f"q{index}", "answer": gold} for index in range(3)])
        return cli("run", "--model", "scripted", "--samples", 1, "--json", "--data", data)

    file = Path(run(5).json["file"])
    before = len(file.read_bytes())
    assert "changes 3 gold answers" in (told := run(18).err) and "problem 2: 5 becomes 18" in told
    whole = file.read_bytes()
    for cut in range(before, len(whole), 7):
        file.write_bytes(whole[:cut])
        assert {problem.gold for problem in sc.load(file).problems} in ({"5"}, {"18"})
        assert run(18).json["file"] == str(file)
    assert len(engine.requests) == 6


@pytest.mark.parametrize(
    "stored, reply, right",
    [("0.000772", "1/1296", True), ("0.033333", "1/30", True), ("0", "0", True), ("0", "1.6e-19", False)],
)
def test_gold_answers_stored_to_six_places_still_match(cli, stored, reply, right):
    text = (
        RELEASED.read_text()
        .replace('"answer": "5"', f'"answer": "{stored}"')
        .replace("#### 6", f"#### {reply}")
    )
    Path("cache.jsonl").write_text(text)
    assert cli("analyze", "cache.jsonl", "--json").json["greedy"]["accuracy"] == right
