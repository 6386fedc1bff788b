"""Record the presses that make_cases.py leaves out: those with learned assets, and those that draw random numbers.

usage: make_cases_with_assets.py      needs: what make_cases.py needs, peft, and a kvpress that has RestoreKVPress

The assets are synthetic. They are written in their published formats and pass through tools/convert_assets.py.
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import kvpress as kv
import make_cases
import numpy as np
import peft
import torch
from kvpress.presses import duo_attention_press, fastkvzip_press
from make_cases import Case, Run, encode, stable_result, write_context
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedTokenizerFast

HERE = Path(__file__).parent
ASSETS, MODEL = HERE / "assets", HERE / "models/qwen3"
LAYERS, HEADS, KV_HEADS, DIM, HIDDEN, RUNS = 3, 4, 2, 64, 96, 60


def load_model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="exact")


def write_assets(scratch):
    sys.path.insert(0, str(HERE.parents[1] / "tools"))
    from convert_assets import convert

    save_file({"q_filters": torch.randn(LAYERS, KV_HEADS, DIM)}, ASSETS / "qfilter.safetensors")
    spread = torch.randn(LAYERS, HEADS, DIM, DIM) / 12
    statistics = {"query_mean": torch.randn(LAYERS, HEADS, DIM), "query_cov": (spread @ spread.mT).bfloat16()}
    save_file(statistics, ASSETS / "query_statistics.safetensors")

    gates = [fastkvzip_press.FastKVzipGate(i, HIDDEN, KV_HEADS, 2, torch.float32, 8, 4) for i in range(LAYERS)]
    for weight in (weight for gate in gates for weight in gate.parameters()):
        weight.add_(torch.randn_like(weight) / 4)
    torch.save({"module": [gate.state_dict() for gate in gates]}, scratch / "gates.pt")
    convert("fastkvzip", scratch / "gates.pt", ASSETS / "fastkvzip.safetensors")

    ratios, tilt = np.arange(1, 100)[:, None, None] / 100, np.array([[0.313, -0.11], [-0.41, 0.237], [0.05, -0.08]])
    np.save(scratch / "curves.npy", ratios + tilt * np.minimum(ratios, 1 - ratios))
    convert("lukv", scratch / "curves.npy", ASSETS / "lukv.safetensors")

    np.savetxt(scratch / "full_attention_heads.tsv", torch.rand(LAYERS, KV_HEADS), delimiter="\t")
    (scratch / "config.json").write_text('{"sink_size": 4, "recent_size": 24}')
    convert("duo_attention", scratch, ASSETS / "duo_attention.safetensors")

    lora = peft.LoraConfig(r=2, lora_alpha=3, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(load_model(), lora).save_pretrained(scratch / "adapter")
    (ASSETS / "restorekv").mkdir(exist_ok=True)
    save_file(load_file(scratch / "adapter/adapter_model.safetensors"), ASSETS / "restorekv/adapter_model.safetensors")
    config = json.loads((scratch / "adapter/adapter_config.json").read_text())
    config = {key: config[key] for key in ("peft_type", "r", "lora_alpha")} | {
        "target_modules": sorted(config["target_modules"])
    }
    (ASSETS / "restorekv/adapter_config.json").write_text(json.dumps(config) + "\n")
    save_file({"restore_embeddings": torch.randn(8, HIDDEN)}, ASSETS / "restorekv/restore_embeddings.safetensors")
    return gates


class Restore(kv.RestoreKVPress):
    def post_init_from_model(self, model):
        self.restore_embeddings = load_file(ASSETS / "restorekv/restore_embeddings.safetensors")["restore_embeddings"]
        if not getattr(model, "peft_config", None):
            model.load_adapter(str(ASSETS / "restorekv"), adapter_name=self.adapter_name)
        model.disable_adapters()


class OwnRun(Run):
    """Adds the presses that act after the context, or on the question."""

    def hook(self, module, args, kwargs, output):
        active = self.press
        acts_at = self.next_position - kwargs["hidden_states"].shape[1]
        if isinstance(active, (kv.FastKVzipPress, kv.KVComposePress)) or (
            isinstance(active, kv.FinchPress) and acts_at > 0
        ):
            self.press = None
        super().hook(module, args, kwargs, output)
        self.press = active

    def feed(self, ids):
        is_context = self.next_position == 0
        if is_context and isinstance(self.press, kv.FastKVzipPress):
            with self.press(self.model):
                return super().feed(ids)
        if is_context and isinstance(self.press, kv.KVComposePress):
            for module in self.modules:
                module.wants_weights = True
            # As the package's pipeline calls it: without positions, which its second reading would reuse.
            hooks = [module.register_forward_hook(self.hook, with_kwargs=True) for module in self.modules]
            eager = "transformers.models.qwen3.modeling_qwen3.eager_attention_forward"
            with patch(eager, make_cases.exact_attention), self.press(self.model):
                self.model.model(input_ids=torch.tensor([ids]), past_key_values=self.cache)
            for hook in hooks:
                hook.remove()
            self.written, self.next_position = [written[:1] for written in self.written], len(ids)
            return None
        if self.next_position == 400 and isinstance(self.press, Restore):
            self.next_position += self.press.num_restore_tokens
        return super().feed(ids)


def finch_case(tokenizer, rng, spec, press):
    """The package reads context and question in one pass; kvpress acts when the question comes."""
    context, question = write_context(tokenizer, Case("", "", spec), rng), "\nWhich word follows the harbour"
    context_ids, closing = encode(tokenizer, context, "")
    question_ids = encode(tokenizer, context, question)[1][: -len(closing)]
    press.window_size = len(question_ids)
    run = OwnRun(load_model(), Case("", "qwen3", spec, press, positions_known=not press.rerotate_keys))
    run.feed(context_ids + question_ids)
    run.next_position = run.cache.get_seq_length() if press.rerotate_keys else run.next_position
    tokens, logprobs = [], []
    for _ in range(6):
        best = run.feed(tokens[-1:] or closing).max(0)
        tokens.append(int(best.indices))
        logprobs.append(round(float(best.values), 5))
    return dict(
        group="assets",
        model="qwen3",
        press=spec,
        compression_ratio=0.5,
        context=context,
        question=question,
        text=tokenizer.decode(tokens, skip_special_tokens=True),
        context_tokens=400,
        kept=[None] * LAYERS,
        token_ids=tokens,
        logprobs=logprobs,
        kept_at_end=run.kept(),
    )


def exact_cases(gates):
    qfilter, stats, lukv = (
        kv.QFilterPress(0.5),
        kv.ExpectedAttentionStatsPress(0.5),
        kv.LUKVPress(compression_ratio=0.5),
    )
    qfilter.q_filters = load_file(ASSETS / "qfilter.safetensors")["q_filters"]
    statistics = load_file(ASSETS / "query_statistics.safetensors")
    stats.mu, stats.cov = statistics["query_mean"], statistics["query_cov"].float()
    lukv._budget_curves = load_file(ASSETS / "lukv.safetensors")["budget_curves"].numpy()
    duo, fast, fast_by_layer = kv.DuoAttentionPress(0.5), kv.FastKVzipPress(0.5), kv.FastKVzipPress(0.5, True)
    pattern = load_file(ASSETS / "duo_attention.safetensors")["head_scores"].numpy()
    with patch.object(duo_attention_press.DuoAttentionPress, "load_attention_pattern", lambda *_: (4, 24, pattern)):
        duo.post_init_from_model(load_model())
    fast.gates = fast_by_layer.gates = gates
    presses = {
        'qfilter(path="assets/qfilter.safetensors")': qfilter,
        'expected_attention_stats(stats_folder="assets/query_statistics.safetensors")': stats,
        'lukv(path="assets/lukv.safetensors")': lukv,
        'duo_attention(path="assets/duo_attention.safetensors")': duo,
        'fastkvzip(path="assets/fastkvzip.safetensors")': fast,
        'fastkvzip(path="assets/fastkvzip.safetensors", layerwise=true)': fast_by_layer,
        "kvcompose": kv.KVComposePress(compression_ratio=0.5),
        'kvcompose(agg_task="mean", agg_group="max", agg_head="max")': kv.KVComposePress(
            True, 0.5, "mean", "max", "max"
        ),
        'cur(leverage_type="kv_avg", local_window_size=7)': kv.CURPress(
            0.5, leverage_type="kv_avg", local_window_size=7
        ),
        "merging(keydiff, merge_fraction=0.5)": kv.MergingPress(kv.KeyDiffPress(0.5), merge_fraction=0.5),
    }
    return [Case("assets", "qwen3", spec, press, 0.5) for spec, press in presses.items()] + [
        Case(
            "assets",
            "qwen3",
            "simlayerkv(lazy_threshold=0.25, n_recent=100, n_last=4)",
            kv.SimLayerKVPress(0.25, 4, 100),
        ),
        Case("assets", "qwen3", 'restorekv(path="assets/restorekv")', Restore(0.5), 0.5, positions_known=False),
    ]


def distribution(tokenizer, rng, spec, press):
    """How often the last head keeps each token; for a decoding press, the mean of the last log-probability."""
    decoding = isinstance(press, kv.DecodingPress)
    case = Case("", "qwen3", spec, press, new_tokens=13 if decoding else 1)
    model, context, question = load_model(), write_context(tokenizer, case, rng), "\nWhich word?"
    runs = [OwnRun(model, case).result(*encode(tokenizer, context, question)) for _ in range(RUNS)]
    samples = torch.tensor(
        [
            run["logprobs"][-1:] if decoding else [float(token in run["kept"][-1][-1]) for token in range(400)]
            for run in runs
        ]
    )
    return dict(
        press=spec,
        compression_ratio=None if decoding else 0.5,
        context=context,
        question=question,
        runs=RUNS,
        token_ids=runs[0]["token_ids"],
        mean=[round(mean, 4) for mean in samples.mean(0).tolist()],
        variance=float(samples.var(0).mean()),
    )


def write_lines(name, lines):
    (HERE / name).write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))


@torch.no_grad()
def main():
    torch.manual_seed(0)
    rng, tokenizer = random.Random(0), PreTrainedTokenizerFast.from_pretrained(MODEL)
    AttentionInterface.register("exact", make_cases.exact_attention)
    torch.topk = torch.Tensor.topk = make_cases.ordered_topk
    make_cases.Run = OwnRun
    with tempfile.TemporaryDirectory() as scratch:
        gates = write_assets(Path(scratch))
    finch = {
        "finch": kv.FinchPress(0.5),
        "finch(normalize_scores=false, rerotate_keys=false)": kv.FinchPress(0.5, None, False, False),
    }
    write_lines(
        "cases_with_assets.jsonl",
        [stable_result(MODEL, case, rng) for case in exact_cases(gates)]
        + [finch_case(tokenizer, rng, *entry) for entry in finch.items()],
    )
    random_presses = {
        "random": kv.RandomPress(0.5),
        "leverage_score": kv.LeverageScorePress(0.5),
        "compactor(chunk_size=97)": kv.CompactorPress(0.5, chunk_size=97),
        "cur(use_random_leverage=true)": kv.CURPress(0.5, use_random_leverage=True),
        "cam(knorm, compression_interval=12, target_size=96, merge_budget=2)": kv.CAMPress(
            kv.KnormPress(), 12, 96, merge_budget=2
        ),
    }
    write_lines("distributions.jsonl", [distribution(tokenizer, rng, *entry) for entry in random_presses.items()])


if __name__ == "__main__":
    main()
