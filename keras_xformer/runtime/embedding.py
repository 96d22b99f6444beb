"""The text methods of a sentence encoder."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from keras_xformer.data.batching import PADDING, pad
from keras_xformer.runtime.methods import Progress, TextMethods, aligned
from keras_xformer.text.metrics import spearman


class EmbeddingMethods(TextMethods):
    """For a `SentenceEncoder` and its exports."""

    task = "embed"
    output_axes: ClassVar = {"embeddings": ("batch", "width")}
    settings = ("max_length", "pooling", "normalize")

    normalize = True

    def embed(
        self, texts: Iterable[str], *, batch_size: int = 64, progress: Progress = None
    ) -> NDArray[np.float32]:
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
        first, second, scores = aligned(first=first, second=second, scores=scores)
        a, b = self.embed(first, **options), self.embed(second, **options)
        cosines = (a * b).sum(axis=1)
        if not self.normalize:
            cosines /= np.maximum(np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1), 1e-12)
        kept = [
            i for i, pair in enumerate(zip(first, second, strict=True)) if all(map(str.strip, pair))
        ]
        return {"spearman": spearman(cosines[kept].tolist(), [scores[i] for i in kept])}
