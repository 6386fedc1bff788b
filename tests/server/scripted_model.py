"""A model whose next token depends on the last alone, so that it says what a test needs."""

import json
from array import array

from support import MODELS, patch_json

WIDTH, VOCABULARY, FIRST_FREE_TOKEN, STOP_TOKEN = 512, 2048, 1400, 2
# The prompt ends with the last message's name, which is a script's cue.
TEMPLATE = (
    "{{ tools | length if tools }}{{ messages[-1].content }}{{ '<think>' if enable_thinking }}{{ messages[-1].name }}"
)


def cue(index):
    return f"@{index}@"


def write_safetensors(file, tensors):
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + 4 * len(values)]}
        data += values.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)


def filled(value, rows, columns=None):
    return ([rows, columns] if columns else [rows]), array("f", [value]) * (rows * (columns or 1))


def write_scripted_model(folder, scripts, special=()):
    """After cue(i) it says the pieces of scripts[i], a token for each, and stops."""
    tokenizer = json.loads((MODELS / "qwen3/tokenizer.json").read_text())
    embedding, head = filled(0, VOCABULARY, WIDTH), filled(0, VOCABULARY, WIDTH)
    channel = 0
    for index, script in enumerate(scripts):
        for place, piece in enumerate([cue(index), *script]):
            token = FIRST_FREE_TOKEN + channel
            added = {"id": token, "content": piece, "special": piece in special, "normalized": False}
            tokenizer["added_tokens"].append(added)
            embedding[1][token * WIDTH + channel] = 1
            head[1][(STOP_TOKEN if place == len(script) else token + 1) * WIDTH + channel] = 10
            channel += 1
    assert channel <= WIDTH

    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": head, "model.norm.weight": filled(1, WIDTH)}
    for name in ("input_layernorm", "post_attention_layernorm"):
        tensors[f"model.layers.0.{name}.weight"] = filled(1, WIDTH)
    for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"):
        tensors[f"model.layers.0.{name}_proj.weight"] = filled(0, 64, WIDTH)
    for name in ("self_attn.o", "mlp.down"):
        tensors[f"model.layers.0.{name}_proj.weight"] = filled(0, WIDTH, 64)
    write_safetensors(folder / "model.safetensors", tensors)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "config.json").write_text((MODELS / "qwen3/config.json").read_text())
    sizes = dict(hidden_size=WIDTH, vocab_size=VOCABULARY, intermediate_size=64, num_hidden_layers=1)
    heads = dict(num_attention_heads=1, num_key_value_heads=1)
    patch_json(folder / "config.json", model_type="llama", tie_word_embeddings=False, **sizes, **heads)
    return folder
