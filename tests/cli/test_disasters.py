"""Bad model files, huge lines and full disks: one clear line, in 4 GB, and nothing lost."""

import shutil
import subprocess
import sys
import zipfile

import onnx
import pytest
from support import TESTS, after_reading, quick_start

resource = pytest.importorskip("resource")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disasters")
    for suffix in ("keras", "onnx"):
        whole = shutil.copy(TESTS / f"golden/1/translator.{suffix}", folder / f"m.{suffix}")
        (folder / f"cut.{suffix}").write_bytes(whole.read_bytes()[:-2000])
    shutil.copytree(TESTS / "golden/1/classifier", folder / "cut")
    (folder / "cut/saved_model.pb").write_bytes((folder / "cut/saved_model.pb").read_bytes()[:999])
    with zipfile.ZipFile(folder / "foreign.keras", "w") as file:
        file.writestr("word/document.xml", "<a/>")
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[1] x) => (float[1] y) { y = Abs(x) }'
    onnx.save(onnx.parser.parse_model(text), folder / "foreign.onnx")
    newer = onnx.load(folder / "m.onnx")
    for entry in newer.metadata_props:
        entry.value = entry.value.replace('"format_version": 1', '"format_version": 99')
    onnx.save(newer, folder / "newer.onnx")
    (folder / "long").write_text("cat " * 25_000_000)
    (folder / "pairs.tsv").write_text("red cat\trot Katze\nbig dog\tdick Hund")
    return folder


TRAIN = "train translate --num-layers 1 --width 8 --epochs 1 --output m.keras --data"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "room", "message"),
    [
        ("predict cut.keras", None, "cut.keras is damaged"),
        ("predict cut.onnx", None, "Cannot load cut.onnx. It is damaged"),
        ("predict cut", None, "Cannot load cut. It is damaged"),
        ("predict foreign.keras", None, "foreign.keras. It is damaged, or is not a model"),
        ("predict foreign.onnx", None, "not exported by keras_xformer"),
        ("predict newer.onnx", None, "format version 99, but this keras_xformer reads up to"),
        ("predict m.onnx --input m.onnx", None, "m.onnx is damaged or not text"),
        ("predict m.onnx --input long", None, "Line 1 has over 10,000,000 characters"),
        ("predict m.onnx --input pairs.tsv --num-beams 5000", None, "from 1 to 1,024"),
        ("predict m.onnx --input pairs.tsv --batch-size 9999999", None, "up to 1,000,000"),
        (f"{TRAIN} long", None, "long, line 1, has over 20,000,000 characters"),
        (f"{TRAIN} pairs.tsv --width 1000000", None, "20,000,000,000 weights"),
        (f"{TRAIN} pairs.tsv", 100, "Cannot write m.keras: File too large"),
        (f"{TRAIN} pairs.tsv --run-folder /dev/null/run", None, "Cannot write /dev/null/run"),
        ("export m.keras m.onnx", 50_000, "Cannot write m.onnx: File too large"),
    ],
)
def test_one_line_and_no_change(folder, line, room, message):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9, 4 * 10**9))
        if room:  # As good as a full disk.
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    def contents():
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.iterdir()}

    before, command = contents(), [sys.executable, "-m", "keras_xformer", *line.split()]
    options = {"cwd": folder, "env": quick_start(), "preexec_fn": limit}
    result = subprocess.run(command, input="", capture_output=True, text=True, **options)
    assert (result.returncode, result.stdout.strip(), after_reading(result.stderr).count("\n")) == (
        1,
        "",
        1,
    )
    assert message in result.stderr
    assert contents() == before
