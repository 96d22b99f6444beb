"""Folders of classes and tables of paths, in Python and on the command line."""

import json
import shutil
from pathlib import Path

import pytest
from pictures import LABELS, class_folders, photo
from PIL import Image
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


def tree(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def test_a_systems_files_are_skipped_and_a_phones_are_not(tmp_path, capsys):
    others = ".DS_Store __MACOSX/a/1.jpg a/Thumbs.db a/desktop.ini a/@eaDir/1.jpg/small.jpg"
    assert listed(tree(tmp_path, f"a/1.jpg b/2.HEIC {others}")) == [("1.jpg", "a"), ("2.HEIC", "b")]
    assert not capsys.readouterr().err


def test_splits_in_other_layouts(tmp_path):
    inside = tree(tmp_path / "inside", "a/train/1.jpg a/test/2.jpg b/train/3.jpg b/test/4.jpg")
    assert listed(inside) == [("1.jpg", "a"), ("3.jpg", "b")]
    assert listed(inside, split="test") == [("2.jpg", "a"), ("4.jpg", "b")]
    contest = tree(tmp_path / "contest", "train/a/1.jpg train/b/2.jpg test/3.jpg")
    assert listed(contest) == [("1.jpg", "a"), ("2.jpg", "b")]
    with pytest.raises(ValueError, match=r"3\.jpg is in no class's folder"):
        kx.load(EXPORT).score(contest)
    for index, names in enumerate(
        ["train/a/1.jpg test/a/2.jpg to_predict/3.jpg", "seg_train/a/1.jpg seg_test/a/2.jpg"]
    ):
        with pytest.raises(ValueError, match="look like splits and not like classes"):
            kx.read_images(tree(tmp_path / str(index), names))
    vehicles = tree(tmp_path / "vehicles", "car/old/1.jpg train/steam/2.jpg")
    assert kx.read_images(vehicles).labels == ["car", "train"]


def test_the_column_of_paths_is_known_by_its_suffixes(tmp_path):
    rows = [f"a{i}.jpg,{i + 5},a photo with the number {i},{'xy'[i % 2]}" for i in range(12)]
    (tmp_path / "a.csv").write_text("\n".join(["id,width,caption,breed", *rows]))
    assert listed(tmp_path / "a.csv") == [(f"a{i}.jpg", "xy"[i % 2]) for i in range(12)]
    rows = [f"a{i}.jpg,{i % 2},{1 - i % 2}" for i in range(12)]
    (tmp_path / "a.csv").write_text("\n".join(["filename,cat,dog", *rows]))
    with pytest.raises(ValueError, match="Say which 2 to read"):
        kx.read_images(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "label,id,file_name\nacross,1,across/00.png\ndown,2,{}/down/01.png"),
        ("b.csv", "\ufeffPath;Label\r\nacross\\00.png;across\r\n.\\down\\01.png;down\r\n"),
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


def test_a_folders_faults_are_named_as_files_and_only_once(tmp_path):
    Image.new("1", (10_000, 10_000)).save(tmp_path / "a.png")  # Pillow warns of both.
    photo(9, 9).save(tmp_path / "b.png", exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0")
    result = command("predict", EXPORT, "--input", ".", cwd=tmp_path)
    (message,) = result.stderr.splitlines()
    assert message.startswith("Error: File 1 ('./a.png') has 10,000 by 10,000 pixels")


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
