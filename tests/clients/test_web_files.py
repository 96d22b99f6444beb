"""The files that the JavaScript package must share with the rest of the repository."""

import json

import pytest
from support import ROOT

import keras_xformer as kx

WEB = ROOT / "export/web"


@pytest.mark.parametrize(
    ("copy", "source"),
    [
        ("page/view.js", "keras_xformer/serving/view.js"),
        ("page/page.css", "keras_xformer/serving/page.css"),
        ("LICENSE", "LICENSE"),
    ],
)
def test_a_copy_is_its_source(copy, source):
    """Neither a wheel nor an npm package can hold a link to the other's folder."""
    is_same = (WEB / copy).read_bytes() == (ROOT / source).read_bytes()
    assert is_same, f"Run: cp {source} export/web/{copy}"


def test_the_lock_file_has_our_version_and_names_no_registry():
    lock = json.loads((WEB / "package-lock.json").read_text())
    assert lock["version"] == json.loads((WEB / "package.json").read_text())["version"]
    assert lock["version"] == kx.__version__
    assert [name for name, entry in lock["packages"].items() if "resolved" in entry] == []
