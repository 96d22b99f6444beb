"""What the specs of the tasks that write text by a search share."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from keras_xformer.generation.options import OPTIONS, SearchArguments
from keras_xformer.lazy_numpy import np
from keras_xformer.tasks.specs.base import Flag, Result, TaskSpec
from keras_xformer.tasks.specs.training import Training
from keras_xformer.tasks.specs.trial import Trial

_BROKEN_RATIO = 2  # Of two perplexities.

# The options with which a score is the mean log-probability of a greedy result.
GREEDY_MEAN = {"num_beams": 1, "length_penalty": 1.0, "length_penalty_offset": 0.0}

# Only `predict` has it, because it changes the form of a result.
SEVERAL_RESULTS = Flag(
    "num_return_sequences", int, "predict", "The best beams, or so many samples, for each line."
)


class SearchTraining(Training):
    tokenizer_defaults: ClassVar[dict[str, Any]] = {}


class SearchTrial(Trial):
    repeatable_options: ClassVar[dict[str, Any]] = {"do_sample": False}
    perplexity_name: ClassVar[str] = "The perplexity of its own results"  # As `fingerprint` has it.

    def results(self, model: Any, texts: Sequence[Any], **options: Any) -> list[str]:
        results = super().results(model, texts, return_scores=True, **options)
        return [result.text for result in results]  # With scores, none that is cut is reported.

    def fingerprint(self, model: Any, texts: Sequence[Any]) -> Any:
        """The mean cross-entropy of the model's own results."""
        results = getattr(model, model.main_method)(
            texts, return_scores=True, **self.repeatable_options, **GREEDY_MEAN
        )
        return -np.mean([result.score for result in results])

    def judge_change(self, exact: Any, found: Any) -> tuple[str, bool]:
        change = (
            f"from {np.exp(exact):.4g} to {np.exp(found):.4g} ({np.exp(found - exact) - 1:+.1%})"
        )
        return f"{self.perplexity_name} goes {change}", not abs(found - exact) < math.log(
            _BROKEN_RATIO
        )

    def describe_agreement(self, exact: list[str], found: list[str]) -> str:
        import sacrebleu

        chrf = sacrebleu.corpus_chrf(found, [exact]).score
        return (
            f"{super().describe_agreement(exact, found)}, and the chrF against them is {chrf:.1f}"
        )


class SearchSpec(TaskSpec):
    """The base of their specs."""

    predict_options = export_options = frozenset(SearchArguments.__annotations__)

    def is_seeded(self, model: Any, options: Mapping[str, Any]) -> bool:
        chosen = model.default_options().updated(**{x: options.get(x) for x in OPTIONS})
        return bool(chosen.do_sample and chosen.seed >= 0)

    def as_lines(self, results: list[Any], one_line: Callable[[str], str] = str) -> list[Result]:
        """What `predict` writes for scored texts. Several for one line have tabs between them."""
        lines: list[Result] = []
        for found in results:
            if isinstance(found, list):
                texts = (one_line(x.text).replace("\t", "\\t") for x in found)
                lines.append(("\t".join(texts), {"sequences": [x._asdict() for x in found]}))
            else:
                lines.append((one_line(found.text), found._asdict()))
        return lines
