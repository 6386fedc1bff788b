"""llama.cpp's converter, quantizer, tokenizer and decoder, for the scripts that record them."""

import ctypes
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
import torch


def convert(converter: Path, checkpoint: Path, file: Path, file_type: str) -> None:
    """Writes a GGUF file without a tokenizer."""
    sys.path[:0] = [str(converter), str(converter / "gguf-py")]
    conversion, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")
    config = json.loads((checkpoint / "config.json").read_text())
    type_name = "ALL_F32" if file_type == "F32" else f"MOSTLY_{file_type}"
    model = conversion.get_model_class(config["architectures"][0])(
        checkpoint, gguf.LlamaFileType[type_name], file, hparams=config
    )
    model = getattr(model, "impl", model)  # Mistral 3's converter hands on to another.

    def leave_out_tokenizer() -> None:
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_vocab_size(config["vocab_size"])

    model.set_vocab = leave_out_tokenizer
    model.write()


def quantize(matrix: np.ndarray, type_number: int, row_bytes: int) -> np.ndarray:
    """GGUF's blocks, as [rows, row_bytes]."""
    ggml = ctypes.CDLL(str(next((Path(llama.__file__).parent / "lib").glob("libggml-base.so*"))))
    blocks = np.empty((len(matrix), row_bytes), np.uint8)
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in (matrix, blocks)]
    ggml.ggml_quantize_chunk(type_number, *pointers, *map(ctypes.c_int64, (0, *matrix.shape)), None)
    return blocks


def load(file: Path, vocab_only: bool = False) -> Any:
    llama.llama_backend_init()
    params = llama.llama_model_default_params()
    params.vocab_only = vocab_only
    model = llama.llama_model_load_from_file(str(file).encode(), params)
    if not model:
        sys.exit(f"llama.cpp cannot load {file}")
    return model


def llama_tokens(file: Path, texts: list[str]) -> list[list[int]]:
    vocabulary = llama.llama_model_get_vocab(load(file, vocab_only=True))
    results = []
    for text in map(str.encode, texts):
        tokens = (llama.llama_token * (3 * len(text) + 3))()
        count = llama.llama_tokenize(vocabulary, text, len(text), tokens, len(tokens), False, True)
        results.append(list(tokens[:count]))
    return results


def llama_logits(file: Path, tokens: list[int]) -> torch.Tensor:
    """For each token, with a float32 cache."""
    model = load(file)
    params = llama.llama_context_default_params()
    params.n_ctx = params.n_batch = max(len(tokens), 256)
    params.type_k = params.type_v = llama.GGML_TYPE_F32
    params.flash_attn_type = 0
    context = llama.llama_init_from_model(model, params)
    ids = (llama.llama_token * len(tokens))(*tokens)
    batch = llama.llama_batch_get_one(ids, len(tokens))
    batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
    if llama.llama_decode(context, batch):
        sys.exit("llama_decode failed")
    shape = (len(tokens), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)))
    logits = torch.tensor(np.ctypeslib.as_array(llama.llama_get_logits(context), shape))
    llama.llama_free(context)
    llama.llama_model_free(model)
    return logits
