"""Thinking and tool calls, however a model's tokens cut them."""

import json
import random

import pytest
from scripted_model import cue, write_scripted_model
from support import WEATHER, client_of, serve, user

OSLO = '<tool_call>\n{"name": "weather", "arguments": {"town": "Oslo", "day": 2}}\n</tool_call>'
BARE = '<tool_call>{"name": "time"}'
BROKEN = "See <tool_call>\n{no json}</tool_call> here"
CALLS = [("weather", {"town": "Oslo", "day": 2}), ("time", {})]
# What the model says; then its reasoning, content and calls.
CASES = [
    ("  Just <b>text</b> <tool \n", None, "  Just <b>text</b> <tool \n", []),
    ("\n<think>\nHm, a < b.\n</think>\n\nYes. ", "Hm, a < b.", "Yes. ", []),
    ("<think>Never done </thi", "Never done </thi", "", []),
    ("Tags like <think> stay.", None, "Tags like <think> stay.", []),
    (OSLO + "\n", None, None, CALLS[:1]),
    (f"<think>{BARE}</think>I will look.\n\n{OSLO}\n{BARE}", BARE, "I will look.", CALLS),
    (BROKEN, None, BROKEN, []),
]


def cut(text, seed):
    places = range(2 + seed % 2, len(text) - 1, 2)
    ends = sorted(random.Random(seed).sample(places, min(len(places), [0, 8, 40, 40][seed])))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)])]


def answer(client, script, **fields):
    """The reasoning, content, calls and reason, which must be the same in a stream."""
    fields = dict(model="any", messages=[user("?") | {"name": cue(script)}], temperature=0, **fields)
    whole = client.chat.completions.create(**fields).choices[0]
    with client.chat.completions.stream(**fields) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot.choices[0]

    def summary(choice):
        calls = choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        listed = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        return getattr(choice.message, "reasoning_content", None), listed, choice.finish_reason

    assert summary(streamed) == summary(whole) and streamed.message.content == (whole.message.content or "")
    reasoning, calls, reason = summary(whole)
    return reasoning, whole.message.content, calls, reason


@pytest.mark.parametrize("seed", range(4))
def test_a_reply_is_split_alike_wherever_its_tokens_end(tmp_path, seed):
    with serve(model=write_scripted_model(tmp_path, [cut(case[0], seed) for case in CASES])) as server:
        for index, (_, reasoning, content, calls) in enumerate(CASES):
            expected = (reasoning, content, calls, "tool_calls" if calls else "stop")
            assert answer(client_of(server), index, tools=[WEATHER]) == expected


def test_special_tags_open_thinking_and_fields_that_limit_calls(tmp_path):
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    scripts = [[tags[0], "Hm", tags[1], tags[2], '{"name": "time"}', tags[3]], ["\nHm", tags[1], "Yes"], [OSLO, BARE]]
    with serve(model=write_scripted_model(tmp_path, scripts, special=tags)) as server:
        client = client_of(server)
        assert answer(client, 0, tools=[WEATHER]) == ("Hm", None, CALLS[1:], "tool_calls")
        thinks = {"chat_template_kwargs": {"enable_thinking": True}}
        assert answer(client, 1, extra_body=thinks) == ("Hm", "Yes", [], "stop")
        assert answer(client, 1, extra_body=thinks, max_tokens=1) == ("Hm", "", [], "length")
        assert answer(client, 2, tools=[WEATHER], parallel_tool_calls=False)[2] == CALLS[:1]
        assert (
            answer(client, 2)
            == answer(client, 2, tools=[WEATHER], tool_choice="none")
            == (None, OSLO + BARE, [], "stop")
        )


def test_arguments_reach_the_client_as_the_model_wrote_them(tmp_path):
    written = '{"id": 89441000302145698713, "n": [-1%s, 0.10000000000000000001], "s": "\\"},"}' % ("0" * 400)
    calls = [
        f'{{"arguments": {written}, "name": "f"}}',
        f'{{"name": "f", "x": {{"parameters": 1}}, "parameters" : {written} }}',
        json.dumps({"name": "f", "arguments": written}),
    ]
    with serve(model=write_scripted_model(tmp_path, [[f"<tool_call>{call}"] for call in calls])) as server:
        for index in range(len(calls)):
            reply = client_of(server).chat.completions.create(
                model="any", messages=[user("?") | {"name": cue(index)}], temperature=0, tools=[WEATHER]
            )
            assert reply.choices[0].message.tool_calls[0].function.arguments == written


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
def test_stop_strings_are_about_the_content(tmp_path, special):
    script = ["<think>", "Q: hm Q", "</think>", "\n\nYes.", OSLO, "Then", "<|next|>", "no. Q: more"]
    with serve(model=write_scripted_model(tmp_path, [script], special=["<|next|>", *special])) as server:
        for stop, content in (["Q:", "\n", "Oslo"], "Yes.Thenno. "), (["<|next|>"], "Yes.Then"):
            assert answer(client_of(server), 0, tools=[WEATHER], stop=stop)[:3] == ("Q: hm Q", content, CALLS[:1])
