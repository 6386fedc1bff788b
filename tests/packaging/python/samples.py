"""The models, texts and recorded cases that the tests share."""

import functools
import json
import subprocess
import sysconfig
from pathlib import Path

import libkvpress as kv
import pytest
import torch
import transformers

ROOT = Path(__file__).resolve().parents[3]
CONFORMANCE = ROOT / "tests/fixtures/conformance"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HANDBOOK = (ROOT / "examples/data/handbook.txt").read_text()
PASSAGE = HANDBOOK[:500]
CASES = [
    json.loads(line) for file in sorted(CONFORMANCE.glob("cases*.jsonl")) for line in file.read_text().splitlines()
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['model']}-{case['press']}")

SHAPE = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.12,  # So that attention is far from uniform, and a wrong cache shows.
    "tie_word_embeddings": False,  # A random model that has them tied repeats its last token.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "mixtral": {"num_local_experts": 4},
    "gemma3_text": {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "mistral": {"sliding_window": 40},
    "cohere": {},  # Its RoPE is interleaved.
}
each_family = pytest.mark.parametrize("family", FAMILIES)


@functools.cache
def pipeline(name="qwen3"):
    return kv.Pipeline.load(CONFORMANCE / "models" / name, dtype="float32", device="cpu")


@functools.cache
def checkpoint(name="qwen3"):
    """The same weights as pipeline(name), in transformers, with their tokenizer."""
    folder = CONFORMANCE / "models" / name
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model, transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def random_model(family="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILIES.get(family, {}) | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def random_ids(tokens, rows=1, seed=0):
    return torch.randint(3, SHAPE["vocab_size"], (rows, tokens), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def logits(model, ids, cache=None, **inputs):
    return model(ids, past_key_values=cache, **inputs).logits


def generate(model, ids, cache=None, tokens=8, **settings):
    given = {"past_key_values": cache} if cache is not None else {}
    return model.generate(ids, max_new_tokens=tokens, **{"do_sample": False} | given | settings)[:, ids.shape[1] :]


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=2e-4)


def assert_kept(kept, recorded):
    """A recorded layer may be missing, or hold only its heads' lengths."""
    for heads, wanted in zip(kept, recorded, strict=True):
        if wanted is not None:
            assert [
                len(own) if isinstance(other, int) else own for own, other in zip(heads, wanted, strict=True)
            ] == wanted


def program(*arguments):
    """The output of the `kvpress` command that the wheel has installed."""
    command = [Path(sysconfig.get_path("scripts"), "kvpress"), *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
