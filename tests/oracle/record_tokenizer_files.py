"""Record what transformers makes of the files beside a tokenizer.json, and how tokenizers orders combining marks.

usage: record_tokenizer_files.py      needs: transformers 5
"""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

HERE = Path(__file__).parent
MODELS = HERE.parent / "conformance/models"
TEXTS = ["the cat", " a <think> b </think> c", "x<new>y <other> z", "the<|im_end|> cat<|im_start|>on", "a K b[PAD]"]
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}


def read_tokenizer(family: str) -> Any:
    return json.loads((MODELS / family / "tokenizer.json").read_text())


def file_cases() -> dict[str, tuple[str, dict[str, Any], dict[str, Any]]]:
    """By name: a family, changes to its tokenizer.json, and the other files."""
    added = read_tokenizer("qwen3")["added_tokens"]
    listed = {str(token["id"]): {key: value for key, value in token.items() if key != "id"} for token in added}
    think = next(str(token["id"]) for token in added if token["content"] == "<think>")
    free = 1 + max(token["id"] for token in added)
    word = str(read_tokenizer("qwen3")["model"]["vocab"]["K"])

    def config(**settings: Any) -> dict[str, Any]:
        return {"tokenizer_config.json": GENERIC | settings}

    def listing(more: dict[str, Any]) -> dict[str, Any]:
        return config(added_tokens_decoder=listed | more)

    unmarked = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": False}
    llama = {
        "tokenizer_class": "LlamaTokenizer",
        "legacy": False,
        "bos_token": None,
        "eos_token": None,
        "unk_token": None,
    }
    bytes_alone = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    gpt2 = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}
    return {
        "listed alone": ("qwen3", {"added_tokens": [t for t in added if "think" not in t["content"]]}, listing({})),
        "new": (
            "qwen3",
            {},
            listing({str(free): {"content": "<new>", "special": True}, str(free + 1): {"content": "<other>"}}),
        ),
        "other flags": (
            "qwen3",
            {},
            listing({think: listed[think] | {"lstrip": True, "rstrip": True, "special": True}}),
        ),
        "from the vocabulary": ("qwen3", {}, listing({word: {"content": "K", "lstrip": True}})),
        "named": ("qwen3", {}, config(pad_token="[PAD]", eos_token="<new>", unk_token="K")),
        "additional": ("qwen3", {}, config(additional_special_tokens=["<other>", "<new>"])),
        "in the map": ("qwen3", {}, config() | {"special_tokens_map.json": {"pad_token": {"content": "[PAD]"}}}),
        "added_tokens.json": (
            "qwen3",
            {},
            config(eos_token="<other>") | {"added_tokens.json": {"<new>": free, "<other>": free + 1}},
        ),
        "no space": ("mistral", {}, config(**llama, add_prefix_space=False)),
        "a space": ("mistral", {"normalizer": None, "pre_tokenizer": unmarked}, config(**llama, add_prefix_space=True)),
        "a space in bytes": ("qwen3", {"normalizer": None, "pre_tokenizer": bytes_alone}, config(**gpt2)),
    }


def record_files() -> list[dict[str, Any]]:
    cases = []
    for name, (family, patch, files) in file_cases().items():
        with tempfile.TemporaryDirectory() as folder:
            for file, contents in (files | {"tokenizer.json": read_tokenizer(family) | patch}).items():
                Path(folder, file).write_text(json.dumps(contents))
            tokenizer = AutoTokenizer.from_pretrained(folder)
        encoded = [tokenizer.encode(text, add_special_tokens=False) for text in TEXTS]
        decoded = [tokenizer.decode(ids, skip_special_tokens=True) for ids in encoded]
        cases.append(
            {"name": name, "family": family, "patch": patch, "files": files, "encoded": encoded, "decoded": decoded}
        )
    return cases


def record_marks() -> list[dict[str, Any]]:
    """Letters, Hangul's parts and marks of many classes, some of which decompose. The last of each are newer than
    Unicode 9, which is all that tokenizers knows.
    """
    letters = "aeoAuαω<=ﬁ①ếΩ\u1100\u1161\u11a7\u11a8가\u0b47\u0b3e\u0958\u32ff"
    marks = "\u0300\u0301\u0302\u0308\u0316\u031b\u0323\u0327\u0334\u0338\u0344\u0345\u05b0\u093c\u0f73\u3099\u1ac0"
    draw = random.Random(0)
    texts = ["".join(draw.choices(letters + marks * weight, k=24)) for weight in (0, 1, 8) for _ in range(12)]
    cases = []
    for form in ("NFC", "NFKC"):
        tokenizer = Tokenizer.from_str(json.dumps(read_tokenizer("qwen3") | {"normalizer": {"type": form}}))
        cases += [
            {"form": form, "text": text, "normal": tokenizer.decode(tokenizer.encode(text).ids)} for text in texts
        ]
    return cases


if __name__ == "__main__":
    recorded = {"texts": TEXTS, "files": record_files(), "marks": record_marks()}
    (HERE / "tokenizer_files.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")
