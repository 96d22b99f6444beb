"""The options of the search: one table, which Python, the exports and the command line read."""

import collections
from numbers import Integral, Real
from typing import Annotated, Any, NamedTuple, Self, TypedDict, cast, get_args

MAX_BEAMS = 1024
LOWEST_TEMPERATURE = 0.001  # Any under it is greedy.
USUAL_NEW_TOKENS = 100  # Of a language model.
USUAL_SPARE_TOKENS = 50  # Of a translator, beyond twice its source's.

# Stands for minus infinity, which `where` turns into NaN once converted to ONNX.
IMPOSSIBLE = -1e9

_MILLION, _INT32 = 1_000_000, 2**31 - 1
_SAMPLING = frozenset({"temperature", "top_k", "top_p", "min_p"})  # Each turns `do_sample` on.

# A form of a model that has no such way to save time ignores these.
SPEED_OPTIONS = ("shortlist", "speculate")


class Option(NamedTuple):
    """An option's default, whose type is that of an export's input, its range and its flag's help.

    One without help has no flag.
    """

    default: float
    low: float
    high: float
    help: str = ""


class SearchArguments(TypedDict, total=False):
    """The search options of the text methods. They have the meanings that transformers gives them.

    One that is left out, or None, comes from the model's `search_options`. The page "Controlling
    generation" describes each.
    """

    # An export's inputs are in this order.
    num_beams: Annotated[
        int | None, Option(1, 1, MAX_BEAMS, "1 is greedy.  [default: the model's]")
    ]
    num_return_sequences: Annotated[int | None, Option(1, 1, MAX_BEAMS)]
    # Its default, 0, stands for the task's usual limit.
    max_new_tokens: Annotated[int | None, Option(0, 1, _MILLION, "The longest output.")]
    min_new_tokens: Annotated[int | None, Option(0, 0, _MILLION, "The shortest output.")]
    length_penalty: Annotated[float | None, Option(1.0, -10, 10, "Higher favours longer output.")]
    length_penalty_offset: Annotated[
        float | None, Option(0.0, 0, 1000, "5 gives the paper's penalty.")
    ]
    do_sample: Annotated[
        bool | None, Option(0, 0, 1, "On if a temperature, top-k, top-p or min-p is.")
    ]
    temperature: Annotated[
        float | None, Option(1.0, 0, 1000, "Under 1 is safer, and over 1 is wilder. 0 is greedy.")
    ]
    top_k: Annotated[
        int | None, Option(0, 0, _MILLION, "Sample among so many tokens, or list so many classes.")
    ]
    top_p: Annotated[
        float | None, Option(1.0, 0, 1, "Sample among the tokens with this much probability.")
    ]
    # Negative when not chosen: the text methods then draw one.
    seed: Annotated[int | None, Option(-1, 0, _INT32, "Repeats a sampled result.")]
    repetition_penalty: Annotated[
        float | None, Option(1.0, 0.01, 100, "Over 1 discourages repeated tokens.")
    ]
    no_repeat_ngram_size: Annotated[
        int | None, Option(0, 0, 100, "No run of so many tokens repeats.")
    ]
    shortlist: Annotated[
        bool | None,
        Option(1, 0, 1, "In an ONNX file, rank a large vocabulary in eight bits first."),
    ]
    min_p: Annotated[
        float | None,
        Option(0.0, 0, 1, "Sample among tokens with this share of the best one's probability."),
    ]
    speculate: Annotated[
        bool | None,
        Option(1, 0, 1, "In a step file, guess tokens from the text so far, and check them."),
    ]


OPTIONS: dict[str, Option] = {
    **{name: get_args(hint)[1] for name, hint in SearchArguments.__annotations__.items()},
    # The text methods set these themselves.
    "first_row": Option(0, 0, _INT32),  # That of the batch, so that batches sample apart.
    # Above 0, the input is scored from this token on. For a translator, see `tasks/capitals.py`.
    "score_input": Option(0, 0, _MILLION),
    "target_language_id": Option(0, 0, _MILLION),  # Above 0, the token that results begin with.
    "timestamps": Option(0, 0, 1),  # Whether a transcript has tokens that tell the time.
}

_DEFAULTS = [option.default for option in OPTIONS.values()]
_Values: Any = cast(Any, collections).namedtuple("_Values", OPTIONS, defaults=_DEFAULTS)


class SearchOptions(_Values):
    """A value for each of `OPTIONS`: numbers in Python, and scalar tensors in a graph."""

    def updated(self, **changes: Any) -> Self:
        """A copy with the changes that are not None, each checked."""
        checked = {}
        for name, value in changes.items():
            if name not in self._fields:
                known = ", ".join(SearchArguments.__annotations__)
                raise TypeError(f"Unknown option {name!r}. Choose from {known}.")
            if value is not None:
                checked[name] = _checked(name, value)
        if checked.get("temperature", 1) < LOWEST_TEMPERATURE:
            del checked["temperature"]
            checked = {"num_beams": 1, **checked, "do_sample": 0}
        if checked.keys() & _SAMPLING:
            checked.setdefault("do_sample", 1)
        options: Self = self._replace(**checked)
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
        if stored.keys() & _SAMPLING:
            stored["do_sample"] = self.do_sample
        return stored


def option_table() -> dict[str, dict[str, Any]]:
    """Each of `SearchArguments` with its type, its default and its range, as JSON can hold them."""
    table = {}
    for name, hint in SearchArguments.__annotations__.items():
        kinds, (default, low, high, _) = get_args(hint)
        kind = get_args(kinds)[0].__name__
        table[name] = {"type": kind, "default": default, "low": low, "high": high}
    return table


def _checked(name: str, value: Any) -> float:
    default, low, high, _ = OPTIONS[name]
    kind = type(default)
    is_number = isinstance(value, Integral if kind is int else Real)
    if not (is_number and low <= value <= high):
        noun = "an integer" if kind is int else "a number"
        raise ValueError(f"`{name}` must be {noun} from {low} to {high:,}, but is {value!r}.")
    return kind(value)
