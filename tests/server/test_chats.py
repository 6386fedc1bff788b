import pytest
from server_process import events_of, wait_until
from support import COMPLETIONS, ENDLESS, HANDBOOK, ask, cached, serve, tokens_of, user

AUTO = ("--press", "auto(shrink=8)")


def followed(messages, reply, text):
    return [*messages, {"role": "assistant", "content": reply.choices[0].message.content}, user(text)]


@pytest.mark.parametrize("flags", [AUTO, ("--press", "knorm", "--compression-ratio", 0.5)])
def test_an_idle_server_compresses_the_next_turn_ahead(flags):
    messages = [user(HANDBOOK[:1500])]
    with serve(*flags) as server:
        first = ask(server, messages)
        wait_until(lambda: server.metric("turns_ahead_total") == 1)
        messages = followed(messages, first, "And then?")
        warm, again, cold = ask(server, messages), ask(server, messages), ask(server, messages, cache_salt="cold")
    assert cached(warm) == cached(again) > 1000 and cached(cold) == 0
    assert warm.choices == cold.choices


def test_work_ahead_gives_way_to_a_request_and_goes_on_later(endless_model):
    messages = [user(HANDBOOK[:4000] * 4)]
    with serve(*AUTO, model=endless_model) as server:
        first = ask(server, messages)
        wait_until(lambda: server.metric("requests_running") == 1)
        other = server.send(COMPLETIONS, ENDLESS)
        events = events_of(other.getresponse())
        next(events)
        wait_until(lambda: server.metric("requests_running") == 1)
        assert server.metric("turns_ahead_total") == 0
        events.close()
        other.close()
        wait_until(lambda: server.metric("turns_ahead_total") == 1)
        second = ask(server, followed(messages, first, "And then?"))
    assert second.usage.prompt_tokens - cached(second) < 40


@pytest.mark.parametrize("press", ["auto(shrink=2)", "auto"])
def test_a_chat_far_beyond_the_limit_is_answered_within_it(press):
    messages = []
    for turn in range(4):
        messages += [user(HANDBOOK[200 * turn :][:200]), {"role": "assistant", "content": HANDBOOK[turn:][:60]}]
    messages.append(user(HANDBOOK[:700]))
    with serve("--press", press, "--cache-limit", "1MiB") as server:  # About 340 tokens
        first, again = (ask(server, messages, n=2) for _ in range(2))
        assert server.metric("cache_bytes") <= 1 << 20
    assert first.usage.prompt_tokens > 1300 and first.usage.completion_tokens == 8
    assert first.choices == again.choices and cached(again) > first.usage.prompt_tokens - 100
    assert any("older turns" in warning for warning in first.warnings)


def test_the_newest_message_is_made_to_fit_behind_a_system_prompt_that_nearly_fills_the_limit():
    system = {"role": "system", "content": HANDBOOK[:1700]}
    with serve(*AUTO, "--cache-limit", "4500KiB") as server:  # About 1,500 tokens
        assert 1320 < len(tokens_of(server, messages=[system])) < 1400
        for length in (100, 220, 700):
            assert ask(server, [system, user(HANDBOOK[:length])]).usage.completion_tokens == 4
