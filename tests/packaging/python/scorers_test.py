"""Scorers written in Python, in our form and in NVIDIA's."""

import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import libkvpress as kv
import pytest
import torch
from libkvpress.utils import compute_n_kept, get_prerope_key_states, get_prerope_query_states
from samples import CONFORMANCE, PASSAGE, checkpoint, generate, pipeline, random_ids, random_model


class LowNorm(kv.ScorerPress):
    def score(self, view):
        return -view.keys().norm(dim=-1)


@dataclass
class NvidiaLowNorm(kv.ScorerPress):
    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        assert keys.shape[1] == module.config.num_key_value_heads and keys.shape[3] == module.head_dim
        return -keys.norm(dim=-1)


@dataclass
class Window(kv.ScorerPress):
    size: int = 16

    def needs(self):
        return kv.Needs(queries=self.size)

    def pins(self, extent):
        return kv.Pins(recent=extent.queries)

    def score(self, view):
        return view.attention().sum(2).mean(1)


class HeavyHitters(kv.ScorerPress):
    def needs(self):
        return kv.Needs(tally=True)

    def update(self, view):
        return view.tally() + view.received_attention().mean(1)

    def score(self, view):
        return view.tally()


WRAPPERS = {
    "alone": lambda scorer: scorer(0.5),
    "budget": lambda scorer: scorer(budget=40),
    "adakv": lambda scorer: kv.AdaKVPress(scorer(0.5)),
    "decoding": lambda scorer: kv.DecodingPress(scorer(), 4, 50),
    "decoding_adakv": lambda scorer: kv.DecodingPress(kv.AdaKVPress(scorer()), 4, 50),
    "chunk": lambda scorer: kv.ChunkPress(scorer(0.5), 64),
    "dms": lambda scorer: kv.DMSPress(scorer(), threshold=-5.7, sliding_window_size=4, decoding=True),
}
TWINS = {
    LowNorm: kv.KnormPress,
    NvidiaLowNorm: kv.KnormPress,
    Window: lambda *ratio, **budget: kv.SnapKVPress(*ratio, **budget, window_size=16, kernel_size=1),
    HeavyHitters: lambda *ratio, **budget: kv.H2OPress(*ratio, **budget, recent_ratio=0),
}
PAIRINGS = [(scorer, name) for scorer in TWINS for name in WRAPPERS if name != "dms" or "Norm" in scorer.__name__]
each_pairing = pytest.mark.parametrize(("scorer", "wrapper"), PAIRINGS)


def run(press):
    answer = pipeline().answer(pipeline().compress(PASSAGE, press), "Why?", max_new_tokens=10, ignore_stop_tokens=True)
    assert answer.stats().compression_ratio > 0.1
    return answer.tokens, answer.kept()


def passage_ids():
    return torch.tensor([pipeline().context_tokens(PASSAGE)])


def kept_in_transformers(press, model=None, ids=None):
    return kv.Cache(model or checkpoint()[0], press).prefill(passage_ids() if ids is None else ids).kept()


@each_pairing
def test_it_equals_its_built_in_twin_under_each_wrapper(scorer, wrapper):
    assert run(WRAPPERS[wrapper](scorer)) == run(WRAPPERS[wrapper](TWINS[scorer]))


@pytest.mark.transformers
@each_pairing
def test_likewise_inside_transformers(scorer, wrapper):
    model, _ = checkpoint()
    caches = [kv.Cache(model, WRAPPERS[wrapper](own)) for own in (scorer, TWINS[scorer])]
    assert generate(model, passage_ids(), caches[0]).equal(generate(model, passage_ids(), caches[1]))
    assert caches[0].kept() == caches[1].kept() and caches[0].stats().compression_ratio > 0.1


@each_pairing
def test_it_keeps_the_contract(scorer, wrapper):
    assert kv.check_contract(WRAPPERS[wrapper](scorer)) == []


def test_the_checker_finds_faults():
    class Unrepeatable(kv.ScorerPress):
        def score(self, view):
            return torch.rand(view.heads(), view.entries())

    class Seeded(kv.ScorerPress):
        def score(self, view):
            return torch.rand(view.heads(), view.entries(), generator=view.generator())

    assert any(fault.startswith("forks") for fault in kv.check_contract(Unrepeatable()))
    assert kv.check_contract(Seeded(), pipeline()) == []


@dataclass
class LastQueries(kv.ScorerPress):
    """Makes its queries again from the module's weights, as NVIDIA's scorers do."""

    window: int = 16

    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        queries = get_prerope_query_states(module, hidden_states[:, -self.window :])
        cos, sin = (part[:, None, -self.window :] for part in kwargs["position_embeddings"])
        turning, rest = queries.tensor_split([cos.shape[-1]], -1)
        first, second = turning.chunk(2, -1)
        queries = torch.cat([turning * cos + torch.cat([-second, first], -1) * sin, rest], -1)
        logits = queries @ keys.repeat_interleave(queries.shape[1] // keys.shape[1], 1).mT * module.scaling
        is_later = torch.arange(keys.shape[2]) > kwargs["cache_position"][-self.window :, None]
        scores = logits.masked_fill(is_later, -math.inf).softmax(-1).sum(2).unflatten(1, (keys.shape[1], -1)).mean(2)
        scores[..., -self.window :] = self.window
        return scores


@pytest.mark.transformers
@pytest.mark.parametrize("name", ["qwen3", "llama", "phi3", "gemma3_text"])
def test_nvidias_form_gets_the_module_and_its_inputs(name):
    model, ids = checkpoint(name)[0], random_ids(150)
    expected = kept_in_transformers(kv.SnapKVPress(0.5, 16, 1), model, ids)
    assert kept_in_transformers(LastQueries(0.5), model, ids) == expected


@pytest.mark.transformers
def test_the_modules_weights_exist_only_in_transformers():
    class KeysAgain(kv.ScorerPress):
        def post_init_from_model(self, model):
            self.model = model

        def score(self, module, hidden_states, keys, values, attentions, kwargs):
            assert module.rotary_emb is self.model.model.rotary_emb and attentions is None
            torch.testing.assert_close(
                get_prerope_key_states(module, hidden_states)[0], kwargs["view"].keys_before_rope(), atol=1e-3, rtol=0
            )
            return -keys.norm(dim=-1)

    assert kept_in_transformers(KeysAgain(0.5)) == kept_in_transformers(kv.KnormPress(0.5))
    assert kv.check_contract(LastQueries(), checkpoint()[0]) == []
    with pytest.raises(AttributeError, match="only in a transformers model"):
        pipeline().compress(PASSAGE, LastQueries(0.5))


@pytest.mark.transformers
def test_an_eager_model_gives_its_attention_weights():
    seen = []

    class Notes(kv.ScorerPress):
        def score(self, module, hidden_states, keys, values, attentions, kwargs):
            seen.append(attentions)
            return keys[..., 0]

    model, ids = random_model(), random_ids(40)
    model.set_attn_implementation("eager")
    kv.Cache(model, Notes(0.5)).prefill(ids)
    torch.testing.assert_close(seen, list(model(ids, output_attentions=True).attentions), atol=1e-4, rtol=0)


def test_nvidias_form_reads_the_ratio_that_holds():
    class Recent(kv.ScorerPress):
        def score(self, module, hidden_states, keys, values, attentions, kwargs):
            evicted = keys.shape[2] - int(keys.shape[2] * (1 - self.compression_ratio))
            scores = torch.ones(keys.shape[:3])
            scores[..., :4], scores[..., 4 + evicted :] = 2, 2
            return scores - 1e-3 * torch.arange(keys.shape[2])

    for wrapper in ("alone", "budget", "decoding"):
        assert run(WRAPPERS[wrapper](Recent)) == run(WRAPPERS[wrapper](kv.StreamingLLMPress))


def test_it_can_call_built_in_scorers():
    @dataclass
    class Doubled(kv.SnapKVPress):
        def score(self, module, hidden_states, keys, values, attentions, kwargs):
            return 2 * super().score(module, hidden_states, keys, values, attentions, kwargs)

    @dataclass
    class Through(kv.ScorerPress):
        inner: kv.ScorerPress = field(default_factory=kv.KnormPress)

        def score(self, view):
            return self.inner.score(view)

    class Sliced(kv.KnormPress):
        def score(self, module, hidden_states, keys, values, attentions, kwargs):
            return super().score(module, hidden_states, keys[..., :4], values, attentions, kwargs)

    assert run(Doubled(0.5, window_size=8)) == run(kv.SnapKVPress(0.5, window_size=8))
    assert run(Through(0.5, Through(inner=kv.H2OPress()))) == run(kv.H2OPress(0.5))
    with pytest.raises(kv.InputError, match="reads the cache itself"):
        run(Sliced(0.5))


def test_two_of_one_class_stay_apart_even_under_a_built_in_name():
    class KnormPress(Window):
        pass

    ours, built_in = (
        [make(size) for size in (4, 32)]
        for make in (lambda size: KnormPress(0.5, size), lambda size: kv.SnapKVPress(0.5, size, 1))
    )
    assert run(kv.ComposedPress(ours)) == run(kv.ComposedPress(built_in))


WRITES = {
    "in_place": lambda tensor: tensor.zero_(),
    "data": lambda tensor: tensor.data.zero_(),
    "numpy": lambda tensor: tensor.detach().numpy().fill(0),
}
READS = ("keys", "values", "keys_before_rope", "positions", "queries", "hidden_states", "output_projection", "tally")


@pytest.mark.parametrize("wrapper", ["alone", "decoding"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_do_not_reach_the_cache(write, wrapper):
    class Writes(HeavyHitters):
        def needs(self):
            return kv.Needs(queries=4, hidden_states=4, output_projection=True, tally=True)

        def score(self, view):
            for name in READS:
                before = getattr(view, name)().clone()
                write(getattr(view, name)())
                assert getattr(view, name)().equal(before), name
            return view.tally()

    class NvidiaWrites(kv.ScorerPress):
        def score(self, module, hidden_states, keys, values, attentions, kwargs):
            scores = -keys.norm(dim=-1)
            for tensor in (hidden_states, keys, values, kwargs["position_ids"], *kwargs["position_embeddings"]):
                write(tensor)
            return scores

    assert run(WRAPPERS[wrapper](Writes)) == run(WRAPPERS[wrapper](HeavyHitters))
    assert run(WRAPPERS[wrapper](NvidiaWrites)) == run(WRAPPERS[wrapper](kv.KnormPress))


def test_views_expire():
    views = []

    class Keeps(kv.ScorerPress):
        def score(self, view):
            views.append(view)
            return view.key_norms()

    pipeline().compress(PASSAGE, Keeps(0.5))
    with pytest.raises(kv.InputError, match="valid only during"):
        views[0].keys()


@pytest.mark.parametrize(
    ("methods", "error", "message"),
    [
        ({"score": lambda self, view: 1 / 0}, ZeroDivisionError, "division"),
        ({"score": lambda self, view: None}, kv.InputError, "must return a tensor, but returned NoneType"),
        ({"score": lambda self, view: torch.ones(3)}, kv.InputError, r"must give scores of \[2, "),
        ({"score": lambda self, view: view.key_norms() * math.nan}, kv.InputError, "NaN"),
        ({"score": lambda self, view: view.queries()}, kv.InputError, "ask for them in needs"),
        ({"score": lambda self, keys, values: keys}, kv.InputError, "must take either"),
        ({"score": lambda self, module, hidden, keys, *rest: keys}, kv.InputError, r"must give scores of \[1, 2, "),
        ({"score": LowNorm.score, "pins": lambda self, extent: None}, kv.InputError, "must return Pins"),
        ({"score": LowNorm.score, "pins": lambda self, extent: kv.Pins(sinks=-1)}, kv.InputError, "sinks must be 0"),
        ({"score": LowNorm.score, "needs": lambda self: 4}, kv.InputError, "must return Needs"),
        ({"score": LowNorm.score, "needs": lambda self: kv.Needs(tally=True)}, kv.InputError, "no update"),
        ({"score": LowNorm.score, "compress": print}, kv.InputError, "has its own compress"),
        ({}, kv.InputError, "have a score"),
    ],
)
def test_a_faulty_scorer_gets_a_clear_error_and_the_next_run_is_clean(methods, error, message):
    with pytest.raises(error, match=message):
        run(type("Faulty", (kv.ScorerPress,), methods)(0.5))
    assert run(LowNorm(0.5)) == run(kv.KnormPress(0.5))


def test_a_saved_context_goes_on_with_its_scorer(tmp_path):
    press = WRAPPERS["decoding"](HeavyHitters)
    pipeline().compress(PASSAGE, press).save(tmp_path / "context")
    with pytest.raises(kv.InputError, match="heavy_hitters"):
        pipeline().load_context(tmp_path / "context")
    context = pipeline().load_context(tmp_path / "context", press)
    answer = pipeline().answer(context, "Why?", max_new_tokens=10, ignore_stop_tokens=True)
    assert (answer.tokens, answer.kept()) == run(press)


def test_threads_share_a_scorer():
    press = WRAPPERS["decoding_adakv"](Window)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, [press] * 8)) == [run(press)] * 8


@pytest.mark.parametrize("press", [lambda scorer: scorer(0.8), *WRAPPERS.values()])
def test_a_scorer_keeps_its_own_state_under_any_budget(press):
    made = []

    class Counts(NvidiaLowNorm):
        calls = 0

        def __post_init__(self):
            made.append((self, self.compression_ratio))

        def score(self, module, hidden_states, keys, *rest):
            self.calls += 1
            return -keys.norm(dim=-1)

    run(press(Counts))
    ((scorer, ratio),) = made
    assert scorer.calls >= 3 and scorer.compression_ratio == ratio


def test_a_subclass_keeps_what_its_base_does_besides_scoring():
    class Same(kv.PyramidKVPress):
        def score(self, view):
            return super().score(view)

    class Told(kv.SnapKVPress):
        def post_init_from_model(self, model):
            self.window_size = model.config.num_hidden_layers

    assert run(Same(0.5, window_size=8, beta=3)) == run(kv.PyramidKVPress(0.5, window_size=8, beta=3))
    assert kept_in_transformers(Told(0.5)) == kept_in_transformers(kv.SnapKVPress(0.5, window_size=3))
    with pytest.raises(kv.InputError, match="cannot be a base class"):
        gates = CONFORMANCE / "assets/fastkvzip.safetensors"
        run(type("Own", (kv.FastKVzipPress,), {"score": LowNorm.score})(0.5, path=gates))


@pytest.mark.transformers
@pytest.mark.parametrize("name", ["qwen3", "phi3", "gemma3_text"])
def test_nvidias_building_blocks(name):
    @dataclass
    class Snap(kv.ScorerPress):
        budget: int = 16  # Its own meaning, which is not ours

        def score(self, module, hidden_states, keys, values, attentions, kwargs):
            assert compute_n_kept(keys.shape[2], self.compression_ratio) == kwargs["view"].kept()
            angles = kwargs["position_embeddings"]
            weights = kv.SnapKVPress.compute_window_attention(module, hidden_states, keys, self.budget, angles)
            scores = weights.mean(2).unflatten(1, (keys.shape[1], -1)).mean(2)
            return torch.nn.functional.pad(scores, (0, self.budget), value=2)

    model, ids = checkpoint(name)[0], random_ids(200)
    assert kept_in_transformers(Snap(0.8), model, ids) == kept_in_transformers(kv.SnapKVPress(0.8, 16, 1), model, ids)


def test_any_change_to_its_methods_or_plain_values_changes_its_spec():
    source = """
class Base(kv.ScorerPress):
    def score(self, view, power={}): return {} * view.key_norms()
class Own(Base):
    public, _private, table, long = {}, {}, dict(a={}), [0] * 200 + [{}]
    def score(self, view): return super().score(view)
    scale = property(lambda self: {})
    helper = staticmethod(lambda: {})
"""

    def spec_with(numbers):
        exec(source.format(*numbers), names := {"kv": kv})
        return names["Own"]().spec

    specs = [spec_with([1 + (place == changed) for place in range(8)]) for changed in range(9)]
    assert len(set(specs)) == 9 and spec_with([1] * 8) == specs[-1]


def test_a_saved_cache_warns_of_another_scorer(tmp_path):
    pipeline().compress(PASSAGE, Window(0.5, size=8)).save(tmp_path / "context")
    for load in (pipeline().load_context, lambda *given: kv.Conversation.load(pipeline(), *given)):
        with warnings.catch_warnings(action="error"):
            load(tmp_path / "context", Window(size=8))
        with pytest.warns(kv.PressWarning, match="size=9.*saved with.*size=8"):
            load(tmp_path / "context", Window(size=9))
