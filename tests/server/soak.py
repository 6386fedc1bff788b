"""Drives a server with mixed clients, some leaving and some sending nonsense, and compares its memory before and after.

usage: PYTHONPATH=tools python tests/server/soak.py SECONDS PROGRAM MODEL [FLAGS OF SERVE...]
"""

import contextlib
import random
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from server_process import Server, document_message, events_of, wait_until

HANDBOOK = (Path(__file__).parents[2] / "examples/data/handbook.txt").read_text()
CHAT = "/v1/chat/completions"
CLIENTS = 8
NONSENSE = [b"{", b"[" * 100_000, b'{"messages": 7}', b'{"messages": [{}]}', b" " * 4_000_000, b'{"press": "qfilter"}']


@dataclass
class Footprint:
    resident_bytes: int
    prefix_bytes: int
    threads: int
    files: int


@dataclass
class Result:
    counts: Counter = field(default_factory=Counter)
    lost: list = field(default_factory=list)
    answers: dict = field(default_factory=dict)
    before: Footprint | None = None
    after: Footprint | None = None


def question(draw):
    """One of a fixed few, most of them on a few documents, so that answers can be compared."""
    number, asked = min(int(draw.expovariate(0.2)), 23), draw.choice(["\nWhat is it about?", "\nWho is named?"])
    messages = [document_message(HANDBOOK[200 * number :][:900], asked)]
    return (number, asked), {"messages": messages, "max_tokens": 16, "ignore_eos": True, "temperature": 0}


def good(server, draw, result):
    key, body = question(draw)
    if draw.random() < 0.5:
        text = server.call(CHAT, body)[1]["choices"][0]["message"]["content"]
    else:
        chunks = events_of(server.send(CHAT, body | {"stream": True}).getresponse())
        text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert result.answers.setdefault(key, text) == text, f"another answer to {key}"


def leaving(server, draw, result):
    body = question(draw)[1] | {"stream": draw.random() < 0.5, "max_tokens": 300, "n": draw.choice([1, 2])}
    connection = server.send(CHAT, body)
    time.sleep(draw.expovariate(4))
    connection.close()


def nonsense(server, draw, result):
    assert server.call(CHAT, draw.choice(NONSENSE))[0] == 400
    cut_off = b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{"
    with socket.create_connection(("127.0.0.1", server.port)) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(draw.choice([cut_off, draw.randbytes(5000)]))


def drive(server, seconds, result):
    def client(seed):
        draw, counts = random.Random(seed), Counter()
        while time.monotonic() < end:
            kind = draw.choice([good, good, good, leaving, nonsense])
            counts[kind.__name__] += 1
            try:
                kind(server, draw, result)
            except Exception as error:
                result.lost.append(f"{kind.__name__}: {error!r}")
        return counts

    end = time.monotonic() + seconds
    with ThreadPoolExecutor(CLIENTS) as pool:
        result.counts += sum(pool.map(client, [f"{seconds} {index}" for index in range(CLIENTS)]), Counter())


def footprint(server):
    wait_until(lambda: server.metric("requests_running") + server.metric("requests_waiting") == 0)
    prefix_bytes = int(server.metric("prefix_bytes"))
    time.sleep(2)  # An idle server gives its free memory back.
    return Footprint(server.resident_bytes(), prefix_bytes, server.count("task"), server.count("fd"))


def soak(server, seconds):
    result = Result()
    # The first answer pages the libraries in, and starts the model's threads.
    good(server, random.Random(0), result)
    result.before = footprint(server)
    drive(server, seconds, result)
    result.after = footprint(server)
    return result


if __name__ == "__main__":
    with Server(*sys.argv[2:]) as running:
        outcome = soak(running, float(sys.argv[1]))
        print(dict(outcome.counts), f"{running.metric('cancelled_total'):.0f} cancelled, {len(outcome.lost)} lost")
    for state in (outcome.before, outcome.after):
        print(f"{(state.resident_bytes - state.prefix_bytes) / 1e6:.1f} MB beside the prefixes: {state}")
    sys.exit("\n".join(outcome.lost) or 0)
