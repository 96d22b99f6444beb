"""The tokens by which Whisper is told what to write."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from keras_xformer.backend import Tensor
from keras_xformer.decoding.rules import SearchRules, Wildcard
from keras_xformer.decoding.timestamps import Timestamps


class ControlTokens(NamedTuple):
    """After its start token, Whisper reads a language and a task, unless it knows only English.

    Attributes:
        languages: The id for each code, such as `"en"`.
        tasks: The same for each task.
        first_timestamp_id: As in `Timestamps`, like the next.
        latest_start: How many ids after it a transcript may begin.
        banned_first_ids: Those that no transcript begins with.
        alignment_heads: A block and a head for each. transformers times single words by them.
    """

    languages: Mapping[str, int]
    tasks: Mapping[str, int]
    first_timestamp_id: int
    latest_start: int
    banned_first_ids: Sequence[int] = ()
    alignment_heads: Sequence[Sequence[int]] = ()

    def prompt(self, language_id: int | Tensor) -> list[int | Tensor]:
        """It never asks for a translation."""
        return [language_id, self.tasks["transcribe"]] if self.languages else []

    def added_to(self, rules: SearchRules, any_language_id: int) -> SearchRules:
        """Where a prompt holds `any_language_id`, the search takes the likeliest language."""
        groups = [[token] for token in self.languages.values()]
        return rules._replace(
            wildcard=Wildcard(any_language_id, groups, least_share=0.0) if groups else None,
            banned_first_ids=self.banned_first_ids,
            timestamps=Timestamps(self.first_timestamp_id, self.latest_start),
        )
