"""A server's own sampling settings are turned off, in the spelling that it accepts."""

import json
from pathlib import Path

import pytest
from stand_in import by_seed

import self_consistency as sc

ALL_OFF = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "repeat_penalty": 1}
TOO_LONG = 400, {"error": "'max_tokens' or 'max_completion_tokens' is too large"}


def accepts_all(body):
    return by_seed(body)


def wants_minus_one(body):
    return (
        (400, {"error": "top_k must be -1 (disable) or at least 1"}) if body["top_k"] == 0 else by_seed(body)
    )


def knows_none(body):
    unknown = [name for name in body if name in ALL_OFF]
    return (400, {"error": f"Unknown parameter: {unknown[0]}"}) if unknown else by_seed(body)


@pytest.mark.parametrize(
    "respond, sent", [(accepts_all, ALL_OFF), (wants_minus_one, ALL_OFF | {"top_k": -1}), (knows_none, {})]
)
def test_what_is_sent_is_accepted_and_recorded(cli, run_args, server, respond, sent):
    accepted = []

    def record(body):
        if not isinstance(answer := respond(body), tuple):
            accepted.append({name: body[name] for name in ALL_OFF if name in body})
        return answer

    server.respond = record
    result = cli(*run_args, "--json").json
    assert accepted == [sent] * 15 and result["settings"]["sent"] == sent
    assert bool(result["notes"]) == (not sent)


def test_a_pool_that_was_drawn_otherwise_is_never_extended(cli, run_args, server):
    server.respond = knows_none
    cli(*run_args)
    server.respond = accepts_all
    assert "another experiment" in cli(*run_args, "--samples", 5).error


@pytest.mark.parametrize(
    "extra, extended", [([], False), (["--extra", '{"top_k": 0, "min_p": 0, "repeat_penalty": 1}'], True)]
)
def test_a_cache_that_does_not_record_what_was_sent(cli, run_args, extra, extended):
    cli(*run_args, *extra)
    lines = [json.loads(line) | {"identity": {}} for line in Path("cache.jsonl").read_text().splitlines()]
    Path("cache.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert ("may have added its own top-k" in cli(*run_args, *extra).out) != extended
    assert (cli(*run_args, *extra, "--samples", 5).status == 0) == extended


@pytest.mark.parametrize("flags", [[], ["--raw"]])
def test_a_long_prompt_changes_no_other_request(cli, run_args, server, flags):
    server.respond = lambda body: TOO_LONG if "Janet" in json.dumps(body) else by_seed(body)
    assert cli(*run_args, *flags, "--batch-size", 1, "--json").json["problems"] == 2
    assert [body.get("max_tokens") for body in server.bodies if "Janet" not in json.dumps(body)] == [
        1024
    ] * 10


def test_ollama_cannot_be_raw_and_keeps_its_own_settings(cli, run_args, server):
    server.respond = lambda body: by_seed(body) | {"system_fingerprint": "fp_ollama"}
    assert "--raw cannot work" in cli(*run_args, "--raw").error and not sc.load("cache.jsonl").completions
    assert "its own top-k" in cli(*run_args, "--out", "chat.jsonl").out
