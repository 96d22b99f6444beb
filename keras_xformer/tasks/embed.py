"""Sentence embedding: a vector for each text."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from keras_xformer.data.batching import PADDING, pad
from keras_xformer.data.labelled import stream_scored_pairs
from keras_xformer.lazy_numpy import Floats, np
from keras_xformer.tasks.methods import Progress, TextMethods
from keras_xformer.tasks.spec import Data, ReadJson, Result, TaskSpec, describe_examples
from keras_xformer.text.inputs import in_aligned_runs
from keras_xformer.text.metrics import spearman

# sentence-transformers' names, and ours.
_POOLINGS = {
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    **dict.fromkeys(("max", "max_tokens"), "max"),
    **dict.fromkeys(("cls", "cls_token"), "first"),
}


class EmbeddingMethods(TextMethods):
    """For a `SentenceEncoder` and its exports."""

    task = main_method = "embed"
    output_axes: ClassVar = {"embeddings": ("batch", "width")}
    settings = ("max_length", "pooling", "normalize")

    normalize = True

    def embed(
        self, texts: Iterable[str], *, batch_size: int = 64, progress: Progress = None
    ) -> Floats:
        """A vector for each text, as `(texts, width)`, of length 1 unless `normalize` is off.

        Args:
            texts: Sentences of at most `max_length` tokens.
            batch_size: The most texts run at once. It does not change the result.
            progress: Called with the number of texts in each finished batch.
        """
        rows = self._encode(texts)
        if not rows:
            return self._run(pad(self._encode([""]), value=PADDING))["embeddings"][:0]
        return np.stack(self._forward(rows, batch_size, progress))

    def score(
        self,
        first: Iterable[str],
        second: Iterable[str],
        scores: Iterable[float] | None,
        **options: Any,
    ) -> dict[str, float]:
        """`spearman`, the rank correlation of the pairs' cosines with their true `scores`.

        Pairs that are blank on a side are left out.
        """
        if scores is None:
            raise ValueError("Evaluating needs a score for each pair, in a third column.")

        def compared(first: list[str], second: list[str], scores: list[float]) -> Iterator[Any]:
            a, b = self.embed(first, **options), self.embed(second, **options)
            cosines = (a * b).sum(axis=1)
            if not self.normalize:
                cosines /= np.maximum(np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1), 1e-12)
            rows = zip(first, second, cosines, scores, strict=True)
            return ((cosine, score) for x, y, cosine, score in rows if x.strip() and y.strip())

        pairs = in_aligned_runs(compared, first=first, second=second, scores=scores)
        return {"spearman": spearman(*np.fromiter(pairs, np.dtype((float, 2))).T)}


class Spec(TaskSpec):
    """Learn sentence vectors, from pairs that have a similarity score or that are plain matches."""

    methods = EmbeddingMethods
    model_class = "sentence_encoder.SentenceEncoder"
    reader = stream_scored_pairs
    epochs = 10
    vocabulary_size = 4000
    gives_vectors = True

    def validation_options(self, data: Data) -> dict[str, Any] | None:
        return None if data[2] is None else {}

    def describe(self, data: Data) -> str:
        if data[2] is None:
            return describe_examples("matching pairs, with no scores", zip(*data[:2], strict=True))
        span = f"{min(data[2]):g} to {max(data[2]):g}"
        return describe_examples(f"pairs, with scores from {span}", zip(*data, strict=True))

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[Result]:
        rows = model.embed(lines, **options).tolist()
        return [(" ".join(f"{x:.7g}" for x in row), {"embedding": row}) for row in rows]

    def checkpoint_arguments(self, config: Mapping[str, Any], read: ReadJson) -> dict[str, Any]:
        """What a sentence-transformers checkpoint says about pooling, normalising and length."""
        modules = read("modules.json")
        if not modules:
            return {}
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or kinds[2:] not in ([], ["Normalize"]):
            raise ValueError(
                f"Its modules.json lists {', '.join(kinds)}, but only Transformer, Pooling and "
                "Normalize are supported."
            )
        name = f"{Path(modules[1]['path']).name}/config.json"
        pooling = read(name)
        modes = [k.removeprefix("pooling_mode_") for k in pooling if "mode_" in k and pooling[k]]
        modes = pooling.get("pooling_mode") or modes
        mode = modes if isinstance(modes, str) else " and ".join(modes)
        if mode not in _POOLINGS:
            raise ValueError(
                f"Its {name} asks for pooling by {mode or 'nothing'}, which is not supported."
            )
        if prompt := read("config_sentence_transformers.json").get("default_prompt_name"):
            raise ValueError(f"It sets default_prompt_name to {prompt!r}, which is not supported.")
        settings = {"pooling": _POOLINGS[mode], "normalize": len(kinds) == 3}
        if length := read("sentence_bert_config.json").get("max_seq_length"):
            settings["max_length"] = length
        return settings

    def describe_agreement(self, exact: Floats, found: Floats) -> str:
        lengths = np.linalg.norm(exact, axis=1) * np.linalg.norm(found, axis=1)
        cosines = (exact * found).sum(axis=1) / lengths
        return f"the cosine with float32 is {cosines.mean():.4f}, and {cosines.min():.4f} at worst"
