import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

TOOL = Path(__file__).parents[2] / "tools/convert_assets.py"


def convert(kind, source):
    out = source.parent / "new/out.safetensors"
    done = subprocess.run([sys.executable, TOOL, kind, source, out], capture_output=True, text=True, check=False)
    return load_file(out) if done.returncode == 0 else (done.returncode, done.stderr.count("\n"), out.exists())


def test_gates_are_named_by_layer(tmp_path):
    gates = [{"b": torch.full((2, 1), layer, dtype=torch.bfloat16)} for layer in range(2)]
    torch.save({"module": gates}, tmp_path / "gates.pt")
    arrays = convert("fastkvzip", tmp_path / "gates.pt")
    assert {name: array.tolist() for name, array in arrays.items()} == {
        "layers.0.b": [[0], [0]],
        "layers.1.b": [[1], [1]],
    }


def test_curves_keep_their_values_in_any_memory_order(tmp_path):
    curves = np.asfortranarray(np.arange(99 * 6).reshape(99, 3, 2))
    np.save(tmp_path / "curves.npy", curves)
    assert (convert("lukv", tmp_path / "curves.npy")["budget_curves"] == curves).all()


def test_a_pattern_reads_with_a_byte_order_mark_and_crlf(tmp_path):
    (tmp_path / "pattern").mkdir()
    (tmp_path / "pattern/config.json").write_text('{"sink_size": 4, "recent_size": 8}', "utf-8-sig")
    (tmp_path / "pattern/full_attention_heads.tsv").write_text("0.5\t1\r\n0\t0.25\r\n", "utf-8-sig")
    arrays = convert("duo_attention", tmp_path / "pattern")
    assert arrays["head_scores"].tolist() == [[0.5, 1], [0, 0.25]]
    assert arrays["recent_size"].tolist() == [8]


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


@pytest.mark.parametrize("kind", ["fastkvzip", "state_dict", "lukv"])
def test_code_in_a_file_never_runs(tmp_path, kind):
    trap = Trap(tmp_path / "ran")
    with open(tmp_path / "file", "wb") as file:
        np.save(file, np.array([trap])) if kind == "lukv" else torch.save({"module": [{"b": trap}]}, file)
    assert convert(kind, tmp_path / "file") == (2, 1, False)
    assert not trap.marker.exists()
