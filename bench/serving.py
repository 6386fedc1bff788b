"""Measures `kvpress serve` under a press, each figure beside its baseline of the same run.

usage: PYTHONPATH=tools python bench/serving.py PROGRAM MODEL SQUAD_FILE

SQUAD_FILE has articles and questions in SQuAD's layout, as XQuAD does. Run nothing else meanwhile.
"""

import argparse
import itertools
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from server_process import Server, document_message, events_of, wait_until

DOCUMENT_TOKENS = 2000
CLIENTS = 8
NEW_TOKENS = 128
ROUNDS = 3


@dataclass(frozen=True)
class Document:
    text: str
    questions: list[str]


@dataclass(frozen=True)
class Reply:
    text: str
    cached_tokens: int
    arrivals: list[float]  # Of its chunks, in seconds since it was asked for


def read_documents(file: Path, server: Server) -> list[Document]:
    """Runs of paragraphs. Each starts at another, so none can reuse another's cache."""
    paragraphs = [paragraph for article in json.loads(file.read_text())["data"] for paragraph in article["paragraphs"]]
    documents = []
    for first in range(len(paragraphs)):
        run = (paragraphs[first:] + paragraphs[:first])[:40]
        tokens = server.call("/tokenize", {"prompt": "\n\n".join(paragraph["context"] for paragraph in run)})[1][
            "tokens"
        ]
        text = server.call("/detokenize", {"tokens": tokens[:DOCUMENT_TOKENS]})[1]["prompt"]
        documents.append(Document(text, [qa["question"] for paragraph in run[:4] for qa in paragraph["qas"]]))
    return documents


def ask(server: Server, document: Document, question: int, **fields: object) -> Reply:
    message = document_message(document.text, "\n\nAnswer briefly. " + document.questions[question])
    body = {"messages": [message], "temperature": 0, "max_tokens": 24, "stream": True}
    start = time.perf_counter()
    response = server.send("/v1/chat/completions", body | fields | {"stream_options": {"include_usage": True}})
    *chunks, (last, _) = ((chunk, time.perf_counter() - start) for chunk in events_of(response.getresponse()))
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk, _ in chunks)
    return Reply(text, last["usage"]["prompt_tokens_details"]["cached_tokens"], [seconds for _, seconds in chunks])


def is_warm(reply: Reply) -> bool:
    return reply.cached_tokens > 0.95 * DOCUMENT_TOKENS


def fill(server: Server, documents: list[Document]) -> list[Reply]:
    """Asks of one document after another, until one has had to go."""
    replies: list[Reply] = []
    held = 0.0
    for document in documents:
        replies.append(ask(server, document, 0))
        before, held = held, server.metric("prefix_bytes")
        if held - before < 0.5 * held / len(replies):
            return replies
    raise SystemExit("all the documents fit; give a smaller --cache-limit")


def warm_replies(server: Server, documents: list[Document]) -> list[Reply]:
    """A new question for each, from the newest, for as long as they are warm."""
    return list(itertools.takewhile(is_warm, (ask(server, document, 1) for document in reversed(documents))))


def tokens_a_second(server: Server, documents: list[Document], question: int) -> tuple[float, float]:
    """From the first request to the last token, and from when all clients have had their first."""
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        replies = list(
            pool.map(lambda own: ask(server, own, question, max_tokens=NEW_TOKENS, ignore_eos=True), documents)
        )
    seconds = time.perf_counter() - start
    assert all(map(is_warm, replies))
    all_begun = max(reply.arrivals[0] for reply in replies)
    earlier_tokens = sum(arrival <= all_begun for reply in replies for arrival in reply.arrivals)
    return CLIENTS * NEW_TOKENS / seconds, (CLIENTS * NEW_TOKENS - earlier_tokens) / (seconds - all_begun)


def bench_tokens_a_second(program: Path, model: str, press: str) -> float:
    sizes = f"--context-tokens {DOCUMENT_TOKENS} --new-tokens {NEW_TOKENS} --batch-size {CLIENTS} --repeats 1"
    command = [str(program), "bench", "--model", model, "--press", press, "--json", *sizes.split()]
    return float(json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["decode_tok_s"])


def gaps_beside_prefill(server: Server, warm: Document, cold: Document) -> list[float]:
    with ThreadPoolExecutor(1) as pool:
        talking = pool.submit(ask, server, warm, 0, max_tokens=400, ignore_eos=True)
        time.sleep(0.5)
        busy_seconds = ask(server, cold, 0, cache_salt="cold").arrivals[0]
    arrivals = [seconds for seconds in talking.result().arrivals if 0.5 < seconds < 0.5 + busy_seconds]
    return [later - earlier for earlier, later in itertools.pairwise(arrivals)]


def measure_clients(arguments: argparse.Namespace, press: str, documents: list[Document]) -> None:
    with Server(arguments.program, arguments.model, "--press", press) as server:
        for document in documents:
            ask(server, document, 0)
        for number in range(ROUNDS):
            whole, begun = tokens_a_second(server, documents, 1 + number)
            bench = bench_tokens_a_second(arguments.program, arguments.model, press)
            print(
                f"{press}: {whole:.0f} tokens a second with {CLIENTS} clients, {whole / bench:.0%} of bench; "
                f"{begun:.0f} once all have begun, {begun / bench:.0%}",
                flush=True,
            )


def seconds_to_next_turn(server: Server, result: Document, works_ahead: bool) -> float:
    """To the first token of the turn after a long result, once the server is idle."""
    messages = [{"role": "user", "content": f"The search found this:\n{result.text}\n\n{result.questions[0]}"}]
    body = {"temperature": 0, "max_tokens": 24, "cache_salt": "turns"}
    done = server.metric("turns_ahead_total")
    reply = server.call("/v1/chat/completions", body | {"messages": messages})[1]["choices"][0]["message"]
    wait_until(lambda: not works_ahead or server.metric("turns_ahead_total") > done, 600)
    messages += [reply, {"role": "user", "content": result.questions[1]}]
    start = time.perf_counter()
    server.call("/v1/chat/completions", body | {"messages": messages, "max_tokens": 1})
    seconds = time.perf_counter() - start
    wait_until(lambda: not works_ahead or server.metric("turns_ahead_total") > done + 1, 600)
    return seconds


def measure_next_turns(arguments: argparse.Namespace, press: str) -> float:
    with Server(arguments.program, arguments.model, "--press", press) as server:
        results = read_documents(arguments.squad_file, server)[::40][:5]
        seconds = median(seconds_to_next_turn(server, result, press != "none") for result in results)
    print(f"{press}: first token of the turn after a long result in {seconds:.3f} s", flush=True)
    return seconds


def measure(arguments: argparse.Namespace, press: str) -> tuple[int, float, float]:
    """Prints its rows. Returns the warm documents, and the seconds to a cold and to a warm first token."""
    with Server(arguments.program, arguments.model, "--press", press, "--cache-limit", arguments.cache_limit) as server:
        documents = read_documents(arguments.squad_file, server)
        cold = fill(server, documents)
        warm = warm_replies(server, documents[: len(cold)])
        gaps = gaps_beside_prefill(server, documents[len(cold) - len(warm)], documents[-1])
    cold_seconds, warm_seconds = (median(reply.arrivals[0] for reply in replies) for replies in (cold, warm))
    print(
        f"{press}: {len(warm)} warm documents; first token after {cold_seconds:.2f} s cold, {warm_seconds:.3f} s warm"
    )
    print(f"{press}: beside a cold document, tokens {median(gaps):.3f} s apart, and at most {max(gaps):.2f} s")
    for document, reply in zip(documents[:6], cold):
        print(f"{press}: {document.questions[0]} -> {reply.text!r}")
    measure_clients(arguments, press, documents[:CLIENTS])
    return len(warm), cold_seconds, warm_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("model")
    parser.add_argument("squad_file", type=Path)
    parser.add_argument("--press", default="auto(shrink=8)")
    parser.add_argument("--cache-limit", default="280MiB")
    arguments = parser.parse_args()
    next_turn = measure_next_turns(arguments, arguments.press) / measure_next_turns(arguments, "none")
    print(f"the turn after a long result starts in {next_turn:.2f} of the time that it takes without a press")
    plain_count, plain_seconds, _ = measure(arguments, "none")
    count, _, warm_seconds = measure(arguments, arguments.press)
    print(f"{count / plain_count:.1f} times the warm documents")
    print(f"a warm first token in {warm_seconds / plain_seconds:.3f} of an uncompressed cold one's time")


if __name__ == "__main__":
    main()
