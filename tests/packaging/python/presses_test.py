"""The classes that are made from the registry."""

import copy
import dataclasses
import inspect
import json
import pickle
import random

import libkvpress as kv
import numpy
import pytest
from samples import CASES, CONFORMANCE, PASSAGE, pipeline, program

LISTED = [json.loads(line) for line in program("presses", "--json").splitlines()]
CLASSES = {name.lower(): getattr(kv, name) for name in kv.presses.__all__}


@pytest.mark.parametrize("listed", LISTED, ids=lambda listed: listed["name"])
def test_each_press_of_the_program_is_a_documented_class(listed):
    name = listed["name"].replace("_", "")
    press = CLASSES["proactivecachepress" if name == "proactive" else name + "press"]
    assert {field.name for field in dataclasses.fields(press)} == {own["name"] for own in listed["parameters"]}
    assert all(text in press.__doc__ for text in [listed["summary"], *(own["help"] for own in listed["parameters"])])


@pytest.mark.parametrize(
    ("press", "arguments"),
    [
        (kv.SnapKVPress, "compression_ratio window_size kernel_size"),
        (kv.AdaKVPress, "press alpha_safeguard"),
        (kv.CriticalKVPress, "press epsilon first_stage_ratio"),
        (kv.DecodingPress, "base_press compression_interval target_size hidden_states_buffer_size"),
        (kv.CAMPress, "base_press compression_interval target_size hidden_states_buffer_size merge_budget"),
        (kv.KVComposePress, "structured compression_ratio agg_task"),
        (kv.LUKVPress, "press compression_ratio sink window"),
    ],
)
def test_arguments_come_in_nvidias_order(press, arguments):
    assert " ".join(inspect.signature(press).parameters).startswith(arguments)


@pytest.mark.parametrize("spec", sorted({case["press"] for case in CASES if case["press"]}))
def test_a_press_survives_its_spec_its_repr_and_copies(spec, beside_assets):
    press = kv.make_press(spec)
    assert kv.make_press(press.spec) == eval(repr(press), vars(kv)) == press
    assert pickle.loads(pickle.dumps(press)) == copy.deepcopy(press) == press


def test_any_text_stays_one_parameter():
    draw = random.Random(0)
    for _ in range(200):
        text = "".join(draw.choices("\"'\\(),= é\nx", k=draw.randint(1, 8)))
        assert kv.make_press(kv.ExpectedAttentionStatsPress(dataset_name=text).spec).dataset_name == text


def test_the_forms_of_one_press_are_equal():
    file = CONFORMANCE / "assets/qfilter.safetensors"
    press = kv.AdaKVPress(kv.SnapKVPress(numpy.float32(0.5), numpy.int64(32)))
    assert press.spec == "adakv(snapkv(compression_ratio=0.5, window_size=32))"
    assert kv.make_press("adakv", compression_ratio=0.5) == kv.AdaKVPress(compression_ratio=0.5)
    assert kv.QFilterPress(path=file).spec == kv.QFilterPress(path=str(file)).spec
    assert kv.PerLayerCompressionPress("knorm", numpy.array([0.5])).spec.endswith("(knorm, compression_ratios=[0.5])")
    assert kv.make_press("none") is None


def test_a_change_counts_from_the_next_use_on():
    press = kv.AdaKVPress(kv.KnormPress(0.5))
    context = pipeline().compress(PASSAGE, press)
    press.compression_ratio = 0.75
    assert pipeline().compress(PASSAGE, press).stats().compression_ratio == pytest.approx(0.75, abs=0.01)
    pipeline().add_documents(context, PASSAGE)
    assert context.stats().compression_ratio == pytest.approx(0.5, abs=0.01)
    with pytest.raises(AttributeError, match="no parameter 'compression_ratio'"):
        kv.DecodingPress(kv.KnormPress()).compression_ratio = 0.5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kv.KnormPress(1.5), r"compression_ratio must be in \[0, 1\)"),
        (lambda: kv.KnormPress(float("nan")), "compression_ratio must be"),
        (lambda: kv.KnormPress("0.5"), "must be a number"),
        (lambda: kv.KnormPress({}), "must be a number"),
        (lambda: kv.KnormPress(0.5, budget=3), "not both"),
        (lambda: kv.SnapKVPress(window_size=2.5), "whole number"),
        (lambda: kv.AdaKVPress(kv.KVzipPress()), "expected a scorer"),
        (lambda: kv.AdaKVPress(kv.KnormPress), r"call it, as in KnormPress\(\)"),
        (lambda: kv.AdaKVPress(object()), "none of libkvpress's"),
        (lambda: kv.AdaKVPress([kv.KnormPress(), kv.KnormPress()]), "unexpected argument"),
        (lambda: kv.make_press("snapkw"), "snapkv"),
        (lambda: kv.make_press("é" * 500), "expected a name"),
        (lambda: kv.make_press("knorm", 0.5, 3), "not both"),
        (lambda: type("Own", (kv.BasePress,), {"compress": print})().spec, "has its own compress"),
        (lambda: type("Own", (kv.SnapKVPress,), {"compute_window_attention": print})().spec, "compute_window"),
        (lambda: type("Own", (kv.KnormPress,), {"pins": print})().spec, "pins"),
    ],
)
def test_bad_presses_are_refused_at_once(make, message):
    with pytest.raises(kv.InputError, match=message):
        make()
