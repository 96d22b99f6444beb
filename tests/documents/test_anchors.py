"""Links to translated headings, followed in the page that MkDocs's own parser makes."""

import re
from urllib.parse import unquote

import markdown
import pytest
from stand_in_translators import StandIn

WORDS = {"Getting": "Erste", "started": "Schritte", "Notes": "Hinweise", "Setup": "Install"}


def german():
    return StandIn(lambda text: re.sub(r"\w+", lambda word: WORDS.get(word[0], word[0]), text))


def targets(source):
    """For each link, the number of the heading that a browser goes to."""
    page = markdown.markdown(source, extensions=["toc", "attr_list", "fenced_code"])
    headings = re.findall(r"<h\d.*?</h\d>", page, re.DOTALL)
    return [
        next((i for i, x in enumerate(headings) if f'id="{unquote(fragment)}"' in x), None)
        for fragment in re.findall(r'href="[^"#]*#([^"]*)"', page)
    ]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("# Guide\n\nSee [this](#getting-started).\n\n## Getting started", [1]),
        ("[a](guide.md#getting-started)\n\nGetting *started*!\n---", [0]),
        ('[a][b] <a href="#notes">c</a>\n\n# Notes ##\n\n[b]: #notes', [0, 0]),
        ("[a](#notes_1) [b](#notes)\n\n# Notes\n\n# Other\n\n# Notes", [2, 0]),
        ("[a](#notes-on-pip)\n\n# Notes on `pip`", [0]),
        ("[a](#mine)\n\n# Notes {#mine}", [0]),
        ("[a](#setup) [b](#install) [c][d]\n\n# Setup\n\n# Install\n\n[d]: #install", [0, 1, 1]),
    ],
)
def test_a_link_leads_to_its_translated_heading(source, expected):
    result = german().translate_document(source, "markdown")
    assert result != source
    assert targets(result) == targets(source) == expected


def test_the_addresses_that_github_makes_are_kept_too():
    source = "[a](#notes-1) [b](#-notes--t%C3%BCr)\n\n# Notes\n# Notes\n# 🚀 Notes & Tür"
    assert german().translate_document(source, "markdown").splitlines()[2:] == [
        "# Hinweise",
        '# <a id="notes-1"></a>Hinweise',
        '# <a id="-notes--tür"></a>🚀 Hinweise & Tür',
    ]


@pytest.mark.parametrize(
    "links",
    ["", "[a](#guide)", "`[a](#notes)`", "[a](http://b/#notes)", '[a](#notes)<i id="notes">'],
)
def test_no_anchor_is_added_without_need(links):
    result = german().translate_document(f"{links}\n\n# Guide\n# Notes", "markdown")
    assert result == f"{links}\n\n# Guide\n# Hinweise"
