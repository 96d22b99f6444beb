"""How a task's export is tried on texts: to verify it, to quantise it, and to judge the loss."""

from collections.abc import Sequence
from typing import Any, ClassVar

from keras_xformer.inputs.subwords import is_blank
from keras_xformer.lazy_numpy import np

MAX_SAMPLES = 200
_BROKEN_OUTPUTS = 0.5

_USUAL_SAMPLES = """\
The cat got fat.
Why was my card declined at the station this morning?
On 14 March, the council of Lisbon approved a budget of 1.3 billion euros.
I loved the first half, but the ending made no sense at all.
Water boils at a lower temperature high in the mountains, so pasta takes longer to cook.
Please send the report to the Toronto office before Friday.
Two children are playing with a red ball on the beach.
"We did not expect this result," the minister told reporters.
Researchers at the University of Nairobi have found a new kind of frog.
Turn left after the bridge, and then follow the river for about two miles.
Shares fell by 4% after the company warned of lower profits.
What a wonderful surprise!
""".splitlines()


class Trial:
    """Runs two forms of a model on the same texts, and compares them."""

    repeatable_options: ClassVar[dict[str, Any]] = {}  # For comparing two forms of a model.
    noun: ClassVar[str] = "texts"  # As reports call its inputs.
    built_in_kind: ClassVar[str] = "built-in English"

    def built_in(self) -> list[Any]:
        """What stands in if the caller gives no sample."""
        return [*_USUAL_SAMPLES]

    def usable(self, samples: Sequence[Any]) -> list[Any]:
        """The first of a caller's that are not blank."""
        texts = [x for x in samples if not all(map(is_blank, [x] if isinstance(x, str) else x))]
        if not texts:
            raise ValueError("The `sample` holds no text.")
        return texts[:MAX_SAMPLES]

    def sample_texts(self, model: Any, lines: list[str]) -> list[Any]:
        """What `main_method` takes, from the lines of `--sample`."""
        return lines

    def inputs(self, texts: Sequence[Any]) -> list[Any]:
        """What `main_method` takes, from any texts, to check or to quantise an export with."""
        return list(texts)

    def results(self, model: Any, texts: Sequence[Any], **options: Any) -> Any:
        """What `main_method` gives for them."""
        return getattr(model, model.main_method)(texts, **options)

    def calibrate(self, model: Any, texts: Sequence[Any], thorough: bool) -> None:
        """Run the model while quantisation watches. `thorough` asks for more tokens."""
        self.results(model, texts, batch_size=1, **self.repeatable_options)  # No padding.

    def fingerprint(self, model: Any, texts: Sequence[Any]) -> Any:
        """Numbers that quantisation should hardly change."""
        rows = [row or model.tokenizer.encode("a") for row in model._encode_texts(texts)]
        outputs = model._forward(rows, 32, None)
        if model.has_token_outputs:
            outputs = [x[: len(row)] for x, row in zip(outputs, rows, strict=True)]
        return np.concatenate([np.ravel(x) for x in outputs])

    def judge_change(self, exact: Any, found: Any) -> tuple[str, bool]:
        """How two fingerprints differ, and whether the second model is plainly broken."""
        return judge_outputs(exact, found)

    def describe_agreement(self, exact: Any, found: Any) -> str:
        """How close a quantised model's results are to those of float32."""
        same = sum(_unscored(a) == _unscored(b) for a, b in zip(exact, found, strict=True))
        return f"{same} answers are those of float32"


def judge_outputs(exact: Any, found: Any) -> tuple[str, bool]:
    """`judge_change`, for a network's own outputs."""
    exact, found = exact.astype(float), found.astype(float)
    error = np.linalg.norm(found - exact) / max(float(np.linalg.norm(exact)), 1e-12)
    return f"Its outputs are off by {error:.1%} of their size", not error < _BROKEN_OUTPUTS


def _unscored(answer: Any) -> Any:
    """A tuple's last field is its score."""
    if isinstance(answer, list):
        return [*map(_unscored, answer)]
    return answer[:-1] if isinstance(answer, tuple) else answer
