import json
import os
import shutil
import subprocess
from pathlib import Path

import openai
from server_process import Server

ROOT = Path(__file__).parents[2]
PROGRAM = Path(os.environ.get("KVPRESS_PROGRAM", ROOT / "build/bin/kvpress"))
MODELS = ROOT / "tests/fixtures/conformance/models"
HANDBOOK = (ROOT / "examples/data/handbook.txt").read_text()
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "The", "max_tokens": 500_000, "ignore_eos": True, "stream": True}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": {"type": "object", "properties": {"town": {}, "day": {}}}},
}


def serve(*flags, model=MODELS / "qwen3", keys=None):
    return Server(PROGRAM, model, "--dtype", "float32", "--device", "cpu", *flags, keys=keys)


def client_of(server, key="unused"):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=key, max_retries=0)


def run(*arguments):
    return subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, text=True, timeout=120)


def user(text):
    return {"role": "user", "content": text}


def ask(server, messages, max_tokens=4, **fields):
    """A greedy answer through the official client."""
    return client_of(server).chat.completions.create(
        model="any",
        messages=messages,
        max_tokens=max_tokens,
        temperature=0,
        logprobs=True,
        extra_body={"ignore_eos": True, **fields},
    )


def logprobs_of(reply):
    return [token.logprob for token in reply.choices[0].logprobs.content]


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def tokens_of(server, **fields):
    status, reply = server.call("/tokenize", fields)
    assert status == 200, reply
    return reply["tokens"]


def patch_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def copy_model(folder, family="qwen3", **config):
    shutil.copytree(MODELS / family, folder, dirs_exist_ok=True)
    patch_json(folder / "config.json", **config)
    return folder
