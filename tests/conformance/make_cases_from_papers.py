"""Record cases in which the authors' own code decides, and those of the presses that kvpress 0.5.5 added.

usage: make_cases_from_papers.py R_KV TRIATTENTION H2O      needs: kvpress 0.5.5, transformers below 5.3

The arguments are checkouts of Zefan-Cai/R-KV, WeianMao/triattention and FMInference/H2O. Only when to compress is
decided here, as `decoding` does it.
"""

import ast
import importlib
import json
import random
import sys
import tempfile
import types
from pathlib import Path

import kvpress as kv
import make_cases
import torch
from kvpress.utils import get_prerope_query_states
from make_cases import Case, stable_result
from safetensors.torch import save_file
from transformers import AttentionInterface
from transformers.models.llama.modeling_llama import rotate_half

HERE = Path(__file__).parent
CALIBRATION_TEXT = HERE.parents[1] / "examples/data/handbook.txt"
CALIBRATION_TOKENS = 256
KEPT, INTERVAL = 96, 12


def load(folder: Path, module: str):
    """Without running the packages' __init__ files, which patch transformers."""
    parts = module.split(".")
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:depth]), types.ModuleType(parts[depth - 1]))
        package.__path__ = [str(folder.joinpath(*parts[:depth]))]
    return importlib.import_module(module)


def load_class(file: Path, name: str):
    """The rest of the file needs a transformers of 2023."""
    nodes = [node for node in ast.parse(file.read_text()).body if getattr(node, "name", "") == name]
    scope = {"torch": torch, "print": lambda *_: None}
    exec(compile(ast.Module(nodes, []), str(file), "exec"), scope)
    return scope[name]


class Scheduled:
    """Compresses the context, or if `decodes` every INTERVAL steps after it."""

    def __init__(self, decodes: bool):
        self.decodes, self.steps = decodes, {}

    def is_due(self, layer: int) -> bool:
        step = self.steps[layer] = self.steps.get(layer, -1) + 1
        return step > 0 and step % INTERVAL == 0 if self.decodes else step == 0


class RKV(Scheduled):
    def __init__(self, theirs, decodes: bool):
        super().__init__(decodes)
        self.theirs, self.queries = theirs, {}

    def forward_hook(self, module, args, kwargs, output):
        index, (cos, sin) = module.layer_idx, kwargs["position_embeddings"]
        queries = get_prerope_query_states(module, kwargs["hidden_states"])
        queries = queries * cos.unsqueeze(1) + rotate_half(queries) * sin.unsqueeze(1)
        self.queries[index] = torch.cat([self.queries.get(index, queries[:, :, :0]), queries], 2)[:, :, -8:]
        if self.is_due(index):
            layer = kwargs["past_key_values"].layers[index]
            layer.keys, layer.values = self.theirs.update_kv(layer.keys, self.queries[index].contiguous(), layer.values)


class H2O(kv.ObservedAttentionPress):
    """It compresses after every step. Their code has no query groups, so it is given a group's mean attention."""

    def __init__(self, theirs):
        super().__init__()
        self.caches = [theirs(KEPT // 2, KEPT // 2) for _ in range(3)]

    def forward_hook(self, module, args, kwargs, output):
        layer = kwargs["past_key_values"].layers[module.layer_idx]
        weights = output[1].unflatten(1, (layer.keys.shape[1], -1)).mean(2)
        layer.keys, layer.values = self.caches[module.layer_idx]((layer.keys, layer.values), weights)


class TriAttention(Scheduled):
    """Their class takes all layers at once, so it is called after the last."""

    def __init__(self, theirs, decodes: bool):
        super().__init__(decodes)
        self.theirs, self.positions = theirs, {}

    def forward_hook(self, module, args, kwargs, output):
        layers, theirs = kwargs["past_key_values"].layers, self.theirs
        for head in range(theirs.num_key_value_heads):
            self.positions.setdefault((module.layer_idx, head), []).extend(kwargs["position_ids"][0].tolist())
        if module.layer_idx < module.config.num_hidden_layers - 1 or not self.is_due(0):
            return
        theirs.absolute_position = int(kwargs["position_ids"].max()) + 1
        theirs.cache_positions, theirs.cache_positions_per_layer_perhead = self.positions[0, 0], self.positions
        kept = theirs.compute_keep_indices(tuple((layer.keys, layer.values) for layer in layers))
        for layer, rows in zip(layers, kept):
            layer.keys, layer.values = (x.take_along_dim(rows[None, :, :, None], 2) for x in (layer.keys, layer.values))
        self.positions = {place: [all[i] for i in kept[place]] for place, all in self.positions.items()}


def calibrate(checkout: Path, model: str, stats: Path) -> None:
    """Runs their calibration in float32, and stores its result as `kvpress profile` does."""
    theirs = load(checkout, "scripts.calibrate")
    theirs.torch = types.SimpleNamespace(**vars(torch) | {"bfloat16": torch.float32})
    theirs.calibrate(
        str(HERE / "models" / model), str(CALIBRATION_TEXT), str(stats), CALIBRATION_TOKENS, "cpu", "eager"
    )
    heads = list(torch.load(stats)["stats"].values())

    def joined(first: str, second: str) -> torch.Tensor:
        return torch.stack([torch.cat([head[first], head[second]]) for head in heads]).unflatten(0, (3, -1))

    tensors = {
        "query_means": joined("q_mean_real", "q_mean_imag"),
        "query_magnitudes": joined("q_abs_mean", "q_abs_mean"),
    }
    save_file(tensors, HERE / f"assets/triattention-{model}.safetensors")


def load_rkv(checkout: Path):
    package = sys.modules.setdefault("rkv.compression", types.ModuleType("compression"))
    helpers = load(checkout, "rkv.utils")
    package.cal_similarity, package.compute_attention_scores = helpers.cal_similarity, helpers.compute_attention_scores
    return load(checkout, "rkv.compression.r1_kv").R1KV(KEPT, mix_lambda=0.1)


def load_triattention(checkout: Path, model: str, stats: Path):
    calibrate(checkout, model, stats)
    theirs = load(checkout, "triattention.methods.triattention")
    place = (stats, HERE / "models" / model, torch.device("cpu"), torch.float32)
    return theirs.TriAttention(
        theirs.TriAttentionConfig(*place, KEPT, normalize_scores=True, per_layer_perhead_pruning=True)
    )


def cases_of(model: str, ratio: float, rkv, triattention, h2o) -> list[Case]:
    every = f"compression_interval={INTERVAL}, target_size={KEPT}"
    path = f'path="assets/triattention-{model}.safetensors"'
    papers = {
        f"rkv(budget={KEPT})": RKV(rkv, decodes=False),
        f"decoding(rkv, {every})": RKV(rkv, decodes=True),
        f"triattention({path}, budget={KEPT})": TriAttention(triattention, decodes=False),
        f"decoding(triattention({path}), {every})": TriAttention(triattention, decodes=True),
        f"prefill_decoding(h2o(budget={KEPT}), decoding(h2o, compression_interval=1, target_size={KEPT}))": H2O(h2o),
    }
    package = {
        "entropy_gated_chunkkv(snapkv(window_size=20))": kv.EntropyGatedChunkKVPress(kv.SnapKVPress(ratio, 20)),
        "entropy_gated_chunkkv(keydiff, chunk_length=7, low_entropy_chunk_length=2)": kv.EntropyGatedChunkKVPress(
            kv.KeyDiffPress(ratio), 7, 2
        ),
        "kvzip(chunk_size=150)": kv.KVzipPress(ratio, chunk_size=150),
    }
    return [Case("papers", model, spec, press, new_tokens=40) for spec, press in papers.items()] + [
        Case("papers", model, spec, press, ratio) for spec, press in package.items()
    ]


@torch.no_grad()
def main() -> None:
    rkv, triattention, h2o = map(Path, sys.argv[1:])
    AttentionInterface.register("exact", make_cases.exact_attention)
    torch.topk = torch.Tensor.topk = make_cases.ordered_topk
    torch.manual_seed(0)
    rng = random.Random(0)
    with open(HERE / "cases_from_papers.jsonl", "w") as file, tempfile.TemporaryDirectory() as scratch:
        for model, ratio in (("qwen3", 0.5), ("llama", 0.75)):
            theirs = (
                load_rkv(rkv),
                load_triattention(triattention, model, Path(scratch, "stats.pt")),
                load_class(h2o / "h2o_hf/utils_real_drop/modify_llama.py", "H2OKVCache_LayerWise"),
            )
            for case in cases_of(model, ratio, *theirs):
                result = stable_result(HERE / "models" / model, case, rng)
                print(json.dumps(result, separators=(",", ":")), file=file, flush=True)


if __name__ == "__main__":
    main()
