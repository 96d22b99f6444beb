"""The host's search against the one in Keras operators, over all options."""

import numpy as np
import pytest
from support import SMALL, array, randomize, tokenizer

import keras_xformer as kx
from keras_xformer.generation.loop import search_ids

CONTEXT = 12

RULES = {
    "plain": {},
    "ends": {"forced_first_id": 7, "early_stopping": True},
    "forced": {"forced_last_id": 2, "renormalize": True, "early_stopping": "never"},
}


def language_model(rules):
    """With random weights, but for a lean towards the end token."""
    model = kx.LanguageModel(tokenizer(), max_length=CONTEXT, search_rules=rules, **SMALL)
    network = randomize(model).network
    end = array(network.embedding.embeddings)[2]
    network.decoder.output_norm.beta.assign(7 * end / (end @ end))
    return model


def random_case(seed):
    random = np.random.default_rng(seed)

    def any_of(*values):
        return values[random.integers(len(values))]

    most = any_of(1, 2, 7, 7, 20, 20)
    options = {
        "max_new_tokens": most,
        "min_new_tokens": min(any_of(0, 0, 3, 20), most),
        "length_penalty": any_of(1.0, 0.0, -0.5, 2.0),
        "length_penalty_offset": any_of(0.0, 5.0),
        "repetition_penalty": any_of(1.0, 1.0, 0.7, 1.6),
        "no_repeat_ngram_size": any_of(0, 0, 1, 2, 3),
        "speculate": any_of(True, False),
    }
    kind = any_of("greedy", "beams", "samples")
    if kind == "beams":
        options["num_beams"] = any_of(2, 3, 5)
        options["num_return_sequences"] = any_of(1, 2)
    if kind == "samples":
        options |= {
            "temperature": any_of(0.3, 1.0, 2.0),
            "top_k": any_of(0, 1, 9),
            "top_p": any_of(1.0, 0.8, 0.0),
            "min_p": any_of(0.0, 0.2),
            "seed": any_of(0, 5, 2**31 - 1),
            "first_row": any_of(0, 3),
            "num_return_sequences": any_of(1, 3),
        }
    lengths = random.integers(0, CONTEXT + 1, any_of(1, 1, 3))
    return [random.integers(3, 9, length).tolist() for length in lengths], options


@pytest.mark.parametrize(
    "name", ["ends", *(pytest.param(x, marks=pytest.mark.slow) for x in ("plain", "forced"))]
)
def test_a_step_file_finds_what_keras_finds(name, tmp_path):
    model = language_model(RULES[name])
    model.export(tmp_path / "m.onnx")
    exported, ended = kx.load(tmp_path / "m.onnx"), 0
    assert "step_file" in exported.manifest
    for seed in range(150):
        prompts, options = random_case(seed)
        rows = [[*prompt, 2] for prompt in prompts]
        (expected, scores), found = (x.generate_ids(rows, **options) for x in (model, exported))
        assert found[0].tolist() == expected.tolist(), (seed, options)
        assert found[1] == pytest.approx(scores, rel=1e-3, abs=1e-3), (seed, options)
        ended += bool((expected[:, :-1] == 2).any())
    assert 20 < ended < 130


@pytest.mark.every_backend
def test_a_keras_model_under_the_hosts_loop():
    model = language_model({})
    prompts = [[5, 6, 7, 8, 5, 6, 7, 8, 3], [4]]
    options = {"num_beams": 2, "min_new_tokens": 8, "max_new_tokens": 8}
    expected, scores = model.generate_ids(prompts, **options)
    found = search_ids(model.host_decoder(), prompts, model.default_options().updated(**options))
    assert [tokens for tokens, _ in found] == expected.tolist()
    assert [score for _, score in found] == pytest.approx(scores, abs=1e-4)
