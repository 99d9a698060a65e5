"""Damages one small part of an output and leaves its average sound, as low precision does.

Each function makes seeded outputs of a source model, a healthy copy that has only a precision's rounding error, and a
damaged copy. The healthy one must pass and the damaged one must fail. The task is guessed unless it is given.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from pipeline.core.record.verify import Check
from pipeline.data.input_cases import Case
from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify import verdict_rules
from pipeline.verify.metrics.output_origins import OutputOrigin
from pipeline.verify.metrics.tensor_errors import TOLERANCES

Rng = np.random.Generator
# The relative RMS error that a healthy model of some depth has.
ROUNDING = {"fp16": 0.002, "int8": 0.03}
_BATCH = 8


@dataclass(frozen=True)
class Scenario:
    """Holds all samples of one output along the first axis."""

    expected: np.ndarray
    healthy: np.ndarray
    damaged: np.ndarray
    ending: OutputOrigin
    name: str = "output"
    feeds: Arrays = field(default_factory=dict)
    task: str | None = None

    def check(self, actual: np.ndarray, precision: str) -> Check:
        """Returns the verdict on these outputs, under a precision's limits."""
        batches = [slice(start, start + _BATCH) for start in range(0, len(self.expected), _BATCH)]
        cases = [
            Case(
                f"batch {index}",
                {},
                {name: array[at] for name, array in self.feeds.items()},
                real=True,
                samples=_BATCH,
                fresh=_BATCH,
            )
            for index, at in enumerate(batches)
        ]
        expected, results = (
            [{self.name: side[at].astype(np.float32)} for at in batches] for side in (self.expected, actual)
        )
        measures = verdict_rules.choose_metrics(cases, expected, {self.name: self.ending}, self.task)
        return verdict_rules.VerdictRules(measures, TOLERANCES[precision]).check(
            cases, expected, ({0: batch} for batch in results)
        )


def _rounded(array: np.ndarray, error: float, rng: Rng) -> np.ndarray:
    return array + error * np.sqrt(np.mean(array**2)) * rng.standard_normal(array.shape)


def _logits(labels: np.ndarray, classes: int, rng: Rng) -> np.ndarray:
    """Returns scores of which most have a clear winner, and a few are close."""
    return 4 * np.eye(classes)[labels] + rng.standard_normal((len(labels), classes))


def rare_class(error: float, rng: Rng) -> Scenario:
    """Makes a classifier that loses every sample of a rare class."""
    labels = rng.integers(1, classes := rng.choice([2, 5, 40]), 256)
    labels[rare := rng.choice(256, 6, replace=False)] = 0
    logits = _logits(labels, classes, rng)
    logits[rare, 0] = logits[rare].max(axis=1) + 1
    damaged = logits.copy()
    damaged[rare, 0] = logits[rare, 1:].max(axis=1) - 0.2
    return Scenario(logits, _rounded(logits, error, rng), damaged, OutputOrigin("Gemm"))


def rare_flag(error: float, rng: Rng) -> Scenario:
    """Makes a multi-label classifier that never sets a rare flag."""
    logits = rng.normal(0, 3, (256, 8))
    logits[:, 0], logits[:, 7] = rng.normal(3, 0.3, 256), rng.normal(-4, 1, 256)
    logits[rng.choice(256, 6, replace=False), 7] = 0.6
    damaged = logits.copy()
    damaged[:, 7] = np.minimum(damaged[:, 7], -0.1)
    expected, healthy, damaged = (
        1 / (1 + np.exp(-side)) for side in (logits, _rounded(logits, error / 2, rng), damaged)
    )
    return Scenario(expected, healthy, damaged, OutputOrigin("Sigmoid"))


def small_column(error: float, rng: Rng) -> Scenario:
    """Makes a regression head whose smallest column is wrong.

    A regression head looks like a classifier whose largest column always wins.
    """
    units = np.array([1000, 10 ** rng.uniform(-4, 1), 50][: rng.integers(2, 4)])
    values = rng.normal(1, 0.3, (64, len(units)))
    damaged = values.copy()
    damaged[:, 1] *= 2.3
    return Scenario(values * units, _rounded(values, error, rng) * units, damaged * units, OutputOrigin("Gemm"))


def small_flow_component(error: float, rng: Rng) -> Scenario:
    """Makes optical flow whose small component has the wrong sign.

    Optical flow looks like a mask of two classes. The camera pans, so the first component always wins.
    """
    flow, units = rng.normal(1, 0.2, (16, 2, 32, 32)), np.array([30, 0.5])[:, None, None]
    damaged = flow * np.array([1, -1])[:, None, None]
    feeds: Arrays = {"frame": np.zeros((16, 3, 32, 32), np.float32)}
    sides = (flow * units, _rounded(flow, error, rng) * units, damaged * units)
    return Scenario(*sides, OutputOrigin("Conv", per_pixel=True), feeds=feeds)


def thin_class(error: float, rng: Rng) -> Scenario:
    """Makes a segmentation that loses a class one pixel wide.

    Every pixel of a lane marking lies on a border.
    """
    classes = np.zeros((16, 64, 64), int)
    classes[:, 32:] = 1
    damaged = classes.copy()
    classes[np.arange(16), 40:60, rng.integers(0, 64, 16)] = 2
    scores, damaged = (np.moveaxis(np.eye(3)[side], -1, 1) * 0.5 + 3 for side in (classes, damaged))
    return Scenario(scores, _rounded(scores, error / 3, rng), damaged, OutputOrigin("Conv"), "segmentation")


def rare_object(error: float, rng: Rng) -> Scenario:
    """Makes a detector that loses the objects of a rare class."""
    rows = rng.random((48, 64, 7)) * [600, 600, 60, 60, 0.02, 0.02, 0.02]
    for anchor in range(4):
        rows[:, anchor] = [100 + 120 * anchor, 200, 60, 80, 0.8, 0, 0]
    rows[rng.choice(48, 5, replace=False), 9] = [300, 400, 50, 50, 0, 0, 0.6]
    damaged = rows * [1, 1, 1, 1, 1, 1, 0.4]
    healthy = rows * (1 + error / 4 * rng.standard_normal(rows.shape))
    sides = (side.transpose(0, 2, 1) for side in (rows, healthy, damaged))
    return Scenario(next(sides), next(sides), next(sides), OutputOrigin("Concat"))


def answer_beside_padding(error: float, rng: Rng) -> Scenario:
    """Makes a question-answering model whose answer moves by one token.

    The padding scores highest, and is noise; a question-answering model's users never read it.
    """
    lengths = rng.integers(8, 24, 64)
    is_text, starts = np.arange(32) < lengths[:, None], rng.integers(0, 7, 64)
    logits = _logits(starts, 32, rng) / 4 - 6
    damaged = logits.copy()
    damaged[np.arange(64), starts + 1] = logits.max(axis=1) + 0.1
    padding, other_padding = rng.normal(5, 2, (2, 64, 32))
    expected, damaged = (np.where(is_text, side, padding) for side in (logits, damaged))
    healthy = np.where(is_text, _rounded(logits, error / 6, rng), other_padding)
    feeds: Arrays = {"attention_mask": is_text.astype(np.int64)}
    return Scenario(expected, healthy, damaged, OutputOrigin("MatMul"), name="start_logits", feeds=feeds)


def answer_beside_minus_infinity(error: float, rng: Rng) -> Scenario:
    """Makes a classifier with masked classes whose answer changes.

    Some classes are forbidden, and all other scores are negative.
    """
    labels = rng.integers(10, 49, 64)
    logits = _logits(labels, 50, rng) / 4 - 6
    damaged = logits.copy()
    damaged[np.arange(64), labels + 1] = logits.max(axis=1) + 0.1
    forbidden = np.where(np.arange(50) < 10, -np.inf, 0)
    healthy = _rounded(logits, error / 12, rng)
    return Scenario(logits + forbidden, healthy + forbidden, damaged + forbidden, OutputOrigin("Gemm"), "logits")


def rare_entity_type(error: float, rng: Rng) -> Scenario:
    """Makes a tagger that loses every entity of a rare type."""
    labels = np.zeros((128, 16), int)
    labels[:, 2:4], labels[:, 8] = 1, 2
    labels[rng.choice(128, 6, replace=False), 12] = 3
    logits = 8 * np.eye(4)[labels] + rng.standard_normal((*labels.shape, 4))
    logits[labels == 3, 0] = logits[labels == 3, 3] - 1
    damaged = logits - 1.2 * (labels == 3)[..., None] * np.eye(4)[3]
    return Scenario(logits, _rounded(logits, error, rng), damaged, OutputOrigin("MatMul"), "logits", task="entities")


def one_transcript(error: float, rng: Rng) -> Scenario:
    """Makes a CTC recogniser that hears nothing in one clip."""
    labels = np.zeros((64, 60), int)
    labels[:, ::3] = rng.integers(1, 30, (64, 20))
    logits = 12 * np.eye(30)[labels] + rng.standard_normal((*labels.shape, 30))
    logits[..., 0] = np.maximum(logits[..., 0], logits.max(axis=-1) - 1)
    damaged = logits.copy()
    damaged[rng.integers(64), :, 0] += 1.2
    return Scenario(logits, _rounded(logits, error, rng), damaged, OutputOrigin("MatMul"), "logits", task="transcripts")


def best_passage(error: float, rng: Rng) -> Scenario:
    """Makes a reranker that scores its best passage as low as most others."""
    scores = rng.normal(0, 4, (128, 1))
    damaged = np.where(scores == scores.max(), np.median(scores) - 1, scores)
    return Scenario(scores, _rounded(scores, error, rng), damaged, OutputOrigin("Gemm"), "logits", task="rankings")


def one_near_scene(error: float, rng: Rng) -> Scenario:
    """Makes a depth model that is wrong by half in one indoor scene, among scenes that are far deeper."""
    depths = np.linspace(10, 80, 32)[:, None] * rng.uniform(0.8, 1.2, (16, 1, 32))
    depths[scene := rng.integers(16)] /= 30
    damaged = depths.copy()
    damaged[scene] *= 1.5
    healthy = depths * (1 + error * rng.standard_normal(depths.shape))
    return Scenario(depths, healthy, damaged, OutputOrigin("Relu"), task="depth")


def gap_in_a_clip(error: float, rng: Rng) -> Scenario:
    """Makes a vocoder that falls silent for a hundredth of one clip."""
    time = np.arange(48000)
    clips = np.sin(time * rng.uniform(0.05, 0.3, (8, 1))) * np.sin(time / 2000) ** 4
    damaged = clips.copy()
    damaged[rng.integers(8), 2900:3380] = 0
    return Scenario(clips, _rounded(clips, error, rng), damaged, OutputOrigin("Tanh"), task="waveforms")


SCENARIOS: tuple[Callable[[float, Rng], Scenario], ...] = (
    rare_class,
    rare_flag,
    small_column,
    small_flow_component,
    thin_class,
    rare_object,
    answer_beside_padding,
    answer_beside_minus_infinity,
    rare_entity_type,
    one_transcript,
    best_passage,
    one_near_scene,
    gap_in_a_clip,
)
