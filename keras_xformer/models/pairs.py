"""A translator's pairs as ids, refused where its vocabulary could not write the targets."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from keras_xformer.inputs.texts import InputError, as_texts
from keras_xformer.tasks.pair_facts import PairFacts, checked_references
from keras_xformer.training.datasets import Example

_MOST_UNSPELLED = 0.1  # Of the targets. In the rest, an unknown token is learned, and shows.
_SHOWN = 12


class PairEncoder:
    """Encodes pairs, a run at a time, and gathers their `facts`."""

    def __init__(self, model: Any) -> None:
        self._model, self._tokenizer = model, model.tokenizer.for_targets()
        self.facts = PairFacts()
        self._has_lines = "\n" in self._tokenizer.decode(self._tokenizer.encode("a\nb"))
        self._capitals = {letter.upper() for letter in model._small_letters}
        self._unspelled, self._lacking = 0, Counter[str]()

    def examples(self, texts: list[str], given: list[Any]) -> Iterator[Example | None]:
        """One for each reference, and None for a pair that is blank on a side."""
        references = [own or [""] for own in checked_references(given)]
        owners = [index for index, own in enumerate(references) for _ in own]
        texts = as_texts(texts)
        pairs = [(text, x) for text, own in zip(texts, references, strict=True) for x in own]
        try:
            rows, written = self._encoded(pairs)
        except InputError as error:
            raise type(error)(error.noun, owners[error.index], error.problem, error.size) from None
        tokenizer, frame = self._model.tokenizer, self._model.tokenizer.frame
        for pair, source, target in zip(pairs, rows, written, strict=True):
            if frame.is_blank(source) or frame.is_blank(target):
                yield None
                continue
            if tokenizer.languages:
                target[0] = self._model._target_language_id()
            self.facts.add(*pair, len(frame.unclosed(source)) - len(frame.opening), len(target))
            yield (source, [tokenizer.start_id, *target[:-1]]), target

    def check_spelling(self) -> None:
        """After the last run."""
        if self._unspelled > _MOST_UNSPELLED * self.facts.pairs:
            shown = ", ".join(repr(x) for x, _ in self._lacking.most_common(_SHOWN))
            raise ValueError(
                f"{self._unspelled:,} of {self.facts.pairs:,} targets have characters that the "
                f"checkpoint's vocabulary lacks, so the model could never write them: {shown}. "
                "Replace them, or start from a checkpoint that has them, as BART's have all."
            )

    def _encoded(self, pairs: list[tuple[str, str]]) -> tuple[list[list[int]], list[list[int]]]:
        for index, (_, target) in enumerate(pairs):
            if not self._has_lines and "\n" in target.strip():
                raise InputError("Target", index, self._why_no_lines())
        model = self._model
        if model.tokenizer.is_pretrained:
            pairs = [self._with_stand_ins(*pair) for pair in pairs]
        sources, targets = zip(*pairs, strict=True)
        rows = model._encode_sources(sources, "Source")
        written = model._encode(targets, "Target", self._tokenizer)
        if model.tokenizer.is_pretrained:
            for target, ids in zip(targets, written, strict=True):
                if model.tokenizer.unknown_id in ids:
                    self._count_unspelled(target)
        return rows, written

    def _why_no_lines(self) -> str:
        if self._model.tokenizer.is_pretrained:
            return (
                "has a line break, which the checkpoint's vocabulary cannot write. Replace each "
                "with a space or a mark, or start from a checkpoint that can, such as BART."
            )
        return "has a line break, but the vocabulary has none. Train the tokenizer on the targets."

    def _with_stand_ins(self, source: str, target: str) -> tuple[str, str]:
        """As the text methods give the model what its vocabulary lacks, so that it copies that."""
        instruction, protector = self._model._manner(source).instruction, self._model._protector
        if not protector.would_lose(body := source[len(instruction) :]):
            return source, target
        body, spans = protector.with_stand_ins(body)
        return instruction + body, protector.with_stand_ins(target, spans)[0]

    def _count_unspelled(self, target: str) -> None:
        characters = sorted(set(target) - self._capitals)
        rows = zip(characters, self._tokenizer.encode_batch(characters), strict=True)
        lacking = [x for x, ids in rows if self._model.tokenizer.unknown_id in ids]
        self._unspelled += bool(lacking)
        self._lacking.update(lacking)
