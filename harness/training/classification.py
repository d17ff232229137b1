"""A classifier's figures: accuracy, precision and recall, confusions and calibration."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

CALIBRATION_BINS = 10
_EDGES = [edge / CALIBRATION_BINS for edge in range(CALIBRATION_BINS + 1)]


class Prediction(NamedTuple):
    """One row's result. A row that failed has an ``error``, and counts as wrong."""

    place: str
    prompt_text: str
    expected: str
    got: str | None
    probability: float | None
    error: str | None = None

    @property
    def is_right(self) -> bool:
        return self.got == self.expected


def classification_report(
    predictions: Sequence[Prediction], labels: Iterable[str]
) -> dict[str, Any]:
    """Return the figures as JSON. An expected answer outside ``labels`` is listed after them.

    A precision or recall of 0 in 0 is None. As in scikit-learn, the macro F1 covers the labels that
    are expected or predicted at least once.
    """
    misses = [it for it in predictions if not it.is_right]
    support = Counter(it.expected for it in predictions)
    predicted = Counter(it.got for it in predictions)
    right = Counter(it.expected for it in predictions if it.is_right)
    by_label = {
        label: {
            "precision": _share(right[label], predicted[label]),
            "recall": _share(right[label], support[label]),
            "f1": _share(2 * right[label], predicted[label] + support[label]),
            "support": support[label],
        }
        for label in dict.fromkeys([*labels, *support])
    }
    confusions = Counter((it.expected, it.got) for it in misses if it.got is not None)
    return {
        "examples": len(predictions),
        "correct": right.total(),
        "accuracy": right.total() / len(predictions),
        "macro_f1": fmean(it["f1"] for it in by_label.values() if it["f1"] is not None),
        "labels": by_label,
        "confusions": [
            {"expected": expected, "got": got, "count": count}
            for (expected, got), count in confusions.most_common()
        ],
        "calibration": _calibration(predictions),
        "misses": [it._asdict() for it in misses],
    }


def _calibration(predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Bin the answers by their probability, and compare each bin's mean with its accuracy.

    A bin includes its upper edge. The expected calibration error is the mean gap over all answers.
    """
    binned = defaultdict[int, list[tuple[float, bool]]](list)
    for it in predictions:
        if it.probability is not None:
            binned[bisect_left(_EDGES[1:-1], it.probability)].append((it.probability, it.is_right))
    bins = [
        {
            "above": _EDGES[index],
            "up_to": _EDGES[index + 1],
            "count": len(answers),
            "probability": fmean(probability for probability, _ in answers),
            "accuracy": fmean(is_right for _, is_right in answers),
        }
        for index, answers in sorted(binned.items())
    ]
    gaps = sum(it["count"] * abs(it["probability"] - it["accuracy"]) for it in bins)
    return {"expected_error": _share(gaps, sum(it["count"] for it in bins)), "bins": bins}


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
