"""Runs `kvpress serve` on a free port of loopback, for its tests and its benchmark."""

import http.client
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self


def wait_until(condition: Callable[[], Any], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} seconds")
        time.sleep(0.01)


def events_of(response: http.client.HTTPResponse) -> Iterator[Any]:
    """The chunks of a streamed reply. Raises if it ends too soon."""
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.startswith(b"data: "):
            yield json.loads(line[len(b"data: ") :])
    raise EOFError("the stream has no [DONE]")


def document_message(document: str, question: str) -> dict[str, Any]:
    marked = {"type": "text", "text": document, "prompt_cache_breakpoint": {"mode": "explicit"}}
    return {"role": "user", "content": [marked, {"type": "text", "text": question}]}


class Server:
    def __init__(self, program: Path, model: Path | str, *flags: object, keys: str | None = None) -> None:
        self._log = tempfile.NamedTemporaryFile()
        command = [program, "serve", "--model", model, "--port", 0, *flags]
        environment = {name: value for name, value in os.environ.items() if name != "KVPRESS_API_KEY"}
        if keys is not None:
            environment["KVPRESS_API_KEY"] = keys
        self.process = subprocess.Popen([str(word) for word in command], stderr=self._log, env=environment)
        wait_until(lambda: "listening on" in self.log() or self.process.poll() is not None, 600)
        address = re.search(r"listening on http://127\.0\.0\.1:(\d+)", self.log())
        if not address:
            raise RuntimeError(f"the server ended with status {self.process.returncode}: {self.log()}")
        self.port = int(address[1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """Stops it as a service manager would, and raises unless that goes well."""
        try:
            if error_type is None:
                self.process.terminate()
                if self.process.wait(120) != 0:
                    raise RuntimeError(f"the server ended with status {self.process.returncode}: {self.log()[-4000:]}")
        finally:
            self.process.kill()
            self.process.wait()

    def log(self) -> str:
        return Path(self._log.name).read_text()

    def send(self, path: str, body: Any = None, headers: dict[str, str] | None = None) -> http.client.HTTPConnection:
        """A GET, or with a body a POST. Bytes go as they are."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def call(self, path: str, body: Any = None, headers: dict[str, str] | None = None) -> tuple[int, Any]:
        response = self.send(path, body, headers).getresponse()
        return response.status, json.load(response)

    def metric(self, name: str) -> float:
        lines = self.send("/metrics").getresponse().read().decode().splitlines()
        return float(dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))["kvpress_" + name])

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    def peak_resident_bytes(self) -> int:
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])

    def count(self, what: str) -> int:
        """Of its threads ("task") or its open files ("fd")."""
        return len(os.listdir(f"/proc/{self.process.pid}/{what}"))
