import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.chat import ChatCompletion
from server_process import Server, document_message
from support import (
    CHAT,
    HANDBOOK,
    MODELS,
    PROGRAM,
    ROOT,
    ask,
    cached,
    client_of,
    logprobs_of,
    run,
    serve,
    tokens_of,
    user,
)

SYSTEM = {"role": "system", "content": HANDBOOK[-500:]}
HALF = ("--press", "knorm", "--compression-ratio", 0.5)
# A token's cache has 3 KiB.
TIGHT = ("--cache-limit", "4MiB")


def about(number, question="Why?"):
    return [document_message(HANDBOOK[100 * number :][:800], question)]


@pytest.mark.parametrize(
    "press",
    [
        "none",
        "auto(shrink=8)",
        "kvzip(compression_ratio=0.5)",
        "adakv(snapkv(budget=90))",
        "finch(compression_ratio=0.5)",
        "decoding(knorm, target_size=50, compression_interval=8)",
    ],
)
def test_a_warm_answer_equals_a_cold_one(server, press):
    first_turn = [SYSTEM, *about(0)]
    second_turn = [*first_turn, {"role": "assistant", "content": HANDBOOK[2000:2400]}, user("And then?")]
    assert cached(ask(server, first_turn, press=press, cache_salt="warm")) == 0
    for number, messages in enumerate([[SYSTEM, *about(0, "When?")], second_turn, second_turn]):
        warm = ask(server, messages, 12, press=press, cache_salt="warm")
        cold = ask(server, messages, 12, press=press, cache_salt=f"cold {number}")
        assert cached(cold) == 0 and cached(warm) > len(tokens_of(server, prompt=HANDBOOK[:800] + SYSTEM["content"]))
        assert warm.choices == cold.choices
    assert warm.usage.prompt_tokens - cached(warm) < 40


def test_a_warm_answer_equals_a_cold_one_on_real_weights(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if run("bench", "--model", name, "--context-tokens", 1, "--new-tokens", 1, "--repeats", 1).returncode != 0:
        assert not os.environ.get("KVPRESS_REQUIRE_MODEL")
        pytest.skip("the real model is not downloaded")
    document = next(paragraph for paragraph in HANDBOOK.split("\n\n") if "Biscuit" in paragraph)
    with Server(PROGRAM, name, "--press", "auto(shrink=4)") as server:
        cold, warm = (ask(server, [document_message(document, "\n\nWhat is the cat called?")], 10) for _ in range(2))
    assert cached(cold) == 0 and cached(warm) > 64
    assert warm.choices == cold.choices and "Biscuit" in warm.choices[0].message.content


@pytest.mark.parametrize("length", [400, 1500])
@pytest.mark.parametrize(
    "flags",
    [
        ("--press", "auto(shrink=8)"),
        ("--cache-dtype", "int2"),
        ("--press", "decoding(knorm, target_size=9, compression_interval=4)"),
    ],
)
def test_the_system_prompt_and_the_newest_question_stay_exact(server, flags, length):
    messages = [SYSTEM, user(HANDBOOK[:length])]
    with serve(*flags) as lossy:
        assert logprobs_of(ask(lossy, messages, 6)) == pytest.approx(logprobs_of(ask(server, messages, 6)), abs=1e-4)
        later = [*messages, user("Why?")]
        assert logprobs_of(ask(lossy, later, 6)) != pytest.approx(logprobs_of(ask(server, later, 6)), abs=1e-4)


def test_a_long_question_is_fed_once_for_several_answers_and_otherwise_takes_no_room():
    with serve(*HALF) as server:
        question = [user(HANDBOOK[:1500])]
        ask(server, question)
        assert server.metric("prefix_bytes") < 100_000
        reply = ask(server, question, n=3)
        assert server.metric("cached_tokens_total") > 2 * (reply.usage.prompt_tokens - 20)


def test_plain_prompts_share_their_leading_blocks(server, client):
    tokens = tokens_of(server, prompt=HANDBOOK)
    counts = [
        cached(client.completions.create(model="any", prompt=prompt, extra_body={"cache_salt": "blocks"}))
        for prompt in (tokens[:600], tokens[:700], tokens[:300] + tokens[:300])
    ]
    assert counts == [0, 512, 256]


def test_tenants_and_presses_share_nothing():
    with serve(*HALF) as server:
        settings = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"compression_ratio": 0.25}, {"press": "none"}]
        assert [cached(ask(server, about(0), **fields)) for fields in settings] == [0] * 5
        assert all(cached(ask(server, about(0, "Who?"), **fields)) > 250 for fields in settings)
        assert (server.metric("prefix_hits_total"), server.metric("prefix_misses_total")) == (5, 5)


def test_requests_wait_their_turn_within_the_limit(server):
    with serve(*TIGHT) as tight, ThreadPoolExecutor(12) as pool:
        answers = [pool.submit(ask, tight, about(number), 100) for number in range(12)]
        seen = []
        while not all(answer.done() for answer in answers):
            seen.append((tight.metric("cache_bytes"), tight.metric("requests_waiting")))
        assert 2 << 20 < max(held for held, _ in seen) <= 4 << 20 and max(waiting for _, waiting in seen) > 0
        for number, answer in enumerate(answers):
            assert logprobs_of(answer.result()) == pytest.approx(logprobs_of(ask(server, about(number), 100)), abs=1e-4)

        with pytest.raises(openai.BadRequestError, match="cache_limit_exceeded"):
            ask(tight, about(0), 3000, stream=True)
        open_ended = ask(tight, about(0), openai.omit)
        assert open_ended.choices[0].finish_reason == "length" and "cache limit" in open_ended.warnings[0]


def test_a_reservation_that_goes_unused_costs_no_prefix():
    with serve(*TIGHT) as server:
        ask(server, about(0))
        first = client_of(server).completions.create(model="any", prompt="The", temperature=0).choices[0].text
        reply = client_of(server).completions.create(
            model="any", prompt="The", temperature=0, max_tokens=650, stop=first
        )
        assert reply.choices[0].finish_reason == "stop"
        assert cached(ask(server, about(0))) > 250


def test_prefixes_go_to_the_folder_and_outlive_a_restart(tmp_path):
    flags = (*HALF, *TIGHT, "--cache-dir", tmp_path / "new")
    with serve(*flags) as server:
        cold = [ask(server, about(number), cache_salt="tenant-secret") for number in range(8)]
        assert server.metric("prefix_disk_bytes") > 0
        again = ask(server, about(0), cache_salt="tenant-secret")
        assert cached(again) > 250 and again.choices == cold[0].choices and server.metric("prefix_disk_hits_total") == 1
    assert (tmp_path / "new").stat().st_mode & 0o077 == 0
    assert all(b"tenant-secret" not in file.read_bytes() for file in (tmp_path / "new").iterdir())
    with serve(*flags) as server:
        assert cached(ask(server, about(7))) == 0
        for number in range(8):
            warm = ask(server, about(number), cache_salt="tenant-secret")
            assert cached(warm) > 250 and warm.choices == cold[number].choices
    with serve(*flags, "--weights", "int8") as other_model:
        assert cached(ask(other_model, about(0), cache_salt="tenant-secret")) == 0


def test_the_folder_keeps_to_its_limit_and_leaves_other_files_alone(tmp_path):
    (tmp_path / "notes.safetensors").write_text("mine")
    flags = (*HALF, "--cache-dir", tmp_path, "--cache-dir-limit", "2MB")
    with serve(*flags) as server:
        for number in range(8):
            ask(server, about(number))
    assert 1e6 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 2e6
    assert (tmp_path / "notes.safetensors").read_text() == "mine"
    with serve(*flags) as server:
        assert cached(ask(server, about(7))) > 250 > cached(ask(server, about(0)))


def test_a_changed_asset_does_not_find_the_old_prefixes(tmp_path):
    asset = tmp_path / "filters.safetensors"
    shutil.copy(ROOT / "tests/fixtures/conformance/assets/qfilter.safetensors", asset)
    flags = ("--press", f'qfilter(path="{asset}")', "--compression-ratio", 0.5, "--cache-dir", tmp_path / "prefixes")
    counts = []
    for is_changed in (False, False, True):
        if is_changed:
            asset.write_bytes(asset.read_bytes()[:-4] + bytes(4))
        with serve(*flags) as server:
            counts.append(cached(ask(server, about(0), compression_ratio=0.25)))
    assert counts[0] == counts[2] == 0 < counts[1]


def test_a_prefix_folder_of_version_1_still_serves(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/formats/prefixes-v1", tmp_path, dirs_exist_ok=True)
    messages = [document_message("The boat comes on Thursday.", " When?")]
    with serve(*HALF, "--cache-dir", tmp_path) as server:
        without_key = server.call(CHAT, {"messages": messages, "max_tokens": 4, "temperature": 0, "logprobs": True})
        warm, cold = ChatCompletion(**without_key[1]), ask(server, messages)
        assert cached(warm) > 15 and server.metric("prefix_disk_hits_total") == 1
        assert logprobs_of(warm) == pytest.approx(logprobs_of(cold), abs=1e-4)


def test_a_full_disk_keeps_the_newest_prefixes(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    launcher = tmp_path / "on-a-small-disk"
    launcher.write_text(
        f'#!/bin/sh\nexec unshare -rm sh -c \'mount -t tmpfs -o size=4m none {disk} && exec "$0" "$@"\' {PROGRAM} "$@"\n'
    )
    launcher.chmod(0o755)
    if subprocess.run([launcher, "--version"], capture_output=True).returncode != 0:
        pytest.skip("this machine lets no process mount a disk of its own")
    with Server(launcher, MODELS / "qwen3", "--cache-dir", disk, "--cache-limit", "3MiB") as server:
        documents = [[document_message(f"{i} {HANDBOOK[:600]}", " Why?")] for i in range(16)]
        for messages in documents:
            ask(server, messages)
        assert cached(ask(server, documents[9])) > 100 and server.metric("prefix_disk_hits_total") == 1
        assert cached(ask(server, documents[0])) < 100
        assert "cannot be saved" not in server.log()
