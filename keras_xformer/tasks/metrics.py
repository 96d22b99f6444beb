"""Scores for labels, entities, translations, similarities and rankings, over streamed examples."""

import itertools
import logging
import re
import statistics
import types
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

from keras_xformer.data.lines import in_runs
from keras_xformer.inputs.subwords import word_spans
from keras_xformer.lazy_numpy import Array, np

_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff]")
# Thai and Lao, Tibetan and Myanmar, Khmer, and kana.
_OTHER_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")
_ROUGES = ["rouge1", "rouge2", "rougeL"]

_log = logging.getLogger(__name__)


def class_report(examples: Iterable[tuple[set[str], set[str]]]) -> dict[str, Any]:
    """From each example's true and found labels: exact-match accuracy, F1, and scores by class."""
    tally = _Tally(({(x,) for x in true}, {(x,) for x in found}) for true, found in examples)
    if not tally.examples:
        raise ValueError("Every example is blank, or has a blank side.")
    classes = tally.by_label()
    return {
        "accuracy": tally.exact / tally.examples,
        "f1": sum(scores["f1"] for scores in classes.values()) / max(len(classes), 1),
        "classes": classes,
    }


def entity_report(examples: Iterable[tuple[set[Any], set[Any]]]) -> dict[str, Any]:
    """From each text's true and found `(start, end, label)` spans: scores in all and by label."""
    tally = _Tally(examples)
    totals = (counts.total() for counts in (tally.right, tally.actual, tally.claimed))
    return {**_scores(*totals), "classes": tally.by_label()}


class _Tally:
    """Counts over each example's true and found items, which end in their label."""

    def __init__(self, examples: Iterable[tuple[set[Any], set[Any]]]) -> None:
        self.right, self.actual, self.claimed = Counter[str](), Counter[str](), Counter[str]()
        self.examples = self.exact = 0
        for true, found in examples:
            self.examples += 1
            self.exact += true == found
            self.right.update(item[-1] for item in true & found)
            self.actual.update(item[-1] for item in true)
            self.claimed.update(item[-1] for item in found)

    def by_label(self) -> dict[str, dict[str, float]]:
        return {
            x: {
                **_scores(self.right[x], self.actual[x], self.claimed[x]),
                "support": self.actual[x],
            }
            for x in sorted(self.actual | self.claimed)
        }


def note_unknown_labels(report: dict[str, Any], known: Iterable[str]) -> None:
    """Name the true labels that the model cannot give, which lower its scores."""
    if unknown := sorted(report["classes"].keys() - set(known)):
        count = sum(report["classes"][label]["support"] for label in unknown)
        more = f" and {len(unknown) - 10:,} more" if unknown[10:] else ""
        _log.warning(
            f"The model lacks these labels, which count as mistakes {count:,} times: "
            f"{', '.join(map(repr, unknown[:10]))}{more}."
        )


class TranslationScores(dict[str, float]):
    """`bleu` and `chrf` from 0 to 100, and `rouge1`, `rouge2`, `rougeL` and `exact_match` to 1.

    `signature` is sacreBLEU's, which says how that BLEU was computed.
    """

    signature: str


def translation_report(examples: Iterable[tuple[str, list[str]]]) -> TranslationScores:
    """Scores of outputs against their references, whose first few thousand pick BLEU's tokenizer.

    BLEU and chrF are the corpus's. The others are means, each against the best of the references.
    """
    import sacrebleu
    from rouge_score.rouge_scorer import RougeScorer

    runs = in_runs(examples)
    if not (first := next(runs, [])):
        raise ValueError("Every pair is blank on one side or both.")
    tokenizer = _bleu_tokenizer("".join(references[0] for _, references in first))
    # The effective order matters only where no text has four tokens, which would give a BLEU of 0.
    spaced = sacrebleu.BLEU(tokenize=tokenizer).tokenizer
    is_short = all(any(len(spaced(x).split()) < 4 for x in references) for _, references in first)
    metrics: dict[str, Any] = {
        "bleu": sacrebleu.BLEU(force=True, tokenize=tokenizer, effective_order=is_short),
        "chrf": sacrebleu.CHRF(),
    }
    rouge = RougeScorer(_ROUGES, tokenizer=types.SimpleNamespace(tokenize=words_of))
    sums: dict[str, Any] = dict.fromkeys([*metrics, *_ROUGES, "exact_match"], 0)
    count = 0
    for run in itertools.chain([first], runs):
        outputs, references = zip(*run, strict=True)
        streams = list(itertools.zip_longest(*references))
        for name, metric in metrics.items():  # sacreBLEU has no public way to add up parts.
            sums[name] += np.sum(metric._extract_corpus_statistics(outputs, streams), axis=0)
        for output, own in run:
            for name, found in rouge.score_multi(own, output).items():
                sums[name] += found.fmeasure
            sums["exact_match"] += _by_line(output) in map(_by_line, own)
        count += len(run)
    scores = TranslationScores()
    for name, total in sums.items():
        if name in metrics:
            scores[name] = metrics[name]._compute_score_from_stats(total.tolist()).score
        else:
            scores[name] = total / count
    scores.signature = str(metrics["bleu"].get_signature())
    return scores


def words_of(text: str) -> list[str]:
    """In lower case. For English they are ROUGE's own, which would drop every other letter."""
    text = unicodedata.normalize("NFC", text).lower()
    return [text[start:end] for start, end in word_spans(text) if text[start].isalnum()]


def _by_line(text: str) -> list[list[str]]:
    """What must be equal in an exact match: all but the amount of space within a line."""
    return [line.split() for line in unicodedata.normalize("NFC", text).strip().splitlines()]


def _bleu_tokenizer(text: str) -> str:
    """The usual one splits at spaces. Japanese's needs MeCab, so it is split by character."""
    han, others = len(_HAN.findall(text)), len(_OTHER_UNSPACED.findall(text))
    if han + others < 0.2 * len(text):
        return "13a"
    return "zh" if others < 0.05 * han else "char"


def _scores(right: int, actual: int, claimed: int) -> dict[str, float]:
    return {
        "f1": 2 * right / max(actual + claimed, 1),
        "precision": right / max(claimed, 1),
        "recall": right / max(actual, 1),
    }


def spearman(a: Array, b: Array) -> float:
    """The correlation of the ranks, with ties given their mean rank."""
    ranks = []
    for values in (a, b):
        _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
        if len(sizes) < 2:
            raise ValueError("A rank correlation needs at least two different values on each side.")
        ranks.append((np.cumsum(sizes) - sizes / 2)[groups].tolist())
    return statistics.correlation(*ranks)


def ranking_report(queries: Iterable[tuple[Array, dict[int, float]]], k: int) -> dict[str, float]:
    """From each query's scores for its documents, and the gains of the right ones by their index.

    Of documents with equal scores, the better ones count as the later, so that a tie wins nothing.
    """
    rows = []
    for scores, right in queries:
        if not right:
            continue
        gains = np.zeros(len(scores))
        gains[list(right)] = list(right.values())
        place = max(len(scores) - k, 0)
        leaders = np.flatnonzero(scores >= np.partition(scores, place)[place])
        found = gains[leaders[np.lexsort((gains[leaders], -scores[leaders]))]][:k]
        ideal = np.array(sorted(right.values(), reverse=True)[:k])
        discounts = 1 / np.log2(np.arange(len(found)) + 2)
        ndcg = found @ discounts / (ideal @ discounts[: len(ideal)])
        ranks = np.flatnonzero(found) + 1
        reciprocal = 1 / ranks[0] if ranks.size else 0.0
        rows.append(((1 in ranks) / len(right), len(ranks) / len(right), reciprocal, ndcg))
    if not rows:
        raise ValueError("No query has a relevant document.")
    names = ("recall_at_1", f"recall_at_{k}", f"mrr_at_{k}", f"ndcg_at_{k}")
    return dict(zip(names, np.mean(rows, axis=0).tolist(), strict=True))
