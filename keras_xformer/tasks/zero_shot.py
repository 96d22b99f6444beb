"""Classifying by labels that a model has never learned, as a question of entailment."""

from collections.abc import Callable, Iterable, Sequence

from keras_xformer.generation.options import IMPOSSIBLE
from keras_xformer.inputs.texts import InputError, as_texts, checked_texts
from keras_xformer.lazy_numpy import Floats, np

TEMPLATE = "This example is {}."


def checked_candidates(candidates: Iterable[str], template: str) -> list[str]:
    """A caller's labels. The template must have a place for them."""
    labels = list(checked_texts(candidates))
    if not labels or len(set(labels)) < len(labels) or not all(map(str.strip, labels)):
        raise ValueError("`candidates` must hold at least one label, none blank and none twice.")
    if "{}" not in template:
        raise ValueError(f"`template` needs {{}} for the label, as in {TEMPLATE!r}.")
    return labels


def entailment_logits(
    logits_of: Callable[[list[tuple[str, str]]], Floats],
    own_labels: Sequence[str],
    texts: Iterable[str],
    hypotheses: list[str],
    are_independent: bool,
) -> Floats:
    """`(texts, hypotheses)`: that of entailment, less that of contradiction if independent.

    So a softmax over a row, or a sigmoid of each, gives the probabilities.
    """
    names = [label.lower() for label in own_labels]
    follows = [i for i, name in enumerate(names) if name.startswith("entail")]
    clashes = [i for i, name in enumerate(names) if name.startswith(("contradict", "not", "non"))]
    if len(follows) != 1 or (are_independent and len(clashes) != 1):
        raise ValueError(
            "`candidates` need a model that was trained on entailment and contradiction, but its "
            f"labels are {list(own_labels)!r:.100}."
        )
    try:
        logits = logits_of([(text, x) for text in as_texts(texts) for x in hypotheses])
    except InputError as error:
        if not error.size:
            raise
        index = error.index // len(hypotheses)
        raise InputError(error.noun, index, error.problem, error.size) from None
    chosen = logits[:, follows[0]] - (logits[:, clashes[0]] if are_independent else 0)
    chosen = np.where(logits[:, 0] == IMPOSSIBLE, IMPOSSIBLE, chosen)  # A blank text's stay so.
    return np.reshape(chosen, (-1, len(hypotheses)))
