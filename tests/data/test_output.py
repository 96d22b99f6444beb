"""The rule for outputs: whole or not at all, modes kept, no other file lost, pipes passed on."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import SMALL, TESTS, export_and_load, small_translator, tokenizer

import keras_xformer as kx
from keras_xformer.data.output import check_output, staged
from keras_xformer.runtime.files import replaced_files


def write(path, text="new", **options):
    with staged(path, **options) as temporary:
        temporary.write_text(text)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def texts_in(folder):
    return {str(x.relative_to(folder)): x.read_text() for x in folder.rglob("*") if x.is_file()}


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    write(tmp_path / "a", "old")
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "a") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("kept", [0o600, 0o664, 0o750])
def test_a_file_keeps_its_mode_and_gives_it_to_a_new_companion(tmp_path, kept):
    (path := tmp_path / "a").write_text("old")
    path.chmod(kept)
    os.utime(path, (1, 1))
    (tmp_path / "link").symlink_to("a")
    with staged(tmp_path / "link") as temporary:
        temporary.write_text("new")
        Path(f"{temporary}.data").write_text("weights")
    assert (tmp_path / "link").is_symlink() and path.read_text() == "new"
    assert mode(path) == mode(tmp_path / "a.data") == kept
    assert path.stat().st_mtime > 1


def test_each_way_to_save_keeps_the_mode(tmp_path):
    model = kx.load(TESTS / "golden/1/classifier.keras")
    generator = kx.SequenceGenerator(small_translator().network, 1, 2)
    for name, save in {
        "m.keras": model.save,
        "m.weights.h5": model.save_weights,
        "g.keras": generator.save,
        "tokenizer.json": model.tokenizer.save,
    }.items():
        (path := tmp_path / name).write_text("old")
        path.chmod(0o600)
        with path.open() as reader:
            save(path)
            assert reader.read() == "old"  # It was replaced, and not written into.
        assert mode(path) == 0o600 and path.stat().st_size > 1000


def test_a_protected_file_stays(tmp_path, monkeypatch):
    write(tmp_path / "a", "old")
    monkeypatch.setattr(os, "access", lambda *_: False)  # No mode stops root.
    with pytest.raises(PermissionError, match="write-protected"):
        write(tmp_path / "a")


def test_a_companion_replaces_only_that_of_the_earlier_output(tmp_path):
    def write_both(**options):
        with staged(tmp_path / "a", **options) as temporary:
            temporary.write_text("new")
            Path(f"{temporary}.data").write_text("new")

    (data := tmp_path / "a.data").write_text("mine")
    with pytest.raises(FileExistsError, match=r"a\.data would be replaced"):
        write_both()
    assert texts_in(tmp_path) == {"a.data": "mine"}
    write_both(earlier=[data])
    assert texts_in(tmp_path) == {"a": "new", "a.data": "new"}
    write(tmp_path / "a", "small", earlier=[data])
    assert texts_in(tmp_path) == {"a": "small"}


def test_a_folder_that_is_no_saved_model_stays(tmp_path):
    write(tmp_path / "m/notes", "mine")
    for saved_model in (False, True):
        with pytest.raises(FileExistsError):
            check_output(tmp_path / "m", saved_model=saved_model)


def test_exporting_again_keeps_the_users_files_in_a_saved_model(tmp_path):
    folder = shutil.copytree(TESTS / "golden/1/classifier", tmp_path / "m")
    mine = "README.md assets.extra/tf_serving_warmup_requests variables/notes assets/mine.txt a/b/c"
    for name in mine.split():
        write(folder / name, name)
    (folder / "empty").mkdir()
    (folder / "link").symlink_to("nowhere")
    (stale := folder / "variables/variables.data-00001-of-00002").touch()
    modes = {".": 0o700, "a": 0o750, "README.md": 0o400, "saved_model.pb": 0o600}
    for name, kept in modes.items():
        (folder / name).chmod(kept)
    model = kx.Classifier(tokenizer(), ["x", "y"], **SMALL)
    assert export_and_load(model, folder, include_tokenizer=False).labels == ["x", "y"]
    assert [(folder / name).read_text() for name in mine.split()] == mine.split()
    assert (folder / "empty").is_dir() and (folder / "link").is_symlink() and not stale.exists()
    assert {name: mode(folder / name) for name in modes} == modes
    assert [*tmp_path.iterdir()] == [folder]


def test_a_users_file_with_the_name_of_one_of_ours_stops_the_export(tmp_path):
    folder, name = tmp_path / "m", "assets.extra/tokenizer.json"
    write(folder / "saved_model.pb", "another program's")
    write(folder / name, "mine")
    before = texts_in(tmp_path)
    with (
        pytest.raises(FileExistsError, match=r"tokenizer\.json would be replaced"),
        staged(folder, saved_model=True, earlier=replaced_files(folder)) as temporary,
    ):
        write(temporary / "saved_model.pb")
        write(temporary / name)
    assert texts_in(tmp_path) == before


def test_an_open_file_is_appended_to_under_any_name(tmp_path):
    (log := tmp_path / "log").write_text("old ")
    with log.open("a") as file:
        (tmp_path / "link").symlink_to(f"/dev/fd/{file.fileno()}")
        for path in (f"/dev/fd/{file.fileno()}", tmp_path / "link"):
            check_output(path)
            write(path, "new ")
    assert log.read_text() == "old new new "


def test_a_named_pipe_and_a_device_are_written_through(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    check_output(pipe)  # It would wait here if it opened the pipe.
    with ThreadPoolExecutor(1) as reader:
        heard = reader.submit(pipe.read_text)
        write(pipe, "new" * 50_000)
    assert heard.result() == "new" * 50_000 and pipe.is_fifo()
    main, terminal = os.openpty()
    write(os.ttyname(terminal))
    assert os.read(main, 9) == b"new"
    with pytest.raises(OSError, match="several files"), staged(pipe) as temporary:
        Path(f"{temporary}.data").touch()


@pytest.mark.parametrize("path", ["/dev/fd/987", "/proc/self/mine"])
def test_a_place_that_takes_no_file_is_refused_at_once(path):
    with pytest.raises(OSError, match=f"Cannot write {path}"):
        check_output(path)
