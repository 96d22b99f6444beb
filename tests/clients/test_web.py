"""The JavaScript package in `export/web`, its command and its page, against Python."""

import base64
import io
import json
import random
import re
import shutil
import subprocess
import tarfile

import onnx
import pytest
import sentencepiece
import tokenizers
from clients import web_calls
from clients.web_calls import CALLS, MISTAKES, python_result, task_files, utf16_offset
from clients.web_running import (
    LLAMA,
    NODE,
    copy_package,
    loaded,
    node,
    opened,
    script,
    serving_page,
    step_file,
    with_data_file,
)
from page_checks import CHECKS, WIDTHS
from playwright.sync_api import expect
from sentencepiece import sentencepiece_model_pb2
from stand_in_assistants import tokenizer_for
from stand_in_translators import PARAGRAPHS, Scripted
from support import ROOT, SMALL, TESTS, TEXT_TASKS, randomize, word_pairs, word_pieces
from tokenizers import decoders, normalizers, pre_tokenizers, processors

import keras_xformer as kx
from keras_xformer.generation.options import MAX_BEAMS
from keras_xformer.inputs.tokenizer import CheckpointTokenizer, restore
from keras_xformer.runtime.manifest import FORMAT_VERSION, MANIFEST
from keras_xformer.serving.service import Service
from keras_xformer.serving.settings import Settings
from keras_xformer.tasks import TASKS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("node"), reason="needs node on the PATH"),
]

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
    return copy_package(tmp_path_factory.mktemp("clients") / "web")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    fresh = tmp_path_factory.mktemp("clients") / "fresh.onnx"
    model = kx.Translator(kx.Tokenizer.train(CORPUS, 600), **SMALL, max_length=80, by_sentence=True)
    model.set_search_options(num_beams=2, max_new_tokens=12, repetition_penalty=3.0)
    randomize(model, 0.6).export(fresh)
    return {"old": OLD, "t5": T5, "fresh": fresh}


def printed(path, texts, noun, **options):
    """What `translate.mjs` must write to its two streams."""
    found = loaded(path).translate(texts, **options)
    cut = (number for number, x in enumerate(found, 1) if x.finish_reason == "length")
    lines = (re.sub(r"\r\n?|\n", " ", text) for text in found)
    return "".join(f"{x}\n" for x in lines), "".join(
        f"{noun} {x} was cut at its limit.\n" for x in cut
    )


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
    expected = printed(models[name], TEXTS, "Text", **options)
    assert len(set(expected[0].split("\n"))) > 2  # The model does read its input.
    assert node(web, "translate.mjs", models[name], *TEXTS, *flags) == (0, *expected)


def test_each_line_of_input_gives_one_of_output(web, models):
    texts = [*TEXTS, "red\rcat\0"]
    result = node(web, "translate.mjs", models["fresh"], stdin="\r\n".join(texts).encode())
    assert result == (0, *printed(models["fresh"], texts, "Line"))


@pytest.mark.parametrize("loses_stand_ins", [False, True])
def test_sentences_and_signs_come_through_as_in_python(web, loses_stand_ins):
    texts = [
        *PARAGRAPHS,
        "The dose must be ≤ 5 µg, not ≥ 5 µg. I love Łódź 👩\u200d👧, and 10³ of {cats}.",
        "The cat got\nvery fat, at http://a.example/ü😀x, and\nslept😀soundly.",
    ]
    code = """
        import { Translator } from "./index.js";
        import { modelTokenizer } from "./text/model-tokenizers.js";
        const tokenizer = modelTokenizer(request.definition);
        const model = new Translator(null, {}, { by_sentence: true, max_length: 200 }, tokenizer);
        model._search = async (ids) => {
          const text = tokenizer.decode(ids).replace(new RegExp(request.lost, "g"), "");
          return { tokens: tokenizer.encodeUnframed(`[${text}]`), length: 1 };
        };
        const results = [];
        for (const text of request.texts) results.push(await model.translate(text));
        console.log(JSON.stringify(results));
    """
    lost = r"X\d" if loses_stand_ins else "^$"
    model = Scripted(lambda text: f"[{re.sub(lost, '', text)}]")
    request = {"definition": model.tokenizer.to_json(), "texts": texts, "lost": lost}
    assert script(web, code, request) == model.translate(texts)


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
    apart = tmp_path / "apart.onnx"
    onnx.save(onnx.load(OLD), apart, save_as_external_data=True, location="apart.onnx.data")
    (tmp_path / "apart.onnx.data").unlink()
    for arguments, stdin, message in (
        ([], b"", "Usage"),
        (["absent.onnx"], b"", "no such file"),
        (["index.html"], b"", "not an ONNX file"),
        ([tmp_path / "cut.onnx"], b"", "cut short"),
        ([edited(tmp_path / "foreign.onnx")], b"", "not exported by keras_xformer"),
        ([later], b"", f"version {FORMAT_VERSION + 1}, but this client reads up to"),
        ([apart], b"", "apart.onnx.data, which is missing"),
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


def word_piece(lowercase):
    """As BERT's."""
    pieces = word_pieces(CORPUS + TEXTS, 30_000, lowercase, min_frequency=1)
    return tokenizers.BertWordPieceTokenizer(pieces, lowercase=lowercase).to_str()


def trimming():
    """As RoBERTa's, which trims offsets, and whose mask takes the space before it."""
    engine = tokenizers.Tokenizer.from_str(byte_level())
    engine.add_special_tokens([tokenizers.AddedToken("<unk>", lstrip=True)])
    engine.add_tokens([tokenizers.AddedToken("aaa", single_word=True, rstrip=True)])
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    engine.post_processor = processors.RobertaProcessing(("</s>", 0), ("</s>", 0))
    return engine.to_str()


def split_first():
    """With the steps of Qwen's and of SmolLM2's."""
    engine = tokenizers.Tokenizer.from_str(byte_level())
    words = tokenizers.Regex(r"(?i:'s)|[^\r\n\p{L}\p{N}]?\p{L}+|\s*[\r\n]+|\s+(?!\S)")
    engine.normalizer = normalizers.NFC()
    engine.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.Split(words, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return engine.to_str()


def byte_fallback():
    """As Llama's and Mistral's."""
    engine = tokenizers.Tokenizer.from_str(kx.Tokenizer.train(CORPUS, 600).to_json())
    engine.normalizer = None
    engine.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    engine.add_special_tokens(["<unk>", "</s>"])
    return engine.to_str()


OWN = ("bytes", "no bytes", "lower case", "spaces kept")
TOKENIZERS = {
    "bytes": lambda: kx.Tokenizer.train(CORPUS, 600).to_json(),
    "no bytes": lambda: kx.Tokenizer.train(CORPUS, 200).to_json(),
    "lower case": lambda: kx.Tokenizer.train(CORPUS, 600, lowercase=True).to_json(),
    "spaces kept": lambda: kx.Tokenizer.train(CORPUS, 600, keep_spaces=True).to_json(),
    "unigram": unigram,
    "byte level": byte_level,
    "cased word piece": lambda: word_piece(lowercase=False),
    "uncased word piece": lambda: word_piece(lowercase=True),
    "trimming": trimming,
    "split first": split_first,
    "byte fallback": byte_fallback,
}
PARTS = [
    *"aeΣςİß.'猫🐈ﬁ²～한ｶﾞ  \t\n\r\0\x85\xa0\xad",
    *"\u0301\u0308\u1100\u1161\u200b\u200d\u2028\u2581\u3000\ufe0f\ufeff\ufffd",
    *("</s>", "<unk>", "<0x41>", " cat", "ΟΔΟΣ", "aaa", "𠮷", "[SEP]", " [MASK]", "12"),
]
TOKENIZE = """
    import { modelTokenizer } from "./text/model-tokenizers.js";
    import { Tokenizer } from "./tokenizer.js";
    const { definition, settings, texts, rows } = request;
    const [tokenizer, own] = [new Tokenizer(definition), modelTokenizer(definition, settings)];
    const split = ({ ids, words }) => [ids, words.map((x) => x.span), words.map((x) => x.first)];
    console.log(JSON.stringify({
        ids: texts.map((text) => tokenizer.encode(text)),
        masked: texts.map((text) => own.encodeMasked(text)),
        words: texts.map((text) => split(own.splitWords(text))),
        spans: texts.map((text) => own.spannedTokens(text).map(({ span }) => span)),
        decoded: rows.map((ids) => tokenizer.decode(ids)),
        continued: rows.map((ids) => own.continuation(ids)),
        frame: [own.frame.opening, own.frame.middle, own.frame.closing],
    }));
"""


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_ids_offsets_and_decoding_are_pythons(web, kind):
    definition, draw = TOKENIZERS[kind](), random.Random(0)
    engine = tokenizers.Tokenizer.from_str(definition)
    size = engine.get_vocab_size()
    checkpoint = {"size": size + 4, "pad_id": None, "named_tokens": {"mask_token": "<unk>"}}
    settings = None if kind in OWN else checkpoint
    own = restore(definition, settings)
    texts = TEXTS + ["".join(draw.choices(PARTS, k=draw.randint(1, 8))) for _ in range(1000)]
    ids = [engine.encode(text).ids for text in texts]
    # Random ids hold broken UTF-8, special tokens and, as T5's may, ids without a piece.
    rows = ids + [draw.choices(range(size + 4), k=n % 9) for n in range(1000)]
    request = {"definition": definition, "settings": settings, "texts": texts, "rows": rows}
    found = script(web, TOKENIZE, request)

    def differences(name, expected, inputs=texts):
        return [(x, a, b) for x, a, b in zip(inputs, found[name], expected, strict=True) if a != b]

    def in_utf16(text, spans):
        return [[utf16_offset(text, offset) for offset in span] for span in spans]

    assert differences("ids", ids) == []
    assert differences("masked", own.encode_masked(texts)) == []
    assert found["decoded"] == engine.decode_batch(rows)
    for row, text in zip(rows, found["continued"], strict=True):
        assert max(row, default=0) >= len(own) or text == own.continuation(row), row
    assert found["frame"] == [list(part) for part in own.frame[:3]]
    split = zip(texts, own.split_words(texts), strict=True)
    assert differences("words", [[x.ids, in_utf16(t, x.spans), x.firsts] for t, x in split]) == []
    spanned = zip(texts, own.encode_with_spans(texts), strict=True)
    assert differences("spans", [in_utf16(text, x.spans) for text, x in spanned]) == []


@pytest.fixture(scope="module")
def files(web):
    """A file for each name in `CALLS`, also in the folder that the page is served from."""
    (folder := web / "models").mkdir()
    engine = tokenizers.Tokenizer.from_str(kx.Tokenizer.train(CORPUS, 600).to_json())
    engine.add_special_tokens(codes := ["<en>", "<de>", "<fr>"])
    tokenizer = CheckpointTokenizer(
        engine.to_str(),
        size=engine.get_vocab_size(),
        pad_id=0,
        start_id=1,
        end_ids=[2],
        languages={code: engine.token_to_id(code) for code in codes},
    )
    network = kx.EncoderDecoder(len(tokenizer), **SMALL)
    model = kx.Translator(
        tokenizer, network=network, source_language="<en>", target_language="<de>"
    )
    model.set_search_options(max_new_tokens=6)
    randomize(model, 0.6).export(folder / "languages.onnx")
    (folder / "golden").symlink_to(web_calls.GOLDEN)
    with_data_file(step_file(), folder / "steps.onnx")
    return task_files(folder) | {name: folder / f"{name}.onnx" for name in ("languages", "steps")}


@pytest.fixture(scope="module")
def expected(files):
    return [python_result(loaded(files[call.model]), call) for call in CALLS]


def check_results(found, expected):
    """`found` is for `CALLS` and then for `MISTAKES`."""
    results = zip(CALLS, found[: len(CALLS)], expected, strict=True)
    assert [(call, a, b) for call, a, b in results if a != b] == []
    for (call, message), result in zip(MISTAKES, found[len(CALLS) :], strict=True):
        assert message in result["error"], call


ALL_CALLS = CALLS + [call for call, _ in MISTAKES]


def test_the_calls_cover_every_text_task_and_tell_results_apart(files, expected):
    assert {loaded(files[call.model]).task for call in CALLS} == set(TEXT_TASKS)

    def results(model):
        return [result for call, result in zip(CALLS, expected, strict=True) if call.model == model]

    own, other_source, other_target = (results("languages")[i::3] for i in range(3))
    assert other_source != own != other_target
    assert {"서울", "부산"} <= {x["text"] for row in results("3/tagger") for x in row}
    assert {bool(x["text"]) for x in results("3/question_answerer")[:-3:3]} == {True, False}


def test_node_gives_pythons_results_for_every_task(web, files, expected):
    code = """
        import { runCalls } from "./run-calls.js";
        const read = (name) => request.files[name];
        console.log(JSON.stringify(await runCalls(request.calls, read)));
    """
    check_results(script(web, code, {"calls": ALL_CALLS, "files": files}), expected)


@pytest.mark.parametrize("name", ["3/llama", "steps"])
def test_streams_stop_and_share_a_model(web, files, name):
    code = """
        import { load } from "./index.js";
        const model = await load(request);
        const joined = async (stream, text = "") => {
            for await (const piece of stream) text += piece;
            return text;
        };
        const failure = (promise) => promise.then(() => "none", (error) => error.message);

        const endless = { stream: true, min_new_tokens: 90_000, signal: AbortSignal.timeout(50) };
        const aborted = await failure(joined(model.generate("red", endless)));
        for await (const piece of model.chat("green dog", { stream: true })) break;
        const streams = ["red cat", "big dog"].map((text) => model.chat(text, { stream: true }));
        const replies = await Promise.all(streams.map((stream) => joined(stream)));
        const sample = () => model.generate("red", { temperature: 9, min_new_tokens: 9 });
        const samples = new Set([await sample(), await sample()]).size;
        const reasons = [];
        const cut = { max_new_tokens: 4, min_new_tokens: 4, onFinish: (x) => reasons.push(x) };
        const stop = (await model.generate("red", cut)).at(0);
        await joined(model.chat("red", { ...cut, stream: true }));
        await model.generate("red", { ...cut, stop });
        await joined(model.generate(" ", { ...cut, stream: true }));
        const damaged = await failure(model.chat("\\ud83d"));
        await model.close();
        const closed = await failure(model.chat("cat"));
        console.log(JSON.stringify({ aborted, replies, samples, reasons, damaged, closed }));
    """
    found = script(web, code, files[name])
    assert "timeout" in found["aborted"]
    assert found["replies"] == [loaded(files[name]).chat(text) for text in ("red cat", "big dog")]
    assert found["samples"] == 2
    assert found["reasons"] == ["length", "length", "stop", "stop"]
    assert "not valid Unicode" in found["damaged"] and found["closed"] == "The model is closed."


@pytest.fixture(scope="module")
def project(web):
    """A user's folder, with what `npm pack` gives. The dependencies are in the folder above."""
    (folder := web / "project").mkdir()
    subprocess.run(["npm", "pack", "--silent", "--pack-destination", folder], cwd=web, check=True)
    with tarfile.open(next(folder.glob("*.tgz"))) as packed:
        packed.extractall(folder / "node_modules", filter="data")
    (folder / "node_modules/package").rename(folder / "node_modules/keras-xformer-web")
    (folder / "package.json").write_text('{"type": "module"}')
    return folder


def test_the_packed_types(web, project):
    shutil.copy(TESTS / "clients/typed.ts", project)
    flags = ["--strict", "--noEmit", "--module", "nodenext", "--target", "es2023"]
    assert node(project, web / "node_modules/typescript/bin/tsc", *flags, "typed.ts") == (0, "", "")


def test_the_guides_examples_run_on_the_packed_package(project):
    blocks = re.findall(r"```js\n(.*?)```", (ROOT / "docs/javascript.md").read_text("utf-8"), re.S)
    tagger = GOLDEN / "1/tagger.onnx"
    media = {"photos": GOLDEN / "4/image_classifier.onnx", "speech": GOLDEN / "4/transcriber.onnx"}
    for name, path in {"en-de": OLD, "assistant": LLAMA, "tagger": tagger, **media}.items():
        shutil.copy(path, project / f"{name}.onnx")
    (entities,) = loaded(tagger).tag(["🐈 A red cat lives in Paris."])
    expected = [
        printed(OLD, ["The cat got fat."], "Text", num_beams=4)[0],
        loaded(LLAMA).chat("Name a red animal.", max_new_tokens=40) + "\n",
        loaded(media["photos"]).classify([[[128] * 40] * 30])[0].label + "\n",
        '"" 0\n',
        *(f"{x.label} {x.text}\n" for x in entities),
    ]
    assert entities
    assert node(project, "--input-type=module", "-e", "".join(blocks)) == (0, "".join(expected), "")


@pytest.fixture(scope="module")
def site(web):
    with serving_page(web) as site:
        yield site


@pytest.fixture(scope="module")
def page(site):
    with opened(site) as page:
        yield page


def url_of(name):
    return f"models/golden/{name}.onnx" if "/" in name else f"models/{name}.onnx"


def test_chromium_gives_pythons_results_for_every_task(page, files, expected):
    code = """async (request) => {
        const { calls, urls } = JSON.parse(request);
        const { runCalls } = await import("./run-calls.js");
        const read = (name) => urls[name];
        return JSON.stringify(await runCalls(calls, read));
    }"""
    urls = {name: url_of(name) for name in files}
    found = page.evaluate(code, json.dumps({"calls": ALL_CALLS, "urls": urls}))
    check_results(json.loads(found), expected)


def wait_until_hidden(page, selector):
    page.wait_for_function("(x) => document.querySelector(x).hidden", arg=selector)


def status(page):
    """The page's message about its model, once it has finished loading."""
    wait_until_hidden(page, "#loading")
    return page.text_content("#status")


def choose(page, path):
    page.set_input_files("#file", path)
    assert status(page).startswith(f"{path.name} is ready.")


def results(page):
    """What the page shows, once it has finished running."""
    wait_until_hidden(page, "#stop")
    return page.locator(".result").all_text_contents()


def run(page, *lines):
    page.fill("#text", "\n".join(lines))
    page.click("#run")
    return results(page)


def translate(page, texts, beams=None):
    """The page's message."""
    page.fill("#beams", str(beams or ""))
    run(page, *texts)
    return page.inner_text("#messages").strip()


def test_the_page_gives_pythons_translations(page, models):
    for path in models.values():
        choose(page, path)
        for beams in (None, 1, 4):
            found = loaded(path).translate([x for x in TEXTS if x.strip()], num_beams=beams)
            cut = sum(x.finish_reason == "length" for x in found)
            assert translate(page, TEXTS, beams).startswith("Cut off" if cut else "Done")
            assert (results(page), page.locator(".notice:visible").count()) == (found, cut)
            assert page.locator(".result *").count() == 0
    assert page.is_hidden("#documents")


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
    page.reload()
    assert "not an ONNX file" in drop(page, "notes.txt", b"red cat")
    assert page.is_hidden("#run")
    assert drop(page, MARKUP, OLD.read_bytes()).startswith(f"{MARKUP} is ready.")
    assert translate(page, ["cat", "cat " * 2000]).startswith("Line 2: The text has 2001 tokens")
    assert translate(page, ["cat"], MAX_BEAMS + 1).startswith("The number of beams must be")
    assert translate(page, ["red cat"]).startswith("Done")
    assert results(page) == ["rot Katze"]
    assert (page.locator("b, img").count(), page.evaluate("window.broken")) == (0, None)


def test_the_page_shows_each_task_as_the_server_would(page, files):
    """The view is the server's own, so it is enough that it gets the same to show."""
    code = """async ([url, input]) => {
        const { load } = await import("./index.js");
        const { forView } = await import("./page/local-model.js");
        const model = await load(await (await fetch(url)).arrayBuffer());
        const view = forView(model);
        const { PREDICT_OPTIONS } = await import("./page/shared/forms.js");
        const options = PREDICT_OPTIONS[model.task] ?? {};
        const result = input && (await view.predict(input, options));
        await model.close();
        return JSON.stringify([view, options, result]);
    }"""
    text = "🐈 red cat"
    for name, given in {
        "1/translator": text,
        "1/tagger": text,
        "1/classifier": text,
        "1/sentence_encoder": text,
        "regressor": f"cat\t{text}",
        "3/question_answerer": ["cat?", "the cat is red ."],
        "3/masked_language_model": f"{text} [MASK]",
        "3/modernbert_reranker": text,
        "2/gpt2": None,
        "3/llama": None,
        "4/image_classifier": None,
        "4/transcriber": None,
    }.items():
        model = loaded(files.get(name, GOLDEN / f"{name}.onnx"))
        view, options, result = json.loads(page.evaluate(code, [url_of(name), given]))
        described = Service({name: model}, Settings()).named(name).description()
        for field in ("task", "reads", "reranks", "pairs", "spoken_languages"):
            assert view[field] == described[field], (name, field)
        assert view["chats"] == (name == "3/llama")
        if given:
            ((_, served),) = TASKS[model.task].predict(model, [given], batch_size=1, **options)
            served = web_calls.plain(served, text if model.task == "tag" else given[-1])
            assert result == {field: served[field] for field in result} != {}, name


def test_the_page_chats_and_marks_entities(page):
    choose(page, LLAMA)
    for text in ("red cat", "<b>"):
        page.fill("#text", text)
        page.press("#text", "Enter")
        results(page)
    turns = zip(("user", "assistant", "user"), ("red cat", "rot Katze", "<b>"), strict=True)
    reply = loaded(LLAMA).chat([{"role": role, "content": text} for role, text in turns])
    shown = page.locator(".user, .assistant").all_text_contents()
    assert shown == ["red cat", "rot Katze", "<b>", reply]

    choose(page, tagger := GOLDEN / "1/tagger.onnx")
    text = f"🐈 red cat {MARKUP}"
    assert run(page, text) == [text]
    (entities,) = loaded(tagger).tag([text])
    assert page.locator("mark").all_text_contents() == [x.text for x in entities] != []
    assert page.locator(".user:visible, main img, mark *").count() == 0
    choose(page, LLAMA)
    assert page.locator(".user, .assistant").all_inner_texts() == shown
    page.click("#clear")


def test_the_page_folds_a_reasoning_models_thinking(page, files):
    """The model has Qwen3's template, and a search that recites."""
    code = """async ([url, definition, settings, text]) => {
        const { LanguageModel } = await import("./index.js");
        const { modelTokenizer } = await import("./text/model-tokenizers.js");
        const { forView } = await import("./page/local-model.js");
        const { showModel } = await import("./page/shared/view.js");
        const { manifest, _defaults: { cache, ...defaults } } = await LanguageModel.open(url);
        const tokenizer = modelTokenizer(definition, settings);
        const roomy = { ...manifest, max_length: 8192, host_cache: false };
        const model = new LanguageModel(null, defaults, roomy, tokenizer);
        let prompt;
        model._search = async (ids) => {
            prompt ??= ids;
            return { tokens: tokenizer.encodeUnframed(text).slice(ids.length - prompt.length) };
        };
        showModel(forView(model, "qwen3"));
    }"""
    tokenizer, text = tokenizer_for("qwen3"), "<think>\nLet me see.\n</think>\n\nBlue."
    page.reload()
    page.evaluate(code, [url_of("3/llama"), tokenizer.to_json(), tokenizer.settings(), text])
    run(page, "Which?")
    assert page.inner_text(".reply").split() == ["Thinking", "Blue."]
    assert page.text_content(".thinking div") == "Let me see."


@pytest.mark.parametrize("name", CHECKS)
def test_the_page_shows_answers_rankings_and_similarities(page, name):
    choose(page, path := GOLDEN / f"{name}.onnx")
    for width in reversed(WIDTHS):
        page.set_viewport_size({"width": width, "height": 600})
        CHECKS[name](page, loaded(path))


def test_the_page_takes_a_step_file_with_its_data_file_and_survives_a_stop(page, files, tmp_path):
    model, other = files["steps"], with_data_file(step_file("int8"), tmp_path / "other.onnx")
    page.set_input_files("#file", [other, f"{model}.data"])
    assert "holds the weights of another export" in status(page)
    page.set_input_files("#file", model)
    assert "Its weights are in steps.onnx.data. Choose or drop that file too." in status(page)
    page.set_input_files("#file", f"{model}.data")
    assert status(page).startswith("steps.onnx is ready.")
    page.click("#clear")  # A chat outlasts its model.
    page.fill("#text", "red cat")
    page.press("#text", "Enter")
    results(page)
    assert page.locator(".assistant").all_text_contents() == [loaded(model).chat("red cat")]

    # The worker is ended while its cache is in use, as a stop in a slow step ends it.
    code = """async (url) => {
        const { load } = await import("./index.js");
        const { WorkerSession } = await import("./page/worker-session.js");
        let session;
        const createStepSession = async (x) => (session = await WorkerSession.openStepFile(x));
        const model = await load(url, { createStepSession });
        const [prompt, stop] = ["red cat ".repeat(12), new AbortController()];
        const options = { stream: true, min_new_tokens: 99, signal: stop.signal };
        const stream = model.generate(prompt, options);
        await stream.next();
        stop.abort();
        await (async () => { for await (const piece of stream); })().catch(() => session.release());
        return model.generate(prompt, { max_new_tokens: 5 }).finally(() => model.close());
    }"""
    expected = loaded(model).generate(["red cat " * 12], max_new_tokens=5)
    assert [page.evaluate(code, url_of("steps"))] == expected


def press(page, selector, key="Tab"):
    """Reach a control with Tab or Shift+Tab, and press Enter on it."""
    for _ in range(8):
        if page.evaluate("(x) => document.activeElement.matches(x)", selector):
            return page.keyboard.press("Enter")
        page.keyboard.press(key)
    pytest.fail(f"The keyboard does not reach {selector}.")


def pick(page, path):
    with page.expect_file_chooser() as chooser:
        press(page, "#file", "Shift+Tab")
    chooser.value.set_files(path)


def check_on_screen(page, selector, text):
    expect(page.locator(selector)).to_contain_text(text)
    expect(page.locator(selector)).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("width", WIDTHS)
def test_by_keyboard_the_page_stops_recovers_and_keeps_its_model(site, web, width):
    with opened(site, width) as page:
        downloads = []
        page.context.route("**/*.wasm", lambda route: downloads.append(route))

        # Loading tells its stage and its seconds, and can be stopped.
        pick(page, T5)
        check_on_screen(page, "#opening", "Downloading the runtime")
        expect(page.locator("#seconds")).to_have_text(re.compile("[1-9] s"))
        expect(page.get_by_role("progressbar")).to_be_visible()
        press(page, "#cancel")
        check_on_screen(page, "#status", "Stopped loading t5.onnx.")

        # After a failed download of the runtime, it recovers.
        downloads.pop().abort()
        page.context.unroute("**/*.wasm")
        page.context.route("**/*.wasm", lambda route: route.abort())
        pick(page, T5)
        check_on_screen(page, "#status", "The runtime could not be downloaded")
        page.context.unroute("**/*.wasm")
        press(page, "#retry")
        assert status(page).startswith("t5.onnx is ready.")

        # A search that would take minutes can be stopped, and the model then still works.
        page.fill("#text", "red cat " * 300)
        page.fill("#beams", str(MAX_BEAMS))
        press(page, "#run", "Shift+Tab")
        check_on_screen(page, "#progress", "Working")
        press(page, "#stop")
        check_on_screen(page, "#progress", "Stopped.")
        expect(page.locator("#run")).to_be_focused()
        page.fill("#beams", "")

        # A wrong file leaves the model in use.
        pick(page, web / "index.html")
        check_on_screen(page, "#status", "is cut short. t5.onnx is still in use.")

        # A line that is too long does not stop the later ones.
        page.fill("#text", "\n".join(["red cat", "", "cat " * 2000, "big dog"]))
        press(page, "#run")
        first, failure, last = results(page)
        assert [first, last] == loaded(T5).translate(["red cat", "big dog"])
        assert failure.startswith("Line 3: The text has")
        check_on_screen(page, "#error", failure)
