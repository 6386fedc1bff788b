"""The recorded cases, through our decoder and inside transformers."""

import libkvpress as kv
import pytest
import torch
import transformers
from samples import assert_kept, checkpoint, each_case, pipeline

pytestmark = [pytest.mark.usefixtures("beside_assets"), pytest.mark.filterwarnings("ignore::libkvpress.PressWarning")]
LOGPROB_TOLERANCE = 5e-3  # As in tests/fixtures/conformance/check.py


def press_of(case):
    return kv.make_press(case["press"] or "none", compression_ratio=case["compression_ratio"])


@each_case
def test_our_decoder(case):
    pipe = pipeline(case["model"])
    context = pipe.compress(case["context"], press_of(case))
    assert context.tokens == case["context_tokens"]
    assert_kept(context.kept(), case["kept"])
    answer = pipe.answer(context, case["question"], max_new_tokens=len(case["token_ids"]))
    assert (answer.tokens, answer.text) == (case["token_ids"], case["text"])
    assert answer.logprobs == pytest.approx(case["logprobs"], abs=LOGPROB_TOLERANCE)
    assert_kept(answer.kept(), case["kept_at_end"])


@pytest.mark.transformers
@each_case
def test_inside_transformers(case):
    model, tokenizer = checkpoint(case["model"])
    pipe = transformers.pipeline("kv-press-text-generation", model=model, tokenizer=tokenizer, device="cpu")
    cache = kv.Cache(model, press_of(case), tokenizer=tokenizer)
    passes = []
    hook = model.register_forward_hook(lambda module, inputs, output: passes.append(output))
    try:
        result = pipe(case["context"], question=case["question"], cache=cache, max_new_tokens=len(case["token_ids"]))
    finally:
        hook.remove()
    assert_kept(cache.kept(), case["kept"])
    assert result == {"answer": case["text"]}
    best = torch.cat([output.logits[:, -1] for output in passes[-len(case["token_ids"]) :]]).log_softmax(1).max(1)
    assert best.indices.tolist() == case["token_ids"]
    assert best.values.tolist() == pytest.approx(case["logprobs"], abs=LOGPROB_TOLERANCE)
    assert_kept(passes[-1].past_key_values.kept(), case["kept_at_end"])
    assert cache.kept() == pipeline(case["model"]).compress(case["context"], press_of(case)).kept()
