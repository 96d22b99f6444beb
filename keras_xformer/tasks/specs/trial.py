"""How a task's export is tried on texts: to verify it, to quantise it, and to judge the loss."""

from collections.abc import Sequence
from typing import Any, ClassVar

from keras_xformer.lazy_numpy import np

_BROKEN_OUTPUTS = 0.5


class Trial:
    """Runs two forms of a model on the same texts, and compares them."""

    repeatable_options: ClassVar[dict[str, Any]] = {}  # For comparing two forms of a model.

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
