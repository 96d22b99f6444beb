"""Translation: from one text to another."""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, Unpack, overload

from keras_xformer._progress import shows_progress
from keras_xformer.documents.protecting import Protector
from keras_xformer.documents.translating import DocumentJob
from keras_xformer.generation.options import USUAL_SPARE_TOKENS, SearchArguments, SearchOptions
from keras_xformer.generation.replies import Reply
from keras_xformer.inputs.subwords import is_blank
from keras_xformer.inputs.texts import as_texts, in_aligned_runs
from keras_xformer.lazy_numpy import Floats, Sequences
from keras_xformer.tasks.capitals import with_capitals
from keras_xformer.tasks.languages import LanguageMethods
from keras_xformer.tasks.metrics import TranslationScores, translation_report
from keras_xformer.tasks.pair_facts import checked_references
from keras_xformer.tasks.processor import Progress
from keras_xformer.tasks.searching import PlainArguments, TextSearchMethods, cut_notice
from keras_xformer.tasks.translating import (
    AS_THEY_ARE,
    Manner,
    Results,
    TextsJob,
    Translation,
    manner_of,
)

_log = logging.getLogger(__name__)


class TranslationMethods(LanguageMethods):
    """For a `Translator` and its exports."""

    task = main_method = "translate"
    settings = (
        *TextSearchMethods.settings,
        *("prefix", "source_language", "target_language", "by_sentence", "learned"),
    )
    traits = ("forces_end", "finds_capitals")

    by_sentence: bool | None = None
    learned: Mapping[str, Any] = MappingProxyType({})  # From the pairs of `fit`. See `PairFacts`.
    forces_end: bool | None = None  # Whether a result that is cut gets an end token, if known.
    finds_capitals = False  # Whether its search can do what `with_capitals` asks.

    @overload
    def translate(
        self, texts: Iterable[str], *, num_return_sequences: int, **options: Any
    ) -> list[Any]: ...
    @overload
    def translate(
        self,
        texts: Iterable[str],
        *,
        by_sentence: bool | None = None,
        source_language: str | None = None,
        target_language: str | None = None,
        **options: Unpack[PlainArguments],
    ) -> list[Reply]: ...
    @overload
    def translate(
        self, texts: Iterable[str], *, return_scores: Literal[True], **options: Any
    ) -> list[Translation]: ...
    @overload
    def translate(self, texts: Iterable[str], *, return_scores: bool, **options: Any) -> Any: ...
    @shows_progress("Translating")  # type: ignore[misc]
    def translate(
        self,
        texts: Iterable[str],
        *,
        batch_size: int = 32,
        return_scores: bool = False,
        progress: Progress = None,
        by_sentence: bool | None = None,
        source_language: str | None = None,
        target_language: str | None = None,
        **options: Unpack[SearchArguments],
    ) -> list[Any]:
        """Translate each text, or summarise it if that is the model's job.

        A blank text gives a blank result. What the vocabulary lacks, like an emoji, comes through.

        Args:
            texts: Each, or with `by_sentence` each sentence, has at most `max_length` tokens.
            batch_size: The most sentences searched at once. It does not change the result.
            return_scores: Whether to return a `Translation` in place of each string. Either has a
                `finish_reason`, which is `"length"` if it was cut at its limit.
            progress: Called with the number of texts in each finished batch.
            by_sentence: Whether each text is split into sentences, in place of the model's own.
            source_language: For a model that has language codes, one in place of its own.
            target_language: Likewise.
            **options: Such as `num_beams`. `max_new_tokens` holds for each sentence. By default it
                is twice the source's tokens plus 50, or more if `fit` saw longer targets.
        """
        chosen, texts = self._options(options, target_language), as_texts(texts)
        self._search_sources([], chosen, source_language, batch_size, None)  # Checks the arguments.
        manners = [self._manner(text, by_sentence) for text in texts]
        searched = 0

        def search(sources: list[str]) -> list[Results]:
            nonlocal searched
            own = chosen._replace(first_row=chosen.first_row + searched)
            report = None if searched else _in_shares(progress, len(texts), len(sources))
            searched += len(sources)
            return self._search_sources(sources, own, source_language, batch_size, report)

        count = chosen.num_return_sequences
        job = TextsJob(self._protector, self._language(source_language), count, self.max_length)
        found: list[Any] = job.run(texts, manners, search)
        if progress and texts and not searched:
            progress(len(texts))
        if not return_scores:
            note_cut(sum(any(x.finish_reason == "length" for x in own) for own in found))
            found = [[Reply(x.text, finish_reason=x.finish_reason) for x in own] for own in found]
        return found if count > 1 else [best for (best,) in found]

    @property
    def takes_instructions(self) -> bool:
        """Whether words before a text can steer the model. A translator would translate them."""
        return self._manner("").signs == "restored"

    def _manner(self, text: str, by_sentence: bool | None = None) -> Manner:
        by_sentence = check_by_sentence(self.by_sentence if by_sentence is None else by_sentence)
        in_full = self.learned.get("writes_in_full")
        return manner_of(text, self.tokenizer, self.prefix, by_sentence, in_full)

    @property
    def reads_whole(self) -> bool:
        """Whether it is known to take a text whole, as a summariser does, and not by sentence."""
        return self._manner("").by_sentence is False

    @property
    def _protector(self) -> Protector:
        """It is kept out of Keras's sight."""
        known: Protector | None = vars(self).get("_known_protector")
        if known is None or known.tokenizer is not self.tokenizer:
            known = vars(self)["_known_protector"] = Protector(self.tokenizer)
        return known

    def _language(self, code: str | None) -> str:
        """The one whose rules find the ends of sentences."""
        return (code or self.source_language or "en")[:2].lower()

    def _search_sources(
        self,
        sources: list[str],
        options: SearchOptions,
        language: str | None,
        batch_size: int,
        progress: Progress,
    ) -> list[Results]:
        """Each source as it is."""
        rows = self._encode_sources(sources, language=language)
        found = self._search_texts(rows, options, lambda *both: both, batch_size, progress)
        each = found if options.num_return_sequences > 1 else [[x] for x in found]
        searches = [(row, x[0], x[1]) for row, own in zip(rows, each, strict=True) for x in own]
        targets = [self._content(ids) for _, ids, _ in searches]
        texts = [*map(self.tokenizer.spell, targets)]
        if self.finds_capitals:
            written = [*zip(texts, (row for row, *_ in searches), targets, strict=True)]
            texts = with_capitals(self, written, options.target_language_id, batch_size)
        results = (self._result(text, *x, options) for text, x in zip(texts, searches, strict=True))
        return [list(itertools.islice(results, len(own))) for own in each]

    def _result(
        self, text: str, source: list[int], ids: list[int], score: float, options: SearchOptions
    ) -> Translation:
        tokenizer = self.tokenizer
        result = Translation(
            text, score, "length" if self._is_cut(source, ids, options) else "stop"
        )
        if not tokenizer.frame.is_blank(source):
            result.source_tokens = len(source)
            result.new_tokens = len(self._content(ids)) + any(x in tokenizer.end_ids for x in ids)
        return result

    def _is_cut(self, source: list[int], sequence: list[int], options: SearchOptions) -> bool:
        tokenizer, frame = self.tokenizer, self.tokenizer.frame
        if frame.is_blank(source):
            return False
        end = next((i for i, token in enumerate(sequence, 1) if token in tokenizer.end_ids), None)
        may_be_forced = tokenizer.is_pretrained if self.forces_end is None else self.forces_end
        if end is None or not may_be_forced:
            return end is None
        words = len(source) - len(frame.opening) - len(frame.closing)
        usual = max(2 * words + self._spare_tokens, options.min_new_tokens + 1)
        return bool(end >= min(options.max_new_tokens or usual, self.max_length))

    @property
    def _spare_tokens(self) -> int:
        return int(self.learned.get("spare_tokens", USUAL_SPARE_TOKENS))

    @shows_progress("Translating")
    def translate_document(
        self,
        text: str,
        format: str = "text",
        *,
        language: str | None = None,
        batch_size: int = 32,
        progress: Progress = None,
        **options: Any,
    ) -> str:
        """Translate a document sentence by sentence, and keep everything else in it as it is.

        Args:
            text: The whole document.
            format: `"text"`, `"markdown"`, `"html"`, `"srt"`, `"vtt"` or `"po"`.
            language: The document's, such as `"de"`, whose rules find the ends of its sentences.
                By default the `source_language`, or else English.
            batch_size: The most sentences searched at once.
            progress: Called with the number of sentences in each finished batch.
            **options: Those of `translate`, such as `num_beams`.
        """
        for name in options.keys() & {"num_return_sequences", "return_scores"}:
            raise ValueError(
                f"A document has one translation and no score, so `{name}` is no option."
            )
        translate = functools.partial(
            self.translate, batch_size=batch_size, progress=progress, **options | AS_THEY_ARE
        )
        translate([])  # A wrong option is refused even for a blank document.
        job = self.document_job(text, format, language or options.get("source_language"))
        return job.run(translate)

    def document_job(
        self, text: str, format: str = "text", language: str | None = None
    ) -> DocumentJob:
        """`translate_document` in steps, for a caller that batches the sentences itself.

        While the job's `needed()` returns sentences, pass them and their translations to its
        `give`. Then its `result()` returns the document and a list of notices.
        """

        def fits(sentence: str) -> bool:
            return len(self.tokenizer.encode(self.prefix + sentence)) <= room

        # A translation must fit too, and may have more tokens.
        fixed = len(self.tokenizer.encode(self.prefix))
        room = fixed + (self.max_length - fixed) * 2 // 3
        return DocumentJob(text, format, self._language(language), self._protector, fits)

    def translate_ids(
        self, input_ids: Any, **options: Unpack[SearchArguments]
    ) -> tuple[Sequences, Floats]:
        """Search from one batch of token ids, given as lists or as an array.

        Returns `sequences`, `(batch * num_return_sequences, length)` and padded, and their scores.
        """
        return self._search_ids(input_ids, options)

    @shows_progress("Scoring")
    def score(
        self, sources: Iterable[str], references: Iterable[str | Sequence[str]], **options: Any
    ) -> TranslationScores:
        """Translate `sources` with the arguments of `translate`, and compare with `references`.

        A source has one reference or a list of them. Pairs that are blank on a side are left out.

        Returns sacreBLEU's cased corpus `bleu` and `chrf` from 0 to 100, and the mean `rouge1`,
        `rouge2`, `rougeL` and `exact_match` from 0 to 1. Its `signature` says how BLEU split text.
        """
        done = 0

        def examples(texts: list[str], targets: list[Any]) -> Iterator[tuple[str, list[str]]]:
            nonlocal done
            wanted = checked_references(targets)
            outputs = self.translate(texts, return_scores=True, **{"first_row": done, **options})
            done += len(texts)
            rows = zip(texts, outputs, wanted, strict=True)
            return ((output.text, own) for text, output, own in rows if own and not is_blank(text))

        return translation_report(in_aligned_runs(examples, sources=sources, references=references))

    @property
    def _most_new_tokens(self) -> int:
        return self.max_length

    def _encode_sources(
        self, texts: Iterable[str], noun: str = "Text", language: str | None = None
    ) -> list[list[int]]:
        texts = as_texts(texts)
        rows = self._encode(("" if is_blank(text) else self.prefix + text for text in texts), noun)
        if not (language or self.tokenizer.languages):
            return rows
        language_id = self._source_language_id(language)
        return [[language_id, *row[1:]] for row in rows]


def check_by_sentence(value: Any) -> bool | None:
    """It must be True, False or None."""
    if value not in (True, False, None):
        raise TypeError(f"`by_sentence` must be True, False or None, but is {value!r:.40}.")
    return None if value is None else bool(value)


def note_cut(count: int) -> None:
    """A string's `finish_reason` is easily missed."""
    if count:
        _log.warning(cut_notice(count))


def _in_shares(progress: Progress, texts: int, sources: int) -> Progress:
    """Is given counts of sources, and passes on the same share of the texts."""
    done = 0

    def report(count: int) -> None:
        nonlocal done
        earlier, done = done * texts // sources, done + count
        if progress and (finished := done * texts // sources - earlier):
            progress(finished)

    return report
