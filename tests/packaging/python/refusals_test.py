"""What Cache cannot serve is refused by name."""

from types import SimpleNamespace

import libkvpress as kv
import pytest
import torch
import transformers
from samples import assert_close, checkpoint, generate, logits, random_ids, random_model

pytestmark = pytest.mark.transformers
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}


@pytest.mark.parametrize(
    ("family", "settings", "feature"),
    [
        ("gemma2", {}, "soft-capped"),
        ("gpt_oss", EXPERTS, "sink logits"),
        ("deepseek_v3", {"first_k_dense_replace": 4, "num_key_value_heads": 4}, "MLA"),
        ("llama", {"num_kv_shared_layers": 2}, "share another layer's cache"),
        ("llama4_text", EXPERTS | {"attention_chunk_size": 8, "intermediate_size_mlp": 32}, "chunked attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "causal"),
        ("bloom", {}, "position_ids"),
        ("gptj", {"rotary_dim": 8}, "(attention interface|rotary embedding)"),
    ],
)
def test_models(family, settings, feature):
    model = random_model(family, **settings)
    attention = model.config._attn_implementation
    with pytest.raises(kv.InputError, match=f"{type(model).__name__}.*{feature}"):
        kv.Cache(model)
    assert model.config._attn_implementation == attention


@pytest.mark.parametrize("layer", [1, 3])
def test_a_layer_that_attends_by_itself(layer):
    model = random_model()

    def attend_to_nothing(hidden_states, **inputs):
        inputs.get("cache", inputs.get("past_key_values")).update(*torch.zeros(2, 1, 1, 1, 1), layer)
        return hidden_states, None

    model.model.layers[layer].self_attn.forward = attend_to_nothing
    with pytest.raises(kv.InputError, match="uses the cache, but not"):
        logits(model, random_ids(9), kv.Cache(model))


def test_dropout_and_what_is_no_model():
    with pytest.raises(kv.InputError, match="dropout"):
        kv.Cache(random_model(attention_dropout=0.1).train())
    with pytest.raises(kv.InputError, match="needs a transformers model, but got str"):
        kv.Cache("llama")


@pytest.mark.parametrize(
    ("settings", "feature"),
    [
        ({"prompt_lookup_num_tokens": 3}, "prompt lookup"),
        ({"assistant_model": random_model(num_hidden_layers=1)}, "assisted generation"),
        ({"prefill_chunk_size": 8}, "prefill_chunk_size"),
        ({"use_cache": False}, "use_cache"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
    ],
)
def test_ways_of_generating(settings, feature):
    model = random_model()
    cache = kv.Cache(model)
    with pytest.raises(kv.InputError, match=feature):
        generate(model, random_ids(20), cache, **settings)
    assert cache.stats().tokens == 0


def test_what_the_model_is_set_to_do():
    model = random_model()
    model.set_attn_implementation("eager")
    model.config.output_attentions = True
    with pytest.raises(kv.InputError, match="output_attentions"):
        logits(model, random_ids(9), kv.Cache(model))
    adapted = torch.nn.Sequential(random_model())
    adapted.active_peft_config = SimpleNamespace(peft_type="PREFIX_TUNING")
    with pytest.raises(kv.InputError, match="prefix tuning"):
        kv.Cache(adapted)


def test_long_rope_past_its_switch():
    model, _ = checkpoint("phi3")
    with pytest.raises(kv.InputError, match="LongRoPE only up to 1024"):
        generate(model, random_ids(1100), kv.Cache(model))
    with pytest.raises(kv.InputError, match="LongRoPE only up to 1024"):
        logits(model, random_ids(1100), kv.Cache(model))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model, ids, cache: generate(model, ids[:, 20:], cache), "takes all ids so far"),
        (lambda model, ids, cache: generate(model, ids[:, 5:20], cache), "takes all ids so far"),
        (lambda model, ids, cache: generate(model, ids[:, :20], cache), "takes all ids so far"),
        (lambda model, ids, cache: logits(model, ids, cache, position_ids=torch.arange(30)[None]), "position_ids"),
        (
            lambda model, ids, cache: logits(model, ids, cache, attention_mask=torch.ones(1, 1, 30, 50)),
            "attention_mask",
        ),
        (lambda model, ids, cache: logits(model, ids, cache, attention_mask=torch.arange(50)[None] > 3), "padding"),
        (lambda model, ids, cache: logits(random_model(), ids, cache), "made for"),
        (lambda model, ids, cache: cache.crop(-2), "cropped"),
        (lambda model, ids, cache: list(cache), "no tensors"),
        (lambda model, ids, cache: [layer.keys for layer in cache.layers], "no tensors"),
        (lambda model, ids, cache: generate(model, ids.flip(1), cache), "do not start with the 20"),
        (lambda model, ids, cache: generate(model, ids, cache, attention_mask=ids != ids[0, -1]), "on the left"),
        (lambda model, ids, cache: cache.prefill("text"), "tensor of token ids"),
        (lambda model, ids, cache: kv.Cache(model, seed=-1), "seed must be"),
    ],
)
def test_a_misuse_costs_nothing(misuse, message):
    model, ids = random_model(), random_ids(30)
    cache = kv.Cache(model).prefill(ids[:, :20])
    with pytest.raises(kv.InputError, match=message):
        misuse(model, ids, cache)
    assert_close(logits(model, ids[:, 20:], cache), logits(model, ids)[:, 20:])


def test_a_press_that_rereads_needs_ids():
    model, _ = checkpoint()
    with pytest.raises(kv.InputError, match="not inputs_embeds"):
        logits(
            model, None, kv.Cache(model, "kvzip(budget=4)"), inputs_embeds=torch.randn(1, 9, model.config.hidden_size)
        )


def test_a_press_takes_over_no_cache_that_it_cannot_fill():
    model, ids = random_model(), random_ids(20)
    used = transformers.DynamicCache()
    logits(model, ids, used)
    for cache in (used, transformers.StaticCache(model.config, max_cache_len=40)):
        with kv.KnormPress(0.5)(model), pytest.raises(kv.InputError, match="empty DynamicCache"):
            logits(model, ids, cache)
    with kv.KnormPress(0.5)(model), pytest.raises(kv.InputError, match="keeps its own press"):
        logits(model, ids, kv.Cache(model, "tova(budget=4)"))
