"""The options of the search."""

from numbers import Integral, Real
from typing import Any, NamedTuple, Self, TypedDict

MAX_BEAMS = 1024
USUAL_NEW_TOKENS = 100  # Of a language model.

_RANGES = {
    "num_beams": (1, MAX_BEAMS),
    "num_return_sequences": (1, MAX_BEAMS),
    "max_new_tokens": (1, 1_000_000),
    "min_new_tokens": (0, 1_000_000),
    "length_penalty": (-10, 10),
    "length_penalty_offset": (0, 1000),
    "do_sample": (0, 1),
    "temperature": (0.001, 1000),
    "top_k": (0, 1_000_000),
    "top_p": (0, 1),
    "seed": (0, 2**31 - 1),
    "repetition_penalty": (0.01, 100),
    "no_repeat_ngram_size": (0, 100),
    "first_row": (0, 2**31 - 1),
    "score_input": (0, 1_000_000),
}


class SearchArguments(TypedDict, total=False):
    """The search options of the text methods. They have the meanings that transformers gives them.

    One that is left out, or None, comes from the model's `search_options`.

    Attributes:
        num_beams: The width of the search. 1 is greedy.
        num_return_sequences: Above 1, each result is a list: the best beams, or so many samples.
        max_new_tokens: The longest output, its end token included.
        min_new_tokens: The fewest tokens before the end token.
        length_penalty: The exponent in `((offset + length) / (offset + 1)) ** exponent`, by which
            an output's log-probability is divided to give its score. Higher favours longer beams.
        length_penalty_offset: That offset: 0 as in transformers, or 5 as in the paper.
        do_sample: Whether tokens are drawn at random. Giving any of the next three turns it on.
        temperature: Divides the logits before sampling.
        top_k: Sample among so many of the likeliest tokens. 0 allows all.
        top_p: Sample among the fewest likeliest tokens that hold this much probability.
        seed: Repeats a sampled result. By default each call draws its own.
        repetition_penalty: Above 1, tokens that have appeared become less likely.
        no_repeat_ngram_size: No run of so many tokens appears twice. 0 allows all.
    """

    num_beams: int | None
    num_return_sequences: int | None
    max_new_tokens: int | None
    min_new_tokens: int | None
    length_penalty: float | None
    length_penalty_offset: float | None
    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    repetition_penalty: float | None
    no_repeat_ngram_size: int | None


class SearchOptions(NamedTuple):
    """Numbers in Python, and scalar tensors in a graph. See `SearchArguments`."""

    num_beams: int = 1
    num_return_sequences: int = 1
    max_new_tokens: int = 0  # 0 stands for the task's usual limit.
    min_new_tokens: int = 0
    length_penalty: float = 1.0
    length_penalty_offset: float = 0.0
    do_sample: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = -1  # Negative when not chosen: the text methods then draw one.
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    first_row: int = 0  # The number of the batch's first text, so that batches sample apart.
    score_input: int = 0  # Above 0, a language model scores its input from the token of this index.

    def updated(self, **changes: Any) -> Self:
        """A copy with the changes that are not None, each checked."""
        checked = {}
        for name, value in changes.items():
            if name not in self._fields:
                known = ", ".join(SearchArguments.__annotations__)
                raise TypeError(f"Unknown option {name!r}. Choose from {known}.")
            if value is not None:
                checked[name] = _checked(name, value, type(self._field_defaults[name]))
        if checked.keys() & {"temperature", "top_k", "top_p"}:
            checked.setdefault("do_sample", 1)
        options = self._replace(**checked)
        if options.do_sample and "num_beams" not in checked:
            options = options._replace(num_beams=1)
        if options.do_sample and options.num_beams > 1:
            raise ValueError("Sampling needs `num_beams` to be 1.")
        if not options.do_sample and options.num_return_sequences > options.num_beams:
            raise ValueError(
                f"`num_return_sequences` ({options.num_return_sequences}) cannot exceed "
                f"`num_beams` ({options.num_beams})."
            )
        if "min_new_tokens" not in checked and "max_new_tokens" in checked:
            options = options._replace(
                min_new_tokens=min(options.min_new_tokens, options.max_new_tokens)
            )
        if 0 < options.max_new_tokens < options.min_new_tokens:
            raise ValueError(
                f"`min_new_tokens` ({options.min_new_tokens}) cannot exceed "
                f"`max_new_tokens` ({options.max_new_tokens})."
            )
        return options

    def as_defaults(self) -> dict[str, float]:
        """What a model stores, in the form that `updated` takes."""
        if self.num_return_sequences != 1:
            raise ValueError(
                "`num_return_sequences` changes the form of the result: pass it per call."
            )
        stored = {k: v for k, v in self._asdict().items() if v != self._field_defaults[k]}
        if stored.keys() & {"temperature", "top_k", "top_p"}:
            stored["do_sample"] = self.do_sample
        return stored


def _checked(name: str, value: Any, kind: type) -> Any:
    low, high = _RANGES[name]
    is_number = isinstance(value, Integral if kind is int else Real)
    if not (is_number and low <= value <= high):
        noun = "an integer" if kind is int else "a number"
        raise ValueError(f"`{name}` must be {noun} from {low} to {high:,}, but is {value!r}.")
    return kind(value)
