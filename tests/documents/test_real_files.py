"""What real documents hold, through a model that writes capitals."""

import polib
import pytest
from stand_in_translators import StandIn, shouting

TIMES = "00:00:0{0},000 --> 00:00:0{0},900"


def cases(format, *marked):
    """In each text, angle quotes mark what must be translated."""
    return [(format, text) for text in marked]


@pytest.mark.parametrize(
    ("format", "marked"),
    [
        *cases(
            "text",
            "‹see› src/app.py, ./run.sh, ~/.bashrc ‹and› notes.md ‹with› --utf8 ‹or› --dry-run2.",
            "‹Run› `pip install\nsome-package` ‹now, and see the rest of it›.",
            "‹It is› %b %d ‹for› %(user.name)s.",
        ),
        *cases(
            "markdown",
            "‹It is› $2^n$ ‹big, and costs› \\$5.",
            "‹So›\n$$\nx = a\n+ b\n$$\n‹holds›",
            "‹See› https://a.b/main/__init__.py ‹or› **https://a.b/c_d** ‹now›.",
            "<div>\n<pre>\ncode one\n\ncode two\n</pre>\n</div>\n\n‹after›",
            '<div translate="no">\n\nkeep\n\n<div>a</div>\n\nthis\n\n</div>\n\n‹after›',
            '‹so› <span translate="no">a <span>b</span> c</span> ‹then›',
            "::: warning\n‹be careful›\n:::",
            '!!! note "title"\n    ‹first›\n\n    ‹second›\n\n‹third›',
            "> [!tip]\n> ‹read› [[page]]",
            "‹term›\n: ‹definition›",
            "---\n\ntitle: mine\n---\n‹text›",
            "‹a cat›[^1]\n\n[^1]: ‹ibid›.\n\n    ‹more›\n[^b]: ‹dog›",
            "```\n: code\n$$\n```\n‹text›\n$$\nx\n$$",
        ),
        *cases(
            "html",
            "<p>‹hi› <?php echo $a->b; ?> ‹you› &copy 2020</p>",
            "<p>‹hi› {{ user.name\n | title }} ‹and› {% if a\n and b %}</p>",
            "<ul><li translate=no>keep <p>x<li>‹one›<li>‹two›</ul>",
        ),
        *cases(
            "srt", f"1\n{TIMES.format(1)}\n\n2\n{TIMES.format(2)}\n‹a›.\n\n{TIMES.format(7)}\n‹b›\n"
        ),
    ],
)
def test_only_the_marked_text_is_translated(format, marked):
    parts = marked.replace("›", "‹").split("‹")
    expected = "".join(x.upper() if i % 2 else x for i, x in enumerate(parts))
    assert shouting().translate_document("".join(parts), format) == expected


@pytest.mark.parametrize(
    ("flags", "message", "expected"),
    [
        ("", "on %Y-%m-%d at %H:%M", "ON %Y-%m-%d AT %H:%M"),
        ("", "version 2%s of %n in %(user.name)s", "VERSION 2%s OF %n IN %(user.name)s"),
        ("", "50% off in %PATH%", "50% OFF IN %PATH%"),
        ("#, c-format\n", "got %<PRIu64> and % d in %s: %m", "GOT %<PRIu64> AND % d IN %s: %m"),
        ("", "bell \\a and \\033[1mbold", "BELL \\a AND \\033[1mBOLD"),
        ("", "slash \\\\a", "SLASH \\A"),
    ],
)
def test_a_message_keeps_its_directives(flags, message, expected):
    result = shouting().translate_document(f'{flags}msgid "{message}"\nmsgstr ""\n', "po")
    assert polib.pofile(result)[0].msgstr == expected


def test_a_menu_is_not_one_sentence():
    (model := shouting()).translate_document("<a>Home</a>\n<a>Our plans</a><a>Sign in</a>", "html")
    assert model.seen == [["Home", "Our plans", "Sign in"]]


def test_a_model_cannot_write_a_template_tag_or_an_admonition():
    assert StandIn(lambda text: "{{ a }}").translate_document("cat", "html") == "&#123;&#123; a }}"
    assert StandIn(lambda text: "!!! a").translate_document("cat", "markdown") == "\\!!! a"


def test_unreadable_times_are_named_by_their_line():
    with pytest.raises(ValueError, match="the times on line 6 are unreadable"):
        shouting().translate_document(f"1\n{TIMES.format(1)}\na\n\n2\n1:2 --> x\nb\n", "srt")
