"""From a document to the sentences that a model must translate, and back."""

import importlib
import logging
from collections.abc import Callable, Iterable

from keras_xformer.documents import FORMATS, MAX_DOCUMENT_CHARACTERS
from keras_xformer.documents.phrases import SPANS, Phrase, Written, one_line
from keras_xformer.documents.protecting import Protector
from keras_xformer.documents.sentences import sentences
from keras_xformer.documents.units import Document, Escape, Unit, source_of
from keras_xformer.inputs.texts import as_texts

_log = logging.getLogger(__name__)

_MODULES = {"text": "plain", "srt": "subtitles", "vtt": "subtitles"}  # Or else the format's name.
_BOM = "\ufeff"


class PhraseJob:
    """Call `give` with the translations of `needed` until that is empty. All are then finished."""

    def __init__(self, phrases: Iterable[Phrase], protector: Protector) -> None:
        self._protector = protector
        self._translations: dict[str, str | None] = {}
        self._waiting = self._unfinished(phrases)

    def needed(self) -> list[str]:
        """The texts to translate next. None comes twice."""
        while self._waiting:
            texts = dict.fromkeys(text for phrase in self._waiting for text in phrase.needs())
            if missing := [text for text in texts if text not in self._translations]:
                return missing
            for phrase in self._waiting:
                phrase.finish(self._translations)
            self._waiting = self._unfinished(x for phrase in self._waiting for x in phrase.parts)
        return []

    def give(self, texts: list[str], translations: list[str]) -> None:
        """A text that comes back as it was keeps its source, which a tokenizer would normalise."""
        tokenizer = self._protector.tokenizer
        spelled = map(tokenizer.decode, tokenizer.encode_batch(texts))
        for text, normal, translation in zip(texts, spelled, translations, strict=True):
            is_same = one_line(translation) in (text, one_line(normal))
            self._translations[text] = None if is_same else translation

    def _unfinished(self, phrases: Iterable[Phrase | Unit]) -> list[Phrase]:
        """Those that need the model. One that it could not read is taken apart at once."""
        found = []
        for phrase in phrases:
            if isinstance(phrase, Phrase) and phrase.output is None:
                names = "".join(unit.text for unit in phrase.units if unit.kind in SPANS)
                if self._protector.can_spell(names):
                    found.append(phrase)
                else:
                    phrase.take_apart()
                    found += self._unfinished(phrase.parts)
        return found


class DocumentJob(PhraseJob):
    """The job for all of a document's sentences. It ends with `result`.

    Args:
        text: The document.
        format: One of `FORMATS`.
        language: The code of its language, for finding its sentences.
        protector: For the model's vocabulary.
        fits: Whether the model takes a text.
    """

    def __init__(
        self,
        text: str,
        format: str,
        language: str,
        protector: Protector,
        fits: Callable[[str], bool],
    ) -> None:
        self._bom = _BOM if _checked(text, format).startswith(_BOM) else ""
        module = importlib.import_module(f"{__package__}.{_MODULES.get(format, format)}")
        self._document: Document = getattr(module, f"read_{format}")(text.removeprefix(_BOM))
        self._sentences = [
            [*map(Phrase, sentences(protector.protect(passage), language, fits))]
            for passage in self._document.passages
        ]
        super().__init__((x for row in self._sentences for x in row), protector)
        self._sources: dict[int, str] = {}  # Of each passage whose translation is accepted.
        self._retried = False

    def needed(self) -> list[str]:
        while not (texts := super().needed()) and len(self._sources) < len(self._sentences):
            self._waiting = self._write_passages()
        return texts

    def run(self, translate: Callable[[list[str]], list[str]]) -> str:
        """All steps. It logs the notices."""
        while texts := self.needed():
            self.give(texts, translate(texts))
        text, notices = self.result()
        for notice in notices:
            _log.warning(notice)
        return text

    def result(self) -> tuple[str, list[str]]:
        """The translated document, and counts of what may read badly."""
        empty = [
            text for text, x in self._translations.items() if x is not None and not one_line(x)
        ]
        if empty and len(empty) == len(self._translations):
            raise ValueError(
                f"The model wrote nothing for any text, such as {empty[0]!r:.60}. "
                "Train it longer, or set `min_new_tokens` to 1."
            )
        counts = {
            "Sentences translated in parts, to keep their tags, placeholders or lines": sum(
                bool(phrase.parts) for row in self._sentences for phrase in row
            ),
            "Words that the model could not translate, and that were copied": sum(
                " " not in text for text in empty
            ),
        }
        notices = [f"{what}: {count:,}." for what, count in counts.items() if count]
        sources = [source for _, source in sorted(self._sources.items())]
        return self._bom + self._document.assemble(sources), notices

    def _write_passages(self) -> list[Phrase]:
        """The phrases to translate next, for each passage whose markup its translation changed."""
        again: list[Phrase] = []
        for index, passage in enumerate(self._document.passages):
            if index in self._sources:
                continue
            original = source_of(passage.units)
            source = written(self._sentences[index], passage.escape)
            if source == original or passage.accepts(source):
                self._sources[index] = source
            elif self._retried:
                raise ValueError(
                    f"The translation of {original!r:.100} would change its markup. "
                    "Put spaces around its emphasis, or use tags such as <b>."
                )
            else:
                again += self._sentences[index]
        self._retried = True
        for phrase in again:
            phrase.keep_all_but_words()
        return self._unfinished(x for phrase in again for x in phrase.parts)


def _checked(text: str, format: str) -> str:
    if format not in FORMATS:
        raise ValueError(f"`format` must be one of {', '.join(FORMATS)}, not {format!r:.40}.")
    if not isinstance(text, str):
        raise TypeError(f"A document must be one string, but is {text!r:.60}.")
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise ValueError(f"A document may have {MAX_DOCUMENT_CHARACTERS:,} characters. Split it.")
    if "\0" in text:
        raise ValueError("The document holds a NUL character, so it is damaged or not text.")
    return as_texts([text])[0]


def written(phrases: list[Phrase], escape: Escape = lambda text, before, after: text) -> str:
    """The source of finished phrases."""
    pieces = [x for phrase in phrases for x in phrase.flattened() if x]
    sources = ["", *(x if isinstance(x, Written) else x.source for x in pieces), ""]
    for index, piece in enumerate(pieces, 1):
        if isinstance(piece, Written):
            sources[index] = escape(piece, sources[index - 1], sources[index + 1])
    return "".join(sources)
