"""`threads` also bounds the work that comes before the model's own."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from pictures import encoded, photo
from support import TESTS

import keras_xformer as kx


def classify(threads):
    model = kx.load(TESTS / "golden/4/image_classifier.onnx", threads=threads)
    with mock.patch("keras_xformer.tasks.image_processor._LEAST_BYTES_FOR_THREADS", 0):
        model.classify([encoded(photo(20, 20))] * 3)


def transcribe(threads):
    model = kx.load(TESTS / "golden/4/transcriber.onnx", threads=threads)
    model.transcribe([np.zeros(110 * model.sample_rate)], sample_rate=model.sample_rate)


@pytest.mark.parametrize("call", [classify, transcribe])
@pytest.mark.parametrize(("threads", "pools"), [(1, []), (2, [2]), (None, [3])])
def test_three_pictures_or_stretches_of_sound(call, threads, pools):
    with (
        mock.patch("keras_xformer.inputs.threads.os", cpu_count=lambda: 8),
        mock.patch(
            "keras_xformer.inputs.threads.ThreadPoolExecutor", wraps=ThreadPoolExecutor
        ) as x,
    ):
        call(threads)
    assert [made.args[0] for made in x.call_args_list] == pools
