"""What the tasks that write text by a search share."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

from keras_xformer.generation.options import OPTIONS, SearchArguments, SearchOptions
from keras_xformer.inputs.subwords import SPACES
from keras_xformer.lazy_numpy import Floats, Ids, Sequences, np
from keras_xformer.tasks.methods import Arrays, Progress, TextMethods, batches
from keras_xformer.tasks.search_settings import SearchSettings, search_batches
from keras_xformer.tasks.spec import Flag, Result, Signature, TaskSpec, Tensors

_BROKEN_RATIO = 2  # Of two perplexities.

# The options with which a score is the mean log-probability of a greedy result.
GREEDY_MEAN = {"num_beams": 1, "length_penalty": 1.0, "length_penalty_offset": 0.0}

# A SavedModel searches for its texts in pieces of so many beams or samples.
_SEQUENCES_AT_ONCE, _WIDTHS = 256, ("num_beams", "num_return_sequences")

# Only `predict` has it, because it changes the form of a result.
SEVERAL_RESULTS = Flag(
    "num_return_sequences", int, "predict", "The best beams, or so many samples, for each line."
)


class PlainArguments(SearchArguments, total=False):
    """With the other keyword arguments, at the values for which each result is a string."""

    batch_size: int
    progress: Progress
    return_scores: Literal[False]


class _TextAndScore(NamedTuple):
    text: str
    score: float


class Scored(_TextAndScore):
    """A search's result. It unpacks as a pair, and also has a `finish_reason`."""

    finish_reason: Literal["stop", "length"] = "stop"  # Also after `_make`.

    def __new__(
        cls, text: str, score: float, finish_reason: Literal["stop", "length"] = "stop"
    ) -> Self:
        result = super().__new__(cls, text, score)
        result.finish_reason = finish_reason
        return result

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | changes)

    def _asdict(self) -> dict[str, Any]:
        return {"text": self.text, "score": self.score, "finish_reason": self.finish_reason}


class SearchMethods(TextMethods, SearchSettings):
    """The base of the mixins whose `_run` is a search."""

    has_token_outputs = True
    output_axes: ClassVar = {"sequences": ("results", "output_length"), "scores": ("results",)}
    settings: ClassVar[tuple[str, ...]] = ("max_length", "search_options")

    prefix = ""  # A translator's goes before each text, like T5's "translate English to German: ".

    def _vocabulary_size(self) -> int:
        return len(self.tokenizer)

    def _search(self, ids: Ids, options: SearchOptions, cache: Any = None) -> Arrays:
        """`_run`, checked to have found a result for each text."""
        self._texts_at_once(ids.shape[1], options)
        outputs = self._run(ids, options, cache)
        self._check_found(outputs, options)
        return outputs

    def _take_cache(self) -> Any:
        """The `cache` for the first `_run` of one text, if the caller keeps it."""
        return None

    def _keep_cache(self, cache: Any) -> None:
        """Hand it back, for a text that begins alike."""

    @property
    def _reads_prompts_together(self) -> bool:
        """Whether one pass reads prompts of any lengths. Otherwise it ends with the shortest."""
        return False

    def _length_spread(self, longest: int, options: SearchOptions) -> float:
        """By how many tokens a batch's texts may be shorter than its longest, and still gain."""
        return math.inf

    def _search_ids(self, input_ids: Any, arguments: Mapping[str, Any]) -> tuple[Sequences, Floats]:
        outputs = self._search(self._checked_ids(input_ids), self._options(arguments))
        sequences = outputs["sequences"].astype(np.int64)
        # The filler may be an end token, which is kept.
        ends = np.isin(sequences, self.tokenizer.end_ids)
        used = ((sequences != self.tokenizer.filler_id) | ends) & (ends.cumsum(axis=1) <= ends)
        length = np.flatnonzero(used.any(axis=0)).max(initial=0) + 1
        return sequences[:, :length], outputs["scores"].astype(np.float32)

    def _content(self, ids: list[int]) -> list[int]:
        """A row of `sequences` up to its end token, and without padding."""
        tokens = itertools.takewhile(lambda token: token not in self.tokenizer.end_ids, ids)
        return [token for token in tokens if token != self.tokenizer.pad_id]

    def _search_texts(
        self,
        rows: list[list[int]],
        options: SearchOptions,
        result: Callable[[list[int], float], Any],
        batch_size: int = 1,
        progress: Progress = None,
        cache: Any = None,
    ) -> list[Any]:
        """For each row, `result(ids, score)`, or a list of them if several are asked for."""
        batch_size = self._search_batch_size(batch_size, max(map(len, [[0], *rows])), options)
        spread = functools.partial(self._length_spread, options=options)
        each = batches(rows, batch_size, progress, spread=spread)
        return search_batches(each, functools.partial(self._search, cache=cache), options, result)


def cut_notice(count: int) -> str:
    """For results that are shown without their `finish_reason`."""
    return f"Results that were cut at the limit that `max_new_tokens` sets: {count:,}."


def with_escapes(text: str) -> str:
    """On one line, and so that its own lines can be told apart."""
    return text.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")


class SearchSpec(TaskSpec):
    """The base of their specs."""

    tokenizer_defaults: ClassVar[dict[str, Any]] = {}
    predict_options = export_options = frozenset(SearchArguments.__annotations__)
    repeatable_options: ClassVar[dict[str, Any]] = {"do_sample": False}
    perplexity_name: ClassVar[str] = "The perplexity of its own results"  # As `fingerprint` has it.
    signature_options: ClassVar[dict[str, Any]] = {"do_sample": 0, "max_new_tokens": 6}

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

    def signatures(self, model: Any, tokenizer: Any, run: Any) -> dict[str, Signature]:
        search = self._search_of_strings(model, tokenizer, run)

        def with_options(inputs: Tensors) -> Tensors:
            return search(inputs.pop("text"), inputs)

        return {
            "serving_default": Signature(lambda inputs: {"text": with_options(inputs)["text"]}),
            "with_options": Signature(with_options, takes_options=True),
        }

    def _decoded(self, model: Any, tokenizer: Any, run: Any, rows: Any, sequences: Any) -> Any:
        """The strings that a search has found for these rows of ids."""
        return tokenizer.decode(sequences, self.tokenizer_needs == "continuing")

    def _search_of_strings(
        self, model: Any, tokenizer: Any, run: Any
    ) -> Callable[[Any, Tensors], Tensors]:
        """From strings and options to `text` and `scores`."""
        import tensorflow as tf

        def search(text: Any, inputs: Tensors) -> Tensors:
            is_blank = tf.strings.regex_full_match(text, f"({SPACES})?")
            text = tf.where(is_blank, "", model.prefix + text)
            rows, chosen = tokenizer.encode(text), model.default_options()._asdict() | inputs
            width = tf.maximum(*(tf.cast(chosen[x], "int64") for x in _WIDTHS))
            step = tf.maximum(_SEQUENCES_AT_ONCE // tf.maximum(width, 1), 1)

            def add_piece(done: Any, texts: Any, scores: Any) -> Any:
                piece = rows[done : done + step]
                outputs = run(piece, **inputs | {"first_row": chosen["first_row"] + done})
                new = self._decoded(model, tokenizer, run, piece, outputs["sequences"])
                return (
                    done + step,
                    tf.concat([texts, new], 0),
                    tf.concat([scores, outputs["scores"]], 0),
                )

            _, texts, scores = tf.while_loop(
                lambda done, *_: done < rows.nrows(),
                add_piece,
                [tf.constant(0, "int64"), tf.zeros([0], "string"), tf.zeros([0])],
                [tf.TensorShape([]), tf.TensorShape([None]), tf.TensorShape([None])],
                parallel_iterations=1,
            )
            return {"text": texts, "scores": scores}

        return search

    def trial_results(self, model: Any, texts: Sequence[Any], **options: Any) -> list[str]:
        results = super().trial_results(model, texts, return_scores=True, **options)
        return [result.text for result in results]  # With scores, none that is cut is reported.

    def as_served(self, results: list[str]) -> Arrays:
        return {"text": np.array(results, object)}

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
