"""Translating a document's text, with everything else in it left as it is."""

# Each format, and the suffixes of its files.
FORMATS = {
    "text": (".txt", ".text"),
    "markdown": (".md", ".markdown", ".mdx"),
    "html": (".html", ".htm", ".xhtml", ".ejs", ".erb", ".hbs", ".jsp", ".php"),
    "srt": (".srt",),
    "vtt": (".vtt",),
    "po": (".po", ".pot"),
}

MAX_DOCUMENT_CHARACTERS = 20_000_000
