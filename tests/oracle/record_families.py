"""Write a very small random model of each family, and record the logits that transformers and llama.cpp give.

usage: record_families.py CONVERTER [NAME...]      needs: transformers 5.27, llama-cpp-python
CONVERTER is the folder of llama.cpp's convert_hf_to_gguf.py, which writes the GGUF files. With names, only those
are written anew.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from llama_oracle import convert, llama_logits
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

OUT = Path(__file__).parent / "families"
TOKENS = 40
SHAPE = {
    "vocab_size": 80,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "dtype": "bfloat16",
}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLIDING, FULL = "sliding_attention", "full_attention"
MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
EXPERTS = {"head_dim": 16, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

# Each name's architecture and settings, spelled as on the hub.
KEPT_AS_CHECKPOINTS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3_moe": ("Qwen3Moe", EXPERTS | {"norm_topk_prob": True, "rope_theta": 1e6}),
    "qwen3_moe-sparse": ("Qwen3Moe", EXPERTS | {"decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    "smollm3": ("SmolLM3", {"no_rope_layers": [1, 1, 1, 0], "rope_theta": 5e3, "tie_word_embeddings": True}),
    "granite": ("Granite", MULTIPLIERS),
    "granitemoehybrid": (
        "GraniteMoeHybrid",
        MULTIPLIERS
        | {
            "layer_types": ["attention"] * 4,
            "position_embedding_type": "rope",
            "rope_theta": 1e3,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 48,
            "tie_word_embeddings": True,
            "mamba_n_heads": 4,
            "mamba_n_groups": 1,
            "mamba_d_head": 16,
            "mamba_d_state": 8,
            "mamba_d_conv": 4,
            "mamba_expand": 2,
        },
    ),
    "olmo3": ("Olmo3", {"sliding_window": 12, "rope_theta": 5e5, "rope_scaling": YARN}),
    "ministral": ("Ministral", {"head_dim": 16, "sliding_window": 12, "layer_types": [FULL, SLIDING, SLIDING, FULL]}),
    "ministral3": (
        "Ministral3",
        {
            "head_dim": 16,
            "rope_parameters": YARN
            | {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
        },
    ),
}
# The conformance cases have checkpoints of these.
ONLY_AS_GGUF: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("Llama", {"rope_theta": 5e2, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "qwen2": ("Qwen2", {"rope_scaling": YARN, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3", {"head_dim": 16, "rope_theta": 1e6}),
    "phi3": (
        "Phi3",
        {
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 32,
            "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.1, 1.2], "long_factor": [2.0, 3.0, 4.0]},
        },
    ),
    "gemma3_text": (
        "Gemma3",
        {
            "head_dim": 16,
            "query_pre_attn_scalar": 16,
            "num_hidden_layers": 6,
            "sliding_window": 12,
            "rope_theta": 1e6,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
}
# llama.cpp has no Qwen3-MoE with dense layers, and reads Ministral as Llama, without its windows.
NOT_AS_GGUF = ("qwen3_moe-sparse", "ministral")


def write_checkpoint(folder: Path, name: str, architecture: str, settings: dict[str, Any]) -> None:
    folder.mkdir(parents=True)
    config = {"model_type": name.split("-")[0], "architectures": [f"{architecture}ForCausalLM"]} | SHAPE | settings
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for key, weight in model.named_parameters():
        noise = torch.randn(weight.shape)
        if "norm" in key:
            weight.data.copy_(0.3 * noise + (architecture != "Gemma3"))
        else:
            weight.data.copy_(0.2 * noise if weight.dim() == 1 else 1.2 * noise / weight.shape[-1] ** 0.5)
    with tempfile.TemporaryDirectory() as saved:
        # One checkpoint keeps its experts stacked, as transformers holds them.
        model.save_pretrained(saved, save_original_format=not name.endswith("-sparse"))
        shutil.copy(Path(saved) / "model.safetensors", folder)


@torch.no_grad()
def main(converter: Path, names: list[str]) -> None:
    torch.manual_seed(0)
    tokens = torch.randint(80, (TOKENS,))
    recorded = load_file(OUT / "logits.safetensors") if names else {"tokens": tokens.int()}
    assert recorded["tokens"].equal(tokens.int())
    for name, (architecture, settings) in (KEPT_AS_CHECKPOINTS | ONLY_AS_GGUF).items():
        if names and name not in names:
            continue
        shutil.rmtree(OUT / name, ignore_errors=True)
        write_checkpoint(OUT / name, name, architecture, settings)
        model = AutoModelForCausalLM.from_pretrained(OUT / name, dtype=torch.float32, attn_implementation="eager")
        recorded[name] = model(tokens[None]).logits[0]
        if architecture == "Gemma3":  # Its converter counts the tokens.
            (OUT / name / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * 80}, "added_tokens": []}))
        if name not in NOT_AS_GGUF:
            convert(converter, OUT / name, OUT / f"{name}.gguf", "BF16" if name in KEPT_AS_CHECKPOINTS else "F16")
            # The same numbers in float32, where llama.cpp does not round the inputs of its products.
            with tempfile.NamedTemporaryFile(suffix=".gguf") as wide:
                convert(converter, OUT / name, Path(wide.name), "F32")
                recorded[f"{name}.gguf"] = llama_logits(Path(wide.name), tokens.tolist())
        if name in ONLY_AS_GGUF:
            shutil.rmtree(OUT / name)
    save_file(recorded, OUT / "logits.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
