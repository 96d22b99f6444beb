"""Translation: from one text to another."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Unpack, overload

from keras_xformer.data.pairs import stream_pairs, stream_parallel
from keras_xformer.lazy_numpy import Floats, Sequences
from keras_xformer.tasks.methods import Progress
from keras_xformer.tasks.search_options import SearchArguments
from keras_xformer.tasks.searching import SEVERAL_RESULTS, PlainArguments, SearchMethods, SearchSpec
from keras_xformer.tasks.spec import Data, Flag, Result, describe_examples
from keras_xformer.text.inputs import as_texts, in_aligned_runs
from keras_xformer.text.metrics import TranslationScores, translation_report
from keras_xformer.text.subwords import is_blank


class Translation(NamedTuple):
    """A translation and its score: its log-probability divided by the length penalty."""

    text: str
    score: float


class TranslationMethods(SearchMethods):
    """For a `Translator` and its exports."""

    task = main_method = "translate"
    settings = (*SearchMethods.settings, "prefix")

    @overload
    def translate(
        self, texts: Iterable[str], *, num_return_sequences: int, **options: Any
    ) -> list[Any]: ...
    @overload
    def translate(self, texts: Iterable[str], **options: Unpack[PlainArguments]) -> list[str]: ...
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
        **options: Unpack[SearchArguments],
    ) -> list[Any]:
        """Translate each text. A blank text gives a blank translation.

        Args:
            texts: Sentences of at most `max_length` tokens.
            batch_size: The most sentences searched at once. It does not change the result.
            return_scores: Whether to return a `Translation` in place of each string.
            progress: Called with the number of texts in each finished batch.
            **options: Such as `num_beams`. `max_new_tokens` is by default twice the source's
                tokens plus 50, and never more than `max_length`.
        """

        def result(ids: list[int], score: float) -> Translation | str:
            text = self.tokenizer.decode(self._content(ids))
            return Translation(text, score) if return_scores else text

        chosen, rows = self._options(options), self._encode_sources(texts)
        return self._search_texts(rows, chosen, result, batch_size, progress)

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
    def _most_new_tokens(self) -> int:
        return self.max_length

    def _encode_sources(self, texts: Iterable[str], noun: str = "Text") -> list[list[int]]:
        texts = as_texts(texts)
        return self._encode(("" if is_blank(text) else self.prefix + text for text in texts), noun)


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
        SEVERAL_RESULTS,
    )
    reader = stream_pairs
    epochs = 10
    vocabulary_size = 5000
    model_defaults: ClassVar = {"search_options": {"num_beams": 4}}
    score_options = SearchSpec.predict_options
    tokenizer_needs = "decoding"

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
