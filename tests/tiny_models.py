"""Tiny random models of real architectures, saved as mlx-lm loads them."""

import importlib
import json
from pathlib import Path

import self_consistency as sc

CHARACTERS = "?ĊĠ0123456789#:Qaeinost"  # a byte-level tokenizer writes newline and space as Ċ and Ġ
SHAPE = {
    "vocab_size": len(CHARACTERS) + 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "eos_token_id": len(CHARACTERS),
}
FOUR_BITS = {"group_size": 32, "bits": 4}
ARCHITECTURES = {
    "plain": {"model_type": "qwen2"},
    "4-bit-float16": {"model_type": "qwen2", "quantization": FOUR_BITS, "dtype": "float16"},
    "4-bit-bfloat16": {"model_type": "qwen2", "quantization": FOUR_BITS, "dtype": "bfloat16"},
    # The default model's six queries for each KV head, and a head size that Metal's fused kernels take.
    "fused-float16": {
        "model_type": "llama",
        "num_attention_heads": 12,
        "hidden_size": 96,
        "head_dim": 64,
        "quantization": FOUR_BITS,
        "dtype": "float16",
    },
    "large_groups": {"model_type": "qwen2", "num_attention_heads": 16, "num_key_value_heads": 1},
    "nan": {"model_type": "qwen2"},
    "sliding": {
        "model_type": "llama",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 12,
    },
    "own_attention": {"model_type": "gemma2", "num_key_value_heads": 4},
    "unbatchable": {"model_type": "gemma2"},  # mlx-lm's batch mask does not fit its grouped heads
    "recurrent": {
        "model_type": "mamba",
        "state_size": 4,
        "conv_kernel": 3,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_rank": 4,
    },
    "hybrid": {
        "model_type": "lfm2",
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 32,
        "block_ff_dim": 64,
        "block_multiple_of": 32,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
        "layer_types": ["conv", "full_attention"],
    },
    "reads_values": {  # routes its experts in Python, so it waits for the device
        "model_type": "dbrx",
        "d_model": 32,
        "n_layers": 2,
        "n_heads": 4,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
}


def save_tiny_model(name, folder, seed=2):
    import mlx.core as mx
    import mlx.nn as nn
    from mlx.utils import tree_flatten
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: index for index, token in enumerate([*CHARACTERS, "</s>"])}
    characters = Tokenizer(models.BPE(vocabulary, []))
    characters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    characters.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="</s>")
    tokenizer.chat_template = "in: {{ messages[-1].content }} a:"
    tokenizer.save_pretrained(folder)

    config = SHAPE | ARCHITECTURES[name]
    source = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(seed)
    model = source.Model(source.ModelArgs.from_dict(config))
    model.set_dtype(getattr(mx, config.get("dtype", "float32")))
    if "quantization" in config:
        nn.quantize(model, **config["quantization"])
    if name == "nan":
        model.lm_head.weight *= float("nan")
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))


def save_lora(model_folder, folder, seed):
    from mlx.utils import tree_flatten
    from mlx_lm import load
    from mlx_lm.tuner.utils import linear_to_lora_layers

    config = {"num_layers": 2, "lora_parameters": {"rank": 2, "scale": 2.0, "dropout": 0.0}}
    model, _ = load(model_folder)
    model.freeze()
    linear_to_lora_layers(model, config["num_layers"], config["lora_parameters"])
    sc.mx.random.seed(seed)
    trained = {
        name: 0.1 * sc.mx.random.normal(x.shape) for name, x in tree_flatten(model.trainable_parameters())
    }
    Path(folder).mkdir(exist_ok=True)
    sc.mx.save_safetensors(f"{folder}/adapters.safetensors", trained)
    Path(folder, "adapter_config.json").write_text(json.dumps(config))
