"""The files that the JavaScript package must share with the rest of the repository."""

import json
import tomllib

import pytest
from support import ROOT

import keras_xformer as kx
from keras_xformer import _pages

WEB = ROOT / "export/web"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_license_is_the_repositorys():
    """An npm package cannot hold a link to a file outside its folder."""
    assert (WEB / "LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()


@pytest.mark.parametrize("project", [".", "light"])
def test_a_wheel_gets_the_files_that_the_pages_share(project):
    settings = tomllib.loads((ROOT / project / "pyproject.toml").read_text())
    included = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    sources = {target: (ROOT / project / source).resolve() for source, target in included.items()}
    source = sources[_pages._IN_WHEEL.relative_to(_pages._PACKAGE.parent).as_posix()]
    assert contents(source) == contents(_pages.SHARED_FOLDER) != {}


def test_the_lock_file_has_our_version_and_names_no_registry():
    lock = json.loads((WEB / "package-lock.json").read_text())
    assert lock["version"] == json.loads((WEB / "package.json").read_text())["version"]
    assert lock["version"] == kx.__version__
    assert [name for name, entry in lock["packages"].items() if "resolved" in entry] == []
