import json
import math
import struct

import openai
import pytest
from server_process import document_message
from support import (
    CHAT,
    COMPLETIONS,
    HANDBOOK,
    MODELS,
    ROOT,
    ask,
    cached,
    client_of,
    copy_model,
    logprobs_of,
    patch_json,
    run,
    serve,
    tokens_of,
    user,
)

QUESTION = [user("Where is the boat?")]
LONG = {"ignore_eos": True}


def generated(*flags):
    done = run("generate", "--model", MODELS / "qwen3", "--dtype", "float32", "--device", "cpu", "--json", *flags)
    return json.loads(done.stdout)["answers"][0]


def test_a_chat_has_the_answer_of_generate(server):
    expected = generated("--system", "Be kind.", "--question", "Where is the boat?", "--max-new-tokens", 12)
    reply = ask(server, [{"role": "developer", "content": "Be kind."}, *QUESTION], 12, ignore_eos=False)
    assert reply.choices[0].message.content == expected["text"]
    assert reply.choices[0].finish_reason == expected["finish_reason"]
    assert logprobs_of(reply) == pytest.approx(expected["logprobs"], abs=1e-4)
    assert reply.usage.completion_tokens == len(expected["token_ids"])
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


def test_a_marked_document_is_compressed_as_generate_does(server, tmp_path):
    document = HANDBOOK[:600].strip()
    (tmp_path / "document").write_text(document)
    expected = generated(
        *("--system", "Be kind.", "--context", tmp_path / "document", "--question", " Why?", "--max-new-tokens", 4),
        *("--press", "streaming_llm(n_sink=0)", "--budget", 20),
    )
    messages = [{"role": "system", "content": "Be kind."}, document_message(document, " Why?")]
    # To generate, the heading of the user's turn is a part of the system prompt.
    heading = len(tokens_of(server, prompt="<|im_start|>user\n"))
    pressed = logprobs_of(ask(server, messages, press=f"streaming_llm(n_sink={heading}, budget={heading + 20})"))
    assert pressed == pytest.approx(expected["logprobs"], abs=1e-4)
    assert pressed != pytest.approx(logprobs_of(ask(server, messages)), abs=1e-2)


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_adds_up_to_the_whole_reply(client, seed):
    fields = dict(model="any", seed=seed, n=3, max_tokens=30, stop=["e t", "in"])
    usage = {"stream": True, "stream_options": {"include_usage": True}}

    chat = dict(messages=QUESTION, logprobs=True, top_logprobs=2, **fields)
    whole = client.chat.completions.create(**chat)
    *chunks, last = client.chat.completions.create(**chat, **usage)
    assert (last.choices, last.usage.completion_tokens) == ([], whole.usage.completion_tokens)
    for choice in whole.choices:
        own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [token for part in own for token in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]

    plain = dict(prompt=["The boat", "A cat é"], logprobs=1, echo=True, **fields)
    parts = [part for chunk in client.completions.create(**plain, stream=True) for part in chunk.choices]
    for choice in client.completions.create(**plain).choices:
        own = [part for part in parts if part.index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [offset for part in own for offset in part.logprobs.text_offset] == choice.logprobs.text_offset


def test_the_clients_own_stream_helper_reads_a_reply(client):
    fields = dict(model="any", messages=QUESTION, temperature=0, max_completion_tokens=40, stop="e")
    with client.chat.completions.stream(**fields) as stream:
        gathered = stream.get_final_completion().choices[0].message.content
    assert gathered == client.chat.completions.create(**fields).choices[0].message.content


def test_a_seed_decides_a_sample_and_choices_differ(client):
    def texts(**fields):
        reply = client.completions.create(model="any", prompt="The", extra_body=LONG, **fields)
        return [choice.text for choice in reply.choices]

    three = texts(seed=-7, n=3)
    assert three == texts(seed=-7, n=3) and len(set(three)) == 3
    assert texts(seed=-7) == three[:1]
    assert not set(texts(seed=-6, n=3)) & set(three)
    assert texts() != texts()
    assert texts(top_p=0) == texts(temperature=0)


def test_an_answer_ends_before_its_stop_string(client):
    fields = dict(model="any", prompt="The", seed=1, max_tokens=40, extra_body=LONG)
    text = client.completions.create(**fields).choices[0].text
    stop = text[20:25]
    choice = client.completions.create(**fields, stop=[stop, ""]).choices[0]
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")


def test_likeliest_tokens_come_in_order_with_their_bytes(server):
    reply = ask(server, QUESTION, 20, top_logprobs=20).choices[0]
    for token in reply.logprobs.content:
        best = [other.logprob for other in token.top_logprobs]
        assert len(best) == 20 and best == sorted(best, reverse=True) and sum(map(math.exp, best)) < 1
        assert (token.token, token.logprob) == (token.top_logprobs[0].token, best[0])
    text = b"".join(bytes(token.bytes) for token in reply.logprobs.content if token.token[:2] not in ("<|", "<s"))
    assert text.decode(errors="replace") == reply.message.content


@pytest.mark.parametrize("press", ["none", "knorm(compression_ratio=0.5)", "kvzip(compression_ratio=0.5)"])
def test_an_echoed_prompt_scores_what_was_generated(server, client, press):
    prompt = tokens_of(server, prompt=HANDBOOK)[:600]
    fields = dict(model="any", temperature=0, logprobs=1, extra_body=LONG | {"press": press})
    first = client.completions.create(prompt=prompt, max_tokens=1, **fields).choices[0].logprobs
    chosen = tokens_of(server, prompt=first.tokens[0])
    assert len(chosen) == 1
    reply = client.completions.create(prompt=[prompt + chosen, prompt[:9]], max_tokens=0, echo=True, **fields)
    long, short = (choice.logprobs for choice in reply.choices)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (610, 0)
    assert long.token_logprobs[0] is None and long.top_logprobs[0] is None and len(long.tokens) == 601
    assert long.token_logprobs[-1] == pytest.approx(first.token_logprobs[0], abs=1e-4)
    assert long.token_logprobs[-1] == max(long.top_logprobs[-1].values())
    assert long.token_logprobs[1:9] == pytest.approx(short.token_logprobs[1:], abs=1e-4)
    assert (
        HANDBOOK.startswith(reply.choices[1].text) and reply.choices[1].text[short.text_offset[8] :] == short.tokens[8]
    )


@pytest.mark.parametrize("family", ["qwen3", "mistral", "phi3"])
def test_a_completion_is_the_text_of_its_tokens_at_their_offsets(family):
    with serve(model=MODELS / family) as server:
        fields = dict(model="any", prompt="The boat", echo=True, logprobs=0, seed=0, n=24, max_tokens=1)
        choices = client_of(server).completions.create(**fields).choices
    words = [choice for choice in choices if choice.logprobs.tokens[-1].strip().isalpha()]
    assert any(choice.logprobs.tokens[-1].startswith(" ") for choice in words)
    for choice in words:
        assert (choice.text, choice.logprobs.text_offset[-1]) == ("The boat" + choice.logprobs.tokens[-1], 8)


def test_an_answer_without_a_limit_ends_at_the_models_length(server):
    body = {"messages": [user("7" * 4050)], "ignore_eos": True}
    reply = server.call("/v1/chat/completions", body)[1]
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 4097)
    assert "maximum length" in reply["warnings"][0]
    assert server.call(COMPLETIONS, {"prompt": "The", **LONG})[1]["usage"]["completion_tokens"] == 16


def test_text_survives_tokenize_and_detokenize(server):
    text = "<|im_start|>Grüße, 北京 🙂"
    assert server.call("/detokenize", {"tokens": tokens_of(server, prompt=text)}) == (200, {"prompt": text})


def test_a_served_name_is_listed_and_required(client):
    assert client.models.list().data[0].id == str(MODELS / "qwen3")
    with serve("--served-model-name", "org/tiny") as named:
        client = client_of(named)
        assert client.models.retrieve("org/tiny").id == "org/tiny"
        assert client.completions.create(model="org/tiny", prompt="a").model == "org/tiny"
        with pytest.raises(openai.NotFoundError, match="org/tiny"):
            client.completions.create(model="other", prompt="a")


def test_the_manuals_example_finds_its_document_warm(endless_model, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    example = (ROOT / "docs/server.md").read_text().split("```python\n")[1].split("```")[0]
    scope = {}
    with serve(model=endless_model) as server:
        exec(example.replace(":8000", f":{server.port}"), scope)
    assert capsys.readouterr().out.startswith("0 ") and cached(scope["reply"]) > 2000


@pytest.mark.parametrize(
    "config, fields",
    [
        ({"temperature": 0.3, "top_p": 0.5}, None),
        ({"top_k": 3, "repetition_penalty": 1.8}, None),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"max_new_tokens": 5}, {"max_tokens": 5}),
    ],
)
def test_what_a_request_leaves_out_is_as_the_checkpoint_says(server, tmp_path, config, fields):
    patch_json(copy_model(tmp_path) / "generation_config.json", **{"max_new_tokens": 12} | config)

    def texts(own, **more):
        reply = own.call(CHAT, {"messages": [user("Hello")], "n": 4, "seed": 3, **more})[1]
        return [choice["message"]["content"] for choice in reply["choices"]]

    neutral = {"temperature": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1, "max_tokens": 12}
    with serve(model=tmp_path) as configured:
        assert texts(configured) == texts(server, **neutral | (fields or config)) != texts(server, **neutral)
        assert texts(configured, **neutral) == texts(server, **neutral)


def test_a_gguf_file_gives_sampling_defaults_too(tmp_path):
    def entry(key, kind, value):
        return struct.pack("<Q", len(key)) + key + struct.pack("<I", kind) + value

    # Together they have 64 bytes, so the tensors stay aligned.
    added = entry(b"general.sampling.top_k", 5, struct.pack("<i", 1)) + entry(b"general.xx", 5, bytes(4))
    source = ROOT / "tests/fixtures/oracle/gguf_files/mixed.gguf"
    plain = source.read_bytes()
    count = struct.pack("<Q", struct.unpack_from("<Q", plain, 16)[0] + 2)
    (tmp_path / "greedy.gguf").write_bytes(plain[:16] + count + added + plain[24:])
    for model, is_greedy in (source, False), (tmp_path / "greedy.gguf", True):
        with serve(model=model) as server:
            choices = server.call(COMPLETIONS, {"prompt": "The", "n": 4, "seed": 1})[1]["choices"]
            assert (len({choice["text"] for choice in choices}) == 1) == is_greedy
