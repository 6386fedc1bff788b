"""Record what tokenizers, transformers and the Python kvpress package give, for the tests to compare with.

usage: record.py      needs: kvpress 0.5.4 or later, transformers below 5.3
"""

import json
import random
import re
import sys
from itertools import groupby
from pathlib import Path

import kvpress as kv
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.utils.chat_template_utils import _compile_jinja_template

HERE = Path(__file__).parent
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = [*"ab Z'\n\t.,-!09", "  ", "\r\n", " the", "'ll", "'RE", "1234", "e\u0301", "é", "北京", "👩‍🔬", "\u00a0", "\u180e",
         "\u2028", "٣", "ﬁ", "▁", "<s>", "<|im_end|>", "<|im_", "<X>", "harbour", "\x7f"]  # fmt: skip
MESSAGES = [
    {"role": "system", "content": " Be brief.\u00a0"},
    {"role": "user", "content": 'Héllo "you"\n'},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nHi"},
    {"role": "user", "content": "it's"},
]
TEMPLATES = [
    "  {% if true %}\n  a\n  {% endif %}\n {# note #}\nb {%+ if 1 %} c {%- endif -%}  d\n\t{{ 1 }}\n",
    "{% for m in messages if m.role != 'system' %}{{ loop.index }}/{{ loop.length }}{{ loop.first }}{{ loop.last }}"
    "{{ loop.previtem.role if loop.previtem is defined }}{% else %}none{% endfor %}",
    "{% set x = 1 %}{% set ns = namespace(n=0) %}{% for m in messages %}{% set x = x + 1 %}{% set ns.n = ns.n + x %}"
    "{% endfor %}{{ x }} {{ ns.n }}",
    "{{ messages[1:] | length }}{{ messages[::-1][0]['content'] }}{{ messages[1].content[1:4] }}{{ 'abc'[-1] }}",
    "{{ messages | tojson }}{{ {'a': [1, none, true], 'b': {}} | tojson(indent=2) }}",
    "[{{ messages[0].content | trim }}]{{ messages[2].content.split('</think>')[-1].lstrip('\\n') }}{{ ' a  b '.split() }}",
    "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join(', ') }}",
    "{{ [1, 2, 3] | reject('equalto', 2) | list }}{% for k, v in messages[3] | items %}{{ k }}={{ v | string }};{% endfor %}",
    "{{ -7 % 3 }} {{ -7 // 2 }} {{ 1 + 2 * 3 }} {{ 'a' ~ 1 ~ none }} {{ not 1 == 2 and 'x' or 'y' }} {{ 'ab' * 2 }}",
    "{{ tools is none }}{{ x is not defined }}{{ 'a' is iterable }}{{ messages[0] is mapping }}{{ enable_thinking is false }}",
    "{{ 'role' in messages[0] }}{{ 'tool_calls' not in messages[0] }}{{ messages[0].role in ('user', 'system') }}"
    "{{ messages[0].get('x') }}{{ x | default('d') }}{{ messages[2].content.startswith('<think>') }}",
    "{% for i in range(5, 0, -1) %}{% if i == 4 %}{% continue %}{% elif i < 2 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "{{ bos_token + 'éa' | upper + eos_token }}{{ 'aXa'.replace('a', 'b') | capitalize }}{{ \"\\u00e9\\t\" 'q' }}",
]


def split(pattern, behavior, invert=False):
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}


def variants():
    """The tiny tokenizers, with the parts that real checkpoints have."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    prepend = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]}
    known = json.loads((HERE.parent / "conformance/models/mistral/tokenizer.json").read_text())
    next_id = max(len(known["model"]["vocab"]), *(token["id"] + 1 for token in known["added_tokens"]))

    def before_bytes(*parts):
        return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [*parts, byte_level]}}

    def added(**flags):
        token = known["added_tokens"][0] | {"id": next_id, "content": "<X>", "special": False} | flags
        return {"added_tokens": [*known["added_tokens"], token], "normalizer": prepend, "pre_tokenizer": None}

    yield "qwen", "qwen3", {}
    yield "mistral", "mistral", {}
    yield "gpt2", "qwen3", {"normalizer": {"type": "NFKC"}, "pre_tokenizer": byte_level | {"add_prefix_space": True}}
    yield "digits", "qwen3", before_bytes({"type": "Digits", "individual_digits": False})
    yield "llama2", "mistral", added(normalized=True)
    yield "phi3", "mistral", added(rstrip=True, lstrip=True)
    yield "gemma3", "mistral", {"normalizer": spaces, "pre_tokenizer": split({"String": " "}, "MergedWithPrevious")}
    yield (
        "metaspace",
        "mistral",
        {"pre_tokenizer": known["pre_tokenizer"] | {"prepend_scheme": "always", "split": True}},
    )
    for behavior in ("Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"):
        yield behavior, "qwen3", before_bytes(split({"Regex": "[\\sa]"}, behavior, behavior == "Removed"))


def decode(tokenizer: Tokenizer, ids: list[int]) -> str:
    """tokenizers replaces a whole run of byte tokens if any of it is invalid. Here Python decodes each run first."""
    if not tokenizer.model.byte_fallback:
        return str(tokenizer.decode(ids))
    added = tokenizer.get_added_tokens_decoder()
    tokens = [tokenizer.id_to_token(i) for i in ids if i not in added or not added[i].special]
    pieces: list[str] = []
    for are_bytes, group in groupby(filter(None, tokens), lambda token: bool(re.fullmatch("<0x..>", token))):
        run = list(group)
        pieces += [bytes(int(token[3:5], 16) for token in run).decode(errors="replace")] if are_bytes else run
    return str(tokenizer.decoder.decode(pieces))


def record_text():
    rng = random.Random(0)
    texts = ["", " "] + ["".join(rng.choices(PARTS, k=rng.randint(1, 14))) for _ in range(40)]
    ids = [[rng.choice((rng.randrange(300), rng.randrange(1300))) for _ in range(8)] + [60000] for _ in range(20)]

    def results(tokenizer):
        encoded = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
        return {"encoded": encoded, "decoded": [decode(tokenizer, row) for row in ids]}

    tokenizers = []
    for name, family, patch in variants():
        file = json.loads((HERE.parent / "conformance/models" / family / "tokenizer.json").read_text()) | patch
        tokenizers.append(
            {"name": name, "family": family, "patch": patch} | results(Tokenizer.from_str(json.dumps(file)))
        )
    variables = dict(messages=MESSAGES, bos_token="<s>", eos_token="</s>", enable_thinking=False, tools=None)
    templates = [
        {"source": source, "rendered": _compile_jinja_template(source).render(variables)} for source in TEMPLATES
    ]
    real = results(Tokenizer.from_file(hf_hub_download(REAL_MODEL, "tokenizer.json")))
    recorded = dict(texts=texts, ids=ids, tokenizers=tokenizers, real=real, messages=MESSAGES, templates=templates)
    (HERE / "text.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


@torch.no_grad()
def record_real_model():
    """With the package as it is, through its own hook."""
    sys.path.insert(0, str(HERE.parent / "conformance"))
    from make_cases import encode

    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    question = "\n\nWhat is the name of the station's cat, and how did she come to the island?"
    context_ids, question_ids = encode(
        tokenizer, (HERE.parents[1] / "examples/data/handbook.txt").read_text(), question
    )
    lines = []
    for spec, press in (
        ("none", kv.KnormPress(0)),
        ("snapkv", kv.SnapKVPress(0.5)),
        ("streaming_llm", kv.StreamingLLMPress(0.5)),
    ):
        cache, seen, tokens, logprobs = DynamicCache(), len(context_ids), [], []
        with press(model):
            model.model(torch.tensor([context_ids]), past_key_values=cache)
        while len(tokens) < 32 and tokenizer.eos_token_id not in tokens:
            fed = tokens[-1:] or question_ids
            positions = torch.arange(seen, seen := seen + len(fed))[None]
            best = (
                model(torch.tensor([fed]), past_key_values=cache, position_ids=positions)
                .logits[0, -1]
                .log_softmax(0)
                .max(0)
            )
            tokens.append(int(best.indices))
            logprobs.append(round(float(best.values), 5))
        lines.append(
            dict(
                model=REAL_MODEL,
                press=spec,
                compression_ratio=0.5,
                question=question,
                context_tokens=len(context_ids),
                token_ids=tokens,
                logprobs=logprobs,
                text=tokenizer.decode(tokens, skip_special_tokens=True),
            )
        )
    (HERE / "real_model.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    record_text()
    record_real_model()
