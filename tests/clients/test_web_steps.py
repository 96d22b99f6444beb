"""How the JavaScript package drives a step file: its search, cache, matmul and data file."""

import itertools
import random
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from by_columns import columns_file
from clients.web_calls import Call, edited, python_result
from clients.web_running import copy_package, loaded, script, step_file, with_data_file
from onnx import helper, numpy_helper
from support import TESTS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("node"), reason="needs node on the PATH"),
]

TRANSLATOR = TESTS / "golden/2/translator.onnx"
WORDS = ["red", "cat", "big", "dog", "green", "house", "small"]
CHOICES = {
    "min_new_tokens": [3],
    "length_penalty": [-1.0, 0.0, 2.0],
    "length_penalty_offset": [5.0],
    "repetition_penalty": [0.5, 1.8],
    "no_repeat_ngram_size": [1, 2, 3],
    "speculate": [False],
    "stop": ["a", ["ro", "e "]],
}
SAMPLING = {"temperature": [0.3, 2.0], "top_k": [1, 7, 999], "top_p": [0, 0.8], "min_p": [0.3]}


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    return copy_package(tmp_path_factory.mktemp("steps") / "web")


def random_call(draw, model):
    """Some prompts nearly fill the context, so that the window moves."""
    kind = draw.choice(["greedy", "sampling", "beams"])
    choices = CHOICES | (SAMPLING if kind == "sampling" else {})
    options = {name: draw.choice(x) for name, x in choices.items() if draw.random() < 0.3}
    options["max_new_tokens"] = draw.choice([4, 12, 45])
    if kind == "sampling":
        options |= {"do_sample": True, "seed": draw.choice([0, 7, 2**31 - 1])}
    if kind == "beams":
        options["num_beams"] = draw.choice([2, 3, 6])
    prompt = " ".join(draw.choices(WORDS, k=draw.choice([1, 9, 60])))
    tokenizer = loaded(step_file()).tokenizer
    prompt = tokenizer.decode(tokenizer.encode(prompt)[:120])
    return Call(model, "generate", [prompt], options)


def test_every_search_gives_pythons_text_in_webassembly_and_in_native_code(web, tmp_path):
    manifest = loaded(step_file()).manifest
    rules, settings = manifest["search_rules"], manifest["tokenizer_settings"]
    often_ends = {"tokenizer_settings": settings | {"end_ids": [2, *range(5, 300, 19)]}}
    variants = {
        "plain": {},
        "ending": often_ends | {"search_options": {"repetition_penalty": 1.2}},
        "early": often_ends | {"search_rules": rules | {"early_stopping": True}},
        "never": often_ends | {"search_rules": rules | {"early_stopping": "never"}},
        "forced": {"search_rules": rules | {"forced_first_id": 70, "forced_last_id": 71}},
        "banned": {"search_rules": rules | {"banned_ids": [*range(150)], "renormalize": True}},
    }
    files = {x: edited(step_file(), tmp_path / f"{x}.onnx", **own) for x, own in variants.items()}
    draw = random.Random(0)
    calls = [random_call(draw, name) for name in files for _ in range(30)]
    code = """
        import { runCalls } from "./run-calls.js";
        import { createSession, createStepSession } from "./session.js";
        const read = (name) => request.files[name];
        const inPlace = await runCalls(request.calls, read, { createStepSession });
        const native = await runCalls(request.calls, read);
        const some = request.calls.filter((_, index) => index % 5 === 0);
        const callers = await runCalls(some, read, { createSession });
        console.log(JSON.stringify([inPlace, native, callers]));
    """
    in_place, native, callers = script(web, code, {"calls": calls, "files": files})
    expected = [python_result(loaded(files[call.model]), call) for call in calls]
    assert len(set(expected)) > len(calls) / 2
    for found in (in_place, native):
        assert [x for x in zip(calls, found, expected, strict=True) if x[1] != x[2]] == []
    assert callers == expected[::5]


either_way = pytest.mark.parametrize("native", [True, False])

OPENING = """
    import { load } from "./index.js";
    import { createStepSession } from "./session.js";
    const way = request.native ? {} : { createStepSession };
    const open = (file, options) => load(file, { ...options, ...way });
"""

# It notes each request, with its logits, and the caches that the sessions hold.
WATCHED = (
    OPENING
    + """
    import { CopyingSession, InPlaceSession } from "./step/sessions.js";
    const [steps, caches] = [[], new Set()];
    const { prototype } = request.native ? CopyingSession : InPlaceSession;
    const { step, forget } = prototype;
    prototype.step = async function (request, signal) {
        caches.add(request.cache);
        const logits = await step.call(this, request, signal);
        steps.push({ ...request, logits: [...logits] });
        return logits;
    };
    prototype.forget = function (cache) {
        caches.delete(cache);
        forget.call(this, cache);
    };
"""
)


@either_way
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_chat_reuses_its_cache_and_gets_the_same_logits_whatever_came_before(
    web, quantize, native
):
    code = """
        const user = (content) => ({ role: "user", content });
        const options = { max_new_tokens: 12, min_new_tokens: 12 };
        const first = [user("red cat big dog ".repeat(4))];
        const ask = async (model, messages) => {
            steps.length = 0;
            return { reply: await model.chat(messages, options), steps: [...steps] };
        };
        const [used, fresh] = [await open(request.path), await open(request.path)];
        const { reply } = await ask(used, first);
        const second = [...first, { role: "assistant", content: reply }, user("green")];
        const results = [await ask(fresh, second), await ask(used, second)];

        // A prompt of whole chunks, whose last token came with a guess.
        const { tokenizer } = used;
        const whole = tokenizer.decode(tokenizer.encode("red cat ".repeat(60)).slice(0, 64));
        for (const _ of [0, 1]) {
            steps.length = 0;
            results.push({ reply: await used.generate(whole, options), steps: [...steps] });
        }
        console.log(JSON.stringify(results));
    """
    results = script(web, WATCHED + code, {"path": step_file(quantize), "native": native})
    for anew, again in (results[:2], results[2:]):
        assert anew["steps"][0]["past"] == 0 < again["steps"][0]["past"]
        logits = [x["logits"] for x in again["steps"]]
        assert logits == [x["logits"] for x in anew["steps"]][-len(logits) :]
        assert again["reply"] == anew["reply"]


@either_way
def test_speculation_saves_steps_and_no_cache_is_left_behind(web, native):
    code = """
        const model = await open(request.path);
        const repeating = { repetition_penalty: 0.05, max_new_tokens: 60, min_new_tokens: 60 };
        const runs = [];
        for (const speculate of [false, true]) {
            steps.length = 0;
            runs.push([await model.generate("red cat", { ...repeating, speculate }), steps.length]);
        }
        const prompts = ["red", "big dog", "green house"];
        const together = await Promise.all(prompts.map((x) => model.generate(x, repeating)));
        await model.generate("red", { num_beams: 3, max_new_tokens: 4 });
        for await (const piece of model.generate("red", { ...repeating, stream: true })) break;
        const endless = { min_new_tokens: 90_000, signal: AbortSignal.timeout(20) };
        const aborted = await model.generate("red", endless).catch((error) => error.name);
        const after = await model.generate(prompts[0], repeating);
        const unfinished = model.generate("red", repeating).catch((error) => error.message);
        const kept = caches.size;
        await model.close();
        const closed = await unfinished;
        console.log(JSON.stringify({ runs, together, aborted, after, kept, closed }));
    """
    found = script(web, WATCHED + code, {"path": step_file(), "native": native})
    (plain, plain_steps), (guessed, guessed_steps) = found["runs"]
    assert guessed == plain and guessed_steps < plain_steps / 2 == 30
    options = {"repetition_penalty": 0.05, "max_new_tokens": 60, "min_new_tokens": 60}
    expected = loaded(step_file()).generate(["red", "big dog", "green house"], **options)
    assert (found["together"], found["after"]) == (expected, expected[0])
    assert (found["aborted"], found["closed"]) == ("TimeoutError", "The model is closed.")
    assert found["kept"] == 1


RUNTIME = """
    import { readFile } from "node:fs/promises";
    import { runtimeFiles } from "./session.js";
    import { planOf } from "./step/plan.js";
    import { Runtime } from "./step/runtime.js";
    const runtime = await Runtime.start({ ...runtimeFiles(), threads: 1 });
    const plan = planOf(await readFile(request.path));
"""


def unrounded(graph):
    """At eight bits, one activation that rounds the other way changes all later logits."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 1


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_the_logits_are_onnxruntimes_and_the_heap_is_given_back(web, quantize, tmp_path):
    code = """
        import { InPlaceSession } from "./step/sessions.js";
        let held = 0;
        const counted = (name, change) => {
            const own = runtime[name].bind(runtime);
            runtime[name] = (...given) => {
                const result = own(...given);
                held += typeof change === "number" ? change : change(result, ...given);
                return result;
            };
        };
        for (const name of ["allocate", "wrap", "createSession"]) counted(name, 1);
        for (const name of ["free", "releaseTensor", "releaseSession"]) counted(name, -1);
        counted("run", (outputs, ...given) => outputs.filter((x) => !given[4].includes(x)).length);

        const session = await InPlaceSession.open(runtime, { plan, shape: request.shape });
        const logits = [[0, 11], [11, 12], [12, 15]].flatMap(([past, end]) => [...session.step({
            cache: 0, ids: [request.ids.slice(past, end)], past, origins: [0], shared: past,
            length: end, kept: 0, shortlist: false })]);
        session.release();
        const matmuls = plan.stages.filter((stage) => stage.matmul).length;
        console.log(JSON.stringify({ logits, held, matmuls }));
    """
    path = edited(step_file(quantize), tmp_path / "m.onnx", unrounded)
    ids = list(range(40, 115, 5))
    shape = loaded(path).manifest["step_file"]
    found = script(web, RUNTIME + code, {"path": path, "ids": ids, "shape": shape})
    session = onnxruntime.InferenceSession(path)
    empty = np.zeros((1, shape["key_heads"], 0, shape["head_dim"]), "float32")
    feeds = {x.name: empty for x in session.get_inputs()}
    feeds |= {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), "int64")}
    expected = session.run(["logits"], feeds)[0].ravel()
    assert np.abs(found["logits"] - expected).max() < (2e-3 if quantize else 1e-4) * expected.std()
    assert (found["held"], found["matmuls"] > 0) == (0, bool(quantize))


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_native_steps_give_the_logits_of_one_whole_pass(web, quantize, tmp_path):
    code = """
        const options = { max_new_tokens: 5, min_new_tokens: 5, speculate: false, shortlist: 0 };
        await (await open(request.path)).generate("red cat big dog", options);
        console.log(JSON.stringify(steps));
    """
    path = edited(step_file(quantize), tmp_path / "m.onnx", unrounded)
    steps = script(web, WATCHED + code, {"path": path, "native": True})
    ids, decoder = [x for step in steps for x in step["ids"][0]], loaded(path).host_decoder()
    (expected,) = decoder.forward([ids], decoder.new_cache(), last=5)
    assert np.abs([step["logits"] for step in steps] - expected).max() < 2e-3 * expected.std()


def test_a_file_with_weights_by_columns_gives_nearly_onnxruntimes_logits(web):
    """Its activations are always rounded, so a few of them round the other way."""
    code = """
        import { InPlaceSession } from "./step/sessions.js";
        const session = await InPlaceSession.open(runtime, { plan, shape: request.shape });
        const logits = session.step({ cache: 0, ids: [request.ids], past: 0, origins: [0],
            shared: 0, length: request.ids.length, kept: 0, shortlist: false });
        const matmuls = plan.stages.filter((stage) => stage.matmul).length;
        console.log(JSON.stringify({ logits: [...logits], matmuls }));
    """
    model, ids = loaded(columns_file()), [5, 9, 7, 30, 11]
    request = {"path": columns_file(), "ids": ids, "shape": model.manifest["step_file"]}
    found, decoder = script(web, RUNTIME + code, request), model.host_decoder()
    expected = decoder.forward([ids], decoder.new_cache(), last=5).ravel()
    assert np.linalg.norm(found["logits"] - expected) < 0.01 * np.linalg.norm(expected)
    assert found["matmuls"] == 5


def quantized_matmul(name, random, x, bits, block, columns, has_zero_points, level):
    """A node, its weights, and its result by NumPy."""
    depth = x.shape[-1]
    blocks = -(-depth // block)
    levels = random.integers(2**bits, size=(columns, blocks, block), dtype="uint8")
    zero_points = random.integers(2**bits, size=(columns, blocks + blocks % 2), dtype="uint8")
    scales, bias = (random.normal(size=s).astype("float32") for s in ((columns, blocks), columns))
    centres = zero_points[:, :blocks, None].astype(int) if has_zero_points else 2 ** (bits - 1)
    matrix = (levels.astype(int) - centres) * scales[..., None]
    x = np.pad(x, [(0, 0), (0, 0), (0, -depth % block)]).reshape(*x.shape[:2], blocks, block)
    if level == 4:
        units = np.maximum(np.abs(x).max(-1, keepdims=True), 1e-30) / 127
        x = np.round(x / units) * units
    expected = np.einsum("rlbk,cbk->rlc", x, matrix) + bias

    def packed(array):
        return array if bits == 8 else array[..., ::2] | array[..., 1::2] << 4

    arrays = {"levels": packed(levels), "scales": scales, "bias": bias}
    if has_zero_points:
        arrays["zeros"] = packed(zero_points if bits == 4 else zero_points[:, :blocks])
    parts = ("levels", "scales", "zeros", "groups", "bias")
    inputs = [f"{name}/{part}" if part in arrays else "" for part in parts]
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    node = helper.make_node("MatMulNBits", ["x", *inputs], [name], domain="com.microsoft", **sizes)
    return [node], [numpy_helper.from_array(x, f"{name}/{k}") for k, x in arrays.items()], expected


def integer_matmul(name, random, x, depth, columns, is_tied):
    """The nodes of a step file's matmul by columns, on the first `depth` inputs."""
    levels = random.integers(-127, 128, (depth, columns), dtype="int8")
    scales, x = random.uniform(0.5, 2, columns).astype("float32"), x[..., :depth]
    peak = np.abs(x).max(axis=-1, keepdims=True)
    expected = np.round(x / peak * 127) @ (levels * scales) * peak
    arrays = {"start": [0], "end": [depth], "axes": [-1], "step": np.float32(1 / 127)}
    arrays |= {"middle": np.uint8(128), "scales": scales}
    arrays |= {"table": levels.T} if is_tied else {"levels": levels}
    lines = [
        "Slice x start end axes part",
        "Abs part size",
        "ReduceMax size axes peak",
        "Div part peak shares",
        "QuantizeLinear shares step middle rounded",
        *["Transpose table levels"] * is_tied,
        "MatMulIntegerToFloat rounded levels peak scales middle y",
    ]
    nodes = []
    for operator, *values in map(str.split, lines):
        *inputs, output = ({"x": "x", "y": name}.get(x, f"{name}/{x}") for x in values)
        domain = "com.microsoft" if output == name else ""
        nodes.append(helper.make_node(operator, inputs, [output], domain=domain))
    weights = [numpy_helper.from_array(np.array(x), f"{name}/{k}") for k, x in arrays.items()]
    return nodes, weights, expected


def test_the_quantized_matmul_is_numpys(web, tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(1, 7, 83)).astype("float32")
    x[0, 2, :32] = 0
    forms = itertools.product((8, 4), (16, 32, 128), (5, 6, 12), (False, True), (0, 4))
    cases = {f"y{i}": quantized_matmul(f"y{i}", random, x, *form) for i, form in enumerate(forms)}
    forms = itertools.product((48, 80, 83), (5, 12), (False, True))
    cases |= {f"z{i}": integer_matmul(f"z{i}", random, x, *form) for i, form in enumerate(forms)}
    nodes, weights, expected = zip(*cases.values(), strict=True)
    values = [onnx.ValueInfoProto(name=name) for name in ("x", *cases)]
    graph = helper.make_graph(
        [*itertools.chain(*nodes)], "matmuls", values[:1], values[1:], [*itertools.chain(*weights)]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(
        helper.make_model(graph, opset_imports=opsets, ir_version=10),
        path := tmp_path / "matmuls.onnx",
    )
    code = """
        import { Program } from "./step/program.js";
        const program = await Program.open(runtime, plan);
        const results = [7, 2, 1].map((rows) => {
            const data = Float32Array.from(request.x.slice(0, rows).flat());
            const dims = [1, rows, data.length / rows];
            const x = runtime.storeTensor({ type: "float32", data, dims });
            return program.run(new Map([["x", x]]), (outputs) => [...outputs.values()].map(
                ({ pointer, dims }) => [...runtime.view(Float32Array, pointer, rows * dims[2])]));
        });
        console.log(JSON.stringify(results));
    """
    whole, *fewer = script(web, RUNTIME + code, {"path": path, "x": x[0].tolist()})
    for found, exact in zip(whole, expected, strict=True):
        np.testing.assert_allclose(found, exact.ravel(), atol=2e-4 * exact.std())
    for results in fewer:  # A row's result does not depend on the rows beside it.
        assert results == [x[: len(y)] for x, y in zip(whole, results, strict=True)]


@either_way
def test_a_data_file_is_found_or_given_and_must_be_the_models_own(web, tmp_path, native):
    model = with_data_file(step_file(), tmp_path / "my é#.onnx")
    other = with_data_file(step_file("int8"), tmp_path / "other.onnx")
    translator = with_data_file(TRANSLATOR, tmp_path / "translator.onnx")
    paths = {"model": model, "other": other, "translator": translator}
    for name in ("alone", "linked", "cut", "mixed"):
        (tmp_path / name).mkdir()
        paths[name] = shutil.copy(other if name == "mixed" else model, tmp_path / name)
    weights = Path(f"{model}.data").read_bytes()
    (tmp_path / "blob").write_bytes(weights)
    Path(f"{paths['linked']}.data").symlink_to(tmp_path / "blob")  # As in a download's cache.
    Path(f"{paths['cut']}.data").write_bytes(weights[:-9])
    Path(f"{paths['mixed']}.data").write_bytes(weights)
    code = """
        import { readFile } from "node:fs/promises";
        import { pathToFileURL } from "node:url";
        const { model, other, translator, alone, linked, cut, mixed } = request;
        const [bytes, data] = [await readFile(model), await readFile(`${model}.data`)];
        const results = [];
        for (const [file, options] of [
            [model], [pathToFileURL(model)], [bytes, { data }], [alone, { data: `${model}.data` }],
            [new Blob([bytes]), { data: new Blob([data]) }], [linked], [translator],
            [bytes], [alone], [bytes, { data: data.subarray(0, -9) }], [cut],
            [other, { data }], [mixed], [translator, { data }], [bytes, { data: 1 }],
        ]) {
            const short = { max_new_tokens: 6, onFinish() {} };
            const use = (x) => (x.generate ?? x.translate).call(x, "red", short);
            results.push(await open(file, options).then(use, (error) => error.message));
        }
        console.log(JSON.stringify(results));
    """
    found = script(web, OPENING + code, paths | {"native": native})
    assert found[:6] == loaded(step_file()).generate(["red"], max_new_tokens=6) * 6
    assert found[6:7] == loaded(TRANSLATOR).translate(["red"], max_new_tokens=6)
    messages = [
        "my é#.onnx.data, which is missing. Give that file as the option data",
        "my é#.onnx.data, which is missing or cannot be read",
        *["is cut short"] * 2,
        *["other.onnx.data holds the weights of another export"] * 2,
        "translator.onnx.data holds the weights of another export",
        "Give data as a path",
    ]
    assert [x for x in zip(messages, found[7:], strict=True) if x[0] not in x[1]] == []


def test_a_mapped_data_file_may_be_touched_or_replaced_but_not_written_into(web, tmp_path):
    code = """
        import { readFile, rename, rm, truncate, utimes, writeFile } from "node:fs/promises";
        const [path, results] = [`${request.path}.data`, []];
        const [own, other] = await readFile(path).then((x) => [x, x.toReversed()]);
        for (const change of [
            () => utimes(path, 1, 1),
            () => writeFile(`${path}.new`, other).then(() => rename(`${path}.new`, path)),
            () => rm(path),
            () => writeFile(path, other),
            () => truncate(path, 9),
        ]) {
            await writeFile(path, own);
            await utimes(path, 2, 2);
            const model = await open(request.path);
            await change();
            const writing = model.generate("red", { max_new_tokens: 6 });
            results.push(await writing.catch((error) => error.message));
            await model.close();
        }
        console.log(JSON.stringify(results));
    """
    path = with_data_file(step_file(), tmp_path / "m.onnx")
    found = script(web, OPENING + code, {"path": path, "native": True})
    refusal = "m.onnx.data was overwritten while the model was open. Load it again."
    assert found == loaded(step_file()).generate(["red"], max_new_tokens=6) * 3 + [refusal] * 2
