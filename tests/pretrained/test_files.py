"""The forms that checkpoints come in, and all that is refused."""

import functools
import hashlib
import http.server
import json
import socket
import threading

import numpy as np
import pytest
import safetensors.numpy
import torch
from checkpoints import TEXTS, checkpoint, edited_copy, sentencepiece_model
from hypothesis import given, settings
from hypothesis import strategies as st
from marks import slow_except
from support import assert_close, run_code, spawned

import keras_xformer as kx

IDS = np.array([[5, 9, 0, 7]])
SENTENCEPIECES = ("xlm-roberta", "llama", "gemma3_text", "nllb")


def with_weights(folder, destination, change):
    path = edited_copy(folder, destination) / "model.safetensors"
    weights = safetensors.numpy.load_file(path)
    change(weights)
    safetensors.numpy.save_file(weights, path)
    return destination


def test_shards_in_bfloat16(tmp_path):
    folder, theirs, _ = checkpoint("llama")
    (edited_copy(folder, tmp_path) / "model.safetensors").unlink()
    halved = type(theirs).from_pretrained(folder, dtype=torch.bfloat16)
    halved.save_pretrained(tmp_path, max_shard_size="20KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    widened = type(theirs).from_pretrained(tmp_path, dtype=torch.float32)
    expected = widened(torch.tensor(IDS)).logits.detach().numpy()
    assert_close(kx.from_pretrained(tmp_path)(IDS), expected, 1e-4)
    half = kx.from_pretrained(tmp_path, dtype="bfloat16")
    assert {weight.dtype for weight in half.weights} == {"bfloat16"}

    shards[1].unlink()
    with pytest.raises(ValueError, match=f"{shards[1].name} is missing"):
        kx.from_pretrained(tmp_path)


def test_older_names_and_buffers(tmp_path):
    def age(weights):
        for name in [name for name in weights if "LayerNorm" in name]:
            weights[name.replace("weight", "gamma").replace("bias", "beta")] = weights.pop(name)
        weights["embeddings.position_ids"] = np.arange(42)

    folder = checkpoint("bert")[0]
    older = kx.from_pretrained(with_weights(folder, tmp_path, age))
    assert_close(older(IDS), kx.from_pretrained(folder)(IDS), 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop("transformer.h.1.ln_2.bias"), r"missing: h\.1\.ln_2\.bias"),
        (lambda x: x.update({"transformer.h.2.x": np.ones(1)}), r"no place.*transformer\.h\.2\.x"),
        (lambda x: x.update({"transformer.ln_f.bias": np.ones(5)}), r"ln_f\.bias.*\(5,\).*\(24,\)"),
        (lambda x: x.update({"transformer.ln_f.bias": np.ones(24, "int8")}), "ln_f.bias is I8"),
    ],
)
def test_a_wrong_weight_is_named(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        kx.from_pretrained(with_weights(checkpoint("gpt2")[0], tmp_path, change))


@pytest.mark.parametrize(
    ("kind", "name", "changes", "message"),
    [
        ("gpt2", "config", {"model_type": "mamba"}, "'mamba', is not one of bart, bert"),
        ("gpt2", "config", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("gpt2", "config", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", "config", {"activation_function": "quick_gelu"}, "quick_gelu"),
        ("gpt2", "config", {"architectures": ["GPT2ForTokenClassification"]}, "GPT2ForToken"),
        ("gpt2", "config", {"tie_word_embeddings": False}, "missing: lm_head.weight"),
        ("gpt2", "generation_config", {"typical_p": 0.5}, "typical_p"),
        ("gpt2", "generation_config", {"bad_words_ids": [[3, 4]]}, "bad_words_ids"),
        ("gpt2", "tokenizer_config", {"split_special_tokens": True}, "split_special_tokens"),
        ("bert", "tokenizer_config", {"cls_token": None}, "no cls_token"),
        ("llama", "config", {"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_scaling.*yarn"),
        ("bert", "config", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bert", "config", {"architectures": ["BertForMultipleChoice"]}, "MultipleChoice"),
        ("modernbert", "config", {"layer_types": ["a", "b"]}, "layer_types"),
        ("gemma3_text", "config", {"final_logit_softcapping": 30}, "softcapping"),
        ("t5", "config", {"dense_act_fn": "mish"}, "mish"),
        ("bart", "config", {"activation_function": "mish"}, "mish"),
        ("bert", "config", {"vocab_size": 20}, "more entries"),
    ],
)
def test_a_setting_that_we_lack_is_named(tmp_path, kind, name, changes, message):
    edited_copy(checkpoint(kind)[0], tmp_path, f"{name}.json", **changes)
    if "missing" not in message:  # So the refusal needs no download of the weights.
        (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        kx.from_pretrained(tmp_path)


def test_sampling_defaults_are_those_of_transformers(tmp_path):
    changes = {"do_sample": True, "temperature": 0.7, "max_new_tokens": 5, "typical_p": 1.0}
    edited_copy(checkpoint("gpt2")[0], tmp_path, "generation_config.json", **changes)
    options = kx.from_pretrained(tmp_path).search_options
    assert options == {"do_sample": 1, "temperature": 0.7, "top_k": 50, "max_new_tokens": 5}
    given = kx.from_pretrained(tmp_path, search_options={"top_p": 0.5}).search_options
    assert given == options | {"top_p": 0.5}
    assert kx.from_pretrained(tmp_path, search_options={}).search_options == {}
    edited_copy(checkpoint("gpt2")[0], tmp_path, "generation_config.json", temperature=0.2)
    options = kx.from_pretrained(tmp_path).search_options
    assert options == {"do_sample": 0, "temperature": 0.2, "top_k": 50}
    assert kx.from_pretrained(checkpoint("gpt2")[0]).search_options == {"do_sample": 0, "top_k": 50}
    greedy = {"do_sample": True, "temperature": 0}
    edited_copy(checkpoint("gpt2")[0], tmp_path, "generation_config.json", **greedy)
    assert kx.from_pretrained(tmp_path).search_options == {"do_sample": 0, "top_k": 50}


def test_pickles_and_damaged_files(tmp_path):
    path = edited_copy(checkpoint("gpt2")[0], tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        kx.from_pretrained(tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="pickled weights are not read"):
        kx.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other"}}')
    with pytest.raises(ValueError, match="points outside"):
        kx.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json is damaged"):
        kx.from_pretrained(tmp_path)


def test_a_task_that_the_checkpoint_cannot_do():
    with pytest.raises(ValueError, match="can be a LanguageModel, but not a Tagger"):
        kx.Tagger.from_pretrained(checkpoint("gpt2")[0], labels=["PER"])
    with pytest.raises(ValueError, match="Pass `labels`"):
        kx.Classifier.from_pretrained(checkpoint("bert")[0])


@pytest.mark.parametrize(
    "kind", slow_except(["t5"], [*"distilbert roberta t5 mpnet qwen2".split(), *SENTENCEPIECES])
)
def test_vocabulary_files_without_a_tokenizer_json(tmp_path, kind):
    import transformers

    folder, _, tokenizer = checkpoint(kind)
    (edited_copy(folder, tmp_path) / "tokenizer.json").unlink()
    if kind == "t5":
        model = sentencepiece_model(TEXTS, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
        (tmp_path / "spiece.model").write_bytes(model)
    elif kind == "xlm-roberta":
        (tmp_path / "sentencepiece.bpe.model").write_bytes(sentencepiece_model(TEXTS))
    elif kind == "llama":
        model = sentencepiece_model(TEXTS, 299, model_type="bpe", byte_fallback=True)
        (tmp_path / "tokenizer.model").write_bytes(model)
        settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    elif kind == "nllb":  # Libraries number its codes in different ways, so they must be listed.
        with pytest.raises(ValueError, match="no ids for language codes"):
            kx.from_pretrained(tmp_path)
        added = {i: {"content": str(x)} for i, x in tokenizer.added_tokens_decoder.items()}
        listed = {i: x | {"special": True} for i, x in added.items()}
        config = json.loads((tmp_path / "tokenizer_config.json").read_text())
        config["added_tokens_decoder"] = listed
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    elif kind not in SENTENCEPIECES:
        tokenizer.backend_tokenizer.model.save(str(tmp_path))
    texts = [*TEXTS, f"a {tokenizer.pad_token} b <extra_id_1>"]
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts).input_ids
    ours = kx.from_pretrained(tmp_path).tokenizer
    assert ours.encode_batch(texts) == expected
    ours.save(tmp_path / "own.json")
    again = kx.Tokenizer.load(tmp_path / "own.json")
    assert (again.encode_batch(texts), again.pad_id) == (expected, ours.pad_id)
    assert ours.pad_id == (
        None if kind in ("qwen2", "gemma3_text", "llama") else tokenizer.pad_token_id
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "distilbert", "t5"])
def test_the_graph_tokenizer_equals_the_checkpoints(kind):
    import tensorflow as tf

    from keras_xformer.exporting.traced.graph_text import graph_tokenizer

    model = kx.from_pretrained(checkpoint(kind)[0])
    tokenizer = model.tokenizer
    graph = graph_tokenizer(tokenizer, model.task)
    parts = [
        *"cat dog ÖßΣ é . ' 猫 한 🐈 ﬁ [SEP] </s> <extra_id_0> ##".split(),
        "a" * 60,
        *" \t\n\xa0\x85\0",
    ]
    anything = st.characters(codec="utf-8") if kind != "t5" else st.nothing()
    text = st.lists(st.sampled_from(parts) | anything, max_size=9).map("".join)

    @functools.cache
    def traced(name):
        return tf.function(getattr(graph, name), [tf.TensorSpec([None], "string")], autograph=False)

    @settings(max_examples=60)
    @given(st.lists(text, min_size=1, max_size=3))
    def check(texts):
        rows = traced("encode")(tf.constant(texts))
        assert rows.to_list() == tokenizer.encode_batch(texts)
        if kind == "t5":
            found = [text.decode() for text in graph.decode(rows.to_tensor()).numpy()]
            assert found == [*map(tokenizer.spell, rows.to_list())]
        else:
            _, firsts, spans = traced("encode_words")(tf.constant(texts))
            words = tokenizer.split_words(texts)
            assert firsts.to_list() == [x.firsts for x in words]
            assert spans.numpy().tolist() == [[*span] for x in words for span in x.spans]
            tokens = tokenizer.encode_with_spans(texts)
            spans = traced("encode_with_spans")(tf.constant(texts))[1].numpy().tolist()
            assert spans == [[*span] for x in tokens for span in x.spans]

    check()


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `own/model` at the revision `v1`, and lists the files of `own/gated`.

    `own/model-old` has its safetensors only in a pull request. So has `own/model-old-stale`, whose
    main branch has moved on since.
    """

    COMMIT, PROPOSED = "a" * 40, "b" * 40

    def do_GET(self):
        path = self.path.partition("?")[0]
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        files["pytorch_model.bin"] = b""
        name = path.rpartition("/")[2]
        is_proposed = "%2F7" in path or self.PROPOSED in path
        commit = self.PROPOSED if is_proposed else self.COMMIT
        if "-old" in path and not is_proposed:
            del files["model.safetensors"]
        if name == "discussions":
            request = {"title": "", "status": "open", "isPullRequest": True}
            request |= {
                "createdAt": "2024-01-01T00:00:00.000Z",
                "repo": {"name": "x", "type": "model"},
            }
            authors = {7: "SFconvertbot", 9: "other"}
            found = [request | {"num": n, "author": {"name": x}} for n, x in authors.items()]
            self.answer(200, json.dumps({"discussions": found, "count": 2, "start": 0}).encode())
        elif "/commits/" in path:
            parent = "c" * 40 if "-stale" in path else self.COMMIT
            commit = {"authors": [], "date": "2024-01-01T00:00:00.000Z", "title": "", "message": ""}
            self.answer(
                200, json.dumps([commit | {"id": x} for x in (self.PROPOSED, parent)]).encode()
            )
        elif "/own/model" not in path and "/own/gated" not in path:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/revision/" in path and name not in ("main", "v1", commit, "refs%2Fpr%2F7"):
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            tree = [{"type": "file", "path": k, "size": len(v), "oid": k} for k, v in files.items()]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            self.answer(200, json.dumps({"id": "own/model", "sha": commit}).encode())
        elif "/gated/" in path:
            self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            self.server.asked.add(name)
            tag = hashlib.sha1(files[name]).hexdigest()
            self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": tag})

    do_HEAD = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for header in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    """The server, and the environment in which it is the Hub."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.asked = checkpoint("gpt2")[0], set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        yield server, {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        server.shutdown()


def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.mark.slow
def test_a_download_needs_no_torch_and_then_no_network(hub):
    server, environment = hub
    code = """
        import sys
        import keras_xformer as kx, numpy as np
        print(float(kx.from_pretrained("own/model", revision="v1")(np.array([[5, 9]]))[0, 1, 3]))
        assert not {"torch", "transformers"} & sys.modules.keys()
        assert kx.from_pretrained("own/model-old").max_length == 64
    """
    expected = checkpoint("gpt2")[1](torch.tensor([[5, 9]])).logits[0, 1, 3].item()
    assert float(run_code(code, **environment)) == pytest.approx(expected, abs=1e-4)
    assert "model.safetensors" in server.asked
    assert "pytorch_model.bin" not in server.asked
    offline = environment | {"HF_ENDPOINT": closed_port()}
    assert float(run_code(code, **offline)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "online", "message"),
    [
        ("own/mistyped", True, "neither a folder nor a model on the Hugging Face Hub"),
        ("own/gated", True, "is gated. Accept its terms"),
        ("own/model@v9", True, "no revision 'v9'"),
        ("own/model", False, "cannot be reached"),
    ],
)
def test_the_hub_fails_in_one_line(hub, name, online, message):
    environment = hub[1] | ({} if online else {"HF_ENDPOINT": closed_port()})
    result = spawned("predict", name, stdin="a\n", **environment)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert message in line


@pytest.mark.slow
def test_a_conversion_of_older_weights_is_not_taken(hub):
    server, environment = hub
    code = """
        from keras_xformer.pretrained.files import Files
        try:
            Files("own/model-old-stale").weight_files()
        except ValueError as error:
            print(error)
    """
    assert "refs/pr/7, was made from an earlier commit" in run_code(code, **environment)
    assert "model.safetensors" not in server.asked
    assert not run_code(code.replace('stale"', 'stale", "refs/pr/7"'), **environment)
    assert "model.safetensors" in server.asked
    offline = environment | {
        "HF_ENDPOINT": closed_port()
    }  # Its being cached does not vouch for it.
    assert "cannot be reached" in run_code(code, **offline)
