"""The Node command and the browser page of `export/web` against Python."""

import base64
import functools
import http.server
import io
import json
import random
import shutil
import subprocess
import threading

import onnx
import pytest
import sentencepiece
import tokenizers
from playwright.sync_api import expect, sync_playwright
from sentencepiece import sentencepiece_model_pb2
from support import ROOT, SMALL, TESTS, randomize, word_pairs
from tokenizers import decoders, normalizers, pre_tokenizers

import keras_xformer as kx
from keras_xformer.runtime.manifest import FORMAT_VERSION, MANIFEST
from keras_xformer.tasks.search_options import MAX_BEAMS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("node"), reason="needs node on the PATH"),
]

NODE = ["node", "--liftoff-only"]  # Optimizing the WebAssembly takes longer than these runs do.
GOLDEN = TESTS / "golden"
OLD, T5 = GOLDEN / "1" / "translator.onnx", GOLDEN / "2" / "t5.onnx"
MARKUP = "<b>dog</b> <img src=x onerror=window.broken=1> $& <!--"
CORPUS = [*word_pairs(100)[0], *word_pairs(100)[1], "Größe ΟΔΟΣ İstanbul café, aaaa.", MARKUP]
TEXTS = [
    "red cat",
    "",
    "Big gru\u0308n house, cafe\u0301 Vie\u0323\u0302t",
    "cat 🐈 👩\u200d👧 猫と犬",
    "\ufeff small\u00a0\u00a0dog\tand\u3000cat\u0085red\u2028big\u2581house ",
    " \u2003\t",
    "dog </s> cat <pad> <unk> <0x41> <extra_id_0>",
    MARKUP,
]


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients") / "web"
    shutil.copytree(ROOT / "export/web", folder, ignore=shutil.ignore_patterns("node_modules"))
    subprocess.run(["npm", "ci", "--no-audit", "--no-fund"], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    fresh = tmp_path_factory.mktemp("clients") / "fresh.onnx"
    model = kx.Translator(kx.Tokenizer.train(CORPUS, 600), **SMALL, max_length=80)
    model.set_search_options(num_beams=2, max_new_tokens=12, repetition_penalty=3.0)
    randomize(model, 0.6).export(fresh)
    return {"old": OLD, "t5": T5, "fresh": fresh}


def node(web, *arguments, stdin=b""):
    """The exit status, the output and the errors."""
    done = subprocess.run([*NODE, *arguments], cwd=web, input=stdin, capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def printed(path, texts, **options):
    return "".join(f"{text}\n" for text in kx.load(path, threads=1).translate(texts, **options))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"num_beams": beams}) for name in ("old", "t5", "fresh") for beams in (1, 4)),
        ("fresh", {"max_new_tokens": 30, "length_penalty": -1.5, "repetition_penalty": 1.5}),
        ("t5", {"no_repeat_ngram_size": 2}),
    ],
    ids=str,
)
def test_node_gives_pythons_translations(web, models, name, options):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    expected = printed(models[name], TEXTS, **options)
    assert len(set(expected.split("\n"))) > 2  # The model does read its input.
    assert node(web, "translate.mjs", models[name], *TEXTS, *flags) == (0, expected, "")


def test_each_line_of_input_gives_one_of_output(web, models):
    texts = [*TEXTS, "red\rcat\0"]
    result = node(web, "translate.mjs", models["fresh"], stdin="\r\n".join(texts).encode())
    assert result == (0, printed(models["fresh"], texts), "")


def test_a_closed_pipe_ends_quietly(web):
    command = [*NODE, web / "translate.mjs", OLD, "red", "cat"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def edited(path, **fields):
    """Write the golden translator with these changes to its manifest, or else with no metadata."""
    model = onnx.load(OLD)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    metadata[MANIFEST] = json.dumps(json.loads(metadata[MANIFEST]) | fields)
    onnx.helper.set_model_props(model, metadata if fields else {})
    onnx.save(model, path)
    return path


def test_a_mistake_is_one_line(web, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(OLD.read_bytes()[:5000])
    later = edited(tmp_path / "later.onnx", format_version=FORMAT_VERSION + 1)
    short = edited(tmp_path / "short.onnx", max_length=3)
    for arguments, stdin, message in (
        ([], b"", "Usage"),
        (["absent.onnx"], b"", "no such file"),
        (["index.html"], b"", "not an ONNX file"),
        ([tmp_path / "cut.onnx"], b"", "cut short"),
        ([edited(tmp_path / "foreign.onnx")], b"", "not exported by keras_xformer"),
        ([later], b"", f"version {FORMAT_VERSION + 1}, but this client reads up to"),
        ([GOLDEN / "1" / "tagger.onnx"], b"", "task is tag"),
        ([OLD, "--beams=2"], b"", "--beams"),
        ([OLD, "--num-beams=1.5"], b"", f"num_beams must be an integer from 1 to {MAX_BEAMS}."),
        ([OLD, "--repetition-penalty=2"], b"", "no repetition_penalty option"),
        ([OLD], "grün".encode("cp1252"), "utf-8"),
        ([short], b"red cat\nred red cat", "Line 2: The text has 4 tokens"),
        ([short, "cat" * 100], b"", "300 characters, but the model takes at most 3 tokens"),
    ):
        status, _, errors = node(web, "translate.mjs", *arguments, stdin=stdin)
        assert (status, errors.count("\n")) == (1, 1) and message in errors, errors


def unigram():
    """As T5's, with SentencePiece's normalization table."""
    written, model = io.BytesIO(), sentencepiece_model_pb2.ModelProto()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS + TEXTS),
        model_writer=written,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    model.ParseFromString(written.getvalue())
    engine = tokenizers.Tokenizer(
        tokenizers.models.Unigram([(piece.piece, piece.score) for piece in model.pieces], 0)
    )
    engine.normalizer = normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    engine.pre_tokenizer, engine.decoder = pre_tokenizers.Sequence(steps), decoders.Metaspace()
    engine.add_special_tokens(["<unk>", "</s>"])
    return engine.to_str()


def byte_level():
    """As BART's."""
    engine = tokenizers.ByteLevelBPETokenizer()
    texts = [*CORPUS, *TEXTS, "\x85.\ufeff. \x85 \ufeff"]
    engine.train_from_iterator(texts, min_frequency=1, special_tokens=["</s>"], show_progress=False)
    return engine.to_str()


TOKENIZERS = {
    "bytes": lambda: kx.Tokenizer.train(CORPUS, 600).to_json(),
    "no bytes": lambda: kx.Tokenizer.train(CORPUS, 200).to_json(),
    "lower case": lambda: kx.Tokenizer.train(CORPUS, 600, lowercase=True).to_json(),
    "spaces kept": lambda: kx.Tokenizer.train(CORPUS, 600, keep_spaces=True).to_json(),
    "unigram": unigram,
    "byte level": byte_level,
}
PARTS = [
    *"aeΣςİß.'猫🐈ﬁ²～한ｶﾞ  \t\n\r\0\x85\xa0\xad",
    *"\u0301\u0308\u1100\u1161\u200b\u200d\u2028\u2581\u3000\ufe0f\ufeff\ufffd",
    *("</s>", "<unk>", "<0x41>", " cat", "ΟΔΟΣ", "aaa"),
]
TOKENIZE = """
    import { json } from "node:stream/consumers";
    import { Tokenizer } from "./tokenizer.js";
    const { definition, texts, rows } = await json(process.stdin);
    const tokenizer = new Tokenizer(definition);
    const encoded = texts.map((text) => tokenizer.encode(text));
    console.log(JSON.stringify([encoded, rows.map((ids) => tokenizer.decode(ids))]));
"""


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_ids_and_decoding_are_pythons(web, kind):
    definition, draw = TOKENIZERS[kind](), random.Random(0)
    engine = tokenizers.Tokenizer.from_str(definition)
    texts = TEXTS + ["".join(draw.choices(PARTS, k=draw.randint(1, 8))) for _ in range(1000)]
    ids = [engine.encode(text).ids for text in texts]
    # Random ids hold broken UTF-8, special tokens and, as T5's may, ids without a piece.
    rows = ids + [draw.choices(range(engine.get_vocab_size() + 4), k=n % 9) for n in range(1000)]
    request = json.dumps({"definition": definition, "texts": texts, "rows": rows}).encode()
    status, output, errors = node(web, "--input-type=module", "-e", TOKENIZE, stdin=request)
    assert status == 0, errors
    encoded, decoded = json.loads(output)
    assert [text for text, a, b in zip(texts, encoded, ids, strict=True) if a != b] == []
    assert decoded == engine.decode_batch(rows)


def test_the_guides_module_example(web):
    code = (ROOT / "docs/javascript.md").read_text("utf-8").split("```js")[1].split("```")[0]
    code = code.replace("./export/web/", "./").replace("en-de.onnx", OLD.as_posix())
    expected = printed(OLD, ["The cat got fat."], num_beams=4)
    assert node(web, "--input-type=module", "-e", code) == (0, expected, "")


@pytest.fixture
def page(web):
    """The page, which must ask no other server for anything, and throw nothing."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=web)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        sync_playwright() as playwright,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, errors = [], []
        page.context.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)
        yield page
        server.shutdown()
    assert [url for url in requests if not url.startswith(address)] == errors == []


def status(page):
    """The page's message, once it has finished its job."""
    expect(page.locator("#file")).to_be_enabled(timeout=60_000)
    return page.text_content("#status")


def translate(page, texts, beams=None):
    page.fill("#source", "\n".join(texts))
    page.fill("#beams", str(beams or ""))
    page.click("#translate")
    return status(page)


def test_the_page_gives_pythons_translations(page, models):
    for path in models.values():
        page.set_input_files("#file", path)
        assert status(page) == f"{path.name} is ready."
        for beams in (None, 1, 4):
            assert translate(page, TEXTS, beams).startswith("Translated")
            assert page.text_content("#translation") + "\n" == printed(path, TEXTS, num_beams=beams)
            assert page.locator("#translation *").count() == 0


def drop(page, name, data):
    script = """([name, bytes]) => {
        const dataTransfer = new DataTransfer();
        const data = Uint8Array.from(atob(bytes), (character) => character.charCodeAt(0));
        dataTransfer.items.add(new File([data], name));
        document.dispatchEvent(new DragEvent("drop", {dataTransfer}));
    }"""
    page.evaluate(script, [name, base64.b64encode(data).decode()])
    return status(page)


def test_the_page_takes_a_dropped_file_and_explains_mistakes(page):
    assert "not an ONNX file" in drop(page, "notes.txt", b"red cat")
    assert page.is_disabled("#translate")
    assert drop(page, MARKUP, OLD.read_bytes()) == f"{MARKUP} is ready."
    assert translate(page, ["cat", "cat " * 2000]).startswith("Line 2: The text has 2001 tokens")
    assert translate(page, ["cat"], MAX_BEAMS + 1).startswith("num_beams must be")
    assert translate(page, ["red cat"]).startswith("Translated")
    assert page.text_content("#translation") == "rot Katze"
    assert (page.locator("b, img").count(), page.evaluate("window.broken")) == (0, None)
