import http.client
import json
import random
import socket

import openai
import pytest
from support import CHAT, COMPLETIONS, MODELS, PROGRAM, WEATHER, ask, client_of, run, serve, user

HELLO = {"messages": [user("Hello")], "max_tokens": 1}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def error_of(outcome, status=400):
    assert outcome[0] == status, outcome
    assert set(outcome[1]["error"]) == {"message", "type", "param", "code"}
    return outcome[1]["error"]


def raw(server, data):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(data)
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response.status, json.load(response)


@pytest.mark.parametrize(
    "fields, name",
    [
        ({name: value}, name)
        for name, value in [
            ("frequency_penalty", 0.5),
            ("presence_penalty", -1),
            ("logit_bias", {"5": 100}),
            ("response_format", {"type": "json_object"}),
            ("reasoning_effort", "high"),
            ("guided_regex", "a+"),
            ("functions", [{"name": "f"}]),
            ("echo", True),
            ("tool_choice", "required"),
            ("tools", [WEATHER]),
            ("chat_template_kwargs", {"documents": []}),
            ("temperature", -1),
            ("temperature", "1"),
            ("top_p", 1.5),
            ("n", 0),
            ("n", 10**6),
            ("max_tokens", -1),
            ("max_tokens", 1.5),
            ("seed", 1e30),
            ("top_logprobs", 3),
            ("stop", ["a"] * 65),
            ("stream", "yes"),
            ("cache_salt", ""),
            ("compression_ratio", 0.5),
            ("press", "snapkvv"),
            ("messages", []),
            ("messages", None),
            ("messages", [user("a")] * 5000),
        ]
    ]
    + [
        ({"messages": [{"role": "<|im_end|>", "content": "a"}]}, "messages[0].role"),
        ({"messages": [user("a"), user(None)]}, "messages[1].content"),
        ({"messages": [user([{"type": "image_url"}])]}, "messages[0].content[0].type"),
        ({"messages": [user("a"), {"role": "assistant", "tool_calls": [CALL]}]}, "messages[1].tool_calls"),
        ({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "tools[0].function.strict"),
        ({"messages": [user("a") | {"prefix": True}]}, "messages[0].prefix"),
        ({"logprobs": True, "top_logprobs": 20, "n": 20, "max_tokens": None}, "logprobs"),
        ({"press": "knorm", "compression_ratio": 1}, "compression_ratio"),
        ({"press": "auto", "compression_ratio": 0.5}, "compression_ratio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_is_refused_by_name(server, fields, name):
    error = error_of(server.call(CHAT, HELLO | fields))
    assert error["param"] == name and name in error["message"] and error["type"] == "invalid_request_error"


@pytest.mark.parametrize("prompt", ["", [], [[]], [1536], [-1], [1.5], [1, "a"], 7, None, ["a"] * 129])
def test_a_bad_prompt_is_refused(server, prompt):
    assert error_of(server.call(COMPLETIONS, {"prompt": prompt}))["param"] == "prompt"


def test_fields_that_ask_for_nothing_pass(server):
    neutral = {"frequency_penalty": 0.0, "logit_bias": {}, "response_format": {"type": "text"}, "tools": []}
    neutral |= {"user": "u", "prompt_cache_key": "k", "store": False, "top_k": -1, "unheard_of": None, "stop": None}
    # What vllm-router adds to a request
    neutral |= dict.fromkeys(["no_stop_trim", "continue_final_message", "return_hidden_states"], False)
    neutral |= dict.fromkeys(
        ["skip_special_tokens", "separate_reasoning", "stream_reasoning", "include_reasoning"], True
    )
    assert ask(server, [user("Hello")], **neutral).choices == ask(server, [user("Hello")]).choices


@pytest.mark.parametrize("length", [5000, 5_000_000])
def test_a_prompt_beyond_the_model_has_the_code_that_agents_look_for(client, length):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="any", messages=[user("7" * length)], stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_a_requests_press_names_no_file(server):
    presses = map(json.loads, run("presses", "--json").stdout.splitlines())
    # The options that are text and name no place. A new one must be judged.
    harmless = {"leverage_type", "agg_task", "agg_group", "agg_head"}
    refused = set()
    for press in presses:
        for option in {parameter["name"] for parameter in press["parameters"]} - harmless:
            messages = {
                error_of(server.call(CHAT, HELLO | {"press": f'{press["name"]}({option}="{place}")'}))[
                    "message"
                ].replace(place, "")
                for place in ("/dev/null", "/no/such")
            }
            assert len(messages) == 1, "the answer tells whether a file exists"
            message = messages.pop()
            assert any(cause in message for cause in ("reads a file", "must be", "expected the name of a press"))
            refused |= {press["name"]} if "reads a file" in message else set()
    assert {"qfilter", "kvzap", "expected_attention_stats", "proactive"} <= refused and "snapkv" not in refused
    for spec in ("adakv(QFilterPress)", "composed([knorm, kv-zap])", "adakv(press=qfilter)"):
        assert "reads a file" in error_of(server.call(CHAT, HELLO | {"press": spec}))["message"]


@pytest.mark.parametrize(
    "spec",
    [
        "kvzip(chunk_size=1)",
        "kvzip(chunk-size=1)",
        "block(knorm, block_size=1)",
        "expected_attention(n_future_positions=1000000)",
        "compactor(sketch_dimension=4096)",
        "snapkv(kernel_size=65535)",
        "composed(kvzip, kvzip, kvzip, kvzip)",
        "chunk(press=chunk(press=chunk(press=chunk(press=knorm))))",
        "knorm" + " " * 2000,
    ],
    ids=lambda spec: spec[:30],
)
def test_a_requests_press_asks_for_bounded_work(server, spec):
    assert "request" in error_of(server.call(CHAT, HELLO | {"press": spec}))["message"].split("is refused:")[1]


def test_a_request_cannot_name_the_servers_plugin():
    plugin = PROGRAM.parents[1] / "tests/libtwo_presses.so"
    name = "unseeded"
    with serve("--plugin", plugin, "--press", name, "--compression-ratio", 0.5) as server:
        assert server.call(CHAT, HELLO | {"compression_ratio": 0.25})[0] == 200
        assert "unknown press" in error_of(server.call(CHAT, HELLO | {"press": name}))["message"]


@pytest.mark.parametrize(
    "body, cause",
    [
        (b"", "invalid JSON"),
        (b'{"messages": ', "invalid JSON"),
        (b'{"prompt": "\xff"}', "invalid JSON"),
        (b'{"prompt": "\\ud800"}', "invalid JSON"),
        (b'{"prompt": "a"}\0', "NUL"),
        (b"[]", "JSON object"),
        (b"[" * 1_000_000, "nested deeper than 128"),
    ],
    ids=range(7),
)
def test_a_body_that_is_no_json_object_is_refused(server, body, cause):
    for path in (CHAT, COMPLETIONS, "/tokenize", "/detokenize"):
        assert cause in error_of(server.call(path, body))["message"]


def test_a_body_is_read_as_people_send_it(server):
    body = b"\xef\xbb\xbf" + json.dumps({"prompt": "The", "user": "u" * 10000}, indent=1).replace("\n", "\r\n").encode()
    for headers in ({"Content-Type": "application/x-www-form-urlencoded"}, {"Range": "bytes=0-5"}, {}):
        assert server.call(COMPLETIONS, body, headers)[0] == 200
    head = b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    assert raw(server, head + b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body))[0] == 200


def test_sizes_have_limits_that_are_told(server):
    post = b"POST /v1/completions HTTP/1.1\r\n"
    # Refused before any of the body is sent.
    assert "8 MiB" in error_of(raw(server, post + b"Content-Length: 9000000\r\n\r\n"), 413)["message"]
    chunks = b"Transfer-Encoding: chunked\r\n\r\n" + (b"100000\r\n" + b" " * (1 << 20) + b"\r\n") * 8 + b"1\r\n \r\n"
    assert "8 MiB" in error_of(raw(server, post + chunks), 413)["message"]
    for data in (post + b"X: " + b"a" * 9000 + b"\r\n\r\n", post + b"X: a\r\n" * 200 + b"\r\n", b"nonsense\r\n\r\n"):
        assert "8192 bytes" in error_of(raw(server, data))["message"]
    for header in ({"Content-Encoding": "gzip"}, {"Content-Type": "multipart/form-data; boundary=a"}):
        error_of(server.call(COMPLETIONS, {"prompt": "a"}, header), 415)
    wide = {"type": "function", "function": {"name": "f", "parameters": {str(i): 0 for i in range(600)}}}
    assert "512 keys" in error_of(server.call(CHAT, HELLO | {"tools": [wide]}))["message"]
    error_of(server.call("/v1/embeddings", {}), 404)
    error_of(server.call(CHAT), 405)
    error_of(server.call(CHAT, HELLO, {"Origin": "http://a.example"}), 403)


def test_no_value_in_any_place_is_a_server_error(server):
    odd = [None, True, -1, 0, 0.5, 2**63, -(2**63), 1e308, "", "a", "\0", [], [None], [[]], {}, {"a": {}}]
    messages = [user([{"type": "text", "text": "a", "prompt_cache_breakpoint": {}}])]
    messages.append({"role": "assistant", "content": "a", "name": "n", "tool_calls": [CALL]})
    common = {
        "model": "m",
        "n": 1,
        "seed": 1,
        "stop": ["a"],
        "top_k": 2,
        "top_p": 1,
        "temperature": 1,
        "press": "knorm",
    }
    common |= {"compression_ratio": 0.5, "cache_salt": "s", "stream_options": {"include_usage": True}}
    bodies = {
        CHAT: common | {"messages": messages, "tools": [WEATHER], "chat_template_kwargs": {"enable_thinking": True}},
        COMPLETIONS: common | {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 1},
        "/detokenize": {"tokens": [1, 2]},
    }
    draw = random.Random(0)
    statuses = set()
    for _ in range(900):
        path = draw.choice(list(bodies))
        holder = body = json.loads(json.dumps(bodies[path]))
        while True:
            key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not isinstance(holder[key], dict | list) or not holder[key] or draw.random() < 0.2:
                break
            holder = holder[key]
        holder[key] = draw.choice(odd)
        status, reply = server.call(path, body | {"max_tokens": 1})
        assert status in (200, 400), (body, reply)
        statuses.add(status)
    assert statuses == {200, 400}


def test_the_key_guards_all_but_health_and_metrics():
    with serve("--api-key", "right-key") as server:
        for key in ("wrong-key", "right-ke", "right-key2"):
            with pytest.raises(openai.AuthenticationError):
                client_of(server, key).models.list()
        for path in (CHAT, COMPLETIONS, "/tokenize", "/detokenize"):
            for headers in ({}, {"Authorization": "Bearer"}, {"Authorization": "right-key"}):
                error_of(server.call(path, HELLO, headers), 401)
        assert server.call(CHAT, HELLO, {"Authorization": "bearer right-key", "Origin": "http://a.example"})[0] == 200
        assert server.call("/health")[0] == 200 and server.metric("requests_running") == 0
        assert "-key" not in server.log()


def test_logs_and_metrics_hold_nothing_that_a_client_wrote(server):
    for fields in ({"messages": [user("SECRET")]}, {"press": "SECRET"}, {"SECRET": 1}, {"model": "SECRET"}):
        server.call(CHAT, HELLO | fields)
    for path in ("/SECRET", "/v1/models/SECRET", "/health?SECRET"):
        server.call(path)
    assert "answered" in server.log()
    assert "SECRET" not in server.log() + server.send("/metrics").getresponse().read().decode()


def test_flags_that_cannot_serve_are_refused_at_the_start(server, tmp_path):
    (tmp_path / "file").touch()
    for flags, cause in [
        (("--port", server.port), "already in use"),
        (("--port", 70000), "--port"),
        (("--host", ""), "--host"),
        (("--api-key", ""), "--api-key"),
        (("--cache-dir", tmp_path / "file"), "cannot make the folder"),
        (("--cache-dir", tmp_path, "--cache-dir-limit", "lots"), "--cache-dir-limit"),
        (("--press", "kvzip", "--budget", 100), "budget"),
    ]:
        done = run("serve", "--model", MODELS / "qwen3", *flags)
        assert done.returncode == 2 and cause in done.stderr, done.stderr
