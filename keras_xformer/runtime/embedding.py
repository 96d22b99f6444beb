"""The text methods of a sentence encoder."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from keras_xformer.data.batching import pad
from keras_xformer.runtime.methods import Progress, TextMethods, aligned
from keras_xformer.text.metrics import spearman


class EmbeddingMethods(TextMethods):
    """For a `SentenceEncoder` and its exports."""

    task = "embed"
    output_axes: ClassVar = {"embeddings": ("batch", "width")}
    settings = ("max_length", "pooling")

    def embed(
        self, texts: Iterable[str], *, batch_size: int = 64, progress: Progress = None
    ) -> NDArray[np.float32]:
        """A unit vector for each text, as `(texts, width)`. Their dot product is their cosine.

        Args:
            texts: Sentences of at most `max_length` tokens.
            batch_size: The most texts run at once. It does not change the result.
            progress: Called with the number of texts in each finished batch.
        """
        rows = self._encode(texts)
        if not rows:
            return self._run(pad(self._encode([""])))["embeddings"][:0]
        return np.stack(self._forward(rows, batch_size, progress))

    def score(
        self,
        first: Iterable[str],
        second: Iterable[str],
        scores: Iterable[float] | None,
        **options: Any,
    ) -> dict[str, float]:
        """`spearman`, the rank correlation of the pairs' cosines with their true `scores`."""
        if scores is None:
            raise ValueError("Evaluating needs a score for each pair, in a third column.")
        first, second, scores = aligned(first=first, second=second, scores=scores)
        cosines = (self.embed(first, **options) * self.embed(second, **options)).sum(axis=1)
        return {"spearman": spearman(cosines.tolist(), scores)}
