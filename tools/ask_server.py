"""Ask `kvpress serve` about a document under auto, and again from its cache. Fail on a warning or another answer."""

import argparse
import sys
from pathlib import Path

from server_process import Server, document_message


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("program", "model", "document"):
        parser.add_argument(name, type=Path)
    parser.add_argument("device")
    options = parser.parse_args()
    message = document_message(options.document.read_text(encoding="utf-8"), "\nWhat is the cat called?")
    request = {"model": "any", "messages": [message], "max_tokens": 12, "temperature": 0}
    with Server(options.program, options.model, "--device", options.device, "--press", "auto(shrink=8)") as server:
        replies = [server.call("/v1/chat/completions", request) for _ in range(2)]
    print(*replies, sep="\n")
    if any(status != 200 or "warnings" in reply for status, reply in replies):
        return 1
    cold, warm = (reply for _, reply in replies)
    return int(warm["choices"] != cold["choices"] or warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 0)


if __name__ == "__main__":
    sys.exit(main())
