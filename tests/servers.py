"""Real server processes, and what their tests share."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

from support import TESTS, shared

import keras_xformer as kx

GOLDEN = TESTS / "golden"

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "For a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Köln"]}, "days": {"enum": [1, 2]}},
            "required": ["city", "days"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def spoiled(value):
    """Copies of a JSON value, each with one part replaced by something odd."""
    yield from (None, True, -1, 0, 10**30, 1e308, "", "²", '"\\ud800"', "[" * 900 + "]" * 900)
    yield from ([], [[]], {}, {"": 1})
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for part in spoiled(value[key]):
                copy = value.copy()
                copy[key] = part
                yield copy


def assistant_checkpoint():
    from checkpoints import checkpoint

    return checkpoint("llama", max_position_embeddings=1024)


def assistant_file():
    """A small random Llama as ONNX. Its template knows no tools."""

    def write(path):
        kx.from_pretrained(assistant_checkpoint()[0]).export(path)

    return shared("assistant.onnx", write)


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        while not (found := re.search(r"Serving .* at (http://(.+):(\d+))\n", self.log)):
            assert process.poll() is None, self.log
            time.sleep(0.02)
        self.url, self.address = found[1], (found[2], int(found[3]))

    @property
    def log(self):
        return self._log.read_text()

    def send(self, path, body=None, **headers):
        """The status, the body and the headers."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error:
            response = error
        text, is_json = response.read().decode(), "json" in response.headers["content-type"]
        return response.status, json.loads(text) if is_json else text, response.headers

    def client(self, key="none"):
        """OpenAI's."""
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=direct
        )

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (\S+)$", self.send("/metrics")[1], re.MULTILINE)
        return float(found[1]) if found else 0

    def wait_for(self, name, condition):
        """Until the metric meets the condition."""
        for _ in range(3000):
            if condition(self.metric(name)):
                return
            time.sleep(0.01)
        raise AssertionError(f"{name} stays at {self.metric(name)}.")


@contextlib.contextmanager
def serving(*arguments, python=sys.executable, **environment):
    """By default, the process cannot import Keras or TensorFlow."""
    environment = {
        "PYTHONPATH": str(TESTS / "startup"),
        "ABSENT_MODULES": "keras tensorflow",
        **environment,
    }
    line = [python, "-m", "keras_xformer", "serve", *map(str, arguments), "--port", "0"]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as file:
        settings = {"stdout": file, "stderr": file, "env": os.environ | environment, "cwd": folder}
        with subprocess.Popen(line, **settings) as process:
            try:
                yield Server(process, log)
            finally:
                process.kill()
