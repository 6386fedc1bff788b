import contextlib
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from server_process import events_of, wait_until
from soak import soak
from support import COMPLETIONS, ENDLESS, HANDBOOK, ask, serve, user


def test_company_changes_no_answer(server):
    questions = [[user(HANDBOOK[:length]), user("Why?")] for length in range(50, 2000, 80)]
    with ThreadPoolExecutor(len(questions)) as pool:
        together = list(pool.map(lambda messages: ask(server, messages, 30, cache_salt="together"), questions))
    for messages, reply in zip(questions, together):
        assert reply.choices == ask(server, messages, 30, cache_salt="alone").choices


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_is_cancelled_running_or_waiting(endless_model, stream):
    with serve("--batch-size", 1, model=endless_model) as server:
        running = server.send(COMPLETIONS, ENDLESS | {"stream": stream})
        wait_until(lambda: server.metric("requests_running") == 1)
        waiting = server.send(COMPLETIONS, ENDLESS | {"stream": stream, "n": 2})
        wait_until(lambda: server.metric("requests_waiting") == 2)
        waiting.close()
        wait_until(lambda: server.metric("cancelled_total") == 2)
        assert server.metric("requests_running") == 1
        running.close()
        wait_until(lambda: server.metric("cancelled_total") == 3)
        assert server.metric("cache_bytes") == server.metric("cache_reserved_bytes") == 0


def test_a_full_queue_answers_429(endless_model):
    with serve("--batch-size", 1, "--max-queue", 1, model=endless_model) as server:
        held = [server.send(COMPLETIONS, ENDLESS) for _ in range(2)]
        wait_until(lambda: server.metric("requests_running") + server.metric("requests_waiting") == 2)
        with pytest.raises(openai.RateLimitError) as caught:
            ask(server, [user("Hello")])
        assert caught.value.response.headers["Retry-After"] == "1" and server.call("/health")[0] == 200
        for connection in held:
            connection.close()
        wait_until(lambda: server.metric("cancelled_total") == 2)
        assert ask(server, [user("Hello")]).usage.completion_tokens == 4
        assert server.call(COMPLETIONS, {"prompt": "a", "n": 3})[0] == 400


def test_slow_readers_and_silent_connections_hold_up_no_one(server):
    silent = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(100)]
    answers = server.metric("request_duration_seconds_count")
    # Over 10 MB, which no socket's buffers hold.
    body = {"messages": [user("a")], "max_tokens": 1500, "n": 6, "logprobs": True, "top_logprobs": 20}
    slow = server.send("/v1/chat/completions", body | {"ignore_eos": True, "stream": True})
    wait_until(lambda: server.metric("request_duration_seconds_count") == answers + 6)
    assert ask(server, [user("Hello")]).usage.completion_tokens == 4
    chunks = events_of(slow.getresponse())
    assert sum(len(chunk["choices"][0]["logprobs"]["content"]) for chunk in chunks) == 9000
    for connection in silent:
        connection.close()


def test_a_long_prefill_stalls_no_other_answer(endless_model):
    with serve("--cache-limit", "8GiB", model=endless_model) as server:
        long = server.send("/v1/chat/completions", {"messages": [user("7" * 300_000), user("?")], "max_tokens": 1})
        wait_until(lambda: server.metric("cache_bytes") > 1e6)
        assert ask(server, [user("Hello")]).usage.completion_tokens == 4
        assert server.metric("requests_running") == 1
        long.close()
        wait_until(lambda: server.metric("cancelled_total") == 1)


def test_sigterm_finishes_what_was_taken(endless_model):
    with serve("--batch-size", 1, model=endless_model) as server:
        blocker = server.send(COMPLETIONS, ENDLESS)
        wait_until(lambda: server.metric("requests_running") == 1)
        streamed, whole = (server.send(COMPLETIONS, ENDLESS | {"max_tokens": 300, "stream": s}) for s in (True, False))
        wait_until(lambda: server.metric("requests_waiting") == 2)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.call("/health")[0] == 503)
        assert server.call(COMPLETIONS, {"prompt": "The"})[0] == 503
        blocker.close()
        assert list(events_of(streamed.getresponse()))[-1]["choices"][0]["finish_reason"] == "length"
        assert b'"completion_tokens":300' in whole.getresponse().read()
        assert server.process.wait(60) == 0


def test_a_request_that_trickles_in_holds_up_no_shutdown():
    with serve() as server, socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nX: ")
        assert server.call("/health")[0] == 200
        server.process.send_signal(signal.SIGTERM)

        def has_ended():
            with contextlib.suppress(ConnectionError):
                connection.sendall(b"a")
            return server.process.poll() is not None

        wait_until(has_ended, 50)


def test_finch_takes_little_memory_beside_the_cache(monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    with serve("--press", "finch", "--compression-ratio", 0.5) as server:
        ask(server, [user(HANDBOOK[:100])])
        wait_until(lambda: server.metric("turns_ahead_total") == 1)
        before = server.peak_resident_bytes()
        assert ask(server, [user(HANDBOOK[:2400])]).usage.prompt_tokens > 1800
        wait_until(lambda: server.metric("turns_ahead_total") == 2)
        assert server.peak_resident_bytes() - before < 40e6


def test_mixed_clients_lose_no_good_request_and_leave_no_memory_behind(monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)  # The memory is measured under the allocator that users have.
    with serve("--press", "auto(shrink=8)", "--cache-limit", "8MiB") as server:
        result = soak(server, seconds=6)
    assert not result.lost and result.counts["good"] > 10
    assert (result.after.threads, result.after.files) == (result.before.threads, result.before.files)
    assert result.after.resident_bytes - result.after.prefix_bytes < result.before.resident_bytes + 20e6
