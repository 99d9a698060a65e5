"""Tells whether labels belong to a model's answers.

With misread labels the source model and the engine score equally badly, so no loss could show in the difference.
"""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

_LEAST_SAMPLES = 16
_FITS = 0.9  # an accuracy that needs no further test
_NO_SKILL = 0.05  # Cohen's kappa: the share of the way from chance to all right
_LITTLE_SKILL = 0.25  # which must then be two standard deviations above chance
_CONSISTENT = 0.75
_LEAST_OF_A_CLASS = 3
_MOST_RENUMBERED = 0.125  # share of the samples


def misfit(labels: np.ndarray, answers: np.ndarray) -> str | None:
    """Says why these cannot be the labels of the source model's answers; None if they can be."""
    total, hits = len(labels), int((labels == answers).sum())
    if not total or hits >= _FITS * total:
        return None
    of_label, of_answer = Counter(labels.tolist()), Counter(answers.tolist())
    score = f"the source model gets {hits:,} of {total:,} right"
    pairs = Counter(zip(labels[labels != answers].tolist(), answers[labels != answers].tolist(), strict=True))
    # A weak model scatters its mistakes, or merges classes. Only another numbering swaps classes one for one.
    renumbered = [
        (count, label, answer)
        for (label, answer), count in pairs.most_common()
        if count >= max(_LEAST_OF_A_CLASS, _CONSISTENT * max(of_label[label], of_answer[answer]))
    ]
    if renumbered[1:] and sum(count for count, _, _ in renumbered) >= _MOST_RENUMBERED * total:
        count, label, answer = renumbered[0]
        return f"{score}, and answers {answer} for {count:,} of the {of_label[label]:,} that are labelled {label}"
    chance = sum(count * of_answer[label] for label, count in of_label.items()) / total**2
    if total < _LEAST_SAMPLES:
        return None
    lead = hits - total * chance
    skill = lead / (total * (1 - chance))
    if skill < _NO_SKILL or (skill < _LITTLE_SKILL and lead < 2 * math.sqrt(total * chance * (1 - chance))):
        return f"{score}, where guessing would get {total * chance:,.0f}"
    return None
