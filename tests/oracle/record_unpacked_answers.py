"""Unpack the grouped rows of tests/formats in Python, and record how the release that wrote them answers from the result.

usage: record_unpacked_answers.py PROGRAM      needs: numpy, safetensors
PROGRAM is kvpress at commit 278dc4b. From the files themselves it answers otherwise, as it rounds the question too.
"""

import json
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

HERE = Path(__file__).parent
MODEL = HERE.parent / "conformance/models/qwen3"
MASK = 2**64 - 1


def unpack(rows: Any, kind: str) -> Any:
    """For heads of 64 channels."""
    if kind == "int8":
        return rows[:, :4].copy().view(np.float32) * rows[:, 4:].view(np.int8)
    terms = (rows[:, :8].copy().view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(-1, 2, 2)
    pairs = rows[:, 8:].reshape(-1, 2, 16)
    return (np.concatenate([pairs & 15, pairs >> 4], 2) * terms[..., :1] + terms[..., 1:]).reshape(-1, 64)


def mix(state: int, part: int) -> int:
    z = (state * 0xD1342543DE82EF95 + (part + 1) * 0x9E3779B97F4A7C15) & MASK
    z = ((z ^ z >> 30) * 0xBF58476D1CE4E5B9) & MASK
    z = ((z ^ z >> 27) * 0x94D049BB133111EB) & MASK
    return z ^ z >> 31


def digest(state: int, *parts: bytes) -> int:
    for part in parts:
        state = mix(mix(state, len(part)), zlib.crc32(part))
    return state


def checksum(metadata: dict[str, str], tensors: dict[str, Any]) -> str:
    state = digest(0, *(text.encode() for item in sorted(metadata.items()) if item[0] != "checksum" for text in item))
    for name, tensor in sorted(tensors.items()):
        own = digest(0, name.encode(), {"float32": b"Float", "int32": b"Int"}[tensor.dtype.name])
        for size in tensor.shape:
            own = mix(own, size)
        state = mix(state, digest(own, tensor.tobytes()))
    return f"{state:016x}"


def write_unpacked(source: Path, target: Path) -> None:
    with safe_open(source, "numpy") as file:
        metadata, names = file.metadata(), file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
    kind = json.loads(metadata["session"])["cache_type"]
    tensors = {name: unpack(rows, kind) if rows.dtype == np.uint8 else rows for name, rows in tensors.items()}
    metadata["session"] = metadata["session"].replace(f'type":"{kind}"', 'type":"float32"')
    save_file(tensors, target, metadata | {"checksum": checksum(metadata, tensors)})


def main(program: str) -> None:
    recorded = {}
    for name in ("cache-v1", "cache-v2", "cache-v3-grouped", "conversation-v2"):
        is_chat = name.startswith("conversation")
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "cache")
            write_unpacked(HERE.parent / f"formats/{name}.safetensors", file)
            command = [program, "chat"] if is_chat else [program, "generate", "--question", "Which?"]
            command += ["--model", str(MODEL), "--load-cache", str(file), "--dtype", "float32", "--max-new-tokens", "6"]
            output = subprocess.check_output([*command, "--json", "--show-kept"], input="Why?\n", text=True)
        result = json.loads(output)
        answer = result if is_chat else result["answers"][0]
        recorded[name] = {key: answer[key] for key in ("token_ids", "logprobs")} | {"kept": result["cache"]["kept"]}
    (HERE / "unpacked_answers.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
