"""The Python snippets of each page run, in order, and its links lead somewhere."""

import re
import shutil

import pytest
from support import ROOT

STAND_INS = {
    "google-t5/t5-small": "t5",
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
}

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    monkeypatch.chdir(tmp_path)
    for name, family in STAND_INS.items():
        if f'("{name}"' in text:  # A folder of that name goes before the Hub.
            from checkpoints import checkpoint

            shutil.copytree(checkpoint(family)[0], name)
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {"__name__": "snippets"})
