"""The language codes of translators that have them, such as NLLB."""

from collections.abc import Mapping
from typing import Any, cast

from keras_xformer.generation.options import SearchOptions
from keras_xformer.inputs.tokenizer import CheckpointTokenizer
from keras_xformer.tasks.searching import TextSearchMethods


class LanguageMethods(TextSearchMethods):
    """A source opens with its language's token, and so does a translation."""

    _source_language: str | None = None
    _target_language: str | None = None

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
