"""An ONNX file whose weights are in a second file never runs with another's."""

import os
import pickle
import shutil

import onnx
import onnx_ir as ir
import pytest
from support import TESTS, assert_close

import keras_xformer as kx
from keras_xformer.data.output import staged
from keras_xformer.exporting.onnx_saving import save_onnx
from keras_xformer.runtime.files import replaced_files
from keras_xformer.runtime.onnx_data import stored_tensors

WHOLE, TEXTS = TESTS / "golden/1/sentence_encoder.onnx", ["red cat", "big dog"]


def export(path, scale=1, source=WHOLE, embedded=False):
    model = ir.load(source)
    for value in model.graph.initializers.values():
        if value.const_value.nbytes > 1024 and scale != 1:
            value.const_value = ir.tensor(value.const_value.numpy() * scale, name=value.name)
    with staged(path, earlier=replaced_files(path)) as draft:
        save_onnx(model, draft, embedded)
    return path


def unstamped(path):
    """As format 3 has it: the first weight begins the file."""
    path.parent.mkdir()
    onnx.save(onnx.load(WHOLE), path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def check(model):
    assert_close(model.embed(TEXTS), kx.load(WHOLE).embed(TEXTS))


def test_exporting_again_leaves_an_open_model_alone(tmp_path):
    opened = kx.load(path := export(tmp_path / "m.onnx"))
    export(path, scale=2)
    check(opened)
    assert abs(kx.load(path).embed(TEXTS) - opened.embed(TEXTS)).max() > 0.01
    export(path, embedded=True)
    assert [*tmp_path.iterdir()] == [path]


def test_the_data_of_another_export_is_refused(tmp_path):
    for index, (graph, data) in enumerate(
        [(export, lambda x: export(x, 2)), (export, unstamped), (unstamped, export)]
    ):
        path, other = graph(tmp_path / f"a{index}/m.onnx"), data(tmp_path / f"b{index}/m.onnx")
        check(opened := kx.load(path))
        shutil.copyfile(f"{other}.data", f"{path}.data")
        with pytest.raises(ValueError, match=r"m\.onnx\.data was overwritten"):
            opened.embed(TEXTS)
        with pytest.raises(ValueError, match=r"m\.onnx\.data holds the weights of another export"):
            kx.load(path)


def test_a_short_or_missing_data_file_is_named(tmp_path):
    opened, data = kx.load(path := export(tmp_path / "m.onnx")), tmp_path / "m.onnx.data"
    os.utime(data, (1, 1))
    check(opened)
    os.truncate(data, 1000)
    with pytest.raises(ValueError, match="was overwritten"):
        opened.embed(TEXTS)
    with pytest.raises(ValueError, match="is cut short"):
        kx.load(path)
    data.unlink()
    with pytest.raises(ValueError, match=r"m\.onnx\.data, which is missing"):
        kx.load(path)


def test_it_can_be_renamed_linked_pickled_and_saved_anew(tmp_path):
    path = export(tmp_path / "a/m.onnx").rename(tmp_path / "a/renamed.onnx")
    check(pickle.loads(pickle.dumps(kx.load(path))))
    with pytest.raises(FileExistsError, match=r"m\.onnx\.data would be replaced"):
        export(tmp_path / "a/m.onnx", scale=2)
    (tmp_path / "link.onnx").symlink_to(path)
    check(kx.load(tmp_path / "link.onnx"))
    check(kx.load(export(tmp_path / "again.onnx", source=path)))
    anew = tmp_path / "m.onnx"
    onnx.save(onnx.load(path), anew, save_as_external_data=True, location="m.onnx.data")
    check(kx.load(anew))


def test_the_tensors_are_found_where_onnx_finds_them(tmp_path):
    path = export(tmp_path / "m.onnx")
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    places = {x.name: onnx.external_data_helper.ExternalDataInfo(x) for x in tensors}
    expected = [(name, x.offset, x.length) for name, x in places.items() if x.location]
    assert stored_tensors(path) == {"m.onnx.data": expected}
    for other in (WHOLE, WHOLE.with_suffix(".keras"), tmp_path / "m.onnx.data", tmp_path):
        assert stored_tensors(other) == {}
