"""What real documents hold, through a model that writes capitals."""

import pytest
from stand_in_translators import StandIn, careless, shouting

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
            "‹Copy› .env, (.gitignore), *.py ‹and› .github/workflows ‹to› os.path ‹or› Node.js.",
            "‹Ask› @anna-b ‹or› @org/team ‹about› #12 :tada: ‹and press› Ctrl+Alt+Del.",
            "‹It takes› 5 m² ‹of› CO₂, 2^32 ‹bytes and› $x^2$ ‹or› \\frac{a}{b} ‹of the house›¹.",
            "‹Dear› <%= user.name %>, %city% ‹is› ${place}. <% if late %>‹Sorry›<% end %>",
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
            "‹Copy the file› .env ‹before you start›.\n\n‹Add it to your› .gitignore ‹file›.",
            "".join(f"{'  ' * depth}- ‹item›\n" for depth in range(100)) + "\n‹after›",
            "<div>‹hi›\n<script>\nlet a\n\nlet b\n</script>\n</div>\n\n‹after›",
            "<div>‹hi› <img\n\n‹after›\n\n- <div\n  >‹inside›</div>",
            "<div>\n<Button a={1} />\n‹inside›\n</div>\n\n‹text›\n    <Icon />\n‹more›",
            "<!--\n::: note\nold text\n-->\n‹new text›",
            "> " * 60 + "‹quoted›",
            "> <div>\n> ‹the house is›\n> ‹old›\n> </div>",
            "‹So› \\(a_1 + b_1\\) ‹holds›",
            "‹So›\n\\[\na = b\n+ c\n\\]\n\\begin{align}\nx\n- y\n\\end{align}",
            "‹It has› 2<sup>32</sup> ‹of› H~2~O ‹in the house›[^a]. ‹So›.[^b] ‹Then›",
            '=== "A tab"\n\n    ‹one›\n\n    !!!note\n        ‹two›\n\n===+ "b"\n    ‹c›',
            '/// note | title\n‹text›\n///\n\n--8<-- "file name"\n\n[TOC]',
            "‹The› Html ‹standard›\n\n*[Html]: Hyper text markup",
            "‹Thanks›, @anna :smile: ‹and› :white_check_mark::+1: ‹for› #12",
            "‹Press› ++ctrl+del++ ‹to› ==‹stop it›== ‹and› [‹read›][pkg.name] [@smith, p. 3]",
            "## ‹Title› { #mine .big }\n\n[‹Open›](a.md){ .md-button } ‹now›\n{: .note }",
            "{% highlight ruby %}\ndef cat\n\nend\n{% endhighlight %}\n\n‹text›",
            "{{< note >}}\n‹text› <%= a * b * c %>\n{{< /note >}}",
            "| ‹a› |\n|---|\n{% for x in y %}\n| ‹b› {{ x }} |\n{% endfor %}",
            "import a from 'a';\nimport {\n  b\n} from 'b'\n\n‹import the data from there›",
            "export const f = () => {\n  const a = 1;\n\n  return the;\n};\n\n‹export the file›",
            "<Tabs on={(x) => set(x)}>\n  <Tab\n    label='mine'\n  >\n    ‹an› **‹apple›**\n\n"
            "    ```\n    code\n    ```\n  </Tab>\n</Tabs>\n\n    code\n\n‹after›",
            "‹Click› <Link on={() => go()}>‹here›</Link> ‹or› <Icon a={1} /> {/* a *b* c */}",
            "{items.map((x) => (\n  <li>the {x}</li>\n))}\n\n<CodeBlock>\nthe code\n</CodeBlock>",
            "- ‹item›\n  ```\n  <Tabs>\n  ```\n\n      code\n\n```\n</Tabs>\n```",
            '<div class="grid" markdown>\n- [‹one›](two.md)\n</div>',
        ),
        *cases(
            "html",
            "<p>‹hi› <?php echo $a->b; ?> ‹you› &copy 2020</p>",
            "<p>‹hi› {{ user.name\n | title }} ‹and› {% if a\n and b %}</p>",
            "<ul><li translate=no>keep <p>x<li>‹one›<li>‹two›</ul>",
            "2<sup>32</sup> ‹files for› 1.5×10<sup>-6</sup> ‹or› 2<sup>2<sup>n</sup></sup>.",
            "‹Low›-CO<sub>2</sub>-‹free› Ca(OH)<sub>2</sub>, <sup>14</sup>C ‹and› V<sub>max</sub>",
            "‹So› <i>x</i><sup>2</sup>+<i>y</i><sup>n</sup> ‹is› (a+b)<sup>2</sup>",
            "‹House›<sup>a</sup> ‹old›.<sup><a href=#n>[2]</a></sup> <sub>‹Photo by me›</sub>",
            "‹So› \\(a < b\\), <math><mi>x</mi></math> ‹and› <span class='math inline'>c</span>",
            "<% if order.late? %>\n<p>‹Your room is› <%= room %> ‹tonight›.</p>\n<% end %>",
            '<p class="<%= f("a>") %>" <% if b > c %>hidden<% end %>>‹hi› <%- name %><%# a note %>',
            "<%@ page %><%-- a %> note --%><c:if test='${a > b}'>‹hi› ${user.name}</c:if>",
            '<a href="<?= url("a") ?>">‹hi›</a><?php if ($a<b): ?>‹you›<?php print("<b>no</b>");',
            "{% if a<b %}‹yes›{% endif %}{# a <b>note</b> #}{% comment %}no{% endcomment %}",
            "{{#each a}}‹one› {{{ b }}}{{/each}} <code>{{</code> ‹and› <code>}}</code>",
            "@model Shop\n@if (a.b(c) > 1)\n{\n<p>‹hi› @Model.Name</p>\n}\nelse\n{ <p>‹no›</p> }",
            "@foreach ($a as $b)\n‹hi› {!! $b !!}\n@endforeach <#if (a > b)>‹yes›</#if>",
            "<a on:click={() => go(a > b)}>‹go›</a>{#if a}‹yes›{:else}‹no›{/if}",
        ),
        *cases(
            "srt",
            f"1\n{TIMES.format(1)}\n‹I saw the old›\\N‹house›\\h‹there›.<br>- ‹Did you›?\n",
            f"1\n{TIMES.format(1)}\n{{\\pos(1,2)}}‹a› {{\\i1}}‹big›{{\\i0}} ‹sign›\n",
            f"1\n{TIMES.format(1)}\n{{\\p1}}m 0 0 l 9 0{{\\p0}}\n‹text›\n",
            f"1\n{TIMES.format(1)}\n\n2\n{TIMES.format(2)}\n‹a›.\n\n{TIMES.format(7)}\n‹b›\n",
        ),
    ],
)
def test_only_the_marked_text_is_translated(format, marked):
    parts = marked.replace("›", "‹").split("‹")
    expected = "".join(x.upper() if i % 2 else x for i, x in enumerate(parts))
    assert careless().translate_document("".join(parts), format) == expected


@pytest.mark.parametrize(
    ("format", "source", "sentences"),
    [
        ("html", "It holds 2<sup>32</sup> files", ["It holds X1 files"]),
        ("html", "The house<sup>1</sup> is old.<sup>2</sup> Go", ["The house X1 is old.", "Go"]),
        ("html", "It is <% if a %>late<% else %>here<% end %>", ["It is", "late", "here"]),
        ("html", "Hi {{ a }}, {% if b %}come{% endif %}", ["Hi X1,", "come"]),
        ("markdown", "# The title {#mine}", ["The title"]),
        ("markdown", "<Note>Read</Note>\n<Note>Go</Note>", ["Read", "Go"]),
        ("text", "Hello{a}world, two {item}s", ["Hello X1 world, two X2s"]),
    ],
)
def test_what_a_model_reads_of_markup(format, source, sentences):
    (model := shouting()).translate_document(source, format)
    assert model.seen == [sentences]


def test_a_dot_name_is_not_glued_to_the_word_before_it():
    table = {"Copy the file X1": "Kopiere die Datei.X1", "Copy the file": "Kopiere die Datei"}
    result = StandIn(table.__getitem__).translate_document("Copy the file .env")
    assert result == "Kopiere die Datei .env"


def test_lists_that_are_too_deep_are_refused():
    with pytest.raises(ValueError, match="Line 101 is nested in more than 100 lists"):
        shouting().translate_document("".join(f"{'  ' * i}- a\n" for i in range(101)), "markdown")


def test_a_menu_is_not_one_sentence():
    (model := shouting()).translate_document("<a>Home</a>\n<a>Our plans</a><a>Sign in</a>", "html")
    assert model.seen == [["Home", "Our plans", "Sign in"]]


def test_a_model_cannot_write_a_template_tag_or_an_admonition():
    assert StandIn(lambda text: "{{ a }}").translate_document("cat", "html") == "&#123;&#123; a }}"
    assert StandIn(lambda text: "!!! a").translate_document("cat", "markdown") == "\\!!! a"


def test_unreadable_times_are_named_by_their_line():
    with pytest.raises(ValueError, match="the times on line 6 are unreadable"):
        shouting().translate_document(f"1\n{TIMES.format(1)}\na\n\n2\n1:2 --> x\nb\n", "srt")
