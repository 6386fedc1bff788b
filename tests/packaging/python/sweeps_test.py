"""A sweep reuses a result only if nothing that it depends on has changed."""

import json
import os
import subprocess
import sys
import types

import libkvpress as kv
import pytest
from samples import CONFORMANCE, pipeline

pytestmark = pytest.mark.filterwarnings("ignore:.*unverified results")

# Each gives a scorer some way to come by SIGN, and the expression for it.
SOURCES = {
    "tensor": ("", "self.held = torch.full((2000,), 1.0); self.held[1000] = SIGN", "self.held[1000]"),
    "bfloat16": ("", "self.held = {'a': [torch.tensor(SIGN, dtype=torch.bfloat16)]}", "self.held['a'][0]"),
    "array": ("import numpy", "self.held = numpy.ones(2000); self.held[1000] = SIGN", "float(self.held[1000])"),
    "module": (
        "",
        "self.net = torch.nn.Linear(1, 1); self.net.load_state_dict(state(SIGN))",
        "self.net(torch.ones(1))",
    ),
    "setting": ("", "self.net = torch.nn.LeakyReLU(SIGN)", "self.net(-torch.ones(1))"),
    "closure": ("def make(s): return lambda: s", "self.get = make(SIGN)", "self.get()"),
    "partial": ("import functools", "self.get = functools.partial(torch.mul, other=SIGN)", "self.get(torch.ones(1))"),
    "global": ("FACTOR = SIGN", "pass", "[FACTOR for _ in 'a'][0]"),
    "helper": ("def inner(): return SIGN\n@torch.no_grad()\ndef outer(): return inner()", "pass", "outer()"),
    "cached": ("import functools\n@functools.cache\ndef get(): return SIGN", "pass", "get()"),
    "object": ("class Box:\n    def __call__(self): return SIGN", "self.box = Box()", "self.box()"),
    "class": ("class Box:\n    def __init__(self): self.sign = SIGN", "pass", "Box().sign"),
    "namespace": ("import types\nm = types.ModuleType('mine')\nm.sign = SIGN", "pass", "m.sign"),
    "set": ("", "self.held = {'a', 'b', 'c', str(SIGN)}", "float(min(self.held))"),
}
TEMPLATE = """
import dataclasses, torch, libkvpress as kv
def state(sign): return dict(weight=torch.tensor([[sign]]), bias=torch.zeros(1))
{}
@dataclasses.dataclass
class Signed(kv.ScorerPress):
    def __post_init__(self): {}
    def score(self, view): return view.key_norms() * {}
"""


def scorer_from(parts, sign):
    exec(TEMPLATE.format(*parts).replace("SIGN", str(sign)), names := {})
    return names["Signed"]()


def sweep(press, out, pipe=None):
    settings = {"tasks": "needle", "samples": 1, "context_tokens": 200, "max_new_tokens": 2}
    return kv.sweep(pipe or pipeline(), [press], compression_ratios=[0.5], out=out, **settings)


@pytest.mark.parametrize("parts", SOURCES.values(), ids=SOURCES)
def test_a_scorer_is_measured_anew_exactly_if_something_that_it_reads_has_changed(parts, tmp_path):
    (first,) = sweep(scorer_from(parts, 1.0), tmp_path)
    assert sweep(scorer_from(parts, 1.0), tmp_path) == [first] and "unverified" not in first["settings"]
    assert sweep(scorer_from(parts, -1.0), tmp_path)[1]["kl"] != first["kl"]


def test_a_module_that_a_scorer_imports_counts(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "signs", types.ModuleType("signs"))
    parts = ("def get():\n    from signs import sign\n    return sign", "pass", "get()")
    for sign in (1, 1, -1):
        sys.modules["signs"].sign = sign
        rows = sweep(scorer_from(parts, 0), tmp_path)
    assert len(rows) == 2 and rows[0]["kl"] != rows[1]["kl"]


def test_the_digest_is_the_same_in_another_process():
    lines = [
        TEMPLATE.format(*parts).replace("SIGN", "1.0") + "print(digest_of(Signed()))" for parts in SOURCES.values()
    ]
    command = [sys.executable, "-c", "from libkvpress._scorer_inputs import digest_of" + "".join(lines)]
    one, other = (subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12")
    assert one == other and len(set(one.split())) == len(SOURCES)


@pytest.mark.parametrize(
    "parts",
    [
        ("import threading", "self.lock = threading.Lock()", "1"),
        ("import os", "pass", "float(os.environ.get('FACTOR', 1))"),
        ("import pathlib", f"self.file = pathlib.Path({__file__!r})", "len(self.file.read_text())"),
    ],
)
def test_what_cannot_be_digested_is_never_reused(parts, tmp_path):
    for runs in (1, 2):
        with pytest.warns(kv.PressWarning, match="Signed is measured anew each time"):
            rows = sweep(scorer_from(parts, 0), tmp_path)
        assert [row["settings"]["unverified"] for row in rows] == [True] * runs


def test_a_result_without_the_digest_stays_as_unverified(tmp_path):
    (first,) = sweep(scorer_from(SOURCES["tensor"], 1.0), tmp_path)
    mark = json.dumps(first["spec"][first["spec"].index(", inputs=") : -1])[1:-1]
    for file in (tmp_path / "settings.json", tmp_path / "samples.jsonl"):
        file.write_text(file.read_text().replace(mark, ""))
    rows = sweep(scorer_from(SOURCES["tensor"], -1.0), tmp_path)
    assert ["unverified" in row["settings"] for row in rows] == [True, False] and rows[0]["kl"] == first["kl"]


def test_a_sweep_resumes_with_its_reading_of_control_tokens(tmp_path):
    def loaded(as_text):
        return kv.Pipeline.load(
            CONFORMANCE / "models/qwen3", dtype="float32", device="cpu", control_tokens_as_text=as_text
        )

    sweep("knorm", tmp_path, loaded(False))
    with pytest.warns(kv.PressWarning, match="control tokens allowed"):
        assert sweep("keydiff", tmp_path)[1]["settings"]["allow_control_tokens"]
    with pytest.raises(kv.InputError, match="control_tokens_as_text was false"):
        sweep("keydiff", tmp_path, loaded(True))
