"""Cut a checkpoint to its first layers and one text's tokens, so that real weights fit a small bundle.

The text keeps its tokens, and any other text gets more and shorter ones. The checkpoint must have one safetensors file
and a byte-level BPE tokenizer whose special tokens come first, as SmolLM2's does. It needs only the standard library.
"""

import argparse
import json
import re
import shutil
from pathlib import Path
from typing import Any

LAYERS = 3
BY_TOKEN = ("model.embed_tokens.weight", "lm_head.weight")


def cut_tokenizer(tokenizer: dict[str, Any], text: str) -> list[int]:
    """Keeps each token that occurs in the text, and so all that it is merged from. Returns their old ids."""
    spelled = text.replace(" ", "\u0120").replace("\n", "\u010a")
    special = {token["content"] for token in tokenizer["added_tokens"]}
    model = tokenizer["model"]
    kept = sorted(
        (old, token) for token, old in model["vocab"].items() if len(token) == 1 or token in special or token in spelled
    )
    model["vocab"] = {token: new for new, (_, token) in enumerate(kept)}
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    model["merges"] = [pair for pair in pairs if "".join(pair) in model["vocab"]]
    return [old for old, _ in kept]


def cut_weights(source: Path, target: Path, token_ids: list[int]) -> None:
    whole = source.read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    header: dict[str, Any] = {}
    data = bytearray()
    for name, tensor in json.loads(whole[8:start]).items():
        layer = re.search(r"layers\.(\d+)\.", name)
        if name == "__metadata__" or (layer and int(layer[1]) >= LAYERS):
            continue
        own = whole[start + tensor["data_offsets"][0] : start + tensor["data_offsets"][1]]
        if name in BY_TOKEN:
            row = len(own) // tensor["shape"][0]
            own = b"".join(own[old * row : (old + 1) * row] for old in token_ids)
            tensor["shape"][0] = len(token_ids)
        header[name] = tensor | {"data_offsets": [len(data), len(data) + len(own)]}
        data += own
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    target.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkpoint", "text", "target"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    source, target = options.checkpoint, options.target
    target.mkdir(parents=True, exist_ok=True)
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    token_ids = cut_tokenizer(tokenizer, options.text.read_text(encoding="utf-8"))
    (target / "tokenizer.json").write_text(json.dumps(tokenizer))
    cut_weights(source / "model.safetensors", target / "model.safetensors", token_ids)
    config = json.loads((source / "config.json").read_bytes())
    (target / "config.json").write_text(
        json.dumps(config | {"num_hidden_layers": LAYERS, "vocab_size": len(token_ids)})
    )
    for name in ("generation_config.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, target / name)


if __name__ == "__main__":
    main()
