"""Keeping links to Markdown's headings alive, though a heading's address is made from its text."""

import html
import re
import unicodedata
from collections.abc import Callable
from urllib.parse import unquote

# A link's fragment, outside code. Its path may be the document's own name.
_LINK = re.compile(
    r"```(?s:.*?)```|`[^`\n]*`|(?:\]\([ \t]*<?|\]:[ \t]*<?|\bhref=[\"']?)"
    r"(?P<path>[^\s#()<>\[\]\"':=]*)#(?P<fragment>[^\s()<>\"']+)"
)
_OWN_ID = re.compile(r"\b(?:id|name)=[\"']?([^\s\"'<>]+)|\{[:/* ]{0,3}#([^\s{}]+)")


def with_anchors(
    sources: list[str], headings: list[int], titles: Callable[[], tuple[list[str], list[str]]]
) -> str:
    """The document, with the old address as an anchor in each changed heading that a link names.

    `headings` are indices of `sources`, and `titles` gives their texts before and after. No new
    address would do, since sites make them by different rules.
    """
    document = "".join(sources)
    fragments = dict.fromkeys(unquote(x["fragment"] or "") for x in _LINK.finditer(document))
    if not (headings and any(fragments)):
        return document
    before, after = map(_addresses, titles())
    own_ids = {first or second for first, second in _OWN_ID.findall(document)}
    sources, renamed = list(sources), {}
    for fragment in filter(None, fragments):
        address = re.sub(r"[^\w-]", "", fragment.lower())
        old, new = ([site.get(address) for site in sites] for sites in (before, after))
        heading = next((index for index in old if index is not None), None)
        is_alive = all(was in (None, now) for was, now in zip(old, new, strict=True))
        if heading is None or is_alive or fragment in own_ids:
            continue
        name = fragment
        if set(new) - {None, heading}:  # Another heading's translation has taken the address.
            while name == fragment or name in own_ids or any(name in site for site in after):
                name += "-original"
            renamed[fragment] = name[len(fragment) :]
        sources[headings[heading]] = f'<a id="{html.escape(name)}"></a>{sources[headings[heading]]}'

    def rename(link: re.Match[str]) -> str:
        return link[0] + (renamed.get(unquote(link["fragment"]), "") if link["path"] == "" else "")

    return _LINK.sub(rename, "".join(sources))


def _addresses(titles: list[str]) -> list[dict[str, int]]:
    """The heading that each address leads to, on GitHub and in MkDocs."""
    plain = (unicodedata.normalize("NFKD", x).encode("ascii", "ignore").decode() for x in titles)
    return [
        _numbered([re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles], "-"),
        _numbered(
            [re.sub(r"[-\s]+", "-", re.sub(r"[^\w\s-]", "", x.lower()).strip()) for x in plain], "_"
        ),
    ]


def _numbered(names: list[str], separator: str) -> dict[str, int]:
    """A name that comes again gets a number."""
    addresses: dict[str, int] = {}
    counts: dict[str, int] = {}
    for index, name in enumerate(names):
        address = name
        while address in addresses:
            counts[name] = counts.get(name, 0) + 1
            address = f"{name}{separator}{counts[name]}"
        addresses[address] = index
    return addresses
