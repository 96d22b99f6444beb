"""Folders of classes and tables of paths, in Python and on the command line."""

import json
import shutil
from pathlib import Path

import pytest
from pictures import LABELS, class_folders
from support import TESTS, command

import keras_xformer as kx

EXPORT = TESTS / "golden/4/image_classifier.onnx"


def listed(path, **options):
    images, labels = kx.read_images(path, **options)
    return [(Path(image).name, label) for image, label in zip(images, labels, strict=True)]


def test_a_folder_for_each_class(tmp_path, capsys):
    folder = class_folders(tmp_path / "data", 3)
    (folder / "down/more").mkdir()
    for name in ("down/more/A.JPG", "down/._01.png", "down/notes.txt", "README"):
        (folder / name).touch()
    (folder / "down/loop").symlink_to(folder)
    (folder / "linked").symlink_to(class_folders(tmp_path / "other", 1) / "across")
    class_folders(folder / "m.run", 1)
    (folder / "m.run/run.keras_xformer").touch()
    assert listed(folder) == [
        *[("00.png", "across"), ("02.png", "across"), ("01.png", "down"), ("A.JPG", "down")],
        ("00.png", "linked"),
    ]
    assert "left out for their suffix" in capsys.readouterr().err
    (folder / "loose.png").touch()
    with pytest.raises(ValueError, match=r"loose\.png is in no class's folder"):
        kx.read_images(folder)


def test_folders_of_splits_are_not_taken_for_classes(tmp_path):
    class_folders(tmp_path / "train", 4)
    class_folders(tmp_path / "Test", 2)
    assert [label for _, label in listed(tmp_path)] == ["across", "across", "down", "down"]
    assert listed(tmp_path, split="test") == [("00.png", "across"), ("01.png", "down")]
    assert len(listed(tmp_path, split="all")) == 6
    assert kx.load(EXPORT).score(tmp_path)["classes"]["down"]["support"] == 1
    with pytest.raises(ValueError, match="name splits"):
        kx.read_images(class_folders(tmp_path / "flat", 2, ("train", "test")))
    vehicles = class_folders(tmp_path / "vehicles", 2, ("car", "train"))
    assert kx.read_images(vehicles).labels == ["car", "train"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "label,id,file_name\nacross,1,across/00.png\ndown,2,{}/down/01.png"),
        ("a.tsv", "across/00.png\tacross\n{}/down/01.png\tdown"),
        (
            "a.jsonl",
            '{"image":"across/00.png","class":"across"}\n{"image":"down/01.png","class":"down"}',
        ),
    ],
)
def test_a_tables_paths_are_relative_to_it(tmp_path, name, text):
    class_folders(tmp_path, 2)
    (tmp_path / name).write_text(text.replace("{}", str(tmp_path)))
    paths = [str(tmp_path / x) for x in ("across/00.png", "down/01.png")]
    assert kx.read_images(tmp_path / name) == (paths, [*LABELS])


def test_a_table_with_several_labels(tmp_path):
    (tmp_path / "a.csv").write_text("path,labels\na.png,cat|dog\nb.png,\n")
    assert listed(tmp_path / "a.csv", multi_label=True) == [
        ("a.png", ["cat", "dog"]),
        ("b.png", []),
    ]


def test_a_damaged_file_fails_alone_in_its_batch(tmp_path):
    class_folders(tmp_path / "data", 4)
    (tmp_path / "bad.png").write_bytes((tmp_path / "data/down/01.png").read_bytes()[:90])
    lines = "data/across/00.png\nbad.png\ndata/down/01.png\nlost.png\n"
    result = command("predict", EXPORT, cwd=tmp_path, stdin=lines)
    assert (result.returncode, result.stdout) == (1, "across\n\ndown\n\n")
    assert "Line 2 ('bad.png') is damaged" in result.stderr


def test_predict_and_evaluate_take_a_folder(tmp_path):
    class_folders(tmp_path / "data", 2)
    result = command("predict", EXPORT, "--input", "data", cwd=tmp_path)
    assert result.stdout == "data/across/00.png\tacross\ndata/down/01.png\tdown\n"
    result = command("predict", EXPORT, "--input", "data/down/01.png", "--json", cwd=tmp_path)
    assert json.loads(result.stdout)["label"] == "down"
    result = command("evaluate", EXPORT, "--data", "data", "--json", cwd=tmp_path)
    assert json.loads(result.stdout)["accuracy"] == 1
    result = command("predict", TESTS / "golden/1/classifier.onnx", "--input", "data", cwd=tmp_path)
    assert "data is a directory, but the model needs a file of lines" in result.stderr


@pytest.mark.slow
def test_train_on_a_folder_that_then_changes(tmp_path):
    class_folders(tmp_path / "data", 32)
    class_folders(tmp_path / "held", 8, seed=1)
    train = "train classify-image --data data --output m.keras --validation held --epochs 5"
    train = [*train.split(), *"--num-layers 1 --width 16 --batch-size 4 --augment flip".split()]
    result = command(*train, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    model = kx.load(tmp_path / "m.keras")
    assert (model.image_processing["size"], model.augment) == ([12, 12], ["flip"])
    assert model.score(tmp_path / "held")["accuracy"] == 1

    assert "has finished already" in command(*train, "--resume", cwd=tmp_path).stderr
    (tmp_path / "data/down/01.png").rename(tmp_path / "data/across/01.png")
    assert "data has changed since" in command(*train, "--resume", cwd=tmp_path).stderr


@pytest.mark.slow
def test_a_saved_model_learns_a_new_class(tmp_path):
    class_folders(tmp_path / "data", 4, ("down", "new"))
    shutil.copy(EXPORT.with_suffix(".keras"), tmp_path / "a.keras")
    train = "train classify-image --data data --from a.keras --output b.keras --epochs 1".split()
    assert "cannot go with --from" in command(*train, "--image-size", 8, cwd=tmp_path).stderr
    result = command(*train, "--augment", "none", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    model = kx.load(tmp_path / "b.keras")
    assert (list(model.labels), model.augment) == ([*LABELS, "new"], [])
