"""Pipeline, Context, Conversation and sweeps, against the `kvpress` program."""

import json
import signal
import sys
import threading
from dataclasses import dataclass

import libkvpress as kv
import pytest
import torch
from samples import CONFORMANCE, HANDBOOK, PASSAGE, pipeline, program

MODEL = ["--model", CONFORMANCE / "models/qwen3", "--dtype", "float32", "--device", "cpu"]
SWEEP = {"tasks": "needle", "context_tokens": 200, "samples": 2, "max_new_tokens": 3}


def test_options_mean_what_the_programs_flags_do(tmp_path):
    (tmp_path / "text").write_text(PASSAGE)
    flags = "--press keydiff --budget 60 --prefill-chunk 64 --cache-dtype k8v4 --system Brief. --question Why? "
    flags += "--answer-prefix So --max-new-tokens 9 --temperature 0.8 --top-k 20 --top-p 0.9 --seed 3"
    expected = json.loads(program("generate", *MODEL, "--context", tmp_path / "text", "--json", *flags.split()))
    context = pipeline().compress(PASSAGE, "keydiff(budget=60)", prefill_chunk=64, cache_dtype="k8v4", system="Brief.")
    answer = pipeline().answer(
        context, "Why?", answer_prefix="So", max_new_tokens=9, temperature=0.8, top_k=20, top_p=0.9, seed=3
    )
    (recorded,) = expected["answers"]
    assert [answer.text, answer.tokens, answer.finish_reason] == [
        recorded[key] for key in ("text", "token_ids", "finish_reason")
    ]
    for name in ("entries", "bytes", "uncompressed_bytes", "peak_bytes", "compression_ratio"):
        assert getattr(context.stats(), name) == pytest.approx(expected["cache"][name])


def test_callbacks_get_the_answer_as_it_grows():
    parts, pieces, tokens = [], [], []
    context = pipeline().compress(PASSAGE, progress=parts.append)
    answer = pipeline().answer(
        context, "Why?", max_new_tokens=8, on_text=pieces.append, on_token=lambda *given: tokens.append(given)
    )
    assert parts == sorted(parts) and parts[-1] == 1
    assert "".join(pieces) == answer.text
    assert [float(logprobs[token]) for token, logprobs in tokens] == pytest.approx(answer.logprobs)
    stop = answer.text[len(answer.text) // 2 :]
    stopped = pipeline().answer(context, "Why?", max_new_tokens=8, stop=stop)
    assert (stopped.text, stopped.finish_reason) == (answer.text[: answer.text.index(stop)], "stop")


def test_documents_are_added_to_one_fork_alone():
    documents = [PASSAGE, kv.Document(" The code is 4711.", protect=True)]
    first = pipeline().compress(documents[0], kv.KnormPress(0.5))
    both = first.fork()
    pipeline().add_documents(both, documents[1])
    assert both.kept() == pipeline().compress(documents, kv.KnormPress(0.5)).kept()
    assert first.tokens == len(pipeline().context_tokens(PASSAGE)) < both.tokens
    assert pipeline().decode(pipeline().context_tokens(PASSAGE)).endswith(PASSAGE)
    keys, values, positions = first.dense(1)
    assert positions.tolist() == first.kept()[1] and keys.shape == values.shape


def test_the_program_opens_a_saved_context(tmp_path):
    context = pipeline().compress(PASSAGE, "adakv(compression_ratio=0.5)")
    context.save(tmp_path / "saved")
    flags = ["--load-cache", tmp_path / "saved", "--question", "Why?", "--max-new-tokens", 6, "--json"]
    (expected,) = json.loads(program("generate", *MODEL, *flags))["answers"]
    for same in (context, pipeline().load_context(tmp_path / "saved")):
        assert pipeline().answer(same, "Why?", max_new_tokens=6).tokens == expected["token_ids"]


def test_a_conversation_resumes_and_survives_errors(tmp_path):
    chat = kv.Conversation(pipeline(), kv.KnormPress(0.5), [{"role": "system", "content": "Be kind."}])
    chat.add_documents(PASSAGE)
    first = chat.say("Why?", max_new_tokens=5)
    chat.save(tmp_path / "chat")
    with pytest.raises(ZeroDivisionError):
        chat.say("What?", on_text=lambda text: 1 / 0)
    with pytest.raises(kv.InputError, match="callback of its own turn"):
        chat.say("What?", on_text=chat.say)
    assert [message["content"] for message in chat.messages] == ["Be kind.", "Why?", first.text]
    resumed = kv.Conversation.load(pipeline(), tmp_path / "chat")
    assert resumed.say("How?", max_new_tokens=5).tokens == chat.say("How?", max_new_tokens=5).tokens
    assert resumed.kept() == chat.kept() and chat.stats().compression_ratio > 0.3


def test_a_conversation_goes_on_from_a_context():
    context = pipeline().compress(PASSAGE, kv.KnormPress(0.5))
    reply = kv.Conversation.from_context(pipeline(), context).say("\nWhy?", max_new_tokens=5)
    assert reply.tokens == pipeline().answer(context, "\nWhy?", max_new_tokens=5).tokens


def test_a_sweep_gives_the_programs_figures_and_takes_python_scorers(tmp_path):
    @dataclass
    class Norm(kv.ScorerPress):
        sign: int = -1

        def score(self, view):
            return self.sign * view.key_norms()

    flags = "--task needle --context-tokens 200 --samples 2 --max-new-tokens 3 --press knorm --compression-ratio 0.5"
    program("eval", *MODEL, *flags.split(), "--out", tmp_path / "program")
    expected = json.loads((tmp_path / "program/results.jsonl").read_text())

    def losses(*presses):
        rows = kv.sweep(pipeline(), presses, compression_ratios=[0.5], out=tmp_path / "ours", **SWEEP)
        return [row["kl"] for row in rows]

    assert losses("knorm", Norm()) == pytest.approx([expected["kl"]] * 2)
    # Another parameter or other code is another press, and takes no stored result.
    changed = type("Norm", (Norm,), {"score": lambda self, view: view.key_norms()})
    *_, by_parameter, by_code = losses(Norm(sign=1), changed())
    assert by_parameter == pytest.approx(by_code) and by_code != pytest.approx(expected["kl"])
    assert (tmp_path / "ours/report.html").exists()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kv.Pipeline("model"), kv.InputError, "Pipeline.load"),
        (lambda: kv.Pipeline.load("/no/such/folder"), kv.InputError, "/no/such/folder"),
        (lambda: kv.Pipeline.load(MODEL[1], dtype=torch.float64), kv.InputError, "dtype must be"),
        (lambda: kv.Pipeline.load(MODEL[1], weights="int3"), kv.InputError, "weights must be"),
        (lambda: kv.Pipeline.load(MODEL[1], device="tpu"), kv.InputError, "tpu"),
        (lambda: pipeline().compress(b"text"), kv.InputError, "must be a str, but got bytes"),
        (lambda: pipeline().compress("ab\ud800"), kv.InputError, "character 3"),
        (lambda: pipeline().compress("text", ratio=0.5), TypeError, "unexpected option 'ratio'"),
        (lambda: pipeline().compress("text", seed=-1), kv.InputError, "seed cannot be -1"),
        (lambda: pipeline().compress("text", cache_dtype="int5"), kv.InputError, "int5"),
        (lambda: pipeline().compress(PASSAGE, cache_limit=1000), kv.OverCacheLimit, "limit"),
        (lambda: pipeline().answer(PASSAGE, "Why?"), kv.InputError, "must be a Context"),
        (lambda: pipeline().answer(pipeline("llama").compress("a"), "Why?"), kv.InputError, "another model"),
        (lambda: pipeline().add_documents(pipeline().compress("a"), "b", seed=1), kv.InputError, "keeps the seed"),
        (lambda: pipeline().load_context(__file__), kv.InputError, "pipeline_test.py"),
        (lambda: kv.Conversation(pipeline(), None, ["Hi"]), kv.InputError, "a role and a content"),
        (lambda: kv.sweep(pipeline(), "knorm", out="x", **SWEEP), kv.InputError, "presses must be a list"),
        (lambda: kv.sweep(pipeline(), [], out="x", **SWEEP | {"samples": 0}), kv.InputError, "at least 1"),
    ],
)
def test_errors_are_pythons_and_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("press", ["adakv(expected_attention, budget=50)", "compactor(budget=50)", "auto(shrink=4)"])
def test_autocast_changes_nothing(press):
    def logprobs():
        return pipeline().answer(pipeline().compress(PASSAGE, press), "Why?", max_new_tokens=3).logprobs

    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = logprobs()
    assert under_autocast == logprobs()


def test_warnings_are_pythons():
    with pytest.warns(kv.PressWarning, match="no compression ratio") as caught:
        pipeline().answer(pipeline().compress(PASSAGE, kv.KnormPress()), "Why?", max_new_tokens=1)
    assert [own.filename for own in caught] == [__file__]


LONG_CALLS = {
    "compress": lambda folder: pipeline().compress([PASSAGE] * 10, "auto"),
    "answer": lambda folder: pipeline().answer(
        pipeline().compress(""), "Hi", max_new_tokens=3000, ignore_stop_tokens=True
    ),
    "say": lambda folder: kv.Conversation(pipeline()).say("Hi", max_new_tokens=3000, ignore_stop_tokens=True),
    "sweep": lambda folder: kv.sweep(pipeline(), ["auto"], out=folder, tasks="needle", samples=50),
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_a_long_call_lets_other_threads_run_and_obeys_ctrl_c(name, tmp_path):
    """A second thread sends the signal once it sees this one within the library, which it can only without the GIL.
    The profiler tells whether the library's call raised, or returned and left the signal to Python."""
    native = {"sweep": "run_sweep"}.get(name, name)
    events, inside = [], threading.Event()

    def profile(frame, event, function):
        if event.startswith("c_") and function.__name__ == native:
            events.append(event)
            inside.set()

    def interrupt():
        inside.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    sender = threading.Thread(target=interrupt, daemon=True)
    sender.start()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # The GIL then changes hands only when it is given up.
    sys.setprofile(profile)
    try:
        with pytest.raises(KeyboardInterrupt):
            LONG_CALLS[name](tmp_path)
            sender.join()
    finally:
        sys.setprofile(None)
        sys.setswitchinterval(interval)
        signal.signal(signal.SIGINT, handler)
    assert events[-2:] == ["c_call", "c_exception"]


def test_ctrl_c_is_no_fault_of_a_press():
    class Interrupted(kv.ScorerPress):
        def score(self, view):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kv.check_contract(Interrupted())


def test_it_answers_on_real_weights(real_pipeline):
    context = real_pipeline.compress(HANDBOOK, kv.make_press("adakv(snapkv)", compression_ratio=0.25))
    assert context.stats().bytes < 0.8 * context.stats().uncompressed_bytes
    assert "Biscuit" in real_pipeline.answer(context, "\nWhat is the cat called?", max_new_tokens=20).text
