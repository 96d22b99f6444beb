"""PO files: placeholders, key marks, plurals and the fuzzy flag."""

import shutil
import subprocess

import polib
import pytest
from stand_in_translators import StandIn, careless, shouting


def translated(model, *messages, flags=""):
    source = "".join(f'{flags}msgid "{message}"\nmsgstr ""\n\n' for message in messages)
    return [entry.msgstr for entry in polib.pofile(model.translate_document(source, "po"))]


@pytest.mark.parametrize(
    "placeholder",
    r"""
    %name% %first%%last% %%name%% %title %1 %L2 %1!s! %n %1$s %(user.name)s %<n>s %[1]d %{a} %@
    %Y-%m-%d %dpx 50% $1 $12 $name $NAME$ ${a} $(a) $t(key) {0} {{a}} :name @name !name @NAME@
    #name# ###NAME### __name__ *|NAME|* [name] [_1] [[page]] <0/> <file> _id max_length &amp;
    """.split(),
)
def test_every_style_of_placeholder_is_kept(placeholder):
    model = careless()
    result = translated(model, f"Hello {placeholder}, welcome to {placeholder}.")
    assert result == [f"HELLO {placeholder}, WELCOME TO {placeholder}."]
    assert model.seen == [["Hello X1, welcome to X2."]]


@pytest.mark.parametrize(
    ("flags", "message", "expected"),
    [
        ("", "version 2%s of %n in %PATH%", "VERSION 2%s OF %n IN %PATH%"),
        ("", "%sread this%s or `%s' and `%s'", "%sREAD THIS%s OR `%s' AND `%s'"),
        ("#, c-format\n", "got %<PRIu64> and % d in %s: %m", "GOT %<PRIu64> AND % d IN %s: %m"),
        ("#, c-format\n", "%ld%% of 100%%", "%ld%% OF 100%%"),
        ("#, scheme-format\n", "got ~a of ~2d", "GOT ~a OF ~2d"),
        ("", r"bell \a and \033[1mbold", r"BELL \a AND \033[1mBOLD"),
        ("", r"slash \\a", r"SLASH \A"),
        ("", r"the T\303\274r", "THE TüR"),
        ("", "see <0>the page</0> or <code>a b</code>", "SEE <0>THE PAGE</0> OR <code>a b</code>"),
        (
            "",
            "{n, plural, one {# file of {who}} other {# files}} left",
            "{n, plural, one {# FILE OF {who}} other {# FILES}} LEFT",
        ),
    ],
)
def test_a_message_keeps_its_syntax(flags, message, expected):
    model = StandIn(lambda text: text.upper().replace("Ü", "ü"))
    assert translated(model, message, flags=flags) == [expected]


def test_a_percent_sign_is_doubled_only_in_a_format():
    model = StandIn(lambda text: "X1 5 %")
    assert translated(model, "%s a", "%city% a", "$1 a") == ["%s 5 %%", "%city% 5 %", "$1 5 %"]


@pytest.mark.parametrize(
    ("message", "read", "written", "expected"),
    [
        ("E&xit the program", "Exit the program", "Programm beenden", "&Programm beenden"),
        ("Clos_e window", "Close window", "Fenster zu", "F_enster zu"),
        ("Pre_ferences", "Preferences", "Optionen für mich", "Optionen _für mich"),
        ("Select a_ll", "Select all", "Alles", "A_lles"),
        ("Zoom _in", "Zoom in", "Hinein", "H_inein"),
        ("~Save", "Save", "Sichern", "~Sichern"),
        ("&Send %s", "Send X1", "X1 absenden", "%s ab&senden"),
        ("&Open\\tCtrl+O", "Open", "Laden", "&Laden\tCtrl+O"),
        ("&Cat...", "Cat...", "猫...", "猫(&C)..."),
        ("&Cut or copy", "Cut or copy", "Weg & her", "&Weg && her"),
        ("Search && replace", "Search X1 replace", "Suchen X1 ersetzen", "Suchen && ersetzen"),
        ("Find && &go", "Find X1 go", "Suchen X1 gehen", "Suchen && &gehen"),
        ("R&D costs", "R&D costs", "F&E-Kosten", "F&E-Kosten"),
        ("Set max_length", "Set X1", "Setze X1", "Setze max_length"),
        ("cannot read pg_lsn", "cannot read X1", "X1 fehlt", "pg_lsn fehlt"),
        ("Bad user_id", "Bad X1", "Falsche X1", "Falsche user_id"),
        ("See http://a.b/?c&d", "See X1", "Siehe X1", "Siehe http://a.b/?c&d"),
    ],
)
def test_a_key_mark_leaves_its_word_and_comes_back_once(message, read, written, expected):
    assert translated(StandIn({read: written}.__getitem__), message) == [expected]


def test_the_files_other_messages_tell_a_key_mark_from_a_name():
    result = translated(careless(), "Open fol_der", "No folder", "Open file_name")
    assert result == ["OPEN FOL_DER", "NO FOLDER", "OPEN file_name"]


ENTRIES = """msgid ""
msgstr ""
"Content-Type: text/plain; charset=UTF-8\\n"
"Plural-Forms: nplurals=3; plural=n==0 ? 0 : n==1 ? 1 : 2;\\n"

#, c-format
#~ msgid "old %s"
#~ msgstr "alt %s"

#: a.py:1
{fuzzy}#| msgid "a cat"
msgctxt "pet"
msgid "cat"
msgstr "{cat}"

msgid "dog"
msgstr "Hund"

#,{flag} c-format
msgid "%d day"
msgid_plural "%d days"
msgstr[0] "{days}"
msgstr[1] "{day}"
msgstr[2] "{days}"

#, fuzzy
msgid "bird"
msgstr "{bird}"

msgid "OK"
msgstr ""
"""


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_each_new_translation_is_marked_fuzzy(line_end):
    source = ENTRIES.format(fuzzy="", flag="", cat="", day="", days="", bird="")
    expected = ENTRIES.format(
        fuzzy="#, fuzzy\n", flag=" fuzzy,", cat="CAT", day="%d DAY", days="%d DAYS", bird="BIRD"
    )
    result = shouting().translate_document(source.replace("\n", line_end), "po")
    assert result == expected.replace("\n", line_end)
    if shutil.which("msgfmt"):
        check = ["msgfmt", "--use-fuzzy", "--check-format", "--statistics", "-o", "-", "-"]
        report = subprocess.run(check, input=result.encode(), capture_output=True, check=True)
        assert b"3 fuzzy" in report.stderr
