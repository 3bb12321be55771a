"""The system prompt, template arguments and adapters."""

import shutil
from pathlib import Path

from decoding import assert_matches_mlx_lm, complete, decoder
from tiny_models import save_lora

TEMPLATE = "{% for m in messages %}{{ m.role[0] == 's' and 's' or 'in' }}: {{ m.content }} {% endfor %}"
TEMPLATE += (
    "{% if enable_thinking is false %}no {% endif %}{% if boom %}{{ raise_exception('no') }}{% endif %}a:"
)


def test_an_adapter_gives_what_mlx_lm_gives_with_it(model):
    save_lora(model, "lora", seed=0)
    adapted = decoder(model, adapter_path="lora", max_tokens=20)
    completions = complete(adapted)
    assert completions != complete(decoder(model, max_tokens=20))
    assert_matches_mlx_lm(adapted, completions)


def test_a_cache_knows_its_adapter(cli, tiny):
    run = [
        "run",
        "--model",
        tiny(),
        "--limit",
        1,
        "--samples",
        1,
        "--max-tokens",
        3,
        "--json",
        "--adapter-path",
    ]
    assert "lora" in cli(*run, "lora").error
    save_lora(tiny(), "lora", seed=0)
    first = cli(*run, "lora").json
    assert first["model"].endswith("with lora") and cli(*run, "./lora/").json["file"] == first["file"]
    save_lora(tiny(), "lora", seed=1)
    assert cli(*run, "lora").json["file"] != first["file"]


def test_the_template_gets_the_system_prompt_and_its_arguments(cli, tiny):
    shutil.copytree(tiny(), "m")
    Path("m/chat_template.jinja").write_text(TEMPLATE)
    options = {"system_prompt": "nine", "chat_template_config": {"enable_thinking": False}}
    batched = decoder("m", prompts=["one"], **options)
    assert batched.tokenizer.decode(batched.prompts[0]) == "s: nine in: one no a:"
    assert "template failed" in cli("run", "--model", "m", "--chat-template-config", '{"boom": true}').error
