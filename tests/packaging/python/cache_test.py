"""Cache inside transformers, against the stock model."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import libkvpress as kv
import pytest
import torch
import transformers
from libkvpress._transformers.further_passes import FurtherPasses
from samples import (
    FAMILIES,
    PASSAGE,
    SHAPE,
    assert_close,
    checkpoint,
    each_family,
    generate,
    logits,
    pipeline,
    random_ids,
    random_model,
)

pytestmark = pytest.mark.transformers
without_tokenizer = pytest.mark.filterwarnings("ignore:without a `tokenizer`")
with_full_layers = pytest.mark.parametrize("family", [family for family in FAMILIES if family != "mistral"])
ADAKV = "adakv(snapkv(window_size=8), compression_ratio=0.5)"


def masked_logits(model, ids, kept, context_tokens):
    """The reference: one stock pass in which later tokens see only those of the context that their head has kept."""
    layers = iter(kept)
    position = torch.arange(ids.shape[1])

    def attend(module, queries, keys, values, mask, scaling=None, sliding_window=None, **options):
        visible = (position[:, None] >= position) & (position[:, None] - position < (sliding_window or len(position)))
        stays = torch.stack([torch.isin(position, torch.tensor(head)) for head in next(layers)])
        visible = visible & (stays[:, None] | (position >= context_tokens) | (position[:, None] < context_tokens))
        visible = visible.repeat_interleave(queries.shape[1] // keys.shape[1], 0)
        output = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=scaling, enable_gqa=True
        )
        return output.transpose(1, 2), None

    transformers.AttentionInterface.register("masked_by_head", attend)
    reference = copy.deepcopy(model)
    reference.config._attn_implementation = "masked_by_head"
    return logits(reference, ids)[:, context_tokens:]


@each_family
def test_without_a_press_it_gives_the_models_own_tokens(family):
    model, ids = random_model(family), random_ids(70)
    assert generate(model, ids, kv.Cache(model), 20).equal(generate(model, ids, tokens=20))
    cache = kv.Cache(model)
    in_parts = [logits(model, part, cache) for part in ids.split([40, 1, 20, 1, 1, 7], dim=1)]
    assert_close(torch.cat(in_parts, 1), logits(model, ids))


@without_tokenizer
@with_full_layers
@pytest.mark.parametrize("press", [ADAKV, "kvzip(compression_ratio=0.5)", "critical_kv(knorm, compression_ratio=0.5)"])
def test_eviction_equals_a_mask_on_the_stock_model(family, press):
    model, ids = random_model(family), random_ids(210)
    cache = kv.Cache(model, press).prefill(ids[:, :200])
    assert 0.49 < cache.stats().compression_ratio < 0.75
    expected = masked_logits(model, ids, cache.kept(), 200)
    assert_close(logits(model, ids[:, 200:], cache), expected)
    assert not torch.allclose(expected, logits(model, ids)[:, 200:], atol=1e-2)


@with_full_layers
def test_eviction_by_head_frees_memory(family):
    model = random_model(family)
    cache = kv.Cache(model, kv.AdaKVPress(kv.SnapKVPress(0.75)))
    generate(model, random_ids(1500), cache, 3)
    stats = cache.stats()
    assert stats.tokens == cache.get_seq_length() == 1502
    assert len({len(head) for head in cache.kept()[-1]}) > 1
    assert stats.bytes < 0.31 * stats.uncompressed_bytes


@without_tokenizer
@with_full_layers
def test_auto_measures_a_loss_on_the_models_logits_and_leaves_no_trace_of_its_trials(family):
    model, ids = random_model(family, head_dim=32, hidden_size=128, initializer_range=0.05), random_ids(405)
    cache = kv.Cache(model, "auto(shrink=2)").prefill(ids[:, :400])
    (choice,) = cache.choices()
    assert choice.shrink >= 2 and choice.expected_kl < 0.02
    got, whole = logits(model, ids[:, 400:], cache).log_softmax(-1), logits(model, ids)[:, 400:].log_softmax(-1)
    assert (whole.exp() * (whole - got)).sum(-1).mean() < 0.02


@pytest.mark.parametrize("press", ["attention_matching(compression_ratio=0.5)", "auto(shrink=4)"])
def test_batched_trials_give_what_our_decoder_gives(press):
    model, _ = checkpoint()
    context = pipeline().compress(PASSAGE, press)
    cache = kv.Cache(model, press).prefill(torch.tensor([pipeline().context_tokens(PASSAGE)]))
    assert cache.kept() == context.kept()
    assert [own.expected_kl for own in cache.choices()] == pytest.approx(
        [own.expected_kl for own in context.choices()], rel=0.05
    )


@without_tokenizer
def test_each_trial_on_a_hybrid_starts_from_the_contexts_state(monkeypatch):
    model, ids = random_model("qwen3_5_text"), random_ids(200)
    seen, lengths, run_pass = [], [], FurtherPasses.__call__

    def note_branches(passes, step, request):
        lengths.extend(count for _, count in request["branches"])
        return run_pass(passes, step, request)

    monkeypatch.setattr(FurtherPasses, "__call__", note_branches)
    mixer = model.model.layers[0].linear_attn
    cache = kv.Cache(model, "attention_matching(knorm, compression_ratio=0.5)")
    tokens = model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0]))
    outputs = mixer.register_forward_hook(lambda module, inputs, output: seen.append(output))
    cache.prefill(ids)
    tokens.remove()
    probes, together = seen[2:4]
    assert len(lengths) > 1 and sum(lengths) == probes.shape[1]
    start = 0
    for length in lengths:
        model(torch.cat([ids, probes[:, start : start + length]], 1))
        assert_close(together[:, start : start + length], seen[-1][:, 200:])
        start += length
    outputs.remove()


@each_family
@pytest.mark.parametrize("press", [None, ADAKV, "decoding(keydiff, compression_interval=3, target_size=12)"])
def test_each_row_of_a_padded_batch_equals_its_run_alone(family, press):
    model, rows = random_model(family), [random_ids(length, seed=length) for length in (30, 70, 45)]
    ids = torch.cat([torch.nn.functional.pad(row, (70 - row.shape[1], 0)) for row in rows])
    cache = kv.Cache(model, press)
    together = generate(model, ids, cache, attention_mask=(ids != 0).long())
    for index, row in enumerate(rows):
        alone = kv.Cache(model, press)
        assert together[index].equal(generate(model, row, alone)[0])
        assert cache.kept(index) == alone.kept()


def test_a_forward_pass_keeps_the_shapes_of_a_padded_batch():
    model, ids = random_model("mixtral"), random_ids(20, rows=2)
    mask = torch.tensor([[1] * 20, [1] * 12 + [0] * 8])
    cache = kv.Cache(model)
    with torch.no_grad():
        ours = model(ids, mask, past_key_values=cache, output_hidden_states=True, output_router_logits=True)
        stock = model(ids, mask, output_hidden_states=True, output_router_logits=True)
    assert ours.past_key_values is cache
    assert_close(ours.aux_loss, stock.aux_loss)
    for own, other in zip([ours.logits, *ours.hidden_states], [stock.logits, *stock.hidden_states], strict=True):
        assert_close(own[mask.bool()], other[mask.bool()])


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}])
@pytest.mark.parametrize("prefilled", [0, 30])
def test_beams_and_samples_are_the_models_own(family, settings, prefilled):
    model, ids = random_model(family), random_ids(40)
    cache = kv.Cache(model).prefill(ids[:, :prefilled]) if prefilled else kv.Cache(model)
    results = []
    for own in (cache, None):
        torch.manual_seed(1)
        results.append(generate(model, ids, own, **settings))
    assert results[0].equal(results[1])


@each_family
def test_forks_share_the_context_and_nothing_else(family):
    model, ids = random_model(family), random_ids(90)
    context = kv.Cache(model, ADAKV).prefill(ids[:, :80])
    first = generate(model, ids, context.fork())
    generate(model, torch.cat([ids[:, :80], random_ids(10, seed=1)], 1), context.fork())
    assert generate(model, ids, copy.deepcopy(context)).equal(first)
    assert context.get_seq_length() == 80 and context.fork().stats().shared_bytes > 0


def test_further_parts_are_compressed_or_protected_as_in_our_decoder():
    model, tokenizer = checkpoint()
    parts = [kv.Document(PASSAGE[:200]), kv.Document(PASSAGE[200:300], protect=True), kv.Document(PASSAGE[300:])]
    context = pipeline().compress(parts, ADAKV)
    cache = kv.Cache(model, ADAKV).prefill(torch.tensor([pipeline().context_tokens(parts[0].text)]))
    for part in parts[1:]:
        cache.prefill(
            tokenizer(part.text, return_tensors="pt", add_special_tokens=False).input_ids, protect=part.protect
        )
    assert cache.kept() == context.kept()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text", "cohere"])
def test_presses_undo_the_models_own_rope(family):
    """In the first layer with attention, one token has the same key everywhere, but for its rotation."""
    spreads = []

    class Spread(kv.ScorerPress):
        def score(self, view):
            spreads.append([keys.std(1).mean() for keys in (view.keys_before_rope(), view.keys())])
            return view.key_norms()

    types = {
        "gemma3_text": ["full_attention", "sliding_attention"],
        "qwen3_5_text": ["full_attention", "linear_attention"],
    }
    model = random_model(family, **{"layer_types": types[family] * 2} if family in types else {})
    kv.Cache(model, Spread(0.5)).prefill(torch.full((1, 60), 7))
    assert spreads[0][0] < 1e-4 < 0.05 < spreads[0][1]


def test_a_model_that_also_sees_images_works_on_text():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=random_model("gemma3_text").config.to_dict(),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model, ids = transformers.Gemma3ForConditionalGeneration(config).eval(), random_ids(50)
    text = {"token_type_ids": torch.zeros_like(ids), "eos_token_id": SHAPE["vocab_size"]}
    assert generate(model, ids, kv.Cache(model), **text).equal(generate(model, ids, **text))
    with pytest.raises(kv.InputError, match="pixel_values"):
        logits(model, ids, kv.Cache(model), pixel_values=torch.zeros(1, 3, 28, 28))


@pytest.mark.parametrize(("dtype", "cache_dtype", "share"), [(torch.bfloat16, None, 1.1), (torch.float32, "int8", 0.5)])
def test_other_types(dtype, cache_dtype, share):
    model, ids = random_model(head_dim=64, initializer_range=0.05).to(dtype), random_ids(1000)
    cache = kv.Cache(model, cache_dtype=cache_dtype).prefill(ids[:, :-4])
    assert cache.stats().uncompressed_bytes == 996 * 4 * 2 * 2 * 64 * dtype.itemsize
    assert cache.stats().bytes < share * cache.stats().uncompressed_bytes
    torch.testing.assert_close(logits(model, ids[:, -4:], cache), logits(model, ids)[:, -4:], atol=0.05, rtol=0)


def test_an_output_projection_is_read_through_whatever_wraps_it():
    model, ids, press = random_model(attention_bias=True), random_ids(80), "critical_kv(knorm, compression_ratio=0.5)"
    expected = kv.Cache(model, press).prefill(ids).kept()
    for layer in model.model.layers:
        layer.self_attn.o_proj = torch.nn.Sequential(layer.self_attn.o_proj)
    cache = kv.Cache(model, press).prefill(ids)
    assert cache.kept() == expected
    rows = []
    model.model.layers[0].self_attn.o_proj.register_forward_hook(
        lambda module, inputs, output: rows.append(len(output))
    )
    logits(model, ids[:, :1], cache)
    assert rows == [1]  # Not again for a token on which the press does not act


def test_a_model_whose_layers_get_copies_of_their_inputs():
    """As when it is spread over devices."""
    model, ids = random_model("gemma3_text"), random_ids(60)

    def copies(module, args, kwargs):
        return args, {name: own.clone() if isinstance(own, torch.Tensor) else own for name, own in kwargs.items()}

    for layer in model.model.layers:
        layer.register_forward_pre_hook(copies, with_kwargs=True)
    assert_close(logits(model, ids, kv.Cache(model)), logits(model, ids))


def test_it_goes_on_across_grad_modes_but_gives_no_gradients():
    model, ids = random_model(), random_ids(30)
    with torch.inference_mode():
        cache = kv.Cache(model).prefill(ids[:, :20])
        model(ids[:, 20:25], past_key_values=cache)
    output = model(ids[:, 25:], past_key_values=cache).logits
    assert_close(output, logits(model, ids)[:, 25:])
    with pytest.raises(kv.InputError, match="no gradients"):
        output.sum().backward()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_threads_with_and_without_a_cache_share_a_model(attention):
    model, ids = random_model("gemma3_text"), random_ids(60)
    model.set_attn_implementation(attention)

    def answer(press):
        return generate(model, ids, kv.Cache(model, press) if press else None, 12).tolist()

    presses = [None, ADAKV, "knorm(budget=5)"]
    expected = list(map(answer, presses))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, presses * 5)) == expected * 5
    assert model.config._attn_implementation == attention


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_the_model_is_left_as_it_was(error):
    class Broken(kv.ScorerPress):
        def score(self, module, hidden_states, keys, values, attentions, kwargs):
            raise error

    model, ids = random_model("qwen3_5_text"), random_ids(30)
    expected, attributes = logits(model, ids), [set(vars(module)) for module in model.modules()]
    cache = kv.Cache(model, Broken(0.5))
    with pytest.raises(error):
        logits(model, ids, cache)
    with pytest.raises(kv.InputError, match="failed"):
        logits(model, ids, cache)
    assert model.config._attn_implementation == "sdpa"
    for same in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert logits(same, ids).equal(expected)
        assert_close(logits(same, ids, kv.Cache(same)), expected)
    del cache
    gc.collect()
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_a_model_that_holds_its_cache_is_freed():
    model = random_model()
    model.own_cache = kv.Cache(model, ADAKV)
    decoder = weakref.ref(model.model)
    del model
    gc.collect()
    assert decoder() is None


def test_a_compiled_model_runs_with_and_without_a_cache():
    model, ids = random_model(num_hidden_layers=1), random_ids(30)
    cache = kv.Cache(model, "knorm(budget=5)")
    assert_close(
        logits(torch.compile(model, backend="eager", fullgraph=True), ids, use_cache=False), logits(model, ids)
    )
    assert_close(logits(torch.compile(model, backend="eager"), ids, cache), logits(model, ids))
    assert cache.stats().entries == 2 * 5


@each_family
def test_generate_goes_on_from_its_own_output(family):
    model, ids = random_model(family), random_ids(30, rows=2)
    cache = kv.Cache(model)
    for turn in range(3):
        reply = generate(model, ids, cache, 4, attention_mask=torch.ones_like(ids))
        assert reply.equal(generate(model, ids, tokens=4, attention_mask=torch.ones_like(ids)))
        ids = torch.cat([ids, reply, random_ids(5, rows=2, seed=turn)], 1)
    if transformers.__version__.startswith("5.2."):
        return  # It cannot take the new ids alone.
    for_all = {"attention_mask": torch.ones_like(ids)}
    assert generate(model, ids[:, -6:], cache, **for_all).equal(generate(model, ids, **for_all))


def test_an_idle_press_warns_once():
    model, ids = random_model(), random_ids(30)
    for press, message in [("knorm", "no compression ratio"), ("finch(compression_ratio=0.5)", "acts on a question")]:
        with pytest.warns(kv.PressWarning, match=message) as caught:
            generate(model, ids, kv.Cache(model, press))
        assert [own.filename.rpartition("/")[2] for own in caught if own.category is kv.PressWarning] == ["samples.py"]
