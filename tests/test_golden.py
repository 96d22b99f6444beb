"""Files written at each format version still open and give their answers."""

import shutil

import keras
import pytest
from golden.networks import CUSTOM_OBJECTS
from marks import slow
from support import SMALL, TESTS, normal, word_pairs

import keras_xformer as kx


@pytest.mark.parametrize("name", ["translator.keras", "translator.onnx"])
def test_a_translator_of_version_1(name):
    model = kx.load(TESTS / "golden/1" / name)
    assert model.translate(["red cat", "big dog and house"], return_scores=True) == [
        ("rot Katze", pytest.approx(-0.105113, abs=1e-4)),
        ("groß Hund und Haus", pytest.approx(-0.107382, abs=1e-4)),
    ]


def golden(name):
    model = kx.load(TESTS / "golden/1" / name)
    if name.endswith(".keras"):
        assert model.optimizer.iterations.numpy() in (156, 192)
    return model


@pytest.mark.parametrize("suffix", [slow(".keras"), ".onnx"])
def test_the_other_tasks_of_version_1(suffix):
    found = golden(f"tagger{suffix}").tag(["red cat"])
    assert found == [[(4, 7, "cat", "ANIMAL", pytest.approx(0.998223, abs=1e-4))]]
    options = {"max_new_tokens": 12, "temperature": 1.0, "seed": 1}
    assert golden(f"language_model{suffix}").generate(["the cat"], **options) == [" fat got got"]
    vector = golden(f"sentence_encoder{suffix}").embed(["red cat"])[0]
    assert vector[:3] == pytest.approx([-0.235514, 0.333246, -0.237433], abs=1e-4)


@pytest.mark.parametrize("suffix", [".keras", ".onnx", ""])
def test_a_classifier_of_version_1(suffix):
    found = golden(f"classifier{suffix}").classify(["red cat"])
    assert found == [("cat", pytest.approx(0.944776, abs=1e-4))]


@pytest.mark.parametrize("suffix", [slow(".keras"), ".onnx"])
def test_checkpoints_of_version_2(suffix):
    """They are small random ones. The assistant was taught its answer with LoRA."""
    t5, llama, bert = (kx.load(TESTS / f"golden/2/{x}{suffix}") for x in ("t5", "llama", "bert"))
    found = t5.translate(["cat"], max_new_tokens=5, return_scores=True)
    assert found == [("anKuy rot", pytest.approx(-2.120206, abs=1e-4))]
    assert "".join(llama.chat("red cat", stream=True)) == "rot Katze"
    assert bert.classify([("red cat", "dog")]) == [("LABEL_0", pytest.approx(0.587690, abs=1e-4))]
    if suffix == ".keras":
        assert (llama.lora_rank, llama.optimizer.iterations.numpy()) == (2, 80)
        bart = kx.load(TESTS / "golden/2/bart.keras")
        ((_, score),) = bart.translate(["cat"], max_new_tokens=5, return_scores=True)
        assert score == pytest.approx(-1.989895, abs=1e-4)


@pytest.mark.parametrize("suffix", [slow(".keras"), ".onnx"])
def test_a_gpt2_and_a_checkpoints_tagger_of_version_2(suffix):
    """They are small random checkpoints, and transformers gave the same ids and entities."""
    gpt2, tagger = (kx.load(TESTS / f"golden/2/{x}{suffix}") for x in ("gpt2", "bert_tagger"))
    ids, scores = gpt2.generate_ids([gpt2.tokenizer.encode("red cat")], max_new_tokens=5)
    assert ids.tolist() == [[148, 111, 230, 230, 111]]
    assert scores == pytest.approx([-2.678633], abs=1e-4)
    assert tagger.tag(["The big cat and the red dog"])[0] == [
        (4, 7, "big", "LOC", pytest.approx(0.390143, abs=1e-4)),
        (12, 15, "and", "PER", pytest.approx(0.259194, abs=1e-4)),
        (16, 19, "the", "PER", pytest.approx(0.218860, abs=1e-4)),
    ]


ANSWERS = [
    ("rot Katze", pytest.approx(-0.390213, abs=1e-3)),
    ("groß Hund", pytest.approx(-0.430707, abs=1e-3)),
]


@pytest.mark.parametrize("suffix", [slow(".keras"), ".onnx", ""])
def test_a_translator_of_version_2(suffix):
    model = kx.load(TESTS / f"golden/2/translator{suffix}")
    assert model.translate(["red cat", "big dog"], return_scores=True) == ANSWERS
    if not suffix:
        texts = model.engine.saved_model.serve(["red cat"])["text"]
        assert texts.numpy().tolist() == [b"rot Katze"]


@pytest.mark.slow
def test_a_run_of_version_2_resumes(tmp_path):
    """It was stopped four steps before it became that translator."""
    shutil.copy(TESTS / "golden/2/checkpoint.npz", tmp_path)
    tokenizer = kx.Tokenizer.load(TESTS / "golden/2/tokenizer.json")
    sizes = SMALL | {"width": 16, "intermediate_dim": 16, "dropout": 0.1}
    model = kx.Translator(tokenizer, **sizes, search_options={"num_beams": 2})
    model.compile(learning_rate=0.02)
    run = kx.TrainingRun(tmp_path, resume=True)
    model.fit(model.dataset(*word_pairs(800), 32), epochs=8, callbacks=[run], verbose=0)
    assert (model.history.epoch, model.optimizer.iterations.numpy()) == ([7], 200)
    assert model.translate(["red cat", "big dog"], return_scores=True) == ANSWERS


@pytest.mark.parametrize("suffix", [".keras", ".onnx", slow("")])
def test_a_tagger_with_affixes_of_version_3(suffix):
    (found,) = kx.load(TESTS / f"golden/3/tagger{suffix}").tag(["서울에서 만났다."])
    assert found == [(0, 2, "서울", "LOC", pytest.approx(0.999792, abs=1e-4))]


def test_a_language_model_of_version_3():
    model = kx.load(TESTS / "golden/3/language_model.onnx")
    assert model.generate(["the cat"], max_new_tokens=12, temperature=0) == [" got got fat"]


def test_a_quantized_classifier_of_version_3():
    """It has a stock metric, and a number in place of the schedule."""
    model = kx.load(TESTS / "golden/3/int8_classifier.keras")
    assert model.classify(["red cat"]) == [("cat", pytest.approx(0.949545, abs=1e-3))]
    assert keras.ops.convert_to_numpy(model.optimizer.learning_rate) == pytest.approx(0.001)
    scores = model.evaluate(["red cat", "dog"], ["cat", "other"], verbose=0, return_dict=True)
    assert scores["f1_score"] == pytest.approx(1)


@pytest.mark.parametrize("suffix", [slow(".keras"), ".onnx"])
def test_answers_masks_and_a_reranker_of_version_3(suffix):
    """The reranker is a small random ModernBERT, and transformers gave the same score."""
    names = ("question_answerer", "masked_language_model", "modernbert_reranker")
    reader, filler, reranker = (kx.load(TESTS / f"golden/3/{x}{suffix}") for x in names)
    found = reader.answer(["animal", "colour"], ["big cat red house", "small dog"])
    assert [x[:3] for x in found] == [("cat", 4, 7), ("", 0, 0)]
    assert filler.fill(["red [MASK]"], 1) == [[[("cat", pytest.approx(0.983014, abs=1e-4))]]]
    assert reranker.rank("cat", ["red dog"])[0].score == pytest.approx(0.9051, abs=1e-4)


def test_a_litert_file_of_version_3():
    """It is version 1's classifier."""
    found = kx.load(TESTS / "golden/3/classifier.tflite").classify(["red cat"])
    assert found == [("cat", pytest.approx(0.944776, abs=1e-4))]


@pytest.mark.slow
def test_a_gemma_of_version_3_still_knows_its_checkpoint(tmp_path):
    kx.load(TESTS / "golden/3/gemma.keras").save_pretrained(tmp_path)
    ids, _ = kx.from_pretrained(tmp_path).generate_ids([[2, 300, 271, 278]], max_new_tokens=3)
    assert ids.tolist() == [[301, 301, 301]]


SOURCES, TARGETS = ["red cat", "big dog and house"], ["rot Katze", "groß Hund und Haus"]


def of_version_3(name):
    options = {"custom_objects": CUSTOM_OBJECTS} if name.endswith(".keras") else {}
    return kx.load(TESTS / "golden/3" / name, **options)


def scored(texts, scores, tolerance=1e-4):
    return [(x, pytest.approx(y, abs=tolerance)) for x, y in zip(texts, scores, strict=True)]


@pytest.mark.parametrize(
    ("name", "scores"),
    [
        slow("translator.keras", [-0.114117, -0.313540]),
        ("translator.onnx", [-0.114117, -0.313540]),
        ("portable_translator.onnx", [-0.114117, -0.313540]),
        ("subclassed_translator.keras", [-0.106201, -0.103962]),
        ("subclassed_translator.onnx", [-0.106201, -0.103962]),
        slow("functional_translator.keras", [-0.099463, -0.099735]),
    ],
)
def test_translators_of_version_3(name, scores):
    """The preset stores two beams as its default. The own networks have only `call`."""
    assert of_version_3(name).translate(SOURCES, return_scores=True) == scored(TARGETS, scores)


def test_an_int8_translator_of_version_3():
    """Its weights are quantized by columns. Integer kernels round differently between CPUs."""
    found = of_version_3("int8_translator.onnx").translate(SOURCES, return_scores=True)
    assert found == scored(TARGETS, [-0.114368, -0.115277], 5e-3)


@pytest.mark.parametrize(
    ("kind", "scores"), [("int8", [-0.147538, -0.000799]), ("int4", [-0.158759, -0.000814])]
)
def test_language_models_of_version_3_with_weights_in_blocks(kind, scores):
    model = of_version_3(f"{kind}_language_model.onnx")
    found = model.generate(SOURCES, max_new_tokens=6, temperature=0, return_scores=True)
    assert found == scored([" and small dog", " and green cat"], scores, 5e-3)


def test_a_classifier_of_version_3_whose_network_drops_its_mask():
    """The values are those of each text alone. Padded, the first would score 0.696."""
    model = of_version_3("unmasked_classifier.keras")
    found = model.classify(SOURCES)
    assert found == scored(["cat", "other"], [0.549772, 0.641629])


@pytest.mark.slow
def test_a_translator_of_version_3_whose_network_drops_its_mask():
    """The values are those of each text alone. Padded, the first would score -0.108."""
    model = of_version_3("unmasked_translator.keras")
    found = model.translate(SOURCES, return_scores=True)
    assert found == scored(TARGETS, [-0.308092, -0.103496])


@pytest.mark.parametrize("suffix", [slow(".keras"), ".onnx"])
def test_a_sequence_generator_of_version_4(suffix):
    """It was taught to reverse three ids."""
    generator = kx.load(TESTS / f"golden/4/generator{suffix}", custom_objects=CUSTOM_OBJECTS)
    found = generator.generate([[3, 4, 5], [7, 6, 6]], return_scores=True)
    assert found == scored([[5, 4, 3], [6, 6, 7]], [-0.000461, -0.000433], 1e-5)
    assert generator.search_options == {"num_beams": 2}


def test_the_layers_options_of_version_4():
    """Cross-attention, a block that is not causal, `drop_path`, and weights as outputs."""
    model = kx.load(TESTS / "golden/4/layers.keras")
    outputs, weights = (x.numpy().ravel()[:2] for x in model([normal(1, 2, 4), normal(1, 3, 3)]))
    assert outputs == pytest.approx([1.240642, -1.483855], abs=1e-4)
    assert weights == pytest.approx([0.310976, 0.335574], abs=1e-4)


@pytest.mark.slow
def test_a_classifier_of_version_4_with_soft_labels():
    model = kx.load(TESTS / "golden/4/soft_classifier.keras")
    assert model.classify(["red cat"]) == scored(["cat"], [0.710297])
    assert model.evaluate(["red cat"], [[0.8, 0.2]], verbose=0) == pytest.approx(
        [0.521437, 1], 1e-4
    )


def test_a_step_file_of_version_4():
    """It is version 2's assistant, whose Keras model gave the same score."""
    model = kx.load(TESTS / "golden/4/llama_steps.onnx")
    assert "".join(model.chat("red cat", stream=True)) == "rot Katze"
    (found,) = model.generate(["red cat"], max_new_tokens=4, do_sample=False, return_scores=True)
    assert found.score == pytest.approx(-2.550859, abs=1e-4)


@pytest.mark.parametrize(("kind", "score"), [("int8", -0.011498), ("int4", -0.011851)])
def test_quantized_step_files_of_version_4(kind, score):
    model = kx.load(TESTS / f"golden/4/{kind}_steps.onnx")
    found = model.generate(["the cat"], max_new_tokens=7, temperature=0, return_scores=True)
    assert found == scored([" got fa"], [score], 5e-3)
