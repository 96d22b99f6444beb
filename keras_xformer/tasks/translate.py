"""Translation: from one text to another."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Unpack, cast, overload

from keras_xformer.data.pairs import stream_pairs, stream_parallel
from keras_xformer.documents import FORMATS
from keras_xformer.lazy_numpy import Floats, Sequences
from keras_xformer.tasks.methods import Progress
from keras_xformer.tasks.search_options import SearchArguments, SearchOptions
from keras_xformer.tasks.searching import SEVERAL_RESULTS, PlainArguments, SearchMethods, SearchSpec
from keras_xformer.tasks.spec import Data, Flag, Result, describe_examples
from keras_xformer.text.inputs import as_texts, in_aligned_runs
from keras_xformer.text.metrics import TranslationScores, translation_report
from keras_xformer.text.subwords import is_blank
from keras_xformer.text.tokenizer import CheckpointTokenizer

if TYPE_CHECKING:
    from keras_xformer.documents.translating import DocumentJob

_LOST_SENTENCES = (
    "A text of several sentences came back far shorter. Most translators take one sentence at a "
    "time, so use translate_document, or the command translate."
)


class Translation(NamedTuple):
    """A translation and its score: its log-probability divided by the length penalty."""

    text: str
    score: float


class TranslationMethods(SearchMethods):
    """For a `Translator` and its exports."""

    task = main_method = "translate"
    settings = (*SearchMethods.settings, "prefix", "source_language", "target_language")

    _source_language: str | None = None
    _target_language: str | None = None

    @overload
    def translate(
        self, texts: Iterable[str], *, num_return_sequences: int, **options: Any
    ) -> list[Any]: ...
    @overload
    def translate(
        self,
        texts: Iterable[str],
        *,
        source_language: str | None = None,
        target_language: str | None = None,
        **options: Unpack[PlainArguments],
    ) -> list[str]: ...
    @overload
    def translate(
        self, texts: Iterable[str], *, return_scores: Literal[True], **options: Any
    ) -> list[Translation]: ...
    @overload
    def translate(self, texts: Iterable[str], *, return_scores: bool, **options: Any) -> Any: ...
    def translate(  # type: ignore[misc]
        self,
        texts: Iterable[str],
        *,
        batch_size: int = 32,
        return_scores: bool = False,
        progress: Progress = None,
        source_language: str | None = None,
        target_language: str | None = None,
        **options: Unpack[SearchArguments],
    ) -> list[Any]:
        """Translate each text. A blank text gives a blank translation.

        Args:
            texts: Sentences of at most `max_length` tokens.
            batch_size: The most sentences searched at once. It does not change the result.
            return_scores: Whether to return a `Translation` in place of each string.
            progress: Called with the number of texts in each finished batch.
            source_language: For a model that has language codes, one in place of its own.
            target_language: Likewise.
            **options: Such as `num_beams`. `max_new_tokens` is by default twice the source's
                tokens plus 50, and never more than `max_length`.
        """

        def result(ids: list[int], score: float) -> Translation | str:
            text = self.tokenizer.decode(self._content(ids))
            return Translation(text, score) if return_scores else text

        chosen, texts = self._options(options, target_language), as_texts(texts)
        rows = self._encode_sources(texts, language=source_language)
        results = self._search_texts(rows, chosen, result, batch_size, progress)
        self._note_lost_sentences(texts, results)
        return results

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
            self.translate, batch_size=batch_size, progress=progress, **options
        )
        translate([])  # A wrong option is refused even for a blank document.
        job = self._document_job(text, format, language or options.get("source_language"))
        return job.run(translate)

    def _document_job(self, text: str, format: str, language: str | None) -> "DocumentJob":
        from keras_xformer.documents.translating import DocumentJob

        def fits(sentence: str) -> bool:
            return len(self.tokenizer.encode(self.prefix + sentence)) <= room

        # A translation must fit too, and may have more tokens.
        fixed = len(self.tokenizer.encode(self.prefix))
        room = fixed + (self.max_length - fixed) * 2 // 3
        code = (language or self.source_language or "en")[:2].lower()
        return DocumentJob(text, format, code, self.tokenizer, fits)

    def _note_lost_sentences(self, texts: list[str], results: list[Any]) -> None:
        if _LOST_SENTENCES in vars(self).get("_said", ()):
            return
        from keras_xformer.documents.sentences import is_far_shorter

        for text, result in zip(texts, results, strict=True):
            best = result[0] if isinstance(result, list) else result
            if is_far_shorter(text, best if isinstance(best, str) else best.text):
                self._say_once(_LOST_SENTENCES)
                return

    def translate_ids(
        self, input_ids: Any, **options: Unpack[SearchArguments]
    ) -> tuple[Sequences, Floats]:
        """Search from one batch of token ids, given as lists or as an array.

        Returns `sequences`, `(batch * num_return_sequences, length)` and padded, and their scores.
        """
        return self._search_ids(input_ids, options)

    def score(
        self, sources: Iterable[str], references: Iterable[str], **options: Any
    ) -> TranslationScores:
        """Translate `sources` with the arguments of `translate`, and compare with `references`.

        Returns sacreBLEU's cased corpus `bleu` and `chrf`, from 0 to 100, in a dictionary whose
        `signature` says how BLEU split the text. Pairs that are blank on a side are left out.
        """
        done = 0

        def pairs(texts: list[str], targets: list[str]) -> Iterator[tuple[str, str]]:
            nonlocal done
            outputs = self.translate(texts, **{"first_row": done, **options})
            done += len(texts)
            rows = zip(texts, outputs, as_texts(targets), strict=True)
            return (
                (output, target) for text, output, target in rows if text.strip() and target.strip()
            )

        return translation_report(in_aligned_runs(pairs, sources=sources, references=references))

    @property
    def source_language(self) -> str | None:
        """For a model that has language codes, such as NLLB: the one that opens each source."""
        return self._source_language

    @source_language.setter
    def source_language(self, code: str | None) -> None:
        if code is not None:
            token_id = self._language_id(code)
            cast(CheckpointTokenizer, self.tokenizer).open_with(token_id)
        self._source_language = code

    @property
    def target_language(self) -> str | None:
        """And the one that each translation begins with."""
        return self._target_language

    @target_language.setter
    def target_language(self, code: str | None) -> None:
        if code is not None:
            self._language_id(code)
        self._target_language = code

    def _language_id(self, code: str) -> int:
        if not (codes := self.tokenizer.languages):
            raise ValueError("This model has no language codes. Its `prefix` may name a language.")
        if code not in codes:
            alike = [x for x in codes if x.lower().startswith(str(code).lower()[:2])] or list(codes)
            raise ValueError(
                f"{code!r:.40} is not one of the model's {len(codes)} language codes, which are "
                f"like {', '.join(alike[:5])}."
            )
        return codes[code]

    def _source_language_id(self, code: str | None = None) -> int:
        if (code := code or self.source_language) is None:
            raise ValueError("Say which language the texts are in, with `source_language`.")
        return self._language_id(code)

    def _target_language_id(self, code: str | None = None) -> int:
        if (code := code or self.target_language) is None:
            raise ValueError("Say which language to translate into, with `target_language`.")
        return self._language_id(code)

    def _options(self, arguments: Mapping[str, Any], language: str | None = None) -> SearchOptions:
        options = super()._options(arguments)
        if not (language or self.tokenizer.languages):
            return options
        return options.updated(target_language_id=self._target_language_id(language))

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


class Spec(SearchSpec):
    """Learn to translate, from sentence pairs: two files, or one such as TSV, JSON or TMX."""

    methods = TranslationMethods
    model_class = "translator.Translator"
    shape = "encoder-decoder"
    flags = (
        Flag("source", Path, "files", "In place of --data: a sentence on each line."),
        Flag("target", Path, "files", "Their translations, line by line."),
        Flag(
            "prefix",
            str,
            "model",
            "Goes before each source, like T5's 'translate English to German: '.",
        ),
        Flag("source_language", str, "model", "For NLLB or M2M-100: a code, like eng_Latn or en."),
        Flag("target_language", str, "model", "That of the translations."),
        SEVERAL_RESULTS,
    )
    reader = stream_pairs
    epochs = 10
    vocabulary_size = 5000
    model_defaults: ClassVar = {"search_options": {"num_beams": 4}}
    score_options = SearchSpec.predict_options
    predict_options = score_options | {"source_language", "target_language"}
    tokenizer_needs = "decoding"
    document_formats = tuple(FORMATS)

    def read_files(self, encoding: str | None, **files: Path) -> Data:
        return stream_parallel(files["source"], files["target"], encoding)

    def validation_options(self, data: Data) -> dict[str, Any]:
        return {"num_beams": 1, "do_sample": False, "batch_size": 128}

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[Result]:
        return self.as_lines(model.translate(lines, return_scores=True, **options))

    def count_scored(self, data: Data) -> int:
        return sum(1 for _ in data[0])

    def describe(self, data: Data) -> str:
        return describe_examples("pairs", zip(*data, strict=True))
