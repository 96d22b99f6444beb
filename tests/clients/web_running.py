"""Running the JavaScript package in Node and Chromium, and the step files of its tests."""

import contextlib
import functools
import http.server
import json
import shutil
import subprocess
import threading

import onnx_ir as ir
import pytest
from playwright.sync_api import expect, sync_playwright
from support import ROOT, SMALL, TESTS, randomize, shared

import keras_xformer as kx
from keras_xformer.exporting.onnx_saving import save_onnx

NODE = ["node", "--liftoff-only"]  # Optimizing the WebAssembly takes longer than these runs do.
LLAMA = TESTS / "golden/3/llama.onnx"


def copy_package(folder):
    """With its dependencies, which are installed once."""

    def install(path):
        shutil.copytree(ROOT / "export/web", path, ignore=shutil.ignore_patterns("node_modules"))
        subprocess.run(["npm", "ci", "--no-audit", "--no-fund"], cwd=path, check=True)
        shutil.copy(TESTS / "clients/run-calls.js", path)

    source = shared("web", install)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("node_modules"))
    (folder / "node_modules").symlink_to(source / "node_modules")
    return folder


def node(web, *arguments, stdin=b""):
    """The exit status, the output and the errors."""
    done = subprocess.run([*NODE, *arguments], cwd=web, input=stdin, capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def script(web, code, request=None):
    """What a module prints, as JSON. It finds the `request` under that name."""
    start = 'const request = await (await import("node:stream/consumers")).json(process.stdin);'
    stdin = json.dumps(request, default=str).encode()
    status, output, errors = node(web, "--input-type=module", "-e", start + code, stdin=stdin)
    assert (status, errors) == (0, ""), errors
    return json.loads(output)


@functools.cache
def loaded(path):
    return kx.load(path, threads=1)


def step_file(quantize=None):
    """A random assistant with a context of 128 tokens."""

    def write(path):
        sizes = SMALL | {"num_layers": 2, "width": 96, "intermediate_dim": 160}
        tokenizer = loaded(LLAMA).tokenizer
        network = kx.DecoderOnly(len(tokenizer), **sizes)
        model = kx.LanguageModel(tokenizer, network=network, max_length=128)
        randomize(model, 0.15).export(path, quantize=quantize)

    return shared(f"web-steps-{quantize}.onnx", write)


def with_data_file(source, path):
    """A copy whose weights lie in a second file, as a large model's do."""
    save_onnx(ir.load(source), path, embedded=False)
    return path


class Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving_page(web):
    """A browser, and the address of the page."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    handler = functools.partial(Files, directory=web)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        sync_playwright() as playwright,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[f"--js-flags={NODE[1]}"]
        )
        yield browser, f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@contextlib.contextmanager
def opened(site, width=1100):
    """The page, which must ask no other server for anything, and throw nothing."""
    browser, address = site
    with browser.new_context(viewport={"width": width, "height": 600}) as context:
        page, requests, errors = context.new_page(), [], []
        context.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)
        expect(page.locator("#status")).to_have_text("Choose a model.")
        yield page
    others = [url for url in requests if not url.removeprefix("blob:").startswith(address)]
    assert others == errors == []
