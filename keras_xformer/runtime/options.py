"""The options of the search."""

from numbers import Integral, Real
from typing import Any, NamedTuple, Self

MAX_BEAMS = 1024

_RANGES = {
    "num_beams": (1, MAX_BEAMS),
    "num_return_sequences": (1, MAX_BEAMS),
    "max_new_tokens": (1, 1_000_000),
    "min_new_tokens": (0, 1_000_000),
    "length_penalty": (-10, 10),
    "length_penalty_offset": (0, 1000),
}


class SearchOptions(NamedTuple):
    """Numbers in Python, and scalar tensors in a graph. `translate` documents them."""

    num_beams: int = 1
    num_return_sequences: int = 1
    max_new_tokens: int = 0  # 0 lets the length of the source decide.
    min_new_tokens: int = 0
    length_penalty: float = 1.0
    length_penalty_offset: float = 0.0

    def updated(self, **changes: Any) -> Self:
        """A copy with the changes that are not None, each checked."""
        checked = {}
        for name, value in changes.items():
            if name not in self._fields:
                raise TypeError(f"Unknown option {name!r}. Choose from {', '.join(self._fields)}.")
            if value is not None:
                checked[name] = _checked(name, value, type(self._field_defaults[name]))
        options = self._replace(**checked)
        if options.num_return_sequences > options.num_beams:
            raise ValueError(
                f"`num_return_sequences` ({options.num_return_sequences}) cannot exceed "
                f"`num_beams` ({options.num_beams})."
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
        return {k: v for k, v in self._asdict().items() if v != self._field_defaults[k]}


def _checked(name: str, value: Any, kind: type) -> Any:
    low, high = _RANGES[name]
    is_number = isinstance(value, Integral if kind is int else Real)
    if not (is_number and low <= value <= high):
        noun = "an integer" if kind is int else "a number"
        raise ValueError(f"`{name}` must be {noun} from {low} to {high:,}, but is {value!r}.")
    return kind(value)
