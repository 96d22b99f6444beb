"""Folders that sentence-transformers and PEFT write, against those libraries, and the way back."""

import json

import numpy as np
import pytest
import torch
import transformers
from checkpoints import TEXTS, checkpoint, edited_copy
from support import assert_close, command

import keras_xformer as kx

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

QUERY = "big cat"
PAIRS = [(QUERY, text) for text in TEXTS]


@pytest.fixture(scope="module")
def st():
    import sentence_transformers

    return sentence_transformers


@pytest.mark.parametrize(
    ("kind", "pooling", "settings"),
    [
        ("mpnet", "mean", {"truncate_dim": 7, "default_prompt_name": "document"}),
        ("modernbert", "lasttoken", {"similarity_fn_name": "manhattan"}),
    ],
)
def test_a_sentence_transformer_and_back(st, kind, pooling, settings, tmp_path):
    from sentence_transformers.sentence_transformer import modules

    stages = [
        modules.Transformer(str(checkpoint(kind)[0]), processor_kwargs={"model_max_length": 37}),
        modules.Pooling(24, pooling),
        modules.Dense(24, 16),
        modules.Dense(16, 12, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]
    prompts = {"query": "red ", "document": "house and "}
    theirs = st.SentenceTransformer(modules=stages, prompts=prompts, **settings)
    theirs.save(str(tmp_path / "first"), create_model_card=False)
    kx.from_pretrained(tmp_path / "first").save(tmp_path / "m.keras")
    model = kx.load(tmp_path / "m.keras")
    assert model.max_length == 37
    assert_close(model.embed(TEXTS), theirs.encode(TEXTS), 1e-4)
    assert_close(model.embed(TEXTS, prompt="query"), theirs.encode_query(TEXTS), 1e-4)
    assert_close(model.embed(TEXTS, prompt="dog "), theirs.encode(TEXTS, prompt="dog "), 1e-4)
    expected = theirs.similarity(theirs.encode_query([QUERY]), theirs.encode_document(TEXTS))[0]
    ranked = model.rank(QUERY, TEXTS)
    assert [x.index for x in ranked] == expected.argsort(descending=True).tolist()
    assert [x.score for x in ranked] == pytest.approx(sorted(expected.tolist())[::-1], abs=1e-4)

    model.save_pretrained(tmp_path / "second")
    back = st.SentenceTransformer(str(tmp_path / "second"))
    assert (back.max_seq_length, back.similarity_fn_name) == (37, theirs.similarity_fn_name)
    assert_close(back.encode_query(TEXTS), theirs.encode_query(TEXTS), 1e-5)
    assert_close(back.encode(TEXTS), theirs.encode(TEXTS), 1e-5)
    again = kx.from_pretrained(tmp_path / "second")
    if kind == "mpnet":
        again.export(tmp_path / "saved")  # It checks raw strings, which get the default prompt.
        again = kx.load(tmp_path / "saved")
    assert [x[:2] for x in again.rank(QUERY, TEXTS)] == [
        (x.index, pytest.approx(x.score, abs=1e-4)) for x in ranked
    ]


def test_a_head_on_the_mean_goes_to_sentence_transformers(st, tmp_path, capsys):
    model = kx.Classifier.from_pretrained(checkpoint("bert")[0], labels=["a", "b", "c"])
    model.save_pretrained(tmp_path)
    assert "transformers_head=True" in capsys.readouterr().err
    logits = st.SentenceTransformer(str(tmp_path)).encode(TEXTS, convert_to_tensor=True)
    again = kx.from_pretrained(tmp_path)
    assert list(again.labels) == ["a", "b", "c"]
    for ours in (model, again):
        assert_close(ours.probabilities(TEXTS), logits.softmax(1).numpy(), 1e-5)


@pytest.mark.parametrize("activation", [None, torch.nn.Identity(), "older"])
def test_a_cross_encoder_and_back(st, activation, tmp_path):
    folder = checkpoint("bert", "ForSequenceClassification", id2label={0: "fit"})[0]
    if activation == "older":
        name = "torch.nn.modules.linear.Identity"
        folder = edited_copy(folder, tmp_path / "a", sbert_ce_default_activation_function=name)
    elif activation:
        st.CrossEncoder(str(folder), activation_fn=activation).save(str(folder := tmp_path / "a"))
    model, theirs = kx.from_pretrained(folder), st.CrossEncoder(str(folder))
    expected = theirs.rank(QUERY, TEXTS, top_k=2)
    assert [x[:2] for x in model.rank(QUERY, TEXTS, top_k=2)] == [
        (x["corpus_id"], pytest.approx(x["score"], abs=1e-4)) for x in expected
    ]
    lines = command("predict", folder, stdin="\n".join(map("\t".join, PAIRS))).stdout.split()
    assert [*map(float, lines)] == pytest.approx(theirs.predict(PAIRS), abs=1e-4)
    model.save_pretrained(tmp_path / "b")
    assert_close(st.CrossEncoder(str(tmp_path / "b")).predict(PAIRS), theirs.predict(PAIRS))


def test_the_command_line_trains_a_cross_encoders_own_head(tmp_path):
    folder = checkpoint("bert", "ForSequenceClassification", id2label={0: "fit"})[0]
    rows = [f"{a}\t{b}\t{int('cat' in b)}" for a, b in PAIRS]
    (tmp_path / "a.tsv").write_text("\n".join(["query\tsentence\tlabel", *rows]))
    line = f"train classify --from {folder} --data a.tsv --output m.keras --learning-rate 0.01"
    assert "Newly" not in (result := command(*line.split(), "--epochs", 20, cwd=tmp_path)).stderr
    assert result.returncode == 0, result.stderr
    scores = json.loads(
        command(*"evaluate m.keras --data a.tsv --json".split(), cwd=tmp_path).stdout
    )
    assert (scores["accuracy"], scores["mrr_at_10"], scores["recall_at_1"]) == (1, 1, 0.5)


def adapter(folder, destination, head, **settings):
    """PEFT's model, with random adapters, after it has saved them."""
    import peft

    counts = {"num_labels": 3} if "Classification" in head else {}
    base = getattr(transformers, f"AutoModel{head}").from_pretrained(folder, **counts)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=5, **settings)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.normal_(0, 0.2)
    model.save_pretrained(destination)
    return model.requires_grad_(False)


@pytest.mark.parametrize(
    ("kind", "head", "settings"),
    [
        ("gpt2", "ForCausalLM", {"target_modules": ["c_attn", "c_proj"], "use_rslora": True}),
        ("qwen3", "ForCausalLM", {"target_modules": ["q_proj", "embed_tokens"], "bias": "all"}),
        ("llama", "ForCausalLM", {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"q_proj": 1}}),
        ("t5", "ForSeq2SeqLM", {"task_type": "SEQ_2_SEQ_LM"}),
        ("roberta", "ForSequenceClassification", {"task_type": "SEQ_CLS"}),
    ],
)
def test_lora_adapters(kind, head, settings, tmp_path):
    folder = checkpoint(kind, "ForMaskedLM" if kind == "roberta" else "")[0]
    theirs, ids = adapter(folder, tmp_path, head, **settings), np.array([[4, 9, 5, 7, 2]])
    inputs = dict.fromkeys(
        ["input_ids", *["decoder_input_ids"] * (kind == "t5")], torch.tensor(ids)
    )
    model = kx.from_pretrained(tmp_path, **{"labels": list("xyz")} if kind == "roberta" else {})
    assert_close(model([ids, ids] if kind == "t5" else ids), theirs(**inputs).logits.numpy(), 1e-4)


def test_adapters_that_cannot_be_read(tmp_path):
    folder = checkpoint("llama")[0]
    adapter(folder, first := tmp_path / "first", "ForCausalLM")
    edit = {"destination": tmp_path / "a", "name": "adapter_config.json"}
    for changes in ({"use_dora": True}, {"peft_type": "IA3"}, {"init_lora_weights": "pissa"}):
        with pytest.raises(ValueError, match=f"sets {next(iter(changes))}"):
            kx.from_pretrained(edited_copy(first, **edit, **changes))
    moved = edited_copy(first, **edit, base_model_name_or_path="./gone")
    with pytest.raises(OSError, match="give that as `base`"):
        kx.from_pretrained(moved)
    assert kx.from_pretrained(moved, base=folder).task == "generate"
    with pytest.raises(ValueError, match="trained on another checkpoint"):
        kx.from_pretrained(moved, base=checkpoint("llama", head_dim=6)[0])


@pytest.mark.parametrize(
    ("kind", "task", "arguments"),
    [
        ("bert", kx.Classifier, {"labels": ["a", "b"]}),
        ("distilbert", kx.Regressor, {}),
        ("roberta", kx.Classifier, {"labels": ["a", "b"], "multi_label": True}),
        ("bart", kx.Classifier, {"labels": ["a", "b"], "pooling": "mean"}),
    ],
)
def test_no_library_gives_our_own_head_random_weights(kind, task, arguments, tmp_path, capsys):
    import peft

    base, whole, alone = checkpoint(kind)[0], tmp_path / "whole", tmp_path / "adapter"
    model = task.from_pretrained(base, **arguments)
    model.enable_lora(2)
    model.save_pretrained(whole)
    model.save_adapter(alone)
    auto = transformers.AutoModelForSequenceClassification
    with pytest.raises(ValueError, match="Could not load model"):
        transformers.pipeline("text-classification", str(whole))
    with pytest.raises(RuntimeError, match="mismatched"):
        auto.from_pretrained(whole)
    with pytest.raises((ValueError, KeyError), match=r"Could not load model|logits"):
        transformers.pipeline("text-classification", str(alone))(TEXTS)
    with pytest.raises(ValueError, match="not found in the base model"):
        auto.from_pretrained(alone)
    with pytest.raises(ValueError, match="not found in the base model"):
        peft.PeftModel.from_pretrained(auto.from_pretrained(base), alone)
    with pytest.raises(ValueError, match="Expected target PEFT class"):
        peft.AutoPeftModelForSequenceClassification.from_pretrained(alone)
    ids = np.array([[4, 9, 5, 7, 2]])
    capsys.readouterr()
    for folder in (whole, alone):
        assert_close(kx.from_pretrained(folder)(ids), model(ids))
    assert not capsys.readouterr().err
