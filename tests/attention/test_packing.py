"""What a page keeps of the weights, and how large that is."""

import base64

import numpy as np
import pytest

from keras_xformer.attention.collecting import Shape
from keras_xformer.attention.packing import Plan


def numbers(text):
    return np.frombuffer(base64.b64decode(text), "<u2")


@pytest.mark.parametrize(
    ("layers", "tokens", "plan", "note"),
    [
        (12, 190, Plan(None, None), None),
        (12, 512, Plan(None, 21), "only each token's 21 strongest weights in each head."),
        (12, 2048, Plan(64, 5), "64 strongest weights in the mean of heads, and each token's 5"),
        (22, 8192, Plan(17, 0), "Single heads are left out"),
    ],
)
def test_the_plan_for_real_models_says_what_it_leaves_out(layers, tokens, plan, note):
    assert Plan.fitting([Shape(12, tokens, tokens)] * layers) == plan
    assert note in " ".join(plan.notes()) if note else not plan.notes()


@pytest.mark.parametrize("room", [3000, 20_000, 45_000, 70_000, 10**6])
def test_the_strongest_weights_are_kept_within_the_room(room):
    random = np.random.default_rng(0)
    layers = [random.dirichlet(np.ones(keys), (3, 53)).astype("float32") for keys in (37, 151)]
    plan, size = Plan.fitting([Shape(*x.shape) for x in layers], room), 0
    for heads in layers:
        for packed, matrix in zip(plan.pack(heads), [heads.mean(axis=0), *heads], strict=False):
            size += sum(numbers(text).nbytes for text in packed.values())
            stored = (numbers(packed["roots"]).reshape(53, -1) / 65535) ** 2
            if "columns" in packed:
                columns = numbers(packed["columns"]).reshape(53, -1)
                strongest = np.argsort(-matrix)[:, : columns.shape[1]]
                np.testing.assert_array_equal(np.sort(columns), np.sort(strongest))
                matrix = np.take_along_axis(matrix, columns, axis=1)
            np.testing.assert_allclose(stored, matrix, rtol=0.005, atol=5e-8)
    whole = 2 * 4 * 53 * (37 + 151)
    assert 0.7 * min(room, whole) < size <= room
    assert bool(plan.notes()) == (size < whole)


def test_weights_that_are_not_numbers_are_refused():
    with pytest.raises(ValueError, match="not finite"):
        Plan().pack(np.full((1, 2, 2), np.nan, "float32"))
