"""Write small GGUF files of each quantized type and tokenizer, and record what llama.cpp and `gguf` make of them.

usage: record_gguf.py      needs: gguf, llama-cpp-python, sentencepiece, transformers
"""

import io
import json
import random
import shutil
import tempfile
from pathlib import Path

import gguf
import sentencepiece
import torch
from llama_oracle import llama_logits, llama_tokens, quantize
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM

OUT = Path(__file__).parent / "gguf_files"
PARTS = [*"abZ'\n\t.,/-!09", " ", " ", "  ", "\r\n", " the", "The", "'ll", "'RE", "1234", "é", "北京", "🙂", "\u00a0",
         "٣", "camelCase", "<|im_end|>", "<|im_", "<think>", "harbour"]  # fmt: skip
RULES = ["llama-bpe", "dbrx", "qwen2", "gpt-2", "smollm", "tekken", "gpt-4o"]
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def random_texts(count: int, seed: int) -> list[str]:
    draw = random.Random(seed)
    return ["".join(draw.choices(PARTS, k=draw.randint(1, 24))) for _ in range(count)]


def learn_byte_level() -> tuple[list[str], list[str]]:
    """Tokens and merges. They are learnt across words, so where words are cut shows in the result."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=470, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([text for text in random_texts(3000, 1) if "<" not in text], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    # No merge leads to the last, which only some rules look up as a whole word.
    return [*sorted(model["vocab"], key=model["vocab"].get), "ZZ"], [" ".join(pair) for pair in model["merges"]]


def add_byte_level(writer: gguf.GGUFWriter, learnt: tuple[list[str], list[str]], rule: str) -> int:
    tokens, merges = learnt
    kinds = [gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.NORMAL] * len(tokens)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(rule)
    writer.add_token_list([*CONTROL, *tokens, "<think>", "[PAD]"])
    writer.add_token_types([*kinds, gguf.TokenType.USER_DEFINED, gguf.TokenType.UNUSED])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    return len(kinds) + 2


def add_sentencepiece(writer: gguf.GGUFWriter, space_prefix: bool) -> None:
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for text in random_texts(3000, 1) if "<" not in text and "🙂" not in text),
        model_writer=proto,
        model_type="bpe",
        vocab_size=450,
        byte_fallback=True,
        control_symbols=["<|im_end|>"],
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    ids = range(model.vocab_size())
    kinds = {model.is_unknown: "UNKNOWN", model.is_control: "CONTROL", model.is_byte: "BYTE"}
    writer.add_tokenizer_model("llama")
    writer.add_token_list([model.id_to_piece(i) for i in ids])
    writer.add_token_scores([model.get_score(i) // 3 for i in ids])  # With ties
    writer.add_token_types([gguf.TokenType[next((kinds[test] for test in kinds if test(i)), "NORMAL")] for i in ids])
    writer.add_add_space_prefix(space_prefix)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def trusted_tokens(file: Path, texts: list[str]) -> list[list[int] | None]:
    """None where llama.cpp departs from the model's own tokenizer, as it knows case and spaces only in ASCII."""
    beyond_ascii = {"tekken": "é", "gpt-4o": "é", "phi.gguf": "\u00a0"}.get(file.name)
    return [
        None if beyond_ascii and beyond_ascii in text else ids for text, ids in zip(texts, llama_tokens(file, texts))
    ]


def record_tokenizers(learnt: tuple[list[str], list[str]]) -> None:
    texts = ["ZZ", *random_texts(60, 2)]
    recorded = {}
    with tempfile.TemporaryDirectory() as folder:
        for rule in RULES:
            writer = gguf.GGUFWriter(Path(folder) / rule, "llama")
            add_byte_level(writer, learnt, rule)
            finish(writer)
            recorded[rule] = trusted_tokens(Path(folder) / rule, texts)
        shutil.copy(Path(folder) / "qwen2", OUT / "byte-level.gguf")
    files = {}
    for name, model_name, space_prefix in (
        ("spaced", "Mistral", True),
        ("unspaced", "Gemma", False),
        ("phi", "Phi3", True),
    ):
        writer = gguf.GGUFWriter(OUT / f"{name}.gguf", "llama")
        writer.add_name(model_name)
        add_sentencepiece(writer, space_prefix)
        if name == "phi":  # llama.cpp needs this token in a Phi-3.
            for key, item in (("tokens", "<|endoftext|>"), ("scores", 0.0), ("token_type", gguf.TokenType.CONTROL)):
                writer.kv_data[0][f"tokenizer.ggml.{key}"].value.append(item)
        finish(writer)
        files[f"{name}.gguf"] = trusted_tokens(OUT / f"{name}.gguf", texts)
    recorded_json = json.dumps({"texts": texts, "rules": recorded, "files": files}, separators=(",", ":"))
    (OUT / "tokens.json").write_text(recorded_json + "\n")


@torch.no_grad()
def record_mixed_model(learnt: tuple[list[str], list[str]]) -> None:
    """One layer, with a matrix of each type."""
    writer = gguf.GGUFWriter(OUT / "mixed.gguf", "llama")
    config = LlamaConfig(
        vocab_size=add_byte_level(writer, learnt, "qwen2"),
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    writer.add_chat_template(TEMPLATE)
    writer.add_context_length(2048)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    # The embedding, q, k, v, o, gate, up and down
    types = iter(gguf.GGMLQuantizationType[name] for name in "Q6_K Q5_0 Q8_0 F16 Q5_K Q4_0 Q4_K Q4_K".split())
    for key, weight in model.named_parameters():
        name = names.get_name(key, try_suffixes=(".weight",))
        if weight.dim() == 1:
            writer.add_tensor(name, weight.normal_(1, 0.3).numpy())
            continue
        kind = next(types)
        row_bytes = gguf.quant_shape_to_byte_shape(weight.shape, kind)[1]
        blocks = quantize(weight.normal_(0, weight.shape[1] ** -0.5).numpy(), kind, row_bytes)
        writer.add_tensor(name, blocks, raw_dtype=kind)
        rounded = torch.tensor(gguf.dequantize(blocks, kind))
        if "q_proj" in key or "k_proj" in key:  # The file has the channels that turn together side by side.
            rounded = rounded.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        weight.copy_(rounded)
    finish(writer)

    tokens = torch.randint(config.vocab_size, (20,))
    recorded = {
        "tokens": tokens.int(),
        "unpacked": model(tokens[None]).logits[0],
        "llama.cpp": llama_logits(OUT / "mixed.gguf", tokens.tolist()),
    }
    save_file(recorded, OUT / "logits.safetensors")


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    vocabulary = learn_byte_level()
    record_tokenizers(vocabulary)
    record_mixed_model(vocabulary)
